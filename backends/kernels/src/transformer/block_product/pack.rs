//! The packed form of the weights, which is read from start to end.
//!
//! A panel of 32 columns is a run of records. A record is their zero points and scales, and then the blocks that share
//! them. A block is lines of 128 bytes, each with four neighbouring codes of every column: eight lines of bytes, or four
//! whose low halves are the first 16 codes and whose high halves are the rest. Codes are unsigned.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::lanes::GROUPS;
use super::slab::Piece;
use super::{BLOCK, PANEL};

/// The bytes of one line.
pub(super) const LINE: usize = 4 * PANEL;

/// Quantized weights to pack.
#[derive(Clone, Copy, Debug)]
pub struct PlainBlocks<'a> {
    /// `[columns][depth]`, a byte each.
    pub codes: &'a [u8],
    /// The length of a column, which is not 0.
    pub depth: usize,
    /// The width of the codes, from 2 to 8.
    pub bits: u8,
    /// Whether the bytes are `i8`.
    pub is_signed: bool,
    /// How many weights of a column share a scale: a multiple of 32, or at least the depth.
    pub span: usize,
    /// `[columns][spans]`, or one for all.
    pub scales: &'a [f32],
    /// One for each scale, within the range of the codes.
    pub zero_points: &'a [i32],
}

/// Weights of up to 8 bits, packed for [`multiply`](Self::multiply).
#[derive(Debug)]
pub struct BlockWeights {
    pub(super) depth: usize,
    pub(super) columns: usize,
    pub(super) layout: Layout,
    bytes: Piece,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// Whether a code takes a byte, and not half of one.
    pub is_wide: bool,
    /// Whether the scales are kept in 16 bits, which they are if that loses nothing.
    pub has_half_scales: bool,
    pub blocks: usize,
    pub blocks_per_record: usize,
}

impl Layout {
    #[inline(always)]
    pub fn scale_bytes(self) -> usize {
        if self.has_half_scales { size_of::<f16>() } else { size_of::<f32>() }
    }

    #[inline(always)]
    pub fn grid_bytes(self) -> usize {
        PANEL * (1 + self.scale_bytes())
    }

    fn block_bytes(self) -> usize {
        if self.is_wide { GROUPS * LINE } else { GROUPS / 2 * LINE }
    }

    fn records(self) -> usize {
        self.blocks.div_ceil(self.blocks_per_record)
    }

    pub fn panel_bytes(self) -> usize {
        self.records() * self.grid_bytes() + self.blocks * self.block_bytes()
    }
}

impl BlockWeights {
    /// Packs the weights, unless the system has no memory for them.
    pub fn new(plain: PlainBlocks<'_>) -> Option<Self> {
        let PlainBlocks { depth, span, .. } = plain;
        assert!(span >= depth || span.is_multiple_of(BLOCK), "a scale serves whole blocks");
        let halves = as_halves(plain.scales);
        let layout = Layout {
            is_wide: plain.bits > 4,
            has_half_scales: halves.is_some(),
            blocks: depth.div_ceil(BLOCK),
            blocks_per_record: span.min(depth).div_ceil(BLOCK),
        };
        let columns = plain.codes.len() / depth;
        let mut bytes = Piece::new(columns.div_ceil(PANEL) * layout.panel_bytes())?;
        let scales = halves.as_deref().map_or(bytemuck::cast_slice(plain.scales), bytemuck::cast_slice);
        for (index, panel) in bytes.chunks_exact_mut(layout.panel_bytes()).enumerate() {
            for column in index * PANEL..columns.min((index + 1) * PANEL) {
                pack_column(&plain, scales, layout, column, panel);
            }
        }
        Some(Self { depth, columns, layout, bytes })
    }

    /// The panels, from the one that holds `column`.
    pub(super) fn panels_from(&self, column: usize) -> std::slice::ChunksExact<'_, u8> {
        let size = self.layout.panel_bytes();
        self.bytes[column / PANEL * size..].chunks_exact(size)
    }
}

fn as_halves(scales: &[f32]) -> Option<Vec<f16>> {
    let mut halves = vec![f16::ZERO; scales.len()];
    halves.convert_from_f32_slice(scales);
    (halves.to_f32_vec() == scales).then_some(halves)
}

/// `scales` are the bytes of all the scales, as the layout keeps them.
fn pack_column(plain: &PlainBlocks<'_>, scales: &[u8], layout: Layout, column: usize, panel: &mut [u8]) {
    let lane = column % PANEL;
    // Signed codes move up by half their range, as do their zero points.
    let offset = u8::from(plain.is_signed) << (plain.bits - 1);
    let offsets = u32::from_ne_bytes([offset; 4]);
    let masks = u32::from_ne_bytes([u8::MAX >> (8 - plain.bits); 4]);
    let record_bytes = layout.grid_bytes() + layout.blocks_per_record * layout.block_bytes();
    let spans = plain.codes[column * plain.depth..][..plain.depth].chunks(layout.blocks_per_record * BLOCK);
    let first_grid = column * layout.records();
    for (index, (record, codes)) in panel.chunks_mut(record_bytes).zip(spans).enumerate() {
        let grid = if plain.scales.len() == 1 { 0 } else { first_grid + index };
        record[lane] = (plain.zero_points[grid] + i32::from(offset)) as u8;
        match layout.has_half_scales {
            true => record[PANEL + 2 * lane..][..2].copy_from_slice(&scales[2 * grid..][..2]),
            false => record[PANEL + 4 * lane..][..4].copy_from_slice(&scales[4 * grid..][..4]),
        }
        let blocks = record[layout.grid_bytes()..].chunks_exact_mut(layout.block_bytes());
        for (codes, block) in codes.chunks(BLOCK).zip(blocks) {
            // The rows are padded with zeros, so any code will do past the end.
            let codes: [u8; BLOCK] = codes.try_into().unwrap_or_else(|_| padded(codes));
            let fours: [u32; GROUPS] = bytemuck::cast(codes);
            let unsigned = |group: usize| (fours[group] ^ offsets) & masks;
            let mut put = |line: usize, four: u32| {
                block[line * LINE + 4 * lane..][..4].copy_from_slice(&four.to_ne_bytes());
            };
            match layout.is_wide {
                true => (0..GROUPS).for_each(|line| put(line, unsigned(line))),
                false => (0..GROUPS / 2).for_each(|line| put(line, unsigned(line) | unsigned(line + GROUPS / 2) << 4)),
            }
        }
    }
}

#[cold]
fn padded(codes: &[u8]) -> [u8; BLOCK] {
    std::array::from_fn(|at| codes.get(at).copied().unwrap_or(0))
}
