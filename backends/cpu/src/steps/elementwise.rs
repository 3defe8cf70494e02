//! Elementwise operators on floats and, under float rounding, on codes.

use qcc_ir::arithmetic::{Adder, Store};
use qcc_ir::ops::{
    BatchNorm, Binary, BinaryKind, Cast, Clip, Dequantize, PassWithin, Quantize, Requantize, Unary, UnaryKind, Where,
};
use qcc_ir::{Clamp, ElemType, Grid, NodeId, Value};
use qcc_kernels::elementwise::{Elementwise, Function, MAX_OPERANDS};
use qcc_kernels::{Decoder, Encoder, Scaling};
use smallvec::SmallVec;

use super::numbers::{decoder, encoder, factor};
use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Planned};

/// `clamp(scaling(function(operand * scale, ..)))`, where codes count from their zero points.
struct Formula {
    function: Function,
    operands: Vec<(Value, f32)>,
    /// Further operands, worked out while compiling, with their shapes.
    constants: Vec<(Vec<usize>, Vec<f32>)>,
    scaling: Scaling,
    clamp: Clamp,
}

impl Formula {
    fn new(function: Function, operands: impl IntoIterator<Item = Value>) -> Self {
        let operands = operands.into_iter().map(|value| (value, 1.0)).collect();
        Self { function, operands, constants: Vec::new(), scaling: Scaling::Times(1.0), clamp: Clamp::NONE }
    }

    fn with_scales(mut self, scales: &[f32]) -> Self {
        self.operands.iter_mut().zip(scales).for_each(|(operand, &scale)| operand.1 = scale);
        self
    }

    fn times(self, factor: f32) -> Self {
        Self { scaling: Scaling::Times(factor), ..self }
    }

    /// The step that computes the result of `id` by this formula.
    fn bound(self, cx: &Sizes<'_>, id: NodeId) -> Option<Bound> {
        let Self { function, operands, constants, scaling, clamp } = self;
        let described =
            |&(value, scale): &(Value, f32)| Some((cx.shape(value), decoder(&cx.graph.ty(value).elem, scale)?));
        let mut all: Vec<_> = operands.iter().map(described).collect::<Option<_>>()?;
        all.extend(constants.iter().map(|(shape, _)| (shape.clone(), Decoder::FLOAT)));
        let all: Vec<_> = all.iter().map(|(shape, decoder)| (&shape[..], *decoder)).collect();
        let encoder = encoder(&cx.graph[id].ty().elem, scaling, clamp)?;
        let (kernel, isa) = (Elementwise::new(function, &all, &cx.shape(id.value()), encoder)?, cx.isa);
        Some(Bound::from_fn("elementwise", move |io| {
            let constants = constants.iter().map(|(_, values)| bytemuck::cast_slice(values));
            let operands: SmallVec<[_; MAX_OPERANDS]> = io.inputs.iter().copied().chain(constants).collect();
            kernel.run(isa, &operands, io.outputs[0], io.pool);
        }))
    }
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let Formula { operands, scaling, clamp, .. } = formula(cx, id)?;
    encoder(&cx.graph[id].ty().elem, scaling, clamp)?;
    let reads = operands.iter().map(|&(value, scale)| decoder(&cx.graph.ty(value).elem, scale).map(|_| value));
    cx.planned(id, reads.collect::<Option<Vec<_>>>()?, move |sizes| formula(sizes, id)?.bound(sizes, id))
}

fn formula(cx: &Context<'_>, id: NodeId) -> Option<Formula> {
    let (node, x) = (&cx.graph[id], cx.graph[id].operand(0)?);
    Some(match &cx.graph.ty(x).elem {
        _ if node.is::<Where>() => Formula::new(Function::Select, node.present_operands()),
        _ if node.is::<Cast>() && node.ty().elem == ElemType::F32 => Formula::new(Function::Identity, [x]),
        ElemType::Quantized(grid) => on_codes(cx, id, grid)?,
        elem if *elem == ElemType::F32 => on_floats(cx, id)?,
        _ => return None,
    })
}

fn on_codes(cx: &Context<'_>, id: NodeId, grid: &Grid) -> Option<Formula> {
    let (node, rounding) = (&cx.graph[id], cx.graph.rounding());
    let (x, result) = (node.operand(0)?, &node.ty().elem);
    let rescale = |grid: &Grid| factor(Store::for_mean(grid, 1, result, rounding));
    if node.is::<Dequantize>() {
        return Some(Formula::new(Function::Identity, [x]).with_scales(&[grid.scale()]));
    }
    if let Some(clamp) = node.op_as::<Clip>().map(|op| op.clamp).or(node.is::<Requantize>().then_some(Clamp::NONE)) {
        return Some(Formula { clamp, ..Formula::new(Function::Identity, [x]).times(rescale(grid)?) });
    }
    let (op, y) = (node.op_as::<Binary>()?, node.operand(1)?);
    let other = cx.graph.ty(y).elem.grid()?;
    let product = || factor(Store::for_products(grid, other, result, Clamp::NONE, rounding));
    let of = |function| Formula::new(function, [x, y]);
    let formula = match op.kind {
        BinaryKind::Add | BinaryKind::Sub => {
            let Adder::Float { factors } = Adder::new(grid, other, result.grid()?, rounding).ok()? else { return None };
            of(if op.kind == BinaryKind::Add { Function::Add } else { Function::Sub }).with_scales(&factors)
        }
        BinaryKind::Mul => of(Function::Mul).times(product()?),
        // Rounding keeps order, so it may come after the comparison.
        BinaryKind::Min => of(Function::Min).with_scales(&[rescale(grid)?, rescale(other)?]),
        BinaryKind::Max => of(Function::Max).with_scales(&[rescale(grid)?, rescale(other)?]),
        BinaryKind::Prelu => of(Function::Prelu { factors: [rescale(grid)?, product()?] }),
        _ => return None,
    };
    Some(Formula { clamp: op.clamp, ..formula })
}

/// The factors of [`Function::Prelu`] for a prelu on codes, and how its result is written.
pub(super) fn prelu_on_codes(cx: &Context<'_>, id: NodeId) -> Option<([f32; 2], Encoder)> {
    let formula = on_codes(cx, id, cx.graph.ty(cx.graph[id].operand(0)?).elem.grid()?)?;
    let Function::Prelu { factors } = formula.function else { return None };
    Some((factors, encoder(&cx.graph[id].ty().elem, formula.scaling, formula.clamp)?))
}

fn on_floats(cx: &Context<'_>, id: NodeId) -> Option<Formula> {
    let node = &cx.graph[id];
    let of_x = |function| Formula::new(function, node.operand(0));
    if node.is::<Quantize>() {
        return Some(Formula { scaling: Scaling::Over(node.ty().elem.grid()?.scale()), ..of_x(Function::Identity) });
    }
    if let Some(op) = node.op_as::<Clip>() {
        return Some(Formula { clamp: op.clamp, ..of_x(Function::Identity) });
    }
    if let Some(op) = node.op_as::<Unary>() {
        return Some(of_x(unary(op)));
    }
    if let Some(op) = node.op_as::<PassWithin>() {
        return Some(Formula::new(
            if op.closed { Function::PassClosed } else { Function::PassOpen },
            node.present_operands(),
        ));
    }
    if let Some(op) = node.op_as::<BatchNorm>() {
        let [gamma, beta, mean, variance] = [1, 2, 3, 4].map(|index| cx.constant(node.operand(index)?));
        let (factors, offsets) = op.affine([&gamma?, &beta?, &mean?, &variance?]);
        let constants = [factors, offsets].map(|all| (vec![all.len()], all.iter().map(|&x| x as f32).collect())).into();
        return Some(Formula { constants, ..of_x(Function::MulAdd) });
    }
    let (op, x, y) = (node.op_as::<Binary>()?, node.operand(0)?, node.operand(1)?);
    let is_exponent =
        |exponent: f32| cx.fixed_len(y) == Some(1) && cx.constant(y).is_some_and(|y| y.to_f32()[0] == exponent);
    let of = |function| Formula::new(function, [x, y]);
    let formula = match op.kind {
        BinaryKind::Add => of(Function::Add),
        BinaryKind::Sub => of(Function::Sub),
        BinaryKind::Mul => of(Function::Mul),
        BinaryKind::Div => of(Function::Div),
        BinaryKind::Min => of(Function::Min),
        BinaryKind::Max => of(Function::Max),
        BinaryKind::Pow if is_exponent(2.0) => of_x(Function::Square),
        BinaryKind::Pow if is_exponent(0.5) => of_x(Function::Sqrt),
        BinaryKind::Pow => of(Function::Pow),
        BinaryKind::Prelu => of(Function::Prelu { factors: [1.0, 1.0] }),
        BinaryKind::Equal => of(Function::Equal),
        BinaryKind::NotEqual => of(Function::NotEqual),
        BinaryKind::Less => of(Function::Less),
        BinaryKind::LessEqual => of(Function::LessEqual),
        BinaryKind::Greater => Formula::new(Function::Less, [y, x]),
        BinaryKind::GreaterEqual => Formula::new(Function::LessEqual, [y, x]),
        _ => return None,
    };
    Some(Formula { clamp: op.clamp, ..formula })
}

fn unary(op: &Unary) -> Function {
    match op.kind {
        UnaryKind::Abs => Function::Abs,
        UnaryKind::Cos => Function::Cos,
        UnaryKind::Elu => Function::Elu { alpha: op.alpha, beta: op.beta },
        UnaryKind::Erf => Function::Erf,
        UnaryKind::Exp => Function::Exp,
        UnaryKind::Floor => Function::Floor,
        UnaryKind::Gelu => Function::Gelu,
        UnaryKind::GeluTanh => Function::GeluTanh,
        UnaryKind::HardSigmoid => Function::HardSigmoid { slope: op.alpha, offset: op.beta },
        UnaryKind::HardSwish => Function::HardSwish,
        UnaryKind::LeakyRelu => Function::LeakyRelu(op.alpha),
        UnaryKind::Log => Function::Log,
        UnaryKind::Neg => Function::Neg,
        UnaryKind::Reciprocal => Function::Reciprocal,
        UnaryKind::Round => Function::Round,
        UnaryKind::Rsqrt => Function::Rsqrt,
        UnaryKind::Sigmoid => Function::Sigmoid,
        UnaryKind::Silu => Function::Silu,
        UnaryKind::Sin => Function::Sin,
        UnaryKind::Sqrt => Function::Sqrt,
        UnaryKind::Square => Function::Square,
        UnaryKind::Tanh => Function::Tanh,
        _ => {
            let op = op.clone();
            Function::Scalar(Box::new(move |x| op.apply(x.into()) as f32))
        }
    }
}
