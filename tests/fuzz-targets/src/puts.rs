//! An inbox that is handed any batch, whose data lands late.

use std::cell::Cell;

use putlane_core::Error;
use putlane_core::region::Span;
use putlane_core::rma::{Inbox, MAX_COPIED, Outbox, RelayRx, Signal};

const BATCH: u32 = 0;

#[derive(Default)]
struct SlowLink {
    batch: Vec<u8>,
    batches_posted: u32,
    /// Each receive of data: its length, and how often it has been asked about.
    data: Vec<(u64, u32)>,
    landed: usize,
    stores: Cell<u64>,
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

    fn receive(&mut self, _: u64, place: Span) -> Result<Option<u32>, Error> {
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

    fn write(&self, _: u64, _: u64, bytes: &[u8]) -> Result<(), Error> {
        assert!(bytes.len() as u64 <= MAX_COPIED);
        self.store()
    }

    fn signal(&self, _: u64, _: Signal) -> Result<(), Error> {
        self.store()
    }
}

/// The input as a batch, and as one record for each byte, which takes it past the parser.
pub fn from_any_origin(input: &[u8]) {
    let record = |&byte: &u8| [u64::from(byte % 7 + 1), 0, 0, u64::from(byte == 0)].map(u64::to_le_bytes);
    for batch in [input.to_vec(), input.iter().flat_map(record).flatten().collect()] {
        let (mut inbox, mut outbox) = (Inbox::default(), Outbox::<()>::default());
        let mut link = SlowLink { batch, ..Default::default() };
        // Only a long pause keeps the inbox from posting its next receive, and the records above have none.
        let has_long_pause = link.batch == input && input.contains(&7);
        if (0..3 * input.len() + 4).all(|_| inbox.progress(&mut link, &mut outbox).is_ok()) {
            assert!(!inbox.is_busy() && (link.batches_posted == 2 || has_long_pause));
            assert_eq!(inbox.landed(), link.data.len() as u64 + link.stores.get());
        }
    }
}
