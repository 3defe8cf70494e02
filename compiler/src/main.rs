//! The `qcc` command.

fn main() -> std::process::ExitCode {
    qcc::cli::main(qcc::Compiler::new())
}
