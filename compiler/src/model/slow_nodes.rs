//! Warning of the nodes that the CPU has no kernel for, before the model is ever run.

use qcc_backend::{CompileOptions, legalize};
use qcc_ir::{Binding, Graph};

use super::roles::{InputRole, input_roles};
use crate::Compiler;
use crate::session::clean_up;

/// Without samples, free sizes are tried as these. Strided layers leave nothing of an image of one pixel.
const GUESSED_SIZES: [usize; 2] = [64, 1];

impl Compiler {
    /// Gives the warnings that running `graph` on the CPU would. If no sizes fit it, they wait for its first run.
    pub(crate) fn warn_of_slow_nodes(&self, graph: &Graph) {
        let remarks = GUESSED_SIZES.into_iter().find_map(|size| self.cpu_remarks(with_free_sizes(graph, size)?));
        remarks.into_iter().flatten().for_each(|remark| self.progress().warn(remark));
    }

    fn cpu_remarks(&self, sized: Graph) -> Option<Vec<String>> {
        let cpu = self.backend("cpu").ok()?;
        let graph = legalize(&**cpu, clean_up(sized, &cpu.rules()).ok()?).ok()?;
        Some(cpu.compile(&graph, &CompileOptions::default()).ok()?.remarks())
    }
}

/// The graph with 1 for each free first axis and `size` for the other free ones, if it takes those.
pub(crate) fn with_free_sizes(graph: &Graph, size: usize) -> Option<Graph> {
    let roles = input_roles(graph);
    let has_cache = roles.iter().any(|role| matches!(role, Some(InputRole::State(it)) if it.grows_along.is_some()));
    let shape = |(&input, role): (_, &Option<InputRole>)| {
        // A mask covers the cache and the new tokens.
        let size = if has_cache && *role == Some(InputRole::Mask) { 2 * size } else { size };
        let dims = graph.ty(input).shape.iter().enumerate();
        dims.map(|(axis, dim)| dim.fixed().unwrap_or(if axis == 0 { 1 } else { size })).collect()
    };
    let bindings: Vec<_> = graph.inputs().iter().zip(&roles).map(shape).map(Binding::Shape).collect();
    graph.specialised(&bindings).ok()
}
