//! The trial of a library that no program needs.

use super::{Linker, Trial};
use crate::check::{Finding, LIBRARIES, plugins};
use crate::loader::{self, Binary, LoadFailure, Loaded, Process, ROOT};

impl<'a> Linker<'_, 'a> {
    /// A library that no program needs is there to be opened by one.
    pub(super) fn try_plugin(&mut self, plugin: Binary<'a>) {
        let alone = Process::start(self.checker.system, plugin);
        if let Some(LoadFailure { name, .. }) = alone.failures.first()
            && let Some(hosted) = self.open_in_program_with(name, plugin)
        {
            let program = hosted.root().path;
            let message = format!(
                "finds {name} only in a program that has loaded it already, such as {program}"
            );
            let finding =
                Finding::warning(LIBRARIES, "borrowed-library", plugin.path, message).about(name);
            self.checker.add(finding);
            self.report(&hosted, Trial::Plugin);
        } else if let Some((launched, warning)) = plugins::with_launcher(self.checker, &alone) {
            self.checker.add(warning);
            self.report(&launched, Trial::Plugin);
            self.try_later_processors(&launched, Trial::Plugin);
            self.report_if_dlopen_refuses(&launched);
            return;
        } else {
            self.report(&alone, Trial::Plugin);
            self.try_later_processors(&alone, Trial::Plugin);
        }
        self.report_if_dlopen_refuses(&alone);
    }

    /// It is a warning, as the plugin may be meant for `LD_PRELOAD` or for linking against.
    fn report_if_dlopen_refuses(&mut self, alone: &Process<'a>) {
        let plugin = alone.root();
        let has_version = plugin
            .elf
            .soname
            .as_ref()
            .is_some_and(|it| it.contains(".so."));
        let is_for_linking = has_version && loader::python_packages(plugin.path).is_none();
        if is_for_linking && plugin.elf.gpu.is_none() {
            return;
        }

        // What some program loads as it starts may be in the process already.
        let is_in_a_program = |path| {
            self.first_root
                .get(path)
                .is_some_and(|it| it.elf.is_program)
        };
        let mut opened: Vec<_> = alone.objects.iter().collect();
        opened.retain(|object| !is_in_a_program(object.path));
        let Some(refusal) = alone.dlopen_refusal(&[], &opened) else {
            return;
        };
        let why = format!("{} {}", refusal.subject(plugin.path), refusal.why);
        if refusal.is_certain {
            self.attempts.note_never_opened(plugin, why.clone());
        }
        let message = format!("cannot be opened at run time: {why}");
        let finding = Finding::warning(LIBRARIES, "dlopen-refused", plugin.path, message)
            .about(refusal.kind)
            .about(refusal.path);
        self.checker.add(finding.hint(refusal.hint));
    }

    /// Opens a plugin in a sound program that has `library` loaded, if there is one.
    fn open_in_program_with(&self, library: &str, plugin: Binary<'a>) -> Option<Process<'a>> {
        let program = *self.program_with.get(library)?;
        if program.elf.machine != plugin.elf.machine {
            return None;
        }
        let mut process = Process::start(self.checker.system, program);
        if !process.failures.is_empty() || process.dlopen(ROOT, plugin.path) == Loaded::Failed {
            return None;
        }
        process.plugin = Some(plugin.path);
        Some(process)
    }
}
