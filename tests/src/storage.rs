//! Memory of each kind, for the plugin to register.

use std::ffi::c_int;

use nccl_sys::net::{PTR_CUDA, PTR_HOST};
use putlane_platform::cuda::{Context, GpuBuffer};
use putlane_platform::host::shareable;

use crate::conformance::UNTOUCHED;

/// Where an end's buffers live.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Host,
    Shareable,
    Vmm,
    Legacy,
}

pub enum Storage {
    Host(Box<dyn AsMut<[u8]>>, usize),
    Gpu(GpuBuffer),
}

struct Shareable(*mut u8, usize);

impl AsMut<[u8]> for Shareable {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the allocation has that length, and is ours.
        unsafe { std::slice::from_raw_parts_mut(self.0, self.1) }
    }
}

impl Drop for Shareable {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `shareable::allocate`, and goes with this value.
        unsafe { shareable::free(self.0) }.unwrap();
    }
}

impl Storage {
    /// New memory, filled with [`UNTOUCHED`].
    pub fn new(memory: Memory, len: usize) -> Self {
        let mut storage = match memory {
            Memory::Host => Self::host(vec![0; len]),
            Memory::Shareable => Self::host(Shareable(shareable::allocate(len).unwrap(), len)),
            Memory::Vmm => Self::Gpu(GpuBuffer::shareable(&Context::primary(0).unwrap(), len).unwrap()),
            Memory::Legacy => Self::Gpu(GpuBuffer::legacy(&Context::primary(0).unwrap(), len).unwrap()),
        };
        storage.write(0, &vec![UNTOUCHED; len]);
        storage
    }

    fn host(mut bytes: impl AsMut<[u8]> + 'static) -> Self {
        let address = bytes.as_mut().as_ptr() as usize;
        Self::Host(Box::new(bytes), address)
    }

    pub fn address(&self) -> usize {
        match self {
            Self::Host(_, address) => *address,
            Self::Gpu(buffer) => buffer.address() as usize,
        }
    }

    /// The kind of this memory, as NCCL names it.
    pub fn kind(&self) -> c_int {
        if matches!(self, Self::Host(..)) { PTR_HOST } else { PTR_CUDA }
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        match self {
            Self::Host(all, _) => (**all).as_mut()[offset..][..bytes.len()].copy_from_slice(bytes),
            Self::Gpu(buffer) => buffer.write(offset, bytes).unwrap(),
        }
    }

    pub fn read(&mut self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        match self {
            Self::Host(all, _) => bytes.copy_from_slice(&(**all).as_mut()[offset..][..len]),
            Self::Gpu(buffer) => buffer.read(offset, &mut bytes).unwrap(),
        }
        bytes
    }
}
