//! The IR's quantization arithmetic as expressions, with constants from the IR's own functions.

use qcc_ir::arithmetic::{Multiplier, Store};
use qcc_ir::{Clamp, Element, Granularity, Grid, OpError, Value};

use super::code::{self, float};
use super::index::{Index, Layout};
use super::writer::Writer;

/// An exact integer on its way to a grid.
#[derive(Clone, Copy)]
pub(super) enum Sum<'a> {
    /// One stored value less its zero point.
    Small(&'a str),
    Large(&'a str),
}

impl Sum<'_> {
    pub fn as_float(self) -> String {
        match self {
            Self::Small(sum) => format!("small_to_float({sum})"),
            Self::Large(sum) => format!("f32({sum})"),
        }
    }
}

/// `x` within `clamp`, for floats.
pub(super) fn clamped(x: &str, clamp: Clamp) -> String {
    if clamp.is_none() { x.into() } else { format!("clamp({x}, {}, {})", float(clamp.min), float(clamp.max)) }
}

impl Writer<'_> {
    /// The element of `value` less its zero point, if it has one. A grid with several is indexed by `channel`.
    pub fn centered(&mut self, value: Value, at: &Index, channel: &Index) -> Result<String, OpError> {
        let element = self.element(value, at)?;
        Ok(match self.elem(value).grid().map(Grid::zero_points) {
            None => element,
            Some([zero, rest @ ..]) if rest.iter().all(|other| other == zero) => code::minus(&element, *zero),
            Some(zeros) => format!("({element} - {})", self.whole_for("zero_points", zeros, channel)),
        })
    }

    /// `values[at]`, or a literal if they are all the same.
    fn one_of<T: Element + PartialEq>(&mut self, hint: &str, values: &[T], at: &Index, literal: String) -> String {
        if values.iter().all(|value| *value == values[0]) {
            return literal;
        }
        let table = self.table(hint, values);
        self.load(&table, at)
    }

    pub fn float_for(&mut self, hint: &str, values: &[f32], at: &Index) -> String {
        self.one_of(hint, values, at, float(values[0]))
    }

    pub fn whole_for(&mut self, hint: &str, values: &[i32], at: &Index) -> String {
        self.one_of(hint, values, at, values[0].to_string())
    }

    /// The scale and the zero point of the element at `at` of a tensor of `shape`.
    pub fn grid_at(&mut self, grid: &Grid, shape: &[usize], at: &Index) -> Result<(String, String), OpError> {
        let at = match grid.granularity() {
            Granularity::Tensor => at.clone(),
            Granularity::Axis(axis) => self.index_through(&Layout::coordinate(shape, axis), at),
            Granularity::Block { axis, size } => {
                let (length, inner) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
                let (position, blocks, size) = (self.position(at), length.div_ceil(size), size.min(length));
                let block = format!(
                    "{position} / {}u * {blocks}u + {position} / {inner}u % {length}u / {size}u",
                    length * inner
                );
                Index::free(&self.define("u32", "block", &format!("({block}) * {inner}u + {position} % {inner}u")))
            }
            other => return Err(OpError::Unsupported(format!("a grid that is {other:?}"))),
        };
        Ok((self.float_for("scales", grid.scales(), &at), self.whole_for("zero_points", grid.zero_points(), &at)))
    }

    /// `sum` times the multiplier at `which`, for the schemes that use only integers.
    pub fn scaled(&mut self, multipliers: &[Multiplier], which: &Index, sum: &str) -> Result<String, OpError> {
        let (mut function, mut firsts, mut seconds) = ("", Vec::new(), Vec::new());
        for &multiplier in multipliers {
            let (name, first, second) = match multiplier {
                Multiplier::FixedPoint { mantissa, shift } => ("scale_fixed_point", mantissa, shift),
                Multiplier::Shift { shift, divisor } => ("scale_by_shift", shift, divisor as i32),
                other => return Err(OpError::Unsupported(format!("the multiplier {other:?}"))),
            };
            function = name;
            firsts.push(first);
            seconds.push(second);
        }
        let [first, second] = [firsts, seconds].map(|parts| self.whole_for("multipliers", &parts, which));
        Ok(format!("{function}({sum}, {first}, {second})"))
    }

    /// What `store` makes of `sum`, with the multiplier at `which`.
    pub fn requantized(&mut self, store: &Store, which: &Index, sum: Sum<'_>) -> Result<String, OpError> {
        let factors: Option<Vec<_>> = store.multipliers.iter().map(|multiplier| multiplier.as_f32()).collect();
        let Some(factors) = factors else {
            let (Sum::Small(sum) | Sum::Large(sum)) = sum;
            let bounds =
                store.bounds.ok_or_else(|| OpError::Unsupported("a float from an integer multiplier".into()))?;
            return Ok(format!("place({}, {})", self.scaled(&store.multipliers, which, sum)?, code::bounds(bounds)));
        };
        let steps = format!("__fmul_rn({}, {})", sum.as_float(), self.float_for("multipliers", &factors, which));
        Ok(match store.bounds {
            Some(bounds) => format!("round_and_place({steps}, {})", code::bounds(bounds)),
            None => clamped(&steps, store.clamp),
        })
    }
}
