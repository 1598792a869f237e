//! The reductions of Open MPI's `cuda` collective component, which reduces on host copies of GPU buffers.
//!
//! For some calls it copies the wrong range, and then returns wrong sums as a success. Without CUDA support those
//! calls would crash, so turning it on makes them our concern. We copy such buffers ourselves and give the component
//! host memory, which it passes through.

use std::ffi::{c_int, c_void};

use putlane_core::gpu::runs::{Block, Bounds};
use putlane_core::memory::region::Span;
use putlane_core::ompi::Reduction;
use putlane_core::ompi::operands::IN_PLACE;
use putlane_platform::cuda::blocking::BlockingCopier;
use putlane_platform::{Error, ErrorKind, Result, boundary};

use crate::symbols::{Function, functions};
use crate::{OPAL_ERROR, OPAL_SUCCESS, entry, session};

/// A datatype, an operation, a communicator or the component's module.
type Object = *mut c_void;
type Reduce =
    unsafe extern "C-unwind" fn(*const c_void, *mut c_void, c_int, Object, Object, Object, Object) -> c_int;
type RootedReduce = unsafe extern "C-unwind" fn(
    *const c_void,
    *mut c_void,
    c_int,
    Object,
    Object,
    c_int,
    Object,
    Object,
) -> c_int;
type Extent = unsafe extern "C" fn(Object, *mut isize, *mut isize) -> c_int;

functions! {
    ALLREDUCE: Reduce = c"mca_coll_cuda_allreduce";
    SCAN: Reduce = c"mca_coll_cuda_scan";
    EXSCAN: Reduce = c"mca_coll_cuda_exscan";
    REDUCE_SCATTER_BLOCK: Reduce = c"mca_coll_cuda_reduce_scatter_block";
    REDUCE: RootedReduce = c"mca_coll_cuda_reduce";
    REDUCE_LOCAL: unsafe extern "C-unwind" fn(*const c_void, *mut c_void, c_int, Object, Object, Object) -> c_int =
        c"mca_coll_cuda_reduce_local";
    EXTENT: Extent = c"PMPI_Type_get_extent";
    TRUE_EXTENT: Extent = c"PMPI_Type_get_true_extent";
    COMM_SIZE: unsafe extern "C" fn(Object, *mut c_int) -> c_int = c"PMPI_Comm_size";
}

/// The arguments that say which memory a reduction uses.
struct Operands {
    source: *const c_void,
    target: *mut c_void,
    count: c_int,
    datatype: Object,
    /// Only a reduce-scatter has this. Its input has `count` items for each rank of this communicator.
    scatters_over: Option<Object>,
}

/// The host's copy of a range of GPU memory.
struct HostCopy {
    bytes: Vec<u8>,
    of: Span,
}

impl HostCopy {
    /// Copies the range to the host, or returns `None` if it is host memory already.
    ///
    /// # Safety
    /// The range must be valid.
    unsafe fn take(copier: &BlockingCopier, of: Span) -> Result<Option<Self>> {
        if copier.place(of.base).is_none() {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(of.len as usize).map_err(|cause| Error::new(ErrorKind::System, cause))?;
        // SAFETY: the caller's promise, and the copy fills all the room that was reserved.
        unsafe {
            copier.copy(Block { to: bytes.as_mut_ptr() as u64, from: of.base, len: of.len })?;
            bytes.set_len(of.len as usize);
        }
        Ok(Some(Self { bytes, of }))
    }

    /// What stands in for an address in the original.
    fn translate(&mut self, address: u64) -> u64 {
        (self.bytes.as_mut_ptr() as u64).wrapping_add(address.wrapping_sub(self.of.base))
    }
}

/// # Safety
/// The datatype must be live.
unsafe fn bounds(datatype: Object) -> Result<Bounds> {
    let (mut first, mut len, mut lower_bound, mut extent) = (0, 0, 0, 0);
    // SAFETY: the caller's promise, and the outputs are live. Open MPI has checked the datatype, so neither call fails.
    unsafe {
        TRUE_EXTENT.get()?(datatype, &mut first, &mut len);
        EXTENT.get()?(datatype, &mut lower_bound, &mut extent);
    }
    Ok(Bounds { first: first as i64, len: len as u64, extent: extent as i64 })
}

/// The host copies that stand in for a reduction's buffers.
struct Copies {
    copier: &'static BlockingCopier,
    input: Option<HostCopy>,
    output: Option<HostCopy>,
    /// The part of the target that the call writes.
    result: Span,
}

impl Operands {
    /// Runs `reduce` on a source and a target that the component handles rightly. The program's operator may throw a
    /// C++ exception, which the guard would turn into an abort, so only the steps around it are guarded.
    ///
    /// # Safety
    /// The operands must be those of a call that Open MPI has checked.
    unsafe fn run<F: Copy>(
        self,
        stock: &Function<F>,
        reduce: impl FnOnce(F, *const c_void, *mut c_void) -> c_int,
    ) -> c_int {
        // SAFETY: Open MPI has checked the operands.
        let prepared = boundary::guard(stock.name(), || Ok((stock.get()?, unsafe { self.copy_to_host() }?)));
        let Ok((function, copies)) = prepared else { return OPAL_ERROR };
        let Some(Copies { copier, mut input, mut output, result }) = copies else {
            return reduce(function, self.source, self.target);
        };
        let (source, target) = (self.source as u64, self.target as u64);
        let code = reduce(
            function,
            input.as_mut().map_or(source, |copy| copy.translate(source)) as *const c_void,
            output.as_mut().map_or(target, |copy| copy.translate(target)) as *mut c_void,
        );
        let (OPAL_SUCCESS, Some(mut copy)) = (code, output) else { return code };
        let block = Block { to: result.base, from: copy.translate(result.base), len: result.len };
        // SAFETY: the result lies within what was copied.
        entry(stock.name(), || unsafe { copier.copy(block) }.map(|()| code))
    }

    /// Copies the buffers, if the component would copy them wrongly.
    ///
    /// # Safety
    /// The operands must be those of a call that Open MPI has checked.
    unsafe fn copy_to_host(&self) -> Result<Option<Copies>> {
        let Some(session) = session::current() else { return Ok(None) };
        let copier = &session.copier;
        let is_in_place = self.source.addr() == IN_PLACE;
        let mut shares = 1;
        if let Some(communicator) = self.scatters_over {
            // SAFETY: the caller's promise, and the output is a live local.
            unsafe { COMM_SIZE.get()?(communicator, &mut shares) };
        }
        // SAFETY: the caller's promise.
        let item = unsafe { bounds(self.datatype) }?;
        let reduction =
            Reduction { item, count: self.count.max(0) as usize, shares: shares as usize, is_in_place };
        if !reduction.is_copied_wrongly() {
            return Ok(None);
        }
        let (source, target) = (self.source as u64, self.target as u64);
        // SAFETY: these are the ranges that the call reads and writes.
        let (input, output) = unsafe {
            match is_in_place {
                true => (None, HostCopy::take(copier, reduction.input(target))?),
                false => (
                    HostCopy::take(copier, reduction.input(source))?,
                    HostCopy::take(copier, reduction.result(target))?,
                ),
            }
        };
        Ok(Some(Copies { copier, input, output, result: reduction.result(target) }))
    }
}

/// Whether a glance shows that no copy is needed. Asking about the datatype would slow a short reduction by a tenth.
#[inline(always)]
fn is_surely_on_host(source: *const c_void, target: *mut c_void) -> bool {
    let is_host = |address| address == IN_PLACE || session::is_surely_host(address);
    is_host(source.addr()) && is_host(target.addr())
}

/// Declares one reduction. `$rest` are the arguments after the datatype, which we only pass on.
macro_rules! reduction {
    ($name:ident, $stock:ident, ($($rest:ident: $type:ty),*), $scatters_over:expr) => {
        /// # Safety
        /// Only Open MPI may call it.
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name(
            source: *const c_void,
            target: *mut c_void,
            count: c_int,
            datatype: Object,
            $($rest: $type),*
        ) -> c_int {
            if let Some(stock) = $stock.known().filter(|_| is_surely_on_host(source, target)) {
                // SAFETY: the call is passed on as it came.
                return unsafe { stock(source, target, count, datatype, $($rest),*) };
            }
            let operands = Operands { source, target, count, datatype, scatters_over: $scatters_over };
            // SAFETY: the call is passed on as it came, but for copies that hold the same items.
            unsafe { operands.run(&$stock, |stock, source, target| stock(source, target, count, datatype, $($rest),*)) }
        }
    };
}

reduction!(mca_coll_cuda_allreduce, ALLREDUCE, (op: Object, comm: Object, module: Object), None);
reduction!(mca_coll_cuda_scan, SCAN, (op: Object, comm: Object, module: Object), None);
reduction!(mca_coll_cuda_exscan, EXSCAN, (op: Object, comm: Object, module: Object), None);
reduction!(mca_coll_cuda_reduce, REDUCE, (op: Object, root: c_int, comm: Object, module: Object), None);
reduction!(mca_coll_cuda_reduce_local, REDUCE_LOCAL, (op: Object, module: Object), None);
reduction!(
    mca_coll_cuda_reduce_scatter_block,
    REDUCE_SCATTER_BLOCK,
    (op: Object, comm: Object, module: Object),
    Some(comm)
);
