//! `reshape`.

use crate::{
    Attr, AttrValue, Backward, Call, Dim, Entry, Error, Gradients, OpError, OperandRole, Operator, Role, Signature,
    TensorType, Tensors, Types, attributes, ensure,
};

/// One axis of a reshape's result. Written `4`, `-1` or `axis0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Extent {
    /// This size.
    Fixed(usize),
    /// Whatever is left.
    Rest,
    /// The size of this axis of the operand.
    Axis(usize),
}

impl AttrValue for Extent {
    fn to_attr(&self) -> Attr {
        match self {
            Self::Fixed(size) => size.to_attr(),
            Self::Rest => Attr::Int(-1),
            Self::Axis(axis) => Attr::Word(format!("axis{axis}")),
        }
    }

    fn from_attr(attr: &Attr) -> Result<Self, OpError> {
        let extent = match attr {
            Attr::Int(-1) => Some(Self::Rest),
            Attr::Word(word) => word.strip_prefix("axis").and_then(|axis| axis.parse().ok()).map(Self::Axis),
            _ => usize::from_attr(attr).ok().map(Self::Fixed),
        };
        extent.ok_or_else(|| attr.is_not("a size, -1, or a word like axis0"))
    }
}

/// The same elements in another shape: the attribute's or, if there is one, that of a second operand, where −1 is the rest.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reshape {
    /// The new shape, unless it is an operand.
    pub shape: Vec<Extent>,
    /// Whether a 0 in the operand stands for the size of the same axis of the data.
    pub copy_zeros: bool,
}

attributes!(Reshape { shape, copy_zeros });

impl Reshape {
    /// A reshape to `shape`.
    pub fn new(shape: impl IntoIterator<Item = Extent>) -> Self {
        Self { shape: shape.into_iter().collect(), copy_zeros: false }
    }

    /// A reshape to fixed sizes.
    pub fn to(shape: &[usize]) -> Self {
        Self::new(shape.iter().copied().map(Extent::Fixed))
    }

    /// A reshape to the shape in its second operand.
    pub fn by_operand(copy_zeros: bool) -> Self {
        Self { shape: Vec::new(), copy_zeros }
    }

    /// The reshape from `from` to `to` that needs no shape operand, if there is one.
    pub fn between(from: &[Dim], to: &[Dim]) -> Option<Self> {
        let copied = |dim: &Dim| from.iter().position(|own| own.must_equal(dim)).map(Extent::Axis);
        let reshape = Self::new(
            to.iter().map(|dim| dim.fixed().map(Extent::Fixed).or_else(|| copied(dim)).unwrap_or(Extent::Rest)),
        );
        (reshape.shape.iter().filter(|&&extent| extent == Extent::Rest).count() <= 1).then_some(reshape)
    }

    /// Each axis's size, or `None` for the rest.
    fn requested(&self, signature: &Signature<'_>, x: &TensorType) -> Result<Vec<Option<Dim>>, OpError> {
        if signature.optional(1).is_none() {
            let dim = |extent: &Extent| match *extent {
                Extent::Fixed(size) => Ok(Some(size.into())),
                Extent::Rest => Ok(None),
                Extent::Axis(axis) => x.dim(axis).cloned().map(Some),
            };
            return self.shape.iter().map(dim).collect();
        }
        let dim = |(axis, entry): (usize, Entry)| match entry {
            Entry::Int(-1) => Ok(None),
            Entry::Int(0) if self.copy_zeros => x.dim(axis).cloned().map(Some),
            Entry::Int(size @ ..0) => Err(OpError::Invalid(format!("{size} is not a size"))),
            _ => Ok(Some(entry.dim().unwrap_or(Dim::UNKNOWN))),
        };
        signature.entries(1)?.into_iter().enumerate().map(dim).collect()
    }
}

impl Operator for Reshape {
    fn name(&self) -> &'static str {
        "reshape"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(2)?;
        let x = signature.ty(0)?;
        let requested = self.requested(signature, x)?;
        let rests = requested.iter().filter(|dim| dim.is_none()).count();
        ensure!(rests <= 1, "only one axis can take the rest");
        // A copied axis cancels even if its size is unknown.
        let is_copied = |axis: usize| self.shape.iter().filter(|&&extent| extent == Extent::Axis(axis)).count() == 1;
        let cancels = |slot: usize| matches!(self.shape.get(slot), Some(&Extent::Axis(axis)) if is_copied(axis));
        let total = Dim::product((0..x.rank()).filter(|&axis| !is_copied(axis)).map(|axis| &x.shape[axis]));
        let given = Dim::product((0..requested.len()).filter(|&slot| !cancels(slot)).flat_map(|slot| &requested[slot]));
        let rest = total.divided_by(&given);
        let divides = rests == 0 || rest.fixed().is_some() || total.fixed().zip(given.fixed()).is_none();
        ensure!(divides, "the {total} elements of {} do not split into groups of {given}", x.shape_text());
        Ok(vec![x.reshaped(requested.into_iter().map(|dim| dim.unwrap_or_else(|| rest.clone())).collect())?])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        Ok(vec![call.operand(0)?.reshaped(&call.shape())?])
    }

    fn role(&self) -> Role {
        Role::MovesValues
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        signature.entries(0).ok()
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        b.summed([b.reshape(b.gradient(), &b.operand_shape(0)?)?])
    }

    fn keeps_channel_scales(&self, _: usize) -> bool {
        true
    }
}
