//! Keys for one socket, from a handshake of the [Noise protocol](https://noiseprotocol.org/noise.html).
//!
//! The pattern is `NNpsk0`. Each side makes a new key pair, and the listen handle's secret is the pre-shared key. So only
//! its holders come through, and whoever learns it later still cannot read what they have recorded.

use putlane_core::link::control::{Label, Secret};
use putlane_core::link::sealed::{self, Cipher, TAG_BYTES};
use ring::hmac;
use snow::{Builder, HandshakeState, TransportState};

use crate::os::pages::Scratch;
use crate::{Error, ErrorKind, Result};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// Each direction replaces its key after so many records, which is within what TLS 1.3 allows one key of AES-GCM.
const RECORDS_PER_KEY: u64 = 1 << 20;

/// Either message of the handshake: a public key and a tag.
pub type Greeting = [u8; 32 + TAG_BYTES];
/// The encrypted stream that a handshake leads to.
pub type Sealed = Box<sealed::Sealed<Keys, Scratch>>;

/// Values for different purposes say nothing of each other, or of the secret.
fn derive<const N: usize>(secret: Secret, purpose: &str) -> [u8; N] {
    let digest = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &secret.0), purpose.as_bytes());
    std::array::from_fn(|at| digest.as_ref()[at])
}

pub fn label(secret: Secret) -> Label {
    Label(derive(secret, "putlane label"))
}

/// A handshake in progress.
pub struct Handshake(Box<HandshakeState>);

impl Handshake {
    /// The caller's first step, with the greeting that it sends.
    pub fn call(secret: Secret) -> Result<(Self, Greeting)> {
        let mut us = Self::new(secret, |builder| builder.build_initiator())?;
        us.greet().map(|greeting| (us, greeting))
    }

    /// The listener's only step, with its answer. It is an error unless the caller holds the secret.
    pub fn answer(secret: Secret, greeting: &[u8]) -> Result<(Sealed, Greeting)> {
        let mut us = Self::new(secret, |builder| builder.build_responder())?;
        us.hear(greeting)?;
        let answer = us.greet()?;
        Ok((us.into_stream()?, answer))
    }

    /// The caller's last step. It is an error unless the listener holds the secret.
    pub fn finish(mut self, answer: &[u8]) -> Result<Sealed> {
        self.hear(answer)?;
        self.into_stream()
    }

    fn new(
        secret: Secret,
        build: impl FnOnce(Builder) -> std::result::Result<HandshakeState, snow::Error>,
    ) -> Result<Self> {
        let key = derive(secret, "putlane pre-shared key");
        let state = PROTOCOL.parse().and_then(|protocol| build(Builder::new(protocol).psk(0, &key)?));
        Ok(Self(Box::new(state.map_err(failed)?)))
    }

    fn greet(&mut self) -> Result<Greeting> {
        let mut greeting = [0; size_of::<Greeting>()];
        self.0.write_message(&[], &mut greeting).map(|_| greeting).map_err(failed)
    }

    fn hear(&mut self, greeting: &[u8]) -> Result<()> {
        self.0.read_message(greeting, &mut []).map(drop).map_err(|_| putlane_core::Error::Forged.into())
    }

    fn into_stream(self) -> Result<Sealed> {
        let keys = Keys(self.0.into_transport_mode().map_err(failed)?);
        Ok(Box::new(sealed::Sealed::new(keys, Scratch::new(sealed::STORAGE_BYTES)?)?))
    }
}

pub struct Keys(TransportState);

impl Cipher for Keys {
    type Error = Error;

    fn seal(&mut self, plain: &[u8], sealed: &mut [u8]) -> Result<()> {
        self.0.write_message(plain, sealed).map_err(failed)?;
        if self.0.sending_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.0.rekey_outgoing();
        }
        Ok(())
    }

    fn open(&mut self, sealed: &[u8], plain: &mut [u8]) -> bool {
        let is_genuine = self.0.read_message(sealed, plain).is_ok();
        if is_genuine && self.0.receiving_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.0.rekey_incoming();
        }
        is_genuine
    }
}

fn failed(cause: snow::Error) -> Error {
    Error::new(ErrorKind::System, cause).during("encrypting")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: Secret = Secret([7; 16]);

    fn streams() -> [Sealed; 2] {
        let (caller, greeting) = Handshake::call(SECRET).unwrap();
        let (listener, answer) = Handshake::answer(SECRET, &greeting).unwrap();
        [caller.finish(&answer).unwrap(), listener]
    }

    fn record(from: &mut Sealed, byte: u8) -> Vec<u8> {
        let mut wire = Vec::new();
        from.write([&[byte], &[]], |bytes| Ok(std::io::Write::write(&mut wire, bytes).unwrap())).unwrap();
        wire
    }

    fn opened(to: &mut Sealed, mut wire: &[u8]) -> Result<u8> {
        let mut byte = [0];
        to.read([&mut byte, &mut []], |room| Ok(std::io::Read::read(&mut wire, room).unwrap()))?;
        Ok(byte[0])
    }

    #[test]
    fn only_holders_of_the_secret_come_through() {
        let (caller, greeting) = Handshake::call(SECRET).unwrap();
        assert!(Handshake::answer(Secret([8; 16]), &greeting).is_err());
        assert!(Handshake::answer(Secret(label(SECRET).0), &greeting).is_err());
        let (_, for_another) = Handshake::answer(SECRET, &Handshake::call(SECRET).unwrap().1).unwrap();
        assert!(caller.finish(&for_another).is_err());
    }

    #[test]
    fn a_record_opens_once_and_only_at_the_other_end_of_its_socket() {
        let ([mut caller, mut listener], [_, mut stranger]) = (streams(), streams());
        let first = record(&mut caller, 1);
        assert!(opened(&mut stranger, &first).is_err() && opened(&mut caller, &first).is_err());
        assert_eq!(opened(&mut listener, &first).unwrap(), 1);
        assert!(opened(&mut listener, &first).is_err());
    }

    #[test]
    fn both_ends_replace_their_keys_at_the_same_record() {
        let (caller, greeting) = Handshake::call(SECRET).unwrap();
        let mut listener = Handshake::new(SECRET, |builder| builder.build_responder()).unwrap();
        listener.hear(&greeting).unwrap();
        let mut caller = caller;
        caller.hear(&listener.greet().unwrap()).unwrap();
        let [mut from, mut to] = [caller, listener].map(|end| Keys(end.0.into_transport_mode().unwrap()));
        let [mut sealed, mut plain] = [[0; 1 + TAG_BYTES]; 2];
        for _ in 0..RECORDS_PER_KEY {
            from.seal(&[1], &mut sealed).unwrap();
        }
        to.0.set_receiving_nonce(RECORDS_PER_KEY - 1);
        assert!(to.open(&sealed, &mut plain));
        from.seal(&[2], &mut sealed).unwrap();
        assert!(to.open(&sealed, &mut plain) && plain[0] == 2);
    }
}
