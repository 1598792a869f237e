//! What every C entry point goes through.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result, lock, log};

#[cfg(panic = "abort")]
compile_error!("putlane turns panics into error codes, so it must be built with unwinding");

/// Runs `body`. An error or a panic becomes a kind for the shim to translate, and one log line unless it is old news.
pub fn guard<T>(call: &str, body: impl FnOnce() -> Result<T>) -> std::result::Result<T, ErrorKind> {
    guard_named(|| call, body)
}

/// Guards an entry point as [`guard`] does, where its name takes work to find.
pub fn guard_named<'a, T>(
    call: impl FnOnce() -> &'a str,
    body: impl FnOnce() -> Result<T>,
) -> std::result::Result<T, ErrorKind> {
    without_panic(body).map_err(|error| {
        if error.event.is_none_or(is_news) {
            log::warn(format_args!("{}: {error}", call()));
        }
        error.kind
    })
}

/// False if errors have told of this event lately. After a pause it is taken for a new one, such as a second communicator's loss.
fn is_news(event: NonZeroU32) -> bool {
    const PAUSE: Duration = Duration::from_secs(10);
    static LAST_HEARD: Mutex<BTreeMap<NonZeroU32, Instant>> = Mutex::new(BTreeMap::new());
    let (now, mut events) = (Instant::now(), lock(&LAST_HEARD));
    events.retain(|_, heard| now - *heard < PAUSE);
    events.insert(event, now).is_none()
}

/// Runs `body`, and turns a panic into an error.
#[inline]
pub fn without_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::new(ErrorKind::Internal, format_args!("internal error: {}", text.unwrap_or("a panic"))))
    })
}

/// The error for a pointer that must not be NULL.
pub fn null(name: &str) -> Error {
    Error::new(ErrorKind::Argument, format_args!("{name} is NULL"))
}

/// A C pointer as a reference; NULL is an error that names it.
///
/// # Safety
/// A pointer that is not NULL must be valid, and not otherwise used, for as long as the reference lives.
pub unsafe fn required<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: the caller has promised NULL, or a valid pointer that nothing else uses.
    unsafe { pointer.as_mut() }.ok_or_else(|| null(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(guard::<()>("call", || panic!("bug")), Err(ErrorKind::Internal));
    }
}
