//! Resampling images.

use qcc_ir::ops::{BinaryKind, Coordinates, Expand, GridSample, Interpolation, PadMode, Resize};
use qcc_ir::{DType, Dim, Value, ensure};

use super::Handler::One;
use super::{Node, Result, Table};
use crate::onnx::import::node::{axes_of, count_of, unsupported};
use crate::onnx::names::{COORDINATES, NEAREST};

pub const TABLE: Table = &[
    ("Resize Upsample", One(resize)),
    ("GridSample ms.GridSample", One(grid_sample)),
    ("AffineGrid", One(affine_grid)),
];

/// What happens to one axis.
#[derive(Clone, Copy, PartialEq)]
enum Change {
    None,
    By(f32),
    To(usize),
    /// To a size, with pixels lined up as by a factor.
    Fit(usize, f32),
}

fn operator(n: &Node) -> Result<Resize> {
    let is_old = n.opset < 11 || n.op_type() == "Upsample";
    let nearest = if is_old { Interpolation::Floor } else { n.choice("nearest_mode", NEAREST)? };
    let linear = Interpolation::Linear;
    let modes = [("nearest", nearest), ("linear", linear), ("bilinear", linear), ("cubic", Interpolation::Cubic)];
    let mut resize = Resize::new(None, n.choice("mode", &modes)?, Coordinates::Asymmetric);
    if n.text("coordinate_transformation_mode", "") == "tf_half_pixel_for_nn"
        && resize.interpolation == Interpolation::Floor
    {
        (resize.interpolation, resize.coordinates) = (Interpolation::Nearest, Coordinates::HalfPixel);
    } else if !is_old {
        resize.coordinates = n.choice("coordinate_transformation_mode", COORDINATES)?;
    }
    resize.cubic_a = n.float("cubic_coeff_a", -0.75);
    (resize.exclude_outside, resize.antialias) = (n.flag("exclude_outside", false), n.flag("antialias", false));
    n.ignore(&["extrapolation_value", "keep_aspect_ratio_policy"]);
    Ok(resize)
}

fn changes_by_sizes(n: &Node, x: Value, axes: &[usize], sizes: &[i64]) -> Result<Vec<Change>> {
    let sizes: Vec<_> = sizes.iter().map(|&size| count_of(size, "size")).collect::<Result<_>>()?;
    let policies =
        [("stretch", None), ("not_larger", Some(f32::min as fn(_, _) -> _)), ("not_smaller", Some(f32::max))];
    let Some(pick) = n.choice("keep_aspect_ratio_policy", &policies)? else {
        // A traced model keeps the batch size that it was traced with, whatever its input says.
        let stays = |axis: usize, size| n.ty(x).shape[axis].fixed().map_or(axis == 0, |old| old == size);
        return Ok(axes
            .iter()
            .zip(sizes)
            .map(|(&axis, to)| if stays(axis, to) { Change::None } else { Change::To(to) })
            .collect());
    };
    let old: Vec<_> = axes.iter().map(|&axis| Ok(n.fixed_size(x, axis)? as f32)).collect::<Result<_>>()?;
    let factor = old.iter().zip(sizes).map(|(old, new)| new as f32 / old).reduce(pick).unwrap_or(1.0);
    Ok(old.iter().map(|old| Change::Fit((old * factor).round() as usize, factor)).collect())
}

fn resize(n: &Node) -> Result {
    let mut resize = operator(n)?;
    let x = if resize.picks_pixels() { n.moved(0)? } else { n.input(0)? };
    let (rank, shape) = (n.rank(x), n.ty(x).shape);
    let axes = n.ints("axes").map_or(Ok((0..rank).collect()), |axes| axes_of(axes, rank))?;
    let scales_at = if n.inputs.len() == 2 { 1 } else { 2 };
    if !n.knows_from(scales_at) {
        let stretches = n.text("keep_aspect_ratio_policy", "stretch") == "stretch" && axes.iter().copied().eq(0..4);
        let sizes = n.optional(3).filter(|_| stretches && rank == 4);
        let keeps_channels =
            |sizes| n.dims_in(sizes).is_ok_and(|dims| dims.len() == 4 && dims[1].must_equal(&shape[1]));
        let Some(sizes) = sizes.filter(|&sizes| keeps_channels(sizes)) else { return n.defer(rank) };
        let sizes = n.slice(sizes, 0, 2..4)?;
        let known: Option<Vec<_>> = n.dims_in(sizes)?.iter().map(Dim::fixed).collect();
        resize.size = known.and_then(|known| known.try_into().ok());
        let operands = [Some(n.channels_last(x)?), Some(sizes).filter(|_| resize.size.is_none())];
        return n.channels_first(n.node(resize, &operands, &[])?[0]);
    }
    let scales = n.setting(scales_at).map_or_else(|| n.floats("scales").to_vec(), |scales| scales.to_f32().into());
    let listed = match n.setting(3).filter(|sizes| sizes.len() == axes.len()) {
        Some(sizes) => changes_by_sizes(n, x, &axes, &sizes.to_i64())?,
        None => scales.iter().map(|&factor| if factor == 1.0 { Change::None } else { Change::By(factor) }).collect(),
    };
    ensure!(listed.len() == axes.len(), "it needs a scale or a size for each of {} axes", axes.len());
    let mut changes = vec![Change::None; rank];
    axes.into_iter().zip(listed).for_each(|(axis, change)| changes[axis] = change);
    if n.opset < 11 && resize.interpolation == Interpolation::Floor {
        return old_nearest(n, resize, x, &changes);
    }
    resampled(n, resize, x, &changes)
}

/// Operator set 10 leaves open which pixel is nearest. ONNX Runtime rounds up along an axis that shrinks, and down
/// along one that grows.
fn old_nearest(n: &Node, resize: Resize, x: Value, changes: &[Change]) -> Result {
    let only = |shrinking: bool| -> Vec<_> {
        let is_kept = |change: &Change| matches!(change, Change::By(factor) if *factor < 1.0) == shrinking;
        changes.iter().map(|change| if is_kept(change) { *change } else { Change::None }).collect()
    };
    let mut rounding_up = resize.clone();
    rounding_up.interpolation = Interpolation::Ceil;
    resampled(n, resize, resampled(n, rounding_up, x, &only(true))?, &only(false))
}

fn resampled(n: &Node, mut resize: Resize, x: Value, changes: &[Change]) -> Result {
    let rank = changes.len();
    if changes.iter().all(|&change| change == Change::None) {
        return Ok(x);
    }
    let stays = |axis: usize| changes[axis] == Change::None;
    if !matches!(rank, 3 | 4) || !stays(0) || !(stays(1) || stays(rank - 1)) {
        return unsupported("anything but the one or two spatial axes resized");
    }
    let spatial = if stays(1) { 2..rank } else { 1..rank - 1 };
    let (mut sizes, mut factors) = ([Some(1); 2], [Some(1.0); 2]);
    for (axis, slot) in spatial.clone().zip(4 - rank..) {
        let old = n.ty(x).shape[axis].fixed();
        (sizes[slot], factors[slot]) = match changes[axis] {
            Change::None => (old, Some(1.0)),
            Change::By(factor) => (None, Some(factor)),
            Change::To(size) => (Some(size), None),
            Change::Fit(size, factor) => (Some(size), Some(factor)),
        };
        let is_fractional = old.zip(factors[slot]).is_some_and(|(old, factor)| (old as f32 * factor).fract() != 0.0);
        if is_fractional && resize.coordinates == Coordinates::AlignCorners {
            return unsupported("`align_corners` at a fractional size (ONNX's specification and tests disagree there)");
        }
    }
    resize.size = sizes[0].zip(sizes[1]).map(Into::into);
    resize.scale = factors[0].zip(factors[1]).map(Into::into);
    let mut operands = vec![if stays(1) { n.channels_last(x)? } else { x }];
    if resize.size.is_none() && resize.scale.is_none() {
        // One axis is given a size, and the other keeps a free one.
        let size = |(axis, size): (usize, Option<usize>)| {
            size.map_or_else(|| n.size(x, axis), |size| Ok(n.list(&[size as i64])))
        };
        let sizes: Vec<_> = spatial.zip(sizes).map(size).collect::<Result<_>>()?;
        operands.push(n.concat(&sizes, 0)?);
    }
    let y = n.op(resize, &operands)?;
    if stays(1) { n.channels_first(y) } else { Ok(y) }
}

fn grid_sample(n: &Node) -> Result {
    use Interpolation::{Cubic, Linear, Nearest};
    let x = n.input(0)?;
    if n.rank(x) != 4 {
        return unsupported("other than 2 spatial axes");
    }
    let modes = [("linear", Linear), ("bilinear", Linear), ("nearest", Nearest), ("cubic", Cubic), ("bicubic", Cubic)];
    let borders = [("zeros", PadMode::Constant), ("border", PadMode::Edge), ("reflection", PadMode::Reflect)];
    let sampler =
        GridSample::new(n.choice("mode", &modes)?, n.choice("padding_mode", &borders)?, n.flag("align_corners", false));
    n.channels_first(n.op(sampler, &[n.channels_last(x)?, n.input(1)?])?)
}

/// The positions, for `GridSample`, to which each matrix of a batch takes an even grid from −1 to 1.
fn affine_grid(n: &Node) -> Result {
    let (matrices, sizes) = (n.input(0)?, n.cast(n.input(1)?, DType::I64)?);
    let axes = n.fixed_size(sizes, 0)?.saturating_sub(2);
    ensure!(matches!(axes, 2 | 3), "its size should have 4 or 5 numbers");
    let aligns_corners = n.flag("align_corners", false);
    let spatial = n.slice(sizes, 0, 2..i64::MAX)?;
    let spread = n.concat(&[spatial, n.list(&[1])], 0)?;
    let mut coordinates = Vec::new();
    for axis in (0..axes).rev() {
        let size = n.slice(spatial, 0, axis as i64..axis as i64 + 1)?;
        let places = n.cast(n.positions(size, axis, axes + 1)?, n.dtype(matrices))?;
        let mut span = n.cast(size, n.dtype(matrices))?;
        let mut steps = n.scaled(places, 2)?;
        if aligns_corners {
            span = n.with_number(BinaryKind::Max, n.with_number(BinaryKind::Sub, span, 1)?, 1)?;
        } else {
            steps = n.with_number(BinaryKind::Add, steps, 1)?;
        }
        coordinates.push(n.op(Expand, &[n.with_number(BinaryKind::Sub, n.div(steps, span)?, 1)?, spread])?);
    }
    coordinates.push(n.op(Expand, &[n.scalar(matrices, 1)?, spread])?);
    let points = n.merge(n.concat(&coordinates, axes)?, 0..axes)?;
    n.reshape(n.matmul(points, matrices, true)?, &[n.size(matrices, 0)?, spatial, n.list(&[axes as i64])])
}
