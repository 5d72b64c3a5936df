//! Whether the program that the image starts can be started.

use dunnage_store::path;

use super::{Checker, ENTRYPOINT, Finding};
use crate::facts::{Elf, Format};
use crate::loader::{File, System};
use crate::lookup;
use crate::user::Access;

/// How many `#!` lines Linux follows in one `execve(2)`.
const MAX_SCRIPTS: usize = 5;

const BLANKS: [char; 2] = [' ', '\t'];

const CARRIAGE_RETURN: &str = "has a carriage return in its #! line";

/// What stops a start. It is boxed, as it is large and rare.
type Stop = Box<Finding>;

pub(super) fn check(checker: &mut Checker) {
    let system = checker.system;
    let Some(name) = &system.options.entrypoint else {
        return;
    };
    checker.ran.insert(ENTRYPOINT);
    check_working_folder(checker);

    let env = &system.options.env;
    let Some(program) = find(system, name, env) else {
        let message = "is the entrypoint, but is not in the image";
        checker.add(not_found(name, message, name, env));
        return;
    };
    if let Err(finding) = start(checker, program) {
        checker.add(*finding);
    }
}

/// An engine makes the folder if it is absent, but cannot where a file is in the way.
fn check_working_folder(checker: &mut Checker) {
    let system = checker.system;
    let Some(folder) = &system.options.working_dir else {
        return;
    };
    let folder = lookup::absolute(folder, "/");
    let mut on_the_way = path::ancestors(&folder).chain([folder.as_str()]);
    if let Some(file) = on_the_way.find_map(|path| system.open(path)) {
        let message = format!("is a file, so {folder} cannot be the working folder");
        checker.add(Finding::failure(
            ENTRYPOINT,
            "working-folder",
            file.path,
            message,
        ));
    }
}

/// A file to be started, and the path by which it is reached.
struct Program<'a> {
    file: File<'a>,
    reached_as: String,
}

impl<'a> Program<'a> {
    fn at(system: &System<'a>, path: &str) -> Option<Self> {
        let file = system.open(path)?;
        Some(Self {
            file,
            reached_as: path.into(),
        })
    }

    fn denial(&self, system: &System, access: Access) -> Option<String> {
        system.user.denial(system, &self.reached_as, access)
    }

    fn stop(&self, kind: &str, message: impl Into<String>) -> Stop {
        Finding::failure(ENTRYPOINT, kind, self.file.path, message).into()
    }

    fn has_no_end(&self) -> Stop {
        self.stop(
            "endless-script",
            "is a script whose #! lines lead to no program",
        )
    }

    fn has_carriage_return(&self) -> Stop {
        self.stop("carriage-return", CARRIAGE_RETURN)
    }
}

/// The first file on the `PATH` that the user may run. Failing that, the first of that name.
fn find<'a>(system: &System<'a>, name: &str, env: &[String]) -> Option<Program<'a>> {
    if name.contains('/') {
        return Program::at(system, name);
    }
    lookup::program_folders(env)
        .filter_map(|folder| Program::at(system, &path::join(folder, name)))
        .min_by_key(|program| program.denial(system, Access::Execute).is_some())
}

fn not_found(subject: &str, message: &str, name: &str, env: &[String]) -> Finding {
    let mut finding = Finding::failure(ENTRYPOINT, "missing-program", subject, message).about(name);
    if !name.contains('/') {
        finding.searched = lookup::program_folders(env).map(String::from).collect();
    }
    finding
}

/// Follows the start through every `env`, each of which calls `execve(2)` again.
fn start<'a>(checker: &mut Checker<'a>, mut program: Program<'a>) -> Result<(), Stop> {
    let system = checker.system;
    let mut env = system.options.env.clone();
    let mut scripts_of_env = Vec::new();
    while let Some(call) = execute(checker, program)? {
        if scripts_of_env.contains(&call.script.file.path) {
            return Err(call.script.has_no_end());
        }
        scripts_of_env.push(call.script.file.path);

        let Some(name) = call.command(&mut env)? else {
            return Ok(());
        };
        program = match find(system, name, &env) {
            Some(found) => found,
            None => return Err(call.command_not_found(name, &env)),
        };
        // Unlike Linux, `env` gives a file of no known format to the shell.
        if program.file.facts.format().is_none()
            && program.denial(system, Access::Execute).is_none()
            && let Some(shell) = Program::at(system, "/bin/sh")
        {
            program = shell;
        }
    }
    Ok(())
}

/// What one `execve(2)` makes of a file. If that ends in `env`, the start goes on from there.
fn execute<'a>(
    checker: &mut Checker<'a>,
    mut program: Program<'a>,
) -> Result<Option<EnvCall<'a>>, Stop> {
    let system = checker.system;
    let too_deep = program.has_no_end();
    let mut env_call = None;
    for _ in 0..=MAX_SCRIPTS {
        checker.started.push(program.file.path);
        let Some(line) = script_line(system, &program)? else {
            return Ok(env_call);
        };
        let (name, argument) = line.split_once(BLANKS).unwrap_or((line, ""));
        let argument = argument.trim_start_matches(BLANKS);

        let interpreter = match Program::at(system, name) {
            Some(interpreter) => interpreter,
            None if name.ends_with('\r') => return Err(program.has_carriage_return()),
            None => {
                let message = format!("is run by {name}, which is not in the image");
                return Err(program
                    .stop("missing-interpreter", message)
                    .about(name)
                    .into());
            }
        };
        if path::file_name(name) == "env" && interpreter.file.facts.elf().is_some() {
            let is_busybox = path::file_name(interpreter.file.path) == "busybox";
            env_call = Some(EnvCall {
                script: program,
                argument,
                is_busybox,
            });
        } else if argument.ends_with('\r') {
            // Shells refuse such an option, and Perl does not.
            checker.add(Finding::warning(
                ENTRYPOINT,
                "carriage-return",
                program.file.path,
                CARRIAGE_RETURN,
            ));
        }
        program = interpreter;
    }
    Err(too_deep)
}

/// The `#!` line of a script that can be started, or `None` for a program that can.
fn script_line<'a>(system: &System, program: &Program<'a>) -> Result<Option<&'a str>, Stop> {
    let denied = |kind, why| program.stop(kind, format!("is to be started, but {why}"));
    if let Some(why) = program.denial(system, Access::Execute) {
        return Err(denied("not-executable", why));
    }
    match program.file.facts.format() {
        Some(Format::Elf(elf)) if can_start(elf) => Ok(None),
        Some(Format::MachO(macho)) if macho.is_program => Ok(None),
        // Its interpreter has to read it.
        Some(Format::Script(line)) => match program.denial(system, Access::Read) {
            Some(why) => Err(denied("unreadable-script", why)),
            None => Ok(Some(line)),
        },
        Some(Format::Unreadable(trouble)) => {
            Err(Finding::troubled(ENTRYPOINT, program.file.path, trouble).into())
        }
        Some(Format::LfsPointer) => Err(denied("lfs-pointer", "is a Git LFS pointer".into())),
        _ => Err(denied(
            "not-a-program",
            "is neither a program nor a script".into(),
        )),
    }
}

/// Some libraries can be run too: libc has an interpreter, and the loader needs none.
fn can_start(elf: &Elf) -> bool {
    elf.is_program || elf.interpreter.is_some() || elf.needed.is_empty()
}

/// A script whose `#!` line names `env`.
struct EnvCall<'a> {
    script: Program<'a>,
    /// Linux passes the whole rest of the line as one argument.
    argument: &'a str,
    is_busybox: bool,
}

impl<'a> EnvCall<'a> {
    /// The program that `env` starts, or `None` if that cannot be told. What it sets goes to `env`.
    fn command(&self, env: &mut Vec<String>) -> Result<Option<&'a str>, Stop> {
        let Some(words) = self.argument.strip_prefix("-S") else {
            if self.argument.starts_with('-') {
                return Ok(None);
            }
            // With no command, `env` starts the script again.
            if self.argument.is_empty() || self.argument.contains('=') {
                return Err(self.script.has_no_end());
            }
            return Ok(Some(self.argument));
        };
        if self.is_busybox {
            return Err(self
                .script
                .stop("busybox-env", "is run by `env -S`, which BusyBox lacks"));
        }

        for word in words.split_ascii_whitespace() {
            let is_plain = !word.starts_with(['-', '#']) && !word.contains(['$', '\\', '"', '\'']);
            if !is_plain {
                return Ok(None);
            }
            if !word.contains('=') {
                return Ok(Some(word));
            }
            env.push(word.into());
        }
        Err(self.script.has_no_end())
    }

    fn command_not_found(&self, name: &str, env: &[String]) -> Stop {
        if name.ends_with('\r') {
            return self.script.has_carriage_return();
        }
        let message = format!("is run through env by `{name}`, which is not found");
        let mut finding = not_found(self.script.file.path, &message, name, env);
        if name.contains(BLANKS) {
            finding = finding.hint("env takes the rest of the line for one name, unless it has -S");
        }
        finding.into()
    }
}
