//! `[command.NAME]`

use dunnage_inspect::Target;
use dunnage_recipe::CommandTable;
use dunnage_store::{Result, Tree};

use super::plan::Derived;
use super::{Action, WorkFolder, targets};
use crate::Package;

struct Script {
    table: CommandTable,
    targets: Vec<Target>,
}

pub(super) fn derive(table: &CommandTable, targets: &[Target]) -> Derived {
    let script = Script {
        table: table.clone(),
        targets: targets.into(),
    };
    Derived::new(Tree::new(), script).with_setting("targets", targets::list(targets))
}

impl Action for Script {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        let mut shell = work.command("/bin/sh");
        shell
            .args(["-euc", &self.table.run])
            .envs(targets::variables(&self.targets))
            .env("JOBS", rayon::current_num_threads().to_string());
        if self.table.cache {
            // A build folder in the cache would otherwise look newer than every input.
            work.touch_inputs()?;
            shell
                .env("CACHE", work.path("cache"))
                .env("CCACHE_DIR", work.path("cache"));
        }
        work.run_in_sandbox(&shell)?;
        Ok(Vec::new())
    }

    fn keeps_own_cache(&self) -> bool {
        self.table.cache
    }
}
