//! The subcommands of `putlane bench`: one for each thing that a user may want to know.
//!
//! Each stands for some flags, and offers those others that bear on it. So all are declared and checked in one place.

use std::ffi::OsString;

use clap::builder::Resettable::Reset;
use clap::{ArgGroup, Command};

struct Question {
    name: &'static str,
    about: &'static str,
    implied: Option<&'static str>,
    /// The ids of its flags, besides [`COMMON`].
    flags: &'static str,
}

const COMMON: &str = "batches json";

const QUESTIONS: [Question; 5] = [
    Question {
        name: "steps",
        about: "How much faster does PyTorch train and decode? Needs a GPU",
        implied: Some("--steps"),
        flags: "layout link workloads ranks cases warm_up no_mps",
    },
    Question {
        name: "nccl",
        about: "How much faster is each of NCCL's calls, by size? Needs a GPU",
        implied: Some("--nccl"),
        flags: "operations sizes ranks graph link data cases nccl_library cores idle cold no_mps svg",
    },
    Question {
        name: "lanes",
        about: "How fast is each lane here, or on a capped link, beside plain TCP? This is the default",
        implied: None,
        flags: "sizes link data gpu cases cores idle cold svg",
    },
    Question {
        name: "pair",
        about: "Which lane joins two containers or machines, and how fast is it?",
        implied: None,
        flags: "listen connect gpu sockets sizes data cold svg",
    },
    Question {
        name: "cluster",
        about: "Is putlane faster on my cluster's RDMA cards? Start it with srun or mpirun",
        implied: Some("--job"),
        flags: "job nccl operations graph sizes data cases nccl_library cores cold svg",
    },
];

/// Gives `putlane bench` its subcommands, which take the place of its flags in its help.
pub fn with_questions(bench: Command) -> Command {
    let subcommand = |question: &Question| {
        let flag = |id| bench.get_arguments().find(|flag| flag.get_id() == id).cloned();
        let flags = question.flags.split(' ').chain(COMMON.split(' ')).filter_map(flag);
        // The rules between flags name some that are not here, and apply to the line that `as_flags` makes.
        let flags = flags.map(|flag| flag.conflicts_with(Reset).requires(Reset));
        let command = Command::new(question.name).about(question.about).args(flags);
        match question.name {
            "pair" => command.group(ArgGroup::new("side").args(["listen", "connect"]).required(true)),
            _ => command,
        }
    };
    let subcommands = QUESTIONS.each_ref().map(subcommand);
    bench.mut_args(|flag| flag.hide(true)).subcommands(subcommands).args_conflicts_with_subcommands(true)
}

/// A whole command line, with flags in place of any such subcommand.
pub fn as_flags(mut words: Vec<OsString>) -> Vec<OsString> {
    let is_asked =
        |question: &&Question| words.get(1..3).is_some_and(|start| start == ["bench", question.name]);
    if let Some(question) = QUESTIONS.iter().find(is_asked) {
        let is_given =
            |flag: &&str| words.iter().any(|word| word.to_string_lossy().split('=').next() == Some(flag));
        let implied = question.implied.filter(|flag| !is_given(flag));
        words.splice(2..3, implied.map(OsString::from));
    }
    words
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::Args;

    use super::*;
    use crate::bench::options::Options;

    #[test]
    fn the_subcommands_offer_every_flag_and_no_other() {
        let bench = Options::augment_args(Command::new("bench"));
        let offered = QUESTIONS.iter().flat_map(|question| question.flags.split(' '));
        assert_eq!(
            BTreeSet::from_iter(offered.chain(COMMON.split(' ')).chain(["steps"])),
            BTreeSet::from_iter(bench.get_arguments().map(|flag| flag.get_id().as_str()))
        );
        with_questions(bench).debug_assert();
    }

    #[test]
    fn a_subcommand_stands_for_its_flags() {
        for (typed, meant) in [
            ("bench steps --link 1G", "bench --steps --link 1G"),
            ("bench lanes", "bench"),
            ("bench cluster --nccl", "bench --job --nccl"),
            ("bench cluster --job=here", "bench --job=here"),
            ("run steps", "run steps"),
        ] {
            let words = |line: &str| Vec::from_iter(format!("putlane {line}").split(' ').map(OsString::from));
            assert_eq!(as_flags(words(typed)), words(meant));
        }
    }
}
