//! Link settings of the shim.

fn main() {
    // Requests and threads may outlive whoever opened the library.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libputlane-ucc.so");
}
