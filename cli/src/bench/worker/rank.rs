//! What a worker does, whatever carries its data.

use anyhow::Result;

use super::idle;
use crate::bench::messages::{Batch, IdleCost, Timing};

/// Gives this rank's contact, and returns every rank's.
pub type Introduce<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>>;

pub trait Rank {
    /// What it runs on.
    fn describe(&self) -> String;

    fn time(&mut self, batch: Batch) -> Result<Timing>;

    fn idle(&mut self) -> Result<IdleCost> {
        Ok(IdleCost { cores: idle::cores()?, connections: None })
    }

    /// Closes the connections, which makes the plugin print its counters.
    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
