//! `dynamic_matmul`.

use super::{Binary, Cast, Dequantize, MatMul, products};
use crate::{
    Attributes, Call, DType, ElemType, Error, Granularity, Graph, NewNode, NodeId, OpError, OperandRole, Operator,
    Signature, Tensor, TensorType, Tensors, Types, Values, ensure,
};

/// Rows that [`QuantizeRows`](super::QuantizeRows) quantized, times quantized weights:
/// `codes, scales, zero points, weights, bias?`.
///
/// The weights are `[columns, depth]`, signed and symmetric, with one scale or one for each column. The sum of
/// `(code − zero point) · weight` is exact, and the result is `f32(sum) · (row's scale · column's scale) + bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DynamicMatMul;

impl Attributes for DynamicMatMul {}

impl Operator for DynamicMatMul {
    fn name(&self) -> &'static str {
        "dynamic_matmul"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(5)?;
        let (codes, weights) = (signature.ty(0)?, signature.ty(3)?);
        let is_symmetric = weights.elem.grid().is_some_and(|grid| {
            matches!(grid.granularity(), Granularity::Tensor | Granularity::Axis(0))
                && grid.zero_points().iter().all(|&zero_point| zero_point == 0)
        });
        let fits = is_symmetric && weights.elem.dtype() == DType::I8 && weights.rank() == 2;
        ensure!(
            fits,
            "its weights should be a symmetric i8 matrix with a scale for each row, but are {}",
            weights.summary()
        );
        let (columns, depth) = (&weights.shape[0], &weights.shape[1]);
        let rows =
            |dtype: DType, width| TensorType::new(dtype, codes.shape[..codes.rank().max(1) - 1].iter().chain([width]));
        let one = 1.into();
        let expected = [
            (0, "the codes", rows(DType::U8, depth)),
            (1, "the scales", rows(DType::F32, &one)),
            (2, "the zero points", rows(DType::I32, &one)),
            (4, "the bias", TensorType::new(DType::F32, [columns])),
        ];
        for (index, what, expected) in expected.into_iter().filter(|(index, ..)| *index < signature.operand_count()) {
            if !signature.ty(index)?.is_compatible(&expected) {
                return Err(OpError::mismatch(what, expected.summary(), signature.ty(index)?.summary()));
            }
        }
        Ok(vec![rows(DType::F32, columns)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (codes, scales, weights) = (call.operand(0)?.to_f64(), call.operand(1)?.to_f32(), call.operand(3)?);
        let (columns, depth, values) = (weights.shape()[0], weights.shape()[1], weights.centered());
        let bias = call.optional(4).map_or(vec![0.0; columns].into(), Tensor::to_f32);
        let mut results = Vec::with_capacity(scales.len() * columns);
        for (row, zero_point) in call.operand(2)?.to_f64().into_iter().enumerate() {
            let centered: Vec<_> = codes[row * depth..][..depth].iter().map(|code| code - zero_point).collect();
            results.extend((0..columns).map(|column| {
                let step = weights.elem().grid().map_or(1.0, |grid| grid.channel(column).0);
                products::dot(&centered, &values[column * depth..][..depth]) as f32 * (scales[row] * step)
                    + bias[column]
            }));
        }
        Ok(vec![Tensor::from_vec(&call.shape(), results)])
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 3 { OperandRole::Weight { axis: Some(0) } } else { OperandRole::Data }
    }

    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let (name, operands) = (&graph[node].name().to_owned(), graph[node].present_operands().collect::<Vec<_>>());
        let codes = graph.add_as(name, Cast, &[operands[0]], ElemType::F32)?;
        let zero_points = graph.add_as(name, Cast, &[operands[2]], ElemType::F32)?;
        let centered = graph.add(name, Binary::SUB, &[codes, zero_points])?;
        let rows = graph.add(name, Binary::MUL, &[centered, operands[1]])?;
        let weights = graph.add(name, Dequantize, &[operands[3]])?;
        let product = NewNode::new(name, MatMul::new(true), [Some(rows), Some(weights), operands.get(4).copied()]);
        Ok(Some(Values::from_elem(graph.insert(product)?.value(), 1)))
    }
}
