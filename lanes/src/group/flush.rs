//! The waits for puts and gets to end.

use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::group::rma::Receipt;
use putlane_platform::Result;

use super::member::Group;
use super::state::State;
use super::ticket::Ticket;
use putlane_platform::cuda::ordered::Gpu;
use putlane_platform::os::wait::Waiter;

impl Group {
    /// Waits until one put has landed, so that its source is free, or until the data of one get has come.
    pub fn wait_for(&self, ticket: Ticket, limit: Duration) -> Result<bool> {
        self.status()?;
        let (rank, receipt) = match ticket {
            Ticket::Landed => return Ok(true),
            Ticket::OnGpu(number) if self.gpu.get().is_some_and(|gpu| gpu.has_given(number)) => {
                return self.await_gpu(&mut Waiter::new(limit), |gpu| gpu.has_passed(number));
            }
            Ticket::OnGpu(_) => return Err(CoreError::Stale("ticket").into()),
            Ticket::Relayed { rank, mark } => (rank, Receipt::Landed(mark)),
            Ticket::Fetched { rank, count } => (rank, Receipt::Fetched(count)),
        };
        let check = |state: &mut State| Ok(state.protocol.is_over(rank, receipt)?.then_some(()));
        Ok(self.wait(&mut Waiter::new(limit), check)?.is_some())
    }

    /// Waits for every put and get that was started before. Puts on a stream count once it has passed them.
    pub fn flush(&self, limit: Duration) -> Result<bool> {
        let (mut waiter, mut state) = (Waiter::new(limit), self.state());
        for rank in 0..self.ranks() {
            state.protocol.mark(rank);
        }
        drop(state);
        // Marking again as each member's turn comes saves a list of marks, and asks nothing new.
        let (mut rank, mut marks) = (0, None);
        let relayed = self.wait(&mut waiter, |state| {
            state.failure()?;
            let State { protocol, queues, .. } = state;
            while rank < self.ranks() && !queues.is_busy() {
                let [puts, gets] =
                    *marks.get_or_insert_with(|| [protocol.mark(rank), protocol.mark_gets(rank)]);
                if !(protocol.is_over(rank, puts)? && protocol.is_over(rank, gets)?) {
                    break;
                }
                (rank, marks) = (rank + 1, None);
            }
            Ok((rank == self.ranks()).then_some(()))
        })?;
        Ok(self.await_gpu(&mut waiter, Gpu::is_idle)? && relayed.is_some())
    }
}
