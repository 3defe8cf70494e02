//! `integer-forms`.

use qcc_ir::ops::{Binary, BinaryKind, Unary, UnaryKind};
use qcc_ir::{ElemType, Granularity, Graph, Grid, NewNode, NodeId, Storage, Tensor};

use super::flow;
use crate::{Match, Patch, Rewrite, Skip};

/// Respells the float nodes that have an integer form under another name.
///
/// With `implies_grids`, the operand of a rounded leaky relu also gets a 16-bit grid, which needs no samples.
pub fn integer_forms(implies_grids: bool) -> Rewrite {
    let pass = Rewrite::new("integer-forms", respell).described("Respells divisions by constants, and squares");
    if implies_grids { pass.or(imply_grid) } else { pass }
}

fn respell(graph: &Graph, id: NodeId) -> Result<Patch, Skip> {
    let (binary, [x, constant]) = graph.matches::<Binary, 2>(id)?;
    let (constant, name) = (graph.matches_constant(constant)?, graph[id].name().to_owned());
    if *constant.elem() != ElemType::F32 || !matches!(binary.kind, BinaryKind::Div | BinaryKind::Pow) {
        return Err(Skip::NoMatch);
    }
    let reciprocals: Vec<_> = constant.to_f32().iter().map(|divisor| divisor.recip()).collect();
    if binary.kind == BinaryKind::Div && reciprocals.iter().all(|factor| factor.is_normal()) {
        let (factors, product) =
            (Tensor::from_vec(constant.shape(), reciprocals), Binary::MUL.with_clamp(binary.clamp));
        let build = move |graph: &mut Graph| {
            let factors = graph.add_constant(&name, factors);
            graph.add(&name, product, &[x, factors])
        };
        return Ok(Patch::build(build).keeping_name_of(id));
    }
    let squares = binary.kind == BinaryKind::Pow && *constant.to_f32() == [2.0] && binary.clamp.is_none();
    let square = NewNode::new(&name, Unary::new(UnaryKind::Square), [x]);
    (squares && constant.rank() <= graph.ty(x).rank()).then(|| Patch::replace(id, square)).ok_or(Skip::NoMatch)
}

/// Training tools treat a layer and its leaky relu as one, and round only what comes out. Whatever lies outside the
/// range that maps onto that grid is clipped afterwards anyway.
fn imply_grid(graph: &Graph, id: NodeId) -> Result<Patch, Skip> {
    let (unary, [x]) = graph.matches::<Unary, 1>(id)?;
    let is_leaky = unary.kind == UnaryKind::LeakyRelu && (0.01..=1.0).contains(&unary.alpha);
    let result = graph.only_reader(id.value()).and_then(|reader| flow::rounds_to(graph, reader));
    let result = result.filter(|grid| is_leaky && grid.is_per_tensor() && grid.storage().bits() <= 8);
    let (min, max) = result.filter(|_| flow::upstream_grid(graph, x).is_none()).ok_or(Skip::NoMatch)?.range();
    let grid = Grid::covering(Storage::I16, Granularity::Tensor, &[(min / unary.alpha, max)], false)?;
    let build = move |graph: &mut Graph| {
        let rounded = graph.add(&format!("{}.fq", graph.value_name(x)), flow::fake_quant(grid, false), &[x])?;
        Ok(graph.insert(graph[id].with_operands([rounded]))?.value())
    };
    Ok(Patch::build(build).noting("its operand's grid follows from its result's"))
}
