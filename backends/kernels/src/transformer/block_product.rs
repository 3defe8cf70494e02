//! Integer products of packed weights with rows that are quantized block by block.
//!
//! One packing serves every instruction set and any number of rows. A block of weights is unpacked into registers once
//! for a band of rows, so a single row runs at the speed of memory, and many at that of the multipliers.

mod lanes;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pack;
mod portable;
mod rows;
mod slab;
#[cfg(target_arch = "x86_64")]
mod x86;

use lanes::{Job, Kernel};
pub use pack::{BlockWeights, PlainBlocks};
use rows::RowBlock;

use crate::pool::{Pool, Scratch};
use crate::{InstructionSet, Isa};

/// How many values of a row share a scale.
const BLOCK: usize = 32;

/// How many columns are packed together.
const PANEL: usize = 32;

/// The most rows that share one unpacking. Their sums and codes should stay near the first-level cache.
const BAND: usize = 32;

/// What is added to the sums before they are stored, in this order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Addends<'a> {
    /// One for each column.
    pub bias: Option<&'a [f32]>,
    /// A tensor of the result's shape.
    pub residual: Option<&'a [f32]>,
}

fn kernel(isa: Isa) -> Kernel {
    match isa.set() {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 => x86::AVX2,
        #[cfg(target_arch = "x86_64")]
        InstructionSet::AvxVnni => x86::AVX_VNNI,
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 => x86::AVX512,
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512Vnni | InstructionSet::Amx => x86::AVX512_VNNI,
        #[cfg(target_arch = "aarch64")]
        InstructionSet::Neon => neon::WIDENING,
        #[cfg(target_arch = "aarch64")]
        InstructionSet::NeonDot | InstructionSet::NeonI8mm => neon::DOT,
        _ => portable::PORTABLE,
    }
}

impl BlockWeights {
    /// Quantizes the rows of `left` in `workspace`, and multiplies them by these weights.
    ///
    /// Every instruction set and thread count gives the same bits.
    #[allow(unsafe_code)]
    pub fn multiply(
        &self,
        isa: Isa,
        left: &[f32],
        addends: Addends<'_>,
        out: &mut [f32],
        workspace: &mut Scratch,
        pool: &mut Pool,
    ) {
        if out.is_empty() {
            return;
        }
        let kernel = kernel(isa);
        let rows = out.len() / self.columns;
        let band = rows.div_ceil(rows.div_ceil(BAND));
        let blocks = self.depth.div_ceil(BLOCK);

        let quantized = workspace.slice::<RowBlock>(rows * blocks);
        pool.chunks(quantized, band * blocks, |index, quantized, _| {
            // SAFETY: `isa` proves the kernel's instructions.
            unsafe { (kernel.quantize)(&left[index * band * self.depth..], self.depth, quantized) }
        });

        let tasks = pool.tasks_for((rows + 6) * self.columns * self.depth / 80);
        let width = self.columns.div_ceil(tasks.div_ceil(rows.div_ceil(band))).next_multiple_of(PANEL);
        pool.tiles(out, self.columns, [band, width], |tile, _| {
            let rows = &quantized[tile.rows().start * blocks..tile.rows().end * blocks];
            // SAFETY: `isa` proves the kernel's instructions.
            unsafe { (kernel.multiply)(Job { weights: self, rows, addends, out: tile }) }
        });
    }
}
