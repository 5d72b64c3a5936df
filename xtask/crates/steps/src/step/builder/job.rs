//! One command of a step, as a build.

use std::ffi::OsStr;
use std::fmt::Write;
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use dunnage_store::{Context, Digest, Result, Store, disk};

use super::contexts::NamedContext;
use super::{Builder, PLATFORM, mirror};
use crate::step::sandbox;

const SCRIPT: &str = include_str!("run.sh");

/// Every path is absolute, and is the same on the builder.
pub(in crate::step) struct Job<'a> {
    pub command: &'a Command,
    /// Large folders to read, each with a digest that changes whenever anything in it does.
    pub mounted: Vec<(&'a Path, Digest)>,
    /// The other files and folders to read. A group is sent again if anything in it changes.
    pub copied: Vec<Vec<PathBuf>>,
    /// Files that it may only find to be there. They are empty on the builder.
    pub visible: Vec<PathBuf>,
    /// The step's folder, which it may write.
    pub own: &'a Path,
    /// Other folders that it may write, whose files are named by digest.
    pub caches: &'a [PathBuf],
    /// It has the time that the inputs were given.
    pub inputs: PathBuf,
    /// The folders that come back.
    pub returned: Vec<PathBuf>,
    /// A part of which only the files at the top come back.
    pub scratch: PathBuf,
}

impl Job<'_> {
    /// All that the command may touch.
    pub fn paths(&self) -> Vec<PathBuf> {
        let mut paths = self.copied.concat();
        paths.extend(self.mounted.iter().map(|(at, _)| at.into()));
        paths.push(self.own.into());
        paths.extend_from_slice(self.caches);
        paths
    }

    /// Appends the command's output to `log`, and what buildx said to the file `transcript`.
    pub fn run(
        mut self,
        builder: &Builder,
        store: &Store,
        log: &File,
        transcript: &Path,
    ) -> Result<ExitStatus> {
        let folder = store.scratch()?;
        let build = self.prepare(builder, folder.path())?;
        let log_start = log.metadata().or_failed("the log")?.len();
        builder.build(&build, folder.path(), log, transcript)?;

        let result = folder.path().join("result");
        log.set_len(log_start).or_failed("the log")?;
        let whole_log = File::open(result.join("log")).or_failed("the builder's log")?;
        disk::copy(whole_log, log).or_failed("the log")?;

        let returned = self.returned.iter().chain([&self.scratch]);
        let returned: Vec<_> = returned.map(PathBuf::as_path).collect();
        mirror::receive(&returned, &result)?;

        let status = fs::read_to_string(result.join("status")).or_failed("the command's status")?;
        let code: u8 = status.trim().parse().or_failed("the command's status")?;
        Ok(ExitStatus::from_raw(i32::from(code) << 8))
    }

    /// Writes the build into `folder`, and returns the command that starts it.
    fn prepare(&mut self, builder: &Builder, folder: &Path) -> Result<Command> {
        // A name that was never used keeps BuildKit from reusing an earlier job's files, or its result.
        let context = folder.join("context");
        disk::make_folder(&context)?;
        let mut job = tempfile::Builder::new();
        let job = job.prefix("job-").rand_bytes(24).tempdir_in(&context);
        let job = job.or_failed(context.display())?.keep();
        let job_name = job.file_name().unwrap_or_default().display();
        disk::replace(&job.join("run.sh"), SCRIPT.as_bytes())?;
        disk::replace(&job.join("job.sh"), &self.definitions())?;

        let mut build = builder.buildx("build");
        build
            .current_dir(folder)
            .args(["--progress=plain", "--output=type=local,dest=result"])
            .arg(format!("--platform={PLATFORM}"))
            .arg(format!("--file=context/{job_name}.dockerfile"));
        let mut stage = String::from("FROM scratch AS run\n");
        let mut mounts = format!("--mount=source={job_name},target=/dunnage/job");

        self.copy_what_docker_would_filter();
        let mounted: Vec<_> = self.mounted.iter().map(|(at, _)| *at).collect();
        for group in self.copied.iter().filter(|group| !group.is_empty()) {
            let root = NamedContext::of_copies(group, &mounted, folder)?;
            let _ = writeln!(stage, "COPY --from={} / /", add_context(&mut build, root));
        }
        for (number, (at, digest)) in self.mounted.iter().enumerate() {
            // As an argument, the path needs no quoting.
            build.arg(join(&format!("--build-arg=PATH_{number}="), at));
            let name = add_context(&mut build, NamedContext::of_folder(at, *digest));
            let _ = writeln!(stage, "ARG PATH_{number}");
            let _ = write!(mounts, " --mount=from={name},target=$PATH_{number}");
        }
        for files in mirror::send(self.own, self.caches, folder, &job)? {
            let name = add_context(&mut build, files);
            let target = format!("{}/{name}", mirror::MOUNTS);
            let _ = write!(mounts, " --mount=from={name},target={target}");
        }

        let dockerfile = format!(
            "{stage}RUN --network=none {mounts} [\"/bin/sh\", \"/dunnage/job/run.sh\", \"{job_name}\"]\n\
             FROM scratch\n\
             COPY --from=run /dunnage/result /\n"
        );
        disk::replace(&job.with_extension("dockerfile"), dockerfile.as_bytes())?;
        build.arg("context");
        Ok(build)
    }

    /// Docker would leave out of a context the files that its `.dockerignore` names.
    fn copy_what_docker_would_filter(&mut self) {
        let has_filter = |(at, _): &mut (&Path, Digest)| at.join(".dockerignore").exists();
        for (at, _) in self.mounted.extract_if(.., has_filter) {
            self.copied.push(vec![at.into()]);
        }
    }

    /// The text of `job.sh`.
    fn definitions(&self) -> Vec<u8> {
        let command = self.command;
        let mut words = sandbox::with_only_variables_of(command);
        let cores = words
            .iter()
            .position(|word| word.as_encoded_bytes().starts_with(b"JOBS="));
        words.push(command.get_program().into());
        words.extend(command.get_args().map(OsStr::to_owned));

        let mut start: Vec<_> = words.iter().map(quoted).collect();
        if let Some(cores) = cores {
            start[cores] = br#""JOBS=$(nproc)""#.into();
        }
        let folder = command.get_current_dir().unwrap_or(Path::new("/"));
        let work_folders = self.own.parent().unwrap_or(self.own);
        let visible: Vec<_> = self.visible.iter().map(quoted).collect();
        let mut sent: Vec<_> = self.caches.iter().map(quoted).collect();
        sent.push(quoted(self.own));
        let returned: Vec<_> = self.returned.iter().map(quoted).collect();

        let mut text = Vec::new();
        for (before, words, after) in [
            ("SCRATCH=", vec![quoted(&self.scratch)], "\n"),
            ("WORK_FOLDERS=", vec![quoted(work_folders)], "\n"),
            ("INPUTS=", vec![quoted(&self.inputs)], "\n"),
            ("start() { cd ", vec![quoted(folder)], " && "),
            ("exec ", start, "; }\n"),
            ("with_visible() { \"$@\" ", visible, "; }\n"),
            ("with_sent() { \"$@\" ", sent, "; }\n"),
            ("with_returned() { \"$@\" ", returned, "; }\n"),
        ] {
            text.extend([before.as_bytes(), &words.join(&b' '), after.as_bytes()].concat());
        }
        text
    }
}

/// Returns its name.
fn add_context(build: &mut Command, context: NamedContext) -> String {
    let option = format!("--build-context={}=", context.name);
    build.arg(join(&option, &context.folder));
    context.name
}

fn join(start: &str, path: &Path) -> std::ffi::OsString {
    [start.as_ref(), path.as_os_str()].join(OsStr::new(""))
}

/// One word for the shell, whatever bytes it holds.
fn quoted(word: impl AsRef<OsStr>) -> Vec<u8> {
    let pieces = word.as_ref().as_encoded_bytes().split(|it| *it == b'\'');
    let inside = pieces.collect::<Vec<_>>().join(&br"'\''"[..]);
    [b"'", &inside[..], b"'"].concat()
}
