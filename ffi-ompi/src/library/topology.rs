//! A rank's neighbors in a communicator's topology.

use std::cell::Cell;
use std::ffi::c_int;

use crate::symbols::functions;

type List = *mut c_int;

functions! {
    TOPO_TEST: unsafe extern "C" fn(usize, *mut c_int) -> c_int = c"PMPI_Topo_test";
    CARTDIM_GET: unsafe extern "C" fn(usize, *mut c_int) -> c_int = c"PMPI_Cartdim_get";
    CART_SHIFT: unsafe extern "C" fn(usize, c_int, c_int, *mut c_int, *mut c_int) -> c_int = c"PMPI_Cart_shift";
    GRAPH_COUNT: unsafe extern "C" fn(usize, c_int, *mut c_int) -> c_int = c"PMPI_Graph_neighbors_count";
    GRAPH_LIST: unsafe extern "C" fn(usize, c_int, c_int, List) -> c_int = c"PMPI_Graph_neighbors";
    DIST_GRAPH_COUNT: unsafe extern "C" fn(usize, *mut c_int, *mut c_int, *mut c_int) -> c_int =
        c"PMPI_Dist_graph_neighbors_count";
    DIST_GRAPH_LISTS: unsafe extern "C" fn(usize, c_int, List, List, c_int, List, List) -> c_int =
        c"PMPI_Dist_graph_neighbors";
}

/// The kinds of topology.
const CART: c_int = 1;
const GRAPH: c_int = 2;
const DIST_GRAPH: c_int = 3;

/// Shows the ranks that this one receives from, or else those that it sends to. `None` if there is no topology.
///
/// # Safety
/// The communicator must be live, and `rank` this process's in it.
pub unsafe fn neighbors<T>(
    comm: usize,
    rank: c_int,
    are_sources: bool,
    look: impl FnOnce(&[c_int]) -> T,
) -> Option<T> {
    thread_local! {
        /// It is used again, so it stops growing.
        static RANKS: Cell<Vec<c_int>> = const { Cell::new(Vec::new()) };
    }
    // A program may make a collective call as it exits, when the thread's variables have gone.
    let (mut ranks, mut kind, mut count) = (RANKS.try_with(Cell::take).unwrap_or_default(), 0, 0);
    // SAFETY: the communicator has the topology that each call needs, and each list has the room that its call is told.
    let wanted = unsafe {
        TOPO_TEST.get().ok()?(comm, &mut kind);
        match kind {
            CART => {
                CARTDIM_GET.get().ok()?(comm, &mut count);
                ranks.resize(2 * count as usize, 0);
                for (dimension, [below, above]) in ranks.as_chunks_mut().0.iter_mut().enumerate() {
                    CART_SHIFT.get().ok()?(comm, dimension as c_int, 1, below, above);
                }
                0..ranks.len()
            }
            GRAPH => {
                GRAPH_COUNT.get().ok()?(comm, rank, &mut count);
                ranks.resize(count as usize, 0);
                GRAPH_LIST.get().ok()?(comm, rank, count, ranks.as_mut_ptr());
                0..ranks.len()
            }
            DIST_GRAPH => {
                let mut sources = 0;
                DIST_GRAPH_COUNT.get().ok()?(comm, &mut sources, &mut count, &mut 0);
                // The weights follow the ranks, and are not looked at.
                let (middle, end) = (sources as usize, (sources + count) as usize);
                ranks.resize(2 * end, 0);
                let list = ranks.as_mut_ptr();
                let [from, to, weights] = [0, middle, end].map(|offset| list.add(offset));
                DIST_GRAPH_LISTS.get().ok()?(comm, sources, from, weights, count, to, weights);
                if are_sources { 0..middle } else { middle..end }
            }
            _ => return None,
        }
    };
    let seen = look(&ranks[wanted]);
    let _ = RANKS.try_with(|kept| kept.set(ranks));
    Some(seen)
}
