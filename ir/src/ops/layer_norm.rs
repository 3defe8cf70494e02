//! `layer_norm`.

use super::{ReduceKind, UnaryKind};
use crate::arithmetic::Normalizer;
use crate::{
    Backward, Call, DType, Error, Gradients, OpError, OperandRole, Operator, Role, Signature, Tensor, TensorType,
    Tensors, Types, attributes,
};

/// Normalizes each row of the last axis to mean 0 and variance 1, then scales and shifts it: `x, gamma?, beta?`.
///
/// In the integer form, gamma and beta stay `f32` settings, from which a [`Normalizer`] derives its integers.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerNorm {
    /// Added to the variance.
    pub epsilon: f32,
    /// Whether the mean is left in, which makes it an RMS norm.
    pub rms: bool,
}

attributes!(LayerNorm { epsilon, rms });

impl Default for LayerNorm {
    fn default() -> Self {
        Self::new(1e-5, false)
    }
}

impl LayerNorm {
    /// A layer norm or, with `rms`, an RMS norm.
    pub fn new(epsilon: f32, rms: bool) -> Self {
        Self { epsilon, rms }
    }
}

impl Operator for LayerNorm {
    fn name(&self) -> &'static str {
        "layer_norm"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(3)?;
        let x = signature.ty(0)?;
        let dtype = if x.elem.is_quantized() { DType::F32 } else { signature.float(0)?.elem.dtype() };
        let expected = TensorType::new(dtype, [x.dim(x.rank().max(1) - 1)?]);
        match [1, 2].into_iter().filter_map(|index| signature.optional(index)).find(|ty| !ty.is_compatible(&expected)) {
            Some(parameter) => Err(OpError::mismatch("gamma and beta", expected, parameter.summary())),
            None => Ok(vec![x.with_elem(signature.computed_elem(&[0])?)]),
        }
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let (mut values, width) = (x.centered(), x.shape()[x.rank() - 1].max(1));
        if let Some(grid) = x.elem().grid() {
            let parameters = [call.optional(1), call.optional(2)];
            let normalizer = Normalizer::new(self, grid, width, parameters, call.elem(), call.rounding())?;
            values.chunks_mut(width).for_each(|row| normalizer.apply(row));
            return Ok(vec![normalizer.store.finish(x.shape(), &values)?]);
        }
        let [gamma, beta] = [(1, 1.0), (2, 0.0)]
            .map(|(index, default)| call.optional(index).map_or(vec![default; width], Tensor::to_f64));
        for row in values.chunks_mut(width) {
            let mean = if self.rms { 0.0 } else { row.iter().sum::<f64>() / width as f64 };
            let variance = row.iter().map(|x| (x - mean) * (x - mean)).sum::<f64>() / width as f64;
            let deviation = (variance + f64::from(self.epsilon)).sqrt();
            row.iter_mut()
                .zip(gamma.iter().zip(&beta))
                .for_each(|(x, (gamma, beta))| *x = (*x - mean) / deviation * gamma + beta);
        }
        call.result(&values)
    }

    fn role(&self) -> Role {
        Role::Arithmetic
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (x, dy, last) = (b.operand(0)?, b.gradient(), b.operand_shape(0)?.len() - 1);
        let mean = |rows| b.reduce(ReduceKind::Mean, rows, [last]);
        let centered = |rows| if self.rms { Ok(rows) } else { b.sub(rows, mean(rows)?) };
        let x = centered(x)?;
        let factor = b.unary(UnaryKind::Rsqrt, b.add(mean(b.mul(x, x)?)?, self.epsilon)?)?;
        let (normal, d_normal) = (b.mul(x, factor)?, b.optional(1).map_or(Ok(dy), |gamma| b.mul(dy, gamma))?);
        let dx = b.mul(b.sub(centered(d_normal)?, b.mul(normal, mean(b.mul(d_normal, normal)?)?)?)?, factor)?;
        b.summed([dx, b.mul(dy, normal)?, dy])
    }
}
