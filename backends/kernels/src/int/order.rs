//! Brings any weights close to [`Limit::Pairs`](super::limit::Limit::Pairs) by choosing which inputs share a pair.
//!
//! Within each run of 16, inputs may trade places, and an input `x` may become `255 − x`, which negates its weights.
//! Activations follow with one shuffle and one exclusive or.

use super::lanes::Integers;
use crate::Isa;
use crate::simd::dispatch;

const RUN: usize = 16;

/// For each two inputs of a run, the columns in which they break the limit as a pair: with the same and opposite signs.
type Clashes = [[[u32; 2]; RUN]; RUN];

pub(super) struct Order {
    /// For each place, where in its run the input comes from. Padded to whole runs.
    sources: Vec<u8>,
    /// For each place, 255 if the input is reflected, else 0.
    masks: Vec<u8>,
}

impl Order {
    /// A good order for `weights`, which are columns of `depth` that fit a byte.
    pub fn new(isa: Isa, weights: &[i16], depth: usize) -> Self {
        let (columns, padded) = (weights.len() / depth, depth.next_multiple_of(RUN));
        let mut order =
            Self { sources: (0..padded).map(|place| (place % RUN) as u8).collect(), masks: vec![0; padded] };
        let mut inputs = vec![0; RUN * columns];
        for first in (0..depth).step_by(RUN) {
            // The padding up to a whole step takes part: it pairs with anything.
            let len = RUN.min(depth.next_multiple_of(4) - first);
            inputs.fill(0);
            for (column, weights) in weights.chunks_exact(depth).enumerate() {
                for (input, &weight) in weights[first..].iter().take(RUN).enumerate() {
                    inputs[input * columns + column] = weight;
                }
            }
            let clashes = dispatch!(isa, count_clashes(&inputs, columns));
            for (pair, [a, b]) in best_pairs(&clashes, len).into_iter().enumerate() {
                let [same, opposite] = clashes[a][b];
                order.sources[first + 2 * pair..][..2].copy_from_slice(&[a as u8, b as u8]);
                if opposite < same {
                    let can_negate = |input: usize| !inputs[input * columns..][..columns].contains(&-128);
                    order.masks[first + 2 * pair + usize::from(can_negate(b))] = 255;
                }
            }
        }
        order
    }

    /// The weights in this order, in columns padded to a multiple of four, and what each column's sums then lack.
    pub fn weights(&self, weights: &[i16], depth: usize) -> (Vec<i16>, Vec<i64>) {
        let padded = depth.next_multiple_of(4);
        let mut ordered = vec![0; weights.len() / depth * padded];
        let reorder = |(out, column): (&mut [i16], &[i16])| {
            let mut lacking = 0;
            for (place, (out, (&source, &mask))) in out.iter_mut().zip(self.sources.iter().zip(&self.masks)).enumerate()
            {
                let weight = column.get(place / RUN * RUN + usize::from(source)).copied().unwrap_or(0);
                *out = weight * (1 - 2 * i16::from(mask & 1));
                lacking += i64::from(weight) * i64::from(mask);
            }
            lacking
        };
        let lacking = ordered.chunks_exact_mut(padded).zip(weights.chunks_exact(depth)).map(reorder).collect();
        (ordered, lacking)
    }

    /// Puts `rows` rows that are `stride` apart in this order, with the bits of `flip` flipped first. They come from
    /// `source`, or else from `out` itself. Both must have room for whole runs.
    pub fn apply(&self, isa: Isa, source: Option<&[u8]>, flip: u8, out: &mut [u8], [rows, stride]: [usize; 2]) {
        dispatch!(isa, apply(self, source, flip, out, rows, stride));
    }
}

#[inline(always)]
#[allow(unsafe_code)]
fn apply<S: Integers>(
    s: S,
    order: &Order,
    source: Option<&[u8]>,
    flip: u8,
    out: &mut [u8],
    rows: usize,
    stride: usize,
) {
    #[inline(always)]
    unsafe fn down<S: Integers, const N: usize>(
        s: S,
        order: &Order,
        at: usize,
        flip: u8,
        [from, to]: [*mut u8; 2],
        [rows, stride]: [usize; 2],
    ) {
        let sources: [u8; N] = *order.sources[at..].first_chunk().expect("whole runs");
        let mut masks: [u8; N] = *order.masks[at..].first_chunk().expect("whole runs");
        masks.iter_mut().for_each(|mask| *mask ^= flip);
        for row in 0..rows {
            // SAFETY: the caller vouches for `N` bytes from `at` in each row.
            unsafe {
                let bytes = from.add(row * stride + at).cast::<[u8; N]>().read();
                to.add(row * stride + at).cast::<[u8; N]>().write(s.shuffle_and_flip(bytes, sources, masks));
            }
        }
    }
    let len = order.sources.len();
    assert!((rows - 1) * stride + len <= out.len().min(source.map_or(usize::MAX, <[u8]>::len)));
    let to = out.as_mut_ptr();
    let ends = [source.map_or(to, |source| source.as_ptr().cast_mut()), to];
    // SAFETY: the assertion covers every run, and the source is only read.
    unsafe {
        for at in (0..len / 32).map(|pair| 32 * pair) {
            down::<S, 32>(s, order, at, flip, ends, [rows, stride]);
        }
        if !len.is_multiple_of(32) {
            down::<S, RUN>(s, order, len - RUN, flip, ends, [rows, stride]);
        }
    }
}

/// `inputs` holds the weights of each input of a run, one for each of `columns`.
#[inline(always)]
fn count_clashes<S>(_: S, inputs: &[i16], columns: usize) -> Clashes {
    let input = |index: usize| &inputs[index * columns..][..columns];
    let mut clashes = [[[0; 2]; RUN]; RUN];
    for (a, b) in pairs_below(RUN) {
        let mut counts = [0, 0];
        for (a, b) in input(a).chunks(1 << 15).zip(input(b).chunks(1 << 15)) {
            let (mut same, mut opposite) = (0_u16, 0_u16);
            for (&a, &b) in a.iter().zip(b) {
                same += u16::from((a + b).abs() > 128);
                opposite += u16::from((a - b).abs() > 128);
            }
            counts = [counts[0] + u32::from(same), counts[1] + u32::from(opposite)];
        }
        (clashes[a][b], clashes[b][a]) = (counts, counts);
    }
    // -128 has no negative in a byte.
    let fixed: [bool; RUN] = std::array::from_fn(|index| input(index).contains(&-128));
    for (a, clashes) in clashes.iter_mut().enumerate().filter(|&(a, _)| fixed[a]) {
        (0..RUN).filter(|&b| b != a && fixed[b]).for_each(|b| clashes[b][1] = u32::MAX);
    }
    clashes
}

/// Each two different numbers below `end`, once.
fn pairs_below(end: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..end).flat_map(|first| (0..first).map(move |second| (first, second)))
}

/// Pairs up the first `len` inputs, trading partners between two pairs for as long as that lessens the clashes.
fn best_pairs(clashes: &Clashes, len: usize) -> Vec<[usize; 2]> {
    let cost = |[a, b]: [usize; 2]| clashes[a][b][0].min(clashes[a][b][1]);
    // The hardest inputs choose their partners first.
    let mut single: Vec<_> = (0..len).collect();
    single.sort_by_cached_key(|&a| (0..len).map(|b| u64::from(cost([a, b]))).sum::<u64>());
    let mut pairs = Vec::new();
    while let Some(a) = single.pop() {
        let partner = (0..single.len()).rev().min_by_key(|&index| cost([a, single[index]])).expect("an even number");
        pairs.push([a, single.remove(partner)]);
    }
    let mut improved = true;
    while std::mem::take(&mut improved) {
        for (first, second) in pairs_below(len / 2) {
            let ([a, b], [c, d]) = (pairs[first], pairs[second]);
            let choices = [[[a, b], [c, d]], [[a, c], [b, d]], [[a, d], [b, c]]];
            let best = choices.into_iter().min_by_key(|&[one, other]| cost(one) + cost(other)).expect("three");
            improved |= best != choices[0];
            [pairs[first], pairs[second]] = best;
        }
    }
    pairs
}
