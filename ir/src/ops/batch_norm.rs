//! `batch_norm`.

use super::UnaryKind;
use crate::{
    Backward, Call, Dim, Error, Gradients, OpError, OperandRole, Operator, Signature, Tensor, TensorType, Tensors,
    Types, attributes,
};

/// `(x − mean) / sqrt(variance + epsilon) · gamma + beta` along the last axis, from `x, gamma, beta, mean, variance`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BatchNorm {
    /// Added to the variance.
    pub epsilon: f32,
}

attributes!(BatchNorm { epsilon });

impl Default for BatchNorm {
    fn default() -> Self {
        Self::new(1e-5)
    }
}

impl BatchNorm {
    /// A batch norm with this `epsilon`.
    pub fn new(epsilon: f32) -> Self {
        Self { epsilon }
    }

    /// Each channel's factor and offset, from `gamma, beta, mean, variance`.
    pub fn affine(&self, parameters: [&Tensor; 4]) -> (Vec<f64>, Vec<f64>) {
        let [gamma, beta, mean, variance] = parameters.map(Tensor::to_f64);
        let channel = |c: usize| {
            let factor = gamma[c] / (variance[c] + f64::from(self.epsilon)).sqrt();
            (factor, beta[c] - mean[c] * factor)
        };
        (0..gamma.len()).map(channel).unzip()
    }
}

impl Operator for BatchNorm {
    fn name(&self) -> &'static str {
        "batch_norm"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(5)?;
        let x = signature.float(0)?;
        let mut channels = x.dim(x.rank().max(1) - 1)?.clone();
        for index in 1..5 {
            channels = channels.unify(&Dim::product(&signature.float(index)?.shape), "the length of a parameter")?;
        }
        Ok(vec![x.clone()])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (factors, offsets) = self.affine([call.operand(1)?, call.operand(2)?, call.operand(3)?, call.operand(4)?]);
        let (values, channels) = (call.operand(0)?.to_f64(), factors.iter().zip(&offsets).cycle());
        call.result(&values.iter().zip(channels).map(|(x, (factor, offset))| x * factor + offset).collect::<Vec<_>>())
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }

    /// The mean and the variance are statistics, and get none.
    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (x, dy, channels) = (b.operand(0)?, b.gradient(), b.operand_shape(1)?.iter().product());
        let [gamma, mean, variance] = [1, 3, 4].map(|index| b.reshape(b.operand(index)?, &[channels]));
        let factor = b.unary(UnaryKind::Rsqrt, b.add(variance?, self.epsilon)?)?;
        let d_gamma = b.mul(b.sum_to(b.mul(dy, b.sub(x, mean?)?)?, &[channels])?, factor)?;
        let [d_gamma, d_beta] = [(d_gamma, 1), (b.sum_to(dy, &[channels])?, 2)]
            .map(|(sums, index)| b.reshape(sums, &b.operand_shape(index)?));
        b.summed([b.mul(dy, b.mul(gamma?, factor)?)?, d_gamma?, d_beta?])
    }
}
