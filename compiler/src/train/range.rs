//! The range of a fake-quant while it trains.

use qcc_ir::ops::{BinaryKind, FakeQuant, ReduceKind};
use qcc_ir::{Builder, Error, Granularity, Grid, OpError, Tensor, Value};

use super::network::{Update, Variable};
use super::options::{CustomFakeQuant, FakeQuantSite};

/// How much of an averaged range each batch replaces.
const AVERAGING: f32 = 0.02;

#[derive(Clone)]
pub(super) struct Range {
    /// The grid that it starts as.
    grid: Grid,
    /// The variables that hold its ends, unless it is fixed. A symmetric range has only the high one.
    moving: Option<(Option<usize>, usize)>,
}

impl Range {
    pub fn fixed(grid: &Grid) -> Self {
        Self { grid: grid.clone(), moving: None }
    }

    /// A range whose ends are added to `variables`.
    pub fn moving(grid: &Grid, name: &str, is_averaged: bool, variables: &mut Vec<Variable>) -> Self {
        let (storage, mut range) = (grid.storage(), Self::fixed(grid));
        if matches!(grid.granularity(), Granularity::Block { .. }) || storage.bits() > 16 {
            return range;
        }
        // An end moves by about as many steps as a weight does, but a finer grid than 8 bits gives no reason to crawl.
        let steps = ((storage.max() - storage.min()) / 2).clamp(1, 127) as f32;
        let update = || if is_averaged { Update::Averaged } else { Update::Scaled { unit: 1.0 / steps } };
        let mut add = |end: &str, code| {
            variables.push(Variable { name: format!("{name}.{end}"), start: range.end(code), update: update() });
            variables.len() - 1
        };
        let middle = if storage.is_signed() { 0 } else { (storage.max() + 1) / 2 };
        let is_symmetric = grid.zero_points().iter().all(|&zero_point| zero_point == middle);
        range.moving = Some(((!is_symmetric).then(|| add("min", storage.min())), add("max", storage.max())));
        range
    }

    /// The real value of `code` on the starting grid, for each scale.
    fn end(&self, code: i32) -> Tensor {
        let pairs = self.grid.scales().iter().zip(self.grid.zero_points());
        Tensor::vector(pairs.map(|(scale, zero_point)| scale * (code - zero_point) as f32).collect())
    }

    /// The low end of a symmetric range over its high end.
    fn ratio(&self) -> f32 {
        let (storage, zero_point) = (self.grid.storage(), self.grid.zero_point());
        (storage.min() - zero_point) as f32 / (storage.max() - zero_point) as f32
    }

    fn axis(&self) -> Option<usize> {
        if let Granularity::Axis(axis) = self.grid.granularity() { Some(axis) } else { None }
    }

    fn op(&self) -> FakeQuant {
        let Some((min, _)) = self.moving else { return FakeQuant::fixed(self.grid.clone()) };
        let mut op = FakeQuant::ranged(self.grid.storage(), self.axis());
        op.symmetric = min.is_none();
        op
    }

    /// Adds the fake-quant of `x`. `variables` holds the graph's value for each variable.
    pub fn apply(
        &self,
        b: &Builder<'_>,
        (name, is_weight, x): (&str, bool, Value),
        variables: &[Value],
        custom: Option<&CustomFakeQuant>,
    ) -> Result<Value, Error> {
        let storage = self.grid.storage();
        let [min, max] = match self.moving {
            Some((Some(min), max)) => [variables[min], variables[max]],
            Some((None, max)) => [b.mul(variables[max], self.ratio())?, variables[max]],
            None => [storage.min(), storage.max()].map(|code| b.constant(self.end(code))),
        };
        if let Some(custom) = custom.filter(|_| self.grid.is_per_tensor() || self.axis().is_some()) {
            let shape = self.spread_shape(&b.shape(x)?);
            let (min, max) = (b.reshape(min, &shape)?, b.reshape(max, &shape)?);
            if let Some(rounded) = custom(b, &FakeQuantSite { name: name.to_owned(), is_weight, storage, x, min, max })?
            {
                let (wanted, found) = (b.shape(x)?, b.shape(rounded)?);
                let wrong = || {
                    OpError::mismatch("the shape of a custom fake-quant", format!("{wanted:?}"), format!("{found:?}"))
                };
                return if wanted == found { Ok(rounded) } else { Err(b.error(wrong())) };
            }
        }
        b.node(self.op(), &[x, min, max][..if self.moving.is_some() { 3 } else { 1 }])
    }

    /// The shape in which one value for each scale broadcasts to a tensor of `shape`.
    pub fn spread_shape(&self, shape: &[usize]) -> Vec<usize> {
        (0..shape.len()).map(|axis| if self.axis() == Some(axis) { shape[axis] } else { 1 }).collect()
    }

    /// Moves the ends, in `averaged`, towards the extremes of `tensors`.
    pub fn average(&self, b: &Builder<'_>, tensors: &[Value], averaged: &mut [Value]) -> Result<(), Error> {
        let Some((min, max)) = self.moving else { return Ok(()) };
        let extreme = |reduce, combine| {
            let zero = b.constant(Tensor::scalar(0f32));
            tensors.iter().try_fold(zero, |seen, &x| b.binary(combine, seen, b.reduce_all(reduce, x)?))
        };
        let (lowest, highest) =
            (extreme(ReduceKind::Min, BinaryKind::Min)?, extreme(ReduceKind::Max, BinaryKind::Max)?);
        let targets = match min {
            Some(min) => vec![(min, lowest), (max, highest)],
            None => vec![(max, b.binary(BinaryKind::Max, highest, b.div(lowest, self.ratio())?)?)],
        };
        for (end, seen) in targets {
            averaged[end] = b.add(averaged[end], b.mul(b.sub(seen, averaged[end])?, AVERAGING)?)?;
        }
        Ok(())
    }

    /// The grid for these values of the variables.
    pub fn frozen(&self, variables: &[Tensor]) -> Result<Grid, OpError> {
        let Some((min, max)) = self.moving else { return Ok(self.grid.clone()) };
        let max = variables[max].to_f32();
        let min = min.map_or_else(|| max.iter().map(|max| max * self.ratio()).collect(), |min| variables[min].to_f32());
        self.op().grid_for(&min, &max)
    }
}
