//! `qcc run`.

use std::path::PathBuf;
use std::time::Duration;

use super::flags::{BackendFlags, DataFlags, ModelFlags, StateFlags};
use crate::data::{ResultWriter, take_rows};
use crate::{Compiler, NpzWriter, Samples, Session, read_inputs};
use qcc_ir::diagnostic::Result;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["input", "data"]).required(true))]
pub(super) struct Run {
    #[command(flatten)]
    model: ModelFlags,
    /// One inference: an array for each input, in its shape
    #[arg(long, value_name = "X.npz")]
    input: Option<PathBuf>,
    /// A data set; the samples' outputs are joined along axis 0 or, if they cannot be, each written to a file
    #[arg(long, value_name = "DATA")]
    data: Option<PathBuf>,
    /// Where to write an array for each output; with --data, a name that ends in / gets a file for each sample
    #[arg(short, long, value_name = "OUT.npz")]
    output: PathBuf,
    /// Write every intermediate tensor as well, under the name that `qcc opt` shows
    #[arg(long)]
    dump_all: bool,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    backend: BackendFlags,
    #[command(flatten)]
    reading: DataFlags,
}

impl Run {
    pub fn run(self, compiler: Compiler) -> Result<()> {
        let (compiler, options) = self.backend.apply(compiler)?;
        let open = || {
            let model = self.state.on_model(self.model.load(&compiler)?)?;
            compiler.session(&if self.dump_all { model.with_all_outputs() } else { model }, &options)
        };
        if let Some(data) = &self.data {
            let mut writer = ResultWriter::create(&self.output, data, compiler.progress())?;
            let session = open()?;
            let samples = self.state.on_data(self.reading.open(data)?).samples(session.inputs())?.allow_non_finite();
            samples.warnings().iter().for_each(|warning| compiler.progress().warn(warning));
            run_all(&session, &samples, &mut writer)?;
            return writer.finish();
        }
        let mut writer = NpzWriter::create(&self.output)?;
        let session = open()?;
        let inputs = read_inputs(self.input.unwrap_or_default(), session.inputs())?;
        for (port, tensor) in session.outputs().iter().zip(session.run(&inputs)?) {
            writer.insert(&port.name, &tensor)?;
        }
        if tracing::enabled!(tracing::Level::INFO) {
            session.profile(&inputs, Duration::ZERO)?;
        }
        writer.finish()
    }
}

fn run_all(session: &Session, samples: &Samples, writer: &mut ResultWriter) -> Result<()> {
    let ports = session.outputs();
    session.run_all(samples, |index, outputs| {
        let (rows, batch) = samples.rows(index)?;
        let mut named = Vec::new();
        for (port, tensor) in ports.iter().zip(outputs) {
            let is_filled_up = rows < batch && tensor.shape().first() == Some(&batch);
            named.push((port.name.as_str(), if is_filled_up { take_rows(&tensor, 0..rows)? } else { tensor }));
        }
        writer.add(named)
    })
}
