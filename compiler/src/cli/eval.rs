//! `qcc eval`.

use std::path::PathBuf;
use std::time::Duration;

use super::flags::{BackendFlags, DataFlags, ModelFlags, StateFlags};
use super::print;
use super::words::{parse_bytes, parse_points, parse_seconds};
use crate::{Compiler, Dataset, EvalOptions, Model};
use qcc_ir::diagnostic::Result;

#[derive(clap::Args)]
pub(super) struct Eval {
    #[command(flatten)]
    test: TestFlags,
    /// The model to compare with, usually the float one
    #[arg(long, value_name = "FLOAT_MODEL", display_order = 0)]
    against: Option<PathBuf>,
    /// Score these outputs, which another runtime or a board made from DATA
    #[arg(long, value_name = "Y.npz", display_order = 0)]
    outputs: Option<PathBuf>,
    /// Print JSON
    #[arg(long, display_order = 0)]
    json: bool,
}

/// What `eval` and `report` share.
#[derive(clap::Args)]
pub(super) struct TestFlags {
    #[command(flatten)]
    model: ModelFlags,
    /// The test samples, with labels if there are any
    #[arg(long, value_name = "DATA", display_order = 0)]
    data: PathBuf,
    /// How long to time each model for
    #[arg(long, value_name = "S", default_value = "1", value_parser = parse_seconds)]
    seconds: Duration,
    /// Add this to each label: 1 for a model whose class 0 is the background
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true, help_heading = "Data")]
    label_offset: i32,
    /// The most that top-1 may fall by
    #[arg(long, value_name = "POINTS", allow_negative_numbers = true, value_parser = parse_points, help_heading = "Thresholds")]
    max_drop: Option<f64>,
    /// The lowest SQNR that an output may have
    #[arg(long, value_name = "DB", allow_negative_numbers = true, help_heading = "Thresholds")]
    min_sqnr: Option<f64>,
    /// The longest that the median latency may be
    #[arg(long, value_name = "MS", help_heading = "Thresholds")]
    max_ms: Option<f64>,
    /// The largest that the model may be, as in 500000, 512KiB or 12MB
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, help_heading = "Thresholds")]
    max_bytes: Option<u64>,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    backend: BackendFlags,
    #[command(flatten)]
    reading: DataFlags,
}

impl TestFlags {
    pub fn open(
        &self,
        compiler: Compiler,
        against: Option<&PathBuf>,
    ) -> Result<(Compiler, Model, Dataset, EvalOptions)> {
        let (compiler, session) = self.backend.apply(compiler)?;
        let options =
            EvalOptions::default().session(session).timing(self.seconds).label_offset(self.label_offset.into());
        let options =
            options.max_drop(self.max_drop).min_sqnr(self.min_sqnr).max_ms(self.max_ms).max_bytes(self.max_bytes);
        let (model, data) =
            (self.state.on_model(self.model.load(&compiler)?)?, self.state.on_data(self.reading.open(&self.data)?));
        let against = against.map(|path| compiler.load(path, &self.model.options.options())).transpose()?;
        Ok((compiler, model, data, against.into_iter().fold(options, EvalOptions::against)))
    }
}

impl Eval {
    pub fn run(self, compiler: Compiler) -> Result<()> {
        let (compiler, model, data, options) = self.test.open(compiler, self.against.as_ref())?;
        let options = self.outputs.map(Dataset::open).transpose()?.into_iter().fold(options, EvalOptions::outputs);
        let evaluation = compiler.evaluate(&model, &data, &options)?;
        if self.json { print::json(&evaluation) } else { print::result(&evaluation) }?;
        evaluation.check()
    }
}
