//! `slice`.

use super::{Pad, PadMode};
use crate::{
    Backward, Builder, Call, Dim, Entry, Error, Gradients, OpError, OperandRole, Operator, Role, Signature, Tensor,
    TensorType, Tensors, Types, Value, attributes, contiguous_strides, ensure,
};

/// Takes a strided part of a tensor. As in Python, a negative bound counts from the end, and bounds are clamped.
///
/// The bounds are attributes or, where shapes decide them, the operands `x, starts, ends`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Slice {
    /// The axes that are cut.
    pub axes: Vec<usize>,
    /// The first index on each, unless it is an operand.
    pub starts: Vec<i64>,
    /// The index that ends each, unless it is an operand.
    pub ends: Vec<i64>,
    /// The step on each. With none, all are 1.
    pub steps: Vec<i64>,
}

attributes!(Slice { axes, starts, ends, steps });

/// An end that exporters write to mean "all the rest".
const OPEN_END: i64 = i32::MAX as i64;

impl Slice {
    /// A slice with steps of 1. Leave `starts` and `ends` empty to give them as operands.
    pub fn new(axes: Vec<usize>, starts: Vec<i64>, ends: Vec<i64>) -> Self {
        Self { axes, starts, ends, steps: Vec::new() }
    }

    /// The step on the cut axis at `position` in `axes`.
    pub fn step(&self, position: usize) -> i64 {
        self.steps.get(position).copied().unwrap_or(1)
    }

    /// The first index, and the number of elements, that these bounds take from an axis of `size`.
    pub fn resolve(size: usize, start: i64, end: i64, step: i64) -> (usize, usize) {
        let size = size as i64;
        let [start, end] = [start, end].map(|bound| if bound < 0 { bound.saturating_add(size) } else { bound });
        let (start, span) = if step > 0 {
            (start.clamp(0, size), end.clamp(0, size) - start.clamp(0, size))
        } else {
            let start = start.max(0).min(size - 1);
            (start, start - end.clamp(-1, size - 1))
        };
        (start.max(0) as usize, (span.max(0) as u64).div_ceil(step.unsigned_abs().max(1)) as usize)
    }
}

impl Operator for Slice {
    fn name(&self) -> &'static str {
        "slice"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(3)?;
        let mut ty = signature.ty(0)?.clone();
        ty.check_movable()?;
        let bounds = |index, own: &[i64]| match signature.optional(index) {
            Some(_) => signature.entries(index),
            None => Ok(own.iter().copied().map(Entry::Int).collect()),
        };
        let (starts, ends, count) = (bounds(1, &self.starts)?, bounds(2, &self.ends)?, self.axes.len());
        ensure!(
            starts.len() == count && ends.len() == count,
            "it needs a start and an end for each of its {count} axes"
        );
        for (position, &axis) in self.axes.iter().enumerate() {
            let (dim, step) = (ty.dim(axis)?, self.step(position));
            ensure!(
                step != 0 && !self.axes[..position].contains(&axis),
                "axis {axis} has a step of 0, or is cut twice"
            );
            ty.shape[axis] = match (dim.fixed(), starts[position].int(), ends[position].int()) {
                (Some(size), Some(start), Some(end)) => Self::resolve(size, start, end, step).1.into(),
                (_, Some(0), Some(OPEN_END..)) if step == 1 => dim.clone(),
                (_, Some(0), None) if step == 1 => match ends[position].dim() {
                    Some(end) if dim.minus(&end) != Dim::UNKNOWN => end,
                    _ => Dim::UNKNOWN,
                },
                _ => Dim::UNKNOWN,
            };
        }
        Ok(vec![ty])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let starts = call.optional(1).map_or_else(|| self.starts.clone(), Tensor::to_i64);
        let (mut strides, mut first, shape) = (contiguous_strides(x.shape()), 0, call.shape());
        for (position, &axis) in self.axes.iter().enumerate() {
            let step = self.step(position);
            first += Self::resolve(x.shape()[axis], starts[position], 0, step).0 as isize * strides[axis];
            strides[axis] *= if shape[axis] > 1 { step as isize } else { 0 };
        }
        Ok(vec![x.strided(&shape, first, &strides)])
    }

    fn role(&self) -> Role {
        Role::MovesValues
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        signature.moved_entries(self)
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let starts =
            if b.optional(1).is_some() { b.known(1).map(|starts| starts.to_i64()) } else { Some(self.starts.clone()) };
        let Some(starts) = starts else { return Ok(None) };
        b.summed([Self { starts, ..self.clone() }.scatter(b, b.gradient(), &b.operand_shape(0)?)?])
    }
}

impl Slice {
    /// Puts `part` where this slice would take it from, in a tensor of `shape` that is 0 elsewhere.
    pub(super) fn scatter(&self, b: &Builder<'_>, mut part: Value, shape: &[usize]) -> Result<Value, Error> {
        let (mut sizes, mut pads) = (b.shape(part)?, vec![[0, 0]; shape.len()]);
        for (position, &axis) in self.axes.iter().enumerate() {
            let (count, step) = (sizes[axis], if sizes[axis] > 1 { self.step(position) } else { 1 });
            let mut first = Self::resolve(shape[axis], self.starts[position], 0, self.step(position)).0 as i64;
            if step < 0 {
                first += (count as i64 - 1) * step;
                part = b.node(Self { steps: vec![-1], ..Self::new(vec![axis], vec![-1], vec![i64::MIN]) }, &[part])?;
            }
            if step.abs() > 1 {
                let rows = [sizes[..=axis].iter().product(), 1, sizes[axis + 1..].iter().product()];
                let gaps = Pad::new(vec![[0, 0], [0, step.abs() - 1], [0, 0]], PadMode::Constant);
                sizes[axis] *= step.unsigned_abs() as usize;
                part = b.reshape(b.node(gaps, &[b.reshape(part, &rows)?])?, &sizes)?;
            }
            pads[axis] = [first, shape[axis] as i64 - first - sizes[axis] as i64];
        }
        b.node(Pad::new(pads, PadMode::Constant), &[part])
    }
}
