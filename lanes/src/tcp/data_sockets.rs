//! The data sockets of one end: calling and admitting them, and handing the open ones to threads.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use putlane_core::base::lanes::Reach;
use putlane_core::link::control::{ListenHandle, Secret};
use putlane_core::put::stream::{MAX_DATA_SOCKETS, Opening, Sight, SocketSet};
use putlane_platform::host::Side;
use putlane_platform::os::{random, tcp};
use putlane_platform::{Error, Result, log};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::coding::Coding;
use super::data_socket::DataSocket;
use super::resources::{Permit, Reservation, TcpResources};
use super::transfer;
use crate::link::acceptor::AcceptRegistration;
use crate::link::call::Call;

#[derive(Default)]
enum Slot {
    #[default]
    Closed,
    Calling(Box<Call>, Permit),
    Offered(AcceptRegistration, Reservation),
    Open(Arc<DataSocket>, #[expect(dead_code, reason = "it counts the socket")] Permit),
}

pub struct DataSockets {
    slots: [Slot; MAX_DATA_SOCKETS],
    reserved: Vec<Reservation>,
    /// A receiver's addresses, which its data sockets take in turn.
    addresses: Vec<IpAddr>,
    side: Side,
    /// They are encrypted if the control socket is.
    are_sealed: bool,
    pub coding: Arc<Coding>,
    pub resources: Arc<TcpResources>,
    _end: Permit,
}

impl DataSockets {
    pub fn new(
        resources: Arc<TcpResources>,
        side: Side,
        addresses: Vec<IpAddr>,
        are_sealed: bool,
        coding: Coding,
    ) -> Self {
        let ((slots, reserved), coding) = (Default::default(), Arc::new(coding));
        Self { slots, reserved, addresses, side, are_sealed, coding, _end: resources.count_end(), resources }
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&Arc<DataSocket>> {
        if let Slot::Open(socket, _) = &self.slots[index] { Some(socket) } else { None }
    }

    /// Whether moving a piece takes more than the kernel's copy.
    pub fn transforms(&self) -> bool {
        self.are_sealed || self.coding.is_in_use()
    }

    /// Brings what is known of a sender's sockets up to date.
    pub fn look_at(&self, sight: &mut Sight) {
        sight.open = SocketSet::ALL.iter().filter_map(|index| self.get(index)).count() as u8;
        sight.flows =
            std::array::from_fn(|index| self.get(index).map(|socket| socket.flow()).unwrap_or_default());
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
            let mut call = Box::new(Call::new(socket, offer.secret, Reach::default(), self.are_sealed)?);
            call.advance().map(|_| call)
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
        let is_ready = |socket: &DataSocket| match self.side {
            Side::Sender => !socket.is_blocked.load(Relaxed),
            Side::Receiver => socket.holds_input.load(Relaxed),
        };
        let doubtful = among.filter(|index| match self.get(index).filter(is_idle) {
            Some(socket) if is_ready(socket) => {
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

    fn advance(&self, slot: Slot) -> Result<Slot> {
        let (socket, permit) = match slot {
            Slot::Calling(mut call, permit) => {
                let is_ready = call.advance()?;
                let (socket, sealed) = call.socket.stream();
                if !is_ready || transfer::read(socket, sealed, [&mut [0], &mut []])? == 0 {
                    return Ok(Slot::Calling(call, permit));
                }
                (call.socket, permit)
            }
            Slot::Offered(registration, reservation) => {
                let caller =
                    registration.next()?.filter(|caller| caller.socket.is_sealed() == self.are_sealed);
                let Some(caller) = caller else {
                    return Ok(Slot::Offered(registration, reservation));
                };
                self.resources.require_spare(0)?;
                (caller.socket, reservation.socket)
            }
            settled => return Ok(settled),
        };
        Ok(Slot::Open(Arc::new(DataSocket::new(socket, self.side, self.coding.clone())?), permit))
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
