//! Membership of a group.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use putlane_lanes::Profile;
use putlane_lanes::group::blocking::{BlockingGroup, Ticket};
use putlane_platform::{Error as Cause, ErrorKind};

use crate::error::{Result, in_time};
use crate::process::{self, ProcessBound};

/// The engine's member, which leaves when this is dropped.
struct LeavesOnDrop(Arc<BlockingGroup>);

impl Drop for LeavesOnDrop {
    fn drop(&mut self) {
        // The others would otherwise wait in their next collective call for a rank whose work is lost.
        if std::thread::panicking() { self.0.desert() } else { self.0.leave() }
    }
}

/// One rank's membership of a group of processes. Any thread may use it, and a clone is the same member.
///
/// It has a thread that lands the puts of other ranks. The member leaves once the last clone has been dropped, along
/// with its windows, maps and imports. That needs no other rank, and they carry on without collective calls.
#[derive(Clone)]
pub struct Group {
    rank: usize,
    ranks: usize,
    membership: Arc<ProcessBound<LeavesOnDrop>>,
}

impl Group {
    /// Joins a group of 1 to 1024 `ranks`, as `rank`. Collective.
    ///
    /// `allgather` is called once, on this thread. It must copy the first slice of each rank `r` to the `r`th part of
    /// the second on every rank. What it carries admits its holder to the group. `timeout`, which may not be zero,
    /// limits every later wait that takes no limit of its own.
    pub fn join(
        rank: usize,
        ranks: usize,
        timeout: Duration,
        allgather: impl FnOnce(&[u8], &mut [u8]) -> std::result::Result<(), Box<dyn StdError>>,
    ) -> Result<Self> {
        Self::join_unless(None, Profile::default(), rank, ranks, timeout, allgather)
    }

    /// Joins a group, unless the caller knows an obstacle to that. It takes part in the allgather all the
    /// same, so that all ranks fail together.
    #[doc(hidden)]
    pub fn join_unless(
        obstacle: Option<Cause>,
        profile: Profile,
        rank: usize,
        ranks: usize,
        timeout: Duration,
        allgather: impl FnOnce(&[u8], &mut [u8]) -> std::result::Result<(), Box<dyn StdError>>,
    ) -> Result<Self> {
        let runtime = match obstacle {
            Some(obstacle) => Err(obstacle),
            None if timeout.is_zero() => Err(Cause::argument("a group's timeout may not be 0")),
            None => process::runtime(profile),
        };
        let gather = |ours: &[u8], all: &mut [u8]| {
            allgather(ours, all).map_err(|cause| Cause::new(ErrorKind::Remote, cause))
        };
        let joined = BlockingGroup::join(runtime, rank, ranks, timeout, gather)?;
        process::enlist(&joined);
        Ok(Self { rank, ranks, membership: Arc::new(ProcessBound::new(LeavesOnDrop(joined))) })
    }

    /// This member's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many members there are.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The error that has ended the group, if one has. It does not wait.
    ///
    /// The end of a group releases its waits on streams, so ask this before trusting what a stream has produced.
    pub fn status(&self) -> Result<()> {
        Ok(self.engine()?.member.status()?)
    }

    /// Ends the group on every rank, without any rank's help. Calls that are waiting on other threads return an error.
    pub fn abort(&self) -> Result<()> {
        let cause = Cause::new(ErrorKind::Usage, format_args!("rank {} aborted the group", self.rank));
        self.engine()?.member.fail(cause);
        Ok(())
    }

    /// Waits until every put and get that this rank has started has landed. A put on a stream counts as started once
    /// the stream has passed it. With a limit of zero it only looks.
    pub fn flush(&self, limit: Duration) -> Result<()> {
        in_time(self.engine()?.flush(limit))
    }

    /// Waits until the put or get with this ticket, from [`Target::try_put_raw`](crate::Target::try_put_raw) or
    /// [`Target::try_get_raw`](crate::Target::try_get_raw), has landed. With a limit of zero it only looks.
    pub fn wait_for(&self, ticket: Ticket, limit: Duration) -> Result<()> {
        in_time(self.engine()?.wait_for(ticket, limit))
    }

    /// Flushes, and waits until every rank has. Collective. If a rank does not come in the group's time, the group ends.
    pub fn barrier(&self) -> Result<()> {
        Ok(self.engine()?.barrier()?)
    }

    /// Leaves now, whatever still refers to the group. The other ranks carry on, unless our last puts do not land
    /// within a second.
    pub fn leave(self) -> Result<()> {
        self.engine()?.leave();
        Ok(())
    }

    /// Leaves now, and ends the group for the other ranks, who are told that it was still in use.
    #[doc(hidden)]
    pub fn desert(self) -> Result<()> {
        self.engine()?.desert();
        Ok(())
    }

    #[inline]
    pub(crate) fn engine(&self) -> Result<&Arc<BlockingGroup>> {
        Ok(&self.membership.get("group")?.0)
    }
}

/// Two are equal if they are the same member.
impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.membership, &other.membership)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank).field("ranks", &self.ranks).finish_non_exhaustive()
    }
}
