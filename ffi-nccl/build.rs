//! Link settings of the shim.

fn main() {
    // Threads may outlive whoever opened the library.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libputlane-nccl.so");
    // Every program of a job preloads it, and must not get the system's libgcc_s through it in place of its own.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
}
