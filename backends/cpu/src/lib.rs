//! The CPU back end of qcc.
//!
//! Compiling picks a kernel for each node, once, on shapes that may be symbolic. A run at new sizes only works out each
//! step's shapes and strides. Steps write to buffers that an executor keeps, so a run allocates nothing but its outputs.
//! A node that has no kernel runs by its reference evaluation, and the program's remarks say so.

mod context;
mod executor;
mod plan;
mod remarks;
mod sizes;
mod step;
mod steps;
mod weights;

use std::sync::Arc;

use qcc_backend::{Backend, CompileOptions, Error, Program};
use qcc_ir::Graph;
use qcc_ir::ops::ConvTranspose;
use qcc_ir::settings::{GroupLimit, Rules};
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

    /// An integer transposed convolution runs as a plain one, whose channels are then spread over the pixels.
    fn prepare(&self, mut graph: Graph) -> Result<Graph, Error> {
        for id in graph.live_order() {
            let is_integer = graph[id].operand(0).is_some_and(|x| graph.ty(x).elem.is_quantized());
            if (graph[id].is::<ConvTranspose>() && is_integer || graph[id].op().is_deferred())
                && let Some(values) = graph[id].shared_op().expand(&mut graph, id)?
            {
                graph.results(id).into_iter().zip(values).try_for_each(|(old, new)| graph.replace(old, new))?;
            }
        }
        graph.remove_dead();
        Ok(graph)
    }

    // AVX2's limit is preferred on every host, so that a model does not depend on where it was quantized.
    fn rules(&self) -> Rules {
        let mut rules = Rules::default();
        rules.preferred_limits = vec![GroupLimit::FOURS];
        rules.fuses_residuals = true;
        rules.winograd_pixels = Some(64);
        rules
    }

    fn takes_open_shapes(&self) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, options: &CompileOptions) -> Result<Arc<dyn Program>, Error> {
        self.weights.forget_unused();
        let plan = plan::Plan::new(context::Analysis::new(graph.clone(), self.clone(), Arc::default()))?;
        Ok(Arc::new(executor::CpuProgram { plan, threads: options.threads }))
    }
}
