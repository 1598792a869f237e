//! What every lane must do. Each case has a sender's and a receiver's half.

use nccl_sys::host::Outcome;
use nccl_sys::{INVALID_USAGE, REMOTE_ERROR};

use crate::{assert_same, eventually, pattern};

/// What fresh buffers hold.
pub const UNTOUCHED: u8 = 0xEE;

/// Part of a buffer, with its tag.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    pub buffer: usize,
    pub offset: usize,
    pub len: usize,
    pub tag: i32,
}

/// One end of a connection.
pub trait End {
    /// A new registered buffer, full of [`UNTOUCHED`].
    fn buffer(&mut self, len: usize) -> Slice;
    /// Deregisters and frees a buffer.
    fn release(&mut self, buffer: Slice);
    fn write(&mut self, slice: Slice, bytes: &[u8]);
    fn read(&mut self, slice: Slice) -> Vec<u8>;
    fn try_send(&mut self, slice: Slice) -> Outcome<Option<usize>>;
    fn try_receive(&mut self, slices: &[Slice], completion_optional: bool) -> Outcome<Option<usize>>;
    fn test(&mut self, request: usize) -> Outcome<Option<Vec<usize>>>;
    /// Waits until the other end has come as far.
    fn meet(&mut self);

    fn send(&mut self, slice: Slice) -> usize {
        eventually(|| self.try_send(slice).unwrap())
    }

    fn receive(&mut self, slices: &[Slice]) -> usize {
        eventually(|| self.try_receive(slices, false).unwrap())
    }

    fn wait(&mut self, request: usize) -> Vec<usize> {
        eventually(|| self.test(request).unwrap())
    }

    /// Sends the pattern of `seed` from `slice`, and waits.
    fn send_pattern(&mut self, slice: Slice, seed: usize) {
        self.write(slice, &pattern(seed as u64, slice.len));
        let request = self.send(slice);
        assert_eq!(self.wait(request), [slice.len]);
    }

    /// Receives into `slice`, and checks that `len` bytes of the pattern of `seed` came.
    fn receive_pattern(&mut self, slice: Slice, len: usize, seed: usize) {
        let request = self.receive(&[slice]);
        assert_eq!(self.wait(request), [len]);
        self.expect_pattern(slice.part(0, len), seed);
    }

    /// Sends or receives one verified message in a new buffer, and returns that.
    fn pass_message(&mut self, sends: bool, len: usize) -> Slice {
        let buffer = self.buffer(len);
        if sends {
            self.send_pattern(buffer, 1)
        } else {
            self.receive_pattern(buffer, len, 1)
        };
        buffer
    }

    #[track_caller]
    fn expect_pattern(&mut self, slice: Slice, seed: usize) {
        assert_same(&self.read(slice), &pattern(seed as u64, slice.len));
    }

    #[track_caller]
    fn expect_untouched(&mut self, slice: Slice) {
        assert_same(&self.read(slice), &vec![UNTOUCHED; slice.len]);
    }
}

impl Slice {
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self { offset: self.offset + offset, len, ..self }
    }

    pub fn tagged(self, tag: usize) -> Self {
        Self { tag: tag as i32, ..self }
    }
}

pub type Case = fn(&mut dyn End, bool);

pub const CASES: [(&str, Case); 8] = [
    ("sizes", every_size_arrives_and_nothing_beside_it),
    ("groups", tags_pick_buffers_within_the_oldest_group),
    ("full pipeline", only_the_last_request_needs_testing),
    ("wrap-around", thousands_of_messages_keep_their_order),
    ("optional completion", optional_completions_lose_nothing),
    ("registrations", buffers_come_and_go),
    ("idle sender", a_finished_send_needs_no_more_calls),
    ("oversized send", an_oversized_send_fails_and_writes_nothing),
];

pub fn every_size_arrives_and_nothing_beside_it(end: &mut dyn End, sends: bool) {
    const SIZES: [usize; 14] =
        [0, 1, 2, 3, 8, 63, 4097, 32767, 65536, 65537, 200_000, 1 << 20, (1 << 20) + 19, (9 << 20) + 5];
    let buffer = end.buffer(10 << 20);
    for (seed, (len, offset)) in SIZES.into_iter().flat_map(|len| [(len, 256), (len, 259)]).enumerate() {
        if sends {
            end.send_pattern(buffer.part(offset * 2, len), seed);
            continue;
        }
        end.write(buffer.part(0, len + 1024), &vec![UNTOUCHED; len + 1024]);
        // Every other send is shorter than its receive.
        end.receive_pattern(buffer.part(offset, len + seed % 2 * 500), len, seed);
        end.expect_untouched(buffer.part(0, offset));
        end.expect_untouched(buffer.part(offset + len, 700));
    }
}

fn tags_pick_buffers_within_the_oldest_group(end: &mut dyn End, sends: bool) {
    const ROOM: usize = 128 << 10;
    let buffer = end.buffer(9 * ROOM);
    let slice = |tag: usize| buffer.part(tag * ROOM, if sends { tag * 16_001 } else { ROOM }).tagged(tag);
    if sends {
        end.meet();
        for tag in [5, 0, 7, 2, 1, 6, 3, 4] {
            assert_eq!(end.try_send(slice(8)), Ok(None), "tag 8 belongs to the second receive");
            end.send_pattern(slice(tag), tag);
        }
        return end.send_pattern(slice(8), 8);
    }
    let (group, single) = (end.receive(&[0, 1, 2, 3, 4, 5, 6, 7].map(slice)), end.receive(&[slice(8)]));
    assert_eq!(end.test(group), Ok(None));
    end.meet();
    assert_eq!(end.wait(group), [0, 1, 2, 3, 4, 5, 6, 7].map(|tag| tag * 16_001));
    assert_eq!(end.wait(single), [8 * 16_001]);
    (0..9).for_each(|tag| end.expect_pattern(slice(tag).part(0, tag * 16_001), tag));
}

fn only_the_last_request_needs_testing(end: &mut dyn End, sends: bool) {
    const LEN: usize = 70_000;
    let buffer = end.buffer(256 * LEN);
    let slice = |index: usize| buffer.part(index * LEN, LEN).tagged(index % 8);
    let requests: Vec<usize> = if sends {
        end.write(buffer, &pattern(1, buffer.len));
        (0..256).map(|index| end.send(slice(index))).collect()
    } else {
        (0..32)
            .map(|group| end.receive(&[0, 1, 2, 3, 4, 5, 6, 7].map(|index| slice(group * 8 + index))))
            .collect()
    };
    for request in requests.into_iter().rev() {
        assert_eq!(end.wait(request), vec![LEN; if sends { 1 } else { 8 }]);
    }
    end.expect_pattern(buffer, 1);
}

/// Message `index` of a stream, in a buffer that has room for all of them.
fn streamed(buffer: Slice, index: usize) -> Slice {
    buffer.part(index * 512, 512)
}

fn stream(end: &mut dyn End, sends: bool, count: usize, completion_optional: bool) {
    let buffer = end.buffer(count * 512);
    if sends {
        end.write(buffer, &pattern(2, buffer.len));
    }
    let mut open = std::collections::VecDeque::new();
    for index in 0..count + 8 {
        if index >= 8 {
            assert_eq!(end.wait(open.pop_front().unwrap()), [512]);
        }
        if index < count {
            let slice = streamed(buffer, index);
            let receive =
                |end: &mut dyn End| eventually(|| end.try_receive(&[slice], completion_optional).unwrap());
            open.push_back(if sends { end.send(slice) } else { receive(end) });
        }
    }
    // A receive whose completion is optional may be done before its data is there.
    end.meet();
    end.expect_pattern(buffer, 2);
}

fn thousands_of_messages_keep_their_order(end: &mut dyn End, sends: bool) {
    stream(end, sends, 1500, false);
}

fn optional_completions_lose_nothing(end: &mut dyn End, sends: bool) {
    stream(end, sends, 500, true);
}

pub fn buffers_come_and_go(end: &mut dyn End, sends: bool) {
    // A freed buffer's address is usually the next one's, so a stale mapping would take the data.
    for seed in 0..40 {
        let buffer = end.buffer(100_000);
        if sends {
            end.send_pattern(buffer, seed)
        } else {
            end.receive_pattern(buffer, buffer.len, seed)
        }
        end.release(buffer);
    }
}

fn a_finished_send_needs_no_more_calls(end: &mut dyn End, sends: bool) {
    let buffer = end.buffer(16 * 60_000);
    let slices = (0..16).map(|index| buffer.part(index * 60_000, 60_000));
    if sends {
        end.write(buffer, &pattern(3, buffer.len));
    }
    let requests: Vec<usize> =
        slices.map(|slice| if sends { end.send(slice) } else { end.receive(&[slice]) }).collect();
    requests.into_iter().for_each(|request| assert_eq!(end.wait(request), [60_000]));
    // The sender sits here, making no call, until the receiver has everything.
    end.meet();
    end.expect_pattern(buffer, 3);
}

fn an_oversized_send_fails_and_writes_nothing(end: &mut dyn End, sends: bool) {
    let buffer = end.buffer(200_000);
    if sends {
        end.write(buffer, &pattern(4, buffer.len));
        assert_eq!(eventually(|| end.try_send(buffer.part(0, 100_001)).transpose()), Err(INVALID_USAGE));
    } else {
        let request = end.receive(&[buffer.part(0, 100_000)]);
        assert_eq!(eventually(|| end.test(request).transpose()), Err(REMOTE_ERROR));
        end.expect_untouched(buffer);
    }
}
