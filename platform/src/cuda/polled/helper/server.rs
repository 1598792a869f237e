//! The helper process's own loop.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use putlane_core::gpu::events::QueueKey;
use putlane_core::put::ring::channel::Channel;
use rustix::process::getppid;

use super::protocol::{ASLEEP, AttachReply, FORMAT, HelperOrder, HelperRequest, OrderRing, decode};
use crate::cuda::{Context, CopyEngine, CopyTicket, SharedMemory};
use crate::host::{Segment, Side};
use crate::os::socket::{Envelope, EnvelopeSocket};
use crate::{Error, ErrorKind, Result};

const SPIN: Duration = Duration::from_millis(1);
const SOCKET_PERIOD: Duration = Duration::from_micros(200);
const PARENT_CHECK_PERIOD: Duration = Duration::from_millis(500);
const MAX_IN_FLIGHT: usize = 256;

#[derive(Clone, Copy)]
enum Started {
    Copy(CopyTicket),
    Update(u32),
}

struct Server {
    engine: CopyEngine,
    queue: QueueKey,
    socket: EnvelopeSocket,
    orders: OrderRing,
    channel: Channel,
    /// An order that the engine could not take yet.
    waiting: Option<HelperOrder>,
    in_flight: VecDeque<Started>,
    finished: u32,
    reported: u32,
}

/// Serves the parent at the other end of `socket` on one GPU, until the parent hangs up or dies.
pub fn serve(socket: OwnedFd, device: i32) -> Result<()> {
    let outcome = Server::start(socket, device).and_then(|mut server| server.run());
    outcome.or_else(|error| if error.kind == ErrorKind::Remote { Ok(()) } else { Err(error) })
}

impl Server {
    fn start(socket: OwnedFd, device: i32) -> Result<Self> {
        let mut socket = EnvelopeSocket::new(socket, &FORMAT);
        socket.wait(Duration::from_secs(10));
        let file = socket.receive()?.and_then(|frame| frame.descriptor);
        let file =
            file.ok_or_else(|| Error::new(ErrorKind::Usage, "only putlane's libraries start this program"))?;
        let mut engine = CopyEngine::new(Context::create(device)?);
        Ok(Self {
            queue: engine.open_queue()?,
            engine,
            socket,
            orders: OrderRing { segment: Segment::open(file, 0)?, side: Side::Receiver },
            channel: Channel::new(0),
            waiting: None,
            in_flight: VecDeque::with_capacity(MAX_IN_FLIGHT),
            finished: 0,
            reported: 0,
        })
    }

    fn run(&mut self) -> Result<()> {
        // A child that the parent forked can keep the socket open after the parent has died.
        let parent = getppid();
        while getppid() == parent {
            while let Some(frame) = self.socket.receive()? {
                let (bytes, descriptor) = (frame.bytes.to_vec(), frame.descriptor);
                self.answer(&Envelope { bytes: &bytes, descriptor })?;
            }
            self.socket.flush()?;
            let mut busy_until = Instant::now() + SPIN;
            while Instant::now() < busy_until && !self.socket.wait(Duration::ZERO) {
                let next_look = Instant::now() + SOCKET_PERIOD;
                while Instant::now() < next_look {
                    if self.copy()? {
                        busy_until = Instant::now() + SPIN;
                    } else {
                        std::thread::yield_now();
                    }
                }
            }
            self.orders.segment.flag().store(ASLEEP, Ordering::Relaxed);
            // Pairs with the fence in the client's `place`.
            fence(Ordering::SeqCst);
            while !self.copy()? && !self.socket.wait(PARENT_CHECK_PERIOD) && getppid() == parent {}
        }
        Ok(())
    }

    /// Starts what is ordered and reports what has finished. True while anything is unfinished.
    fn copy(&mut self) -> Result<bool> {
        while self.in_flight.len() < MAX_IN_FLIGHT {
            let order = match self.waiting.take() {
                Some(order) => order,
                None => match self.channel.receive(&self.orders)?.map(|record| decode(record.body())) {
                    Some(Some(order)) => order,
                    Some(None) => continue,
                    None => break,
                },
            };
            // SAFETY: the parent orders work only within mappings that it keeps attached until that is done.
            let started = unsafe {
                match order {
                    HelperOrder::Copy(copy) => self.engine.start(self.queue, copy)?.map(Started::Copy),
                    HelperOrder::Update(update) => self.engine.update(update)?.map(Started::Update),
                }
            };
            let Some(started) = started else {
                self.waiting = Some(order);
                break;
            };
            self.in_flight.push_back(started);
        }
        while let Some(&started) = self.in_flight.front() {
            let is_done = match started {
                Started::Copy(ticket) => self.engine.is_done(ticket)?,
                Started::Update(ticket) => self.engine.is_updated(ticket)?,
            };
            if !is_done {
                break;
            }
            self.in_flight.pop_front();
            self.finished = self.finished.wrapping_add(1);
        }
        let has_news = self.finished != self.reported || self.channel.owes_credit(&self.orders);
        if has_news && self.channel.send(&mut self.orders, self.finished, &[]) {
            self.reported = self.finished;
        }
        Ok(self.waiting.is_some() || !self.in_flight.is_empty() || self.finished != self.reported)
    }

    fn answer(&mut self, frame: &Envelope) -> Result<()> {
        match FORMAT.decode(frame.bytes)? {
            HelperRequest::Attach { origin, len, key } => {
                let descriptor = frame.descriptor.as_ref().map(AsFd::as_fd);
                let attached = self.engine.attach(&SharedMemory { origin, len, key, descriptor });
                let attached = attached.map_err(|error| error.to_string());
                let reply: AttachReply = attached.as_ref().copied().map_err(String::as_str);
                self.socket.send(FORMAT.encode(&reply, &mut [0; 1024])?, None)?;
            }
            HelperRequest::Detach(mapping) => self.engine.detach(mapping),
            HelperRequest::Start | HelperRequest::Wake => {}
        }
        Ok(())
    }
}
