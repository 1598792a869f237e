//! One member's state machine.

use core::ops::DerefMut;

use super::member::{Link, Member, Network, Settling};
use super::message::Message;
use super::vote::{CollectiveOp, Vote};
use crate::Error;
use crate::base::table::Key;
use crate::base::time::{Duration, Instant};
use crate::group::rma::{Need, Relay};

/// Each member holds two connections to every other.
pub const MAX_RANKS: usize = 1024;
/// How often a link is looked at while it settles.
const SETTLE_PERIOD: Duration = Duration::from_millis(1);
/// The messages taken from one member in one call, so that a flood cannot keep the caller.
const MESSAGES_AT_ONCE: usize = 256;

/// An error on the link to one member. It must end the group.
#[derive(Debug)]
pub struct Fault<E> {
    pub rank: usize,
    pub cause: E,
}

/// What one call of [`Group::progress`] did.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// Whether anything happened that a waiting call may care about.
    pub has_moved: bool,
    /// When the next call is due, unless a message comes first.
    pub need: Need,
}

/// One member of a group. `M` holds a [`Member`] for each rank, our own included.
pub struct Group<M> {
    rank: usize,
    pub(super) members: M,
    first_listed: Option<u16>,
    /// The members whose vote in the current step has not come.
    votes_missing: usize,
    departures: usize,
}

impl<R, M: DerefMut<Target = [Member<R>]>> Group<M> {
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
    pub fn vote<N: Network>(
        &mut self,
        network: &mut N,
        op: CollectiveOp,
        detail: impl Fn(usize) -> u64,
    ) -> Result<(), N::Error> {
        self.count_vote(self.rank, Vote { op, detail: detail(self.rank) })?;
        self.others()
            .try_for_each(|rank| self.tell(network, rank, Message::Vote(Vote { op, detail: detail(rank) })))
    }

    /// Ends the step once every vote has come, and returns the votes by rank, all of which must be taken.
    ///
    /// The caller may end its process as soon as the step is over, so our own votes must have left by then.
    pub fn take_votes<'a>(&'a mut self) -> Result<Option<impl Iterator<Item = Vote> + use<'a, R, M>>, Error>
    where
        R: 'a,
    {
        if self.votes_missing > 0 && self.departures > 0 {
            let is_hopeless = |member: &Member<R>| member.has_left && member.votes.is_empty();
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

    /// Whether any message still waits for room in its socket.
    pub fn is_sending(&self) -> bool {
        self.listed().any(|rank| self.members[rank].settling == Settling::Sending)
    }

    /// Asks a member to export one of its regions to us, and returns the number for [`Self::is_import_served`].
    pub fn request_import<N: Network>(
        &mut self,
        network: &mut N,
        rank: usize,
        region: Key,
    ) -> Result<u64, N::Error> {
        self.request(network, rank, Message::ImportRequest(region))
    }

    pub fn is_import_served(&self, rank: usize, number: u64) -> Result<bool, Error> {
        self.require(rank).map(|()| self.members[rank].replies >= number)
    }

    /// Asks a member that has been told of a revocation to end its copies. [`Self::has_all_replies`] tells when it has.
    pub fn request_drain<N: Network>(&mut self, network: &mut N, rank: usize) -> Result<(), N::Error> {
        self.request(network, rank, Message::DrainRequest).map(drop)
    }

    pub fn has_all_replies(&self) -> bool {
        self.members.iter().all(|member| member.has_left || member.replies == member.requests)
    }

    /// Tells the others that we leave in good order. The links must stay open while [`Self::is_sending`].
    pub fn say_farewell<N: Network>(&mut self, network: &mut N) -> Result<(), N::Error>
    where
        R: AsMut<Relay<N::Source>>,
    {
        for rank in self.others() {
            let member = &mut self.members[rank];
            if !member.has_left {
                let landed = if member.has_relayed { member.relay.as_mut().inbox.landed() } else { 0 };
                self.tell(network, rank, Message::Farewell(landed))?;
            }
        }
        Ok(())
    }

    /// Does what can be done without waiting, for the members that need attention.
    pub fn progress<N: Network>(&mut self, network: &mut N, now: Instant) -> Result<Progress, Fault<N::Error>>
    where
        R: AsMut<Relay<N::Source>>,
    {
        let mut progress = Progress { has_moved: false, need: Need::Never };
        let mut next = self.first_listed.take();
        while let Some(rank) = next.map(usize::from) {
            next = self.members[rank].next_listed;
            progress.has_moved |= self.progress_with(network, rank, now)?;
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

    /// The same for one member. True if anything moved.
    pub fn progress_with<N: Network>(
        &mut self,
        network: &mut N,
        rank: usize,
        now: Instant,
    ) -> Result<bool, Fault<N::Error>>
    where
        R: AsMut<Relay<N::Source>>,
    {
        let fault = |cause| Fault { rank, cause };
        let has_heard = self.members[rank].is_readable && self.listen(network, rank).map_err(fault)?;
        if self.members[rank].has_left {
            return Ok(has_heard);
        }
        match self.drive(network, rank, now) {
            Ok(has_moved) => Ok(has_moved || has_heard),
            // Its farewell may have come since we last listened.
            Err(_) if self.listen(network, rank).is_ok() && self.members[rank].has_left => Ok(true),
            Err(cause) => Err(fault(cause)),
        }
    }

    fn drive<N: Network>(&mut self, network: &mut N, rank: usize, now: Instant) -> Result<bool, N::Error>
    where
        R: AsMut<Relay<N::Source>>,
    {
        let (member, mut has_moved) = (&mut self.members[rank], false);
        let mut link = network.link(rank)?;
        if member.need <= Need::At(now) {
            let relay = member.relay.as_mut();
            has_moved = relay.progress(&mut link, now, |link| {
                link.tell(Message::Wake);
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
    fn listen<N: Network>(&mut self, network: &mut N, rank: usize) -> Result<bool, N::Error>
    where
        R: AsMut<Relay<N::Source>>,
    {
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
            self.take(network, rank, message)?;
            has_news |= self.votes_missing == 0 || !matches!(message, Message::Vote(_));
        }
        Ok(has_news)
    }

    fn take<N: Network>(&mut self, network: &mut N, rank: usize, message: Message) -> Result<(), N::Error>
    where
        R: AsMut<Relay<N::Source>>,
    {
        let member = &mut self.members[rank];
        match message {
            Message::Vote(vote) => self.count_vote(rank, vote)?,
            Message::ImportRequest(region) => {
                let mut link = network.link(rank)?;
                link.export(region)?;
                link.tell(Message::Reply);
            }
            Message::DrainRequest => {
                let mut link = network.link(rank)?;
                link.drain_copies();
                link.tell(Message::Reply);
            }
            Message::Reply if member.replies == member.requests => {
                return Err(Error::Protocol("it answered a request that was not made").into());
            }
            Message::Reply => member.replies += 1,
            Message::Wake => self.use_relay(rank).inbox.wake(),
            Message::Farewell(landed) => {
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

    fn request<N: Network>(
        &mut self,
        network: &mut N,
        rank: usize,
        message: Message,
    ) -> Result<u64, N::Error> {
        self.tell(network, rank, message)?;
        self.members[rank].requests += 1;
        Ok(self.members[rank].requests)
    }

    fn tell<N: Network>(&mut self, network: &mut N, rank: usize, message: Message) -> Result<(), N::Error> {
        self.require(rank)?;
        network.link(rank)?.tell(message);
        self.note_sent(rank);
        Ok(())
    }

    pub(super) fn use_relay<'a, S>(&'a mut self, rank: usize) -> &'a mut Relay<S>
    where
        R: AsMut<Relay<S>> + 'a,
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
