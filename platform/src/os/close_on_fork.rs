//! Sockets that a forked child does not keep open. Its copy would hide this process's death from the peers.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// One bit for each descriptor, up to Linux's default ceiling. A fork handler may take no lock.
static MARKS: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; (1 << 20) / 64];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

pub struct CloseOnFork(OwnedFd);

impl CloseOnFork {
    pub fn new(socket: OwnedFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only system calls, and this library is never unloaded.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(let_go_in_child)) });
        let number = socket.as_raw_fd() as usize;
        WORDS_USED.fetch_max(number / 64 + 1, SeqCst);
        if let Some(word) = MARKS.get(number / 64) {
            word.fetch_or(1 << (number % 64), SeqCst);
        }
        Self(socket)
    }
}

impl AsFd for CloseOnFork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        let number = self.0.as_raw_fd() as usize;
        if let Some(word) = MARKS.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), SeqCst);
        }
    }
}

/// Each socket is replaced, not closed, so that the child's copy of its owner cannot later close another file.
unsafe extern "C" fn let_go_in_child() {
    // SAFETY: these calls are safe after a fork, and touch only descriptors that a `CloseOnFork` owns.
    unsafe {
        let blank = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        for (index, word) in MARKS.iter().enumerate().take(WORDS_USED.load(SeqCst)) {
            let marks = word.swap(0, SeqCst);
            for bit in (0..64).filter(|bit| marks >> bit & 1 == 1) {
                libc::dup3(blank, index as i32 * 64 + bit, libc::O_CLOEXEC);
            }
        }
        libc::close(blank);
    }
}
