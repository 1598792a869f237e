//! Fills one end's packets, and sends them in order.

use std::mem;

use putlane_core::put::ring::channel::MAX_RECORD_WORDS;
use putlane_core::put::ring::packet::Entry;

use super::endpoint::Endpoint;
use super::packet::Packet;

/// It must outlive the endpoint that it sends on, and a worker that is not shared.
pub struct PacketSender {
    /// Names the peer's mailbox. It is empty if the peer's worker has only one.
    header: Vec<u8>,
    filling: Packet,
    /// One packet is in flight at a time, so that none can overtake another.
    leaving: Packet,
    sent: u32,
}

impl PacketSender {
    pub fn new() -> Self {
        Self { header: Vec::new(), filling: Packet::new(), leaving: Packet::new(), sent: 0 }
    }

    /// This must come before the first packet.
    pub fn address_to(&mut self, mailbox: u64) {
        self.header = mailbox.to_le_bytes().into();
    }

    pub fn add_record(&mut self, at: usize, record: &[u64]) -> bool {
        let words: heapless::Vec<_, MAX_RECORD_WORDS> =
            record.iter().map(|word| word.to_le_bytes()).collect();
        self.filling.add(self.sent, Entry::Record(at as u32, words.as_flattened()))
    }

    pub fn add_payload(&mut self, endpoint: &mut Endpoint, offset: u32, payload: &[u8]) -> bool {
        self.filling.add(self.sent, Entry::Payload(offset, payload))
            || (self.flush(endpoint) && self.filling.add(self.sent, Entry::Payload(offset, payload)))
    }

    /// Sends a question or an answer. False if there is no room for it yet.
    pub fn signal(&mut self, endpoint: &mut Endpoint, signal: Entry) -> bool {
        let is_added = self.filling.add(self.sent, signal);
        self.flush(endpoint);
        is_added
    }

    /// Sends the packet being filled, once the one before has left. True when both have.
    pub fn flush(&mut self, endpoint: &mut Endpoint) -> bool {
        if !endpoint.has_departed() {
            return false;
        }
        if self.filling.bytes().is_empty() {
            return true;
        }
        // It may hold the record of a put that has failed.
        if endpoint.fault().is_some() {
            return false;
        }
        mem::swap(&mut self.filling, &mut self.leaving);
        self.filling.clear();
        self.sent = self.sent.wrapping_add(1);
        // SAFETY: neither is touched until the packet has left, and we outlive the endpoint.
        unsafe { endpoint.send(&self.header, self.leaving.bytes(), self.sent == 1) };
        endpoint.has_departed()
    }

    /// Gives back the pages of its packets, unless an adapter may have them registered.
    pub fn trim(&mut self, endpoint: &mut Endpoint) {
        if endpoint.worker.context.is_one_socket && self.flush(endpoint) {
            self.leaving.clear();
            self.filling.trim();
            self.leaving.trim();
        }
    }
}
