//! What a measurement was taken on.

use std::fmt;

use serde::Serialize;

/// The program and the hardware behind a measurement.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Machine {
    /// qcc's version.
    pub qcc_version: &'static str,
    /// The operating system.
    pub os: &'static str,
    /// The processor's name, or else its architecture.
    pub cpu: String,
    /// The back end.
    pub backend: String,
    /// The instruction set of the CPU's kernels.
    pub isa: String,
    /// The threads that one inference used.
    pub threads: usize,
}

impl Machine {
    pub(crate) fn new(backend: &str, isa: &str, threads: usize) -> Self {
        let cpu = system_fact("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.into());
        let (qcc_version, os) = (env!("CARGO_PKG_VERSION"), std::env::consts::OS);
        Self { qcc_version, os, cpu, backend: backend.into(), isa: isa.into(), threads }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { backend, isa, threads, cpu, .. } = self;
        let isa = if backend == "cpu" { format!(" ({isa})") } else { String::new() };
        write!(f, "{backend} back end{isa}, {threads} thread{}, on {cpu}", if *threads == 1 { "" } else { "s" })
    }
}

/// The most memory that this process has held, on systems that tell.
pub(crate) fn peak_memory_bytes() -> Option<u64> {
    Some(system_fact("/proc/self/status", "VmHWM")?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

fn system_fact(file: &str, key: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == key)?;
    Some(value.trim().to_owned())
}
