//! The built plugin's GIN and RMA tables, driven as NCCL's threads drive them.
//!
//! The plugin takes every pointer of ours for a key, or checks it. So only the memory of a window needs care.
#![allow(clippy::not_unsafe_ptr_arg_deref)]

use std::ffi::{CStr, c_int};
use std::ptr::{null, null_mut};

use libloading::Library;
use nccl_sys::host::Outcome;
use nccl_sys::net::{HANDLE_BYTES, Opaque};
use nccl_sys::rma::*;
use nccl_sys::{SUCCESS, Status};

use crate::eventually;
use crate::paths::plugin_path;
use crate::ranks::Job;
use crate::storage::{Memory, Storage};

pub const VERSIONS: [u32; 5] = [11, 12, 13, 14, 17];
/// The queues to each peer, where the version has several. It is more than the plugin keeps apart.
pub const QUEUES: c_int = 20;
pub type Handle = [u8; HANDLE_BYTES];

#[derive(Clone, Copy)]
pub enum Table {
    V11(&'static GinV11),
    V12(&'static GinV12),
    V13(&'static GinV13),
    V14(&'static RmaV14),
    V17(&'static RmaV17),
}

/// Makes the call that is listed for the table's version.
macro_rules! call {
    ($table:expr, $t:ident, $($($version:ident)|+ => $call:expr),+ $(,)?) => {
        // SAFETY: the plugin checks each handle, a `Window` keeps its memory while it is registered, and each output
        // is a live local.
        unsafe { match $table { $($(Table::$version($t) => $call,)+)+ } }
    };
    ($table:expr, $t:ident, any $call:expr) => { call!($table, $t, V11 | V12 | V13 | V14 | V17 => $call) };
}

fn output<T>(mut value: T, call: impl FnOnce(&mut T) -> Status) -> Outcome<T> {
    match call(&mut value) {
        SUCCESS => Ok(value),
        status => Err(status),
    }
}

impl Table {
    /// One table, initialised. With no logger, warnings go to standard error.
    pub fn start(version: u32) -> Self {
        let symbol = format!("nccl{}Plugin_v{version}", if version < 14 { "Gin" } else { "Rma" });
        // SAFETY: it is our own library, which is never unloaded, and the symbol has its version's layout.
        let table = unsafe {
            let symbol = *Library::new(plugin_path()).unwrap().get::<Opaque>(symbol).unwrap();
            match version {
                11 => Self::V11(&*symbol.cast()),
                12 => Self::V12(&*symbol.cast()),
                13 => Self::V13(&*symbol.cast()),
                14 => Self::V14(&*symbol.cast()),
                _ => Self::V17(&*symbol.cast()),
            }
        };
        assert!(!output(null_mut(), |out| call!(table, t, any(t.init)(out, 0, None))).unwrap().is_null());
        table
    }

    pub fn has_gets(self) -> bool {
        !matches!(self, Self::V11(_) | Self::V12(_))
    }

    pub fn devices(self) -> c_int {
        output(-1, |out| call!(self, t, any(t.devices)(out))).unwrap()
    }

    /// The device's name, the kinds of pointer that it takes, its type, and `maxRecvs`.
    pub fn properties(self) -> (String, [c_int; 3]) {
        call!(self, t, any {
            let p = output(std::mem::zeroed(), |out| (t.get_properties)(0, out)).unwrap();
            (CStr::from_ptr(p.name.0).to_string_lossy().into(), [p.ptr_support, p.net_device_type, p.max_recvs])
        })
    }

    /// A new listener and its handle. It passes no context, as NCCL 2.29.7 does.
    pub fn listen(self) -> (Opaque, Handle) {
        let mut handle = [0xAB; HANDLE_BYTES];
        let listener = output(null_mut(), |out| {
            call!(self, t, any(t.listen)(null_mut(), 0, handle.as_mut_ptr().cast(), out))
        });
        (listener.unwrap(), handle)
    }

    /// Joins the ranks that have these handles. It closes the listener whether or not that succeeds.
    pub fn connect(
        self,
        listener: Opaque,
        handles: &mut [Handle],
        rank: usize,
        mut abort: u32,
    ) -> Outcome<Coll> {
        let mut pointers: Vec<Opaque> = handles.iter_mut().map(|handle| handle.as_mut_ptr().cast()).collect();
        let (all, ranks, rank) = (pointers.as_mut_ptr(), handles.len() as c_int, rank as c_int);
        let raw = output(null_mut(), |out| {
            call!(self, t,
            V11 | V13 | V14 => (t.connect)(null_mut(), all, ranks, rank, listener, out),
            V12 => (t.connect)(null_mut(), all, ranks, rank, QUEUES, 0, listener, out),
            V17 => (t.connect)(null_mut(), all, ranks, rank, listener, out, &mut abort))
        });
        assert_eq!(call!(self, t, any(t.close_listen)(listener)), SUCCESS);
        let (raw, contexts, traffic_class) = (raw?, QUEUES, c_int::MIN);
        let context = output(raw, |out| {
            call!(self, _t,
            V11 | V12 => SUCCESS,
            V13 => {
                let mut config = ConfigV13 { signals: 0, counters: 0, contexts, queue_depth: 0, traffic_class };
                (_t.create_context)(raw, &mut config, out, &mut null_mut())
            },
            V14 => (_t.create_context)(raw, &mut ConfigV14 { contexts, traffic_class, rank_stride: 1 }, out),
            V17 => (_t.create_context)(raw, &mut ConfigV17 { contexts, traffic_class, peers: null(), peer_count: 0 }, out))
        })?;
        Ok(Coll { table: self, raw, context })
    }

    pub fn join(self, job: &Job) -> Coll {
        let (listener, ours) = self.listen();
        let mut handles: Vec<Handle> =
            job.allgather(&ours).into_iter().map(|handle| handle.try_into().unwrap()).collect();
        self.connect(listener, &mut handles, job.rank, 0).unwrap()
    }
}

/// Registered memory. It must be deregistered, or its coll closed, before it is dropped.
pub struct Window {
    pub storage: Storage,
    pub handle: Opaque,
}

/// A window's handle, and an offset.
pub type At = (Opaque, usize);
pub const NOWHERE: At = (null_mut(), 0);

impl Window {
    pub fn at(&self, offset: usize) -> At {
        (self.handle, offset)
    }

    pub fn word(&mut self, offset: usize) -> u64 {
        u64::from_le_bytes(self.storage.read(offset, 8).try_into().unwrap())
    }
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub rank: usize,
    pub queue: c_int,
    pub from: At,
    pub to: At,
    pub len: usize,
}

impl Transfer {
    /// A transfer of no data, for a signal alone.
    pub fn nothing(rank: usize) -> Self {
        Self { rank, queue: 0, from: NOWHERE, to: NOWHERE, len: 0 }
    }
}

#[derive(Clone, Copy)]
pub struct Coll {
    table: Table,
    raw: Opaque,
    context: Opaque,
}

impl Coll {
    /// Registers memory as NCCL does, in which GPU memory comes with a DMA-BUF.
    fn register(self, storage: Storage, len: usize, flags: u64) -> Window {
        let (raw, data, kind, mut for_kernels) =
            (self.raw, storage.address() as Opaque, storage.kind(), null_mut());
        let handle = output(null_mut(), |out| match storage {
            Storage::Host(..) => call!(self.table, t,
                V11 | V12 | V13 => (t.reg_mr_sym)(raw, data, len, kind, flags, out, &mut for_kernels),
                V14 | V17 => (t.reg_mr_sym)(raw, data, len, kind, flags, out)),
            Storage::Gpu(_) => call!(self.table, t,
                V11 | V12 | V13 => (t.reg_mr_sym_dma_buf)(raw, data, len, kind, 0, -1, flags, out, &mut for_kernels),
                V14 | V17 => (t.reg_mr_sym_dma_buf)(raw, data, len, kind, 0, -1, flags, out)),
        })
        .unwrap();
        assert!((1..1 << 63).contains(&(handle as u64)));
        assert!(for_kernels == handle || matches!(self.table, Table::V14(_) | Table::V17(_)));
        Window { storage, handle }
    }

    pub fn window(self, memory: Memory, len: usize) -> Window {
        self.register(Storage::new(memory, len), len, 0)
    }

    /// Zeroed words, which on the fake GPU no other process can map, as with NCCL's.
    pub fn signals(self, memory: Memory, count: usize) -> Window {
        let mut storage = Storage::new(memory, 8 * count);
        storage.write(0, &vec![0; 8 * count]);
        if memory == Memory::Vmm {
            // SAFETY: the double is loaded already, and this is its prototype.
            unsafe {
                let driver = Library::new("libcuda.so.1").unwrap();
                driver.get::<unsafe extern "C" fn(usize)>("fake_forbid_export").unwrap()(storage.address());
            }
        }
        self.register(storage, 8 * count, MR_STRICT_ORDER)
    }

    pub fn deregister(self, window: &Window) -> Outcome<()> {
        output((), |()| call!(self.table, t, any(t.dereg_mr_sym)(self.raw, window.handle)))
    }

    pub fn put(
        self,
        Transfer { rank, queue, from: (from, x), to: (to, y), len }: Transfer,
    ) -> Outcome<Opaque> {
        let (context, x, y, rank) = (self.context, x as u64, y as u64, rank as u32);
        output(null_mut(), |out| {
            call!(self.table, t,
            V11 => (t.iput)(context, x, from, len, y, to, rank, out),
            V12 => (t.iput)(context, x, from, len, y, to, rank, queue, out),
            V13 | V14 => (t.iput)(context, queue, x, from, len, y, to, rank, out),
            V17 => (t.iput)(context, queue, x, from, len, y, to, rank, 1, out))
        })
    }

    pub fn put_signal(self, transfer: Transfer, (word, z): At, value: u64, op: u32) -> Outcome<Opaque> {
        let Transfer { rank, queue, from: (from, x), to: (to, y), len } = transfer;
        let (context, x, y, z, rank) = (self.context, x as u64, y as u64, z as u64, rank as u32);
        output(null_mut(), |out| {
            call!(self.table, t,
            V11 => (t.iput_signal)(context, x, from, len, y, to, rank, z, word, value, op, out),
            V12 => (t.iput_signal)(context, x, from, len, y, to, rank, z, word, value, op, queue, out),
            V13 => (t.iput_signal)(context, queue, x, from, len, y, to, rank, z, word, value, op, out),
            V14 => (t.iput_signal)(context, queue, x, from, len, y, to, rank, z, word, value, op, true, out),
            V17 => (t.iput_signal)(context, queue, x, from, len, y, to, rank, z, word, value, op, true, 0, out))
        })
    }

    /// Starts a get and then a flush, which must need no request.
    pub fn get(
        self,
        Transfer { rank, queue, from: (from, x), to: (to, y), len }: Transfer,
    ) -> Outcome<Opaque> {
        let (context, x, y, rank) = (self.context, x as u64, y as u64, rank as u32);
        let request = output(null_mut(), |out| {
            call!(self.table, _t,
            V11 | V12 => panic!("it has no gets"),
            V13 | V14 => (_t.iget)(context, queue, x, from, len, y, to, rank, out),
            V17 => (_t.iget)(context, queue, x, from, len, y, to, rank, 0, out))
        })?;
        let flush = output(request, |out| {
            call!(self.table, _t,
            V11 | V12 => SUCCESS,
            V13 | V14 | V17 => (_t.iflush)(context, queue, to, rank, out))
        })?;
        assert!(flush.is_null());
        Ok(request)
    }

    pub fn test(self, request: Opaque) -> Outcome<bool> {
        output(-1, |done| call!(self.table, t, any(t.test)(self.raw, request, done))).map(|done| done != 0)
    }

    /// Waits for a request. Only `test` makes progress meanwhile.
    pub fn wait(self, request: Opaque) -> Outcome<()> {
        eventually(|| self.test(request).map(|is_done| is_done.then_some(())).transpose())
    }

    pub fn progress(self) -> Outcome<()> {
        output((), |()| call!(self.table, t, any(t.progress)(self.context)))
    }

    pub fn await_word(self, window: &mut Window, offset: usize, value: u64) {
        eventually(|| self.progress().map(|()| (window.word(offset) == value).then_some(())).unwrap());
    }

    pub fn has_error(self) -> bool {
        output(false, |out| call!(self.table, t, any(t.query_last_error)(self.context, out))).unwrap()
    }

    pub fn destroy_context(self) -> Outcome<()> {
        output(
            (),
            |()| call!(self.table, _t, V11 | V12 => SUCCESS, V13 | V14 | V17 => (_t.destroy_context)(self.context)),
        )
    }

    /// Closes the group with whatever is still open, as NCCL does after an abort.
    pub fn close(self) -> Outcome<()> {
        output((), |()| call!(self.table, t, any(t.close_coll)(self.raw)))
    }
}
