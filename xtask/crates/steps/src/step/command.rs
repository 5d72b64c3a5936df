//! `[command.NAME]`

use dunnage_inspect::Target;
use dunnage_store::{Result, Tree};

use super::plan::Derived;
use super::{Action, WorkFolder};
use crate::Package;
use dunnage_recipe::Command;

struct Script {
    table: Command,
    targets: Vec<Target>,
}

pub(super) fn derive(table: &Command, targets: &[Target]) -> Derived {
    Derived::new(
        Tree::new(),
        Script {
            table: table.clone(),
            targets: targets.into(),
        },
    )
    .with("targets", arch_list(targets))
}

pub(super) fn arch_list(targets: &[Target]) -> String {
    targets
        .iter()
        .map(Target::to_string)
        .collect::<Vec<_>>()
        .join(",")
}

/// The targets in the forms that builds want.
pub(super) fn target_variables(targets: &[Target]) -> [(&'static str, String); 4] {
    let list = |name: &dyn Fn(&Target) -> Option<String>| {
        targets
            .iter()
            .filter_map(name)
            .collect::<Vec<_>>()
            .join(";")
    };
    let cuda = list(&|target| Some(format!("{}-real", target.to_string().strip_prefix("sm_")?)));
    let amd = list(&|target| matches!(target, Target::Gfx(_)).then(|| target.to_string()));
    [
        ("DUNNAGE_ARCH", arch_list(targets)),
        ("CUDAARCHS", cuda),
        ("AMDGPU_TARGETS", amd.clone()),
        ("GPU_TARGETS", amd),
    ]
}

impl Action for Script {
    fn run(&self, work_folder: &WorkFolder) -> Result<Vec<Package>> {
        let mut shell = work_folder.command("/bin/sh");
        shell
            .args(["-euc", &self.table.run])
            .envs(target_variables(&self.targets));
        shell.env("JOBS", rayon::current_num_threads().to_string());
        if self.table.cache {
            // A build folder in the cache would otherwise take every input for older than its own output.
            work_folder.touch_inputs()?;
            shell
                .env("CACHE", work_folder.path("cache"))
                .env("CCACHE_DIR", work_folder.path("cache"));
        }
        work_folder.isolated(&shell).map(|()| Vec::new())
    }

    fn keeps_own_cache(&self) -> bool {
        self.table.cache
    }
}
