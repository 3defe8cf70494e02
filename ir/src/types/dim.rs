//! Dimensions, which may be symbolic, and broadcasting.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::formula::Formula;
use crate::OpError;
use crate::text::Name;

/// The dimensions of a tensor type.
pub type Shape = SmallVec<[Dim; 4]>;

/// Repeated squaring of a size would otherwise grow a product without bound.
const MAX_SYMBOLS: usize = 16;

/// The size of an axis: a number, a formula in symbols such as `past+sequence` or `height/2`, or unknown until the
/// model runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dim(Size);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Size {
    Fixed(usize),
    /// The symbols are sorted, and there is at least one.
    Product(usize, Arc<[String]>),
    /// A sum or a quotient.
    Formula(Arc<Formula>),
    Unknown,
}

impl Dim {
    /// A size that is not known until the model runs.
    pub const UNKNOWN: Self = Self(Size::Unknown);

    /// A named size, such as `batch`.
    pub fn symbol(name: &str) -> Self {
        Self::from_parts(1, vec![name.to_owned()])
    }

    fn from_parts(factor: usize, mut symbols: Vec<String>) -> Self {
        if symbols.is_empty() || factor == 0 {
            return factor.into();
        }
        if symbols.len() > MAX_SYMBOLS {
            return Self::UNKNOWN;
        }
        symbols.sort();
        Self(Size::Product(factor, symbols.into()))
    }

    fn from_formula(formula: Option<Formula>) -> Self {
        let Some(formula) = formula else { return Self::UNKNOWN };
        match formula.as_product() {
            Some((factor, symbols)) => factor.try_into().map_or(Self::UNKNOWN, |n| Self::from_parts(n, symbols)),
            None => Self(Size::Formula(Arc::new(formula))),
        }
    }

    fn formula(&self) -> Option<Formula> {
        if let Size::Formula(formula) = &self.0 {
            return Some(Formula::clone(formula));
        }
        let (factor, symbols) = self.parts()?;
        Some(Formula::product(factor.try_into().ok()?, symbols))
    }

    fn combined(&self, other: &Self, combine: impl FnOnce(Formula, &Formula) -> Option<Formula>) -> Self {
        Self::from_formula(self.formula().zip(other.formula()).and_then(|(own, other)| combine(own, &other)))
    }

    /// The number and the symbols that this is the product of, unless it is a sum, a quotient or unknown.
    pub fn parts(&self) -> Option<(usize, &[String])> {
        match &self.0 {
            Size::Fixed(size) => Some((*size, &[])),
            Size::Product(factor, symbols) => Some((*factor, symbols)),
            Size::Formula(_) | Size::Unknown => None,
        }
    }

    /// The size, if it is a number.
    pub fn fixed(&self) -> Option<usize> {
        match self.0 {
            Size::Fixed(size) => Some(size),
            _ => None,
        }
    }

    /// The name, if this is exactly one symbol.
    pub fn as_symbol(&self) -> Option<&str> {
        match self.parts()? {
            (1, [name]) => Some(name),
            _ => None,
        }
    }

    /// Whether this is certainly `size`.
    pub fn is(&self, size: usize) -> bool {
        self.fixed() == Some(size)
    }

    /// Whether the two are certainly equal. Two unknown sizes are not.
    pub fn must_equal(&self, other: &Self) -> bool {
        self == other && *self != Self::UNKNOWN
    }

    /// Whether the two could be equal when the model runs.
    pub fn may_equal(&self, other: &Self) -> bool {
        self.fixed().zip(other.fixed()).is_none_or(|(a, b)| a == b)
    }

    /// The better known of two sizes that must be equal; `what` names them in the error.
    pub fn unify(&self, other: &Self, what: &str) -> Result<Self, OpError> {
        if !self.may_equal(other) {
            return Err(OpError::mismatch(what, self, other));
        }
        Ok(if other.fixed().is_some() || *self == Self::UNKNOWN { other } else { self }.clone())
    }

    /// The product of two sizes. It saturates, which the limit on elements then catches.
    pub fn times(&self, other: &Self) -> Self {
        match self.parts().zip(other.parts()) {
            Some(((a, []), (b, []))) => a.saturating_mul(b).into(),
            Some(((a, left), (b, right))) => Self::from_parts(a.saturating_mul(b), [left, right].concat()),
            None => self.combined(other, |own, other| own.times(other)),
        }
    }

    /// The sum of two sizes.
    pub fn plus(&self, other: &Self) -> Self {
        match self.fixed().zip(other.fixed()) {
            Some((a, b)) => a.saturating_add(b).into(),
            None => self.combined(other, Formula::plus),
        }
    }

    /// The difference, or unknown unless `other` is certainly no greater.
    pub(crate) fn minus(&self, other: &Self) -> Self {
        self.combined(other, |own, other| own.minus(other).filter(Formula::is_never_negative))
    }

    /// This size and `offset`, where the caller has another reason to know that the sum is not negative.
    pub(crate) fn offset_by(&self, offset: i64) -> Self {
        Self::from_formula(self.formula().and_then(|own| own.plus(&Formula::number(offset))))
    }

    /// The quotient, or unknown unless `divisor` certainly divides this.
    pub fn divided_by(&self, divisor: &Self) -> Self {
        match self.fixed().zip(divisor.fixed()) {
            Some((a, b)) if a.checked_rem(b) == Some(0) => (a / b).into(),
            Some(_) => Self::UNKNOWN,
            None => self.combined(divisor, Formula::divided_by),
        }
    }

    /// The quotient, rounded down.
    pub fn floor_divided_by(&self, divisor: &Self) -> Self {
        match divisor.fixed().and_then(|divisor| i64::try_from(divisor).ok()) {
            Some(divisor @ 1..) => Self::from_formula(self.formula().and_then(|own| own.floor_divided(divisor))),
            _ => self.divided_by(divisor),
        }
    }

    /// The size when each symbol stands for what `symbol` gives. `None` if it is unknown, or no size comes out.
    pub fn value(&self, symbol: impl Fn(&str) -> usize) -> Option<usize> {
        self.fixed().or_else(|| self.formula()?.value(&symbol)?.try_into().ok())
    }

    /// The product of many sizes.
    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> Self {
        dims.into_iter().fold(1.into(), |product: Self, dim| product.times(dim))
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self(Size::Fixed(size))
    }
}

impl From<&usize> for Dim {
    fn from(size: &usize) -> Self {
        Self(Size::Fixed(*size))
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A formula reads back as one name, so the text form needs no syntax for it.
        if let Size::Formula(formula) = &self.0 {
            return write!(f, "{}", Name(&formula.to_string()));
        }
        let Some((factor, symbols)) = self.parts() else { return f.write_str("?") };
        let number = (factor != 1 || symbols.is_empty()).then(|| factor.to_string());
        let words: Vec<_> = number.into_iter().chain(symbols.iter().map(|name| Name(name).to_string())).collect();
        f.write_str(&words.join("*"))
    }
}

pub(super) fn shape_text(shape: &[Dim]) -> String {
    format!("[{}]", shape.iter().map(Dim::to_string).collect::<Vec<_>>().join(","))
}

/// The shape that NumPy's rules give two shapes.
pub fn broadcast_shapes(a: &[Dim], b: &[Dim]) -> Result<Shape, OpError> {
    let rank = a.len().max(b.len());
    let at = |shape: &[Dim], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(1.into(), |i| shape[i].clone());
    let join = |axis| match (at(a, axis), at(b, axis)) {
        (x, y) if x == y || y.is(1) => Ok(x),
        (x, y) if x.is(1) => Ok(y),
        (x, y) => match (x.fixed(), y.fixed()) {
            (Some(_), Some(_)) => {
                Err(OpError::Invalid(format!("the shapes {} and {} do not broadcast", shape_text(a), shape_text(b))))
            }
            (Some(_), None) => Ok(x),
            (None, Some(_)) => Ok(y),
            // Either could be 1 when the model runs.
            (None, None) => Ok(Dim::UNKNOWN),
        },
    };
    (0..rank).map(join).collect()
}
