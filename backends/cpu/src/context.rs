//! What the code that picks a kernel may ask.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use qcc_ir::ops::Input;
use qcc_ir::{Dim, Error, Graph, NodeId, OperatorKey, Tensor, Value, Values, evaluate_node};
use qcc_kernels::Isa;

use crate::Cpu;
use crate::remarks::Remarks;
use crate::weights::{Layout, Origin};

/// The longest chain of nodes on constants that is computed while compiling, as `transpose(dequantize(weights))` is.
const FOLD_DEPTH: usize = 4;

/// Weights that are packed when they are first asked for.
type Packed = Arc<OnceLock<Option<Arc<dyn Any + Send + Sync>>>>;

/// A graph, and what is worked out about it once.
pub(crate) struct Analysis {
    graph: Graph,
    pub cpu: Cpu,
    /// Shared with the plans within this one.
    pub remarks: Arc<Remarks>,
    /// The live nodes, producers before their readers.
    pub order: Vec<NodeId>,
    /// How many values come before each node's.
    positions: HashMap<NodeId, usize>,
    /// For each node that needs no input, how many nodes lie between it and its constants.
    constant_depths: HashMap<NodeId, usize>,
    packed: Mutex<HashMap<(Values, Layout, TypeId), Packed>>,
}

impl Analysis {
    pub fn new(graph: Graph, cpu: Cpu, remarks: Arc<Remarks>) -> Self {
        let order = graph.live_order();
        let mut positions = HashMap::with_capacity(order.len());
        let mut constant_depths = HashMap::<_, usize>::new();
        let mut value_count = 0;
        for &id in &order {
            let node = &graph[id];
            positions.insert(id, value_count);
            value_count += node.types().len();
            let has_bodies = !node.op().bodies().is_empty();
            if node.is::<Input>() || has_bodies || node.types().iter().any(|ty| ty.element_count().is_none()) {
                continue;
            }
            let deeper = |depth: usize, value: Value| Some(depth.max(constant_depths.get(&value.node())? + 1));
            let is_known = node.types().len() == 1 && graph.known(id.value()).is_some();
            let depth = if is_known { Some(0) } else { node.present_operands().try_fold(0, deeper) };
            if let Some(depth) = depth.filter(|&depth| depth <= FOLD_DEPTH) {
                constant_depths.insert(id, depth);
            }
        }
        Self { graph, cpu, remarks, order, positions, constant_depths, packed: Mutex::default() }
    }

    pub fn context(&self) -> Context<'_> {
        Context { graph: &self.graph, isa: self.cpu.isa, analysis: self }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    /// Its shapes may be symbolic.
    pub graph: &'a Graph,
    pub isa: Isa,
    pub analysis: &'a Analysis,
}

impl Context<'_> {
    pub fn fixed_shape(&self, value: Value) -> Option<Vec<usize>> {
        self.graph.ty(value).fixed_shape()
    }

    pub fn fixed_len(&self, value: Value) -> Option<usize> {
        self.graph.ty(value).element_count()
    }

    /// The size of the last axis, if there is one and it is fixed.
    pub fn row_len(&self, value: Value) -> Option<usize> {
        self.graph.ty(value).shape.last()?.fixed()
    }

    /// Whether an operand or a result of the node has a size that is not fixed.
    pub fn is_open(&self, node: NodeId) -> bool {
        self.graph[node].present_operands().chain(self.graph.results(node)).any(|value| self.fixed_len(value).is_none())
    }

    /// Whether two values have equally many elements, or have free sizes in the same places and so most likely will.
    pub fn are_alike(&self, a: Value, b: Value) -> bool {
        if let Some((a, b)) = self.fixed_len(a).zip(self.fixed_len(b)) {
            return a == b;
        }
        let [a, b] = [a, b].map(|value| self.graph.ty(value).shape.iter().map(Dim::fixed));
        a.eq(b)
    }

    pub fn has_no_empty_tensor(&self, node: NodeId) -> bool {
        self.graph[node].present_operands().chain(self.graph.results(node)).all(|x| self.fixed_len(x) != Some(0))
    }

    /// Where the node comes in an order that has producers before their readers.
    pub fn position(&self, node: NodeId) -> usize {
        self.analysis.positions[&node]
    }

    /// The value's place among all the values, in that order.
    pub fn number(&self, value: Value) -> usize {
        self.position(value.node()) + value.index()
    }

    /// Whether `value` is a constant, or is computed from constants alone.
    pub fn is_constant(&self, value: Value) -> bool {
        self.analysis.constant_depths.contains_key(&value.node())
    }

    /// The tensor, if the value [is constant](Self::is_constant).
    pub fn constant(&self, value: Value) -> Option<Tensor> {
        self.is_constant(value).then(|| self.fold(value).ok()).flatten()
    }

    /// Computes a value that [is constant](Self::is_constant).
    pub fn fold(&self, value: Value) -> Result<Tensor, Error> {
        if let Some(tensor) = self.graph.known(value) {
            return Ok(tensor.clone());
        }
        let node = &self.graph[value.node()];
        let operands = node.operands().iter().map(|slot| slot.map(|operand| self.fold(operand)).transpose());
        let operands = operands.collect::<Result<Vec<_>, _>>()?;
        let operands: Vec<_> = operands.iter().map(Option::as_ref).collect();
        Ok(evaluate_node(node, &operands, self.graph.rounding())?.swap_remove(value.index()))
    }

    /// What `pack` makes of the constant `values`, or made for other sizes or programs. `None` if one of them is not constant.
    pub fn packed<T: Any + Send + Sync>(
        &self,
        values: &[Value],
        layout: Layout,
        pack: impl FnOnce(&[Tensor]) -> T,
    ) -> Option<Arc<T>> {
        let mut all = self.analysis.packed.lock().unwrap_or_else(PoisonError::into_inner);
        let packed = all.entry((values.into(), layout, TypeId::of::<T>())).or_default().clone();
        drop(all);
        packed.get_or_init(|| Some(self.shared(values, layout, pack)?)).clone()?.downcast().ok()
    }

    fn shared<T: Any + Send + Sync>(
        &self,
        values: &[Value],
        layout: Layout,
        pack: impl FnOnce(&[Tensor]) -> T,
    ) -> Option<Arc<T>> {
        let mut sources = Vec::new();
        let mut origins = Vec::new();
        let mut pending = values.to_vec();
        while let Some(value) = pending.pop() {
            let node = self.is_constant(value).then(|| &self.graph[value.node()])?;
            let ty = self.graph.ty(value).clone();
            if let Some(tensor) = self.graph.constant(value) {
                origins.push(Origin::Stored { ty, address: tensor.bytes().as_ptr().addr() });
                sources.push(tensor.clone());
            } else {
                origins.push(Origin::Computed { ty, op: OperatorKey(node.shared_op()), result: value.index() });
            }
            pending.extend(node.present_operands());
        }
        let tensors = || values.iter().map(|&value| self.constant(value)).collect::<Option<Vec<_>>>();
        let packing = || {
            let _span = tracing::debug_span!("pack").entered();
            Some(pack(&tensors()?))
        };
        self.analysis.cpu.weights.get_or_pack(sources, origins, layout, packing)
    }
}

#[cfg(test)]
mod tests {
    use qcc_ir::Binding;

    use super::*;

    #[test]
    fn programs_for_different_shapes_share_packed_weights() {
        let text =
            "qir 1\n%x = input : f32[n,2]\n%w = const : f32[2,2] = seeded(1)\n%y = matmul(%x, %w)\noutput y = %y";
        let (general, cpu): (Graph, _) = (text.parse().unwrap(), Cpu::default());
        let packed = |rows: usize, transpose_b: bool| {
            let layout = Layout::FloatMatMul { transpose_b };
            let graph = general.specialised(&[Binding::Shape(vec![rows, 2])]).unwrap();
            let weights = graph[graph.outputs()[0].value.node()].operand(1).unwrap();
            Analysis::new(graph, cpu.clone(), Arc::default()).context().packed(&[weights], layout, |_| rows).unwrap()
        };
        let first = packed(1, false);
        assert_eq!([*packed(2, false), *packed(3, true)], [1, 3]);
        drop(first);
        assert_eq!(*packed(4, false), 4);
    }
}
