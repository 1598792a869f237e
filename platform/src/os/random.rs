//! Random bytes from the kernel.

use rustix::rand::{GetRandomFlags, getrandom};

use crate::{Error, Result};

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short.
    getrandom(&mut bytes, GetRandomFlags::empty()).map_err(|cause| Error::system("getrandom", cause))?;
    Ok(bytes)
}
