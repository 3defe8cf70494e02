//! Attention and its companions, spelled out in the operators that recognition looks for.

use qcc_ir::ops::{BinaryKind, Conv, Gather, Pad, PadMode, Slice, Softmax, UnaryKind, Window};
use qcc_ir::{DType, Value, ensure};

use super::Handler::{Many, One};
use super::{Node, Result, Table};
use crate::onnx::import::node::{axis_of, count_of, unsupported};

pub const TABLE: Table =
    &[("Attention", Many(attention)), ("RotaryEmbedding", One(rotary)), ("CausalConvWithState", Many(causal_conv))];

const SWAP_HEADS: [usize; 4] = [0, 2, 1, 3];

/// An input as `[batch, head, position, width]`. One of 3 axes has its number of heads in the attribute `heads`.
fn by_head(n: &Node, index: usize, heads: &str) -> Result {
    let x = n.input(index)?;
    n.ignore(&[heads]);
    ensure!(matches!(n.rank(x), 3 | 4), "its input {} should have 3 or 4 axes", n.ty(x).shape_text());
    if n.rank(x) == 4 { Ok(x) } else { split_heads(n, x, n.positive(heads)?) }
}

/// From `[batch, position, heads * width]` to `[batch, head, position, width]`.
pub fn split_heads(n: &Node, x: Value, heads: usize) -> Result {
    n.transpose(n.split_axis(x, 2, &[heads as i64, -1])?, SWAP_HEADS)
}

/// Undoes [`by_head`] for a result shaped like the first input.
pub fn like_input(n: &Node, y: Value) -> Result {
    if n.rank(n.input(0)?) == 4 { Ok(y) } else { n.merge(n.transpose(y, SWAP_HEADS)?, 2..4) }
}

/// Keys or values, with each head repeated for the group of `query`'s heads that shares it.
pub fn for_each_head(n: &Node, x: Value, query: Value) -> Result {
    n.repeat(x, 1, n.div(n.size(query, 1)?, n.size(x, 1)?)?, true)
}

/// The products of queries and keys, times `scale` or else over the root of their width.
pub fn scores(n: &Node, query: Value, key: Value, scale: Option<f32>) -> Result {
    let scale = match scale {
        Some(scale) => scale.into(),
        None => (n.fixed_size(query, 3)? as f64).sqrt().recip(),
    };
    n.scaled(n.matmul(query, n.transpose(for_each_head(n, key, query)?, [0, 1, 3, 2])?, false)?, scale)
}

/// The scores within the attribute `softcap`, if there is one.
pub fn capped(n: &Node, scores: Value) -> Result {
    match n.float("softcap", 0.0) {
        0.0 => Ok(scores),
        cap => n.scaled(n.unary(UnaryKind::Tanh, n.scaled(scores, cap.recip())?)?, cap),
    }
}

/// What is added to the `scores` to shut keys out, if anything.
fn bias(n: &Node, scores: Value) -> Result<Option<Value>> {
    let additive = |mask| match n.dtype(mask) {
        DType::Bool => n.select(mask, n.scalar(scores, 0)?, n.scalar(scores, f32::NEG_INFINITY)?),
        _ => n.cast(mask, n.dtype(scores)),
    };
    let (keys, mut terms) = (n.positions(n.size(scores, 3)?, 3, 4)?, Vec::new());
    if let Some(mask) = n.optional(3) {
        let last = axis_of(-1, n.rank(mask))?;
        let mut pad = Pad::new(vec![[0, 0]; last + 1], PadMode::Constant);
        let sizes = n.ty(scores).shape[3].fixed().zip(n.ty(mask).shape[last].fixed().filter(|&size| size > 1));
        (pad.pads[last][1], pad.value) = (sizes.map_or(0, |(all, given)| all as i64 - given as i64), f32::NEG_INFINITY);
        terms.push(if pad.pads[last][1] > 0 { n.op(pad, &[additive(mask)?])? } else { additive(mask)? });
    }
    if n.flag("is_causal", false) {
        if n.optional(6).is_some() {
            return unsupported("both `is_causal` and `nonpad_kv_seqlen`");
        }
        let past = n.optional(4).map(|past| n.size(past, 2)).transpose()?;
        let queries = n.biased(n.positions(n.size(scores, 2)?, 2, 4)?, past)?;
        terms.push(additive(n.binary(BinaryKind::LessEqual, keys, queries)?)?);
    }
    if let Some(lengths) = n.optional(6) {
        terms.push(additive(n.binary(BinaryKind::Less, keys, n.along(lengths, 0, 4)?)?)?);
    }
    terms.into_iter().try_fold(None, |sum, term| n.biased(term, sum).map(Some))
}

fn attention(n: &Node) -> Result<Vec<Value>> {
    let query = by_head(n, 0, "q_num_heads")?;
    let with_past = |index, past| {
        let own = by_head(n, index, "kv_num_heads")?;
        n.optional(past).map_or(Ok(own), |past| n.concat(&[past, own], 2))
    };
    let (key, value) = (with_past(1, 4)?, with_past(2, 5)?);
    let scores = scores(n, query, key, n.optional_float("scale"))?;
    let capped = capped(n, scores)?;
    let masked = n.biased(capped, bias(n, scores)?)?;
    let mut shares = n.op(Softmax::new(3), &[masked])?;
    if n.optional(3).or(n.optional(6)).is_some() {
        // A query with every key shut out attends to nothing.
        shares = n.select(n.unary(UnaryKind::IsNan, shares)?, n.scalar(shares, 0)?, shares)?;
    }
    let y = like_input(n, n.matmul(shares, for_each_head(n, value, query)?, false)?)?;
    let shown = [scores, capped, masked, shares].get(n.int("qk_matmul_output_mode", 0) as usize).copied();
    Ok([y, key, value].into_iter().chain(shown).collect())
}

fn rotary(n: &Node) -> Result {
    let x = by_head(n, 0, "num_heads")?;
    let turned = match count_of(n.int("rotary_embedding_dim", 0), "rotary_embedding_dim")? {
        0 => n.fixed_size(x, 3)?,
        turned => turned,
    };
    let table = |index| {
        let table = n.input(index)?;
        n.optional(3).map_or(Ok(table), |positions| n.op(Gather::new(0), &[table, positions]))
    };
    like_input(n, rotated(n, x, [table(1)?, table(2)?], turned, n.flag("interleaved", false))?)
}

/// `x` with the first `turned` values of each head rotated in pairs. `angles` are the cosines and sines, each
/// `[batch, position, turned / 2]`.
pub fn rotated(n: &Node, x: Value, angles: [Value; 2], turned: usize, is_interleaved: bool) -> Result {
    let width = n.fixed_size(x, 3)? as i64;
    let turned = turned as i64;
    let every_other = |first: i64| {
        let mut slice = Slice::new(vec![3], vec![first], vec![turned]);
        slice.steps.push(2);
        n.op(slice, &[x])
    };
    let (cos, sin) = (n.unsqueeze(angles[0], &[1])?, n.unsqueeze(angles[1], &[1])?);
    let mut parts = vec![if is_interleaved {
        let (first, second) = (every_other(0)?, every_other(1)?);
        let real = n.sub(n.mul(cos, first)?, n.mul(sin, second)?)?;
        let imaginary = n.add(n.mul(sin, first)?, n.mul(cos, second)?)?;
        n.merge(n.concat(&[n.unsqueeze(real, &[4])?, n.unsqueeze(imaginary, &[4])?], 4)?, 3..5)?
    } else {
        // As PyTorch's models spell it, which is what the CPU runs in one pass.
        let whole = if turned < width { n.slice(x, 3, 0..turned)? } else { x };
        let [first, second] = [0..turned / 2, turned / 2..turned].map(|half| n.slice(whole, 3, half));
        let swapped = n.concat(&[n.unary(UnaryKind::Neg, second?)?, first?], 3)?;
        n.add(n.mul(whole, n.concat(&[cos, cos], 3)?)?, n.mul(swapped, n.concat(&[sin, sin], 3)?)?)?
    }];
    if turned < width {
        parts.push(n.slice(x, 3, turned..width)?);
    }
    n.concat(&parts, 3)
}

fn causal_conv(n: &Node) -> Result<Vec<Value>> {
    let (x, weights, mut window) = (n.input(0)?, n.input(1)?, Window::default());
    window.dilation[1] = count_of(n.int("dilation", 1), "dilation")?;
    let history = (n.fixed_size(weights, 2)?.saturating_sub(1) * window.dilation[1]) as i64;
    let extended = match n.optional(3) {
        Some(past) => n.concat(&[past, x], 2)?,
        None => n.op(Pad::new(vec![[0, 0], [0, 0], [history, 0]], PadMode::Constant), &[x])?,
    };
    let operands = [Some(n.channels_last(extended)?), Some(n.channels_last(weights)?), n.optional(2)];
    let y = n.node(Conv::new(window, n.fixed_size(weights, 0)?), &operands, &[])?[0];
    let is_gated = n.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let state = Slice::new(vec![2], vec![], vec![]);
    Ok(vec![
        n.channels_first(if is_gated { n.unary(UnaryKind::Silu, y)? } else { y })?,
        n.slice_between(extended, state, n.size(x, 2)?, n.list(&[i64::MAX]))?,
    ])
}
