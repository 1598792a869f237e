//! Link settings of the shim.

fn main() {
    // Open MPI keeps pointers to our functions for as long as the process lives.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libputlane-ompi.so");
}
