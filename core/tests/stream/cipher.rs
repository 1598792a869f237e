//! A cipher that only shows whether each record is opened once, whole and in order.

use putlane_core::link::sealed::{Cipher, STORAGE_BYTES, Sealed, TAG_BYTES};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::machine::Failure;

/// The records that it has sealed and opened.
#[derive(Default)]
pub struct Checksums([u64; 2]);

pub type SealedStream = Sealed<Checksums, Vec<u8>>;

pub fn sealed_stream() -> SealedStream {
    Sealed::new(Checksums::default(), vec![0; STORAGE_BYTES]).unwrap()
}

impl Checksums {
    fn tag(&mut self, direction: usize, plain: &[u8]) -> [u8; TAG_BYTES] {
        self.0[direction] += 1;
        xxh3_128_with_seed(plain, self.0[direction]).to_le_bytes()
    }
}

impl Cipher for Checksums {
    type Error = Failure;

    fn seal(&mut self, plain: &[u8], sealed: &mut [u8]) -> Result<(), Failure> {
        sealed[..TAG_BYTES].copy_from_slice(&self.tag(0, plain));
        sealed[TAG_BYTES..][..plain.len()].copy_from_slice(plain);
        Ok(())
    }

    fn open(&mut self, sealed: &[u8], plain: &mut [u8]) -> bool {
        assert!(plain.len() >= sealed.len());
        let (tag, body) = sealed.split_at(TAG_BYTES);
        plain[..body.len()].copy_from_slice(body);
        tag == self.tag(1, body)
    }
}

mod tests {
    use std::io::Read;

    use putlane_core::Error;

    use super::*;

    /// What one record for each of these lengths puts on the wire.
    fn wire(stream: &mut SealedStream, lengths: &[usize]) -> Vec<u8> {
        let mut wire = Vec::new();
        for &len in lengths {
            let socket = |bytes: &[u8]| Ok(std::io::Write::write(&mut wire, bytes).unwrap());
            assert_eq!(stream.write([&[1], &vec![2; len - 1]], socket), Ok(len));
        }
        wire
    }

    #[test]
    fn any_flipped_bit_is_an_error_that_needs_no_further_byte() {
        let whole = wire(&mut sealed_stream(), &[3, 40]);
        for bit in 0..whole.len() * 8 {
            let mut flipped = whole.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            let (mut stream, mut left, mut plain) = (sealed_stream(), &flipped[..], [0; 100]);
            let mut read = |stream: &mut SealedStream| {
                stream.read([&mut plain, &mut []], |room| Ok(left.read(room).unwrap()))
            };
            if bit / 8 >= 23 {
                assert_eq!(read(&mut stream), Ok(3));
                assert!(stream.holds_input());
            }
            assert_eq!(read(&mut stream), Err(Failure::Core(Error::Forged)));
        }
    }

    #[test]
    fn the_end_of_the_socket_within_a_record_is_found_at_once() {
        let whole = wire(&mut sealed_stream(), &[40]);
        for cut in 0..whole.len() {
            let (mut left, closed) = (&whole[..cut], Failure::Core(Error::LeftEarly));
            let socket =
                |room: &mut [u8]| Some(left.read(room).unwrap()).filter(|&got| got > 0).ok_or(closed);
            assert_eq!(sealed_stream().read([&mut [0; 100], &mut []], socket), Err(closed));
        }
    }

    #[test]
    fn later_records_do_not_count_against_one_that_has_arrived() {
        let mut stream = sealed_stream();
        wire(&mut stream, &[100, 5, 7]);
        let mut room = 9;
        assert_eq!(stream.write([&[0; 50], &[]], |_| Ok(std::mem::take(&mut room))), Ok(0));
        let behind = [0, 9, 10, 9 + 27, 9 + 28, 9 + 27 + 25, 9 + 27 + 26].map(|n| stream.plaintext_behind(n));
        assert_eq!(behind, [0, 0, 7, 7, 12, 12, 112]);
    }
}
