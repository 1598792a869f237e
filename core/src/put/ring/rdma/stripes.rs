//! Divides puts among rails, in proportion to their speeds.

use heapless::Vec;

use super::MAX_RAILS;

/// A shorter put takes one rail, since a second completion would cost more than half of its bytes do.
pub const STRIPED_FROM: u64 = 128 << 10;
/// Stripes start at multiples of this, so that no word which a kernel polls is split between two adapters.
const ALIGN: u64 = 4096;

/// The part of a put that one rail carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stripe {
    pub rail: usize,
    pub offset: u64,
    pub len: u64,
}

struct Rail {
    speed: u64,
    /// How long its short puts have kept it busy, beyond the least busy rail.
    busy: u64,
}

pub struct Striper {
    rails: Vec<Rail, MAX_RAILS>,
}

impl Striper {
    /// Takes the speed of each rail, in any one unit.
    pub fn new(speeds: impl IntoIterator<Item = u32>) -> Self {
        let rail = |speed: u32| Rail { speed: speed.max(1).into(), busy: 0 };
        Self { rails: speeds.into_iter().take(MAX_RAILS).map(rail).collect() }
    }

    /// The stripes of a put, in order. None is empty, and no rail has two.
    pub fn split(&mut self, len: u64) -> Vec<Stripe, MAX_RAILS> {
        if len < STRIPED_FROM {
            return self.on_least_busy(len).into_iter().collect();
        }
        let total: u64 = self.rails.iter().map(|rail| rail.speed).sum();
        let (mut stripes, mut offset, mut speed_so_far) = (Vec::new(), 0, 0);
        for (rail, Rail { speed, .. }) in self.rails.iter().enumerate() {
            speed_so_far += speed;
            let share = (u128::from(len) * u128::from(speed_so_far) / u128::from(total)) as u64;
            let end = if speed_so_far == total { len } else { share / ALIGN * ALIGN };
            if end > offset {
                let _ = stripes.push(Stripe { rail, offset, len: end - offset });
                offset = end;
            }
        }
        stripes
    }

    fn on_least_busy(&mut self, len: u64) -> Option<Stripe> {
        let rails = self.rails.iter_mut().enumerate().filter(|_| len > 0);
        let (index, rail) = rails.min_by_key(|(_, rail)| rail.busy)?;
        rail.busy += (len << 32) / rail.speed;
        let least = self.rails.iter().map(|rail| rail.busy).min()?;
        for rail in &mut self.rails {
            rail.busy -= least;
        }
        Some(Stripe { rail: index, offset: 0, len })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes that each rail gets of these puts, whose stripes must cover them exactly.
    fn loads(speeds: &[u32], lengths: impl Iterator<Item = u64>) -> std::vec::Vec<u64> {
        let (mut striper, mut loads) = (Striper::new(speeds.iter().copied()), vec![0; speeds.len()]);
        for len in lengths {
            let (stripes, mut next) = (striper.split(len), 0);
            assert!(stripes.is_sorted_by(|one, other| one.rail < other.rail));
            for stripe in stripes {
                assert!(stripe.offset == next && next % ALIGN == 0 && stripe.len > 0, "{stripe:?} of {len}");
                next += stripe.len;
                loads[stripe.rail] += stripe.len;
            }
            assert_eq!(next, len);
        }
        loads
    }

    #[test]
    fn only_a_long_put_is_striped() {
        assert_eq!(loads(&[1, 1], [0, STRIPED_FROM - 1].into_iter()), [STRIPED_FROM - 1, 0]);
        assert_eq!(loads(&[1, 1], [STRIPED_FROM].into_iter()), [STRIPED_FROM / 2; 2]);
        assert_eq!(loads(&[7], [u64::MAX].into_iter()), [u64::MAX]);
        assert_eq!(loads(&[0, u32::MAX], [STRIPED_FROM].into_iter()), [0, STRIPED_FROM]);
    }

    #[test]
    fn each_rail_carries_its_share_of_short_and_of_long_puts() {
        for speeds in [&[400_000; MAX_RAILS][..], &[100_000, 200_000, 25_000], &[2500, 2500]] {
            for (shortest, step) in [(1, 127), (1 << 20, 4099)] {
                let loads = loads(speeds, (0..1000).map(|turn| shortest + turn * step));
                let (all, total_speed) =
                    (loads.iter().sum::<u64>() as f64, speeds.iter().sum::<u32>() as f64);
                for (&load, &speed) in loads.iter().zip(speeds) {
                    let share = load as f64 / all / (f64::from(speed) / total_speed);
                    assert!((0.97..1.03).contains(&share), "{loads:?} on {speeds:?}");
                }
            }
        }
    }
}
