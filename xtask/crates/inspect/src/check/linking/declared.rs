//! The trial of a `dlopen` that a recipe declares.

use super::explain::not_loaded;
use super::{Linker, Trial};
use crate::Dlopen;
use crate::check::{DLOPEN, Finding, symbols, user};
use crate::document::some_of;
use crate::facts::Format;
use crate::loader::{Binary, Conditions, Loaded, Process, ROOT};

impl<'a> Linker<'_, 'a> {
    pub(super) fn try_dlopen(&mut self, declared: &'a Dlopen, level: u8) {
        let system = self.checker.system;
        let library = &declared.library;
        self.checker.ran.insert(DLOPEN);

        let opener = match system.format_at(&declared.by) {
            // The checks for macOS see to it.
            Some(Format::MachO(_)) => return,
            _ => system.open_binary(&declared.by),
        };
        let Some(opener) = opener else {
            let message =
                format!("is declared to open {library}, but is no program or library of the image");
            let finding =
                Finding::failure(DLOPEN, "missing-opener", &declared.by, message).about(library);
            self.checker.add(finding);
            return;
        };

        // The opener inherits search paths from the program that loads it.
        let root = self.first_root.get(opener.path).copied().unwrap_or(opener);
        let conditions = Conditions {
            level,
            ..user::conditions_for(self.checker, root.path)
        };
        let mut process = Process::start_under(system, root, conditions);
        if process.index_of(opener.path).is_none() {
            process.dlopen(ROOT, opener.path);
        }
        let opener_index = process.index_of(opener.path).unwrap_or(ROOT);

        let loaded_before = process.objects.len();
        match process.dlopen(opener_index, library) {
            Loaded::Object(opened) => {
                self.report_refused_dlopen(&process, declared, loaded_before);
                self.report_absent_symbols(&process, opener, opened, &declared.symbols);
            }
            Loaded::Failed => {
                // They are taken out, so that they are not reported again as needs.
                let failures = process.failures.extract_if(.., |it| it.name == library);
                for failure in failures.collect::<Vec<_>>() {
                    self.checker.add(not_loaded(&process, &failure, DLOPEN));
                }
            }
            Loaded::FromHost | Loaded::Unknown => {}
        }

        let loaded = process.objects.iter().map(|object| object.path);
        self.checker.loaded_by_payload.extend(loaded);
        self.note_loaded_at_start(&process);
        if root.elf.is_program {
            self.report(&process, Trial::Program);
        } else {
            self.report(&process, Trial::Plugin);
        }
    }

    /// The objects from the index `first_opened` on are those that the `dlopen` brought in.
    fn report_refused_dlopen(
        &mut self,
        process: &Process<'a>,
        declared: &Dlopen,
        first_opened: usize,
    ) {
        let objects: Vec<_> = process.objects.iter().collect();
        let (earlier, opened) = objects.split_at(first_opened);
        let Some(refusal) = process.dlopen_refusal(earlier, opened) else {
            return;
        };
        let message = format!(
            "opens {}, but {} {}",
            declared.library, refusal.path, refusal.why
        );
        let finding = Finding::failure(DLOPEN, "dlopen-refused", &declared.by, message)
            .about(refusal.kind)
            .about(refusal.path)
            .hint(refusal.hint);
        self.checker.add(finding.fails_if(refusal.is_certain));
    }

    fn report_absent_symbols(
        &mut self,
        process: &Process<'a>,
        opener: Binary,
        opened: usize,
        names: &[String],
    ) {
        let absent = symbols::absent_for_dlsym(process, opened, names);
        let pronoun = match absent.len() {
            0 => return,
            1 => "it",
            _ => "them",
        };
        let names = some_of(&absent);
        let library = process.objects[opened].path;
        let message = format!("looks up {names} in {library}, which does not define {pronoun}");
        let finding = Finding::failure(DLOPEN, "missing-symbols", opener.path, message)
            .about(library)
            .about_all(absent);
        self.checker.add(finding);
    }
}
