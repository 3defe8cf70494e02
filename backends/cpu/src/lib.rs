//! The CPU back end of qcc.
//!
//! Compiling picks a kernel for each node and packs its weights. The result is a list of steps over one arena, so a
//! run allocates nothing but its outputs. A node that has no kernel runs by its reference evaluation, and the program's
//! remarks say so.

mod context;
mod executor;
mod plan;
mod step;
mod steps;
mod weights;

use std::sync::Arc;

use qcc_backend::{Backend, CompileOptions, Error, Program};
use qcc_ir::Graph;
pub use qcc_kernels::{InstructionSet, Isa, IsaError};

/// Runs models on this machine's processor. Programs compiled by one `Cpu`, or its clones, share packed weights.
#[derive(Clone, Debug)]
pub struct Cpu {
    isa: Isa,
    weights: Arc<weights::WeightCache>,
}

impl Cpu {
    /// A back end that uses the kernels of `isa`. Integer results do not depend on it.
    pub fn new(isa: Isa) -> Self {
        Self { isa, weights: Arc::default() }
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

    fn compile(&self, graph: &Graph, options: &CompileOptions) -> Result<Arc<dyn Program>, Error> {
        plan::compile(&context::Context::new(graph, self.isa, &self.weights), options.threads)
    }
}
