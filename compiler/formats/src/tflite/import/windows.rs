//! Reading and writing a part of a tensor whose place is only known while the model runs, as a loop's body does.

use qcc_ir::diagnostic::Result;
use qcc_ir::ops::{Binary, BinaryKind, Concat, Expand, Gather, Reshape, Scatter, Slice, Where};
use qcc_ir::{DType, Tensor, Value};

use super::site::{Site, invalid, size};
use super::slicing::OPEN_END;

impl Site<'_, '_> {
    fn long_input(&mut self, position: usize) -> Result<Value> {
        let value = self.input(position)?;
        self.convert(value, DType::I64.into())
    }

    /// `length` places in a row, from the scalar `start`.
    fn run_from(&mut self, start: Value, length: usize) -> Result<Value> {
        qcc_ir::check_memory(length * size_of::<i64>())?;
        let steps = self.constant(Tensor::vector((0..length as i64).collect()));
        self.add(Binary::ADD, &[start, steps])
    }

    /// `x` between two scalars along `axis`.
    pub(super) fn between(&mut self, x: Value, axis: usize, [start, end]: [Value; 2], step: i64) -> Result<Value> {
        let bounds = [self.add(Reshape::to(&[1]), &[start])?, self.add(Reshape::to(&[1]), &[end])?];
        let mut slice = Slice::new(vec![axis], Vec::new(), Vec::new());
        slice.steps = if step == 1 { Vec::new() } else { vec![step] };
        self.add(slice, &[x, bounds[0], bounds[1]])
    }

    /// The entry at `index` of the list of integers at `position` among the inputs.
    pub(super) fn entry_of(&mut self, position: usize, index: usize) -> Result<Value> {
        let list = self.long_input(position)?;
        self.pick(list, 0, index as i64)
    }

    /// The number in a scalar, if it is known.
    pub(super) fn known_int(&self, scalar: Value) -> Option<i64> {
        self.graph().known(scalar)?.to_i64().first().copied()
    }
}

/// A `SLICE` whose start or size is computed. A known size stays known.
pub(super) fn slice(site: &mut Site<'_, '_>) -> Result<()> {
    let mut x = site.input(0)?;
    for axis in 0..site.ty(x).rank() {
        let (start, length) = (site.entry_of(1, axis)?, site.entry_of(2, axis)?);
        x = match (site.known_int(start), site.known_int(length)) {
            (Some(0), Some(-1)) => x,
            (_, Some(length)) if site.ty(x).shape[axis].fixed() == usize::try_from(length).ok() && length >= 0 => x,
            (Some(start), Some(length @ 0..)) => site.sliced(x, axis, size(start)?, size(length)?)?,
            (None, Some(length @ 0..)) => {
                let places = site.run_from(start, size(length)?)?;
                site.add(Gather::new(axis), &[x, places])?
            }
            _ => {
                // A size of −1 is all the rest.
                let zero = site.constant(Tensor::scalar(0i64));
                let is_open = site.add(Binary::new(BinaryKind::Less), &[length, zero])?;
                let ends = [site.constant(Tensor::scalar(OPEN_END)), site.add(Binary::ADD, &[start, length])?];
                let end = site.add(Where, &[is_open, ends[0], ends[1]])?;
                site.between(x, axis, [start, end], 1)?
            }
        };
    }
    site.finish(x)
}

/// `DYNAMIC_UPDATE_SLICE`. A start is moved so far that the update fits.
pub(super) fn update(site: &mut Site<'_, '_>) -> Result<()> {
    let (x, update) = (site.input(0)?, site.input(1)?);
    let update = site.convert(update, site.ty(x).elem)?;
    let (whole, part) = (site.fixed_shape(x)?, site.fixed_shape(update)?);
    if whole.len() != part.len() || whole.iter().zip(&part).any(|(whole, part)| part > whole) {
        return Err(invalid(format!("an update of the shape {part:?} does not fit into {whole:?}")));
    }
    // Along the axes after the last that is cut, whole slices are written.
    let depth = (0..whole.len()).rfind(|&axis| part[axis] != whole[axis]).map_or(0, |last| last + 1);
    if depth == 0 {
        return site.finish(update);
    }
    let spread = site.constant(Tensor::vector(part[..depth].iter().chain(&[1]).map(|&size| size as i64).collect()));
    let mut coordinates = Vec::new();
    for axis in 0..depth {
        let mut start = site.entry_of(2, axis)?;
        for (kind, bound) in [(BinaryKind::Min, whole[axis] - part[axis]), (BinaryKind::Max, 0)] {
            let bound = site.constant(Tensor::scalar(bound as i64));
            start = site.add(Binary::new(kind), &[start, bound])?;
        }
        let places = site.run_from(start, part[axis])?;
        let places = site.add(Reshape::to(&[&[part[axis]], &vec![1; depth - axis][..]].concat()), &[places])?;
        coordinates.push(site.add(Expand, &[places, spread])?);
    }
    let places = site.add(Concat::new(depth), &coordinates)?;
    let y = site.add(Scatter::new(None, None), &[x, places, update])?;
    site.finish(y)
}
