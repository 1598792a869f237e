//! `ucc_mem_map` and `ucc_mem_unmap`.

use std::ffi::{c_uint, c_void};
use std::hash::{BuildHasher, RandomState};
use std::slice;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use putlane_core::Error as CoreError;
use putlane_core::base::codec::HEADER_BYTES;
use putlane_core::memory::region::Span;
use putlane_core::ucc::handle::{FORMAT, HandleContents, Wrapped};
use putlane_lanes::ucc::{Handle, unknown_handle};
use putlane_platform::boundary::{null, required};
use putlane_platform::{Error, ErrorKind, Result};

use crate::abi::{self, Address, MapParams, MemMapSegment, Status};
use crate::entry::{refuse, stand_in};
use crate::native::{MapCalls, Ucc};
use crate::probe::Probe;
use crate::state::state;

const TOO_OLD: &str = "this libucc has no memory map API";

/// Counts up from a random start, so that ids differ between processes.
static NEXT_ID: LazyLock<AtomicU64> =
    LazyLock::new(|| RandomState::new().hash_one(std::process::id()).into());

/// Exports memory, or imports a handle in place.
///
/// # Safety
/// The arguments must be what UCC's function of this name takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_mem_map(
    context: Address,
    mode: c_uint,
    params: *const MapParams,
    size: *mut usize,
    block: *mut Address,
) -> Status {
    let forward = |ucc: &Ucc| match &ucc.maps {
        // SAFETY: the arguments are as UCC takes them.
        Some(maps) => unsafe { (maps.ucc_mem_map)(context, mode, params, size, block) },
        None => abi::NOT_IMPLEMENTED,
    };
    stand_in("ucc_mem_map", forward, |ucc| {
        let Some(maps) = &ucc.maps else { return refuse("ucc_mem_map", TOO_OLD, abi::NOT_IMPLEMENTED) };
        if context == 0 {
            return Err(null("context"));
        }
        if params.is_null() && mode != abi::EXPORT_OFFLOAD {
            return Err(null("params"));
        }
        // SAFETY: the program passes writable outputs, as UCC asks, and the arguments that each mode follows have been
        // checked.
        unsafe {
            let (size, block) = (required(size, "memh_size")?, required(block, "memh")?);
            let mut call = MapCall { ucc, maps, context, mode, params, size, block };
            match mode {
                abi::EXPORT => call.export(),
                abi::EXPORT_OFFLOAD => call.export_again(),
                abi::IMPORT | abi::IMPORT_OFFLOAD => call.import(),
                _ => Err(Error::argument(format_args!("there is no mode {mode}"))),
            }
        }
    })
}

/// Ends a handle. The memory itself is not touched.
///
/// # Safety
/// The arguments must be what UCC's function of this name takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_mem_unmap(block: *mut Address) -> Status {
    let forward = |ucc: &Ucc| match &ucc.maps {
        // SAFETY: the argument is as UCC takes it.
        Some(maps) => unsafe { (maps.ucc_mem_unmap)(block) },
        None => abi::NOT_IMPLEMENTED,
    };
    stand_in("ucc_mem_unmap", forward, |ucc| {
        if ucc.maps.is_none() {
            return refuse("ucc_mem_unmap", TOO_OLD, abi::NOT_IMPLEMENTED);
        }
        // SAFETY: the program passes NULL or the place of its handle, as UCC asks.
        let block = unsafe { required(block, "memh") }?;
        if *block == 0 {
            return Err(null("*memh"));
        }
        let handle = state().remove_handle(*block).ok_or_else(|| unknown_handle(*block))?;
        // SAFETY: the table held the only copy of libucc's handle, and clears it when its context ends. Where
        // unmap frees, the caller's block is a whole one from `malloc`.
        let status = unsafe {
            if ucc.unmap_frees {
                libc::free(std::mem::take(block) as *mut c_void);
            }
            ucc.release(handle.native)
        };
        handle
            .context
            .map(|_| status)
            .ok_or_else(|| Error::argument("the handle's context has been destroyed"))
    })
}

/// The arguments of one `ucc_mem_map`. Its methods take what that takes.
struct MapCall<'a> {
    ucc: &'static Ucc,
    maps: &'static MapCalls,
    context: Address,
    mode: c_uint,
    params: *const MapParams,
    size: &'a mut usize,
    block: &'a mut Address,
}

impl MapCall<'_> {
    unsafe fn export(&mut self) -> Result<Status> {
        // SAFETY: the caller has checked the pointer. Like UCC, we read a segment even if the count is zero.
        let MemMapSegment { address, len } = match unsafe { &*self.params } {
            MapParams { count: 2.., .. } => return Err(Error::argument("one call maps one segment")),
            // SAFETY: the program's parameters hold NULL or a segment, as UCC asks.
            MapParams { segments, .. } => *unsafe { segments.as_ref() }.ok_or_else(|| null("segments"))?,
        };
        if (address == 0 && len > 0) || address.checked_add(len).is_none() {
            return Err(Error::argument(format_args!("there are no {len} bytes at {address:#x}")));
        }
        // SAFETY: an export takes no handle.
        unsafe { self.wrap_export(Span { base: address as u64, len: len as u64 }, &mut 0) }
    }

    /// libucc trades its handle for a new one, and we do the same around it.
    unsafe fn export_again(&mut self) -> Result<Status> {
        let (old_block, old) = (*self.block, *state().engine.handles.usable(*self.block)?);
        if old.native == 0 {
            return refuse("ucc_mem_map", "libucc has no transport that maps memory", abi::NOT_SUPPORTED);
        }
        state().remove_handle(old_block);
        let mut native = old.native;
        // SAFETY: the handle is mapped. Once libucc has freed its block, the caller expects the same of ours.
        unsafe {
            let status = self.wrap_export(old.mapping.span, &mut native)?;
            match status {
                abi::OK => libc::free(old_block as *mut c_void),
                _ => self.keep(old_block, Handle { native, ..old }),
            }
            Ok(status)
        }
    }

    /// # Safety
    /// `native` must be what libucc takes in this mode.
    unsafe fn wrap_export(&mut self, span: Span, native: &mut Address) -> Result<Status> {
        // With no transport that maps memory, libucc succeeds and writes neither output. Our lanes still work.
        let mut len = 0;
        // SAFETY: the caller has promised a handle that libucc takes in this mode.
        let status =
            unsafe { (self.maps.ucc_mem_map)(self.context, self.mode, self.params, &mut len, native) };
        if status != abi::OK {
            return Ok(status);
        }
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let mapping = HandleContents { id, span, offloaded: self.mode == abi::EXPORT_OFFLOAD };
        // SAFETY: libucc has written a block of that length.
        let bytes = if len == 0 { &[] } else { unsafe { slice::from_raw_parts(*native as *const u8, len) } };
        let lifeline = state().lifeline(self.context);
        let wrapped = Wrapped { mapping, lifeline, native: bytes };
        let block = allocate(wrapped.encoded_len(), |block| Ok(wrapped.encode(block).map(drop)?));
        // SAFETY: nobody else has seen the new handle.
        let block = block.inspect_err(|_| _ = unsafe { self.ucc.release(*native) })?;
        (*self.block, *self.size) = (block, wrapped.encoded_len());
        let context = Some(self.context);
        self.keep(block, Handle { mapping, context, native: *native, is_export: true, lifeline });
        Ok(abi::OK)
    }

    unsafe fn import(&mut self) -> Result<Status> {
        let block = *self.block;
        if block == 0 {
            return Err(null("*memh"));
        }
        // SAFETY: the block is the caller's, who is inside this call.
        let Wrapped { mut mapping, lifeline, native } = unsafe { parse(block) }?;
        mapping.offloaded |= self.mode == abi::IMPORT_OFFLOAD;
        let is_same = |known: &Handle| known.mapping == mapping && known.context == Some(self.context);
        if !state().engine.handles.get(block).is_some_and(is_same) {
            // libucc imports in place too, and frees the block at unmap.
            let fill = |copy: &mut [u8]| {
                copy.copy_from_slice(native);
                Ok(())
            };
            let mut copy = if native.is_empty() { 0 } else { allocate(native.len(), fill)? };
            // SAFETY: the checksum vouches that libucc made these bytes. After a failure the copy is still ours.
            unsafe {
                let map = self.maps.ucc_mem_map;
                let status = if copy == 0 {
                    abi::OK
                } else {
                    map(self.context, self.mode, self.params, &mut 0, &mut copy)
                };
                if status != abi::OK {
                    libc::free(copy as *mut c_void);
                    return Ok(status);
                }
            }
            let context = Some(self.context);
            self.keep(block, Handle { mapping, context, native: copy, is_export: false, lifeline });
        }
        *self.size = 0;
        Ok(abi::OK)
    }

    /// A handle that is already at this address was freed or overwritten without an unmap, which it gets now.
    fn keep(&self, block: Address, handle: Handle) {
        let displaced = {
            let mut state = state();
            let displaced = state.remove_handle(block);
            state.engine.handles.insert(block, handle);
            displaced
        };
        if let Some(handle) = displaced {
            // SAFETY: the table held the only copy of libucc's handle.
            unsafe { self.ucc.release(handle.native) };
        }
    }
}

/// Import is given no length, and a handle that was cut short may end where its page does.
///
/// # Safety
/// Nothing may write or unmap the block while the result lives.
unsafe fn parse<'a>(block: Address) -> std::result::Result<Wrapped<'a>, CoreError> {
    let mut probe = Probe::at(block);
    // SAFETY: the caller keeps the block mapped and unchanged.
    let mut read = |len| unsafe { probe.first(len) }.ok_or(CoreError::Damaged(FORMAT.name));
    let len = FORMAT.stated_len(read(HEADER_BYTES)?)?;
    Wrapped::decode(read(len)?)
}

/// A block that C may free, filled by `fill`.
fn allocate(len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Address> {
    // SAFETY: the block is checked, zeroed before it is borrowed, and freed only if it is not returned.
    unsafe {
        let block = libc::malloc(len);
        if block.is_null() {
            return Err(Error::new(ErrorKind::System, "there is no memory for a handle"));
        }
        block.write_bytes(0, len);
        fill(slice::from_raw_parts_mut(block.cast(), len)).inspect_err(|_| libc::free(block))?;
        Ok(block as Address)
    }
}
