//! The command line: llama-server's, plus modes that measure.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args, Parser};
use engine::Shape;
use gguf::Gguf;
use log::LevelFilter;

const DEFAULT_CONTEXT: usize = 4096;

/// One token of prompt, and one of answer.
const MIN_CONTEXT: usize = 2;

const MODES_HEADING: &str = "Instead of serving";

/// llama.cpp's short flags of several letters, which clap cannot read, and their long forms.
const MULTI_LETTER_FLAGS: [(&str, &str); 11] = [
    ("-np", "--parallel"),
    ("-ub", "--ubatch-size"),
    ("-ngl", "--n-gpu-layers"),
    ("-dev", "--device"),
    ("-mg", "--main-gpu"),
    ("-sm", "--split-mode"),
    ("-fa", "--flash-attn"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-lv", "--log-verbosity"),
    ("-tb", "--threads-batch"),
];

/// Serves a GGUF model over HTTP, as llama.cpp's server does.
#[derive(Parser)]
#[command(name = "llama-server", version, args_override_self = true)]
#[command(group = ArgGroup::new("mode").args(["list_devices", "check", "self_test", "bench", "perplexity"]))]
pub struct Flags {
    /// The GGUF file
    #[arg(short, long, value_name = "FILE")]
    #[arg(required_unless_present_any = ["list_devices", "self_test", "verbose"])]
    pub model: Option<PathBuf>,
    /// The model's name in replies [default: the file's name]
    #[arg(short, long)]
    pub alias: Option<String>,
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    #[arg(long, default_value_t = 8080)]
    pub port: u16,
    /// Context in tokens; 0 is the model's own [default: 4096, or the model's if that is less]
    #[arg(short, long, value_name = "N")]
    pub ctx_size: Option<usize>,
    /// (-np) Requests that are answered at once. Each gets this share of --ctx-size
    #[arg(long, value_name = "N", default_value = "1")]
    pub parallel: NonZeroUsize,
    /// When an answer fills the context, forget older tokens and go on
    #[arg(long, overrides_with = "no_context_shift")]
    pub context_shift: bool,
    /// End the answer there. This is the default
    #[arg(long)]
    no_context_shift: bool,
    /// The first tokens of the prompt, which a shift never forgets; -1 is all of them
    #[arg(
        long,
        value_name = "N",
        default_value_t = 0,
        allow_negative_numbers = true
    )]
    pub keep: i64,
    /// Requests running or waiting before more are refused
    #[arg(long, value_name = "N", default_value_t = 512)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub max_queue: u16,
    /// Prompt tokens evaluated at once, if less than --ubatch-size
    #[arg(short, long, value_name = "N", default_value = "2048")]
    batch_size: NonZeroUsize,
    /// (-ub) Prompt tokens evaluated at once
    #[arg(long, value_name = "N", default_value = "512")]
    ubatch_size: NonZeroUsize,
    /// CPU threads [default: the cores available]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true)]
    threads: Option<i16>,
    /// (-ngl) auto: a GPU if there is one; 0: the CPU; all, or at least the model's layers: a
    /// GPU or an error
    #[arg(long, alias = "gpu-layers", value_name = "N", default_value = "auto")]
    #[arg(value_parser = GpuLayers::parse, allow_negative_numbers = true)]
    pub n_gpu_layers: GpuLayers,
    /// (-dev) A name from --list-devices, or none for the CPU
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,
    /// (-mg) A GPU's number, from 0: CUDA1 is 1
    #[arg(long, value_name = "INDEX", conflicts_with = "device")]
    pub main_gpu: Option<usize>,
    /// Jinja source, or chatml, to use instead of the model's chat template
    #[arg(long, value_name = "TEMPLATE")]
    pub chat_template: Option<String>,
    /// (-lv) 1: errors, 2: warnings, 3: information, 5: debugging
    #[arg(long, value_name = "N", default_value_t = 3)]
    log_verbosity: u8,
    /// Describe each GPU at the start, and log everything
    #[arg(short, long)]
    pub verbose: bool,

    /// List the GPUs, and say why an installed back end has none
    #[arg(long, help_heading = MODES_HEADING)]
    pub list_devices: bool,
    /// Check that the model could load on an empty device, without loading it
    #[arg(long, help_heading = MODES_HEADING)]
    pub check: bool,
    /// Compare every GPU kernel, and with --model its logits, with the CPU. Exits 0 passed, 1
    /// failed, 77 no GPU
    #[arg(long, help_heading = MODES_HEADING)]
    pub self_test: bool,
    /// Measure speed as llama-bench does
    #[arg(long, help_heading = MODES_HEADING)]
    pub bench: bool,
    /// Measure perplexity on a text as llama-perplexity does, in chunks of --ctx-size
    /// [default: 512]
    #[arg(long, value_name = "FILE", help_heading = MODES_HEADING)]
    pub perplexity: Option<PathBuf>,
    #[command(flatten)]
    pub workload: Workload,
    #[command(flatten)]
    compatibility: Compatibility,
}

#[derive(Args)]
#[command(next_help_heading = "With --bench")]
pub struct Workload {
    /// Tokens of the prompt test; 0 skips it
    #[arg(
        short = 'p',
        long,
        value_name = "N",
        default_value_t = 512,
        requires = "bench"
    )]
    pub n_prompt: u32,
    /// Tokens of the decode test; 0 skips it
    #[arg(
        short = 'n',
        long,
        value_name = "N",
        default_value_t = 128,
        requires = "bench"
    )]
    pub n_gen: u32,
    /// Tokens already in the context
    #[arg(
        short = 'd',
        long,
        value_name = "N",
        default_value_t = 0,
        requires = "bench"
    )]
    pub n_depth: u32,
    #[arg(short, long, value_name = "N", default_value = "5", requires = "bench")]
    pub repetitions: NonZeroUsize,
}

#[derive(Args)]
#[command(next_help_heading = "Accepted for llama-server's callers, with no effect")]
struct Compatibility {
    /// Requests with images are refused
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    cache_ram: Option<i64>,
    #[arg(long, value_parser = ["f16"])]
    cache_type_k: Option<String>,
    #[arg(long, value_parser = ["f16"])]
    cache_type_v: Option<String>,
    #[arg(long, value_name = "MODE", num_args = 0..=1)]
    flash_attn: Option<Option<String>>,
    #[arg(long, value_parser = ["none", "layer"])]
    split_mode: Option<String>,
    #[arg(long, value_name = "MODE")]
    load_mode: Option<String>,
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    threads_batch: Option<i32>,
    // The other switches that have no effect are aliases of this one.
    #[arg(long, visible_aliases = [
        "offline",
        "jinja",
        "no-jinja",
        "no-mmap",
        "no-warmup",
        "no-mmproj-offload",
        "kv-unified",
        "direct-io",
        "no-log-prefix",
        "no-log-timestamps",
    ])]
    no_webui: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum GpuLayers {
    Auto,
    Count(usize),
}

impl GpuLayers {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "auto" | "-1" => Ok(Self::Auto),
            "all" | "-2" => Ok(Self::Count(usize::MAX)),
            _ => text
                .parse()
                .map(Self::Count)
                .map_err(|_| "expected a number, auto or all"),
        }
    }
}

fn expand_multi_letter_flag(word: OsString) -> OsString {
    match MULTI_LETTER_FLAGS.iter().find(|(short, _)| word == *short) {
        Some((_, long)) => long.into(),
        None => word,
    }
}

impl Flags {
    pub fn from_command_line() -> Self {
        Self::parse_from(std::env::args_os().map(expand_multi_letter_flag))
    }

    pub fn log_level(&self) -> LevelFilter {
        match self.log_verbosity {
            _ if self.verbose => LevelFilter::Debug,
            0 | 1 => LevelFilter::Error,
            2 => LevelFilter::Warn,
            3 | 4 => LevelFilter::Info,
            _ => LevelFilter::Debug,
        }
    }

    pub fn open_model(&self) -> Result<Gguf> {
        let path = self.model.as_ref().context("name a model with --model")?;
        Ok(Gguf::open(path)?)
    }

    pub fn model_name(&self) -> String {
        if let Some(alias) = &self.alias {
            return alias.clone();
        }
        let file_name = self.model.as_ref().and_then(|path| path.file_name());
        file_name.unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The context of one request.
    pub fn context(&self, shape: &Shape) -> Result<usize> {
        let context = match self.ctx_size {
            None => DEFAULT_CONTEXT.min(shape.trained_context),
            Some(0) => shape.trained_context,
            Some(total) => total / self.parallel,
        };
        ensure!(
            context >= MIN_CONTEXT,
            "a context of {context} tokens leaves no room for an answer; raise --ctx-size"
        );
        if context > shape.trained_context {
            log::warn!(
                "the model was trained for {} tokens, less than the context of {context}",
                shape.trained_context
            );
        }
        Ok(context)
    }

    pub fn batch(&self) -> usize {
        self.batch_size.min(self.ubatch_size).get()
    }

    pub fn threads(&self) -> usize {
        match self.threads {
            Some(count @ 1..) => count as usize,
            _ => std::thread::available_parallelism().map_or(1, NonZeroUsize::get),
        }
    }
}
