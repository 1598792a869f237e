//! Starts putlane's own threads.

use std::io;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use crate::lock;

/// A thread cannot begin while its creator holds the dynamic loader's lock, as a library's constructor does.
const LONGEST_START: Duration = Duration::from_millis(100);

/// Starts a thread, and waits until it is about to run `work`.
///
/// A thread allocates as it starts, and the program may fork as soon as our call returns. With `reloc` hooks UCX
/// replaces `malloc` by one that has no fork handler, so the child would inherit its lock and spin on it for good.
pub fn start(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let ours = Arc::new((Mutex::new(false), Condvar::new()));
    // The thread keeps its reference until it ends, since dropping the last one would call `free`.
    let theirs = ours.clone();
    let handle = Builder::new().name(name.into()).spawn(move || {
        let (has_begun, changed) = &*theirs;
        *lock(has_begun) = true;
        changed.notify_one();
        work();
    })?;
    let (has_begun, changed) = &*ours;
    drop(changed.wait_timeout_while(lock(has_begun), LONGEST_START, |has_begun| !*has_begun));
    Ok(handle)
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;
    use std::os::unix::thread::JoinHandleExt;
    use std::sync::mpsc;
    use std::time::Instant;

    use super::*;

    /// The thread is asked for directly, since a listing of /proc may skip one while another ends.
    fn is_named(thread: &JoinHandle<()>, name: &str) -> bool {
        let mut text = [0u8; 16];
        // SAFETY: the thread has not been joined, and the buffer has that length.
        unsafe { libc::pthread_getname_np(thread.as_pthread_t(), text.as_mut_ptr().cast(), text.len()) };
        CStr::from_bytes_until_nul(&text).is_ok_and(|text| text.to_bytes() == name.as_bytes())
    }

    #[test]
    fn a_thread_has_set_itself_up_when_start_returns() {
        let mut in_time = 0;
        for round in 0..1000 {
            // A thread names itself as it starts.
            let name = format!("started-{round}");
            let (release, released) = mpsc::channel();
            let began = Instant::now();
            let thread = start(&name, move || released.recv().unwrap()).unwrap();
            if began.elapsed() < LONGEST_START {
                assert!(is_named(&thread, &name), "{name}");
                in_time += 1;
            }
            release.send(()).unwrap();
            thread.join().unwrap();
        }
        assert!(in_time > 500, "only {in_time} starts returned before their limit");
    }
}
