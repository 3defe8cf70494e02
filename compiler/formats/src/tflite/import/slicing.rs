//! Operators that take parts of a tensor.

use qcc_ir::limits::MAX_RANK;
use qcc_ir::ops::{Binary, Gather, GatherNd, Slice};
use qcc_ir::{Dim, Tensor, Value};

use super::site::{Site, axis, invalid, size};
use crate::tflite::file::fields::{gather, pack, strided_slice};
use qcc_ir::diagnostic::Result;

pub(super) const OPEN_END: i64 = i32::MAX as i64;

/// The cuts of one slice, gathered axis by axis.
#[derive(Default)]
struct Cuts(Slice);

impl Cuts {
    fn add(&mut self, axis: usize, start: i64, end: i64, step: i64) {
        if (start, end, step) != (0, OPEN_END, 1) {
            self.0.axes.push(axis);
            self.0.starts.push(start);
            self.0.ends.push(end);
            self.0.steps.push(step);
        }
    }

    fn apply(mut self, site: &mut Site<'_, '_>, x: Value) -> Result<Value> {
        if self.0.steps.iter().all(|&step| step == 1) {
            self.0.steps.clear();
        }
        if self.0.axes.is_empty() { Ok(x) } else { site.add(self.0, &[x]) }
    }
}

/// Whether the inputs after the first, which say where to cut, are known.
fn knows_bounds(site: &mut Site<'_, '_>) -> Result<bool> {
    let bounds = [site.input(1)?, site.input(2)?];
    Ok(bounds.iter().all(|&bound| site.graph().known(bound).is_some()))
}

pub(super) fn slice(site: &mut Site<'_, '_>) -> Result<()> {
    if !knows_bounds(site)? {
        return super::windows::slice(site);
    }
    let (x, starts, sizes) = (site.input(0)?, site.ints(1, "a slice's start")?, site.ints(2, "a slice's size")?);
    let mut cuts = Cuts::default();
    for (axis, (start, length)) in starts.into_iter().zip(sizes).enumerate() {
        let end = if length == -1 { OPEN_END } else { (size(start)? + size(length)?) as i64 };
        cuts.add(axis, start, end, 1);
    }
    let y = cuts.apply(site, x)?;
    site.finish(y)
}

pub(super) fn strided_slice(site: &mut Site<'_, '_>) -> Result<()> {
    use strided_slice::{BEGIN_MASK, ELLIPSIS_MASK, END_IS_OFFSET, END_MASK, NEW_AXIS_MASK, SHRINK_MASK};
    let (mut x, options) = (site.input(0)?, site.options);
    let steps = site.ints(3, "a slice's step")?;
    let (count, rank) = (steps.len(), site.ty(x).rank());
    let bounds = [site.input(1)?, site.input(2)?];
    if bounds.iter().any(|&bound| site.ty(bound).fixed_shape() != Some(vec![count])) || count > 2 * MAX_RANK {
        return Err(invalid("it needs a start, an end and a step for each axis"));
    }
    let (open_starts, open_ends) = (options.get(BEGIN_MASK)?, options.get(END_MASK)?);
    let (ellipsis, added, shrunk) =
        (options.get(ELLIPSIS_MASK)?, options.get(NEW_AXIS_MASK)?, options.get(SHRINK_MASK)?);
    let is_set = |mask: i32, position: usize| mask >> position & 1 == 1;

    // For each axis of the result, the operand's axis that it comes from, unless it is new.
    let (mut cuts, mut sources, mut next) = (Cuts::default(), Vec::new(), 0);
    for (position, &step) in steps.iter().enumerate() {
        let (first, last) = if step > 0 { (0, OPEN_END) } else { (-1, -OPEN_END) };
        let mut start = site.entry_of(1, position)?;
        let mut end = site.entry_of(2, position)?;
        if options.flag(END_IS_OFFSET)? {
            end = site.add(Binary::ADD, &[start, end])?;
        }
        if is_set(open_starts, position) {
            start = site.constant(Tensor::scalar(if is_set(shrunk, position) { 0 } else { first }));
        }
        if is_set(open_ends, position) {
            end = site.constant(Tensor::scalar(last));
        }
        if is_set(ellipsis, position) {
            let later = (position + 1..count).filter(|&later| !is_set(added, later)).count();
            let end = rank.saturating_sub(later).max(next);
            sources.extend((next..end).map(Some));
            next = end;
        } else if is_set(added, position) {
            sources.push(None);
        } else if is_set(shrunk, position) {
            match site.known_int(start) {
                Some(start) => cuts.add(next, start, if start == -1 { OPEN_END } else { start.saturating_add(1) }, 1),
                None => {
                    let place = site.reshaped(start, &[1.into()])?;
                    x = site.add(Gather::new(next), &[x, place])?;
                }
            }
            next += 1;
        } else {
            // A backward walk from before the first element takes nothing, where the IR's starts at that element.
            let starts_outside =
                |start: i64| step < 0 && site.size_of(x, next).is_ok_and(|size| start < -(size as i64));
            match site.known_int(start).zip(site.known_int(end)) {
                Some((start, _)) if starts_outside(start) => cuts.add(next, 0, 0, 1),
                Some((start, end)) => cuts.add(next, start, end, step),
                None => x = site.between(x, next, [start, end], step)?,
            }
            sources.push(Some(next));
            next += 1;
        }
    }
    sources.extend((next..rank).map(Some));
    let cut = cuts.apply(site, x)?;
    let ty = site.ty(cut);
    let shape = sources.into_iter().map(|source| source.map_or(Ok(1.into()), |axis| ty.dim(axis).cloned()));
    let y = site.reshaped(cut, &shape.collect::<Result<Vec<Dim>, _>>()?)?;
    site.finish(y)
}

pub(super) fn reverse(site: &mut Site<'_, '_>) -> Result<()> {
    let (x, mut cuts) = (site.input(0)?, Cuts::default());
    for value in site.ints(1, "a list of axes")? {
        cuts.add(axis(value, site.ty(x).rank())?, -1, -OPEN_END, -1);
    }
    let y = cuts.apply(site, x)?;
    site.finish(y)
}

fn split_into(site: &mut Site<'_, '_>, x: Value, axis: usize, sizes: &[usize], drops_axis: bool) -> Result<()> {
    let length = site.size_of(x, axis)?;
    if sizes.len() != site.output_count() || sizes.iter().sum::<usize>() != length {
        return Err(invalid(format!("an axis of {length} does not split into its {} results", site.output_count())));
    }
    let (mut start, mut shape) = (0, site.ty(x).shape);
    shape.remove(axis);
    for (position, &size) in sizes.iter().enumerate() {
        let part = if size == length { x } else { site.sliced(x, axis, start, size)? };
        let part = if drops_axis { site.reshaped(part, &shape)? } else { part };
        site.define(position, part)?;
        start += size;
    }
    Ok(())
}

pub(super) fn split(site: &mut Site<'_, '_>) -> Result<()> {
    let (x, count) = (site.input(1)?, site.output_count());
    let axis = axis(site.int(0, "an axis")?, site.ty(x).rank())?;
    split_into(site, x, axis, &vec![site.size_of(x, axis)? / count; count], false)
}

pub(super) fn split_by_sizes(site: &mut Site<'_, '_>) -> Result<()> {
    let (x, given) = (site.input(0)?, site.ints(1, "a list of sizes")?);
    let axis = axis(site.int(2, "an axis")?, site.ty(x).rank())?;
    let mut sizes: Vec<_> = given.iter().map(|&value| size(value.max(0))).collect::<Result<_>>()?;
    if let Some(rest) = given.iter().position(|&value| value == -1) {
        sizes[rest] = site.size_of(x, axis)?.saturating_sub(sizes.iter().sum());
    }
    split_into(site, x, axis, &sizes, false)
}

pub(super) fn unpack(site: &mut Site<'_, '_>) -> Result<()> {
    let x = site.input(0)?;
    let axis = axis(site.options.get(pack::AXIS)?, site.ty(x).rank())?;
    split_into(site, x, axis, &vec![1; site.output_count()], true)
}

fn look_up(site: &mut Site<'_, '_>, table: Value, indices: Value, axis: usize) -> Result<()> {
    let table = if site.result_elem()?.is_float() { site.real(table)? } else { table };
    let y = site.add(Gather::new(axis), &[table, indices])?;
    site.finish(y)
}

pub(super) fn gather(site: &mut Site<'_, '_>) -> Result<()> {
    let (table, indices) = (site.input(0)?, site.input(1)?);
    let along = axis(site.options.get(gather::AXIS)?, site.ty(table).rank())?;
    let index_rank = site.ty(indices).rank();
    let batch_axes = match site.options.get(gather::BATCH_DIMS)? {
        count @ ..0 => axis(count, index_rank)?,
        count => count as usize,
    };
    if batch_axes == 0 {
        return look_up(site, table, indices, along);
    }
    if batch_axes > along.min(index_rank) {
        return Err(invalid(format!("it cannot have {batch_axes} batch axes")));
    }
    // `gather_nd` picks along the axis that follows the batch axes, so any that lie between move out of the way.
    let table = rotated(site, table, batch_axes..along + 1, 1)?;
    let mut as_places = site.ty(indices).shape;
    as_places.push(1.into());
    let places = site.reshaped(indices, &as_places)?;
    let picked = site.add(GatherNd::new(batch_axes), &[table, places])?;
    let between = along - batch_axes;
    let y = rotated(site, picked, batch_axes..index_rank + between, between)?;
    site.finish(y)
}

/// `x` with the last `count` of `axes` moved before the others.
fn rotated(site: &mut Site<'_, '_>, x: Value, axes: std::ops::Range<usize>, count: usize) -> Result<Value> {
    let mut perm: Vec<_> = (0..site.ty(x).rank()).collect();
    perm[axes].rotate_right(count);
    if perm.is_sorted() { Ok(x) } else { site.transposed(x, &perm) }
}

pub(super) fn embedding_lookup(site: &mut Site<'_, '_>) -> Result<()> {
    let (indices, table) = (site.input(0)?, site.weights(1, &site.result_elem()?)?);
    look_up(site, table, indices, 0)
}

pub(super) fn gather_nd(site: &mut Site<'_, '_>) -> Result<()> {
    let operands = [site.input(0)?, site.input(1)?];
    let y = site.add(GatherNd::new(0), &operands)?;
    site.finish(y)
}
