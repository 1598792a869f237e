//! The built plugin's GIN and RMA tables, and the scenarios that several test programs run on them.

pub mod scenarios;
mod tables;

pub use tables::*;
