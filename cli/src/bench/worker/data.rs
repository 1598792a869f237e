//! A rank's buffers, and the data that it sends and expects.
//!
//! Each repetition sends from another place in the source, so that bytes left from an earlier one do not pass.

use std::sync::Arc;

use anyhow::{Result, bail};
use putlane_platform::cuda::{Context, GpuBuffer};

use crate::bench::messages::Batch;
use crate::bench::payload::Payload;

const SHIFT: usize = 256;
const SHIFTS: usize = 61;

/// Where in the source this repetition starts.
pub fn shift(iteration: usize) -> usize {
    iteration % SHIFTS * SHIFT
}

pub enum BenchBuffer {
    Host(Vec<u8>),
    Gpu(GpuBuffer),
}

impl BenchBuffer {
    fn new(bytes: Vec<u8>, gpu: Option<&Arc<Context>>) -> Result<Self> {
        let Some(context) = gpu else { return Ok(Self::Host(bytes)) };
        let buffer = GpuBuffer::shareable(context, bytes.len())?;
        buffer.write(0, &bytes)?;
        Ok(Self::Gpu(buffer))
    }

    pub fn at(&mut self, offset: usize) -> *mut u8 {
        match self {
            Self::Host(bytes) => bytes.as_mut_ptr(),
            Self::Gpu(buffer) => buffer.address() as *mut u8,
        }
        .wrapping_add(offset)
    }
}

pub struct BenchData {
    pub payload: Payload,
    pub source: BenchBuffer,
    pub source_len: usize,
    pub sink: BenchBuffer,
    pub sink_len: usize,
}

impl BenchData {
    /// For messages of up to `largest` bytes, of which `slots` may be arriving at once.
    pub fn new(
        payload: Payload,
        rank: usize,
        largest: usize,
        slots: usize,
        gpu: Option<&Arc<Context>>,
    ) -> Result<Self> {
        let (source_len, sink_len) = (largest + SHIFTS * SHIFT, largest * slots);
        let words: Vec<[u8; 4]> =
            (0..source_len / 4).map(|index| payload.word(rank, index).to_ne_bytes()).collect();
        let (source, sink) =
            (BenchBuffer::new(words.into_flattened(), gpu)?, BenchBuffer::new(vec![0; sink_len], gpu)?);
        Ok(Self { payload, source, source_len, sink, sink_len })
    }

    /// Readies the sink for a batch that fills `slots` in turn.
    pub fn clear(&mut self, batch: Batch, slots: usize) -> Result<()> {
        if !batch.verify {
            return Ok(());
        }
        let len = batch.bytes * slots;
        match &mut self.sink {
            BenchBuffer::Host(bytes) => bytes[..len].fill(0),
            BenchBuffer::Gpu(buffer) => buffer.write(0, &vec![0; len])?,
        }
        Ok(())
    }

    /// Checks that the last message in each slot is this rank's.
    pub fn check_from(&self, sender: usize, batch: Batch, slots: usize) -> Result<()> {
        self.check(batch, slots, |index| self.payload.word(sender, index))
    }

    /// Checks the last message in each slot. `expected` takes a word's index in the senders' sources.
    pub fn check(&self, batch: Batch, slots: usize, expected: impl Fn(usize) -> u32) -> Result<()> {
        let Batch { bytes: len, iterations, verify, .. } = batch;
        if !verify {
            return Ok(());
        }
        for iteration in iterations.saturating_sub(slots)..iterations {
            let (offset, mut copy) = (iteration % slots * len, vec![0; len]);
            match &self.sink {
                BenchBuffer::Host(bytes) => copy.copy_from_slice(&bytes[offset..][..len]),
                BenchBuffer::Gpu(buffer) => buffer.read(offset, &mut copy)?,
            }
            let mut words = copy.as_chunks().0.iter().zip(shift(iteration) / 4..);
            if let Some(wrong) = words.position(|(&word, index)| u32::from_ne_bytes(word) != expected(index))
            {
                bail!("wrong data at byte {} of {len} in {}", wrong * 4, batch.operation.title());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::messages::BenchOperation;

    #[test]
    fn only_the_last_message_passes() {
        let batch = Batch {
            operation: BenchOperation::Stream,
            bytes: 64,
            iterations: 3,
            in_graph: false,
            verify: true,
        };
        let mut data = BenchData::new(Payload::Gradients, 1, 64, 1, None).unwrap();
        for (iteration, rank, passes) in [(2, 1, true), (1, 1, false), (2, 0, false)] {
            let (BenchBuffer::Host(source), BenchBuffer::Host(sink)) = (&data.source, &mut data.sink) else {
                panic!()
            };
            sink.copy_from_slice(&source[shift(iteration)..][..64]);
            assert_eq!(data.check_from(rank, batch, 1).is_ok(), passes);
        }
    }
}
