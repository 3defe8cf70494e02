//! `resize`.

use super::Gather;
use crate::arithmetic::Store;
use crate::{
    Backward, Call, Clamp, Dim, ElemType, Error, Gradients, Graph, Grid, NodeId, OpError, OperandRole, Operator, Role,
    Rounding, Signature, Tensor, TensorType, Tensors, Types, Values, attributes, ensure, word_attribute,
};

/// How a [`Resize`] finds a value between pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interpolation {
    /// The nearest pixel; the later of two.
    #[default]
    Nearest,
    /// The nearest pixel; the earlier of two.
    NearestEarlier,
    /// The pixel at or before the position.
    Floor,
    /// The pixel at or after it.
    Ceil,
    /// A line through two pixels.
    Linear,
    /// Keys' cubic through four.
    Cubic,
}

word_attribute!(Interpolation {
    Nearest = "nearest", NearestEarlier = "nearest_earlier", Floor = "floor", Ceil = "ceil", Linear = "linear",
    Cubic = "cubic",
});

/// Where in the input a [`Resize`] looks for result pixel `i`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Coordinates {
    /// `(i + ½) / scale − ½`.
    #[default]
    HalfPixel,
    /// The same, but 0 if the result has one pixel.
    PytorchHalfPixel,
    /// The same, shifted so that the centres meet where the scaled size is not whole.
    HalfPixelSymmetric,
    /// `i / scale`.
    Asymmetric,
    /// The first pixels meet, and so do the last.
    AlignCorners,
}

word_attribute!(Coordinates {
    HalfPixel = "half_pixel", PytorchHalfPixel = "pytorch_half_pixel", HalfPixelSymmetric = "half_pixel_symmetric",
    Asymmetric = "asymmetric", AlignCorners = "align_corners",
});

/// Resamples the height and width of a channels-last tensor; a rank-3 tensor has only width.
///
/// The new height and width are the attribute `size`, the old ones times `scale` rounded down, or a second operand.
/// Picking a pixel keeps the grid. The other integer forms sum `(x − zx)·wy·wx` exactly over the
/// [`integer_taps`](Self::integer_taps) of both axes, then apply [`Resize::store`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resize {
    /// The result's height and width.
    pub size: Option<[usize; 2]>,
    /// The factors on height and width. Without them, each is the new size over the old.
    pub scale: Option<[f32; 2]>,
    /// How values between pixels are found.
    pub interpolation: Interpolation,
    /// How pixels line up.
    pub coordinates: Coordinates,
    /// The parameter `a` of the cubic.
    pub cubic_a: f32,
    /// Whether taps beyond the edge are left out, rather than reading the edge.
    pub exclude_outside: bool,
    /// Whether shrinking widens the filter.
    pub antialias: bool,
}

attributes!(Resize { size, scale, interpolation, coordinates, cubic_a, exclude_outside, antialias });

impl Default for Resize {
    fn default() -> Self {
        Self::new(None, Interpolation::default(), Coordinates::default())
    }
}

impl Resize {
    /// What the integer weights of one result pixel sum to, along one axis.
    pub const WEIGHT_UNIT: i32 = 1 << 11;

    /// A resize to `size` or, with none, to the two integers of a second operand.
    pub fn new(size: Option<[usize; 2]>, interpolation: Interpolation, coordinates: Coordinates) -> Self {
        Self { size, scale: None, interpolation, coordinates, cubic_a: -0.75, exclude_outside: false, antialias: false }
    }

    /// Whether each result pixel is a copy of one input pixel.
    pub fn picks_pixels(&self) -> bool {
        !matches!(self.interpolation, Interpolation::Linear | Interpolation::Cubic)
    }

    fn position(&self, axis: usize, index: usize, from: f64, to: f64) -> f64 {
        // A factor such as 0.6 is not exact, and dividing in `f32` still lands on the whole pixels that it means.
        let unscaled = |x: f64| self.scale.map_or(x * from / to, |scale| (x as f32 / scale[axis]).into());
        let index = index as f64;
        match self.coordinates {
            Coordinates::AlignCorners | Coordinates::PytorchHalfPixel if to == 1.0 => 0.0,
            Coordinates::AlignCorners => index * (from - 1.0) / (to - 1.0),
            Coordinates::Asymmetric => unscaled(index),
            Coordinates::HalfPixelSymmetric => (from - unscaled(to)) / 2.0 + unscaled(index + 0.5) - 0.5,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => unscaled(index + 0.5) - 0.5,
        }
    }

    pub(super) fn filter(&self, distance: f64) -> f64 {
        let (x, a) = (distance.abs(), f64::from(self.cubic_a));
        match self.interpolation {
            Interpolation::Cubic if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            Interpolation::Cubic if x < 2.0 => a * (x - 1.0) * (x - 2.0) * (x - 2.0),
            _ => (1.0 - x).max(0.0),
        }
    }

    /// For each of `to` result pixels along `axis` (0 is height): which of `from` input pixels it reads, and their weights.
    pub fn taps(&self, axis: usize, from: usize, to: usize) -> Vec<Vec<(usize, f64)>> {
        let last = from.saturating_sub(1) as f64;
        let factor = self.scale.map_or(to as f64 / from as f64, |scale| scale[axis].into());
        let squeeze = if self.antialias { factor.min(1.0) } else { 1.0 };
        let reach = if self.interpolation == Interpolation::Cubic { 2.0 } else { 1.0 } / squeeze;
        let pixel = |index| {
            let at = self.position(axis, index, from as f64, to as f64);
            let only = |pixel: f64| vec![(pixel.clamp(0.0, last) as usize, 1.0)];
            match self.interpolation {
                Interpolation::Nearest => only((at + 0.5).floor()),
                Interpolation::NearestEarlier => only((at - 0.5).ceil()),
                Interpolation::Floor => only(at.floor()),
                Interpolation::Ceil => only(at.ceil()),
                Interpolation::Linear | Interpolation::Cubic => {
                    let taps: Vec<_> = ((at - reach).ceil() as i64..=(at + reach).floor() as i64)
                        .filter(|&tap| !self.exclude_outside || (0..from as i64).contains(&tap))
                        .map(|tap| (tap.clamp(0, last as i64) as usize, self.filter((tap as f64 - at) * squeeze)))
                        .filter(|tap| tap.1 != 0.0)
                        .collect();
                    let total: f64 = taps.iter().map(|tap| tap.1).sum();
                    taps.into_iter().map(|(pixel, weight)| (pixel, weight / total)).collect()
                }
            }
        };
        (0..to).map(pixel).collect()
    }

    /// The [`taps`](Self::taps) with whole weights, each pixel's summing to [`WEIGHT_UNIT`](Self::WEIGHT_UNIT).
    pub fn integer_taps(&self, axis: usize, from: usize, to: usize) -> Vec<Vec<(usize, i32)>> {
        let rounded = |taps: Vec<(usize, f64)>| {
            let (mut exact, mut spent) = (0.0, 0i32);
            let round = |(pixel, weight): (usize, f64)| {
                exact += weight * f64::from(Self::WEIGHT_UNIT);
                let before = std::mem::replace(&mut spent, f64::round(exact) as i32);
                (pixel, spent.saturating_sub(before))
            };
            taps.into_iter().map(round).collect()
        };
        self.taps(axis, from, to).into_iter().map(rounded).collect()
    }

    /// The store for sums of values on `input`, weighted along both axes.
    pub fn store(input: &Grid, result: &ElemType, rounding: Rounding) -> Result<Store, OpError> {
        let unit = f64::from(input.scale()) / f64::from(Self::WEIGHT_UNIT * Self::WEIGHT_UNIT);
        Store::new(&[unit], 1, result, Clamp::NONE, rounding)
    }

    fn picked(&self, axis: usize, from: usize, to: usize) -> Tensor {
        Tensor::vector(self.taps(axis, from, to).iter().map(|taps| taps[0].0 as i64).collect())
    }

    fn new_size(&self, signature: &Signature<'_>, axis: usize, old: &Dim) -> Result<Dim, OpError> {
        if signature.optional(1).is_some() {
            let sizes = signature.entries(1)?;
            ensure!(sizes.len() == 2, "its second operand should be a height and a width");
            ensure!(sizes[axis].int().is_none_or(|size| size >= 0), "it is given a negative size");
            return Ok(sizes[axis].dim().unwrap_or(Dim::UNKNOWN));
        }
        Ok(match (self.size, self.scale.map(|scale| scale[axis]), old.fixed()) {
            (Some(size), ..) => size[axis].into(),
            (_, Some(factor), _) if factor.fract() == 0.0 => old.times(&(factor as usize).into()),
            (_, Some(factor), Some(old)) => ((old as f32 * factor) as usize).into(),
            (_, Some(_), None) => Dim::UNKNOWN,
            _ => return Err(OpError::Invalid("it needs a size, a scale or a second operand".into())),
        })
    }
}

impl Operator for Resize {
    fn name(&self) -> &'static str {
        "resize"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(2)?;
        let x = signature.ty(0)?;
        let rank = x.rank();
        ensure!(matches!(rank, 3 | 4), "its input should have 3 or 4 axes, channels last, but is {}", x.summary());
        let is_sane = self.scale.iter().flatten().all(|factor| (1e-6..=1e6).contains(factor));
        ensure!(
            is_sane,
            "its scales {:?} should lie between a millionth and a million",
            self.scale.unwrap_or_default()
        );
        ensure!(rank == 4 || self.new_size(signature, 0, &1.into())?.is(1), "a 1-D resize has no height");
        x.check_movable()?;
        let mut shape = x.shape.clone();
        for (dim, axis) in shape[1..rank - 1].iter_mut().zip(4 - rank..) {
            ensure!(!dim.is(0), "its input {} has no pixels", x.shape_text());
            *dim = self.new_size(signature, axis, dim)?;
        }
        let elem = if self.picks_pixels() { x.elem.clone() } else { signature.computed_elem(&[0])? };
        Ok(vec![TensorType::new(elem, shape)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (x, shape) = (call.operand(0)?, call.shape());
        let plane = |shape: &[usize]| [if shape.len() == 4 { shape[1] } else { 1 }, shape[shape.len() - 2]];
        let (from, to, channels) = (plane(x.shape()), plane(&shape), shape[shape.len() - 1]);
        let grid = x.elem().grid().filter(|_| !self.picks_pixels());
        let [down, across] = [0, 1].map(|axis| match grid {
            Some(_) => {
                let widened =
                    |taps: Vec<(usize, i32)>| taps.into_iter().map(|(at, weight)| (at, weight.into())).collect();
                self.integer_taps(axis, from[axis], to[axis]).into_iter().map(widened).collect()
            }
            None => self.taps(axis, from[axis], to[axis]),
        });
        let values = if self.picks_pixels() { x.to_f64() } else { x.centered() };
        let mut sums = vec![0.0; shape.iter().product()];
        for (pixel, row) in sums.chunks_mut(channels.max(1)).enumerate() {
            let image = pixel / (to[0] * to[1]);
            for &(y, y_weight) in &down[pixel / to[1] % to[0]] {
                for &(x, x_weight) in &across[pixel % to[1]] {
                    let source = &values[((image * from[0] + y) * from[1] + x) * channels..];
                    row.iter_mut().zip(source).for_each(|(sum, value)| *sum += value * y_weight * x_weight);
                }
            }
        }
        match grid {
            Some(grid) => Ok(vec![Self::store(grid, call.elem(), call.rounding())?.finish(&shape, &sums)?]),
            None => call.result(&sums),
        }
    }

    fn role(&self) -> Role {
        if self.picks_pixels() { Role::MovesValues } else { Role::Arithmetic }
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }

    /// Picking pixels at fixed sizes is a gather along each axis.
    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let (name, result) = (graph[node].name().to_owned(), graph[node].ty().clone());
        let Some(mut y) = graph[node].operand(0).filter(|_| self.picks_pixels()) else { return Ok(None) };
        let sizes = |axis: usize| Some((axis, graph.ty(y).shape[axis].fixed()?, result.shape[axis].fixed()?));
        let Some(axes) = (1..result.rank() - 1).rev().map(sizes).collect::<Option<Vec<_>>>() else { return Ok(None) };
        for (axis, from, to) in axes {
            let indices = graph.add_constant(&name, self.picked(axis + 3 - result.rank(), from, to));
            y = graph.add(&name, Gather::new(axis), &[y, indices])?;
        }
        Ok(Some(Values::from_elem(y, 1)))
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (from, to, mut gradient) = (b.operand_shape(0)?, b.shape(b.result())?, b.gradient());
        for axis in 1..from.len() - 1 {
            let taps = self.taps(axis + 3 - from.len(), from[axis], to[axis]).into_iter().enumerate();
            let moves = taps.flat_map(|(pixel, taps)| taps.into_iter().map(move |tap| (pixel, tap.0, tap.1 as f32)));
            gradient = b.redistribute(gradient, axis, from[axis], moves)?;
        }
        b.summed([gradient])
    }

    fn keeps_channel_scales(&self, _: usize) -> bool {
        true
    }
}
