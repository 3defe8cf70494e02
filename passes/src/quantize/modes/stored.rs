//! Weights and embedding tables that are stored small and widened to float where they are read.

use ndarray::ArrayView2;
use qcc_ir::ops::{Binary, Cast, Dequantize, Extent, Gather, Reshape};
use qcc_ir::{DType, ElemType, Error, Granularity, Graph, Grid, NodeId, OpError, OperandRole, Tensor, Value};

use super::rounding::{BLOCK, Format, LARGEST_HALF};

/// A narrower table more likely holds coordinates or codes than embeddings.
const LEAST_TABLE_WIDTH: usize = 16;

/// Smaller tables, such as those of positions, are read at every token and save little by having fewer than 8 bits.
const LEAST_NARROWED_ROWS: usize = 1024;

/// The node's constant `f32` weights: their slots, and the axis of their output channels.
pub(super) fn weight_slots(graph: &Graph, id: NodeId) -> Vec<(usize, usize)> {
    let slot = |(slot, operand): (usize, &Option<Value>)| {
        let tensor =
            graph.constant((*operand)?).filter(|tensor| *tensor.elem() == ElemType::F32 && !tensor.is_empty())?;
        let OperandRole::Weight { axis } = graph[id].op().operand_role(slot, &tensor.ty()) else { return None };
        (tensor.rank() >= 2).then_some((slot, axis.unwrap_or(0)))
    };
    graph[id].operands().iter().enumerate().filter_map(slot).collect()
}

/// The table and the ids, if the node is an embedding lookup.
pub(super) fn lookup(graph: &Graph, id: NodeId) -> Option<[Value; 2]> {
    let node = Some(&graph[id]).filter(|node| node.op_as() == Some(&Gather::new(0)))?;
    let table = graph.constant(node.operand(0)?).filter(|table| *table.elem() == ElemType::F32)?;
    matches!(table.shape(), &[rows, width] if rows > 0 && width >= LEAST_TABLE_WIDTH)
        .then_some([node.operand(0)?, node.operand(1)?])
}

/// The format for a table with weights of `bits`.
pub(super) fn table_format(table: &Tensor, bits: u8, is_symmetric: bool) -> Format {
    let narrows = table.shape()[0] >= LEAST_NARROWED_ROWS && table.shape()[1].is_multiple_of(BLOCK);
    Format::for_width(if narrows { bits } else { bits.max(8) }, is_symmetric)
}

/// The tensor in half-size floats, unless a value is too large for them.
pub(super) fn halved(tensor: &Tensor) -> Option<Tensor> {
    tensor.to_f32().iter().all(|x| x.abs() <= LARGEST_HALF).then(|| tensor.converted(DType::F16).ok())?
}

/// `tensor` with a scale for each index along `axis`, or for each block of its last axis if `format` says so.
pub(super) fn quantized(tensor: &Tensor, axis: usize, format: Format) -> Result<Tensor, OpError> {
    let (last, values) = (tensor.rank() - 1, tensor.to_f32());
    let matrix = |values, len: usize| ArrayView2::from_shape((tensor.len() / len, len), values).expect("whole rows");
    let regridded = |rounded: Tensor, shape: &[usize], granularity| {
        let grid = rounded.elem().grid().expect("it was quantized").with_granularity(granularity)?;
        rounded.with_elem(DType::I8)?.reshaped(shape)?.with_elem(grid)
    };
    if format.in_blocks && axis != last && tensor.shape()[last] >= BLOCK / 2 {
        let rounded = format.round(matrix(&values, tensor.shape()[last]), None)?.into_tensor()?;
        return regridded(rounded, tensor.shape(), Granularity::Block { axis: last, size: BLOCK });
    }
    let mut perm: Vec<_> = (0..=last).collect();
    perm.swap(0, axis);
    let (turned, format) = (tensor.transposed(&perm)?, Format::per_row(format.bits, None));
    let rounded = format.round(matrix(turned.as_slice()?, tensor.len() / tensor.shape()[axis]), None)?.into_tensor()?;
    regridded(rounded, turned.shape(), Granularity::Axis(0))?.transposed(&perm)
}

/// Adds `stored` as floats.
pub(super) fn widened(graph: &mut Graph, name: &str, stored: Value) -> Result<Value, Error> {
    match graph.ty(stored).elem.is_quantized() {
        true => graph.add(name, Dequantize, &[stored]),
        false => graph.add_as(name, Cast, &[stored], ElemType::F32),
    }
}

/// Whether [`looked_up`] can read a matrix that was rounded for a layer.
pub(super) fn can_be_looked_up(format: Format, matrix: &Tensor) -> bool {
    !format.in_blocks || matrix.shape()[1].is_multiple_of(BLOCK)
}

/// Adds a lookup in `table` that widens only the rows that it picks. Their grids are looked up beside them.
///
/// The constants have the bytes that the table has in a file, where a layer that reads it can then share them.
pub(super) fn looked_up(graph: &mut Graph, name: &str, table: &Tensor, ids: Value) -> Result<Value, Error> {
    let mut pick = |tensor: Result<Tensor, OpError>| {
        let tensor = tensor.map_err(|cause| cause.at(name))?;
        let is_wide = *tensor.elem() == ElemType::F32;
        let table = graph.add_constant(name, tensor);
        let rows = graph.add(name, Gather::new(0), &[table, ids])?;
        if is_wide { Ok(rows) } else { widened(graph, name, rows) }
    };
    let Some(grid) = table.elem().grid() else { return pick(Ok(table.clone())) };
    let (rows, width) = (table.shape()[0], table.shape()[1]);
    let blocks = grid.scales().len() / rows;
    let shape = |last: usize| if blocks == 1 { vec![rows, last] } else { vec![rows, blocks, last] };
    let unit = Grid::per_tensor(grid.storage(), 1.0, 0).map_err(|cause| cause.at(name))?;

    let mut steps = pick(table.with_elem(unit.clone()).and_then(|codes| codes.reshaped(&shape(width / blocks))))?;
    let scales = Tensor::from_vec(&shape(1), grid.scales().to_vec());
    let halves = halved(&scales).filter(|halves| halves.to_f32() == grid.scales());
    let scales = pick(Ok(halves.unwrap_or(scales)))?;
    if grid.zero_points().iter().any(|&point| point != 0) {
        let points = grid.zero_points().iter().map(|&point| point as i8).collect();
        let zero_points = pick(Tensor::from_vec(&shape(1), points).with_elem(unit))?;
        steps = graph.add(name, Binary::SUB, &[steps, zero_points])?;
    }
    let values = graph.add(name, Binary::MUL, &[steps, scales])?;
    if blocks == 1 {
        return Ok(values);
    }
    let shape = (0..graph.ty(ids).rank()).map(Extent::Axis).chain([Extent::Fixed(width)]);
    graph.add(name, Reshape::new(shape), &[values])
}
