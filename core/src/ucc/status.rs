//! `ucc_status_t`, which is both what a call returns and the first word of a request.

use super::request::RequestState;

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

/// Where a request with this status stands.
#[inline]
pub fn state_of(status: Status) -> RequestState {
    match status {
        OK => RequestState::Done,
        IN_PROGRESS => RequestState::InFlight,
        ..OK => RequestState::Failed,
        _ => RequestState::Initialized,
    }
}
