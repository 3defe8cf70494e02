//! The sliding window that convolutions and pools share.

use crate::{Attr, AttrValue, Dim, OpError, Shape, TensorType, ensure};

/// How a window's input is padded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Padding {
    /// Top, left, bottom, right.
    Explicit([usize; 4]),
    /// Just enough for `ceil(size / stride)` results, with the odd element at the end.
    Same,
    /// The same, with the odd element at the start.
    SameLower,
}

impl AttrValue for Padding {
    fn to_attr(&self) -> Attr {
        match self {
            Self::Explicit(pads) => pads.to_attr(),
            Self::Same => Attr::Word("same".into()),
            Self::SameLower => Attr::Word("same_lower".into()),
        }
    }

    fn from_attr(attr: &Attr) -> Result<Self, OpError> {
        let named = [Self::Same, Self::SameLower].into_iter().find(|padding| padding.to_attr() == *attr);
        named.map_or_else(|| AttrValue::from_attr(attr).map(Self::Explicit), Ok)
    }
}

/// How a window slides over a channels-last tensor. Pairs are height, then width; a rank-3 tensor has only width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Window {
    /// The step between results.
    pub stride: [usize; 2],
    /// The step between the window's taps.
    pub dilation: [usize; 2],
    /// The padding, which holds real zeros.
    pub padding: Padding,
    /// Whether a last window that hangs over the padded input still gives a result.
    pub ceil: bool,
}

impl Default for Window {
    fn default() -> Self {
        Self::new([1, 1], Padding::Explicit([0; 4]))
    }
}

/// A window placed on fixed sizes. A rank-3 tensor has a height of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Geometry {
    /// The number of images.
    pub batch: usize,
    /// The input's height and width.
    pub input: [usize; 2],
    /// The input's channels.
    pub channels: usize,
    /// The window's taps.
    pub kernel: [usize; 2],
    /// The step between results.
    pub stride: [usize; 2],
    /// The step between taps.
    pub dilation: [usize; 2],
    /// The padding at the top and left.
    pub pad_before: [usize; 2],
    /// The padding at the bottom and right. With `ceil`, the last window may reach past it.
    pub pad_after: [usize; 2],
    /// The result's height and width.
    pub output: [usize; 2],
}

impl Window {
    /// A window with no dilation.
    pub fn new(stride: [usize; 2], padding: Padding) -> Self {
        Self { stride, dilation: [1, 1], padding, ceil: false }
    }

    /// The padding before and after, and the number of results, along one axis.
    fn place(&self, axis: usize, size: usize, kernel: usize) -> Result<[usize; 3], OpError> {
        let (stride, dilation) = (self.stride[axis], self.dilation[axis]);
        let is_sane = [stride, dilation, kernel].iter().all(|count| (1..=u32::MAX as usize / 2).contains(count));
        ensure!(
            is_sane,
            "the stride {stride}, dilation {dilation} and kernel size {kernel} must be positive 32-bit sizes"
        );
        let span = (kernel - 1) * dilation + 1;
        let same = (size.div_ceil(stride).saturating_sub(1) * stride + span).saturating_sub(size);
        let (before, after) = match self.padding {
            Padding::Explicit(pads) => (pads[axis], pads[axis + 2]),
            Padding::Same => (same / 2, same - same / 2),
            Padding::SameLower => (same - same / 2, same / 2),
        };
        let padded = size.saturating_add(before).saturating_add(after);
        ensure!(padded >= span, "a window of {span} does not fit an axis of {padded}, padding included");
        let mut count = (padded - span) / stride + 1;
        if self.ceil && !(padded - span).is_multiple_of(stride) && count * stride < size + before {
            count += 1;
        }
        Ok([before, after, count])
    }

    /// The number of results along an axis whose size is not fixed.
    fn open_count(&self, axis: usize, size: &Dim, kernel: usize) -> Result<Dim, OpError> {
        const PROBE: usize = 1 << 24;
        let [before, after, _] = self.place(axis, PROBE, kernel)?;
        let stride = self.stride[axis];
        let span = (kernel - 1) * self.dilation[axis] + 1;
        let extra = match self.padding {
            Padding::Same | Padding::SameLower => stride as i64 - 1,
            Padding::Explicit(_) if (self.ceil && stride > 1) || before.max(after) > PROBE => return Ok(Dim::UNKNOWN),
            Padding::Explicit(_) => (before + after + stride) as i64 - span as i64,
        };
        Ok(size.offset_by(extra).floor_divided_by(&stride.into()))
    }

    /// The shape of the result for the input `x`, with `channels` channels.
    pub fn result_shape(&self, x: &TensorType, kernel: [usize; 2], channels: Dim) -> Result<Shape, OpError> {
        ensure!(matches!(x.rank(), 3 | 4), "its input should have 3 or 4 axes, channels last, but is {}", x.summary());
        if x.rank() == 3 {
            ensure!(kernel[0] == 1 && self.place(0, 1, 1)? == [0, 0, 1], "a 1-D window has no height");
        }
        let mut shape = x.shape.clone();
        shape[x.rank() - 1] = channels;
        for (dim, axis) in shape[1..x.rank() - 1].iter_mut().zip(4 - x.rank()..) {
            *dim = match dim.fixed() {
                Some(size) => self.place(axis, size, kernel[axis])?[2].into(),
                None => self.open_count(axis, dim, kernel[axis])?,
            };
        }
        Ok(shape)
    }

    /// This window, with `kernel` taps, placed on an input of `shape`.
    pub fn geometry(&self, shape: &[usize], kernel: [usize; 2]) -> Result<Geometry, OpError> {
        let (batch, input, channels) = match *shape {
            [batch, width, channels] => (batch, [1, width], channels),
            [batch, height, width, channels] => (batch, [height, width], channels),
            _ => return Err(OpError::mismatch("the input's rank", "3 or 4", shape.len())),
        };
        let (down, across) = (self.place(0, input[0], kernel[0])?, self.place(1, input[1], kernel[1])?);
        let [pad_before, pad_after, output] = [0, 1, 2].map(|part| [down[part], across[part]]);
        let Self { stride, dilation, .. } = *self;
        Ok(Geometry { batch, input, channels, kernel, stride, dilation, pad_before, pad_after, output })
    }
}

impl Geometry {
    /// The number of result pixels, over the whole batch.
    pub fn pixel_count(&self) -> usize {
        self.batch * self.output[0] * self.output[1]
    }

    fn position(&self, pixel: usize) -> [usize; 2] {
        [pixel / self.output[1] % self.output[0], pixel % self.output[1]]
    }

    /// The taps along `axis` that fall within `start..end` of the padded input, for the result at `at`.
    fn taps_within(&self, axis: usize, at: usize, start: usize, end: usize) -> std::ops::Range<usize> {
        let reach = |edge: usize| {
            edge.saturating_sub(at * self.stride[axis]).div_ceil(self.dilation[axis]).min(self.kernel[axis])
        };
        reach(start)..reach(end)
    }

    /// For each tap of a result pixel that is not on padding: its row-major index, and the input pixel under it.
    pub fn taps(&self, pixel: usize) -> impl Iterator<Item = (usize, usize)> + '_ {
        let (image, at) = (pixel / (self.output[0] * self.output[1]), self.position(pixel));
        let inside = move |axis: usize| {
            let before = self.pad_before[axis];
            self.taps_within(axis, at[axis], before, before + self.input[axis])
                .map(move |tap| (tap, at[axis] * self.stride[axis] + tap * self.dilation[axis] - before))
        };
        inside(0).flat_map(move |(tap_y, y)| {
            inside(1).map(move |(tap_x, x)| {
                (tap_y * self.kernel[1] + tap_x, (image * self.input[0] + y) * self.input[1] + x)
            })
        })
    }

    /// How many taps of a result pixel fall on the input or its padding.
    pub fn padded_tap_count(&self, pixel: usize) -> usize {
        let at = self.position(pixel);
        let along = |axis: usize| {
            self.taps_within(axis, at[axis], 0, self.pad_before[axis] + self.input[axis] + self.pad_after[axis]).len()
        };
        along(0) * along(1)
    }
}
