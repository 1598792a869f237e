//! The network devices that a connection uses side by side.

use crate::Error;

/// As many as NCCL fuses into one device.
pub const MAX_RAILS: usize = 8;

/// Devices by their numbers. There is at least one, and none comes twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rails {
    devices: [usize; MAX_RAILS],
    count: usize,
}

impl Rails {
    pub const fn single(device: usize) -> Self {
        let mut devices = [0; MAX_RAILS];
        devices[0] = device;
        Self { devices, count: 1 }
    }

    pub fn fuse(devices: &[usize]) -> Result<Self, Error> {
        if !(1..=MAX_RAILS).contains(&devices.len()) {
            return Err(Error::Invalid("a fused device has 1 to 8 parts"));
        }
        if (1..devices.len()).any(|index| devices[..index].contains(&devices[index])) {
            return Err(Error::Invalid("a device cannot be fused with itself"));
        }
        let mut rails = Self { devices: [0; MAX_RAILS], count: devices.len() };
        rails.devices[..devices.len()].copy_from_slice(devices);
        Ok(rails)
    }

    pub fn devices(&self) -> &[usize] {
        &self.devices[..self.count]
    }

    /// The one that carries the records, and stands for all where only one can be used.
    pub fn first(&self) -> usize {
        self.devices[0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_to_eight_different_devices_can_be_fused() {
        let all = [8, 7, 6, 5, 4, 3, 2, 1, 0];
        assert_eq!(Rails::fuse(&all[..1]), Ok(Rails::single(8)));
        assert_eq!(Rails::fuse(&all[..8]).unwrap().devices(), &all[..8]);
        for bad in [&all[..0], &all[..], &[1, 2, 1]] {
            assert!(Rails::fuse(bad).is_err(), "{bad:?}");
        }
    }
}
