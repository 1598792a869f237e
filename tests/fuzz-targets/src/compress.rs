//! The codec for floating-point bytes.

use std::cell::RefCell;

use putlane_core::compress::{self, Effort, InstructionSet};

thread_local! {
    /// It keeps what earlier inputs left in it, as a lane's does.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; compress::SCRATCH]);
}

fn decode(set: InstructionSet, coded: &[u8], len: usize) -> Option<Vec<u8>> {
    let mut raw = vec![0; len];
    SCRATCH.with_borrow_mut(|scratch| set.decode(coded, &mut raw, scratch)).ok().map(|()| raw)
}

/// Every instruction set refuses the input, or reads the same bytes from it.
fn decode_with_all(coded: &[u8], len: usize) -> Option<Vec<u8>> {
    let mut results = InstructionSet::all().map(|set| decode(set, coded, len));
    let first = results.next().unwrap();
    assert!(results.all(|other| other == first));
    first
}

/// The input is a raw length in two bytes, and then a coded piece.
pub fn from_a_lying_peer(input: &[u8]) {
    if let Some((len, coded)) = input.split_first_chunk() {
        decode_with_all(coded, u16::from_le_bytes(*len).into());
    }
}

/// The input is a few choices, and then bytes that are repeated to make a piece. The coded piece is also decoded with
/// one byte changed, which reaches further into the decoder than input that is made from nothing.
pub fn round_trip(input: &[u8]) {
    let Some((&[choice, stripes, rest, place, flip], bytes)) = input.split_first_chunk() else { return };
    let effort = if choice & 1 == 0 { Effort::Fast } else { Effort::Thorough };
    // Few inputs ask for a long piece, since it takes the time of many short ones.
    let stripes = if choice >> 4 == 8 { stripes } else { stripes % 8 };
    let len = usize::from(u16::from_be_bytes([stripes, rest]));
    // Each repetition may be raised above the last, as the rows of a tensor differ in scale.
    let raised = |at: usize| bytes[at % bytes.len()].wrapping_add((at / 1024) as u8 & choice >> 1);
    let raw: Vec<u8> = (0..if bytes.is_empty() { 0 } else { len }).map(raised).collect();

    let mut coded = vec![0; raw.len()];
    let Some(len) = SCRATCH.with_borrow_mut(|scratch| compress::encode(&raw, &mut coded, scratch, effort))
    else {
        return;
    };
    let (set, coded) = (compress::instruction_set(), &mut coded[..len]);
    assert_eq!(decode(set, coded, raw.len()).as_ref(), Some(&raw));
    coded[usize::from(place) * len / 256] ^= flip;
    decode(set, coded, raw.len());
}
