//! What operators that sum products of data and weights share. Their operands are `data, weights, bias?`.

use crate::arithmetic::Store;
use crate::{
    Call, Clamp, DType, Dim, ElemType, Granularity, OpError, OperandRole, Signature, TensorType, Tensors, ensure,
};

/// Checks the operands' elements and the bias's length, and returns the result's element type.
pub(super) fn result_elem(
    signature: &Signature<'_>,
    weight_axis: Option<usize>,
    channels: &Dim,
) -> Result<ElemType, OpError> {
    signature.at_most(3)?;
    let (data, weights) = (signature.ty(0)?, signature.ty(1)?);
    let (elem, bias_elem) = match weights.elem.grid() {
        Some(grid) if data.elem.is_quantized() => {
            let follows_channels =
                grid.is_per_tensor() || Some(grid.granularity()) == weight_axis.map(Granularity::Axis);
            ensure!(follows_channels, "its weights' scales must be per tensor, or along the output channels");
            ensure!(grid.storage().bits() <= 16, "its weights have more than 16 bits");
            (signature.computed_elem(&[0])?, DType::I32.into())
        }
        _ => (signature.computed_elem(&[0, 1])?, data.elem.clone()),
    };
    if let Some(bias) = signature.optional(2) {
        let expected = TensorType::new(bias_elem, [channels]);
        if !bias.is_compatible(&expected) {
            return Err(OpError::mismatch("the bias", expected.summary(), bias.summary()));
        }
    }
    Ok(elem)
}

/// The dot product in `f64`, which is exact for the integers of any layer that fits in memory.
#[inline]
pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a_blocks, a_tail), (b_blocks, b_tail)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut lanes = [0.0; 8];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        lanes = std::array::from_fn(|lane| lanes[lane] + a[lane] * b[lane]);
    }
    a_tail.iter().zip(b_tail).map(|(a, b)| a * b).chain(lanes).sum()
}

/// Adds the bias to sums of [centered](Tensor::centered) products, then requantizes or clamps them.
pub(super) fn finish(call: &Call<'_>, mut sums: Vec<f64>, clamp: Clamp) -> Result<Tensors, OpError> {
    if let Some(bias) = call.optional(2) {
        sums.iter_mut().zip(bias.to_f64().iter().cycle()).for_each(|(sum, bias)| *sum += bias);
    }
    if let Some((data, weights)) = call.operand(0)?.elem().grid().zip(call.operand(1)?.elem().grid()) {
        let store = Store::for_products(data, weights, call.elem(), clamp, call.rounding())?;
        return Ok(vec![store.finish(&call.shape(), &sums)?]);
    }
    sums.iter_mut().for_each(|sum| *sum = clamp.apply_f64(*sum));
    call.result(&sums)
}

/// The role of each operand.
pub(super) fn operand_role(index: usize, weight_axis: Option<usize>) -> OperandRole {
    match index {
        0 => OperandRole::Data,
        1 => OperandRole::Weight { axis: weight_axis },
        _ => OperandRole::Bias,
    }
}
