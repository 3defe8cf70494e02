//! Element types, dimensions and tensor types.

mod dim;
mod dtype;
mod formula;
mod grid;

use std::fmt;

pub use dim::{Dim, Shape, broadcast_shapes};
pub use dtype::DType;
pub use grid::{Granularity, Grid, Storage};

use crate::limits::{MAX_ELEMENTS, MAX_RANK};
use crate::{OpError, ensure};

/// What a tensor's elements are: plain numbers, or integers that stand for points of a grid.
///
/// This type is frozen: no release will add a variant, so a `match` needs no catch-all arm.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ElemType {
    /// Numbers that mean themselves.
    Plain(DType),
    /// Integers `q` that mean `scale * (q - zero_point)`.
    Quantized(Grid),
}

impl ElemType {
    /// Plain 32-bit floats.
    pub const F32: Self = Self::Plain(DType::F32);

    /// How one element is held in memory.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Plain(dtype) => *dtype,
            Self::Quantized(grid) => grid.storage().dtype(),
        }
    }

    /// The grid, if this type is quantized.
    pub fn grid(&self) -> Option<&Grid> {
        match self {
            Self::Plain(_) => None,
            Self::Quantized(grid) => Some(grid),
        }
    }

    /// Whether the elements are floating-point numbers.
    pub fn is_float(&self) -> bool {
        self.dtype().is_float()
    }

    /// Whether the elements lie on a grid.
    pub fn is_quantized(&self) -> bool {
        self.grid().is_some()
    }

    /// The grid, which must have one scale for the whole tensor.
    pub fn per_tensor_grid(&self) -> Result<&Grid, OpError> {
        let grid = self.grid().filter(|grid| grid.is_per_tensor());
        grid.ok_or_else(|| OpError::mismatch("the element type", "quantized per tensor", self.summary()))
    }

    /// A short description that leaves out long lists of scales.
    pub fn summary(&self) -> String {
        match self {
            Self::Quantized(grid) if !grid.is_per_tensor() => {
                format!("q<{}, {} scales>", grid.storage(), grid.scales().len())
            }
            _ => self.to_string(),
        }
    }
}

impl From<DType> for ElemType {
    fn from(dtype: DType) -> Self {
        Self::Plain(dtype)
    }
}

impl From<Grid> for ElemType {
    fn from(grid: Grid) -> Self {
        Self::Quantized(grid)
    }
}

/// An element type and a shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TensorType {
    /// What the elements are.
    pub elem: ElemType,
    /// The size of each axis.
    pub shape: Shape,
}

impl TensorType {
    /// A type from an element type and dimensions, which may be plain numbers.
    pub fn new(elem: impl Into<ElemType>, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        Self { elem: elem.into(), shape: shape.into_iter().map(Into::into).collect() }
    }

    /// The same elements in another shape.
    pub fn with_shape(&self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        Self::new(self.elem.clone(), shape)
    }

    /// The same shape with other elements.
    pub fn with_elem(&self, elem: impl Into<ElemType>) -> Self {
        Self { elem: elem.into(), shape: self.shape.clone() }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The shape, if every dimension is a number.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(Dim::fixed).collect()
    }

    /// The number of elements, if every dimension is a number.
    pub fn element_count(&self) -> Option<usize> {
        let mut count = 1usize;
        for dim in &self.shape {
            match dim.fixed() {
                Some(size) => count = count.saturating_mul(size),
                None if self.shape.iter().any(|dim| dim.is(0)) => return Dim::product(&self.shape).fixed(),
                None => return None,
            }
        }
        Some(count)
    }

    /// The dimension of `axis`, or an error if there is no such axis.
    pub fn dim(&self, axis: usize) -> Result<&Dim, OpError> {
        self.shape.get(axis).ok_or_else(|| OpError::Invalid(format!("{} has no axis {axis}", self.summary())))
    }

    /// Whether the two can describe one tensor: equal elements, and no dimension known to differ.
    pub fn is_compatible(&self, other: &Self) -> bool {
        self.elem == other.elem
            && self.rank() == other.rank()
            && self.shape.iter().zip(&other.shape).all(|(a, b)| a.may_equal(b))
    }

    /// The shape as text, such as `[batch,3,224,224]`.
    pub fn shape_text(&self) -> String {
        dim::shape_text(&self.shape)
    }

    /// A short description that leaves out long lists of scales.
    pub fn summary(&self) -> String {
        self.elem.summary() + &self.shape_text()
    }

    /// Checks the shape against the limits, and the grid against the shape.
    pub fn check(&self) -> Result<(), OpError> {
        // An empty axis must not excuse the others, whose strides could overflow.
        let least =
            self.shape.iter().filter_map(Dim::fixed).fold(1usize, |count, size| count.saturating_mul(size.max(1)));
        if self.rank() > MAX_RANK || least > MAX_ELEMENTS {
            return Err(OpError::TooLarge { shape: self.shape_text() });
        }
        let Some(grid) = self.elem.grid() else { return Ok(()) };
        let needed = match grid.granularity() {
            Granularity::Tensor => return Ok(()),
            Granularity::Axis(axis) => self.dim(axis)?.fixed(),
            Granularity::Block { axis, size } => {
                let length = self.dim(axis)?.fixed().filter(|&length| length > 0);
                length.zip(self.element_count()).map(|(length, count)| count / length * length.div_ceil(size))
            }
        };
        let found = grid.scales().len();
        ensure!(needed == Some(found), "a grid of {found} scales does not fit the shape {}", self.shape_text());
        Ok(())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.elem, self.shape_text())
    }
}
