//! The GIN and RMA tables on an adapter.

use putlane_tests::on_each_lane;
use putlane_tests::rma::scenarios::*;

on_each_lane!(each_table_moves_data: rdma rdma_gpudirect rdma_staged);
on_each_lane!(a_signal_follows_all_earlier_puts_of_its_queue: rdma rdma_gpudirect rdma_staged);
on_each_lane!(operations_allocate_nothing: rdma rdma_gpudirect rdma_staged);
on_each_lane!(nothing_lands_after_deregistration: rdma rdma_gpudirect rdma_staged);
on_each_lane!(an_abort_needs_no_peer: rdma_gpudirect);
on_each_lane!(a_lost_peer_is_reported_once_and_a_new_group_works: rdma rdma_gpudirect rdma_staged);
