//! `pad`.

use crate::{
    Backward, Call, Dim, Error, Gradients, OpError, Operator, Role, Shape, Signature, Tensor, Tensors, Types,
    attributes, ensure, word_attribute,
};

/// What a [`Pad`] fills its border with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PadMode {
    /// One value.
    #[default]
    Constant,
    /// The mirror image, without the edge itself.
    Reflect,
    /// The mirror image, with the edge.
    Symmetric,
    /// The edge.
    Edge,
    /// The other end.
    Wrap,
}

word_attribute!(PadMode { Constant = "constant", Reflect = "reflect", Symmetric = "symmetric", Edge = "edge", Wrap = "wrap" });

impl PadMode {
    /// Which of `size` elements stands at `index`, which may lie outside them. `None` is the constant.
    pub fn source(self, index: i64, size: usize) -> Option<usize> {
        let last = size.checked_sub(1)? as i64;
        let mirrored =
            |period: i64, overlap: i64| index.rem_euclid(period).min(period - overlap - index.rem_euclid(period));
        let source = match self {
            Self::Constant => Some(index).filter(|index| (0..=last).contains(index))?,
            Self::Reflect => mirrored((2 * last).max(1), 0),
            Self::Symmetric => mirrored(2 * last + 2, 1),
            Self::Edge => index.clamp(0, last),
            Self::Wrap => index.rem_euclid(last + 1),
        };
        Some(source as usize)
    }
}

/// Adds a border. A quantized tensor's constant is rounded onto its grid, so 0 pads with the zero point.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Pad {
    /// For each axis, how much to add before and after. A negative amount crops.
    pub pads: Vec<[i64; 2]>,
    /// What fills the border.
    pub mode: PadMode,
    /// The real value of a constant border.
    pub value: f32,
}

attributes!(Pad { pads, mode, value });

impl Pad {
    /// A pad whose constant is 0.
    pub fn new(pads: Vec<[i64; 2]>, mode: PadMode) -> Self {
        Self { pads, mode, value: 0.0 }
    }

    /// Crops what `pads` add, and puts zeros where they crop.
    pub(super) fn undoing(pads: &[[i64; 2]]) -> Self {
        Self::new(pads.iter().map(|pair| pair.map(|pad| -pad)).collect(), PadMode::Constant)
    }
}

impl Operator for Pad {
    fn name(&self) -> &'static str {
        "pad"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        x.check_movable()?;
        ensure!(
            self.pads.len() == x.rank(),
            "it has pads for {} axes, but its operand is {}",
            self.pads.len(),
            x.summary()
        );
        ensure!(
            self.pads.iter().flatten().all(|&pad| i32::try_from(pad).is_ok()),
            "the pads {:?} are too large",
            self.pads
        );
        let grow = |(dim, [before, after]): (&Dim, &[i64; 2])| match dim.fixed() {
            Some(size) => size.checked_add_signed((before + after) as isize).map(Dim::from),
            None => Some(dim.offset_by(before + after)),
        };
        let shape: Option<Shape> = x.shape.iter().zip(&self.pads).map(grow).collect();
        Ok(vec![x.with_shape(
            shape.ok_or_else(|| OpError::Invalid(format!("it crops more than {} holds", x.shape_text())))?,
        )])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (x, shape) = (call.operand(0)?, call.shape());
        let mut offsets = vec![Some(0)];
        for ((&size, &padded), [before, _]) in x.shape().iter().zip(&shape).zip(&self.pads) {
            let along = |outer: Option<usize>| {
                (0..padded as i64).map(move |i| Some(outer? * size + self.mode.source(i - before, size)?))
            };
            offsets = offsets.into_iter().flat_map(along).collect();
        }
        let fill = Tensor::from_f32(x.elem().clone(), &[1], &[self.value])?;
        let extended = Tensor::concat(&[&x.reshaped(&[x.len()])?, &fill], 0)?;
        Ok(vec![
            extended.take(&shape, &offsets.into_iter().map(|offset| offset.unwrap_or(x.len())).collect::<Vec<_>>()),
        ])
    }

    fn role(&self) -> Role {
        // Any other constant might lie off the operand's grid. One far below it only has to lose a max-pool.
        let is_on_any_grid = self.mode != PadMode::Constant || self.value == 0.0 || self.value <= f32::MIN;
        if is_on_any_grid { Role::MovesValues } else { Role::Plain }
    }

    fn keeps_channel_scales(&self, _: usize) -> bool {
        self.value == 0.0 && self.pads.last() == Some(&[0, 0])
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (shape, mut gradient) = (b.operand_shape(0)?, b.gradient());
        if self.mode == PadMode::Constant {
            return b.summed([b.node(Self::undoing(&self.pads), &[gradient])?]);
        }
        for (axis, &[before, after]) in self.pads.iter().enumerate().filter(|(_, pads)| **pads != [0, 0]) {
            let source = |index: i64| Some((index as usize, self.mode.source(index - before, shape[axis])?, 1.0));
            let moves = (0..before + shape[axis] as i64 + after).filter_map(source);
            gradient = b.redistribute(gradient, axis, shape[axis], moves)?;
        }
        b.summed([gradient])
    }
}
