//! `qcc compile`.

use std::path::PathBuf;

use super::flags::{BackendFlags, ModelFlags, StateFlags};
use super::print;
use crate::Compiler;
use crate::text::byte_size;
use qcc_formats::Format;
use qcc_formats::files::check_writable;
use qcc_ir::diagnostic::{Error, Result};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("result").args(["output", "emit"]).required(true))]
pub(super) struct Compile {
    #[command(flatten)]
    model: ModelFlags,
    /// Write one self-contained file, which runs on any machine
    #[arg(short, long, value_name = "OUT.qcm")]
    output: Option<PathBuf>,
    /// Write the back end's generated source into this folder
    #[arg(long, value_name = "DIR", requires = "backend")]
    emit: Option<PathBuf>,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    backend: BackendFlags,
}

impl Compile {
    pub fn run(self, compiler: Compiler) -> Result<()> {
        let (compiler, options) = self.backend.apply(compiler)?;
        if let Some(path) = &self.output {
            if Format::of(path).ok() != Some(Format::Qcm) {
                return Err(Error::options("the name must end in .qcm")
                    .with_help("`qcc opt -o` writes the other formats")
                    .in_file(path));
            }
            check_writable(path)?;
        }
        let session = compiler.session(&self.state.on_model(self.model.load(&compiler)?)?, &options)?;
        let written = match self.output {
            Some(path) => session.save(&path).map(|()| vec![path])?,
            None => session.emit(self.emit.unwrap_or_default())?,
        };
        if options.is_on_cpu() {
            compiler.warn_of_slow_nodes(session.model().graph());
        }
        let line = |path: &PathBuf| {
            format!("wrote {} ({})\n", path.display(), byte_size(path.metadata().map_or(0, |file| file.len())))
        };
        print::result(written.iter().map(line).collect::<String>())
    }
}
