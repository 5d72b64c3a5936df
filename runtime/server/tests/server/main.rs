//! Drives the built `llama-server`: alone, against llama.cpp, and behind the front against
//! Ollama and with real clients.

mod actor;
mod batching;
mod contract;
mod front;
#[cfg(target_os = "linux")]
mod gpus;
mod llama_cpp;
mod models;
mod ollama;
mod peers;
mod schemas;
mod start_up;
mod store;
mod support;
