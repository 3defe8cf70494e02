//! From a graph with free dimensions to a program, for all inputs or for particular ones.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use qcc_backend::{Backend, CompileOptions, Program, legalize};
use qcc_ir::ops::ShapeOf;
use qcc_ir::settings::Rules;
use qcc_ir::{Binding, Graph, NodeId, OperandRole, Tensor, TensorType, Value};
use qcc_passes::Pipeline;
use qcc_passes::quantize::Lower;

use crate::model::SharedSizes;
use qcc_ir::diagnostic::{Error, Result, quoted};

/// An input with more elements than this is data, even if a shape depends on it.
const MAX_DECIDING_ELEMENTS: usize = 64;

pub(crate) struct Compiled {
    pub program: Arc<dyn Program>,
    pub threads: usize,
    inputs: Vec<(TensorType, Binding)>,
    shared: SharedSizes,
}

pub(crate) fn clean_up(graph: Graph, rules: &Rules) -> Result<Graph> {
    graph.verify()?;
    Ok(Pipeline::cleanup_for(rules).with(Lower::conversions_only()).apply(graph)?)
}

impl Compiled {
    /// One program for inputs of every size, from a back end that takes open shapes.
    pub fn general(graph: &Graph, backend: &Arc<dyn Backend>, options: &CompileOptions) -> Result<Self> {
        let _span = tracing::info_span!("compile", name = %backend.name()).entered();
        let inputs = graph.inputs().iter().map(|&input| (graph.ty(input).clone(), Binding::Free)).collect();
        let program = backend.compile(&legalize(&**backend, graph.clone())?, options)?;
        Ok(Self { program, threads: options.threads, inputs, shared: SharedSizes::of(graph) })
    }

    /// A program for inputs like these.
    pub fn new(general: &Graph, backend: &Arc<dyn Backend>, inputs: &[Tensor], threads: usize) -> Result<Self> {
        check_shapes(general, inputs)?;
        let (graph, bindings) = specialise(general, inputs)?;
        Self::bound(general, graph, bindings, backend, inputs, threads)
    }

    /// A program for inputs of these shapes, whatever their values.
    pub fn for_shapes(general: &Graph, backend: &Arc<dyn Backend>, inputs: &[Tensor], threads: usize) -> Result<Self> {
        let bindings: Vec<_> = inputs.iter().map(|input| Binding::Shape(input.shape().into())).collect();
        Self::bound(general, general.specialised(&bindings)?, bindings, backend, inputs, threads)
    }

    /// `graph` is `general` with these bindings.
    fn bound(
        general: &Graph,
        mut graph: Graph,
        bindings: Vec<Binding>,
        backend: &Arc<dyn Backend>,
        inputs: &[Tensor],
        threads: usize,
    ) -> Result<Self> {
        let _span = tracing::info_span!("compile", name = %backend.name()).entered();
        let is_same = |(&input, binding): (&Value, &Binding)| {
            matches!(binding, Binding::Shape(_)) && general.ty(input).fixed_shape().is_some()
        };
        if !general.inputs().iter().zip(&bindings).all(is_same) {
            graph = clean_up(graph, &backend.rules())?;
        }
        let graph = legalize(&**backend, graph)?;
        let program = backend.compile(&graph, &CompileOptions::default().with_threads(threads))?;
        let inputs = inputs.iter().map(|input| input.ty()).zip(bindings).collect();
        Ok(Self { program, threads, inputs, shared: SharedSizes::default() })
    }

    pub fn takes(&self, inputs: &[Tensor]) -> bool {
        self.inputs.len() == inputs.len() && self.takes_last(inputs) && self.shared.broken_by(inputs).is_none()
    }

    /// Whether `inputs` fit the last inputs, which are those after any state.
    pub fn takes_last(&self, inputs: &[Tensor]) -> bool {
        let fits = |((ty, binding), given): (&(TensorType, Binding), &Tensor)| match binding {
            Binding::Value(value) => value == given,
            _ => {
                let mut sizes = ty.shape.iter().zip(given.shape());
                ty.elem == *given.elem()
                    && ty.rank() == given.rank()
                    && sizes.all(|(dim, &size)| dim.fixed().is_none_or(|own| own == size))
            }
        };
        self.inputs.iter().rev().zip(inputs.iter().rev()).all(fits)
    }

    /// The first input whose value this program was made for.
    pub fn first_bound_value(&self) -> Option<usize> {
        self.inputs.iter().position(|(_, binding)| matches!(binding, Binding::Value(_)))
    }
}

/// The bytes of the weights, and of the most tensors that are alive at once, for inputs like these.
pub(super) fn memory_bytes(general: &Graph, inputs: &[Tensor]) -> Result<u64> {
    check_shapes(general, inputs)?;
    let (graph, _) = specialise(general, inputs)?;
    let graph = graph.flattened()?;
    let order = graph.live_order();
    let size =
        |value: Value| (graph.ty(value).element_count().unwrap_or(0) * graph.ty(value).elem.dtype().size()) as u64;
    let is_weight = |id: &NodeId| graph.constant(id.value()).is_some();
    let mut last_reader = HashMap::new();
    order.iter().for_each(|&id| last_reader.extend(graph[id].present_operands().map(|operand| (operand, id))));
    last_reader.retain(|value, _| !graph.is_output(*value) && !is_weight(&value.node()));
    let (mut alive, mut peak) = (0, 0);
    for &id in order.iter().filter(|id| !is_weight(id)) {
        alive += graph.results(id).into_iter().map(size).sum::<u64>();
        peak = alive.max(peak);
        for operand in graph[id].present_operands() {
            if last_reader.get(&operand) == Some(&id) {
                last_reader.remove(&operand);
                alive -= size(operand);
            }
        }
    }
    Ok(peak + order.iter().filter(|id| is_weight(id)).map(|id| size(id.value())).sum::<u64>())
}

pub(super) fn check_shapes(graph: &Graph, inputs: &[Tensor]) -> Result<()> {
    let mut pairs = graph.inputs().iter().zip(inputs);
    let Some((&input, given)) = pairs.find(|(input, given)| !graph.ty(**input).is_compatible(&given.ty())) else {
        return Ok(());
    };
    let (name, wanted, given) =
        (quoted(graph.value_name(input)), graph.ty(input).shape_text(), given.ty().shape_text());
    Err(Error::data(format!("an array has the shape {given}, but input {name} takes {wanted}")))
}

/// Binds every input's shape, and the values of those that decide a shape.
fn specialise(general: &Graph, inputs: &[Tensor]) -> Result<(Graph, Vec<Binding>)> {
    let mut bindings: Vec<_> = inputs.iter().map(|input| Binding::Shape(input.shape().into())).collect();
    loop {
        let graph = general.specialised(&bindings)?;
        let deciding = values_that_decide_shapes(&graph);
        let mut settled = true;
        for ((value, binding), input) in graph.inputs().iter().zip(&mut bindings).zip(inputs) {
            if deciding.contains(value) {
                (*binding, settled) = (Binding::Value(input.clone()), false);
            }
        }
        if settled {
            return Ok((graph, bindings));
        }
    }
}

fn values_that_decide_shapes(graph: &Graph) -> HashSet<Value> {
    let is_small = |value: &Value| graph.ty(*value).element_count().is_some_and(|count| count <= MAX_DECIDING_ELEMENTS);
    let mut deciding = HashSet::new();
    for id in graph.live_order().into_iter().rev().filter(|&id| !graph[id].is::<ShapeOf>()) {
        let node = &graph[id];
        let is_open = node.types().iter().any(|ty| ty.element_count().is_none());
        let decides = graph.results(id).iter().any(|value| deciding.contains(value));
        for (slot, operand) in node.operands().iter().enumerate() {
            let Some(operand) = operand.filter(is_small) else { continue };
            let ty = graph.ty(operand);
            if decides || (is_open && (ty.rank() == 0 || node.op().operand_role(slot, ty) == OperandRole::Index)) {
                deciding.insert(operand);
            }
        }
    }
    deciding
}
