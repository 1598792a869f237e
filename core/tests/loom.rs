//! Model-checks the shared rings. `make test` builds this with `--cfg loom`.
#![cfg(loom)]

use std::sync::Arc;

use loom::thread;
use putlane_core::base::sync::{AtomicU64, Ordering::Relaxed};
use putlane_core::put::ring::channel::{self, Channel, LINE_WORDS, Wire};

/// Two rings of two lines, the smallest that carry anything, and one word that stands for the staging ring.
struct Memory {
    rings: [Vec<AtomicU64>; 2],
    staged: AtomicU64,
}

struct End(Arc<Memory>, usize);

impl Wire for End {
    fn inbox(&self) -> &[AtomicU64] {
        &self.0.rings[self.1]
    }

    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        channel::store(&self.0.rings[1 - self.1], at, record);
        true
    }
}

fn ends() -> (End, End) {
    let rings = [(); 2].map(|()| (0..2 * LINE_WORDS).map(|_| AtomicU64::new(0)).collect());
    let memory = Arc::new(Memory { rings, staged: AtomicU64::new(0) });
    (End(memory.clone(), 0), End(memory, 1))
}

/// The last position before the wrap.
const START: u32 = u32::MAX;

#[test]
fn a_record_is_whole_or_absent_and_publishes_its_payload() {
    loom::model(|| {
        let (mut writer, reader) = ends();
        let writing = thread::spawn(move || {
            writer.0.staged.store(7, Relaxed);
            Channel::new(START).send(&mut writer, 5, &[9])
        });
        let mut channel = Channel::new(START);
        let early = channel.receive(&reader).unwrap().map(|_| reader.0.staged.load(Relaxed));
        assert!(writing.join().unwrap());
        let staged = early.or_else(|| channel.receive(&reader).unwrap().map(|_| 7)).unwrap();
        let record = channel.received();
        assert_eq!((record.progress(), record.body(), staged), (5, &[9][..], 7));
        assert!(channel.receive(&reader).unwrap().is_none());
    });
}

#[test]
fn a_payload_is_overwritten_only_after_its_credit() {
    loom::model(|| {
        let (mut writer, mut reader) = ends();
        let mut channel = Channel::new(START);
        writer.0.staged.store(1, Relaxed);
        assert!(channel.send(&mut writer, 0, &[1]));
        assert!(!channel.send(&mut writer, 0, &[2]), "the last line is kept for a credit");
        let reading = thread::spawn(move || {
            let mut channel = Channel::new(START);
            let first = (channel.receive(&reader).unwrap().unwrap().body()[0], reader.0.staged.load(Relaxed));
            channel.send(&mut reader, 0, &[]);
            let second = channel
                .receive(&reader)
                .unwrap()
                .map(|record| (record.body()[0], reader.0.staged.load(Relaxed)));
            (first, second)
        });
        if channel.receive(&writer).unwrap().is_some() {
            writer.0.staged.store(2, Relaxed);
            assert!(channel.send(&mut writer, 0, &[2]));
        }
        let (first, second) = reading.join().unwrap();
        assert_eq!(first, (1, 1));
        assert!(second.is_none_or(|second| second == (2, 2)));
    });
}
