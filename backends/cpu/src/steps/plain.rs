//! Elementwise operators on plain integers and booleans: indices, masks and sums.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::{Binary, BinaryKind, Cast, Unary, UnaryKind, Where};
use qcc_ir::{DType, ElemType, NodeId, OpError, for_each_offset};
use qcc_kernels::broadcast_strides;

use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Io, Planned, Step};

/// Elements are widened to `i64` this many at a time, which stays in the first-level cache.
const BLOCK: usize = 256;

#[derive(Clone, Copy)]
enum Function {
    Binary(BinaryKind),
    Select,
    Identity,
    Not,
    /// Brings a truncated float within these bounds.
    Saturate(i64, i64),
}

struct Integers {
    function: Function,
    operands: Vec<Operand>,
    result: DType,
    /// The length of the result's rows, along which each operand either moves or stays.
    row_len: usize,
}

struct Operand {
    dtype: DType,
    row_starts: Vec<usize>,
    moves: bool,
}

/// The values that an integer type holds, if an `i64` holds them all.
fn bounds(elem: &ElemType) -> Option<(i64, i64)> {
    Some(match elem {
        ElemType::Plain(DType::Bool) => (0, 1),
        ElemType::Plain(DType::U8) => (0, u8::MAX.into()),
        ElemType::Plain(DType::I8) => (i8::MIN.into(), i8::MAX.into()),
        ElemType::Plain(DType::U16) => (0, u16::MAX.into()),
        ElemType::Plain(DType::I16) => (i16::MIN.into(), i16::MAX.into()),
        ElemType::Plain(DType::U32) => (0, u32::MAX.into()),
        ElemType::Plain(DType::I32) => (i32::MIN.into(), i32::MAX.into()),
        ElemType::Plain(DType::I64) => (i64::MIN, i64::MAX),
        _ => return None,
    })
}

fn function(cx: &Context<'_>, id: NodeId) -> Option<Function> {
    let node = &cx.graph[id];
    let first = &cx.graph.ty(node.operand(0)?).elem;
    let result = &node.ty().elem;
    if node.is::<Cast>() && *first == ElemType::F32 && result.dtype() != DType::Bool {
        return bounds(result).map(|(low, high)| Function::Saturate(low, high));
    }
    bounds(first)?;
    if node.is::<Cast>() {
        return (*result == ElemType::F32 || bounds(result).is_some()).then_some(Function::Identity);
    }
    bounds(result)?;
    if node.is::<Where>() {
        return Some(Function::Select);
    }
    if node.op_as::<Unary>().is_some_and(|op| op.kind == UnaryKind::Not) && first.dtype() == DType::Bool {
        return Some(Function::Not);
    }
    node.op_as::<Binary>().map(|op| Function::Binary(op.kind))
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = &cx.graph[id];
    if node.is::<Cast>() && node.ty().elem.dtype() == DType::Bool && cx.graph.ty(node.operand(0)?).elem == ElemType::F32
    {
        return Some(Planned::from_fn("is not zero", node.present_operands(), |io| {
            let values = cast_slice::<u8, f32>(io.inputs[0]);
            io.outputs[0].iter_mut().zip(values).for_each(|(out, &x)| *out = u8::from(x != 0.0));
        }));
    }
    let function = function(cx, id)?;
    cx.planned(id, cx.graph[id].present_operands(), move |sizes| bind(sizes, id, function))
}

fn bind(cx: &Sizes<'_>, id: NodeId, function: Function) -> Option<Bound> {
    let node = &cx.graph[id];
    let shape = cx.shape(id.value());
    let strides: Vec<_> = node.present_operands().map(|x| broadcast_strides(&cx.shape(x), shape.len())).collect();
    let moving_axes = |strides: &[isize], first: usize| strides[first..].iter().filter(|&&stride| stride != 0).count();
    let makes_rows = |&first: &usize| {
        let long_axes = shape[first..].iter().filter(|&&size| size > 1).count();
        strides.iter().all(|strides| [0, long_axes].contains(&moving_axes(strides, first)))
    };
    let first = (0..=shape.len()).find(makes_rows)?;
    let mut operands = Vec::new();
    for (x, strides) in node.present_operands().zip(&strides) {
        let mut row_starts = Vec::new();
        for_each_offset(&shape[..first], 0, &strides[..first], |start| row_starts.push(start));
        operands.push(Operand {
            dtype: cx.graph.ty(x).elem.dtype(),
            row_starts,
            moves: moving_axes(strides, first) > 0,
        });
    }
    let step =
        Integers { function, operands, result: node.ty().elem.dtype(), row_len: shape[first..].iter().product() };
    Some(Bound::new("plain integers", step))
}

impl Step for Integers {
    fn run(&self, io: Io<'_, '_>) -> Result<(), OpError> {
        let blocks = io.workspace.slice::<[i64; BLOCK]>(3);
        let size = self.result.size();
        for (row, out) in io.outputs[0].chunks_exact_mut(self.row_len * size).enumerate() {
            for (index, out) in out.chunks_mut(BLOCK * size).enumerate() {
                let len = out.len() / size;
                for ((operand, bytes), block) in self.operands.iter().zip(io.inputs).zip(&mut *blocks) {
                    operand.read(bytes, row, index * BLOCK, &mut block[..len]);
                }
                let [values, second, third] = blocks else { unreachable!("there are three blocks") };
                self.function.apply(&mut values[..len], second, third)?;
                narrow(&values[..len], self.result, out);
            }
        }
        Ok(())
    }
}

impl Operand {
    fn read(&self, bytes: &[u8], row: usize, column: usize, values: &mut [i64]) {
        let row = &bytes[self.row_starts[row] * self.dtype.size()..];
        if self.moves {
            widen(&row[column * self.dtype.size()..], self.dtype, values);
        } else {
            widen(row, self.dtype, &mut values[..1]);
            let value = values[0];
            values.fill(value);
        }
    }
}

impl Function {
    /// Replaces the first operand's values by the results.
    fn apply(self, values: &mut [i64], second: &[i64], third: &[i64]) -> Result<(), OpError> {
        match self {
            Self::Binary(kind) => return binary(kind, values, second),
            Self::Select => {
                for (value, (&a, &b)) in values.iter_mut().zip(second.iter().zip(third)) {
                    *value = if *value != 0 { a } else { b };
                }
            }
            Self::Identity => {}
            Self::Not => values.iter_mut().for_each(|value| *value = i64::from(*value == 0)),
            Self::Saturate(low, high) => values.iter_mut().for_each(|value| *value = (*value).clamp(low, high)),
        }
        Ok(())
    }
}

fn binary(kind: BinaryKind, values: &mut [i64], second: &[i64]) -> Result<(), OpError> {
    #[inline(always)]
    fn each(kind: BinaryKind, values: &mut [i64], second: &[i64]) -> Option<()> {
        for (value, &b) in values.iter_mut().zip(second) {
            *value = kind.on_integers(*value, b)?;
        }
        Some(())
    }
    // The common kinds each get a loop without the choice in it.
    macro_rules! specialised {
        ($($kind:ident)*) => {
            match kind {
                $(BinaryKind::$kind => each(BinaryKind::$kind, values, second),)*
                _ => each(kind, values, second),
            }
        };
    }
    specialised!(Add Sub Mul Min Max Equal NotEqual Less LessEqual Greater GreaterEqual And Or)
        .ok_or_else(|| OpError::Invalid("an integer is divided by zero".into()))
}

/// Reads as many elements as `values` holds. Floats are truncated.
fn widen(bytes: &[u8], dtype: DType, values: &mut [i64]) {
    macro_rules! read {
        ($type:ty) => {
            values.iter_mut().zip(cast_slice::<u8, $type>(bytes)).for_each(|(value, &x)| *value = x as i64)
        };
    }
    match dtype {
        DType::Bool | DType::U8 => read!(u8),
        DType::I8 => read!(i8),
        DType::U16 => read!(u16),
        DType::I16 => read!(i16),
        DType::U32 => read!(u32),
        DType::I32 => read!(i32),
        DType::F32 => read!(f32),
        _ => values.copy_from_slice(&cast_slice(bytes)[..values.len()]),
    }
}

/// Integers wrap.
fn narrow(values: &[i64], dtype: DType, out: &mut [u8]) {
    macro_rules! write {
        ($type:ty) => {
            cast_slice_mut::<u8, $type>(out).iter_mut().zip(values).for_each(|(out, &value)| *out = value as $type)
        };
    }
    match dtype {
        DType::Bool => out.iter_mut().zip(values).for_each(|(out, &value)| *out = u8::from(value != 0)),
        DType::U8 | DType::I8 => write!(u8),
        DType::U16 | DType::I16 => write!(u16),
        DType::U32 | DType::I32 => write!(u32),
        DType::F32 => write!(f32),
        _ => out.copy_from_slice(cast_slice(values)),
    }
}
