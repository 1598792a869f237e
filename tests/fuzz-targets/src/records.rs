//! Both ends of the put protocol against a peer whose records have good checksums and any content.

use std::rc::Rc;

use putlane_core::Error;
use putlane_core::base::sync::AtomicU64;
use putlane_core::memory::region::Span;
use putlane_core::put::ring::channel::{self, Channel, MAX_BODY_WORDS, Wire, join};
use putlane_core::put::ring::{
    Destination, PostedBuffer, PutState, ReceiveLane, Receiver, RingTerms, Route, SendLane, Sender, Transport,
};

const TERMS: RingTerms = RingTerms { staging_bytes: 256, first_id: u32::MAX - 1 };

/// A lane that copies nothing, and fails the test at any access out of range. A buffer is only its length.
struct Checker {
    inbox: Rc<[AtomicU64]>,
    outbox: Rc<[AtomicU64]>,
}

fn assert_within(offset: u64, len: u64, size: impl Into<u64>) {
    assert!(offset.checked_add(len).unwrap() <= size.into());
}

impl Wire for Checker {
    fn inbox(&self) -> &[AtomicU64] {
        &self.inbox
    }

    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        channel::store(&self.outbox, at, record);
        true
    }
}

impl Transport for Checker {
    type Error = Error;
    type Ticket = ();

    fn flush(&mut self) -> Result<bool, Error> {
        Ok(true)
    }
}

impl ReceiveLane for Checker {
    type Sink = u64;

    fn start(&mut self, staged_at: u32, len: u32, sink: &u64, offset: u64) -> Result<Option<()>, Error> {
        assert_within(staged_at.into(), len.into(), TERMS.staging_bytes);
        assert_within(offset, len.into(), *sink);
        Ok(Some(()))
    }

    fn poll(&mut self, _: &mut ()) -> Result<bool, Error> {
        Ok(true)
    }

    fn fill(&mut self, sink: &u64, message: &[u8]) -> Result<(), Error> {
        assert_within(0, message.len() as u64, *sink);
        Ok(())
    }

    fn pull(&mut self, sink: &u64, _: u64, done: u64, len: u64) -> Result<u64, Error> {
        assert_within(0, len, *sink);
        Ok(len - done)
    }
}

impl SendLane for Checker {
    type Source = u64;
    type Place = u64;

    fn route(&mut self, _: &u64, target: &PostedBuffer, _: u64) -> Result<Option<Route<u64>>, Error> {
        let routes = [Route::Staged { piece: 64 }, Route::Direct(target.span.len), Route::Pulled(8)];
        Ok(Some(routes[(target.region % 3) as usize]))
    }

    fn start(
        &mut self,
        source: &u64,
        offset: u64,
        len: u64,
        to: Destination<u64>,
    ) -> Result<Option<()>, Error> {
        assert_within(offset, len, *source);
        match to {
            Destination::Direct(size) => assert_within(offset, len, size),
            Destination::Staging(at) => assert_within(at.into(), len, TERMS.staging_bytes),
        }
        Ok(Some(()))
    }

    fn poll(&mut self, _: &mut ()) -> Result<PutState, Error> {
        Ok(PutState::Done)
    }
}

/// Reads mostly small numbers, on both sides of zero, since those are the ones that the protocol accepts.
struct Script<'a>(std::slice::Iter<'a, u8>);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.next().copied().unwrap_or(0)
    }

    fn half(&mut self) -> u32 {
        match self.byte() {
            0x80 => u32::from_le_bytes([(); 4].map(|()| self.byte())),
            small => small as i8 as u32,
        }
    }
}

pub fn from_a_lying_peer(input: &[u8]) {
    let [one, other] = [(); 2].map(|()| (0..256).map(|_| AtomicU64::new(0)).collect::<Rc<[_]>>());
    let mut theirs = Checker { inbox: one.clone(), outbox: other.clone() };
    let (ours, mut liar) = (&mut Checker { inbox: other, outbox: one }, Channel::new(TERMS.first_id));
    let (mut sender, mut receiver) = (Sender::<_, 4, 2>::new(TERMS), Receiver::<_, 2>::new(TERMS));
    let mut script = Script(input.iter());
    let we_send = script.byte().is_multiple_of(2);
    while let Some(step) = script.0.next() {
        let (size, tag) = (u64::from(script.byte()), i32::from(step >> 7));
        let buffer =
            (size, PostedBuffer { tag, span: Span { base: 8, len: size }, ..PostedBuffer::default() });
        let outcome = match (step % 4, we_send) {
            (0, _) => {
                let words = size as usize % (MAX_BODY_WORDS + 1);
                let body: Vec<u64> = (0..words).map(|_| join(script.half(), script.half())).collect();
                while liar.receive(&theirs).unwrap().is_some() {}
                liar.send(&mut theirs, script.half(), &body);
                Ok(())
            }
            (1, true) => sender.send(ours, size, size, tag).map(drop),
            (2, true) => sender.send_inline(ours, &[0; 256][..size as usize], tag).map(drop),
            (_, true) => sender.progress(ours),
            (1, false) => receiver.post(ours, &[buffer; 2][..=usize::from(step >> 6 & 1)], false).map(drop),
            (2, false) => receiver.take_inline(ours, &size, size, tag).map(drop),
            (_, false) => receiver.progress(ours).map(|_| _ = receiver.take(size as i8 as u32)),
        };
        // An error ends a real connection too.
        if outcome.is_err() {
            return;
        }
    }
}
