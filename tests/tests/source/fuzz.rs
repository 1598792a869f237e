//! The fuzzers' targets, on seeded input.

#[test]
fn every_fuzz_target_holds_for_seeded_input() {
    let mut random = fastrand::Rng::with_seed(1);
    for alphabet in [&[0, 0, 0, 1, 2, 3, 4, 64, 254, 255][..], b"014kM s,;:^=LL128shm\xc3\xa9"] {
        for _ in 0..20_000 {
            let input: Vec<u8> =
                (0..random.usize(..120)).map(|_| *random.choice(alphabet).unwrap()).collect();
            fuzz_targets::ALL.iter().for_each(|(_, target)| target(&input));
        }
    }
}
