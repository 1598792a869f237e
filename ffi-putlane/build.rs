//! Link settings of the library.

fn main() {
    // Its threads and its fork and exit handlers may outlive whoever opened it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libputlane.so.1");
}
