//! Takes the thinking off the start of an answer. As in Ollama, white space after either tag is
//! dropped.

use super::{Parts, Thinking, take_before};

#[derive(Clone, Copy)]
enum Stage {
    BeforeOpening,
    AfterOpening,
    Thinking,
    AfterClosing,
    Answering,
}

pub struct ThinkingReader {
    tags: Thinking,
    stage: Stage,
    /// Text that may turn out to be a tag.
    held: String,
}

impl ThinkingReader {
    pub fn new(tags: Thinking) -> Self {
        let stage = if tags.is_open {
            Stage::AfterOpening
        } else {
            Stage::BeforeOpening
        };
        Self {
            tags,
            stage,
            held: String::new(),
        }
    }

    pub fn push(&mut self, text: &str, is_last: bool, parts: &mut Parts) {
        self.held += text;
        while let Some(next) = self.read_stage(is_last, parts) {
            self.stage = next;
        }
    }

    /// Returns the next stage, or `None` if this one needs more text.
    fn read_stage(&mut self, is_last: bool, parts: &mut Parts) -> Option<Stage> {
        match self.stage {
            Stage::BeforeOpening => {
                let start = self.held.trim_start();
                if let Some(rest) = start.strip_prefix(&self.tags.opening) {
                    self.held = rest.to_owned();
                    return Some(Stage::AfterOpening);
                }
                let may_still_open = !is_last && self.tags.opening.starts_with(start);
                (!may_still_open).then_some(Stage::Answering)
            }
            Stage::AfterOpening => self.skip_white_space(Stage::Thinking),
            Stage::Thinking => {
                let closing = std::slice::from_ref(&self.tags.closing);
                parts.thinking += &take_before(&mut self.held, closing, is_last);
                self.held = self.held.strip_prefix(&self.tags.closing)?.to_owned();
                Some(Stage::AfterClosing)
            }
            Stage::AfterClosing => self.skip_white_space(Stage::Answering),
            Stage::Answering => {
                parts.content = std::mem::take(&mut self.held);
                None
            }
        }
    }

    fn skip_white_space(&mut self, next: Stage) -> Option<Stage> {
        self.held = self.held.trim_start().to_owned();
        (!self.held.is_empty()).then_some(next)
    }
}
