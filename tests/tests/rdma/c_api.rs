//! The C API between ranks that reach each other through an adapter.

use putlane_tests::capi::{Way, short_link_timeout};
use putlane_tests::process::Setup;
use putlane_tests::scenarios;

fn way(name: &str) -> Option<Way> {
    Way::named(name, Setup::default().fake_gpu())
}

scenarios! {
    every_put_lands_exactly(|way| way.check("puts_land", 3)): rdma rdma_gpudirect rdma_staged;
    a_signal_follows_its_data(|way| way.check("a_signal_follows_its_data", 2)): rdma rdma_gpudirect rdma_staged;
    every_get_lands_exactly(|way| way.check("gets_land", 3)): rdma rdma_gpudirect rdma_staged;
    additions_follow_their_data(|way| way.check("additions_follow_their_data", 8)): rdma_gpudirect;
    the_target_need_not_call(|way| way.check("the_target_need_not_call", 2)): rdma rdma_gpudirect rdma_staged;
    maps_are_exported_and_imported(|way| way.check("maps", 3)): rdma rdma_gpudirect;
    threads_share_a_window(|way| way.check("threads", 3)): rdma;
    streams_order_puts_and_waits(|way| way.check("streams", 3)): rdma_gpudirect;
    a_ticket_tells_that_its_put_has_landed(|way| way.check("tickets", 3)): rdma_gpudirect;
    a_rank_may_leave_early(|way| way.check("a_rank_leaves", 3)): rdma;
    a_peer_dies_while_joining(|way| way.check("death_while_joining", 2)): rdma;
    a_peer_dies_while_registering(|way| way.check("death_while_registering", 3)): rdma;
    an_idle_peer_dies(|way| way.check("death_while_idle", 3)): rdma;
    the_origin_dies_in_a_put(|way| way.check("death_of_the_origin", 2)): rdma rdma_gpudirect;
    the_target_dies_in_a_put(|way| way.check("death_of_the_target", 2)): rdma rdma_gpudirect rdma_staged;
    a_death_releases_a_waiting_stream(|way| way.check("death_under_a_stream", 2)): rdma_gpudirect;
    a_stopped_peer_is_not_lost(|way| way.with(short_link_timeout).check("stopped_peer", 2)): rdma;
    nothing_lands_after_deregistration(|way| way.check("no_late_write", 2)): rdma rdma_gpudirect;
    nothing_lands_after_unmapping(|way| way.check("no_late_write_after_unmap", 2)): rdma;
    abort_needs_no_peer(|way| way.check("abort_from_a_thread", 2)): rdma;
}
