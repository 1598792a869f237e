//! The codec for floating-point bytes, through its public calls.

mod data;
mod format;

use data::{KINDS, Kind, stream};
use proptest::prelude::*;
use putlane_core::Error;
use putlane_core::compress::{self, Effort, InstructionSet, LONGEST, SCRATCH};

const EFFORTS: [Effort; 2] = [Effort::Fast, Effort::Thorough];

/// Storage that is used again and again, so that it holds what other pieces left there.
struct Codec {
    scratch: Vec<u8>,
    /// How far every buffer is moved from the alignment of its allocation.
    shift: usize,
}

impl Codec {
    fn new() -> Self {
        Self { scratch: stream(Kind::Noise, SCRATCH + 64, 0), shift: 0 }
    }

    fn encode(&mut self, set: InstructionSet, raw: &[u8], effort: Effort) -> Option<Vec<u8>> {
        let mut room = vec![0xa5; self.shift + raw.len()];
        let coded = &mut room[self.shift..];
        let len = set.encode(raw, coded, &mut self.scratch[self.shift..][..SCRATCH], effort)?;
        Some(coded[..len].to_vec())
    }

    fn decode(&mut self, set: InstructionSet, coded: &[u8], len: usize) -> Result<Vec<u8>, Error> {
        let mut raw = vec![0x5a; self.shift + len];
        set.decode(coded, &mut raw[self.shift..], &mut self.scratch[self.shift..][..SCRATCH])?;
        Ok(raw.split_off(self.shift))
    }

    /// Checks that the piece comes back if it is coded at all.
    fn round_trip(&mut self, set: InstructionSet, raw: &[u8], effort: Effort) -> Option<Vec<u8>> {
        let coded = self.encode(set, raw, effort)?;
        assert!(coded.len() <= raw.len() - raw.len() * 3 / 100);
        let back = self.decode(set, &coded, raw.len());
        assert!(
            back.as_deref() == Ok(raw),
            "{} bytes, {effort:?}, {}: {:?}",
            raw.len(),
            set.name(),
            back.err()
        );
        Some(coded)
    }

    /// The same with every instruction set, which must all write the same bytes.
    fn round_trips(&mut self, raw: &[u8], effort: Effort) -> Option<Vec<u8>> {
        let mut results = InstructionSet::all().map(|set| self.round_trip(set, raw, effort));
        let first = results.next().unwrap();
        assert!(results.all(|other| other == first), "{} bytes, {effort:?}", raw.len());
        first
    }

    fn ratio(&mut self, raw: &[u8], effort: Effort) -> f64 {
        let coded = self.round_trip(compress::instruction_set(), raw, effort);
        raw.len() as f64 / coded.map_or(raw.len(), |coded| coded.len()) as f64
    }
}

#[test]
fn every_short_length_comes_back_from_every_offset() {
    let (mut codec, bytes) = (Codec::new(), stream(Kind::Widened(2), 2048, 1));
    for len in 0..1400 {
        for offset in 0..4 {
            codec.shift = (len + 16 * offset) % 64;
            let effort = EFFORTS[len / 64 % 2];
            let coded = codec.round_trip(compress::instruction_set(), &bytes[offset..][..len], effort);
            assert!(coded.is_some() || len <= 512, "{len} bytes from {offset}");
        }
    }
}

#[test]
fn every_kind_comes_back_around_the_ends_of_runs_with_every_instruction_set() {
    let mut codec = Codec::new();
    for (kind, seed) in KINDS.into_iter().zip(0..) {
        let bytes = stream(kind, 70_000, seed);
        for (offset, len) in
            [(0, 4096), (0, 65_535), (0, 65_536), (1, 65_537), (2, 65_536 + 256), (3, 69_001)]
        {
            codec.round_trips(&bytes[offset..][..len], EFFORTS[len % 2]);
        }
    }
}

#[test]
fn the_longest_piece_comes_back_and_a_longer_one_is_refused() {
    let (mut codec, set) = (Codec::new(), compress::instruction_set());
    let bytes = stream(Kind::Bf16, LONGEST + 1, 2);
    for effort in EFFORTS {
        assert!(codec.round_trip(set, &bytes[..LONGEST], effort).is_some());
        assert_eq!(codec.encode(set, &bytes, effort), None);
    }
    assert!(matches!(codec.decode(set, &[0], LONGEST + 1), Err(Error::Invalid(_))));
}

#[test]
fn nans_keep_their_payloads() {
    let (mut codec, specials) = (Codec::new(), stream(Kind::Specials, 1 << 16, 3));
    let every_bf16_nan: Vec<u8> = (0..=u16::MAX).flat_map(|bits| (bits | 0x7f80).to_le_bytes()).collect();
    for effort in EFFORTS {
        assert!(codec.round_trips(&specials, effort).is_some());
        assert!(codec.round_trips(&every_bf16_nan, effort).is_some());
    }
}

#[test]
fn floats_shrink_wherever_the_piece_begins() {
    let mut codec = Codec::new();
    for (kind, fast, thorough) in [
        (Kind::Fp32, 1.19, 1.2),
        (Kind::Bf16, 1.47, 1.5),
        (Kind::Bf16Rows, 1.47, 1.49),
        (Kind::Widened(1), 2.95, 2.99),
        (Kind::Widened(2), 2.28, 2.31),
        (Kind::Widened(8), 1.78, 1.89),
        (Kind::Fp16, 1.0, 1.15),
        (Kind::Fp8, 1.0, 1.18),
        (Kind::Ll, 2.4, 2.4),
        (Kind::Embedding, 20.0, 20.0),
    ] {
        let bytes = stream(kind, (128 << 10) + 3, 4);
        for offset in 0..4 {
            let ratios = EFFORTS.map(|effort| codec.ratio(&bytes[offset..][..128 << 10], effort));
            assert!(ratios[0] >= fast && ratios[1] >= thorough, "{kind:?} from {offset}: {ratios:?}");
        }
    }
}

#[test]
fn the_sums_of_many_ranks_get_a_layout_of_their_own() {
    let ratio = Codec::new().ratio(&stream(Kind::Widened(8), 128 << 10, 5), Effort::Fast);
    assert!(ratio > 1.87, "{ratio}");
}

#[test]
fn noise_is_turned_down_before_anything_is_written() {
    let mut scratch = vec![0; SCRATCH];
    for (seed, len) in (0..40).zip([4096, 65_536].into_iter().cycle()) {
        let (noise, mut coded) = (stream(Kind::Noise, len, seed), vec![0; len]);
        for effort in EFFORTS {
            assert_eq!(compress::encode(&noise, &mut coded, &mut scratch, effort), None);
        }
        assert!(coded.iter().all(|&byte| byte == 0));
    }
}

#[test]
fn too_little_room_or_storage_is_refused() {
    let (raw, mut scratch) = (stream(Kind::Widened(2), 4096, 6), vec![0; SCRATCH]);
    let (mut coded, mut back) = (vec![0; 4096], vec![0; 4096]);
    for effort in EFFORTS {
        assert_eq!(compress::encode(&raw, &mut coded, &mut scratch[1..], effort), None);
        let len = compress::encode(&raw, &mut coded, &mut scratch, effort).unwrap();
        assert!(matches!(compress::decode(&coded[..len], &mut back, &mut scratch[1..]), Err(Error::Full(_))));
        for room in (0..len).step_by(7) {
            assert_eq!(compress::encode(&raw, &mut coded[..room], &mut scratch, effort), None);
        }
    }
}

#[test]
fn a_piece_that_is_cut_short_or_goes_on_is_refused_and_a_changed_one_is_survived() {
    let (mut codec, set) = (Codec::new(), compress::instruction_set());
    let damaged = Err(Error::Damaged("compressed piece"));
    for (kind, effort) in
        [(Kind::Widened(2), Effort::Fast), (Kind::Bf16Rows, Effort::Fast), (Kind::Fp8, Effort::Thorough)]
    {
        let raw = stream(kind, 8200, 7);
        let mut coded = codec.round_trip(set, &raw, effort).unwrap();
        assert_eq!(codec.decode(set, &[&coded[..], &[0]].concat(), raw.len()), damaged);
        for len in [0, raw.len() - 1, raw.len() + 1, raw.len() + 256] {
            assert_eq!(codec.decode(set, &coded, len), damaged);
        }
        for at in (0..coded.len()).filter(|at| *at < 300 || at % 5 == 0) {
            assert_eq!(codec.decode(set, &coded[..at], raw.len()), damaged);
            coded[at] ^= 1 << (at % 8);
            let changed = codec.decode(set, &coded, raw.len());
            assert!(changed.is_ok() || changed == damaged);
            coded[at] ^= 1 << (at % 8);
        }
    }
}

/// Bytes of which each is `fall` times as likely as the one before it in a shuffled alphabet. Between them, these need
/// every width and depth of tier.
fn skewed(len: usize, fall: f64, seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut alphabet: Vec<u8> = (0..=255).collect();
    random.shuffle(&mut alphabet);
    (0..len).map(|_| alphabet[random.f64().log(fall) as usize % 256]).collect()
}

fn stretch() -> impl Strategy<Value = Vec<u8>> {
    let len = || prop_oneof![0..600usize, 0..40_000usize];
    prop_oneof![
        (0..KINDS.len(), len(), any::<u64>()).prop_map(|(kind, len, seed)| stream(KINDS[kind], len, seed)),
        (len(), prop_oneof![1e-4..0.05, 0.05..0.99], any::<u64>())
            .prop_map(|(len, fall, seed)| skewed(len, fall, seed)),
        (any::<u8>(), len()).prop_map(|(byte, len)| vec![byte; len]),
    ]
}

proptest! {
    #[test]
    fn any_mixture_comes_back_at_any_alignment_with_every_instruction_set(
        stretches in proptest::collection::vec(stretch(), 1..4),
        offset in 0..64usize,
        shift in 0..64usize,
        effort in 0..EFFORTS.len(),
    ) {
        let bytes = stretches.concat();
        Codec { shift, ..Codec::new() }.round_trips(&bytes[offset.min(bytes.len())..], EFFORTS[effort]);
    }
}
