//! `fake_quant`.

use super::PassWithin;
use crate::{
    Backward, Call, Clamp, Dim, Error, Gradients, Granularity, Grid, OpError, OperandRole, Operator, Role, Signature,
    Storage, Tensor, TensorType, Tensors, Types, Value, attributes,
};

/// Rounds floats to a grid and returns them as floats, to simulate quantization.
///
/// With a `grid`, it has one operand. Without, its operands are `x, min, max`, and the grid covers that range:
/// one value each, or one for each index along `axis`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FakeQuant {
    /// The fixed grid, if the range is not in operands.
    pub grid: Option<Grid>,
    /// The integers of a grid made from operands.
    pub storage: Storage,
    /// The axis along which the operands' ranges differ.
    pub axis: Option<usize>,
    /// Whether a grid made from operands is symmetric.
    pub symmetric: bool,
    /// Whether the range is nudged, and values rounded, as TensorFlow does.
    pub tensorflow: bool,
    /// Whether qcc chose the range, so that passes may move it. One that was trained or pinned is not.
    pub movable: bool,
}

attributes!(FakeQuant { grid, storage, axis, symmetric, tensorflow, movable });

impl Default for FakeQuant {
    fn default() -> Self {
        Self { grid: None, storage: Storage::U8, axis: None, symmetric: false, tensorflow: false, movable: false }
    }
}

impl FakeQuant {
    /// The form with a fixed grid.
    pub fn fixed(grid: Grid) -> Self {
        Self { grid: Some(grid), ..Self::default() }
    }

    /// The form with its range in operands.
    pub fn ranged(storage: Storage, axis: Option<usize>) -> Self {
        Self { storage, axis, ..Self::default() }
    }

    /// The grid that these range operands give.
    pub fn grid_for(&self, min: &[f32], max: &[f32]) -> Result<Grid, OpError> {
        let granularity = self.axis.map_or(Granularity::Tensor, Granularity::Axis);
        let ranges: Vec<_> = min.iter().copied().zip(max.iter().copied()).collect();
        if !self.tensorflow {
            return Grid::covering(self.storage, granularity, &ranges, self.symmetric);
        }
        let (low, high) = (self.storage.min(), self.storage.max());
        // TensorFlow nudges on unsigned integers, whose rounding of ties differs from signed ones'.
        let first = i32::from(self.storage.is_narrow());
        let nudge = |(min, max): (f32, f32)| {
            // TensorFlow makes every value 0 for the range 0 to 0, as the finest grid nearly does.
            let scale = if min == 0.0 && max == 0.0 { 1e-18 } else { (max - min) / (high as f32 - low as f32) };
            let steps = ((first as f32 - min / scale).round() as i32).saturating_sub(first);
            (scale, steps.saturating_add(low).clamp(low, high))
        };
        let (scales, zero_points) = ranges.into_iter().map(nudge).unzip();
        Grid::new(self.storage, granularity, scales, zero_points)
    }
}

impl Operator for FakeQuant {
    fn name(&self) -> &'static str {
        "fake_quant"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let x = signature.float(0)?;
        if let Some(grid) = &self.grid {
            signature.at_most(1)?;
            x.with_elem(grid.clone()).check()?;
            return Ok(vec![x.clone()]);
        }
        signature.at_most(3)?;
        let needed = self.axis.map_or(Ok(1.into()), |axis| x.dim(axis).cloned())?;
        for index in [1, 2] {
            needed.unify(&Dim::product(&signature.float(index)?.shape), "the number of range values")?;
        }
        Ok(vec![x.clone()])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let grid = match &self.grid {
            Some(grid) => grid.clone(),
            None => self.grid_for(&call.operand(1)?.to_f32(), &call.operand(2)?.to_f32())?,
        };
        if !self.tensorflow {
            return Ok(vec![x.converted(grid)?.converted(x.elem().clone())?]);
        }
        let mut values = x.to_f32().into_owned();
        grid.for_each_run(x.shape(), |run, index| {
            let (scale, zero_point) = grid.channel(index);
            let [low, high] = [grid.storage().min(), grid.storage().max()].map(|q| (q - zero_point) as f32);
            let (min, max) = (low * scale, high * scale);
            for x in &mut values[run] {
                *x = ((Clamp { min, max }.apply(*x) - min) / scale + low + 0.5).floor() * scale;
            }
        });
        Ok(vec![Tensor::from_f32(x.elem().clone(), x.shape(), &values)?])
    }

    fn role(&self) -> Role {
        Role::Converts
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }

    /// Gradients pass straight through between the grid's ends. Below and above them they go to `min` and `max`.
    /// Unlike TensorFlow's, qcc's own form also tells the range how the rounding error grows with the step.
    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (x, dy, shape) = (b.operand(0)?, b.gradient(), b.operand_shape(0)?);
        let [low, high] = self.ends(b, &shape)?;
        let dx = b.node(PassWithin::CLOSED, &[dy, x, low, high])?;
        if self.grid.is_some() {
            return b.summed([dx]);
        }
        let (infinity, per_range) = (|sign: f32| b.constant(Tensor::scalar(sign * f32::INFINITY)), b.shape(low)?);
        let mut d_min = b.sum_to(b.node(PassWithin::OPEN, &[dy, x, infinity(-1.0), low])?, &per_range)?;
        let mut d_max = b.sum_to(b.node(PassWithin::OPEN, &[dy, x, high, infinity(1.0)])?, &per_range)?;
        if !self.tensorflow {
            let rounding = b.div(b.sum_to(b.mul(dx, b.sub(b.result(), x)?)?, &per_range)?, b.sub(high, low)?)?;
            (d_min, d_max) = (b.sub(d_min, rounding)?, b.add(d_max, rounding)?);
        }
        b.summed([dx, b.reshape(d_min, &b.operand_shape(1)?)?, b.reshape(d_max, &b.operand_shape(2)?)?])
    }
}

impl FakeQuant {
    /// The lowest and the highest point of the grid, in shapes that broadcast to `shape`.
    fn ends(&self, b: &Backward<'_>, shape: &[usize]) -> Result<[Value; 2], Error> {
        let axis = match self.grid.as_ref().map(Grid::granularity) {
            None => self.axis,
            Some(Granularity::Axis(axis)) => Some(axis),
            Some(_) => None,
        };
        let is_blocked = self.grid.as_ref().is_some_and(|grid| !grid.is_per_tensor() && axis.is_none());
        let size = |index| if is_blocked || axis == Some(index) { shape[index] } else { 1 };
        let sizes: Vec<_> = (0..shape.len()).map(size).collect();
        // They are what the most extreme values become.
        let end = |extreme: f32| {
            let probe = b.constant(Tensor::from_vec(&sizes, vec![extreme; sizes.iter().product()]));
            b.node(self.clone(), &[probe].into_iter().chain(b.optional(1)).chain(b.optional(2)).collect::<Vec<_>>())
        };
        Ok([end(f32::MIN)?, end(f32::MAX)?])
    }
}
