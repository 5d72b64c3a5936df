//! Enough of a Dockerfile to tell what its native stages copy from the project.

use dunnage_store::path;

/// A stage that mentions one of these builds more than the front.
const NATIVE_TOOLS: [&str; 13] = [
    "bazel", "c++", "cc", "clang", "clang++", "cmake", "g++", "gcc", "hipcc", "make", "meson",
    "ninja", "nvcc",
];

/// How to know the front's stages.
pub(super) struct Front<'a> {
    /// `go` or `cargo`.
    pub tool: &'a str,
    /// What its file may be called.
    pub names: Vec<&'a str>,
}

/// A path or a pattern of the build context that a native stage copies or mounts.
pub(super) struct Copied {
    pub source: String,
    /// The stage could compile sources in the front's language.
    pub has_front_tool: bool,
}

#[derive(Default)]
struct Stage {
    name: Option<String>,
    /// The stage or image after `FROM`.
    parent: String,
    /// What it takes from the build context.
    sources: Vec<String>,
    /// The stage and the path of what it takes from others.
    taken: Vec<(String, String)>,
    /// The words of its `RUN` lines.
    words: Vec<String>,
}

pub(super) fn is_dockerfile(name: &str) -> bool {
    let name = path::file_name(name).to_lowercase();
    let mut parts = name.split('.');
    parts.any(|part| matches!(part, "dockerfile" | "containerfile"))
}

pub(super) fn copied_by_native_stages(text: &str, front: Option<&Front>) -> Vec<Copied> {
    let stages = stages(text);
    let mut copied = Vec::new();
    for (number, stage) in stages.iter().enumerate() {
        if front.is_some_and(|front| serves_only(front, &stages, number)) {
            continue;
        }
        for source in &stage.sources {
            copied.push(Copied {
                source: with_wildcards_for_variables(source),
                has_front_tool: front.is_some_and(|front| stage.mentions(front.tool)),
            });
        }
    }
    copied
}

/// Whether a stage runs the front's tool and no native one, and later stages use it for the front
/// alone. When in doubt, a stage is native.
fn serves_only(front: &Front, stages: &[Stage], number: usize) -> bool {
    let stage = &stages[number];
    if !stage.mentions(front.tool) || NATIVE_TOOLS.iter().any(|tool| stage.mentions(tool)) {
        return false;
    }

    let is_this = |name: &str| stage.name.as_deref() == Some(name) || name == number.to_string();
    for (later_number, later) in stages.iter().enumerate().skip(number + 1) {
        if is_this(&later.parent) && !serves_only(front, stages, later_number) {
            return false;
        }
        for (from, file) in &later.taken {
            if is_this(from) && !front.names.contains(&path::file_name(file)) {
                return false;
            }
        }
    }
    true
}

fn stages(text: &str) -> Vec<Stage> {
    let mut stages: Vec<Stage> = Vec::new();
    for instruction in instructions(text) {
        let (keyword, rest) = first_word(&instruction);
        let (options, rest) = leading_options(rest);
        match (keyword.to_uppercase().as_str(), stages.last_mut()) {
            ("FROM", _) => stages.push(Stage::from_line(rest)),
            ("COPY" | "ADD", Some(stage)) => stage.add_copy(&options, rest),
            ("RUN", Some(stage)) => stage.add_run(&options, rest),
            _ => {}
        }
    }
    stages
}

impl Stage {
    /// `PARENT` or `PARENT AS NAME`.
    fn from_line(line: &str) -> Self {
        let mut words = line.split_whitespace().map(str::to_lowercase);
        Self {
            parent: words.next().unwrap_or_default(),
            name: words.nth(1),
            ..Self::default()
        }
    }

    fn add_copy(&mut self, options: &[&str], arguments: &str) {
        let mut paths: Vec<String> = serde_json::from_str(arguments).unwrap_or_else(|_| {
            let words = arguments.split_whitespace();
            words.map(|word| word.trim_matches('"').into()).collect()
        });
        let _destination = paths.pop();

        let from = options.iter().find_map(|it| it.strip_prefix("--from="));
        for source in paths {
            self.add_source(from, source);
        }
    }

    fn add_run(&mut self, options: &[&str], script: &str) {
        for mount in options.iter().filter_map(|it| it.strip_prefix("--mount=")) {
            let field = |key: &str| mount.split(',').find_map(|it| it.strip_prefix(key));
            if field("type=").is_none_or(|kind| kind == "bind") {
                let source = field("source=").or(field("src=")).unwrap_or(".");
                self.add_source(field("from="), source.into());
            }
        }

        let is_separator = |c: char| c.is_whitespace() || "\"',;&|()[]".contains(c);
        let words = script.split(is_separator).map(path::file_name);
        self.words.extend(words.map(str::to_owned));
    }

    fn add_source(&mut self, from: Option<&str>, source: String) {
        match from {
            Some(stage) => self.taken.push((stage.to_lowercase(), source)),
            None => self.sources.push(source),
        }
    }

    fn mentions(&self, program: &str) -> bool {
        self.words.iter().any(|word| word == program)
    }
}

/// Each instruction on one line, with its here-document and without comments.
fn instructions(text: &str) -> Vec<String> {
    let mut instructions = Vec::new();
    let mut instruction = String::new();
    let mut lines = text.lines().map(str::trim);
    while let Some(line) = lines.next() {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        if let Some(start) = line.strip_suffix('\\') {
            instruction.extend([start, " "]);
            continue;
        }

        instruction += line;
        if let Some(end) = here_document_end(&instruction) {
            for line in lines.by_ref().take_while(|line| *line != end) {
                instruction.extend([" ", line]);
            }
        }
        instructions.push(std::mem::take(&mut instruction));
    }
    instructions
}

fn here_document_end(instruction: &str) -> Option<String> {
    let mut words = instruction.split_whitespace();
    let marker = words.find_map(|word| word.strip_prefix("<<"))?;
    let end = marker.trim_matches(['-', '"', '\'']);
    end.starts_with(char::is_alphabetic).then(|| end.into())
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

fn leading_options(mut text: &str) -> (Vec<&str>, &str) {
    let mut options = Vec::new();
    while text.starts_with("--") {
        let (option, rest) = first_word(text);
        options.push(option);
        text = rest;
    }
    (options, text)
}

/// A build argument may have any value, so a part of a path that holds one becomes `*`.
fn with_wildcards_for_variables(source: &str) -> String {
    let parts = path::names(source).map(|part| if part.contains('$') { "*" } else { part });
    parts.collect::<Vec<_>>().join("/")
}
