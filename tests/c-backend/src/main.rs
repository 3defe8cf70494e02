//! qcc's whole command line, with `--target c` and `--backend c`.

fn main() -> std::process::ExitCode {
    qcc::cli::main(qcc::Compiler::new().with_backend(qcc_c_backend::CBackend))
}
