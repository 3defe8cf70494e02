//! `quantize_rows`.

use super::{Binary, BinaryKind, Cast, Clip, Reduce, ReduceKind, Unary, UnaryKind};
use crate::{
    Attributes, Call, Clamp, DType, ElemType, Error, Graph, NodeId, OpError, Operator, Signature, Tensor, Tensors,
    Types, Values, ensure,
};

/// Quantizes each row of the last axis on a grid found at run time: the finest that holds the row and zero.
///
/// The results are `u8` codes, and an `f32` scale and an `i32` zero point for each row, with a last axis of 1.
/// `scale = max((high − low) / 255, 2⁻¹²⁶)`; with `r = 1 / scale`, `zero = round(−low · r)` and
/// `code = clamp(round(x · r) + zero)`, ties to even. NaN sets no range, and goes to the zero point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantizeRows;

impl Attributes for QuantizeRows {}

impl Operator for QuantizeRows {
    fn name(&self) -> &'static str {
        "quantize_rows"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        ensure!(x.elem == ElemType::F32 && x.rank() > 0, "its operand should be rows of f32, but is {}", x.summary());
        let per_row = x.with_shape(x.shape[..x.rank() - 1].iter().cloned().chain([1.into()]));
        Ok(vec![x.with_elem(DType::U8), per_row.clone(), per_row.with_elem(DType::I32)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let (values, (&width, outer)) = (x.to_f32(), x.shape().split_last().unwrap_or((&1, &[])));
        let (mut codes, mut scales, mut zero_points) = (Vec::with_capacity(x.len()), Vec::new(), Vec::new());
        for row in (0..outer.iter().product()).map(|row: usize| &values[row * width..][..width]) {
            let (low, high) = row.iter().fold((0.0f32, 0.0f32), |(low, high), &x| (low.min(x), high.max(x)));
            let scale = ((high - low) / 255.0).max(f32::MIN_POSITIVE);
            let steps = |x: f32| (x * (1.0 / scale)).round_ties_even() as i32;
            codes.extend(row.iter().map(|&x| steps(x).saturating_add(steps(-low)).clamp(0, 255) as u8));
            scales.push(scale);
            zero_points.push(steps(-low));
        }
        let per_row = [outer, &[1]].concat();
        Ok(vec![
            Tensor::from_vec(x.shape(), codes),
            Tensor::from_vec(&per_row, scales),
            Tensor::from_vec(&per_row, zero_points),
        ])
    }

    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let (name, Some(x)) = (&graph[node].name().to_owned(), graph[node].operand(0)) else { return Ok(None) };
        let last = graph.ty(x).rank() - 1;
        let [zero, one, steps, least] =
            [0.0, 1.0, 255.0, f32::MIN_POSITIVE].map(|number| graph.add_constant(name, Tensor::scalar(number)));
        let mut extreme = |reduce, binary| {
            let extreme = graph.add(name, Reduce::new(reduce, vec![last], true), &[x])?;
            graph.add(name, Binary::new(binary), &[extreme, zero])
        };
        let (low, high) = (extreme(ReduceKind::Min, BinaryKind::Min)?, extreme(ReduceKind::Max, BinaryKind::Max)?);
        let span = graph.add(name, Binary::SUB, &[high, low])?;
        let step = graph.add(name, Binary::DIV, &[span, steps])?;
        let scale = graph.add(name, Binary::new(BinaryKind::Max), &[step, least])?;
        let factor = graph.add(name, Binary::DIV, &[one, scale])?;
        let below = graph.add(name, Unary::new(UnaryKind::Neg), &[low])?;
        let mut rounded = |x| {
            let scaled = graph.add(name, Binary::MUL, &[x, factor])?;
            graph.add(name, Unary::new(UnaryKind::Round), &[scaled])
        };
        let (zero_point, centered) = (rounded(below)?, rounded(x)?);
        let shifted = graph.add(name, Binary::ADD, &[centered, zero_point])?;
        let codes = graph.add(name, Clip::new(Clamp { min: 0.0, max: 255.0 }), &[shifted])?;
        let codes = graph.add_as(name, Cast, &[codes], DType::U8)?;
        Ok(Some([codes, scale, graph.add_as(name, Cast, &[zero_point], DType::I32)?].into_iter().collect()))
    }
}
