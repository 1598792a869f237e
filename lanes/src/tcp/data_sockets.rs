//! The data sockets of one end: calling and admitting them, and handing the open ones to threads.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use putlane_core::base::lanes::Reach;
use putlane_core::link::control::{CONTROL, ControlMessage, ListenHandle, Secret};
use putlane_core::memory::region::Span;
use putlane_core::put::stream::{MAX_DATA_SOCKETS, Opening, SocketSet};
use putlane_platform::host::Side;
use putlane_platform::os::socket::EnvelopeSocket;
use putlane_platform::os::{random, tcp};
use putlane_platform::{Error, Result, log};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SendFlags;

use super::data_socket::DataSocket;
use super::resources::{Permit, Reservation, TcpResources};
use super::transfer;
use crate::link::acceptor::AcceptRegistration;

#[derive(Default)]
enum Slot {
    #[default]
    Closed,
    Calling(EnvelopeSocket, Permit),
    Offered(AcceptRegistration, Reservation),
    Open(Arc<DataSocket>, #[expect(dead_code, reason = "it counts the socket")] Permit),
}

pub struct DataSockets {
    slots: [Slot; MAX_DATA_SOCKETS],
    reserved: Vec<Reservation>,
    /// A receiver's addresses, which its data sockets take in turn.
    addresses: Vec<IpAddr>,
    side: Side,
    pub resources: Arc<TcpResources>,
    _end: Permit,
}

impl DataSockets {
    pub fn new(resources: Arc<TcpResources>, side: Side, addresses: Vec<IpAddr>) -> Self {
        let (slots, reserved) = Default::default();
        Self { slots, reserved, addresses, side, _end: resources.count_end(), resources }
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&Arc<DataSocket>> {
        if let Slot::Open(socket, _) = &self.slots[index] { Some(socket) } else { None }
    }

    pub fn reserve(&mut self, most: u8) -> u8 {
        self.reserved.clear();
        self.reserved = self.resources.reserve(most.into());
        self.reserved.len() as u8
    }

    /// `interface` is the number of the one on which a link-local address lies.
    pub fn dial(&mut self, index: usize, offer: ListenHandle, interface: u32) -> Option<()> {
        let (Reservation { socket: permit, .. }, offered) = (self.reserved.pop()?, offer.remote[0]?);
        let call = || {
            // The program may have taken descriptors since they were counted.
            self.resources.require_spare(1)?;
            let address = tcp::address(offered.ip(), offered.port(), interface);
            let socket = tcp::dial(address, self.resources.acceptors.patience)
                .map_err(|cause| Error::system(format_args!("calling {address}"), cause))?;
            let mut socket = EnvelopeSocket::new(socket, &CONTROL);
            socket.send(
                ControlMessage::ConnectRequest(offer.secret, Reach::default()).encode(&mut [0; 64])?,
                None,
            )?;
            Ok(socket)
        };
        self.slots[index] = Slot::Calling(call().inspect_err(do_without).ok()?, permit);
        Some(())
    }

    pub fn offer(&mut self, index: usize) -> Option<ListenHandle> {
        let (reservation, &ip) = (self.reserved.pop()?, self.addresses.iter().cycle().nth(index)?);
        let register = || {
            let secret = Secret(random()?);
            Ok((secret, self.resources.acceptors.register(ip, secret)?))
        };
        let (secret, registration) = register().inspect_err(do_without).ok()?;
        let offer = ListenHandle::new(secret, None, [registration.address]);
        self.slots[index] = Slot::Offered(registration, reservation);
        Some(offer)
    }

    pub fn poll_opening(&mut self, index: usize) -> Opening {
        let slot = std::mem::take(&mut self.slots[index]);
        self.slots[index] = self.advance(slot).inspect_err(do_without).unwrap_or_default();
        match self.slots[index] {
            Slot::Closed => Opening::Failed,
            Slot::Open(..) => Opening::Open,
            _ => Opening::Pending,
        }
    }

    pub fn close(&mut self, index: usize) {
        if let Slot::Open(socket, _) = std::mem::take(&mut self.slots[index]) {
            socket.stop(&self.resources.pool);
        }
    }

    /// Those of the open sockets on which one of these events has come, or an error.
    pub fn ready(&self, among: SocketSet, events: PollFlags) -> SocketSet {
        let open = || among.iter().filter_map(|index| Some((index, self.get(index)?)));
        let mut polled: heapless::Vec<_, MAX_DATA_SOCKETS> =
            open().map(|(_, socket)| PollFd::new(socket, events)).collect();
        if polled.is_empty() || poll(&mut polled, Some(&Timespec::default())).is_err() {
            return SocketSet::default();
        }
        let ready = open().zip(&polled).filter(|(_, polled)| !polled.revents().is_empty());
        ready.fold(SocketSet::default(), |set, ((index, _), _)| set.with(index))
    }

    /// Offers those of these sockets that can move to the pool's threads.
    pub fn schedule(&self, among: SocketSet) {
        let offer = |socket: &Arc<DataSocket>| {
            socket.is_scheduled.store(true, Relaxed);
            self.resources.pool.offer(socket.clone());
        };
        let is_idle =
            |socket: &&Arc<DataSocket>| !socket.is_scheduled.load(Acquire) && socket.fault.get().is_none();
        let doubtful = among.filter(|index| match self.get(index).filter(is_idle) {
            Some(socket) if self.side == Side::Sender && !socket.is_blocked.load(Relaxed) => {
                offer(socket);
                false
            }
            idle => idle.is_some(),
        });
        // A read that finds nothing would take the socket's lock from the kernel's own receiving, which a poll does not.
        let ready =
            self.ready(doubtful, if self.side == Side::Sender { PollFlags::OUT } else { PollFlags::IN });
        ready.iter().filter_map(|index| self.get(index)).for_each(offer);
    }

    /// The receiver admits a call by writing one byte.
    fn advance(&self, slot: Slot) -> Result<Slot> {
        let (socket, permit) = match slot {
            Slot::Calling(mut socket, permit) => {
                socket.flush()?;
                // SAFETY: the range is empty.
                if unsafe { transfer::read(socket.as_fd(), Span::default(), &mut [0]) }? == 0 {
                    return Ok(Slot::Calling(socket, permit));
                }
                (socket, permit)
            }
            Slot::Offered(registration, reservation) => {
                let Some(caller) = registration.next()? else {
                    return Ok(Slot::Offered(registration, reservation));
                };
                self.resources.require_spare(0)?;
                // SAFETY: the range is empty.
                unsafe { transfer::write(caller.socket.as_fd(), &[0], Span::default(), SendFlags::empty()) }?;
                (caller.socket, reservation.socket)
            }
            settled => return Ok(settled),
        };
        Ok(Slot::Open(Arc::new(DataSocket::new(socket.into_parts().0, self.side)), permit))
    }
}

impl Drop for DataSockets {
    fn drop(&mut self) {
        (0..MAX_DATA_SOCKETS).for_each(|index| self.close(index));
    }
}

fn do_without(error: &Error) {
    log::info(format_args!("a connection on tcp does without one of its data sockets: {error}"));
}
