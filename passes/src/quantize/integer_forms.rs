//! `integer-forms`.

use qcc_ir::ops::{Binary, BinaryKind, Unary, UnaryKind};
use qcc_ir::{ElemType, Graph, NewNode, NodeId, Tensor};

use crate::{Match, Patch, Rewrite, Skip};

/// Respells the float nodes that have an integer form under another name.
pub fn integer_forms() -> Rewrite {
    Rewrite::new("integer-forms", respell).described("Respells divisions by constants, and squares")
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
