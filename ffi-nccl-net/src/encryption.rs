//! Turns our encryption on for a job that has turned on NCCL's.
//!
//! `ncclSetEncryption` puts TLS on NCCL's own sockets, and no call tells a plugin of it. So we read the variable in
//! which NCCL keeps that mode, and find it by the symbol table of NCCL's file.

use std::ffi::c_int;
use std::fs::File;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use nccl_sys::Logger;
use object::{Object, ObjectSection, ObjectSymbol, ReadCache};
use putlane_lanes::Runtime;
use putlane_platform::lock;

use crate::environment;
use crate::nccl_file::NcclFile;

/// The first release that has `ncclSetEncryption`.
const FIRST_RELEASE: u32 = 23200;
/// Part of the mangled name of the variable, an `ncclEncryptionMode_t` that is 0 for none.
const MODE_SYMBOL: &str = "ncclCryptApiMode";
/// Every build that has the call names it in its messages.
const CALL: &[u8] = b"ncclSetEncryption";
/// Only a build that refuses every key has this message.
const WITHOUT_TLS: &[u8] = b"built without TLS support";

/// What a file of NCCL shows about its encryption.
#[derive(Clone, Copy)]
enum Evidence {
    /// It cannot encrypt.
    Never,
    /// The mode is at this address.
    ModeAt(usize),
    /// It may encrypt, and its symbols are stripped or unreadable.
    Hidden,
}

/// Has the runtime encrypt if the NCCL with this logger is, or may be, encrypting.
pub fn keep_private(runtime: &Runtime, logger: Logger) {
    let is_too_old = environment::release(logger).is_some_and(|release| release < FIRST_RELEASE);
    if runtime.settings.encrypt.is_some() || logger.is_none() || is_too_old {
        return;
    }
    match NcclFile::of(logger).map_or(Evidence::Hidden, evidence) {
        Evidence::Never => {}
        // SAFETY: the address is that of an aligned `int` within NCCL's file, which stays loaded while it calls us.
        Evidence::ModeAt(mode) if unsafe { AtomicI32::from_ptr(mode as *mut c_int) }.load(Relaxed) == 0 => {}
        Evidence::ModeAt(_) => runtime.encrypt("the program has called ncclSetEncryption"),
        Evidence::Hidden => runtime.encrypt("this NCCL can encrypt, and does not show whether it does"),
    }
}

/// Each file is read once.
fn evidence(file: NcclFile) -> Evidence {
    static KNOWN: Mutex<Option<(NcclFile, Evidence)>> = Mutex::new(None);
    let mut known = lock(&KNOWN);
    known.take_if(|(other, _)| *other != file);
    let read = || {
        let evidence = read(&file).unwrap_or(Evidence::Hidden);
        (file, evidence)
    };
    known.get_or_insert_with(read).1
}

fn read(file: &NcclFile) -> Option<Evidence> {
    let bytes = ReadCache::new(File::open(file.path()).ok()?);
    let elf = object::File::parse(&bytes).ok()?;
    let constants = elf.section_by_name(".rodata")?.data().ok()?;
    let says = |text| memchr::memmem::find(constants, text).is_some();
    if !says(CALL) || says(WITHOUT_TLS) {
        return Some(Evidence::Never);
    }
    let is_mode = |name: &str| name.contains(MODE_SYMBOL);
    let symbol = elf.symbols().find(|symbol| symbol.size() == 4 && symbol.name().is_ok_and(is_mode))?;
    let mode = file.bias.wrapping_add(symbol.address() as usize);
    // The file may have been replaced since it was loaded.
    let is_loaded = mode.is_multiple_of(4) && NcclFile::around(mode as *const _).as_ref() == Some(file);
    is_loaded.then_some(Evidence::ModeAt(mode))
}
