//! The callers that a listener has accepted, until they have shown its secret.

use std::collections::VecDeque;

use putlane_core::greeting::{Notice, Secret};

use crate::connection::ControlPath;
use putlane_platform::os::socket::FrameSocket;

/// Silent callers that may wait, beyond one for each peer that is expected.
const MAX_STRANGERS: usize = 63;

pub struct Caller {
    pub socket: FrameSocket,
    pub path: ControlPath,
}

pub struct Lobby {
    secret: Secret,
    /// Any of the peers may be slow to knock, so all of them at once must fit.
    room: usize,
    silent: VecDeque<Caller>,
    /// They have shown the secret, and are never turned away.
    invited: VecDeque<Caller>,
}

impl Lobby {
    /// For one peer.
    pub fn new(secret: Secret) -> Self {
        Self { secret, room: 1 + MAX_STRANGERS, silent: VecDeque::new(), invited: VecDeque::new() }
    }

    pub fn expect(&mut self, peers: usize) {
        self.room = self.room.max(peers + MAX_STRANGERS);
    }

    /// Takes a new caller. If there is no room, the one that has been silent for longest goes.
    pub fn enter(&mut self, caller: Caller) {
        self.silent.push_back(caller);
        if self.silent.len() > self.room
            && let Some(oldest) = self.silent.pop_front()
        {
            drop(self.hear(oldest));
        }
    }

    /// Reads what the silent callers have sent.
    pub fn listen(&mut self) {
        for _ in 0..self.silent.len() {
            let still_silent = self.silent.pop_front().and_then(|caller| self.hear(caller));
            self.silent.extend(still_silent);
        }
    }

    pub fn next_invited(&mut self) -> Option<Caller> {
        self.invited.pop_front()
    }

    /// Gives the caller back if it has not said enough yet. One that says anything but the secret is dropped.
    fn hear(&mut self, mut caller: Caller) -> Option<Caller> {
        match caller.socket.receive() {
            Ok(None) => return Some(caller),
            Ok(Some(frame)) if Notice::decode(&frame.bytes) == Ok(Notice::Knock(self.secret)) => {
                self.invited.push_back(caller);
            }
            Ok(Some(_)) | Err(_) => {}
        }
        None
    }
}
