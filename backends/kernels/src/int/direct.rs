//! Any convolution as a matrix product: gather a block of rows, multiply it by each panel, store.
#![allow(unsafe_code)]

use std::ops::Range;

use super::choose::{Choice, choose};
use super::gather::Gather;
use super::lines::Lines;
use super::panels::{Panels, Rows};
use super::split::{Split, pieces};
use super::store::{Block, Sink};
use super::wide::Wide;
use super::{Codes, Filter, SizeClass};
use crate::pool::{Pool, Scratch};
use crate::{Isa, Window};

/// The columns that are stored together: a cache line of results.
const BLOCK_COLUMNS: usize = 64;
/// Up to this many columns, whole rows are stored together.
const WHOLE_ROW: usize = 160;
/// The sums of a block fill half of a small first-level cache.
const BLOCK_SUMS: usize = 4096;
/// Weights of up to this many bytes stay in the second-level cache of a processor with matrix registers.
const CACHED_WEIGHTS: usize = 1 << 20;
/// Groups with up to this many inputs and outputs share blocks.
const NARROW_GROUP: usize = 32;

pub(super) struct Direct {
    panels: Panels,
    gather: Gather,
    /// What takes the place of gathering, where it pays.
    lines: Option<Lines>,
    blocks: Vec<Columns>,
    /// The most sums in a row of any block.
    block_width: usize,
    /// The outputs of a group, if each block has several whole groups.
    narrow_group: Option<usize>,
    row_nanos: f32,
    wide: Option<Wide>,
}

/// Neighbouring output channels of one group, or of several narrow ones.
struct Columns {
    /// The first group.
    group: usize,
    outputs: Range<usize>,
    panels: Range<usize>,
}

impl Direct {
    /// `narrow` says that every result fits an `i32`.
    pub fn new(
        isa: Isa,
        filter: &Filter<'_>,
        codes: Codes,
        window: &Window,
        class: SizeClass,
        narrow: bool,
    ) -> Option<Self> {
        let Choice { kernel, in_place, row_nanos, .. } = choose(isa, filter, codes, window, class, narrow);
        let lines = in_place.map(|reading| Lines::new(isa, kernel, reading, filter.inputs, codes));
        let parameters =
            in_place.map(|reading| (reading.parameters(filter, window), reading.together * filter.outputs));
        let filter = &match &parameters {
            Some(((weights, bias), outputs)) => Filter { weights, bias, outputs: *outputs, ..*filter },
            None => *filter,
        };
        let (depth, group_outputs) = (filter.depth(), filter.outputs / filter.groups);
        let line_count = if in_place.is_some() { window.kernel[0] } else { 1 };
        let mut panels = Panels::in_lines(kernel, [line_count, depth / line_count], filter.groups, group_outputs);
        let gather = Gather::for_kernel(isa, codes, kernel, filter, panels.depth());
        let row_nanos = row_nanos * filter.groups as f32;

        let wide = if narrow { None } else { Some(Wide::new(isa, filter, codes, gather.zero(), kernel.step)?) };

        let whole_rows = class != SizeClass::FewRows && group_outputs <= WHOLE_ROW;
        let block_columns = if whole_rows { group_outputs } else { BLOCK_COLUMNS.min(group_outputs) };
        let mut blocks = Vec::new();
        for group in 0..filter.groups {
            for outputs in runs(group * group_outputs..(group + 1) * group_outputs, block_columns) {
                let first_panel = panels.len();
                for outputs in runs(outputs.clone(), kernel.width()) {
                    let start = |column: usize| filter.start(outputs.start + column, gather.zero()) as i32;
                    panels.push(&filter.weights[outputs.start * depth..outputs.end * depth], start);
                }
                blocks.push(Columns { group, outputs, panels: first_panel..panels.len() });
            }
        }
        let is_narrow = group_outputs.max(filter.inputs / filter.groups) <= NARROW_GROUP;
        let narrow_group = (filter.groups > 1 && is_narrow && wide.is_none()).then_some(group_outputs);
        let mut block_width = block_columns.next_multiple_of(kernel.lanes);
        if narrow_group.is_some() {
            let join = |groups: &[Columns]| {
                let (first, last) = (&groups[0], &groups[groups.len() - 1]);
                Columns {
                    group: first.group,
                    outputs: first.outputs.start..last.outputs.end,
                    panels: first.panels.start..last.panels.end,
                }
            };
            blocks = blocks.chunks(BLOCK_COLUMNS / group_outputs).map(join).collect();
            // The last group's vectors run past its columns.
            block_width = BLOCK_COLUMNS + kernel.lanes;
        }
        Some(Self { panels, gather, lines, blocks, block_width, narrow_group, row_nanos, wide })
    }

    pub fn name(&self) -> String {
        let notes = [
            (self.lines.is_some(), " in place"),
            (self.panels.has_remainder(), " + remainder"),
            (self.wide.is_some(), " in parts"),
        ];
        notes.into_iter().filter(|note| note.0).fold(self.panels.kernel().name.to_owned(), |name, note| name + note.1)
    }

    #[cfg(target_arch = "x86_64")]
    pub fn sums_fit_i32(&self) -> bool {
        self.wide.is_none()
    }

    /// About how long one thread's arithmetic takes.
    pub fn nanos(&self, window: &Window) -> f32 {
        window.output_pixels() as f32 * self.row_nanos
    }

    pub fn run(&self, window: &Window, x: &[u8], sink: Sink<'_>, pool: &mut Pool) {
        let (rows, nanos) = (window.output_pixels(), self.nanos(window) as usize + self.panels.bytes() / 32);
        let split = Split::new(pool, nanos, rows, self.panels.kernel().rows, self.blocks.len());
        pool.run(split.tasks(), &|task, scratch| {
            let (rows, blocks) = split.task(task);
            // SAFETY: no two tasks share a row's block.
            unsafe {
                match (&self.lines, self.narrow_group) {
                    (Some(lines), _) => self.work_in_place(lines, window, x, rows, &sink, scratch),
                    (None, None) => self.work(window, x, rows, &self.blocks[blocks], &sink, scratch),
                    (None, Some(_)) => self.work_on_groups(window, x, rows, &self.blocks[blocks], &sink, scratch),
                }
            }
        });
    }

    /// How many rows to gather at a time, and how many of them to multiply and store at a time.
    fn block_rows(&self, window: &Window) -> [usize; 2] {
        // Small weights are cheap to read again, so the rows may as well stay in the first-level cache.
        // Large ones come from memory for each block.
        let room = match self.panels.bytes() >> 10 {
            ..=48 => 12 << 10,
            49..=3072 => 256 << 10,
            _ => 512 << 10,
        };
        let (kernel, gathered) = (self.panels.kernel(), (room / self.gather.stride(window)).max(16));
        let stored = gathered.min(BLOCK_SUMS / self.block_width);
        let gathered = if kernel.has_matrix_registers { gathered } else { stored };
        [gathered, stored].map(|rows| rows.next_multiple_of(kernel.rows))
    }

    /// # Safety
    /// Nothing else may use these blocks of these rows of `sink` meanwhile.
    unsafe fn work(
        &self,
        window: &Window,
        x: &[u8],
        rows: Range<usize>,
        blocks: &[Columns],
        sink: &Sink<'_>,
        scratch: &mut Scratch,
    ) {
        let (kernel, [most, stored]) = (self.panels.kernel(), self.block_rows(window));
        let (buffer_len, sums_len) = (self.gather.buffer_len(window, most), stored * self.block_width);
        let totals_len = if self.wide.is_some() { sums_len } else { 0 };
        let mut carver = scratch.carve(
            Scratch::bytes_for::<u8>(buffer_len)
                + Scratch::bytes_for::<i32>(most + 3)
                + Scratch::bytes_for::<i32>(sums_len)
                + Scratch::bytes_for::<i64>(totals_len),
        );
        let (buffer, terms) = (carver.take(buffer_len), carver.take(most + 3));
        let (sums, totals) = (carver.take::<i32>(sums_len), carver.take(totals_len));

        for (turn, rows) in pieces(rows, kernel.rows, most).enumerate() {
            let prefetches = kernel.has_matrix_registers && (turn == 0 || self.panels.bytes() > CACHED_WEIGHTS);
            let shares = rows.len().div_ceil(stored);
            for blocks in blocks.chunk_by(|a, b| a.group == b.group) {
                let bytes = self.gather.rows(window, x, rows.clone(), blocks[0].group, buffer);
                let x = self.panels.row_terms(bytes, self.gather.stride(window), rows.len(), terms);
                let wide = self.wide.as_ref().filter(|wide| !wide.fits(&self.panels, &x));
                for block in blocks {
                    let stride = block.outputs.len().next_multiple_of(kernel.lanes);
                    for (share, part) in runs(0..rows.len(), stored).enumerate() {
                        let rows = rows.start + part.start..rows.start + part.end;
                        let place = Block { rows, columns: block.outputs.clone(), stride };
                        let x = Rows { share_ahead: prefetches.then_some([share, shares]), ..x.part(part) };
                        if let Some(wide) = wide {
                            let own = [block.panels.clone(), block.outputs.clone()];
                            wide.multiply(&self.panels, own, &x, stride, sums, totals);
                            // SAFETY: the caller owns this block.
                            unsafe { sink.write_wide(&place, totals) };
                            continue;
                        }
                        self.panels.multiply(block.panels.clone(), &x, sums, stride);
                        // SAFETY: the caller owns this block.
                        unsafe { sink.write(place, sums) };
                    }
                }
            }
        }
    }

    /// [`Self::work`] on windows where they lie. Such a layer has one block.
    ///
    /// # Safety
    /// As for [`Self::work`].
    unsafe fn work_in_place(
        &self,
        lines: &Lines,
        window: &Window,
        x: &[u8],
        mut rows: Range<usize>,
        sink: &Sink<'_>,
        scratch: &mut Scratch,
    ) {
        let [block] = &self.blocks[..] else { unreachable!("few outputs are stored together") };
        let (columns, width) = (block.outputs.len() / lines.together, window.output[1]);
        // Between the sums of neighbouring pixels.
        let stride = self.block_width / lines.together;
        let fitting = BLOCK_SUMS / stride;
        let most = if width <= fitting { fitting } else { fitting / 24 * 24 };
        let (buffer_len, sums_len) = (lines.buffer_len(window, most), most * stride + self.block_width);
        let mut carver = scratch.carve(Scratch::bytes_for::<u8>(buffer_len) + Scratch::bytes_for::<i32>(sums_len));
        let (buffer, sums) = (carver.take(buffer_len), carver.take::<i32>(sums_len));
        while !rows.is_empty() {
            let copied = lines.block(window, x, rows.start..rows.end.min(rows.start + most), buffer);
            let [down, across] = copied.size;
            for line in 0..down {
                let sums = &mut sums[line * across * stride..];
                self.panels.multiply(block.panels.clone(), &copied.rows(line), sums, self.block_width);
            }
            let (first, end) = (rows.start, rows.start + down * across);
            rows.start = end;
            // SAFETY: the caller owns these rows.
            unsafe { sink.write(Block { rows: first..end, columns: 0..columns, stride }, sums) };
        }
    }

    /// [`Self::work`] for narrow groups, which share a list of taps and a store.
    ///
    /// # Safety
    /// As for [`Self::work`].
    unsafe fn work_on_groups(
        &self,
        window: &Window,
        x: &[u8],
        rows: Range<usize>,
        blocks: &[Columns],
        sink: &Sink<'_>,
        scratch: &mut Scratch,
    ) {
        let (kernel, stride, columns) =
            (self.panels.kernel(), self.block_width, self.narrow_group.expect("narrow groups"));
        let most = ((12 << 10) / self.gather.stride(window)).clamp(1, 32).next_multiple_of(kernel.rows);
        let (buffer_len, sums_len, panels) =
            (self.gather.buffer_len(window, most), (most + 1) * stride, columns.div_ceil(kernel.width()));
        let mut carver = scratch.carve(
            Scratch::bytes_for::<u8>(buffer_len)
                + Scratch::bytes_for::<i32>(most + 3)
                + Scratch::bytes_for::<i32>(sums_len)
                + self.gather.taps_bytes(window, most),
        );
        let (buffer, terms, sums) = (carver.take(buffer_len), carver.take(most + 3), carver.take::<i32>(sums_len));
        let mut taps = self.gather.taps(window, x, most, &mut carver);
        for rows in pieces(rows, kernel.rows, most) {
            taps.find(window, rows.clone());
            for block in blocks {
                // From left to right, so that each group writes over the padding of the one before.
                for (index, panels) in runs(block.panels.clone(), panels).enumerate() {
                    self.gather.listed_rows(window, &taps, block.group + index, buffer);
                    let x = self.panels.row_terms(buffer, self.gather.stride(window), rows.len(), terms);
                    self.panels.multiply(panels, &x, &mut sums[index * columns..], stride);
                }
                // SAFETY: the caller owns this block.
                unsafe { sink.write(Block { rows: rows.clone(), columns: block.outputs.clone(), stride }, sums) };
            }
        }
    }
}

/// `range` in runs of `len`; the last may be shorter.
fn runs(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
