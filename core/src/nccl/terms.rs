//! What must be the same on every rank of a communicator, or its collectives hang or go wrong.
//!
//! A listener's terms travel in NCCL's handle, after the listen handle.

use core::fmt;

use xxhash_rust::xxh3::xxh3_64;

use super::tuning::Steering;
use crate::Error;
use crate::base::codec::Format;

/// The envelope of [`Terms`]. Its version also covers the tuner's choices.
pub const FORMAT: Format = Format { name: "list of NCCL settings", magic: *b"PLnt", version: 5 };

/// The number that stands for a kernel with this boot id in [`Terms::machine`].
pub fn machine_number(boot_id: &str) -> u64 {
    xxh3_64(boot_id.trim().as_bytes())
}

/// One rank's settings for one communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// What its tuner does.
    pub steering: Steering,
    /// From [`carried`](super::protocols::carried).
    pub protocols: u16,
    /// `NCCL_LL_BUFFSIZE`.
    pub ll_buffer: u64,
    /// `NCCL_BUFFSIZE`.
    pub simple_buffer: u64,
    /// `NCCL_P2P_NET_CHUNKSIZE`. Sends and receives that are no longer than either side's still work.
    pub send_chunk: u64,
    /// Stands for its kernel, or is 0 if that is unknown. It need not be the same.
    pub machine: u64,
}

/// Why two ranks cannot run collectives together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TermsMismatch {
    /// They differ in the setting that this names.
    Setting(&'static str),
    /// The peer's terms cannot be read.
    Unreadable(Error),
}

impl Terms {
    /// The length of the encoded form.
    pub const BYTES: usize = 51;

    /// The form that travels in the handle.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut out = [0; Self::BYTES];
        // Every field has a fixed size, so this cannot overflow.
        let _ = FORMAT.seal(&mut out, |body| {
            body.put(&[self.steering as u8]).put(&self.protocols.to_le_bytes());
            body.u64(self.ll_buffer).u64(self.simple_buffer).u64(self.send_chunk).u64(self.machine);
        });
        out
    }

    /// Parses the terms at the start of `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let mut body = FORMAT.open(bytes)?;
        let steering = match body.u8()? {
            0 => Steering::Full,
            1 => Steering::Off,
            2 => Steering::UnknownRelease,
            3 => Steering::OtherTuner,
            _ => return Err(body.damaged()),
        };
        Ok(Self {
            steering,
            protocols: body.u16()?,
            ll_buffer: body.u64()?,
            simple_buffer: body.u64()?,
            send_chunk: body.u64()?,
            machine: body.u64()?,
        })
    }

    /// Compares these terms with the peer's encoded ones.
    pub fn check(&self, theirs: &[u8]) -> Result<(), TermsMismatch> {
        let theirs = Self::decode(theirs).map_err(TermsMismatch::Unreadable)?;
        self.differing_setting(&theirs).map_or(Ok(()), |setting| Err(TermsMismatch::Setting(setting)))
    }

    fn differing_setting(&self, theirs: &Self) -> Option<&'static str> {
        let both = [self.steering, theirs.steering];
        if self.steering != theirs.steering {
            Some(if both.contains(&Steering::OtherTuner) {
                "NCCL_TUNER_PLUGIN, or on whether libnccl-tuner.so is installed"
            } else if both.contains(&Steering::UnknownRelease) {
                "the releases of putlane and NCCL"
            } else {
                "PUTLANE_TUNER"
            })
        } else if self.protocols != theirs.protocols {
            Some("NCCL_PROTO")
        } else if self.simple_buffer != theirs.simple_buffer {
            Some("NCCL_BUFFSIZE, which `putlane run --gpu` also sets")
        } else if self.ll_buffer != theirs.ll_buffer {
            Some("NCCL_LL_BUFFSIZE")
        } else {
            None
        }
    }
}

impl fmt::Display for TermsMismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Setting(name) => write!(f, "two ranks disagree on {name}; it must be the same on all"),
            Self::Unreadable(error) => error.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: Terms = Terms {
        steering: Steering::Full,
        protocols: 0x3ff,
        ll_buffer: 1,
        simple_buffer: 2,
        send_chunk: 3,
        machine: 4,
    };

    #[test]
    fn a_peer_without_terms_is_refused() {
        assert_eq!(
            OURS.check(&[0; Terms::BYTES]),
            Err(TermsMismatch::Unreadable(Error::Foreign(FORMAT.name)))
        );
    }

    #[test]
    fn terms_of_another_version_are_refused_by_name() {
        let mut newer = OURS.encode();
        assert_eq!(OURS.check(&newer), Ok(()));
        newer[4] = 6;
        let version = Error::Version { of: FORMAT.name, theirs: 6, ours: 5 };
        assert_eq!(OURS.check(&newer), Err(TermsMismatch::Unreadable(version)));
    }
}
