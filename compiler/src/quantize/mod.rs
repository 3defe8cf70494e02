//! Quantizing a model. [`stages`] has the order of the work.

mod bodies;
mod check;
mod half_edges;
mod job;
mod mode;
mod options;
mod profile;
mod provenance;
pub(crate) mod recipe;
mod repair;
mod sampler;
pub(crate) mod stages;
mod target;
mod work;

pub use check::Check;
use job::Goal;
pub use job::Job;
pub use mode::Mode;
pub use options::{QuantizeOptions, Repair};
pub use profile::Profile;
pub(crate) use provenance::{LayerCounts, REMARKS_KEY};
use qcc_ir::diagnostic::Result;
use qcc_ir::settings::Recipe;
use qcc_passes::Remark;
pub(crate) use recipe::check_replaceable;
pub use recipe::{read_recipe, write_recipe};
pub use stages::Stage;

use crate::{Compiler, Model};

/// What [`Compiler::quantize`] made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Quantized {
    /// The quantized model.
    pub model: Model,
    /// What each pass did or declined, and why.
    pub remarks: Vec<Remark>,
    /// The recipe that was used: the one given, and what was raised to reach a quality.
    pub recipe: Recipe,
    /// The mode that it got. This is [`Mode::Auto`] only if the samples chose layer by layer.
    pub mode: Mode,
    /// How close it is to its source. Without samples, nothing is checked.
    pub check: Option<Check>,
    /// Absent in the static mode.
    pub(crate) layers: Option<LayerCounts>,
    pub(crate) stopped_after: Option<String>,
}

impl Compiler {
    /// Quantizes a float, simulated or integer model. Ranges that it already has are kept.
    ///
    /// ```no_run
    /// use qcc::{Compiler, Dataset, Model, QuantizeOptions};
    ///
    /// let options = QuantizeOptions::default().calibration(Dataset::open("calib.npz")?);
    /// Compiler::new().quantize(Model::load("float.onnx")?, &options)?.model.save("int8.qir")?;
    /// # Ok::<(), qcc::Error>(())
    /// ```
    pub fn quantize(&self, model: Model, options: &QuantizeOptions) -> Result<Quantized> {
        Job::run(self, model, options, Goal::Integers, |job, graph| job.finish(graph))
    }

    /// Like [`quantize`](Self::quantize), but leaves out lowering: the result computes in float between fake-quants.
    pub fn simulate(&self, model: Model, options: &QuantizeOptions) -> Result<Quantized> {
        Job::run(self, model, options, Goal::Simulation, |job, graph| job.finish(graph))
    }

    /// Runs the options' samples through `model`, and returns statistics that merge with those of other samples.
    pub fn calibrate(&self, model: Model, options: &QuantizeOptions) -> Result<Profile> {
        Job::run(self, model, options, Goal::Profile, |job, mut graph| {
            job.advance_to(&stages::INSERT_FAKE_QUANT, &mut graph)?;
            Profile::measure(job, graph)
        })
    }

    /// Calls `train` with a job that it takes through the stages itself.
    pub(crate) fn quantize_for_training<T: Send>(
        &self,
        model: Model,
        options: &QuantizeOptions,
        train: impl FnOnce(&mut Job<'_>, qcc_ir::Graph) -> Result<T> + Send,
    ) -> Result<T> {
        Job::run(self, model, options, Goal::Training, train)
    }
}
