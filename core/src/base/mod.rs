//! What every other part is made of: storage, the time, errors, the envelope of formats, and the values of settings.

pub mod backoff;
pub mod codec;
pub mod counted;
pub(crate) mod error;
pub mod fifo;
pub mod filter;
pub mod lanes;
pub(crate) mod limits;
pub mod sync;
pub mod table;
pub mod time;
pub mod values;
