//! Open MPI's launcher passes on the variables that some list names.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::PathBuf;

use putlane_platform::settings::variable;

/// Open MPI 5 passes on the variables that this names, beside any others that the user names.
const LIST_OF_5: &str = "PMIX_MCA_pmdl_ompi_include_envars";
const DEFAULT_OF_5: &str = "OMPI_*,OPAL_*";
/// Open MPI 4 keeps the `-x` lines of its parameter files here. Unlike `mca_base_env_list`, it can stand beside `-x`.
const LIST_OF_4: &str = "OMPI_MCA_mca_base_env_list_internal";
/// The user's own ways to name variables, of which Open MPI 4 would refuse or forget some beside [`LIST_OF_4`].
const OTHER_LISTS: [&str; 3] = ["mca_base_env_list", "mca_base_envar_file_prefix", "mca_base_param_file"];

/// The lists that name these variables. Where none can, it says what will do. `command` is empty if it is not known.
pub fn forwarding(
    variables: &BTreeMap<String, OsString>,
    command: &[OsString],
) -> Vec<(&'static str, OsString)> {
    let names = Vec::from_iter(variables.keys().map(String::as_str));
    let present = Some(variable(LIST_OF_5)).filter(|list| !list.is_empty()).unwrap_or(DEFAULT_OF_5.into());
    let mut lists = vec![(LIST_OF_5, format!("{present},{}", names.join(",")).into())];
    let Some((launcher, arguments)) = command.split_first() else { return lists };
    match has_other_list(launcher, arguments) {
        false => lists.push((LIST_OF_4, names.join(";").into())),
        true => eprintln!(
            "putlane: Open MPI 4 will not pass putlane on to other machines beside your own list of variables; there, \
             use `mpirun ... putlane run ... -- PROGRAM`"
        ),
    }
    lists
}

fn has_other_list(launcher: &OsStr, arguments: &[OsString]) -> bool {
    let names_one = |text: &str| OTHER_LISTS.iter().any(|list| text.contains(list));
    let in_argument =
        |argument: &str| names_one(argument) || ["-tune", "--tune", "-am", "--am"].contains(&argument);
    let in_line = |line: &str| line.starts_with("-x") || !line.starts_with('#') && names_one(line);
    let in_file = |path| fs::read_to_string(path).is_ok_and(|text| text.lines().map(str::trim).any(in_line));
    arguments.iter().filter_map(|argument| argument.to_str()).any(in_argument)
        || env::vars_os().any(|(name, _)| names_one(&name.to_string_lossy()))
        || parameter_files(launcher).any(in_file)
}

/// The user's, Debian's, and that of the launcher's installation.
fn parameter_files(launcher: &OsStr) -> impl Iterator<Item = PathBuf> {
    let folders = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    let candidates = folders.iter().map(|folder| folder.join(launcher)).chain([launcher.into()]);
    let installed = candidates.filter_map(|path| path.canonicalize().ok()).next();
    let installed =
        installed.and_then(|path| Some(path.parent()?.with_file_name("etc/openmpi-mca-params.conf")));
    let own = env::home_dir().map(|home| home.join(".openmpi/mca-params.conf"));
    [own, Some("/etc/openmpi/openmpi-mca-params.conf".into()), installed].into_iter().flatten()
}
