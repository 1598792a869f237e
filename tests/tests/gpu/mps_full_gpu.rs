//! A program whose own kernel fills the GPU. No other test may run beside it.

use putlane_tests::ompi::collectives::no_call_needs_room_on_the_gpu;
use putlane_tests::on_each_host;

use crate::ompi::stock;

on_each_host! {
    no_call_needs_room_on_the_gpu: debian;
}
