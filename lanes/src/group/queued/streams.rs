//! The copies that queued operations make in GPU memory, from a context of our own.

use std::time::Instant;

use putlane_platform::Result;
use putlane_platform::cuda::{self, CopyQueue, GpuCopy, SharedCopier};

/// The streams on each copier. Queues beyond these share them, and a GPU runs no more side by side.
const STREAMS: usize = 8;

struct CopyStream {
    queue: CopyQueue,
    /// Its latest copy by the driver, and its latest by our kernel. Neither kind waits for the other.
    latest: [Option<cuda::CopyTicket>; 2],
}

/// Names a copy in progress.
#[derive(Clone, Copy)]
pub struct StartedCopy {
    stream: usize,
    ticket: cuda::CopyTicket,
}

#[derive(Default)]
pub struct CopyStreams {
    streams: Vec<CopyStream>,
    /// The copies that have not been seen to end.
    open: usize,
}

impl CopyStreams {
    /// Makes sure that a copier has its streams.
    pub fn prepare(&mut self, copier: &SharedCopier) -> Result<()> {
        if self.choose(copier, 0).is_none() {
            let open = |_| Ok(CopyStream { queue: copier.open_queue()?, latest: [None; 2] });
            self.streams.append(&mut (0..STREAMS).map(open).collect::<Result<_>>()?);
        }
        Ok(())
    }

    /// One of a prepared copier's streams, by any number.
    pub fn choose(&self, copier: &SharedCopier, number: usize) -> Option<usize> {
        let first = self.streams.chunks(STREAMS).position(|streams| streams[0].queue.copier() == copier)?;
        Some(first * STREAMS + number % STREAMS)
    }

    /// Starts a copy on a stream. `None` means "not yet".
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy is done, or the streams have been drained.
    pub unsafe fn start(&mut self, stream: usize, copy: GpuCopy) -> Result<Option<StartedCopy>> {
        let CopyStream { queue, latest } = &mut self.streams[stream];
        // SAFETY: the caller keeps both ranges until the copy is done or `drain` has waited for it.
        let Some(ticket) = unsafe { queue.start(copy) }? else { return Ok(None) };
        latest[usize::from(matches!(ticket, cuda::CopyTicket::Numbered(_)))] = Some(ticket);
        self.open += 1;
        Ok(Some(StartedCopy { stream, ticket }))
    }

    /// Whether a copy has ended. It must not be asked again once it has said yes.
    pub fn is_done(&mut self, StartedCopy { stream, ticket }: StartedCopy) -> Result<bool> {
        let is_done = self.streams[stream].queue.is_done(ticket)?;
        self.open -= usize::from(is_done);
        if self.open == 0 {
            // Tickets wrap, so those that are done must not be kept.
            self.streams.iter_mut().for_each(|stream| stream.latest = [None; 2]);
        }
        Ok(is_done)
    }

    /// Waits for every copy. A GPU that has stopped is given up on.
    pub fn drain(&mut self) {
        let (began, mut is_gpu_running) = (Instant::now(), true);
        for CopyStream { queue, latest } in &mut self.streams {
            for ticket in latest.iter_mut().filter_map(Option::take) {
                is_gpu_running = is_gpu_running && queue.drain(ticket, began);
            }
        }
    }
}
