//! Runs a rank's collectives one at a time in the order of their calls, whatever their streams and graphs.
//!
//! One event marks the end of the latest call. Within a capture, calls depend on each other instead. The graph waits for
//! that event before its first call and records it after its last, so each replay takes its place among the other calls.

use std::collections::VecDeque;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use crate::cuda::driver::sys::{self, CUgraphNode, CUstream};
use crate::cuda::event::Event;
use crate::cuda::{Context, OwnStream};
use crate::{Result, cu};

/// So many captures with calls of one rank may be under way at once.
const CAPTURES: usize = 8;

/// A stream on which a call runs beside the caller's.
struct SideStream {
    stream: OwnStream,
    link: Event,
}

/// What is kept of a capture that may still be under way.
struct Capture {
    id: u64,
    /// Marks the end of its latest call.
    latest: Event,
    /// The node that records the sequence's event.
    recorder: Option<CUgraphNode>,
    /// A stream stays in a capture until that ends, so each has its own.
    side: Option<SideStream>,
}

/// Every call needs its context to be current, and live streams of that.
pub struct Sequence {
    latest: Event,
    side: Option<SideStream>,
    /// The newest is last.
    captures: VecDeque<Capture>,
    /// False if the application itself keeps a replay apart from other calls, and wants no event in its graphs.
    orders_graphs: bool,
    context: Arc<Context>,
}

// SAFETY: the driver lets any thread use a graph's nodes.
unsafe impl Send for Sequence {}

impl Sequence {
    pub fn new(context: &Arc<Context>, orders_graphs: bool) -> Result<Self> {
        let (latest, context) = (Event::new(context)?, context.clone());
        Ok(Self { latest, side: None, captures: VecDeque::new(), orders_graphs, context })
    }

    /// Begins a call that follows all work on `first` and on the `others`, and returns the stream to launch it on. If it
    /// `runs_beside`, it does not wait for what is queued on those before its [end](Self::end).
    ///
    /// # Safety
    /// The streams must be live, and all in one capture or in none.
    pub unsafe fn begin(
        &mut self,
        first: CUstream,
        others: impl Iterator<Item = CUstream>,
        runs_beside: bool,
    ) -> Result<CUstream> {
        let (context, mut others) = (&self.context, others.peekable());
        // SAFETY: the caller has promised live streams.
        unsafe {
            let side = match capture_of(context, first)? {
                None => self.latest.hold(first).map(|()| &mut self.side)?,
                Some(id) => {
                    let known = self.captures.iter().position(|known| known.id == id);
                    let index = match known {
                        Some(index) => self.captures[index].latest.hold(first).map(|()| index)?,
                        None => {
                            let latest = Event::new(context)?;
                            if self.orders_graphs {
                                self.latest.hold_at_each_replay(first)?;
                            }
                            if self.captures.len() == CAPTURES {
                                self.captures.pop_front();
                            }
                            self.captures.push_back(Capture { id, latest, recorder: None, side: None });
                            self.captures.len() - 1
                        }
                    };
                    &mut self.captures[index].side
                }
            };
            if !runs_beside && others.peek().is_none() {
                return Ok(first);
            }
            let SideStream { stream, link } = match side {
                Some(side) => side,
                None => {
                    side.insert(SideStream { stream: OwnStream::new(context)?, link: Event::new(context)? })
                }
            };
            for callers in others.chain([first]) {
                link.record(callers).and_then(|()| link.hold(stream.raw()))?;
            }
            Ok(stream.raw())
        }
    }

    /// Ends a call that was begun with these streams, which all then wait for it.
    ///
    /// # Safety
    /// The streams must be live, and `launched_on` what [`Self::begin`] returned.
    pub unsafe fn end(
        &mut self,
        first: CUstream,
        others: impl Iterator<Item = CUstream>,
        launched_on: CUstream,
    ) -> Result<()> {
        let context = &self.context;
        // SAFETY: the caller has promised live streams, and a capture's nodes live while it is under way.
        unsafe {
            let id = capture_of(context, first)?;
            let capture = self.captures.iter_mut().find(|known| Some(known.id) == id);
            let side = capture.as_ref().map_or(&self.side, |capture| &capture.side);
            if let Some(SideStream { link, .. }) = side.as_ref().filter(|_| launched_on != first) {
                link.record(launched_on)?;
                others.chain([first]).try_for_each(|callers| link.hold(callers))?;
            }
            let Some(capture) = capture else { return self.latest.record(first) };
            capture.latest.record(first)?;
            if self.orders_graphs { capture.move_recorder(context, first, &self.latest) } else { Ok(()) }
        }
    }

    /// Whether every call that has been queued or replayed has ended.
    pub fn is_idle(&self) -> Result<bool> {
        self.latest.has_happened()
    }

    /// Waits until no call can be running, without a limit.
    pub fn drain(&self) {
        if self.orders_graphs || self.captures.is_empty() {
            return self.latest.wait();
        }
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: it takes nothing.
            unsafe { (self.context.driver.cuCtxSynchronize)() };
        }
    }
}

impl Capture {
    /// Moves the graph's one recorder behind the work on a stream. One after each call would cost more than a short call does.
    ///
    /// # Safety
    /// The stream must be in this capture.
    unsafe fn move_recorder(&mut self, context: &Context, stream: CUstream, event: &Event) -> Result<()> {
        let (driver, mut graph, mut nodes, mut count) = (context.driver, null_mut(), null(), 0);
        // SAFETY: the graph and its nodes live while the capture is under way, and each list has its stated length.
        unsafe {
            cu!(
                driver,
                cuStreamGetCaptureInfo_v2(stream, &mut 0, &mut 0, &mut graph, &mut nodes, &mut count)
            )?;
            let Some(recorder) = self.recorder else {
                let mut node = null_mut();
                cu!(driver, cuGraphAddEventRecordNode(&mut node, graph, nodes, count, event.raw()))?;
                self.recorder = Some(node);
                return Ok(());
            };
            let new = Vec::from_iter((0..count).map(|index| nodes.add(index).read()));
            cu!(driver, cuGraphNodeGetDependencies(recorder, null_mut(), &mut count))?;
            let mut old = vec![null_mut(); count];
            if count > 0 {
                cu!(driver, cuGraphNodeGetDependencies(recorder, old.as_mut_ptr(), &mut count))?;
            }
            old.iter()
                .try_for_each(|node| cu!(driver, cuGraphRemoveDependencies(graph, node, &recorder, 1)))?;
            new.iter().try_for_each(|node| cu!(driver, cuGraphAddDependencies(graph, node, &recorder, 1)))
        }
    }
}

/// The id of the capture that a stream is in, if it is in one.
///
/// # Safety
/// The stream must be live.
unsafe fn capture_of(context: &Context, stream: CUstream) -> Result<Option<u64>> {
    let (mut status, mut id) = (0, 0);
    // SAFETY: the outputs are live locals or NULL, and the caller has promised the stream.
    unsafe {
        cu!(
            context.driver,
            cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, null_mut(), null_mut(), null_mut())
        )
    }?;
    Ok((status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32).then_some(id))
}
