//! One-sided puts and gets between processes, in host and GPU memory.
//!
//! The members of a [`Group`] register a [`Window`] together, each giving it a [`Buffer`] of the same size. Any member
//! can then put bytes into any other's part without that member's help, and follow them with a [`Signal`]. A [`Map`]
//! is one member's memory, which others reach through an [`Import`] of its handle. [`Collectives`] reduce, gather and
//! broadcast GPU memory among the members on one machine.
//!
//! ```
//! use std::time::Duration;
//!
//! use putlane_api::{Buffer, Group, Signal, Window};
//!
//! let patience = Duration::from_secs(10);
//! // How the members first meet is up to you. A group of one has only its own bytes to gather.
//! let group = Group::join(0, 1, patience, |ours, everyones| Ok(everyones.copy_from_slice(ours)))?;
//! let window = Window::register(&group, Buffer::host(64)?)?;
//!
//! let arrived = Signal { offset: 56, value: 1 };
//! window.target(0)?.put(0, b"hello", Some(arrived))?;
//! window.wait(arrived, patience)?;
//!
//! let mut greeting = [0; 5];
//! window.read(0, &mut greeting)?;
//! assert_eq!(&greeting, b"hello");
//! window.deregister(patience)?;
//! # Ok::<(), putlane_api::Error>(())
//! ```
//!
//! `examples/ring.rs` passes a message round several processes.
//!
//! # Memory that peers write
//! A window or a map takes its buffer and never gives it back, since a peer that was stopped may still write it later.
//! No reference into it is ever lent: `read` and `write` copy. A read that races with a put gets an unspecified mix of
//! old and new bytes, so wait for the put's signal or for a barrier first.
//!
//! # Failures
//! The first failure ends the group on every member, and every later call returns it. [`Error::TimedOut`] and a bad
//! argument are not failures. A forked child can use nothing that its parent made.
#![warn(missing_docs)]

mod buffer;
mod collectives;
mod error;
mod group;
mod map;
mod process;
mod target;
mod window;

pub use buffer::Buffer;
pub use collectives::Collectives;
pub use error::{Error, Result};
pub use group::Group;
pub use map::{Handle, Import, Map};
pub use putlane_core::base::lanes::LaneId;
pub use putlane_core::collective::{Call, Collective, Element, Operation, Reduction};
pub use putlane_core::group::rma::Signal;
pub use putlane_core::memory::region::MemoryKind;
pub use putlane_lanes::group::blocking::Ticket;
pub use putlane_platform::ErrorKind;
pub use putlane_platform::cuda::ordered::Stream;
pub use target::{PendingPut, RawPut, Target};
pub use window::Window;
