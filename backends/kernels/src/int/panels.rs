//! Weights packed in the order in which a kernel reads them.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::dot::{Crossing, Form, Job, Kernel, RunSpread, Spread};
use super::limit::{self, Extra, pad_columns};
use super::memory::Memory;
use super::shuffled;

/// The most columns in a panel of any kernel.
const WIDEST: usize = 32;

/// Rows of activations in the form that a kernel wants.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub bytes: &'a [u8],
    /// In bytes.
    pub stride: usize,
    pub count: usize,
    /// From [`Panels::row_terms`].
    pub terms: &'a [i32],
    /// How many equal pieces a row is in, and the bytes between them. Only a kernel that spreads takes several.
    pub lines: [usize; 2],
    /// Which of how many equal shares of the following panels to prefetch, for a kernel with matrix registers.
    pub share_ahead: Option<[usize; 2]>,
}

impl Rows<'_> {
    pub fn part(self, rows: Range<usize>) -> Self {
        let (bytes, terms) =
            (&self.bytes[rows.start * self.stride..], self.terms.get(rows.start..).unwrap_or_default());
        Self { bytes, terms, count: rows.len(), ..self }
    }
}

/// A list of panels of one depth, for a kernel that this CPU can run.
pub(super) struct Panels {
    kernel: &'static Kernel,
    spread: Option<(RunSpread, bool)>,
    /// The weights in a column, before padding.
    terms: usize,
    depth: usize,
    memory: Memory,
    /// The bytes of `memory` that are in use.
    used: usize,
    panels: Vec<Panel>,
    extras: Vec<Extra>,
}

struct Panel {
    /// What the sums start from.
    start: [i32; WIDEST],
    offset: usize,
    bytes: usize,
    /// The columns, padded to whole vectors.
    width: usize,
    /// For each eight columns, the weights that were over the limit.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    extras: [Range<usize>; 4],
}

impl Panels {
    /// Makes room for `sets` sets of `columns` columns of `terms` weights. Only a set's last panel may be narrow.
    pub fn new(kernel: &'static Kernel, terms: usize, sets: usize, columns: usize) -> Self {
        Self::in_lines(kernel, [1, terms], sets, columns)
    }

    /// [`Self::new`] for rows that are `lines` pieces of `len` elements. Several pieces must each be padded already.
    pub fn in_lines(kernel: &'static Kernel, [lines, len]: [usize; 2], sets: usize, columns: usize) -> Self {
        let (terms, depth) = (lines * len, lines * kernel.padded_depth(len));
        assert!(lines == 1 || terms == depth);
        let widths = (0..columns).step_by(kernel.width()).map(|first| kernel.width().min(columns - first));
        let step_bytes: usize = widths.map(|width| kernel.step_bytes(width.next_multiple_of(kernel.lanes))).sum();
        let memory = Memory::new(sets * depth / kernel.step * step_bytes);
        Self { kernel, spread: kernel.spread(), terms, depth, memory, used: 0, panels: Vec::new(), extras: Vec::new() }
    }

    pub fn kernel(&self) -> &'static Kernel {
        self.kernel
    }

    /// The elements of a row that the kernel reads.
    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn len(&self) -> usize {
        self.panels.len()
    }

    pub fn bytes(&self) -> usize {
        self.used
    }

    pub fn has_remainder(&self) -> bool {
        !self.extras.is_empty()
    }

    /// Appends a panel. `weights` holds its columns one after another, and `start(column)` is added to each sum.
    pub fn push(&mut self, weights: &[i16], start: impl Fn(usize) -> i32) {
        let (kernel, depth, columns) = (self.kernel, self.depth(), weights.len() / self.terms);
        assert!((1..=kernel.width()).contains(&columns));
        let (width, padded) = (columns.next_multiple_of(kernel.lanes), depth.next_multiple_of(8));
        let mut weights = pad_columns(weights, self.terms, padded);

        let mut starts = [0; WIDEST];
        for (index, column) in weights.chunks_exact(padded).enumerate() {
            let term = kernel.crossing.map_or(0, |crossing| crossing.column_term(column, kernel.step));
            starts[index] = start(index).wrapping_sub(term);
        }

        let bytes = &mut self.memory[self.used..][..depth / kernel.step * kernel.step_bytes(width)];
        let mut extras: [Vec<Extra>; 4] = Default::default();
        if let (Some(limit), Form::Mirrored) = (kernel.limit, kernel.form) {
            extras = shuffled::pack(limit, kernel.lanes, &weights, padded, bytes, &mut starts);
        } else {
            if let Some(limit) = kernel.limit {
                let vectors = extras.iter_mut().zip(weights.chunks_mut(limit::LANES * padded));
                vectors.for_each(|(extras, vector)| limit.split(vector, padded, extras));
            }
            match (kernel.weight_size, kernel.group) {
                (1, 1) => interleave::<_, 1>(&weights, padded, width, bytes, |weight| weight as u8),
                (1, 2) => interleave::<_, 2>(&weights, padded, width, bytes, |weight| weight as u8),
                (1, 8) => interleave::<_, 8>(&weights, padded, width, bytes, |weight| weight as u8),
                (1, _) => interleave::<_, 4>(&weights, padded, width, bytes, |weight| weight as u8),
                (_, 1) => interleave::<_, 1>(&weights, padded, width, cast_slice_mut(bytes), |weight| weight),
                (_, _) => interleave::<_, 2>(&weights, padded, width, cast_slice_mut(bytes), |weight| weight),
            }
        }
        let extras = extras.map(|extras| {
            self.extras.extend(&extras);
            self.extras.len() - extras.len()..self.extras.len()
        });
        self.panels.push(Panel { start: starts, offset: self.used, bytes: bytes.len(), width, extras });
        self.used += bytes.len();
    }

    /// Fills as much of `terms` as the kernel needs for `count` rows of `x`, which are `stride` bytes apart.
    ///
    /// Both must have room for a multiple of four rows, and `x` for a multiple of 16 words in the last.
    #[inline(always)]
    pub fn row_terms<'a>(&self, x: &'a [u8], stride: usize, count: usize, terms: &'a mut [i32]) -> Rows<'a> {
        if let Some(Crossing { row_terms, .. }) = self.kernel.crossing {
            // SAFETY: this CPU can run the kernel, and the function checks its own bounds.
            unsafe { row_terms(cast_slice(x), stride / 2, self.depth(), &mut terms[..count.next_multiple_of(4)]) };
        }
        Rows { bytes: x, stride, count, terms, lines: [1, 0], share_ahead: None }
    }

    /// Writes the sums of `x` times `panels`, side by side, in rows that are `stride` apart.
    #[inline(always)]
    pub fn multiply(&self, panels: Range<usize>, x: &Rows<'_>, sums: &mut [i32], stride: usize) {
        self.multiply_part(panels, None, x, sums, stride);
    }

    /// Like [`Self::multiply`]. A `part` is whole steps of the depth, whose sums start from 0. Only a kernel without
    /// conditions can take one.
    #[inline(always)]
    pub fn multiply_part<'a>(
        &'a self,
        panels: Range<usize>,
        part: Option<Range<usize>>,
        x: &Rows<'_>,
        sums: &mut [i32],
        stride: usize,
    ) {
        let (kernel, depth, last_row) = (self.kernel, self.depth, x.count.checked_sub(1).expect("at least one row"));
        let (is_whole, part) = (part.is_none(), part.unwrap_or(0..depth));
        assert!(part.start <= part.end && part.end <= depth && (is_whole || kernel.limit.is_none()));
        let [lines, line_stride] = x.lines;
        let line_len = if lines == 1 { depth } else { depth / lines };
        assert!(lines == 1 || (self.spread.is_some() && part.len() == depth && line_len.is_multiple_of(kernel.step)));
        assert!(last_row * x.stride + (lines - 1) * line_stride + line_len * kernel.form.size() <= x.bytes.len());
        assert!(last_row * stride + stride <= sums.len() && (kernel.crossing.is_none() || x.count <= x.terms.len()));
        let mut job = Job {
            x: x.bytes[part.start * kernel.form.size()..].as_ptr(),
            x_stride: x.stride,
            rows: x.count,
            steps: part.len().min(line_len) >> kernel.step.trailing_zeros(),
            weights: std::ptr::null(),
            full: true,
            start: &[],
            row_terms: x.terms,
            sums: sums.as_mut_ptr(),
            sums_stride: stride,
            ahead: std::ptr::null(),
            ahead_len: 0,
        };
        let (packed, mut room) = (self.memory.as_ptr(), stride);
        let weights = |panel: &Panel| packed.wrapping_add(panel.offset + part.start * panel.width * kernel.weight_size);
        let start = |panel: &'a Panel| if is_whole { &panel.start[..] } else { &[0; WIDEST] };
        let takes_twins = self.spread.is_some_and(|(_, twins)| twins);
        let (count, mut panels) = (panels.len(), self.panels[panels].iter().peekable());
        while let Some(panel) = panels.next() {
            let twin = panels.next_if(|next| takes_twins && [panel.width, next.width] == [kernel.width(); 2]);
            let width = panel.width + twin.map_or(0, |twin| twin.width);
            room = room.checked_sub(width).expect("the panels fit a row of sums");
            job.weights = weights(panel);
            job.ahead = weights(twin.unwrap_or(panel)).wrapping_add(panel.bytes);
            if let Some([share, shares]) = x.share_ahead {
                job.ahead_len = panel.bytes.div_ceil(shares);
                job.ahead = job.weights.wrapping_add(count * panel.bytes + share * job.ahead_len);
            }
            (job.full, job.start) = (panel.width > kernel.lanes, start(panel));
            let twin = twin.map(|twin| (weights(twin), start(twin)));
            // SAFETY: this CPU can run the kernel, `push` wrote the panels for it, and the assertions cover the rest.
            unsafe {
                match self.spread {
                    Some((run, _)) if lines > 1 || twin.is_some() => run(&job, &Spread { lines, line_stride, twin }),
                    _ => (kernel.run)(&job),
                }
            }
            #[cfg(target_arch = "x86_64")]
            if self.has_remainder() {
                for (eighth, extras) in panel.extras.iter().enumerate().filter(|(_, extras)| !extras.is_empty()) {
                    let sums = job.sums.wrapping_add(eighth * limit::LANES);
                    // SAFETY: only kernels that have AVX2 leave extras, which lie within the panel.
                    unsafe { super::dot::add_remainder(&self.extras[extras.clone()], x, sums, stride) };
                }
            }
            job.sums = job.sums.wrapping_add(width);
        }
    }
}

/// Lays out `columns`, which are `padded` long, as `[depth / GROUP][width][GROUP]`.
fn interleave<T, const GROUP: usize>(
    columns: &[i16],
    padded: usize,
    width: usize,
    out: &mut [T],
    narrow: impl Fn(i16) -> T,
) {
    for (index, groups) in out.as_chunks_mut::<GROUP>().0.chunks_exact_mut(width).enumerate() {
        for (group, column) in groups.iter_mut().zip(columns.chunks_exact(padded)) {
            *group = column.as_chunks::<GROUP>().0[index].map(&narrow);
        }
    }
}
