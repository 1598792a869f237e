//! `ucc_status_t`, which is both what a call returns and the first word of a request.

use crate::Error;

pub type Status = i32;
pub const OK: Status = 0;
pub const IN_PROGRESS: Status = 1;
pub const INITIALIZED: Status = 2;
pub const NOT_SUPPORTED: Status = -1;
pub const NOT_IMPLEMENTED: Status = -2;
pub const INVALID_PARAM: Status = -3;
pub const NO_RESOURCE: Status = -5;
pub const NO_MESSAGE: Status = -6;
pub const TIMED_OUT: Status = -8;

const IN_FLIGHT: Error = Error::Invalid("the request is still in flight");

/// It is an error if UCC's rules forbid posting a request that has this status.
#[inline]
pub fn check_post(status: Status, is_persistent: bool) -> Result<(), Error> {
    match status {
        IN_PROGRESS => Err(IN_FLIGHT),
        ..OK => Err(Error::Invalid("the request has failed")),
        OK if !is_persistent => Err(Error::Invalid("the request is not persistent")),
        _ => Ok(()),
    }
}

/// It is an error if UCC's rules forbid finalizing a request that has this status.
#[inline]
pub fn check_finalize(status: Status) -> Result<(), Error> {
    if status == IN_PROGRESS { Err(IN_FLIGHT) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_persistent_request_is_posted_twice_and_none_ends_in_flight() {
        let statuses = [INITIALIZED, IN_PROGRESS, OK, NO_MESSAGE];
        assert_eq!(statuses.map(|status| check_post(status, false).is_ok()), [true, false, false, false]);
        assert_eq!(statuses.map(|status| check_post(status, true).is_ok()), [true, false, true, false]);
        assert_eq!(statuses.map(|status| check_finalize(status).is_ok()), [true, false, true, true]);
    }
}
