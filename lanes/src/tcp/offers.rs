//! The receiver's part in opening data sockets. Each has a secret of its own, which travels on the control socket.

use std::net::IpAddr;

use putlane_core::base::time::Instant;
use putlane_core::link::control::{ListenHandle, Secret};
use putlane_core::put::stream::{Frame, MAX_DATA_SOCKETS};
use putlane_platform::Result;
use putlane_platform::os::random;

use super::data_sockets::DataSockets;
use super::dialler::{ROUND_LIMIT, do_without};
use super::resources::Permit;
use crate::link::acceptor::AcceptRegistration;

pub struct SocketOffers {
    /// Our addresses, which the data sockets take in turn.
    addresses: Vec<IpAddr>,
    round: u32,
    made_at: Instant,
    open: [Option<(AcceptRegistration, Permit)>; MAX_DATA_SOCKETS],
}

impl SocketOffers {
    pub fn new(addresses: Vec<IpAddr>) -> Self {
        Self { addresses, round: 0, made_at: Instant::default(), open: Default::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.open.iter().all(Option::is_none)
    }

    /// Answers a [`Frame::OpenSockets`].
    pub fn make(
        &mut self,
        round: u32,
        wanted: u8,
        data_sockets: &DataSockets,
        now: Instant,
        say: &mut impl FnMut(Frame),
    ) {
        self.withdraw();
        (self.round, self.made_at) = (round, now);
        let resources = &data_sockets.resources;
        let allowed = resources.allow_data_sockets(resources.data_sockets_wanted().min(wanted.into()));
        for ((data_socket, permit), &ip) in (0..).zip(allowed).zip(self.addresses.iter().cycle()) {
            let register = || -> Result<_> {
                let secret = Secret(random()?);
                Ok((secret, resources.acceptors.register(ip, secret)?))
            };
            if let Ok((secret, registration)) = register().inspect_err(do_without) {
                let listen_handle = ListenHandle { secret, local: None, remote: Some(registration.address) };
                say(Frame::Offer { round, data_socket, listen_handle });
                self.open[usize::from(data_socket)] = Some((registration, permit));
            }
        }
    }

    /// Admits the data sockets that have sent their connect request.
    pub fn tend(&mut self, data_sockets: &mut DataSockets, now: Instant, say: &mut impl FnMut(Frame)) {
        for (data_socket, offer) in (0..).zip(&mut self.open) {
            let Some((registration, permit)) = offer.take() else { continue };
            match registration.next() {
                Ok(Some(caller)) => {
                    data_sockets.add(data_socket.into(), caller.socket, permit);
                    say(Frame::Joined { round: self.round, data_socket });
                }
                Ok(None) if now - self.made_at < ROUND_LIMIT => *offer = Some((registration, permit)),
                Ok(None) => {}
                Err(error) => do_without(&error),
            }
        }
    }

    pub fn withdraw(&mut self) {
        self.open = Default::default();
    }
}
