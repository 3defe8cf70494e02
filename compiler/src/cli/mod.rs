//! The command line, for the `qcc` binary and for yours.
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     qcc::cli::main(qcc::Compiler::new().with_backend(qcc::backend::Reference))
//! }
//! ```

mod bench;
mod calibrate;
mod compile;
mod demo;
mod eval;
mod flags;
mod generate;
mod inspect;
mod operators;
mod opt;
mod overlap;
mod print;
mod quantize;
mod report;
mod run;
#[cfg(unix)]
mod signals;
mod trace;
mod train;
mod words;

/// What the Python package shares with the command line, so that an option means the same in both.
#[doc(hidden)]
pub mod shared {
    pub use super::overlap::Files;
    pub use super::print::remark;
    pub use super::quantize::Printer;
    pub use super::trace::record as record_trace;
    pub use super::words::*;
    pub use crate::quantize::recipe::check_replaceable;
}

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::{Compiler, Progress};
use qcc_ir::diagnostic::{Error, Result};

const REFUSED: u8 = 1;
const BAD_USAGE: u8 = 2;

/// A quantizing compiler for neural networks
#[derive(Parser)]
#[command(name = "qcc", version, after_help = "Exit status: 0 done, 1 refused or a threshold missed, 2 bad usage.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Write a trace that Perfetto opens
    #[arg(long, global = true, value_name = "FILE.json", help_heading = "Messages")]
    trace: Option<PathBuf>,
    /// Show no progress bars and no warnings
    #[arg(short, long, global = true, help_heading = "Messages")]
    quiet: bool,
    #[arg(skip)]
    files: overlap::Files,
}

#[derive(Subcommand)]
enum Command {
    /// Quantize and evaluate a small built-in network
    Demo(demo::Demo),
    /// Turn a model into an integer one
    Quantize(Box<quantize::Quantize>),
    /// Save the statistics of some samples, to merge and quantize with later
    Calibrate(calibrate::Calibrate),
    /// Train with quantization in the loop, then quantize
    Train(train::Train),
    /// Write one self-contained file, or a back end's source
    Compile(compile::Compile),
    /// Run a model on one input or a data set
    Run(run::Run),
    /// Continue a text with a language model
    Generate(generate::Generate),
    /// Measure a model's latency
    Bench(bench::Bench),
    /// Measure quality, latency, memory and size, beside the float model
    Eval(eval::Eval),
    /// Write one HTML page about a quantized model
    Report(report::Report),
    /// Show what a model file holds
    Inspect(inspect::Inspect),
    /// Run named passes and print the IR
    Opt(opt::Opt),
    /// List the operators that qcc reads and has
    Operators,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Arguments {
    fn read(words: Vec<OsString>) -> Result<Self, clap::Error> {
        let matches = Self::command().try_get_matches_from(words)?;
        let mut arguments = Self::from_arg_matches(&matches)?;
        arguments.files = overlap::Files::of(&Self::command(), &matches);
        match &arguments.command {
            Command::Opt(command) => command.describe(&mut arguments.files),
            Command::Quantize(command) => command.describe(&mut arguments.files),
            Command::Train(command) => command.describe(&mut arguments.files),
            _ => {}
        }
        Ok(arguments)
    }

    fn run(self, compiler: Compiler) -> Result<()> {
        self.files.check()?;
        match self.trace {
            Some(path) => trace::record(&path, || self.command.run(compiler)),
            None => self.command.run(compiler),
        }
    }
}

impl Command {
    fn run(self, compiler: Compiler) -> Result<()> {
        match self {
            Self::Demo(command) => command.run(compiler),
            Self::Quantize(command) => command.run(compiler),
            Self::Calibrate(command) => command.run(compiler),
            Self::Train(command) => command.run(compiler),
            Self::Compile(command) => command.run(compiler),
            Self::Run(command) => command.run(compiler),
            Self::Generate(command) => command.run(compiler),
            Self::Bench(command) => command.run(compiler),
            Self::Eval(command) => command.run(compiler),
            Self::Report(command) => command.run(compiler),
            Self::Inspect(command) => command.run(compiler),
            Self::Opt(command) => command.run(compiler),
            Self::Operators => operators::run(&compiler),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "qcc", &mut script);
                print::result(String::from_utf8_lossy(&script))
            }
        }
    }
}

/// Runs the command that the process was given, with `compiler`'s back ends, passes and operators.
pub fn main(compiler: Compiler) -> ExitCode {
    run(compiler, std::env::args_os()).into()
}

/// Like [`main`], for these arguments, of which the first is the program's name. Returns the exit status.
///
/// It takes over the process's interrupt signals, to remove half-written files before the process ends.
pub fn run(compiler: Compiler, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    exit_status(compiler, arguments.into_iter().map(Into::into).collect())
}

/// Runs a command for a caller that is not a terminal. Returns what it would have printed, and how it ended.
///
/// Progress and warnings go where `compiler` sends them, and signals are left alone.
#[doc(hidden)]
pub fn capture(compiler: Compiler, arguments: Vec<OsString>) -> (String, Result<()>) {
    print::captured(|| {
        let usage = |usage: clap::Error| Error::options(usage.to_string().trim_start_matches("error: ").trim_end());
        let arguments = Arguments::read(arguments).map_err(usage)?;
        let compiler = if arguments.quiet { compiler.with_progress(Progress::default()) } else { compiler };
        arguments.run(compiler)
    })
}

fn exit_status(compiler: Compiler, arguments: Vec<OsString>) -> u8 {
    let arguments = match Arguments::read(arguments) {
        Ok(arguments) => arguments,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { BAD_USAGE } else { 0 };
        }
    };
    #[cfg(unix)]
    signals::install();
    let compiler = if arguments.quiet { compiler } else { compiler.with_progress(Progress::terminal()) };
    let Err(error) = arguments.run(compiler) else { return 0 };
    print::remark(format_args!("error: {error}"));
    REFUSED
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        Arguments::command().debug_assert();
    }
}
