//! This process's place in the job that a launcher has started.

use putlane_core::base::values;

use crate::settings::variable;

/// Where launchers state a task's rank and the job's size, innermost first.
const VARIABLES: [[&str; 2]; 4] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];

#[derive(Clone, Copy)]
pub struct LauncherTask {
    pub rank: usize,
    pub ranks: usize,
}

impl LauncherTask {
    pub fn find() -> Option<Self> {
        let number = |name| values::number(&variable(name)).map(|number| number as usize);
        let mut tasks = VARIABLES
            .into_iter()
            .filter_map(|[rank, ranks]| Some(Self { rank: number(rank)?, ranks: number(ranks)? }));
        tasks.find(|task| task.rank < task.ranks)
    }
}
