//! Whether Open MPI handles a GPU buffer rightly by itself, in which case it is left to it.

use super::calls::{Call, Mode, Parameter, Pattern};
use super::collectives::Rival;
use super::operands::{Arguments, Mpi, Piece};

/// What the parts of a running Open MPI know of GPU memory.
#[derive(Clone, Copy, Debug)]
pub struct Support {
    /// Its datatype engine copies to and from GPU memory.
    pub engine: bool,
    /// Its PML carries a contiguous GPU buffer.
    pub transport: bool,
    /// Each of its one-sided components is trusted with GPU memory.
    pub windows: bool,
    /// A library of others, such as UCC or HCOLL, may carry its collectives.
    pub delegates_collectives: bool,
    /// How it moves plain GPU memory between the ranks of a machine.
    pub rival: Rival,
}

/// The point-to-point layer that Open MPI has selected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pml {
    /// It hands contiguous buffers straight to UCX, whatever the datatype engine knows.
    Ucx { has_cuda: bool },
    /// It reaches buffers through the datatype engine.
    Other { has_smcuda: bool },
}

/// Which of a running Open MPI's one-sided components can reach a window in GPU memory.
#[derive(Clone, Copy, Debug)]
pub struct WindowSupport {
    /// `pt2pt` is there, and its datatype engine copies to and from GPU memory.
    pub pt2pt: bool,
    /// Its UCX has CUDA.
    pub ucx: bool,
    /// It has accepted the memory knowingly, or the machine has an adapter. Otherwise it copies with the CPU.
    pub rdma: bool,
}

impl WindowSupport {
    /// Whether a window of this name may lie in GPU memory. Each component names its windows after itself, and one that
    /// we do not know, or that the program has renamed, gets the benefit of the doubt.
    pub fn admits(self, name: &str) -> bool {
        match name.split_once(" window ") {
            Some(("pt2pt", _)) => self.pt2pt,
            Some(("ucx", _)) => self.ucx,
            Some(("rdma", _)) => self.rdma,
            _ => self.pt2pt || self.ucx || self.rdma,
        }
    }
}

/// What matters about one GPU buffer of a call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    pub is_strided: bool,
    /// Its own address is not GPU memory, as with `MPI_BOTTOM`. Open MPI looks only at that, and takes it for host memory.
    pub is_indirect: bool,
    /// Its datatype is `MPI_PACKED`.
    pub is_packed: bool,
    /// The call is on an intercommunicator.
    pub is_inter: bool,
    /// Another buffer of the call is host memory.
    pub is_beside_host: bool,
}

impl Traits {
    /// What a call's arguments and a buffer's pieces show.
    pub fn of(arguments: &Arguments<impl Mpi>, pieces: &[Piece]) -> Self {
        Self {
            is_strided: pieces.iter().any(|piece| !piece.datatype.is_contiguous),
            is_packed: pieces.iter().any(|piece| piece.datatype.is_packed),
            is_inter: arguments.group().is_some_and(|group| group.remote_size.is_some()),
            ..Self::default()
        }
    }
}

impl Support {
    /// `osc` is the user's choice of one-sided components, and `trusts_windows` their word that these take GPU memory.
    pub fn new(engine: bool, pml: Pml, osc: &str, trusts_windows: bool) -> Self {
        let transport = if let Pml::Ucx { has_cuda } = pml { has_cuda } else { engine };
        let is_osc_ucx = pml == Pml::Ucx { has_cuda: true } && osc.trim() == "ucx";
        let rival = match pml {
            Pml::Ucx { has_cuda: true } | Pml::Other { has_smcuda: true } if engine => Rival::PeerCopies,
            _ => Rival::Host,
        };
        Self { engine, transport, windows: trusts_windows || is_osc_ucx, delegates_collectives: false, rival }
    }

    /// Whether a call's two buffers may share one host copy, which spares Open MPI a copy of its own. MPI asks all
    /// ranks of an all-reduce to be in place or none, but in Open MPI's own algorithms that is each rank's affair.
    pub fn reduces_in_place(&self, call: &Call, traits: Traits) -> bool {
        call.pattern == Pattern::Allreduce
            && call.mode == Mode::Blocking
            && !(self.delegates_collectives || traits.is_inter || traits.is_indirect)
    }

    /// Whether any buffer that lies where its address says can be left to Open MPI, so that the driver need not be asked about it.
    pub fn serves_any(&self, call: &Call) -> bool {
        call.pattern == Pattern::Message && self.engine && self.transport
    }

    /// Whether this GPU buffer can be left to Open MPI.
    pub fn serves(&self, call: &Call, buffer: Parameter, traits: Traits) -> bool {
        let is_cuda_aware = self.engine && self.transport;
        let is_served = match call.pattern {
            Pattern::Message | Pattern::Bcast => self.transport && (self.engine || !traits.is_strided),
            // Over smcuda, the second start of a persistent one sends what the first left in the attached buffer.
            Pattern::Buffered => is_cuda_aware && call.mode != Mode::Persistent,
            Pattern::Replace | Pattern::Partitioned => is_cuda_aware,
            // The copy of a rank's own share takes packed bytes to be host memory.
            Pattern::Gather
            | Pattern::Scatter
            | Pattern::Allgather
            | Pattern::Alltoall
            | Pattern::NeighborAllgather
            | Pattern::NeighborAlltoall => is_cuda_aware && !traits.is_packed,
            // The engine copies by the driver only if the typed side is on the GPU, and converts on the CPU.
            Pattern::Pack | Pattern::Unpack => {
                self.engine
                    && !call.has(Parameter::Representation)
                    && !(buffer == Parameter::Packed && traits.is_beside_host)
            }
            Pattern::OneSided => self.windows && self.transport && !traits.is_strided,
            // The `cuda` component copies reductions to the host too, but the wrong range for some datatypes.
            Pattern::Reduce | Pattern::Allreduce | Pattern::Exscan | Pattern::ReduceScatter => false,
            Pattern::ReduceLocal | Pattern::File | Pattern::Atomic => false,
        };
        is_served && !traits.is_indirect
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ompi::calls::{CALLS, Name};

    const OB1: Pml = Pml::Other { has_smcuda: false };
    const CUDA_UCX: Pml = Pml::Ucx { has_cuda: true };

    fn serves(support: Support, name: Name, traits: Traits) -> bool {
        support.serves(name.call(), Parameter::Send, traits)
    }

    #[test]
    fn a_build_without_cuda_is_left_nothing_but_what_its_ucx_carries() {
        let plain = Support::new(false, OB1, "", false);
        assert!(CALLS.iter().all(|call| !plain.serves(call, Parameter::Send, Traits::default())));
        let over_ucx = Support::new(false, CUDA_UCX, "", false);
        assert!(serves(over_ucx, Name::MPI_Isend, Traits::default()));
        assert!(!serves(over_ucx, Name::MPI_Isend, Traits { is_strided: true, ..Traits::default() }));
        assert!(!serves(over_ucx, Name::MPI_Alltoall, Traits::default()));
    }

    #[test]
    fn a_ucx_without_cuda_is_left_no_message_and_no_reduction() {
        let support = Support::new(true, Pml::Ucx { has_cuda: false }, "ucx", false);
        let names = [Name::MPI_Send, Name::MPI_Alltoall, Name::MPI_Allreduce, Name::MPI_Iallreduce];
        assert_eq!(names.map(|name| serves(support, name, Traits::default())), [false; 4]);
        assert!(!support.windows);
    }

    #[test]
    fn only_open_mpis_own_collectives_may_see_one_rank_in_place() {
        let (own, plain) = (Support::new(false, OB1, "", false), Traits::default());
        let allreduce = Name::MPI_Allreduce.call();
        assert!(
            own.reduces_in_place(allreduce, plain) && !own.reduces_in_place(Name::MPI_Reduce.call(), plain)
        );
        assert!(!own.reduces_in_place(allreduce, Traits { is_inter: true, ..plain }));
        assert!(!Support { delegates_collectives: true, ..own }.reduces_in_place(allreduce, plain));
    }

    #[test]
    fn windows_need_the_ucx_component_or_the_users_word() {
        let windows = |pml, osc, is_trusted| Support::new(true, pml, osc, is_trusted).windows;
        assert!(windows(CUDA_UCX, "ucx", false) && windows(OB1, "", true));
        assert!(!windows(CUDA_UCX, "^ucx", false) && !windows(OB1, "ucx", false));
    }

    #[test]
    fn a_gpu_window_is_judged_by_the_component_that_it_got() {
        let support = WindowSupport { pt2pt: true, ucx: false, rdma: false };
        let names = ["pt2pt window 3", "ucx window 3", "rdma window 3", "halo"];
        assert_eq!(names.map(|name| support.admits(name)), [true, false, false, true]);
        assert!(!WindowSupport { pt2pt: false, ..support }.admits("halo"));
    }

    #[test]
    fn what_is_served_unseen_is_served_whatever_it_is() {
        let support = Support::new(true, OB1, "", false);
        let odd = Traits { is_strided: true, is_packed: true, is_beside_host: true, ..Traits::default() };
        let unseen: Vec<_> = CALLS.iter().filter(|call| support.serves_any(call)).collect();
        assert!(!unseen.is_empty() && unseen.iter().all(|call| support.serves(call, Parameter::Recv, odd)));
    }
}
