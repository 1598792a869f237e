//! Both ends of a control socket, which are handed any frames.

use putlane_core::put::stream::{
    Arrival, BlockSource, Frame, Header, Landing, Matching, Receiver, SHORT, Sender, SocketSet, StreamBlock,
};

const STAGING: u32 = 512 << 10;
/// Lengths on either side of each limit.
const LENGTHS: [u32; 10] =
    [0, 1, 64, SHORT, SHORT + 1, STAGING / 4, STAGING / 4 + 1, STAGING / 2, STAGING, u32::MAX];

/// The input as a control socket's bytes, and as one frame for every four, which takes it past the parser.
pub fn from_a_lying_peer(input: &[u8]) {
    let (mut parsed, mut rest) = (Vec::new(), input);
    while let Ok(Some((frame, len @ 1..))) = Frame::decode(rest) {
        assert_eq!(Frame::decode(&frame.encode()), Ok(Some((frame, len))));
        parsed.push(frame);
        rest = &rest[len..];
    }
    for frames in [parsed, input.as_chunks().0.iter().map(make_frame).collect()] {
        receive(&frames);
        send(&frames);
    }
}

fn make_frame(&[kind, data_sockets, first, second]: &[u8; 4]) -> Frame {
    let length = |byte: u8| LENGTHS[usize::from(byte) % LENGTHS.len()];
    let (block, tag) =
        (StreamBlock { len: length(first), data_sockets: SocketSet(data_sockets) }, i32::from(kind >> 7));
    let [is_next, is_early, needs_ready] = [8, 16, 32].map(|bit| kind & bit != 0);
    let (order, total) = (if is_next { Matching::Next } else { Matching::ByTag }, length(second).into());
    match kind % 8 {
        0..=2 => Frame::Message(Header { tag, total, order, is_early, needs_ready }, block),
        3 => Frame::More(block),
        4 => Frame::Ask,
        5 => Frame::Credit { absorbed: first.into(), freed: length(second) },
        _ => Frame::Ready { receive: first.into(), tag, len: total },
    }
}

/// No byte may be placed outside a buffer or the holding ring. Each sink is its buffer's length, and a ready record in
/// the input posts one.
fn receive(frames: &[Frame]) {
    let mut receiver = Receiver::<u64>::new(STAGING, u32::MAX);
    for &frame in frames {
        let arrival = match frame {
            Frame::Ready { tag, len, .. } => {
                receiver.post([(len, tag, len)].into_iter()).map(|_| Arrival::Nothing)
            }
            Frame::Credit { absorbed, .. } => {
                let _ = receiver.take(absorbed);
                continue;
            }
            _ => receiver.hear(frame),
        };
        match arrival {
            Ok(Arrival::Land(landing)) => land(&mut receiver, &landing),
            Ok(Arrival::Hold { at, len }) => assert!(u64::from(at) + u64::from(len) <= STAGING.into()),
            Ok(Arrival::Nothing) => {}
            Err(_) => return,
        }
        receiver.filled_ring();
        while let Some(landing) = receiver.next_held().transpose() {
            let Ok(landing) = landing else { return };
            land(&mut receiver, &landing);
        }
        assert!(std::iter::from_fn(|| receiver.next_report()).nth(1000).is_none());
    }
}

fn land(receiver: &mut Receiver<u64>, landing: &Landing<u64>) {
    let Landing { sink: room, offset, block, origin, .. } = *landing;
    assert!(offset + u64::from(block.len) <= room && block.len <= STAGING / 4);
    assert!(block.pieces().all(|(_, at, len)| at + len <= block.len));
    if let BlockSource::Held(room) = origin {
        receiver.taken_from_ring(room, block.len);
    }
    receiver.landed(landing);
}

/// No message may leave without room for it. A message in the input is one to send.
fn send(frames: &[Frame]) {
    let (mut sender, mut longest_offered) = (Sender::new(STAGING), 0);
    for &frame in frames {
        if let Frame::Ready { len, .. } = frame {
            longest_offered = longest_offered.max(len);
        }
        let outcome = match frame {
            Frame::Message(Header { tag, total, order, .. }, block) => {
                sender.admit(total, tag, order, !block.data_sockets.is_empty())
            }
            _ => sender.hear(frame).map(|()| None),
        };
        match outcome.map(|admission| admission.map(|admission| admission.header)) {
            Ok(Some(Header { is_early: true, total, .. })) => assert!(total <= u64::from(STAGING / 4)),
            Ok(Some(Header { total, .. })) => assert!(total <= longest_offered),
            Ok(None) => {}
            Err(_) => return,
        }
    }
}
