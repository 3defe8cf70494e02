//! Positions in tensors, as C++ expressions.

use super::writer::Writer;

/// The row-major position of the element that each lane of a thread works on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Index {
    /// A name, or an expression in parentheses.
    pub base: String,
    pub lanes: Lanes,
}

/// How a position differs between lanes, which decides how wide a load can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Lanes {
    /// `base + lane`, where `base` is a multiple of the number of lanes.
    Run,
    /// `base` in every lane.
    Same,
    /// `base` itself depends on the lane, or there are no lanes.
    Free,
}

impl Index {
    pub fn run(base: &str) -> Self {
        Self { base: base.into(), lanes: Lanes::Run }
    }

    pub fn free(base: &str) -> Self {
        Self { base: base.into(), lanes: Lanes::Free }
    }
}

/// A way through memory: each axis's size, and the distance between neighbours along it.
pub(super) struct Layout {
    axes: Vec<(usize, isize)>,
    start: isize,
}

impl Layout {
    /// Drops axes of one element, and merges those that continue each other.
    pub fn new(shape: &[usize], start: isize, strides: &[isize]) -> Self {
        let mut axes: Vec<(usize, isize)> = Vec::new();
        for (&size, &stride) in shape.iter().zip(strides).filter(|(size, _)| **size != 1) {
            match axes.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => *outer = (outer.0 * size, stride),
                _ => axes.push((size, stride)),
            }
        }
        Self { axes, start }
    }

    /// Reads a tensor of shape `from` as if it were repeated to fill `to`.
    pub fn broadcast(from: &[usize], to: &[usize]) -> Self {
        let own = from.iter().zip(qcc_ir::contiguous_strides(from));
        let own = own.map(|(&size, stride)| if size == 1 { 0 } else { stride });
        Self::new(to, 0, &std::iter::repeat_n(0, to.len() - from.len()).chain(own).collect::<Vec<_>>())
    }

    /// Gives each element of `shape` its coordinate along `axis`.
    pub fn coordinate(shape: &[usize], axis: usize) -> Self {
        Self::new(shape, 0, &(0..shape.len()).map(|other| (other == axis).into()).collect::<Vec<_>>())
    }

    /// The same way through elements that are each `size` long.
    pub fn times(mut self, size: usize) -> Self {
        self.axes.iter_mut().for_each(|axis| axis.1 *= size as isize);
        Self { start: self.start * size as isize, ..self }
    }

    /// The distance from each element to the next, if it never changes.
    pub fn step(&self) -> Option<usize> {
        match self.axes[..] {
            [] => Some(0),
            [(_, stride)] => stride.try_into().ok(),
            _ => None,
        }
    }

    /// The [`offset`](Self::offset) plus `rest`. A layout of one element does not mention `position`.
    pub fn offset_plus(&self, position: &str, rest: &str) -> String {
        let offset = self.offset(position);
        if offset == "0u" { rest.into() } else { format!("{offset} + {rest}") }
    }

    fn is_identity(&self) -> bool {
        self.start == 0 && matches!(self.axes[..], [] | [(_, 1)])
    }

    /// The offset of the element at `position`. Unsigned arithmetic divides faster, and wraps to the right answer.
    pub fn offset(&self, position: &str) -> String {
        let mut text = if self.start == 0 { "0u".into() } else { format!("{}u", self.start) };
        let mut inner: usize = self.axes.iter().map(|axis| axis.0).product();
        for (number, &(size, stride)) in self.axes.iter().enumerate() {
            inner /= size.max(1);
            if stride == 0 {
                continue;
            }
            text += if stride > 0 { " + " } else { " - " };
            text += position;
            let steps =
                [('/', inner, inner > 1), ('%', size, number > 0), ('*', stride.unsigned_abs(), stride.abs() > 1)];
            text.extend(steps.iter().filter(|step| step.2).map(|(operator, by, _)| format!(" {operator} {by}u")));
        }
        text.strip_prefix("0u + ").unwrap_or(&text).into()
    }

    fn lanes(&self, from: Lanes, count: usize) -> Lanes {
        let Some((&(size, stride), outer)) = self.axes.split_last().filter(|_| from == Lanes::Run) else { return from };
        let is_aligned = |distance: isize| distance % count as isize == 0;
        match stride {
            0 if is_aligned(size as isize) => Lanes::Same,
            1 if is_aligned(size as isize) && is_aligned(self.start) && outer.iter().all(|axis| is_aligned(axis.1)) => {
                Lanes::Run
            }
            _ => Lanes::Free,
        }
    }
}

impl Writer<'_> {
    /// The position itself, for the current lane.
    pub fn position(&self, at: &Index) -> String {
        if at.lanes == Lanes::Run && self.lane_count() > 1 { format!("({} + lane)", at.base) } else { at.base.clone() }
    }

    /// Where `layout` keeps the element at `at`.
    pub fn index_through(&mut self, layout: &Layout, at: &Index) -> Index {
        if layout.is_identity() {
            return at.clone();
        }
        match layout.lanes(at.lanes, self.lane_count()) {
            Lanes::Free => Index::free(&self.define("u32", "at", &layout.offset(&self.position(at)))),
            lanes => Index { base: self.define_before_lanes("u32", "at", &layout.offset(&at.base)), lanes },
        }
    }
}
