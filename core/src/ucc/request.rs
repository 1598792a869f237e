//! The states of a collective request, and the calls that UCC allows in each.

use crate::Error;

/// Where a request stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestState {
    Initialized,
    InFlight,
    Done,
    Failed,
}

impl RequestState {
    const IN_FLIGHT: Error = Error::Invalid("the request is still in flight");

    #[inline]
    pub fn check_post(self, is_persistent: bool) -> Result<(), Error> {
        match self {
            Self::InFlight => Err(Self::IN_FLIGHT),
            Self::Failed => Err(Error::Invalid("the request has failed")),
            Self::Done if !is_persistent => Err(Error::Invalid("the request is not persistent")),
            Self::Initialized | Self::Done => Ok(()),
        }
    }

    #[inline]
    pub fn check_finalize(self) -> Result<(), Error> {
        if self == Self::InFlight { Err(Self::IN_FLIGHT) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::RequestState::*;

    #[test]
    fn only_a_persistent_request_is_posted_twice_and_none_ends_in_flight() {
        let states = [Initialized, InFlight, Done, Failed];
        assert_eq!(states.map(|state| state.check_post(false).is_ok()), [true, false, false, false]);
        assert_eq!(states.map(|state| state.check_post(true).is_ok()), [true, false, true, false]);
        assert_eq!(states.map(|state| state.check_finalize().is_ok()), [true, false, true, true]);
    }
}
