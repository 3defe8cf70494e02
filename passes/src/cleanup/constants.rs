//! Constants as files store them, bare or behind a conversion, and moving their elements at compile time.

use qcc_ir::ops::{Cast, Dequantize, FakeQuant};
use qcc_ir::{Dim, Error, Granularity, Graph, Grid, NewNode, NodeId, OpError, Storage, Tensor, TensorType, Value};

use crate::Skip;

/// A change of layout.
#[derive(Clone, Debug)]
pub(super) enum Move {
    Reshape(Vec<usize>),
    Transpose(Vec<usize>),
}

fn moved_type(ty: TensorType, moves: &[Move]) -> Result<TensorType, OpError> {
    moves.iter().try_fold(ty, |ty, step| match step {
        Move::Reshape(shape) => ty.reshaped(shape.iter().map(Dim::from).collect()),
        Move::Transpose(perm) => ty.transposed(perm),
    })
}

/// The constant that `value` is, or is a dequantize, fake-quant or cast of.
pub(super) fn stored_constant(graph: &Graph, value: Value) -> Option<Value> {
    let node = &graph[value.node()];
    let converts = node.is::<Dequantize>() || node.is::<FakeQuant>() || node.is::<Cast>();
    let stored = if converts { node.operand(0)? } else { value };
    graph.constant(stored).map(|_| stored)
}

/// The fake-quant that does to a moved tensor what `op` does to one of type `ty`.
pub(super) fn moved_fake_quant(op: &FakeQuant, ty: &TensorType, moves: &[Move]) -> Result<FakeQuant, OpError> {
    let follow = |grid: Grid| Ok::<_, OpError>(moved_type(ty.with_elem(grid), moves)?.elem.grid().cloned());
    let mut moved = op.clone();
    if let Some(grid) = &op.grid {
        moved.grid = follow(grid.clone())?;
    } else if let Some(axis) = op.axis {
        // Any grid along that axis shows where the axis goes.
        let marker = follow(Grid::new(Storage::I8, Granularity::Axis(axis), vec![1.0], vec![0])?)?;
        if let Some(Granularity::Axis(axis)) = marker.map(|grid| grid.granularity()) {
            moved.axis = Some(axis);
        }
    }
    Ok(moved)
}

/// A [`stored_constant`] in another layout, which is not yet in the graph.
pub(super) struct MovedConstant {
    name: String,
    tensor: Tensor,
    conversion: Option<(NodeId, Option<FakeQuant>)>,
}

impl MovedConstant {
    pub fn new(graph: &Graph, value: Value, moves: &[Move]) -> Result<Self, Skip> {
        let stored = stored_constant(graph, value).ok_or(Skip::NoMatch)?;
        let tensor =
            moves.iter().try_fold(graph.constant(stored).ok_or(Skip::NoMatch)?.clone(), |tensor, step| match step {
                Move::Reshape(shape) => tensor.reshaped(shape),
                Move::Transpose(perm) => tensor.transposed(perm),
            })?;
        let fake_quant = graph.producer(value).map(|op| moved_fake_quant(op, graph.ty(value), moves)).transpose()?;
        let conversion = (stored != value).then_some((value.node(), fake_quant));
        Ok(Self { name: graph.value_name(stored).to_owned(), tensor, conversion })
    }

    pub fn add_to(self, graph: &mut Graph) -> Result<Value, Error> {
        let constant = graph.add_constant(&self.name, self.tensor);
        let Some((node, fake_quant)) = self.conversion else { return Ok(constant) };
        let copy = fake_quant.into_iter().fold(super::with_first_operand(graph, node, constant), NewNode::with_op);
        Ok(graph.insert(copy)?.value())
    }
}
