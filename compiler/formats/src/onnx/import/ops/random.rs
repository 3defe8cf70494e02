//! Random operators. Each node's numbers follow from its seed or its name, so every run gives the same.

use qcc_ir::ops::{BinaryKind, Cumulative, Random, ReduceKind, ShapeOf, Softmax};
use qcc_ir::{DType, OpError, Value, ensure};

use super::Handler::One;
use super::{Node, Result, Table};
use crate::onnx::elements;
use crate::onnx::import::node::count_of;
use crate::onnx::import::order::name_of;

pub const TABLE: Table = &[
    ("RandomNormal RandomNormalLike", One(|n| scaled_noise(n, true))),
    ("RandomUniform RandomUniformLike", One(|n| scaled_noise(n, false))),
    ("Bernoulli", One(bernoulli)),
    ("Multinomial", One(multinomial)),
];

/// ONNX keeps a seed in a float, which holds this many whole numbers.
const SEEDS: u32 = 1 << 24;

fn noise(n: &Node, normal: bool, shape: Value) -> Result {
    let seed = match n.optional_float("seed") {
        Some(seed) if seed.fract() == 0.0 && (0.0..SEEDS as f32).contains(&seed) => seed as u32,
        Some(seed) => crc32fast::hash(&seed.to_le_bytes()) % SEEDS,
        None => crc32fast::hash(name_of(n.source).as_bytes()) % SEEDS,
    };
    Ok(n.node(Random::new(normal, seed.into()), &[Some(shape), n.step], &[])?[0])
}

/// `x` in the type of the attribute `dtype`, or else in `default`.
fn as_asked(n: &Node, x: Value, default: DType) -> Result {
    let elem = n.optional_int("dtype").map(|code| elements::computed(code as i32)).transpose()?;
    n.cast(x, elem.map_or(default, |elem| elem.dtype()))
}

fn scaled_noise(n: &Node, normal: bool) -> Result {
    let (shape, dtype) = if n.op_type().ends_with("Like") {
        (n.op(ShapeOf, &[n.stored(0)?])?, n.dtype(n.stored(0)?))
    } else {
        (n.list(n.ints("shape").ok_or_else(|| OpError::Invalid("it needs a `shape`".into()))?), DType::F32)
    };
    let offset = n.float(if normal { "mean" } else { "low" }, 0.0);
    let scale = if normal { n.float("scale", 1.0) } else { n.float("high", 1.0) - offset };
    let scaled = n.scaled(noise(n, normal, shape)?, scale)?;
    as_asked(n, if offset == 0.0 { scaled } else { n.with_number(BinaryKind::Add, scaled, offset)? }, dtype)
}

fn bernoulli(n: &Node) -> Result {
    let chances = n.input(0)?;
    let draws = noise(n, false, n.op(ShapeOf, &[chances])?)?;
    as_asked(n, n.binary(BinaryKind::Less, draws, n.cast(chances, DType::F32)?)?, n.dtype(chances))
}

/// A draw's class is the number of running totals of the chances that it reaches.
fn multinomial(n: &Node) -> Result {
    let logits = n.cast(n.input(0)?, DType::F32)?;
    ensure!(n.rank(logits) == 2, "its input should have 2 axes, but is {}", n.ty(logits).shape_text());
    let count = count_of(n.int("sample_size", 1), "sample_size")?;
    let totals = n.op(Cumulative::new(false, 1), &[n.op(Softmax::new(1), &[logits])?])?;
    // The last total may be rounded to less than 1.
    let totals = n.div(totals, n.slice(totals, 1, -1..i64::MAX)?)?;
    let draws = noise(n, false, n.concat(&[n.size(logits, 0)?, n.list(&[count as i64, 1])], 0)?)?;
    let reached = n.binary(BinaryKind::GreaterEqual, draws, n.unsqueeze(totals, &[1])?)?;
    as_asked(n, n.reduce(ReduceKind::Sum, n.cast(reached, DType::I32)?, [2], false)?, DType::I32)
}
