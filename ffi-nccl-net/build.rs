//! Link settings of the plugin.

fn main() {
    // NCCL closes the plugin with its last communicator, and some releases reopen it without calling init.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libnccl-net-putlane.so");
}
