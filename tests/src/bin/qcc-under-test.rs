//! The `qcc` command again, because Cargo builds a binary only for the tests of its own package.

fn main() -> std::process::ExitCode {
    qcc::cli::main(qcc::Compiler::new())
}
