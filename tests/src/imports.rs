//! Importing another process's GPU memory, on the fake driver and on a real one alike.

use std::io::{Read, Write};

use putlane_core::memory::import_cache::AllocationId;
use putlane_platform::cuda::{Allocation, Context, CopyEngine, GpuBuffer, SharedMemory};

use crate::process::{Setup, two_sided};

/// A legacy IPC handle has no length of its own, so the importer must check the one that the peer states.
pub fn a_peer_cannot_overstate_a_legacy_buffer(setup: &Setup) {
    const LEN: u64 = 4 << 20;
    two_sided(setup, setup, |side| {
        let context = Context::primary(0).unwrap();
        if side.sends {
            let buffer = GpuBuffer::legacy(&context, LEN as usize).unwrap();
            let export = Allocation::around(buffer.address()).unwrap().export().unwrap();
            (&side.socket).write_all(&export.key).unwrap();
            return side.meet();
        }
        let (mut key, mut engine) = ([0; 65], CopyEngine::new(context));
        (&side.socket).read_exact(&mut key).unwrap();
        let origin = AllocationId { owner: 1, base: 0, buffer_id: 0 };
        let mut attach = |len| engine.attach(&SharedMemory { origin, len, key: &key, descriptor: None });
        assert!(attach(LEN + 1).unwrap_err().to_string().contains("shorter than it said"));
        attach(LEN).unwrap();
        drop(engine);
        side.meet();
    });
}
