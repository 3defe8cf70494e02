//! Giving a simulated graph integer inputs and outputs.

use qcc_ir::ops::{Dequantize, Input, Quantize};
use qcc_ir::{ElemType, Error, Granularity, Graph, Grid, OpError, Storage, Use, Values};

use super::flow;

/// The graph with each float input and output that has a grid taken as bytes of this sign. Lowering then fuses the
/// conversions away.
pub(super) fn with_integer_edges(graph: &Graph, signed: bool) -> Result<Graph, Error> {
    let mut new = graph.rebuilt(|new, id, operands| {
        let (value, ty) = (id.value(), graph[id].ty());
        let rounded_to =
            |place| if let Use::Operand(reader, 0) = place { flow::rounds_to(graph, reader) } else { None };
        let is_float_input = graph[id].is::<Input>() && ty.elem == ElemType::F32;
        let Some(grid) = is_float_input.then(|| graph.uses(value).into_iter().find_map(rounded_to)).flatten() else {
            return new.copy_node(graph, id, operands);
        };
        let name = graph.value_name(value);
        let input = new.add_input(name, ty.with_elem(as_bytes(grid, signed).map_err(|cause| cause.at(name))?))?;
        Ok(Values::from_elem(new.add(&format!("{name}.real"), Dequantize, &[input])?, 1))
    })?;
    for (index, output) in new.outputs().to_vec().into_iter().enumerate() {
        if let Some(grid) = flow::upstream_grid(&new, output.value).filter(|_| new.ty(output.value).elem.is_float()) {
            let grid = as_bytes(grid, signed).map_err(|cause| cause.at(&output.name))?;
            let bytes = new.add_as(&output.name, Quantize, &[output.value], grid)?;
            new.set_use(Use::Output(index), bytes);
        }
    }
    Ok(new)
}

fn as_bytes(grid: &Grid, signed: bool) -> Result<Grid, OpError> {
    if grid.storage().bits() <= 8 {
        return grid.with_sign(signed);
    }
    Grid::covering(
        if signed { Storage::I8 } else { Storage::U8 },
        Granularity::Tensor,
        &[grid.range()],
        grid.zero_point() == 0,
    )
}
