//! Drives a net plugin of any version as NCCL would.

use std::ffi::{CStr, c_int};
use std::path::Path;
use std::ptr::null_mut;

use libloading::Library;

use crate::net::*;
use crate::{Logger, SUCCESS, Status};

/// The versions that [`Plugin::load`] takes.
pub const VERSIONS: std::ops::RangeInclusive<u32> = 6..=12;
const MAX_GROUP: usize = 16;

/// A call's output, or the status that it failed with.
pub type Outcome<T> = Result<T, Status>;

#[derive(Clone, Copy)]
enum Table {
    V6(&'static NetV6),
    V7(&'static NetV7),
    V8(&'static NetV8),
    V9(&'static NetV9),
    V10(&'static NetV10),
    V11(&'static NetV11),
    V12(&'static NetV12),
}

/// Evaluates the expression listed for the table's version.
macro_rules! by_version {
    ($plugin:expr, $table:ident, $($($version:ident)|+ => $call:expr),+ $(,)?) => {
        match $plugin.table { $($(Table::$version($table) => $call,)+)+ }
    };
    ($plugin:expr, $table:ident, any $call:expr) => {
        by_version!($plugin, $table, V6 | V7 | V8 | V9 | V10 | V11 | V12 => $call)
    };
}

/// The properties that every version has.
#[derive(Clone, Debug, PartialEq)]
pub struct Properties {
    pub name: String,
    pub has_pci_path: bool,
    pub ptr_support: c_int,
    pub speed: c_int,
    pub max_recvs: c_int,
}

/// One buffer of a send or receive.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub data: Opaque,
    pub len: usize,
    pub tag: c_int,
    pub memory: Opaque,
}

/// One table of a loaded plugin, and the context that `init` gave.
///
/// # Safety of the methods
/// Pointers go to the plugin as they are, so each must be what NCCL's contract asks for.
pub struct Plugin {
    table: Table,
    context: Opaque,
    traffic_class: c_int,
    _library: Library,
}

// SAFETY: NCCL calls a plugin from several threads.
unsafe impl Sync for Plugin {}

fn output<T>(mut value: T, call: impl FnOnce(&mut T) -> Status) -> Outcome<T> {
    match call(&mut value) {
        SUCCESS => Ok(value),
        status => Err(status),
    }
}

/// NULL means "not yet".
fn pending(call: impl FnOnce(&mut Opaque) -> Status) -> Outcome<Option<Opaque>> {
    output(null_mut(), call).map(|pointer| Some(pointer).filter(|pointer| !pointer.is_null()))
}

#[allow(clippy::missing_safety_doc)]
impl Plugin {
    /// Loads a plugin, without initialising it.
    pub unsafe fn load(path: &Path, version: u32) -> Result<Self, libloading::Error> {
        // SAFETY: the caller vouches for the library, whose symbol has its version's layout.
        unsafe {
            let library = Library::new(path)?;
            let symbol = *library.get::<Opaque>(format!("ncclNetPlugin_v{version}"))?;
            let table = match version {
                6 => Table::V6(&*symbol.cast()),
                7 => Table::V7(&*symbol.cast()),
                8 => Table::V8(&*symbol.cast()),
                9 => Table::V9(&*symbol.cast()),
                10 => Table::V10(&*symbol.cast()),
                11 => Table::V11(&*symbol.cast()),
                _ => Table::V12(&*symbol.cast()),
            };
            Ok(Self { table, context: null_mut(), traffic_class: -1, _library: library })
        }
    }

    pub fn name(&self) -> String {
        // SAFETY: a table's name is a C string.
        unsafe { CStr::from_ptr(by_version!(self, t, any t.name.0)) }.to_string_lossy().into()
    }

    pub fn init(&mut self, logger: Logger) -> Outcome<()> {
        self.init_in_class(logger, -1)
    }

    /// Initialises the plugin as for a communicator with this traffic class.
    pub fn init_in_class(&mut self, logger: Logger, traffic_class: c_int) -> Outcome<()> {
        self.traffic_class = traffic_class;
        let mut config = CommConfig { traffic_class };
        // SAFETY: the output is a live local, and the rest may be NULL.
        let context = output(null_mut(), |context| unsafe {
            by_version!(self, t,
                V6 | V7 | V8 | V9 => (t.init)(logger),
                V10 => (t.init)(logger, null_mut()),
                V11 | V12 => (t.init)(context, 0, (&raw mut config).cast(), logger, null_mut()))
        });
        context.map(|context| self.context = context)
    }

    /// Before version 11 there is no such call.
    pub fn finalize(&self) -> Outcome<()> {
        // SAFETY: the context is the plugin's own, or NULL, which NCCL passes too.
        output((), |()| unsafe {
            by_version!(self, _t, V6 | V7 | V8 | V9 | V10 => SUCCESS, V11 | V12 => (_t.finalize)(self.context))
        })
    }

    pub fn devices(&self) -> Outcome<c_int> {
        // SAFETY: the output is a live local.
        output(0, |count| unsafe { by_version!(self, t, any(t.devices)(count)) })
    }

    pub fn properties(&self, device: c_int) -> Outcome<Properties> {
        // SAFETY: the output is a live local of plain data, and a name that is filled in is a C string.
        unsafe {
            by_version!(self, t, any output(std::mem::zeroed(), |out| (t.get_properties)(device, out)).map(|p| Properties {
                name: CStr::from_ptr(p.name.0).to_string_lossy().into(),
                has_pci_path: !p.pci_path.0.is_null(),
                ptr_support: p.ptr_support,
                speed: p.speed,
                max_recvs: p.max_recvs,
            }))
        }
    }

    /// Fuses devices, and returns the number of the new one. `None` if the table has no such call.
    pub fn fuse(&self, parts: &[c_int]) -> Outcome<Option<c_int>> {
        fn listed<const MOST: usize>(parts: &[c_int]) -> VDeviceProps<MOST> {
            VDeviceProps {
                ndevs: parts.len() as c_int,
                devs: std::array::from_fn(|index| *parts.get(index).unwrap_or(&0)),
            }
        }
        // SAFETY: both pointers are to live locals.
        let fused = unsafe {
            by_version!(self, _t,
                V6 | V7 | V8 | V9 | V10 => None,
                V11 | V12 => _t.make_v_device.map(|make| output(0, |device| make(device, &mut listed(parts)))))
        };
        fused.transpose()
    }

    pub fn listen(&self, device: c_int, handle: &mut [u8; HANDLE_BYTES]) -> Outcome<Opaque> {
        let handle = handle.as_mut_ptr().cast();
        // SAFETY: the handle has its full size, and the output is a live local.
        output(null_mut(), |out| unsafe {
            by_version!(self, t,
                V6 | V7 | V8 | V9 | V10 => (t.listen)(device, handle, out),
                V11 | V12 => (t.listen)(self.context, device, handle, out))
        })
    }

    pub fn connect(&self, device: c_int, handle: &mut [u8; HANDLE_BYTES]) -> Outcome<Option<Opaque>> {
        let (handle, mut offload): (Opaque, Opaque) = (handle.as_mut_ptr().cast(), null_mut());
        let (offload, mut config) =
            ((&raw mut offload).cast(), CommConfig { traffic_class: self.traffic_class });
        // SAFETY: the handle has its full size, and the outputs are live locals.
        pending(|out| unsafe {
            by_version!(self, t,
                V6 => (t.connect)(device, handle, out),
                V7 | V8 | V9 => (t.connect)(device, handle, out, offload),
                V10 => (t.connect)(device, (&raw mut config).cast(), handle, out, offload),
                V11 | V12 => (t.connect)(self.context, device, handle, out, offload))
        })
    }

    pub unsafe fn accept(&self, listener: Opaque) -> Outcome<Option<Opaque>> {
        let mut offload: Opaque = null_mut();
        // SAFETY: the caller has promised an open listener.
        pending(|out| unsafe {
            by_version!(self, t,
                V6 => (t.accept)(listener, out),
                V7 | V8 | V9 | V10 | V11 | V12 => (t.accept)(listener, out, (&raw mut offload).cast()))
        })
    }

    pub unsafe fn register(&self, comm: Opaque, data: Opaque, len: usize, kind: c_int) -> Outcome<Opaque> {
        // SAFETY: the caller has promised an open comm, and memory that stays until it is deregistered.
        output(null_mut(), |out| unsafe {
            by_version!(self, t, any(t.reg_mr)(comm, data, len as _, kind, out))
        })
    }

    /// As NCCL registers GPU memory where the plugin takes DMA-BUF. `None` if the table has no such call.
    pub unsafe fn register_dma_buf(
        &self,
        comm: Opaque,
        data: Opaque,
        len: usize,
        descriptor: c_int,
    ) -> Outcome<Option<Opaque>> {
        let Some(register) = by_version!(self, t, any t.reg_mr_dma_buf) else { return Ok(None) };
        // SAFETY: the caller has promised an open comm, and memory that stays until it is deregistered.
        output(null_mut(), |out| unsafe { register(comm, data, len, PTR_CUDA, 0, descriptor, out) }).map(Some)
    }

    pub unsafe fn deregister(&self, comm: Opaque, memory: Opaque) -> Outcome<()> {
        // SAFETY: the caller has promised an open comm, and a handle of its.
        output((), |()| unsafe { by_version!(self, t, any(t.dereg_mr)(comm, memory)) })
    }

    pub unsafe fn send(&self, comm: Opaque, part: Part) -> Outcome<Option<Opaque>> {
        let Part { data, len, tag, memory } = part;
        // SAFETY: the caller has promised an open comm and a registered part.
        pending(|out| unsafe {
            by_version!(self, t,
                V6 | V7 | V8 | V9 => (t.isend)(comm, data, len as _, tag, memory, out),
                V10 | V11 | V12 => (t.isend)(comm, data, len, tag, memory, null_mut(), out))
        })
    }

    pub unsafe fn receive(
        &self,
        comm: Opaque,
        parts: &[Part],
        completion_optional: bool,
    ) -> Outcome<Option<Opaque>> {
        fn column<T>(parts: &[Part], field: impl Fn(Part) -> T) -> [T; MAX_GROUP] {
            let none = Part { data: null_mut(), len: 0, tag: 0, memory: null_mut() };
            std::array::from_fn(|index| field(parts.get(index).copied().unwrap_or(none)))
        }
        let (mut data, mut tags) = (column(parts, |part| part.data), column(parts, |part| part.tag));
        let (mut memory, count) = (column(parts, |part| part.memory), parts.len().min(MAX_GROUP) as c_int);
        let (data, tags, memory) = (data.as_mut_ptr(), tags.as_mut_ptr(), memory.as_mut_ptr());
        // SAFETY: the caller's promise; each array has at least `count` entries.
        pending(|out| unsafe {
            *out = if completion_optional { OPTIONAL_RECV_COMPLETION as Opaque } else { null_mut() };
            by_version!(self, t,
                V6 | V7 | V8 | V9 =>
                    (t.irecv)(comm, count, data, column(parts, |p| p.len as _).as_mut_ptr(), tags, memory, out),
                V10 | V11 | V12 =>
                    (t.irecv)(comm, count, data, column(parts, |p| p.len).as_mut_ptr(), tags, memory, null_mut(), out))
        })
    }

    /// `None` means that there is nothing to wait for.
    pub unsafe fn flush(&self, comm: Opaque, mut part: Part) -> Outcome<Option<Opaque>> {
        let mut len = part.len as c_int;
        // SAFETY: the caller has promised an open comm and a registered part.
        pending(|out| unsafe {
            by_version!(self, t, any(t.iflush)(comm, 1, &mut part.data, &mut len, &mut part.memory, out))
        })
    }

    /// The sizes once the request is done; entries that the plugin did not write are -1.
    pub unsafe fn test(&self, request: Opaque) -> Outcome<Option<[c_int; MAX_GROUP]>> {
        let mut sizes = [-1; MAX_GROUP];
        // SAFETY: the caller has promised an open request, and the outputs are live locals.
        let done = output(0, |done| unsafe {
            by_version!(self, t, any(t.test)(request, done, sizes.as_mut_ptr()))
        })?;
        Ok((done != 0).then_some(sizes))
    }

    pub unsafe fn close_send(&self, comm: Opaque) -> Outcome<()> {
        // SAFETY: the caller has promised an open comm, and does not use it again.
        output((), |()| unsafe { by_version!(self, t, any(t.close_send)(comm)) })
    }

    pub unsafe fn close_receive(&self, comm: Opaque) -> Outcome<()> {
        // SAFETY: the caller has promised an open comm, and does not use it again.
        output((), |()| unsafe { by_version!(self, t, any(t.close_recv)(comm)) })
    }

    pub unsafe fn close_listen(&self, listener: Opaque) -> Outcome<()> {
        // SAFETY: the caller has promised an open listener.
        output((), |()| unsafe { by_version!(self, t, any(t.close_listen)(listener)) })
    }
}
