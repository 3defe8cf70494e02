//! One step of one sequence. Back ends call this with a faster matrix product, and so share the reference's bits.

use super::{Cell, GateFunction, Recurrent};
use crate::Grid;

/// The largest code of a state that is quantized by its own range.
const STATE_LEVELS: f32 = 2047.0;

type Product<'a> = dyn FnMut(&[f32], usize, &mut [f32]) + 'a;

impl Recurrent {
    /// Rounds a hidden state for an integer product, and returns the scale of the codes.
    ///
    /// The codes are steps from the zero point of `grid`, the first result's, if that has at most 8 bits. Otherwise
    /// they reach ±2047 at the state's largest value. A row's product is `f32(sum) * (scale * weight_scale)`.
    pub fn quantize_state(state: &[f32], grid: Option<&Grid>, codes: &mut [i16]) -> f32 {
        const ROUNDER: f32 = 12_582_912.0;
        let (scale, low, high) = match grid.filter(|grid| grid.storage().bits() <= 8) {
            Some(grid) => {
                let steps = |code: i32| (code - grid.zero_point()) as f32;
                (grid.scale(), steps(grid.storage().min()), steps(grid.storage().max()))
            }
            None => {
                let largest = state.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0);
                (f32::from_bits(largest).max(1e-18) / STATE_LEVELS, -STATE_LEVELS, STATE_LEVELS)
            }
        };
        for (code, x) in codes.iter_mut().zip(state) {
            *code = ((x / scale).max(low).min(high) + ROUNDER).to_bits() as i16;
        }
        scale
    }

    /// Advances the `hidden` and `cell` states of one sequence by one step.
    ///
    /// `bias` and `peepholes` are empty if absent, and `work` is as long as `gates`. `product(state, first_row, sums)`
    /// fills `sums` with the products of `state` and the weights' rows from `first_row` on.
    pub fn step(
        &self,
        [gates, bias, peepholes]: [&[f32]; 3],
        [hidden, cell]: [&mut [f32]; 2],
        work: &mut [f32],
        product: &mut Product<'_>,
    ) {
        let [gate_function, candidate_function, output_function] = self.activations;
        let size = hidden.len();
        let rows_on_state = if self.cell == Cell::Gru { 2 * size } else { work.len() };
        product(hidden, 0, &mut work[..rows_on_state]);
        match self.cell {
            Cell::Plain => {
                add(work, gates);
                self.activate(candidate_function, work);
                hidden.copy_from_slice(work);
            }
            Cell::Gru | Cell::GruResetAfter => {
                let (switches, candidate) = work.split_at_mut(2 * size);
                add(switches, gates);
                self.activate(gate_function, switches);
                let (update, reset) = switches.split_at_mut(size);
                if self.cell == Cell::Gru {
                    multiply(reset, hidden);
                    product(reset, 2 * size, candidate);
                } else {
                    add(candidate, bias);
                    multiply(candidate, reset);
                }
                add(candidate, &gates[2 * size..]);
                self.activate(candidate_function, candidate);
                for ((state, &kept), &new) in hidden.iter_mut().zip(&*update).zip(&*candidate) {
                    *state = (1.0 - kept) * new + kept * *state;
                }
            }
            Cell::Lstm => {
                add(work, gates);
                let ((input, output), (forget, candidate)) = quarters(work);
                let peep = |gate: &mut [f32], index: usize, cell: &[f32]| {
                    let weights = peepholes.iter().skip(index * size).zip(cell);
                    gate.iter_mut().zip(weights).for_each(|(sum, (weight, state))| *sum += weight * state);
                    self.activate(gate_function, gate);
                };
                peep(input, 0, cell);
                if self.coupled {
                    forget.iter_mut().zip(&*input).for_each(|(forget, input)| *forget = 1.0 - input);
                } else {
                    peep(forget, 2, cell);
                }
                self.activate(candidate_function, candidate);
                multiply(candidate, input);
                multiply(cell, forget);
                add(cell, candidate);
                clip(cell, self.cell_clip);
                peep(output, 1, cell);
                hidden.copy_from_slice(cell);
                output_function.apply(hidden);
                multiply(hidden, output);
            }
        }
    }

    fn activate(&self, function: GateFunction, values: &mut [f32]) {
        clip(values, self.gate_clip);
        function.apply(values);
    }
}

type Halves<'a> = (&'a mut [f32], &'a mut [f32]);

fn quarters(values: &mut [f32]) -> (Halves<'_>, Halves<'_>) {
    let size = values.len() / 4;
    let (front, back) = values.split_at_mut(2 * size);
    (front.split_at_mut(size), back.split_at_mut(size))
}

fn add(values: &mut [f32], others: &[f32]) {
    values.iter_mut().zip(others).for_each(|(x, other)| *x += other);
}

fn multiply(values: &mut [f32], others: &[f32]) {
    values.iter_mut().zip(others).for_each(|(x, other)| *x *= other);
}

fn clip(values: &mut [f32], bound: Option<f32>) {
    if let Some(bound) = bound {
        values.iter_mut().for_each(|x| *x = x.clamp(-bound, bound));
    }
}
