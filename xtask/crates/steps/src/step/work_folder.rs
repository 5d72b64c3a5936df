//! The folder in which one step runs.
//!
//! ```text
//! src/  deps/NAME/     copies of its inputs, and of the outputs that it uses
//! out/  licenses/      what it makes
//! bin/  host/  tmp/    wrappers, the host's utilities, scratch space
//! cache/               the only part that lasts to the next run
//! ```

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::{Duration, SystemTime};

use dunnage_store::{Context, Digest, Kind, Result, Tree, bad_input, disk, failed, path, progress};

use super::{Output, Step, diagnose, sandbox, toolchain};
use crate::BuildContext;
use dunnage_recipe::Project;

/// 1980-01-01, the earliest time that a zip can hold.
pub(super) const SOURCE_DATE_EPOCH: u64 = 315_532_800;
const FRESH_EACH_RUN: [&str; 7] = ["src", "deps", "out", "licenses", "bin", "host", "tmp"];

pub(super) struct WorkFolder<'a> {
    pub context: BuildContext<'a>,
    pub project: &'a Project,
    pub step: &'a Step,
    pub prefix: PathBuf,
    pub from_nothing: bool,
    folder: &'a Path,
    log_path: PathBuf,
    log: File,
}

impl WorkFolder<'_> {
    pub(super) fn run(
        context: BuildContext,
        project: &Project,
        step: &Step,
        used: &[(&str, &Output)],
        from_nothing: bool,
    ) -> Result<Output> {
        let (store, prefix) = (
            context.store(),
            toolchain::prefix(context, &step.toolchain)?,
        );
        // Steps of one name and toolchain share a folder across projects where Cargo or Go checks what lasts in it.
        let owner = step
            .action
            .keeps_own_cache()
            .then(|| project.root().display().to_string());
        let name = format!(
            "{}-{}",
            step.label,
            Digest::of_value(&(prefix.display().to_string(), owner)).short()
        );
        store.with_work_folder(&name, |folder, _| {
            let log_path =
                store
                    .root()
                    .join(format!("logs/{}-{}.log", step.label, step.key().short()));
            disk::make_folder(&store.root().join("logs"))?;
            let log = File::create(&log_path).or_failed(log_path.display())?;
            let work_folder = WorkFolder {
                context,
                project,
                step,
                prefix,
                from_nothing,
                folder,
                log_path,
                log,
            };
            let _spinner = progress::waiting(&step.label);
            // A step that fails keeps its compiler cache.
            let output = work_folder
                .stock(used)
                .and_then(|()| work_folder.work(used));
            work_folder.clear()?;
            Ok(output)
        })?
    }

    pub(super) fn path(&self, inside: &str) -> PathBuf {
        self.folder.join(inside)
    }

    /// Where a file of the project is, by its relative or absolute name.
    pub(super) fn source(&self, name: &str) -> PathBuf {
        disk::host_path(&self.path("src"), name)
    }

    fn clear(&self) -> Result<()> {
        FRESH_EACH_RUN
            .iter()
            .try_for_each(|name| disk::remove_folder(&self.path(name)))
    }

    fn stock(&self, used: &[(&str, &Output)]) -> Result<()> {
        FRESH_EACH_RUN
            .iter()
            .chain(&["cache"])
            .try_for_each(|name| disk::make_folder(&self.path(name)))?;
        toolchain::write_wrappers(&self.path("bin"), &self.prefix)?;
        toolchain::link_host_tools(&self.path("host"), &self.step.host_tools)?;
        let epoch = SystemTime::UNIX_EPOCH + Duration::from_secs(SOURCE_DATE_EPOCH);
        let mut contents = self.step.contents.files();
        disk::lay_out(&self.step.files, &self.path("src"), |file, at| {
            let copy = File::create(at)?;
            let copied = file.copy_to(&copy)?;
            if contents.next().map(|(_, content)| *content) != Some(copied) {
                return Err(failed!("{} changed during the build", file.path.display())
                    .hint("run the command again")
                    .into());
            }
            copy.set_modified(epoch)
        })?;
        used.iter().try_for_each(|(name, output)| {
            let folder = self.path("deps").join(name);
            disk::make_folder(&folder)?;
            disk::lay_out(&output.tree, &folder, |content, at| {
                let copy = File::create(at)?;
                self.context.store().copy_blob(*content, &copy)?;
                copy.set_modified(epoch)
            })
        })
    }

    fn work(&self, used: &[(&str, &Output)]) -> Result<Output> {
        let mut packages = self.step.action.run(self)?;
        let (tree, mut licenses) = (self.ingest("out")?, self.ingest("licenses")?);
        if tree.is_empty() {
            return Err(
                bad_input!("it made nothing").hint("a command's output is what it writes to $OUT")
            );
        }
        // Whatever a step used may have been linked in.
        for (_, output) in used {
            packages.extend(
                output
                    .packages
                    .iter()
                    .cloned()
                    .map(|package| crate::Package {
                        paths: Vec::new(),
                        ..package
                    }),
            );
            output
                .licenses
                .iter()
                .for_each(|(name, entry)| licenses.insert(name.into(), entry.clone()));
        }
        let sources = self
            .step
            .uses
            .iter()
            .zip(used)
            .filter(|(step, _)| !step.compiles());
        let theirs: HashSet<_> = sources
            .flat_map(|(_, (_, output))| output.tree.files())
            .map(|(_, content)| content)
            .collect();
        let passed_on = tree
            .files()
            .map(|(_, content)| *content)
            .filter(|content| theirs.contains(content))
            .collect();
        Ok(Output {
            tree,
            packages,
            licenses,
            passed_on,
        })
    }

    /// Moves a folder's files into the store.
    fn ingest(&self, name: &str) -> Result<Tree> {
        let folder = self.path(name);
        let found = disk::walk(&folder, &|_| true)?.normalized();
        for (name, entry) in found.iter() {
            if matches!(&entry.kind, Kind::Link(target) if Path::new(target).starts_with(self.context.store().root()))
            {
                return Err(bad_input!("{name} is a link into the build folder")
                    .hint("make it relative, or a copy"));
            }
        }
        found.par_try_map(|_, file| self.context.store().adopt(file))
    }

    /// Keeps the licence files that lie directly in `folder`, as those of `package`.
    pub(super) fn keep_licenses(&self, package: &str, folder: &Path) -> Result<()> {
        let is_license = |name: &str| {
            let name = path::file_name(name).to_uppercase();
            [
                "LICENSE",
                "LICENCE",
                "COPYING",
                "COPYRIGHT",
                "NOTICE",
                "EULA",
            ]
            .iter()
            .any(|start| name.starts_with(start))
        };
        for (name, file) in disk::walk(folder, &is_license)?.files() {
            let kept = disk::host_path(&self.path("licenses").join(package), name);
            disk::replace_with(&kept, |copy| file.copy_to(copy))?;
        }
        Ok(())
    }

    /// A command among the inputs, with the step's whole environment.
    pub(super) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let path = [self.path("bin"), self.prefix.join("bin"), self.path("host")]
            .map(PathBuf::into_os_string)
            .join(":".as_ref());
        command
            .current_dir(self.path("src"))
            .env("PATH", path)
            .env("WORK", self.folder)
            .env("TOOLCHAIN", &self.prefix);
        command.envs(
            [
                ("HOME", "tmp"),
                ("TMPDIR", "tmp"),
                ("OUT", "out"),
                ("DEPS", "deps"),
            ]
            .map(|(key, name)| (key, self.path(name))),
        );
        command.envs([
            ("LC_ALL", "C"),
            ("TZ", "UTC"),
            ("CC", "cc"),
            ("CXX", "c++"),
            ("PYTHONDONTWRITEBYTECODE", "1"),
        ]);
        command.env("SOURCE_DATE_EPOCH", SOURCE_DATE_EPOCH.to_string());
        let (deps, prefix) = (
            self.path("deps").display().to_string(),
            self.prefix.display().to_string(),
        );
        command.envs(self.step.env.iter().map(|(key, value)| {
            (
                key,
                value
                    .replace("{deps}", &deps)
                    .replace("{toolchain}", &prefix),
            )
        }));
        command
    }

    /// Runs a [`WorkFolder::command`] in isolation.
    pub(super) fn isolated(&self, command: &Command) -> Result<()> {
        self.logged(command, || {
            sandbox::run_isolated(
                command,
                self.project.root(),
                self.context.store().root(),
                &self.log,
            )
        })
    }

    /// Runs a command with the user's environment and network.
    pub(super) fn on_host(&self, command: &Command) -> Result<()> {
        self.logged(command, || sandbox::run_on_host(command, &self.log))
    }

    fn logged(
        &self,
        command: &Command,
        run: impl FnOnce() -> io::Result<ExitStatus>,
    ) -> Result<()> {
        let words = [command.get_program()]
            .into_iter()
            .chain(command.get_args());
        let line = words
            .map(|word| word.to_string_lossy())
            .collect::<Vec<_>>()
            .join(" ");
        writeln!(&self.log, "$ {line}").or_failed(self.log_path.display())?;
        let skipped = self
            .log
            .metadata()
            .or_failed(self.log_path.display())?
            .len();
        match run().or_failed(format_args!("cannot run {line}"))? {
            status if status.success() => Ok(()),
            status => Err(diagnose::failure(
                self,
                &line,
                status,
                &self.log_path,
                skipped,
            )),
        }
    }

    /// Dates the inputs now, for a tool that goes by times and has seen other files at these paths.
    pub(super) fn touch_inputs(&self) -> Result<()> {
        let touch = |(_, file): (&str, &disk::HostFile)| {
            File::open(&file.path).and_then(|file| file.set_modified(SystemTime::now()))
        };
        ["src", "deps"].iter().try_for_each(|name| {
            disk::walk(&self.path(name), &|_| true)?
                .files()
                .try_for_each(touch)
                .or_failed(name)
        })
    }

    /// Puts a file that a tool made into the output.
    pub(super) fn deliver(&self, file: &Path, name: &str) -> Result<()> {
        let delivered = disk::host_path(&self.path("out"), name);
        disk::make_folder(delivered.parent().unwrap_or(self.folder))?;
        fs::copy(file, &delivered)
            .map(drop)
            .or_failed(file.display())
    }
}
