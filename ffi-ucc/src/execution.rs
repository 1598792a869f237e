//! libucc's execution engines, and the executors with which it holds a GPU stream.
//!
//! UCC's header has neither an engine's layout nor the executors. libucc exports the calls, which its own tools and
//! modules use, and the layout is checked against an engine that libucc makes.

use std::ffi::c_uint;
use std::sync::OnceLock;

use putlane_platform::cuda::UnmapPause;

use crate::abi::{self, Address, EngineParams, Event, ExecutorParams, Status};
use crate::native::{EngineCalls, Ucc};
use crate::probe::Probe;

/// `ucc_queue_head_t`. The tail of an empty one is its own address.
#[repr(C)]
struct Queue {
    head: Address,
    tail: Address,
}

/// `ucc_ee_t`.
#[repr(C)]
struct Layout {
    team: Address,
    kind: c_uint,
    lock: c_uint,
    incoming: Queue,
    outgoing: Queue,
    context_size: usize,
    context: Address,
}

/// An engine that the application has made.
pub struct ExecutionEngine {
    calls: &'static EngineCalls,
    raw: *mut Layout,
}

impl ExecutionEngine {
    /// `None` if this libucc's engines are not as we know them.
    ///
    /// # Safety
    /// The engine must live as long as the result, and the team must live.
    pub unsafe fn new(ucc: &'static Ucc, engine: Address, team: Address) -> Option<Self> {
        static IS_KNOWN: OnceLock<bool> = OnceLock::new();
        let calls = ucc.engines.as_ref()?;
        // SAFETY: the caller has promised that the team lives.
        let is_known = *IS_KNOWN.get_or_init(|| unsafe { has_known_layout(calls, team) });
        is_known.then_some(Self { calls, raw: engine as *mut Layout })
    }

    /// Does for a request what libucc does before it starts one of its own, and returns the gate if this engine is a
    /// stream. A failure is libucc's status.
    pub fn trigger(&self, request: Address) -> Result<Option<TriggerGate>, Status> {
        let (calls, engine) = (self.calls, self.raw as Address);
        // SAFETY: the engine lives and has this layout. Only its queues change, and libucc locks them itself.
        unsafe {
            let gate = match (*self.raw).kind {
                kind @ (abi::CUDA_STREAM | abi::ROCM_STREAM) => {
                    Some(TriggerGate::new(calls, kind, (*self.raw).context)?)
                }
                // libucc waits for no event on a thread. It answers one that is there, and otherwise says nothing.
                _ => {
                    let (mut event, incoming) = (0, &raw mut (*self.raw).incoming);
                    if (calls.ucc_ee_get_event_internal)(engine, &mut event, incoming as Address) != abi::OK {
                        return Ok(None);
                    }
                    (calls.ucc_ee_ack_event)(engine, event);
                    None
                }
            };
            let outgoing = &raw mut (*self.raw).outgoing;
            (calls.ucc_ee_set_event_internal)(engine, &mut Event::posted(request), outgoing as Address);
            Ok(gate)
        }
    }
}

/// # Safety
/// The team must live.
unsafe fn has_known_layout(calls: &EngineCalls, team: Address) -> bool {
    let (mut engine, mut word) = (0, 0_u32);
    let params = EngineParams { kind: abi::CPU_THREAD, context: &raw mut word as Address, context_size: 4 };
    let is_empty = |queue: &Queue| queue.tail == &raw const queue.head as Address;
    // SAFETY: the engine is ours alone until it is destroyed, and any bits make a layout.
    unsafe {
        if (calls.ucc_ee_create)(team, &params, &mut engine) != abi::OK {
            return false;
        }
        let is_known = matches!(Probe::at(engine).first::<Layout>(1), Some([made])
            if (made.team, made.kind) == (team, params.kind)
                && (made.context, made.context_size) == (params.context, params.context_size)
                && is_empty(&made.incoming)
                && is_empty(&made.outgoing));
        (calls.ucc_ee_destroy)(engine);
        is_known
    }
}

/// A place in a stream at which the stream waits: an executor that takes no tasks.
pub struct TriggerGate {
    calls: &'static EngineCalls,
    executor: Address,
    _pause: UnmapPause,
}

impl TriggerGate {
    /// # Safety
    /// The stream must be a live one of this kind.
    unsafe fn new(calls: &'static EngineCalls, kind: c_uint, stream: Address) -> Result<Self, Status> {
        let (mut executor, _pause) = (0, UnmapPause::begin());
        // SAFETY: the caller has promised the stream, and the executor is not used after it is finalized.
        unsafe {
            match (calls.ucc_ee_executor_init)(&ExecutorParams::without_tasks(kind), &mut executor) {
                abi::OK => {}
                failure => return Err(failure),
            }
            match (calls.ucc_ee_executor_start)(executor, stream) {
                abi::OK => Ok(Self { calls, executor, _pause }),
                failure => {
                    (calls.ucc_ee_executor_finalize)(executor);
                    Err(failure)
                }
            }
        }
    }

    /// Whether the stream has come to it. libucc only reads a word for this, so a lock may be held.
    pub fn is_reached(&self) -> bool {
        // SAFETY: the executor lives until the gate is opened.
        unsafe { (self.calls.ucc_ee_executor_status)(self.executor) == abi::OK }
    }

    /// Lets the stream go on.
    ///
    /// # Safety
    /// It must have been reached, since libucc would otherwise spin for ever, and libucc must not have been finalized.
    pub unsafe fn open(self) {
        // SAFETY: the executor has started, and is not used again.
        unsafe {
            (self.calls.ucc_ee_executor_stop)(self.executor);
            (self.calls.ucc_ee_executor_finalize)(self.executor);
        }
    }
}
