//! The life of a connection outside its data path: who is admitted, what the ends tell each other, and when one is lost.

pub mod admission;
pub mod control;
pub mod interfaces;
pub mod liveness;
pub mod redial;
pub mod ring_budget;
pub mod sealed;
pub mod silence;
