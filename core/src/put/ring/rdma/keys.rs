//! The remote keys (rkeys) of one region: one for each rail, each after its 16-bit length.

use crate::Error;
use crate::base::codec::Reader;

/// The bytes that stand for one rail's key in the list.
pub fn entry(rkey: &[u8]) -> impl Iterator<Item = u8> {
    (rkey.len() as u16).to_le_bytes().into_iter().chain(rkey.iter().copied())
}

/// The key of one rail.
pub fn of_rail(list: &[u8], rail: usize) -> Result<&[u8], Error> {
    let mut reader = Reader::new(list, "list of remote keys");
    for _ in 0..rail {
        reader.blob()?;
    }
    reader.blob().ok().filter(|rkey| !rkey.is_empty()).ok_or(reader.damaged())
}

/// Whether an rkey, as UCX packs it, lets an adapter reach the memory. UCX reports success even where none has taken it.
///
/// It starts with a bit for each memory domain and the type of the memory. A length and a key follow for each domain.
pub fn reaches_adapter(rkey: &[u8]) -> bool {
    let mut reader = Reader::new(rkey, "remote key");
    let (Ok(domains), Ok(_)) = (reader.u64(), reader.u8()) else { return false };
    (0..domains.count_ones()).any(|_| reader.u8().is_ok_and(|len| len > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rail_finds_its_own_key() {
        let list: Vec<u8> = [&b"one"[..], b"", b"three"].into_iter().flat_map(entry).collect();
        assert_eq!(list[..5], *b"\x03\0one");
        let found = [0, 1, 2, 3].map(|rail| of_rail(&list, rail).ok());
        assert_eq!(found, [Some(&b"one"[..]), None, Some(b"three"), None]);
    }

    #[test]
    fn only_a_domain_with_a_key_counts() {
        let rkey = |domains: u64, rest: &[u8]| [&domains.to_le_bytes()[..], &[1], rest].concat();
        assert!(reaches_adapter(&rkey(0b10, &[2, 7, 7])) && reaches_adapter(&rkey(0b11, &[0, 2, 7, 7])));
        // What follows the keys describes the memory's device.
        assert!(!reaches_adapter(&rkey(0, &[5])) && !reaches_adapter(&rkey(0b1, &[0, 5])));
        assert!(!reaches_adapter(&[]));
    }
}
