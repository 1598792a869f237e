//! Keeps a write of ours from killing the program.

use std::{io, ptr};

/// Runs a write that may meet a closed pipe or `ulimit -f`, so that either is only an error.
pub fn write_unharmed(write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    // SAFETY: each set is initialised before it is read, and only this thread's mask changes, until the end of the block.
    unsafe {
        let [mut fatal, mut before] = std::mem::zeroed::<[libc::sigset_t; 2]>();
        libc::sigaddset(&mut fatal, libc::SIGPIPE);
        libc::sigaddset(&mut fatal, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &fatal, &mut before);
        let outcome = write();
        if outcome
            .as_ref()
            .is_err_and(|cause| matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::EFBIG)))
        {
            libc::sigtimedwait(&fatal, ptr::null_mut(), &std::mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        outcome
    }
}
