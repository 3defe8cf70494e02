//! Brings nearly any weights within a [`Limit`], by giving each lane its own choice of inputs.
//!
//! A row holds each input `x` beside its mirror `255 − x`, for which the weights are negated. In each step of eight
//! inputs, two byte shuffles deal them to a lane's 16-bit sums. Only the lane's two columns have to agree on how, and the
//! shuffles use ports that the multiplies leave idle.

mod search;

use super::limit::{Extra, LANES, Limit, over_the_limit};

/// The inputs of a step.
const STEP: usize = 8;
/// The bytes of a step's two shuffles, for eight lanes.
pub(super) const SHUFFLE_BYTES: usize = 64;
/// The greatest size of a weight: an extra shares it between an input and its mirror.
pub(super) const GREATEST_WEIGHT: i16 = 255;

/// For each input of a step, its weight in each column of a panel.
type Weights = [[i16; 2 * LANES]; STEP];

/// What a panel needs beside its steps.
#[derive(Default)]
struct Rest {
    /// For each vector.
    pub extras: [Vec<Extra>; 2],
    /// What each column's sums lack, because they multiply mirrors.
    pub lacking: [i32; 2 * LANES],
}

/// The bytes of a step for `columns` columns, in vectors of `lanes` lanes.
pub(super) fn step_bytes(lanes: usize, columns: usize) -> usize {
    SHUFFLE_BYTES * lanes / LANES + columns.next_multiple_of(lanes) * STEP
}

/// Fills `out` with the steps of a panel of one or two vectors. Gives the extras of each eight columns, and adds to
/// `starts` what each column's sums lack.
///
/// Each eight lanes of a wider vector are dealt on their own.
pub(super) fn pack(
    limit: Limit,
    lanes: usize,
    columns: &[i16],
    depth: usize,
    out: &mut [u8],
    starts: &mut [i32],
) -> [Vec<Extra>; 4] {
    let (parts, vectors) = (lanes / LANES, (columns.len() / depth).div_ceil(lanes));
    let mut extras: [Vec<Extra>; 4] = Default::default();
    let mut packed = vec![0; out.len() / parts];
    for part in 0..parts {
        let mut own = vec![0; vectors * LANES * depth];
        for (own, eight) in
            own.chunks_exact_mut(LANES * depth).zip(columns.chunks(LANES * depth).skip(part).step_by(parts))
        {
            own[..eight.len()].copy_from_slice(eight);
        }
        let rest = pack_eight_lanes(limit, &own, depth, &mut packed);
        for (register, piece) in out.chunks_exact_mut(4 * lanes).zip(packed.chunks_exact(4 * LANES)) {
            register[part * 4 * LANES..][..4 * LANES].copy_from_slice(piece);
        }
        for (vector, own) in rest.extras.into_iter().enumerate() {
            extras[vector * parts + part] = own;
            for (start, &lacking) in
                starts[vector * lanes + part * LANES..].iter_mut().zip(&rest.lacking[vector * LANES..][..LANES])
            {
                *start = start.wrapping_add(lacking);
            }
        }
    }
    extras
}

/// Fills `out` with the steps of up to 16 `columns` of `depth` weights, a multiple of eight.
///
/// A step is the two shuffles, the weights that each vector has for the first, then those for the second.
fn pack_eight_lanes(limit: Limit, columns: &[i16], depth: usize, out: &mut [u8]) -> Rest {
    let (mut rest, vectors) = (Rest::default(), (columns.len() / depth).div_ceil(LANES));
    for (step, out) in out.chunks_exact_mut(step_bytes(LANES, vectors * LANES)).enumerate() {
        let mut weights = Weights::default();
        for (column, values) in columns.chunks_exact(depth).enumerate() {
            weights.iter_mut().zip(&values[step * STEP..]).for_each(|(input, &weight)| input[column] = weight);
        }
        let firsts = [0, 1].map(|vector| rest.extras[vector].len());
        let mut set_aside = |column: usize, input: usize, weight: i16| {
            rest.set_aside(firsts[column / LANES], column, step * STEP + input, weight);
        };
        if weights.as_flattened().iter().fold(false, |any, &weight| any | i8::try_from(weight).is_err()) {
            for (input, weights) in weights.iter_mut().enumerate() {
                let wide = weights.iter_mut().enumerate().filter(|(_, weight)| i8::try_from(**weight).is_err());
                wide.for_each(|(column, weight)| set_aside(column, input, std::mem::take(weight)));
            }
        }

        // Each 16-bit half of a register takes two of a four from the first shuffle, and two from the second.
        let (shuffles, packed) = out.as_chunks_mut::<2>().0.split_at_mut(SHUFFLE_BYTES / 2);
        let (deal, mut lacking) = (search::deal(limit, &weights), [0; 2 * LANES]);
        for (half, members) in deal.fours.as_flattened().iter().enumerate() {
            let sources = members.map(|member| 2 * member.input + u8::from(member.mirrored));
            [shuffles[half], shuffles[2 * LANES + half]] = bytemuck::cast(sources);
            for vector in 0..vectors {
                let column = vector * LANES + half / 2;
                let mut four = members.map(|member| weights[usize::from(member.input) % STEP][column] * member.sign());
                while let Some(place) = (!deal.fits[half / 2]).then(|| misfit(limit, &four)).flatten() {
                    let (member, weight) = (members[place], std::mem::take(&mut four[place]));
                    set_aside(column, member.input.into(), weight * member.sign());
                }
                let mirrored = four.iter().zip(members).map(|(&weight, member)| weight * i16::from(member.mirrored));
                lacking[column] -= 255 * i32::from(mirrored.sum::<i16>());
                let [first, second] = [vector, vectors + vector].map(|register| register * 2 * LANES + half);
                [packed[first], packed[second]] = bytemuck::cast(four.map(|weight| weight as u8));
            }
        }
        rest.lacking.iter_mut().zip(lacking).for_each(|(total, lacking)| *total = total.wrapping_add(lacking));
    }
    rest
}

/// The place of a weight that has to leave this four, if any.
fn misfit(limit: Limit, four: &[i16; 4]) -> Option<usize> {
    let mut sums = [0, 1, 2, 3].chunks(if limit == Limit::Pairs { 2 } else { 4 });
    four.iter().position(|&weight| weight > i8::MAX.into()).or_else(|| sums.find_map(|sum| over_the_limit(four, sum)))
}

impl Rest {
    /// Puts a weight in an extra, which covers two inputs and their mirrors. It may share one from `first` on.
    #[cold]
    fn set_aside(&mut self, first: usize, column: usize, input: usize, weight: i16) {
        let (extras, at) = (&mut self.extras[column / LANES], (input / 2 * 4) as u32);
        let index = (first..extras.len()).find(|&index| extras[index].at == at).unwrap_or_else(|| {
            extras.push(Extra { weights: Default::default(), at });
            extras.len() - 1
        });
        let own = weight.clamp(-128, 127);
        extras[index].weights[column % LANES][input % 2 * 2..][..2].copy_from_slice(&[own as i8, (own - weight) as i8]);
        self.lacking[column] = self.lacking[column].wrapping_add(255 * i32::from(weight - own));
    }
}

/// The extras for each eight columns and each four inputs that [`pack`] would make, judged by a sample.
pub(super) fn extra_share(limit: Limit, weights: &[i16], depth: usize) -> f32 {
    /// The pieces of the sample, which lie along the diagonal of the weights, and the greatest depth of each.
    const PIECES: usize = 16;
    const DEPTH: usize = 4 * STEP;

    let panels: Vec<_> = weights.chunks(2 * LANES * depth).collect();
    let (parts, mut extras, mut fours) = (depth.div_ceil(DEPTH), 0, 0);
    let pieces = PIECES.min(panels.len() * parts);
    for piece in 0..pieces {
        let (panel, first) = (panels[piece * panels.len() / pieces], piece * parts / pieces * DEPTH);
        let len = DEPTH.min(depth - first).next_multiple_of(STEP);
        let padded =
            |column: &'_ [i16]| (first..first + len).map(|at| *column.get(at).unwrap_or(&0)).collect::<Vec<_>>();
        let columns: Vec<_> = panel.chunks(depth).flat_map(padded).collect();
        let width = panel.len() / depth;
        let rest = pack_eight_lanes(limit, &columns, len, &mut vec![0; len / STEP * step_bytes(LANES, width)]);
        extras += rest.extras.iter().map(Vec::len).sum::<usize>();
        fours += width.div_ceil(LANES) * len / 4;
    }
    extras as f32 / fours as f32
}
