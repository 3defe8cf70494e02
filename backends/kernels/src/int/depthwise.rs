//! Depthwise convolution of codes, for any window and channel multiplier.
#![allow(unsafe_code)]

mod pointwise;
#[cfg(target_arch = "x86_64")]
mod short_sums;
mod sliding;

use bytemuck::{Zeroable, cast_slice};

use pointwise::{Pointwise, work as work_pointwise};
use sliding::Sliding;

use super::dot::{Form, Kernel};
use super::store::{Block, Sink};
use super::{Codes, Filter};
use crate::depthwise::{self, Images, Lane, Line};
use crate::pool::Pool;
use crate::simd::{MAX_LANES, ROUNDER, dispatch};
use crate::{Isa, Window};

/// Floats hold sums of bytes' products exactly. Below this size, a sum that starts from [`ROUNDER`] is also an integer
/// in its low bits.
const FLOAT_SUM_LIMIT: i64 = 1 << 22;

pub(super) struct Depthwise {
    isa: Isa,
    codes: Codes,
    inputs: usize,
    outputs: usize,
    lane: Lane,
    flip: u16,
    weights: Vec<Line>,
    start: Vec<i32>,
    ends: Vec<i32>,
    pointwise: Option<Pointwise>,
    sliding: Option<Sliding>,
}

/// The form of activations in the exact dot product of four bytes, if `isa` has one.
fn byte_form(isa: Isa) -> Option<Form> {
    if isa == Isa::PORTABLE {
        return Some(Form::UnsignedBytes);
    }
    Kernel::all(isa).iter().find(|kernel| kernel.form.size() == 1 && kernel.limit.is_none()).map(|kernel| kernel.form)
}

/// The kind of lane that takes the fewest instructions, among those that are exact.
fn choose(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window) -> Lane {
    let [least, greatest] = filter.extremes();
    let is_bytes = codes.storage.size() == 1;
    let is_exact = |lane: &Lane| match lane {
        Lane::Float => is_bytes && 255 * filter.greatest_norm() < FLOAT_SUM_LIMIT,
        Lane::Words => true,
        Lane::Bytes => is_bytes && byte_form(isa).is_some() && least >= -128 && greatest <= 127,
    };
    let instructions = |lane: &Lane| {
        let [to_widen, to_multiply] = match lane {
            Lane::Float => [2, 1],
            Lane::Words => [4, 2],
            Lane::Bytes => [4, 1],
        };
        to_widen * window.stride[0] * window.stride[1] + to_multiply * lane.steps(window)
    };
    [Lane::Float, Lane::Bytes, Lane::Words].into_iter().filter(is_exact).min_by_key(instructions).unwrap_or(Lane::Words)
}

impl Depthwise {
    /// Every result must fit an `i32`.
    pub fn new(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window) -> Self {
        let Filter { inputs, outputs, .. } = *filter;
        let isa = isa.for_lanes(outputs);
        let lane = choose(isa, filter, codes, window);
        let (flip, zero) = codes.read_as(match lane {
            Lane::Float => codes.is_signed(),
            Lane::Words => codes.storage.size() == 2,
            Lane::Bytes => byte_form(isa) == Some(Form::SignedBytes),
        });
        let (width, steps) = (window.kernel[1], lane.steps(window));
        let steps_of_a_line = steps / window.kernel[0];
        let mut weights = vec![Line::zeroed(); depthwise::packed_len(outputs, steps) / MAX_LANES];
        depthwise::pack(outputs, steps, &mut weights, |channel, step| {
            let line = &filter.column(channel)[step / steps_of_a_line * width..][..width];
            let tap = |index: usize| line.get(step % steps_of_a_line * lane.taps() + index).copied().unwrap_or(0);
            match lane {
                Lane::Float => f32::from(tap(0)).to_bits() as i32,
                Lane::Words => bytemuck::cast([tap(0), tap(1)]),
                Lane::Bytes => i32::from_le_bytes([0, 1, 2, 3].map(|index| tap(index) as u8)),
            }
        });
        let mut start: Vec<_> = (0..outputs).map(|output| filter.start(output, zero) as i32).collect();
        let mut ends = Vec::new();
        if lane == Lane::Float {
            let rounder = ROUNDER.to_bits() as i32;
            ends.extend(start.iter().map(|start| start.wrapping_sub(rounder)));
            ends.resize(outputs.next_multiple_of(MAX_LANES), 0);
            start.fill(rounder);
        }
        let pointwise = Pointwise::new(filter, codes, window);
        let sliding = Sliding::new(isa, filter, codes, window);
        Self { isa, codes, inputs, outputs, lane, flip, weights, start, ends, pointwise, sliding }
    }

    pub fn name(&self) -> String {
        let kind = match self.lane {
            _ if self.pointwise.is_some() => "1x1",
            _ if self.sliding.as_ref().is_some_and(Sliding::has_short_sums) => "short sums",
            _ if self.sliding.is_some() => "sliding",
            Lane::Float => "floats",
            Lane::Words => "words",
            Lane::Bytes => "bytes",
        };
        format!("depthwise {kind}, {}", self.isa)
    }

    pub fn run(&self, window: &Window, x: &[u8], sink: Sink<'_>, pool: &mut Pool) {
        let Codes { storage, zero } = self.codes;
        let conv = depthwise::Depthwise {
            isa: self.isa,
            window,
            images: Images { bytes: x, storage, channels: self.inputs, zero, flip: self.flip },
            outputs: self.outputs,
            lane: self.lane,
            weights: cast_slice(&self.weights),
            start: &self.start,
            ends: &self.ends,
        };
        let all = window.output_pixels();
        let share = depthwise::task_pixels(window, pool, all * self.outputs * (window.taps() + 9) / 32);
        pool.run(all.div_ceil(share), &|task, scratch| {
            let pixels = task * share..all.min((task + 1) * share);
            if let Some(pointwise) = self.pointwise.as_ref().filter(|_| Pointwise::takes(window)) {
                // SAFETY: no two tasks share a pixel.
                return unsafe { dispatch!(narrow self.isa, work_pointwise(pointwise, x, pixels, &sink, scratch)) };
            }
            if let Some(sliding) = self.sliding.as_ref().filter(|_| depthwise::sliding::takes(window)) {
                // SAFETY: no two tasks share a pixel.
                return unsafe { sliding.work(window, x, pixels, &sink, scratch) };
            }
            conv.run(pixels, scratch, &mut |rows, columns, sums, stride| {
                // SAFETY: no two tasks share a pixel.
                unsafe { sink.write(Block { rows, columns, stride }, sums) }
            });
        });
    }
}
