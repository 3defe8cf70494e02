//! `attention`.

use super::{Binary, MatMul, Softmax, Transpose, Unary, UnaryKind, Where, products};
use crate::arithmetic::{Exponential, Store};
use crate::{
    Call, Clamp, DType, Dim, ElemType, Error, Graph, Grid, NodeId, OpError, OperandRole, Operator, Role, Rounding,
    Signature, Tensor, TensorType, Tensors, Types, Value, Values, attributes, ensure,
};

/// `softmax(scale · query · keyᵀ + mask) · value` in each head, for the operands `query, key, value, mask?`.
///
/// The first three and the result are `[batch, position, head, width]`. The mask broadcasts to
/// `[batch, head, query, key]`. It holds either floats to add, or booleans, where false adds `fill`. A query whose scores
/// are all −∞ gives zeros.
///
/// The integer form sums scores exactly, and adds a float mask rounded to their steps. False and −∞ shut a key out.
/// An [`Exponential`] gives the shares; their weighted sum of values is exact too, and is the only thing requantized.
/// So no grid is spent on scores, masks or probabilities.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// What multiplies the scores. It is positive.
    pub scale: f32,
    /// What a boolean mask adds where it is false.
    pub fill: f32,
    /// 8 or 16 lets a back end multiply float operands as integers of that width, with ranges that it takes as it
    /// runs. 0 does not. The reference never does.
    pub bits: usize,
}

attributes!(Attention { scale, fill, bits });

impl Default for Attention {
    fn default() -> Self {
        Self::new(1.0, f32::NEG_INFINITY)
    }
}

impl Attention {
    /// Adding this or less to a score shuts its key out, in any model that works.
    pub const SHUTS_OUT: f32 = -1000.0;

    /// The permutation between this operator's layout and `[batch, head, position, width]`, either way.
    pub const SWAP_HEADS: [usize; 4] = [0, 2, 1, 3];

    /// Attention with this `scale`, whose boolean mask adds `fill`.
    pub fn new(scale: f32, fill: f32) -> Self {
        Self { scale, fill, bits: 0 }
    }

    /// The integer form's softmax and store, for the grids of the query, the key and the value.
    pub fn integer_form(
        &self,
        [query, key, value]: [&Grid; 3],
        result: &ElemType,
        rounding: Rounding,
    ) -> Result<(Exponential, Store), OpError> {
        // A shift needs a power of two, and 1 part in 32,768 is lost in the result's rounding.
        let one = f64::from(Exponential::ONE) + f64::from(rounding == Rounding::Shift);
        let store = Store::new(&[f64::from(value.scale()) / one], 1, result, Clamp::NONE, rounding)?;
        Ok((Exponential::new(self.score_unit(query, key)), store))
    }

    /// The real value of one step of an integer score.
    pub fn score_unit(&self, query: &Grid, key: &Grid) -> f64 {
        f64::from(self.scale) * f64::from(query.scale()) * f64::from(key.scale())
    }

    fn float_shares(&self, products: impl Iterator<Item = (f64, f64)>) -> Vec<f64> {
        let scores: Vec<_> = products.map(|(product, mask)| product * f64::from(self.scale) + mask).collect();
        let best = scores.iter().copied().fold(f64::MIN, f64::max);
        let total: f64 = scores.iter().map(|score| libm::exp(score - best)).sum();
        scores.iter().map(|score| if total == 0.0 { 0.0 } else { libm::exp(score - best) / total }).collect()
    }
}

impl Operator for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(4)?;
        let [query, key, value] = [signature.ty(0)?, signature.ty(1)?, signature.ty(2)?];
        let has_four_axes = [query, key, value].iter().all(|ty| ty.rank() == 4);
        ensure!(has_four_axes, "its query, key and value should each be [batch, position, head, width]");
        ensure!(self.scale > 0.0 && self.scale.is_finite(), "its scale should be positive, but is {}", self.scale);
        ensure!([0, 8, 16].contains(&self.bits), "its bits should be 0, 8 or 16, but are {}", self.bits);
        if !query.elem.is_quantized() {
            signature.float(0)?;
        }
        let shared =
            |axis: usize, what| query.shape[axis].unify(&key.shape[axis], what)?.unify(&value.shape[axis], what);
        let (batch, heads) = (shared(0, "the batch size")?, shared(2, "the number of heads")?);
        let keys = key.shape[1].unify(&value.shape[1], "the number of values")?;
        query.shape[3].unify(&key.shape[3], "the width of a key")?;
        if let Some(mask) = signature.optional(3) {
            let scores = TensorType::new(DType::Bool, [&batch, &heads, &query.shape[1], &keys]);
            let fits = |(own, whole): (&Dim, &Dim)| own.is(1) || own.may_equal(whole);
            let broadcasts = mask.rank() <= 4 && mask.shape.iter().rev().zip(scores.shape.iter().rev()).all(fits);
            ensure!(broadcasts, "its mask {} does not broadcast to {}", mask.shape_text(), scores.shape_text());
            let is_mask = mask.elem.is_float() || mask.elem == scores.elem;
            ensure!(is_mask, "its mask should hold floats or booleans, but is {}", mask.summary());
        }
        let shape = [&batch, &query.shape[1], &heads, &value.shape[3]];
        Ok(vec![TensorType::new(signature.computed_elem(&[0, 1, 2])?, shape)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (shape, [query, key, value]) = (call.shape(), [call.operand(0)?, call.operand(1)?, call.operand(2)?]);
        let [batch, queries, heads, width] = [0, 1, 2, 3].map(|axis| shape[axis]);
        let (keys, depth) = (key.shape()[1], key.shape()[3]);
        let integer = match [query, key, value].map(|operand| operand.elem().grid()) {
            [Some(query), Some(key), Some(value)] => Some((
                self.integer_form([query, key, value], call.elem(), call.rounding())?,
                self.score_unit(query, key),
            )),
            _ => None,
        };
        let mask = match call.optional(3) {
            Some(mask) if mask.dtype() == DType::Bool => {
                let fill = if integer.is_some() { f32::NEG_INFINITY } else { self.fill };
                Tensor::from_vec(
                    mask.shape(),
                    mask.bytes().iter().map(|&keep| if keep == 0 { fill } else { 0.0 }).collect(),
                )
            }
            other => other.cloned().unwrap_or(Tensor::scalar(0.0f32)),
        };
        let mask = mask.broadcast_to(&[batch, heads, queries, keys])?.to_f64();
        let (query, key, value) = (
            query.centered(),
            key.transposed(&Self::SWAP_HEADS)?.centered(),
            value.transposed(&[0, 2, 3, 1])?.centered(),
        );

        let mut sums = Vec::with_capacity(shape.iter().product());
        for row in 0..batch * queries * heads {
            let (head, position) = (row / heads / queries * heads + row % heads, row / heads % queries);
            let score = |at| products::dot(&query[row * depth..][..depth], &key[(head * keys + at) * depth..][..depth]);
            let scores = (0..keys).map(|at| (score(at), mask[(head * queries + position) * keys + at]));
            let shares = match &integer {
                Some(((exponential, _), unit)) => {
                    let steps = |mask: f64| ((mask / unit).round() as i64).clamp(-1 << 60, 1 << 60);
                    let masked =
                        |(score, mask): (f64, f64)| (mask != f64::NEG_INFINITY).then(|| score as i64 + steps(mask));
                    exponential
                        .shares(&scores.map(masked).collect::<Vec<_>>())
                        .into_iter()
                        .map(|share| share as f64)
                        .collect()
                }
                None => self.float_shares(scores),
            };
            sums.extend((0..width).map(|at| products::dot(&shares, &value[(head * width + at) * keys..][..keys])));
        }
        match integer {
            Some(((_, store), _)) => Ok(vec![store.finish(&shape, &sums)?]),
            None => call.result(&sums),
        }
    }

    fn role(&self) -> Role {
        Role::Arithmetic
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index < 3 { OperandRole::Data } else { OperandRole::Index }
    }

    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let (name, operands) = (graph[node].name().to_owned(), graph[node].present_operands().collect::<Vec<_>>());
        let (name, elem) = (name.as_str(), graph.ty(operands[0]).elem.clone());
        if elem.is_quantized() {
            return Ok(None);
        }
        let number = |graph: &mut Graph, x: f32| -> Result<Value, Error> {
            Ok(graph.add_constant(name, Tensor::from_f32(elem.clone(), &[], &[x]).map_err(|cause| cause.at(name))?))
        };
        let swapped = |graph: &mut Graph, x| graph.add(name, Transpose::new(Self::SWAP_HEADS), &[x]);
        let (query, value) = (swapped(graph, operands[0])?, swapped(graph, operands[2])?);
        let key = graph.add(name, Transpose::new([0, 2, 3, 1]), &[operands[1]])?;
        let (products, scale) = (graph.add(name, MatMul::new(false), &[query, key])?, number(graph, self.scale)?);
        let (mut scores, mut may_be_empty) = (graph.add(name, Binary::MUL, &[products, scale])?, false);
        if let Some(&(mut mask)) = operands.get(3) {
            may_be_empty = graph.ty(mask).elem.is_float() || self.fill == f32::NEG_INFINITY;
            if !graph.ty(mask).elem.is_float() {
                let operands = [mask, number(graph, 0.0)?, number(graph, self.fill)?];
                mask = graph.add(name, Where, &operands)?;
            }
            scores = graph.add(name, Binary::ADD, &[scores, mask])?;
        }
        let mut shares = graph.add(name, Softmax::new(3), &[scores])?;
        if may_be_empty {
            let operands = [graph.add(name, Unary::new(UnaryKind::IsNan), &[shares])?, number(graph, 0.0)?, shares];
            shares = graph.add(name, Where, &operands)?;
        }
        let mixed = graph.add(name, MatMul::new(false), &[shares, value])?;
        Ok(Some(Values::from_elem(swapped(graph, mixed)?, 1)))
    }
}
