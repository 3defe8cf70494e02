//! The CPU back end of qcc.
//!
//! Compiling picks a kernel for each node, once, on shapes that may be symbolic. A run at new sizes only works out each
//! step's shapes and strides. Steps write to buffers that an executor keeps, so a run allocates nothing but its outputs.
//! A node that has no kernel runs by its reference evaluation, and the program's remarks say so.

mod context;
mod executor;
mod plan;
mod prepare;
mod remarks;
mod sizes;
mod step;
mod steps;
mod weights;

use std::sync::Arc;

use qcc_backend::{Backend, CompileOptions, Error, Program};
use qcc_ir::Graph;
use qcc_ir::settings::{GroupLimit, Rules};
pub use qcc_kernels::{InstructionSet, Isa, IsaError};

/// Runs models on this machine's processor. Programs compiled by one `Cpu`, or its clones, share packed weights.
#[derive(Clone, Debug)]
pub struct Cpu {
    isa: Isa,
    weights: Arc<weights::WeightCache>,
    spares_memory: bool,
}

impl Cpu {
    /// A back end that uses the kernels of `isa`. Integer results do not depend on it.
    pub fn new(isa: Isa) -> Self {
        Self { isa, weights: Arc::default(), spares_memory: false }
    }
}

/// Uses the fastest instruction set that this CPU has.
impl Default for Cpu {
    fn default() -> Self {
        Self::new(Isa::best())
    }
}

impl Backend for Cpu {
    fn name(&self) -> &str {
        "cpu"
    }

    fn prepare(&self, graph: Graph) -> Result<Graph, Error> {
        Ok(prepare::prepare(graph)?)
    }

    // AVX2's limit is preferred on every host, so that a model does not depend on where it was quantized.
    fn rules(&self) -> Rules {
        let mut rules = Rules::default();
        rules.preferred_limits = vec![GroupLimit::FOURS];
        rules.short_depthwise_sums = true;
        rules.fuses_residuals = true;
        rules.winograd_pixels = Some(64);
        rules
    }

    fn takes_open_shapes(&self) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, options: &CompileOptions) -> Result<Arc<dyn Program>, Error> {
        self.weights.forget_unused();
        let cpu = Self { spares_memory: options.spares_memory, ..self.clone() };
        let plan = plan::Plan::new(context::Analysis::new(graph.clone(), cpu, Arc::default()))?;
        Ok(Arc::new(executor::CpuProgram { plan, threads: options.threads }))
    }
}
