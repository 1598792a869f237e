//! NCCL's files of settings. NCCL copies them into the environment before it loads a plugin, so a command that wants
//! to see what the plugin will see does the same.

use std::env;
use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Sets each variable of the files that the environment lacks, and returns their names.
///
/// # Safety
/// The process must have no other thread.
pub unsafe fn adopt() -> Vec<OsString> {
    let mut adopted = Vec::new();
    // SAFETY: the caller has promised that there is no other thread.
    for text in unsafe { files() }.into_iter().filter_map(|path| std::fs::read(path).ok()) {
        for (name, value) in text.split(|&byte| byte == b'\n').filter_map(assignment) {
            // A variable that is set counts even if it is empty, and so does the first line that sets one.
            if env::var_os(name).is_none() {
                // SAFETY: no other thread can be reading the environment.
                unsafe { env::set_var(name, value) };
                adopted.push(name.into());
            }
        }
    }
    adopted
}

/// NCCL trims no spaces, and knows neither quotes nor `export`.
fn assignment(line: &[u8]) -> Option<(&OsStr, &OsStr)> {
    let line = line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == 0).next()?;
    let sign = line.iter().position(|&byte| byte == b'=').filter(|&sign| sign > 0 && line[0] != b'#')?;
    Some((OsStr::from_bytes(&line[..sign]), OsStr::from_bytes(&line[sign + 1..])))
}

/// The files, in the order in which they count.
///
/// # Safety
/// The process must have no other thread, since `getpwuid` has one result for all.
unsafe fn files() -> Vec<PathBuf> {
    let mut files = match env::var_os("NCCL_CONF_FILE").filter(|named| !named.is_empty()) {
        Some(named) => vec![named.into()],
        None => {
            // SAFETY: an entry is valid until the next such call, and its folder is a C string.
            let of_account = unsafe {
                let account =
                    libc::getpwuid(libc::getuid()).as_ref().filter(|account| !account.pw_dir.is_null());
                account.map(|account| OsStr::from_bytes(CStr::from_ptr(account.pw_dir).to_bytes()).into())
            };
            // NCCL goes by HOME from 2.30, and by the account before that.
            let homes = [env::var_os("HOME"), of_account].into_iter().flatten();
            homes.map(|home| PathBuf::from(home).join(".nccl.conf")).collect()
        }
    };
    files.push("/etc/nccl.conf".into());
    files
}
