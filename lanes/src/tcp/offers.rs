//! The receiver's part in opening streams. Each has a secret of its own, which travels on the trunk.

use std::net::IpAddr;

use putlane_core::base::time::Instant;
use putlane_core::link::control::{Invitation, Secret};
use putlane_core::put::stream::{Frame, MAX_STREAMS};
use putlane_platform::Result;
use putlane_platform::os::random;

use super::dialler::{ROUND_LIMIT, do_without};
use super::fabric::Tally;
use super::streams::Streams;
use crate::link::acceptor::Booking;

pub struct Offers {
    /// Our addresses, which the streams take in turn.
    addresses: Vec<IpAddr>,
    round: u32,
    made_at: Instant,
    open: [Option<(Booking, Tally)>; MAX_STREAMS],
}

impl Offers {
    pub fn new(addresses: Vec<IpAddr>) -> Self {
        Self { addresses, round: 0, made_at: Instant::default(), open: Default::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.open.iter().all(Option::is_none)
    }

    /// Answers a [`Frame::Widen`].
    pub fn make(
        &mut self,
        round: u32,
        wanted: u8,
        streams: &Streams,
        now: Instant,
        say: &mut impl FnMut(Frame),
    ) {
        self.withdraw();
        (self.round, self.made_at) = (round, now);
        let resources = &streams.resources;
        let allowed = resources.allow_streams(resources.streams_wanted().min(wanted.into()));
        for ((stream, tally), &ip) in (0..).zip(allowed).zip(self.addresses.iter().cycle()) {
            let book = || -> Result<_> {
                let secret = Secret(random()?);
                Ok((secret, resources.doors.book(ip, secret)?))
            };
            if let Ok((secret, booking)) = book().inspect_err(do_without) {
                let invitation = Invitation { secret, local: None, remote: Some(booking.address) };
                say(Frame::Offer { round, stream, invitation });
                self.open[usize::from(stream)] = Some((booking, tally));
            }
        }
    }

    /// Admits the streams that have knocked.
    pub fn tend(&mut self, streams: &mut Streams, now: Instant, say: &mut impl FnMut(Frame)) {
        for (stream, offer) in (0..).zip(&mut self.open) {
            let Some((booking, tally)) = offer.take() else { continue };
            match booking.next() {
                Ok(Some(caller)) => {
                    streams.add(stream.into(), caller.socket, tally);
                    say(Frame::Joined { round: self.round, stream });
                }
                Ok(None) if now - self.made_at < ROUND_LIMIT => *offer = Some((booking, tally)),
                Ok(None) => {}
                Err(error) => do_without(&error),
            }
        }
    }

    pub fn withdraw(&mut self) {
        self.open = Default::default();
    }
}
