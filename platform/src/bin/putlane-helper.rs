//! Makes GPU copies for the process that started it. Its standard input is a socket to that process.

use std::os::fd::AsFd;
use std::process::ExitCode;

use putlane_platform::{Error, ErrorKind, boundary, cuda};

fn main() -> ExitCode {
    let outcome = boundary::guard("putlane-helper", || {
        let device = std::env::args().nth(1).and_then(|text| text.parse().ok());
        let device = device
            .ok_or_else(|| Error::new(ErrorKind::Usage, "only putlane's libraries start this program"))?;
        let socket = std::io::stdin().as_fd().try_clone_to_owned();
        cuda::helper::serve(socket.map_err(|cause| Error::system("standard input", cause))?, device)
    });
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
