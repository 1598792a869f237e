//! When `putlane run` leaves NCCL the network that it would use anyway.

use std::ffi::OsString;
use std::fmt;

use anyhow::Result;
use putlane_platform::devices::{Device, has_rdma};
use putlane_platform::settings::{self, variable};

use crate::launchers;
use crate::probe::{Question, ask};

/// Why NCCL is to run without the plugin.
pub enum Reason {
    Disabled,
    /// A setting, as `NAME=VALUE`, names another network or net plugin.
    Named(String),
    /// NCCL gets its settings from a library, so that we cannot know them.
    EnvPlugin,
    SitePlugin,
    /// The site's plugin crashed or hung when it was asked for its devices.
    SilentSitePlugin,
    /// NCCL has its own transport for this RDMA port.
    Rdma(String),
    /// A launcher is started where there is no GPU, so this machine says nothing about the ranks' network.
    LoginNode,
}

/// The reason to step aside on this machine, if there is one. `takes_rdma` is `--rdma`, and `command` is what is to be
/// run, if that is known.
pub fn reason(devices: &[Device], takes_rdma: bool, command: &[OsString]) -> Result<Option<Reason>> {
    if settings::is_disabled() {
        return Ok(Some(Reason::Disabled));
    }
    let (network, plugin) = (variable("NCCL_NET"), variable("NCCL_NET_PLUGIN"));
    if settings::names_our_network() == Some(false) {
        return Ok(Some(Reason::Named(format!("NCCL_NET={network}"))));
    }
    // A plugin that is linked into the program has no name of its own.
    let is_linked = plugin.eq_ignore_ascii_case("STATIC_PLUGIN") && !network.is_empty();
    if !plugin.is_empty() && !plugin.contains("putlane") && !is_linked {
        return Ok(Some(Reason::Named(format!("NCCL_NET_PLUGIN={plugin}"))));
    }
    // Whoever has named ours has chosen already, and NCCL would use no other.
    if !(network.is_empty() && plugin.is_empty()) {
        return Ok(None);
    }
    // A library that does not answer is taken to be in use, which costs only our speed.
    if ask(Question::EnvPlugin)? != Some(false) {
        return Ok(Some(Reason::EnvPlugin));
    }
    // Neither NCCL's RDMA transport nor a site's plugin would encrypt.
    if (takes_rdma && has_rdma(devices)) || settings::demands_encryption() {
        return Ok(None);
    }
    if !takes_rdma && launchers::reaches_other_machines(command) && ask(Question::Gpu)? != Some(true) {
        return Ok(Some(Reason::LoginNode));
    }
    Ok(match ask(Question::SitePlugin)? {
        Some(true) => Some(Reason::SitePlugin),
        None => Some(Reason::SilentSitePlugin),
        Some(false) if has_rdma(devices) && ask(Question::Verbs)? != Some(false) => {
            Some(Reason::Rdma(devices[0].name.clone()))
        }
        Some(false) => None,
    })
}

/// Whether to load libputlane-nccl.so, given the reason to step aside and `PUTLANE_COLLECTIVES`. It needs no plugin of ours, and
/// within one machine it beats an RDMA card. A network that the user or the site has chosen is left alone.
pub fn leaves_room_for_collectives(reason: Option<&Reason>, setting: Option<bool>) -> bool {
    match reason {
        None | Some(Reason::Rdma(_)) => setting != Some(false),
        Some(Reason::Disabled | Reason::EnvPlugin) => false,
        Some(Reason::Named(_) | Reason::SitePlugin | Reason::SilentSitePlugin | Reason::LoginNode) => {
            setting == Some(true)
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const OVERRIDE: &str = "NCCL_NET=putlane takes ours all the same";
        f.write_str("NCCL keeps its own network, because ")?;
        match self {
            Self::Disabled => write!(f, "PUTLANE_DISABLE is on"),
            Self::Named(setting) => write!(f, "{setting} is set; unset it to use the plugin"),
            Self::EnvPlugin => write!(f, "an env plugin gives it settings that we cannot see; {OVERRIDE}"),
            Self::SitePlugin => write!(f, "the site's libnccl-net.so has devices; {OVERRIDE}"),
            Self::SilentSitePlugin => {
                write!(f, "the site's libnccl-net.so did not say whether it has devices; {OVERRIDE}")
            }
            Self::Rdma(port) => {
                write!(f, "it has its own RDMA transport for {port}; `putlane run --rdma` takes the card")
            }
            Self::LoginNode => write!(
                f,
                "this machine has no GPU, and those of the ranks may have a faster network than it has; put `putlane run --` \
                 after the launcher's options, so that each rank decides, or set NCCL_NET=putlane"
            ),
        }?;
        if settings::demands_encryption() {
            f.write_str(". PUTLANE_ENCRYPT=on does not encrypt that network")?;
        }
        Ok(())
    }
}
