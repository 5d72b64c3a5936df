//! Drives the built `llama-server`: alone, against llama.cpp, and behind the front with real
//! clients.

mod contract;
mod front;
#[cfg(target_os = "linux")]
mod gpus;
mod llama_cpp;
mod models;
mod peers;
mod start_up;
mod support;
