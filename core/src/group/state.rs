//! One member's state machine.

use core::ops::DerefMut;

use super::member::{GroupNetwork, MemberLink, PeerState, Settling};
use super::message::GroupMessage;
use super::rma::{Need, PeerRelay};
use super::vote::{CollectiveOp, Vote};
use crate::Error;
use crate::base::time::{Duration, Instant};

/// Each member holds two connections to every other.
pub const MAX_RANKS: usize = 1024;
/// How often a link is looked at while it settles.
const SETTLE_PERIOD: Duration = Duration::from_millis(1);
/// The messages taken from one member in one call, so that a flood cannot keep the caller.
const MESSAGES_AT_ONCE: usize = 256;

/// An error on the link to one member. It must end the group.
#[derive(Debug)]
pub struct LinkFault<E> {
    pub rank: usize,
    pub cause: E,
}

/// What one call of [`GroupProtocol::progress`] did.
#[derive(Clone, Copy, Debug)]
pub struct GroupProgress {
    /// Whether anything happened that a waiting call may care about.
    pub has_moved: bool,
    /// When the next call is due, unless a message comes first.
    pub need: Need,
}

/// One member of a group. `M` holds a [`PeerState`] for each rank, our own included.
pub struct GroupProtocol<M> {
    rank: usize,
    pub(super) members: M,
    first_listed: Option<u16>,
    /// The members whose vote in the current step has not come.
    votes_missing: usize,
    departures: usize,
}

impl<R: AsMut<PeerRelay>, M: DerefMut<Target = [PeerState<R>]>> GroupProtocol<M> {
    /// There may be at most [`MAX_RANKS`] members.
    pub fn new(rank: usize, members: M) -> Self {
        let mut group =
            Self { rank, votes_missing: members.len(), members, first_listed: None, departures: 0 };
        // The others may have spoken while we were still connecting.
        group.others().for_each(|rank| group.note_readable(rank));
        group
    }

    /// Something has arrived on the link to this member, or the link has ended.
    pub fn note_readable(&mut self, rank: usize) {
        self.members[rank].is_readable = true;
        self.attend(rank);
    }

    /// Has the next progress look at a link on which the caller has sent something by itself.
    pub fn note_sent(&mut self, rank: usize) {
        self.members[rank].settling = Settling::Sending;
        self.attend(rank);
    }

    /// It is an error if the member has left.
    pub fn require(&self, rank: usize) -> Result<(), Error> {
        if self.members[rank].has_left { Err(Error::Left(rank)) } else { Ok(()) }
    }

    /// Starts a step of a collective call. `detail` gives our vote's detail for each rank.
    pub fn vote<N: GroupNetwork>(
        &mut self,
        network: &mut N,
        op: CollectiveOp,
        detail: impl Fn(usize) -> u64,
    ) -> Result<(), N::Error> {
        self.count_vote(self.rank, Vote { op, detail: detail(self.rank) })?;
        self.others().try_for_each(|rank| {
            self.tell(network, rank, GroupMessage::Vote(Vote { op, detail: detail(rank) }))
        })
    }

    /// Ends the step once every vote has come, and returns the votes by rank, all of which must be taken.
    ///
    /// The caller may end its process as soon as the step is over, so our own votes must have arrived by then.
    pub fn take_votes<'a>(&'a mut self) -> Result<Option<impl Iterator<Item = Vote> + use<'a, R, M>>, Error>
    where
        R: 'a,
    {
        if self.votes_missing > 0 && self.departures > 0 {
            let is_hopeless = |member: &PeerState<R>| member.has_left && member.votes.is_empty();
            if let Some(rank) = self.members.iter().position(is_hopeless) {
                return Err(Error::Left(rank));
            }
        }
        if self.votes_missing > 0 || self.is_sending() {
            return Ok(None);
        }
        self.votes_missing = self.members.iter().filter(|member| member.votes.len() == 1).count();
        Ok(Some(self.members.iter_mut().filter_map(|member| member.votes.pop_front())))
    }

    /// The first member whose vote the current step lacks.
    pub fn missing_voter(&self) -> Option<usize> {
        self.members.iter().position(|member| member.votes.is_empty())
    }

    /// Whether any message has not reached its member's machine yet.
    fn is_sending(&self) -> bool {
        self.listed().any(|rank| self.members[rank].settling == Settling::Sending)
    }

    /// Sends a [`GroupMessage::ImportRequest`] or a [`GroupMessage::DrainRequest`], and returns the number for
    /// [`Self::has_reply`].
    pub fn request<N: GroupNetwork>(
        &mut self,
        network: &mut N,
        rank: usize,
        request: GroupMessage,
    ) -> Result<u64, N::Error> {
        self.tell(network, rank, request)?;
        self.members[rank].requests += 1;
        Ok(self.members[rank].requests)
    }

    /// Whether a member has served our request with this number. It is an error if the member has left.
    pub fn has_reply(&self, rank: usize, number: u64) -> Result<bool, Error> {
        self.require(rank).map(|()| self.members[rank].replies >= number)
    }

    /// Whether the members that are still there have served all our requests.
    pub fn has_all_replies(&self) -> bool {
        self.members.iter().all(|member| member.has_left || member.replies == member.requests)
    }

    /// Tells the others that we leave in good order. The links must stay open until they have sent that.
    pub fn say_farewell<N: GroupNetwork>(&mut self, network: &mut N) -> Result<(), N::Error> {
        for rank in self.others() {
            let member = &mut self.members[rank];
            if !member.has_left {
                let landed = if member.has_relayed { member.relay.as_mut().inbox.landed() } else { 0 };
                self.tell(network, rank, GroupMessage::Farewell(landed))?;
            }
        }
        Ok(())
    }

    /// Does what can be done without waiting, for the members that need attention. If one of them asks, `drain`
    /// must wait for the copies that we have started into mapped memory. Those depend on no peer.
    pub fn progress<N: GroupNetwork>(
        &mut self,
        network: &mut N,
        now: Instant,
        drain: &mut impl FnMut(),
    ) -> Result<GroupProgress, LinkFault<N::Error>> {
        let mut progress = GroupProgress { has_moved: false, need: Need::Never };
        let mut next = self.first_listed.take();
        while let Some(rank) = next.map(usize::from) {
            next = self.members[rank].next_listed;
            progress.has_moved |= self.progress_with(network, rank, now, drain)?;
            let member = &mut self.members[rank];
            member.is_listed = false;
            let need = match member.settling {
                _ if member.has_left => Need::Never,
                _ if member.is_readable => Need::Now,
                Settling::Settled => member.need,
                Settling::Sending | Settling::InGrace => member.need.min(Need::At(now + SETTLE_PERIOD)),
            };
            if need != Need::Never {
                self.attend(rank);
            }
            progress.need = progress.need.min(need);
        }
        Ok(progress)
    }

    /// Does for one member what [`Self::progress`] does. True if anything moved.
    pub fn progress_with<N: GroupNetwork>(
        &mut self,
        network: &mut N,
        rank: usize,
        now: Instant,
        drain: &mut impl FnMut(),
    ) -> Result<bool, LinkFault<N::Error>> {
        let fault = |cause| LinkFault { rank, cause };
        let has_heard = self.members[rank].is_readable && self.listen(network, rank, drain).map_err(fault)?;
        if self.members[rank].has_left {
            return Ok(has_heard);
        }
        match self.drive(network, rank, now) {
            Ok(has_moved) => Ok(has_moved || has_heard),
            // Its farewell may have come since we last listened.
            Err(_) if self.listen(network, rank, drain).is_ok() && self.members[rank].has_left => Ok(true),
            // A member whose step is over may end while another's vote is still on its way to us. The fault lasts, and is
            // reported once our step is over too.
            Err(_) if [self.rank, rank].iter().all(|&voter| !self.members[voter].votes.is_empty()) => {
                self.members[rank].settling = Settling::InGrace;
                Ok(has_heard)
            }
            Err(cause) => Err(fault(cause)),
        }
    }

    fn drive<N: GroupNetwork>(
        &mut self,
        network: &mut N,
        rank: usize,
        now: Instant,
    ) -> Result<bool, N::Error> {
        let (member, mut has_moved) = (&mut self.members[rank], false);
        let mut link = network.link(rank)?;
        if member.need <= Need::At(now) {
            let relay = member.relay.as_mut();
            has_moved = relay.progress(&mut link, now, |link| {
                link.tell(GroupMessage::Wake);
                member.settling = Settling::Sending;
            })?;
            // Whatever moved may have left a record behind, which only another round sends.
            member.need = if has_moved { Need::Now } else { relay.need() };
        }
        if member.settling != Settling::Settled {
            member.settling = link.settle()?;
        }
        Ok(has_moved)
    }

    /// Takes a member's messages. True if one of them may end a wait.
    fn listen<N: GroupNetwork>(
        &mut self,
        network: &mut N,
        rank: usize,
        drain: &mut impl FnMut(),
    ) -> Result<bool, N::Error> {
        let mut has_news = false;
        // The link may have ended, or have answers to send.
        self.members[rank].settling = Settling::Sending;
        for _ in 0..MESSAGES_AT_ONCE {
            let message =
                if self.members[rank].has_left { None } else { network.link(rank)?.next_message()? };
            let Some(message) = message else {
                self.members[rank].is_readable = false;
                break;
            };
            if message == GroupMessage::DrainRequest {
                drain();
            }
            self.take(network, rank, message)?;
            has_news |= self.votes_missing == 0 || !matches!(message, GroupMessage::Vote(_));
        }
        Ok(has_news)
    }

    fn take<N: GroupNetwork>(
        &mut self,
        network: &mut N,
        rank: usize,
        message: GroupMessage,
    ) -> Result<(), N::Error> {
        let member = &mut self.members[rank];
        match message {
            GroupMessage::Vote(vote) => self.count_vote(rank, vote)?,
            GroupMessage::ImportRequest(region) => {
                let mut link = network.link(rank)?;
                link.export(region)?;
                link.tell(GroupMessage::Reply);
            }
            GroupMessage::DrainRequest => network.link(rank)?.tell(GroupMessage::Reply),
            GroupMessage::Reply if member.replies == member.requests => {
                return Err(Error::Protocol("it answered a request that was not made").into());
            }
            GroupMessage::Reply => member.replies += 1,
            GroupMessage::Wake => self.use_relay(rank).inbox.wake(),
            GroupMessage::Farewell(landed) => {
                if member.has_relayed || landed > 0 {
                    let outbox = &mut member.relay.as_mut().outbox;
                    outbox.note_landed(landed)?;
                    if !outbox.is_confirmed() {
                        return Err(Error::LeftEarly.into());
                    }
                }
                (member.has_left, member.settling) = (true, Settling::Settled);
                self.departures += 1;
                network.close(rank);
            }
        }
        Ok(())
    }

    fn count_vote(&mut self, rank: usize, vote: Vote) -> Result<(), Error> {
        let votes = &mut self.members[rank].votes;
        self.votes_missing -= usize::from(votes.is_empty());
        votes.push_back(vote).map_err(|_| Error::Protocol("it ran ahead in its collective calls"))
    }

    fn tell<N: GroupNetwork>(
        &mut self,
        network: &mut N,
        rank: usize,
        message: GroupMessage,
    ) -> Result<(), N::Error> {
        self.require(rank)?;
        network.link(rank)?.tell(message);
        self.note_sent(rank);
        Ok(())
    }

    pub(super) fn use_relay<'a>(&'a mut self, rank: usize) -> &'a mut PeerRelay
    where
        R: 'a,
    {
        self.attend(rank);
        let member = &mut self.members[rank];
        (member.has_relayed, member.need) = (true, Need::Now);
        member.relay.as_mut()
    }

    fn attend(&mut self, rank: usize) {
        let member = &mut self.members[rank];
        if !member.is_listed {
            member.is_listed = true;
            member.next_listed = self.first_listed.replace(rank as u16);
        }
    }

    fn listed(&self) -> impl Iterator<Item = usize> {
        let successor = |&rank: &u16| self.members[usize::from(rank)].next_listed;
        core::iter::successors(self.first_listed, successor).map(usize::from)
    }

    /// Each member starts with its right-hand neighbour, so that they do not all write to rank 0 at once.
    fn others(&self) -> impl Iterator<Item = usize> + use<R, M> {
        let (rank, ranks) = (self.rank, self.members.len());
        (1..ranks).map(move |step| (rank + step) % ranks)
    }
}
