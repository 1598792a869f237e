//! Packing, unpacking and copying strided GPU data in bulk.
//!
//! Open MPI still walks the datatype and keeps the position, so every datatype works and a message may be cut
//! anywhere. Only the convertor's copy function is replaced, by one that collects the blocks.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::gpu::runs::Block;
use putlane_core::memory::region::Span;
use putlane_platform::cuda::blocking::{BlockingCopier, Transfer};
use putlane_platform::{Result, boundary};

use crate::layout::{BUILT_IN_FRAMES, Convertor, Datatype, Fragment, HOMOGENEOUS, NO_GAPS, NO_OP, ON_GPU};
use crate::symbols::{Function, functions};
use crate::{OPAL_ERROR, OPAL_SUCCESS, entry, session};

type Convert = unsafe extern "C" fn(*mut Convertor, *mut Fragment, *mut u32, *mut usize) -> c_int;

functions! {
    PACK: Convert = c"opal_convertor_pack";
    UNPACK: Convert = c"opal_convertor_unpack";
    PREPARE_FOR_SEND: unsafe extern "C" fn(*mut Convertor, *const Datatype, usize, *const c_void) -> c_int =
        c"opal_convertor_prepare_for_send";
    COPY_SAME_TYPE: unsafe extern "C" fn(*const Datatype, usize, *mut c_void, *mut c_void) -> c_int =
        c"opal_datatype_copy_content_same_ddt";
}

/// What becomes of one block of a walk.
enum Routed {
    /// This copy can wait for the end of the walk.
    InBulk(Block),
    /// Open MPI reads the result of this copy before the walk goes on.
    AtOnce(Block),
}

/// Takes each block of a walk.
type Collector<'a> = &'a mut dyn FnMut(Block);

thread_local! {
    /// The collector of the walk that this thread is in.
    static COLLECTOR: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

/// Packs the next part of a buffer.
///
/// # Safety
/// The convertor must be prepared, and the rest valid for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opal_convertor_pack(
    convertor: *mut Convertor,
    fragments: *mut Fragment,
    count: *mut u32,
    bytes: *mut usize,
) -> c_int {
    // SAFETY: Open MPI has prepared the convertor, and passes fragments that are valid for it.
    unsafe { convert(&PACK, convertor, fragments, count, bytes) }
}

/// Unpacks the next part of a buffer.
///
/// # Safety
/// The convertor must be prepared, and the rest valid for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opal_convertor_unpack(
    convertor: *mut Convertor,
    fragments: *mut Fragment,
    count: *mut u32,
    bytes: *mut usize,
) -> c_int {
    // SAFETY: Open MPI has prepared the convertor, and passes fragments that are valid for it.
    unsafe { convert(&UNPACK, convertor, fragments, count, bytes) }
}

/// Every host message comes this way, so it ends in a jump to Open MPI, after nothing that could panic.
///
/// # Safety
/// The convertor must be prepared, and the rest valid for it.
#[inline(always)]
unsafe fn convert(
    stock: &Function<Convert>,
    convertor: *mut Convertor,
    fragments: *mut Fragment,
    count: *mut u32,
    bytes: *mut usize,
) -> c_int {
    let is_whole = !(convertor.is_null() || fragments.is_null() || count.is_null() || bytes.is_null());
    // SAFETY: Open MPI has prepared the convertor, and passes fragments that are valid for it.
    unsafe {
        match stock.known() {
            Some(stock) if is_whole && copier_for(convertor).is_none() => {
                stock(convertor, fragments, count, bytes)
            }
            _ => convert_guarded(stock, is_whole, convertor, fragments, count, bytes),
        }
    }
}

/// What moves this convertor's data, if it is strided GPU data that we know how to collect.
///
/// # Safety
/// The convertor must be live.
#[inline(always)]
unsafe fn copier_for(convertor: *const Convertor) -> Option<&'static BlockingCopier> {
    let session = session::current().filter(|session| session.local_convertor.is_some())?;
    // SAFETY: the caller keeps the convertor live, and we know the convertor's layout.
    let flags = unsafe { (*convertor).flags };
    (flags & (ON_GPU | HOMOGENEOUS | NO_OP) == ON_GPU | HOMOGENEOUS).then_some(&session.copier)
}

/// # Safety
/// The convertor must be prepared, and the rest valid for it. `is_whole` says that no pointer is NULL.
#[inline(never)]
unsafe fn convert_guarded(
    stock: &Function<Convert>,
    is_whole: bool,
    convertor: *mut Convertor,
    fragments: *mut Fragment,
    count: *mut u32,
    bytes: *mut usize,
) -> c_int {
    // SAFETY: Open MPI has prepared the convertor, and passes fragments that are valid for it.
    entry(stock.name(), || unsafe {
        if !is_whole {
            return Err(boundary::null("an argument"));
        }
        let stock = stock.get()?;
        let walk = || stock(convertor, fragments, count, bytes);
        let Some(copier) = copier_for(convertor).filter(|_| *count == 1 && !(*fragments).base.is_null())
        else {
            return Ok(walk());
        };
        let packed = Span { base: (*fragments).base as u64, len: (*fragments).len as u64 };
        // Where a fragment ends inside a number, Open MPI patches it through buffers on its stack, and reads
        // back what it wrote. Those copies cannot wait, and no other block touches their bytes.
        let is_packed = |address: u64| address.wrapping_sub(packed.base) < packed.len;
        let route = |block: Block| {
            if is_packed(block.to) || is_packed(block.from) {
                Routed::InBulk(block)
            } else {
                Routed::AtOnce(block)
            }
        };
        Ok(in_bulk(copier, convertor, packed, route, walk))
    })
}

/// Copies between two buffers of one datatype, as a collective does with a rank's own share.
/// The count is 32 bits wide in 4.1 and 5.0; a whole register is passed on in case a later release widens it.
///
/// # Safety
/// The datatype must be committed, and both buffers must hold `count` of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opal_datatype_copy_content_same_ddt(
    datatype: *const Datatype,
    count: usize,
    to: *mut c_void,
    from: *mut c_void,
) -> c_int {
    let is_on_host = session::current().is_some_and(|session| {
        session.local_convertor.is_some()
            && [to, from].iter().all(|&base| session.copier.is_surely_host(base as u64))
    });
    // SAFETY: Open MPI passes a committed datatype, and buffers that hold `count` of it, and the datatype is read only
    // if we know its layout.
    unsafe {
        // Each short reduction makes such copies, and with CUDA support on Open MPI asks up to four times what they are.
        if is_on_host
            && let Some(size) = datatype.as_ref().and_then(Datatype::dense_size)
            && let Ok(count @ 1..) = usize::try_from(count as i32)
        {
            ptr::copy(from.cast::<u8>(), to.cast(), size * count);
            return OPAL_SUCCESS;
        }
        copy_guarded(datatype, count, to, from)
    }
}

/// # Safety
/// The datatype must be committed, and both buffers must hold `count` of it.
#[inline(never)]
unsafe fn copy_guarded(datatype: *const Datatype, count: usize, to: *mut c_void, from: *mut c_void) -> c_int {
    // SAFETY: Open MPI passes a committed datatype, and buffers that hold `count` of it, and the datatype is read only
    // if we know its layout. Once MPI is up, so is the local convertor.
    entry("opal_datatype_copy_content_same_ddt", || unsafe {
        let datatype = datatype.as_ref().ok_or_else(|| boundary::null("the datatype"))?;
        if let Some(session) = session::current()
            && let Some(local) = session.local_convertor
            && u32::from(datatype.flags) & NO_GAPS == 0
            && let Ok(count @ 1..) = usize::try_from(count as i32)
            && let [to_span, from_span] = [to, from].map(|base| datatype.bounds().span(base as u64, count))
            && to_span.base.abs_diff(from_span.base) >= from_span.len
            && let Some(local) = local.load(Relaxed).as_ref()
        {
            let copier = &session.copier;
            if copier.place(from as u64).is_some() {
                return copy_same_type(copier, local, datatype, count, [to, from], to_span);
            }
            if copier.place(to as u64).is_some() {
                return copy_same_type(copier, local, datatype, count, [to, from], from_span);
            }
        }
        Ok(COPY_SAME_TYPE.get()?(datatype, count, to, from))
    })
}

/// Walks the source as if to pack it, and sends each block to the same offset in the destination instead.
/// `host` is the buffer that may be host memory.
///
/// # Safety
/// The datatype must be committed. Both buffers must hold `count` of it, and must not overlap.
unsafe fn copy_same_type(
    copier: &BlockingCopier,
    local: &Convertor,
    datatype: &Datatype,
    count: usize,
    [to, from]: [*mut c_void; 2],
    host: Span,
) -> Result<c_int> {
    let (prepare, pack) = (PREPARE_FOR_SEND.get()?, PACK.get()?);
    let shift = (to as u64).wrapping_sub(from as u64);
    let mut storage = Convertor { frame_count: BUILT_IN_FRAMES, ..*local };
    let convertor = &raw mut storage;
    // SAFETY: the caller has promised a committed datatype, and buffers apart that hold `count` of it. With the GPU
    // flag set every block goes through the copy function, so the fragment is never written. Open MPI allocates the
    // frames of a deep datatype with malloc.
    unsafe {
        (*convertor).frames = (&raw mut (*convertor).built_in_frames).cast();
        let mut code = prepare(convertor, datatype, count, from);
        if code == OPAL_SUCCESS {
            (*convertor).flags |= ON_GPU;
            let mut nowhere = Fragment { base: ptr::dangling_mut(), len: (*convertor).packed_size };
            let redirect =
                |block: Block| Routed::InBulk(Block { to: block.from.wrapping_add(shift), ..block });
            code =
                in_bulk(copier, convertor, host, redirect, || pack(convertor, &mut nowhere, &mut 1, &mut 0));
        }
        if (*convertor).frame_count > BUILT_IN_FRAMES {
            libc::free((*convertor).frames);
        }
        Ok(code.min(OPAL_SUCCESS))
    }
}

/// Runs `walk`, and makes its copies in bulk. `route` gives the copy to make for each, and whether it can wait.
///
/// # Safety
/// The convertor must be prepared, and the routed ranges valid.
#[inline(never)]
unsafe fn in_bulk(
    copier: &BlockingCopier,
    convertor: *mut Convertor,
    host: Span,
    route: impl Fn(Block) -> Routed,
    walk: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller has promised a prepared convertor and valid ranges. The collector outlives the walk, which is
    // the only one to call it.
    unsafe {
        let stock = (*convertor).copy;
        let one_by_one =
            move |block: Block| _ = stock(block.to as _, block.from as _, block.len as usize, convertor);
        let mut transfer = Transfer::new(copier, host, one_by_one);
        let mut lost = false;
        let mut collector: Collector = &mut |block| {
            let collected = boundary::guard("collecting a block", || {
                match route(block) {
                    Routed::InBulk(block) => transfer.add(block),
                    Routed::AtOnce(block) => one_by_one(block),
                }
                Ok(())
            });
            lost |= collected.is_err();
        };
        let outer = COLLECTOR.replace((&raw mut collector).cast());
        (*convertor).copy = collect;
        let code = walk();
        (*convertor).copy = stock;
        COLLECTOR.set(outer);
        transfer.finish();
        if lost { OPAL_ERROR } else { code }
    }
}

unsafe extern "C" fn collect(
    to: *mut c_void,
    from: *const c_void,
    len: usize,
    _: *mut Convertor,
) -> *mut c_void {
    // SAFETY: a convertor has this function only during `in_bulk` on this thread, which set the collector.
    let collector = unsafe { &mut *COLLECTOR.get().cast::<Collector>() };
    collector(Block { to: to as u64, from: from as u64, len: len as u64 });
    to
}
