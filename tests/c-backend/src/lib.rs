//! An example back end for an imagined chip with no floating point, which has only signed bytes, zero points of 0 and
//! shifts. It writes one C file that needs no library and keeps its tensors in a static arena.
//!
//! ```sh
//! qcc-c quantize model.onnx --calib images.npz --target c --io int8 -o model.qir
//! qcc-c compile model.qir --backend c --emit out
//! ```

mod calls;
mod source;

use std::sync::Arc;

use qcc::backend::{Backend, CompileOptions, EmittedFile, Error, Program};
use qcc::ir::settings::Rules;
use qcc::ir::{Graph, NodeId, Rounding};

/// The back end called `c`.
#[derive(Clone, Copy, Debug)]
pub struct CBackend;

impl Backend for CBackend {
    fn name(&self) -> &str {
        "c"
    }

    fn rules(&self) -> Rules {
        let mut rules = Rules::default();
        (rules.weight_bits, rules.activation_bits) = (vec![8], vec![8]);
        (rules.symmetric_weights, rules.symmetric_activations) = (true, true);
        rules.signed_activations = Some(true);
        rules.power_of_two_scales = true;
        rules.rounding = Rounding::Shift;
        rules.integer_only = true;
        rules
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        calls::call(graph, node).map(drop).map_err(|reason| reason.to_string())
    }

    fn compile(&self, graph: &Graph, _: &CompileOptions) -> Result<Arc<dyn Program>, Error> {
        Ok(Arc::new(Source(source::write(graph)?)))
    }
}

/// A program that only writes a file.
struct Source(String);

impl Program for Source {
    fn files(&self) -> Vec<EmittedFile> {
        vec![EmittedFile::new("model.c", self.0.clone())]
    }
}
