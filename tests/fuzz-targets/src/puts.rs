//! An inbox that is handed any batch, whose data lands late.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;

use putlane_core::Error;
use putlane_core::group::rma::{BufferKey, GpuWrite, Inbox, MAX_CARRIED, Outbox, RelayRx, Signal};
use putlane_core::memory::region::{RegionKey, Span};

const BATCH: u32 = 0;
const KINDS: [u64; 11] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11];
/// A store in GPU memory is ordered as an addition is.
const ADDITIONS: [u64; 2] = [4, 8];
const LANDING_LATE: [u64; 2] = [2, 11];

#[derive(Default)]
struct SlowLink {
    batch: Vec<u8>,
    batches_posted: u32,
    /// Each receive of data: its length, and how often it has been asked about.
    data: Vec<(u64, u32)>,
    landed: usize,
    stores: Cell<u64>,
    data_before_additions: VecDeque<usize>,
}

impl SlowLink {
    fn store(&self) -> Result<(), Error> {
        assert_eq!(self.landed, self.data.len(), "a store overtook data");
        self.stores.set(self.stores.get() + 1);
        Ok(())
    }
}

impl RelayRx for SlowLink {
    type Error = Error;

    fn receive_batch(&mut self) -> Result<Option<u32>, Error> {
        self.batches_posted += 1;
        Ok(Some(BATCH))
    }

    fn batch(&self) -> &[u8] {
        assert_eq!(self.batches_posted, 1, "a batch was read while a receive was open in it");
        &self.batch
    }

    fn receive(&mut self, _: RegionKey, place: Span) -> Result<Option<u32>, Error> {
        self.data.push((place.len, 0));
        Ok(Some(self.data.len() as u32))
    }

    fn received(&mut self, id: u32) -> Result<Option<u64>, Error> {
        if id == BATCH {
            return Ok((self.batches_posted == 1).then_some(self.batch.len() as u64));
        }
        let (len, asked) = &mut self.data[id as usize - 1];
        *asked += 1;
        self.landed += usize::from(*asked == 3);
        Ok((*asked >= 3).then_some(*len))
    }

    fn write(&self, _: RegionKey, _: u64, bytes: &[u8]) -> Result<(), Error> {
        assert!(bytes.len() as u64 <= MAX_CARRIED);
        self.store()
    }

    fn write_on_gpu(
        &mut self,
        region: RegionKey,
        _: u64,
        part: Range<usize>,
    ) -> Result<Option<GpuWrite>, Error> {
        let len = self.batch()[part].len() as u64;
        assert!(len <= MAX_CARRIED);
        Ok(self.receive(region, Span { base: 0, len })?.map(|id| GpuWrite { id, is_ordered: false }))
    }

    fn is_written(&mut self, id: u32) -> Result<bool, Error> {
        Ok(self.received(id)?.is_some())
    }

    fn signal(&self, _: RegionKey, _: Signal) -> Result<(), Error> {
        self.store()
    }

    fn add(&mut self, _: RegionKey, _: Signal) -> Result<Option<u32>, Error> {
        // Data behind it may be on its way already, so the batch tells how much must have landed.
        assert!(
            self.data_before_additions.pop_front().is_none_or(|count| self.landed >= count),
            "an addition overtook data"
        );
        self.stores.set(self.stores.get() + 1);
        Ok(Some(0))
    }

    fn store_on_gpu(&mut self, region: RegionKey, signal: Signal) -> Result<Option<u32>, Error> {
        self.add(region, signal)
    }

    fn is_added(&mut self, _: RegionKey, _: u32) -> Result<bool, Error> {
        Ok(true)
    }

    fn receive_reply(&mut self, _: BufferKey) -> Result<Option<u32>, Error> {
        unreachable!("a reply to no get was received")
    }

    fn release_destination(&mut self, _: BufferKey) {
        unreachable!("a reply to no get has landed")
    }
}

/// The input as a batch, and as one record for each byte, which takes it past the parser.
pub fn from_any_origin(input: &[u8]) {
    let kinds: Vec<u64> = input.iter().map(|&byte| KINDS[usize::from(byte) % KINDS.len()]).collect();
    let records = kinds.iter().flat_map(|&kind| [kind, 0, 0, 0]).flat_map(u64::to_le_bytes).collect();
    let data_before = |at: usize| kinds[..at].iter().filter(|kind| LANDING_LATE.contains(kind)).count();
    let counts = (0..kinds.len()).filter(|&at| ADDITIONS.contains(&kinds[at])).map(data_before).collect();
    for (batch, data_before_additions) in [(input.to_vec(), VecDeque::new()), (records, counts)] {
        let (mut inbox, mut outbox) = (Inbox::default(), Outbox::default());
        let mut link = SlowLink { batch, data_before_additions, ..Default::default() };
        // Only a long pause keeps the inbox from posting its next receive, and the records above have none.
        let has_long_pause = link.batch == input && input.contains(&7);
        if (0..3 * input.len() + 4).all(|_| inbox.progress(&mut link, &mut outbox).is_ok()) {
            assert!(!inbox.is_busy() && (link.batches_posted == 2 || has_long_pause));
            assert_eq!(inbox.landed(), link.data.len() as u64 + link.stores.get());
        }
    }
}
