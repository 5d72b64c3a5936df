//! The program that a Cargo or Go project makes.

use super::setting;

#[derive(Clone, Copy)]
pub(super) enum Tool {
    Cargo,
    Go,
}

pub(super) struct Program {
    pub name: String,
    pub tool: Tool,
    /// The lines of its step's table.
    pub settings: String,
    /// Patterns for the files that only its tool reads.
    pub sources: Vec<String>,
    /// The files of other kinds that it embeds.
    pub embedded: Vec<Embedded>,
}

/// A pattern, in the folder of the package that embeds its matches.
pub(super) struct Embedded {
    pub folder: String,
    pub pattern: String,
}

impl Tool {
    /// Its command, which is also the name of its kind of step.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cargo => "cargo",
            Self::Go => "go",
        }
    }
}

impl Program {
    /// The recipe of a payload that builds it in the step `step`, and puts it at `to`.
    pub fn payload(&self, step: &str, to: &str) -> String {
        let output = match self.tool {
            Tool::Cargo => &self.name,
            Tool::Go => step,
        };
        let mut recipe = format!("[{}.{step}]\n{}", self.tool.name(), self.settings);
        recipe += "\n[[files]]\n";
        recipe += &setting("step", step);
        recipe += &setting("from", output);
        recipe += &setting("to", to);
        recipe
    }
}
