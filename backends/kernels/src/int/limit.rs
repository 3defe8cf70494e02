//! When `vpmaddubsw` is exact, and the sparse remainder that makes it so for the rest of the weights.

/// The columns that share an extra: those of a vector of AVX2, or half of one of AVX-512.
pub(super) const LANES: usize = 8;

/// Which weights share a 16-bit sum. It cannot overflow if the positive ones add up to at most 128, and so do the
/// sizes of the negative ones, since 255 · 128 < 2¹⁵.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(super) enum Limit {
    /// Neighbours.
    Pairs,
    /// In each run of eight, weights 0, 1, 4, 5 and weights 2, 3, 6, 7.
    Fours,
}

/// Weights that were taken out of a panel: four for each column of a vector, within [`Limit::Pairs`].
#[derive(Clone, Copy)]
pub(super) struct Extra {
    pub weights: [[i8; 4]; LANES],
    /// Where in a row the first of their four bytes is.
    pub at: u32,
}

pub(super) fn is_safe(weights: impl IntoIterator<Item = i16>) -> bool {
    let (positive, negative) =
        weights.into_iter().fold((0, 0), |(p, n), weight| (p + weight.max(0), n + weight.min(0)));
    positive <= 128 && negative >= -128
}

/// If the `weights` at `places`, which share a sum, break the limit: the place of the one that is best taken out.
pub(super) fn over_the_limit(weights: &[i16], places: &[usize]) -> Option<usize> {
    let group = || places.iter().map(|&place| weights[place]);
    let sign = if group().map(|weight| weight.max(0)).sum::<i16>() > 128 { 1 } else { -1 };
    places.iter().copied().max_by_key(|&place| sign * weights[place]).filter(|_| !is_safe(group()))
}

impl Limit {
    /// The places, in a run of eight, of the weights in each sum.
    fn groups(self) -> &'static [&'static [usize]] {
        match self {
            Self::Pairs => &[&[0, 1], &[2, 3], &[4, 5], &[6, 7]],
            Self::Fours => &[&[0, 1, 4, 5], &[2, 3, 6, 7]],
        }
    }

    /// Whether a run of eight byte-sized weights meets the limit.
    #[inline]
    fn holds(self, [a, b, c, d, e, f, g, h]: [i16; 8]) -> bool {
        match self {
            Self::Pairs => is_safe([a, b]) & is_safe([c, d]) & is_safe([e, f]) & is_safe([g, h]),
            Self::Fours => is_safe([a, b, e, f]) & is_safe([c, d, g, h]),
        }
    }

    /// Moves weights out of `columns`, the up to eight columns of one vector, until they meet the limit.
    ///
    /// Each column has `depth` weights that fit a byte, and `depth` is a multiple of eight.
    pub fn split(self, columns: &mut [i16], depth: usize, extras: &mut Vec<Extra>) {
        for run in (0..depth).step_by(8) {
            let first_extra = extras.len();
            for (lane, column) in columns.chunks_exact_mut(depth).enumerate() {
                let weights = column[run..].first_chunk_mut::<8>().expect("whole runs");
                if self.holds(*weights) {
                    continue;
                }
                for group in self.groups() {
                    while let Some(place) = over_the_limit(weights, group) {
                        put(extras, first_extra, lane, run + place, std::mem::take(&mut weights[place]));
                    }
                }
            }
        }
    }

    /// The extras for each vector and each step of four that [`Self::split`] would make, judged by a sample.
    pub fn extra_share(self, weights: &[i16], depth: usize) -> f32 {
        let (padded, vectors) = (depth.next_multiple_of(8), weights.chunks(LANES * depth));
        let every = vectors.len().div_ceil(8);
        let (mut extras, mut steps) = (Vec::new(), 0);
        for vector in vectors.step_by(every) {
            self.split(&mut pad_columns(vector, depth, padded), padded, &mut extras);
            steps += depth.div_ceil(4);
        }
        extras.len() as f32 / steps as f32
    }
}

/// Copies columns of `depth` weights into columns of `padded`.
pub(super) fn pad_columns(weights: &[i16], depth: usize, padded: usize) -> Vec<i16> {
    let mut columns = vec![0; weights.len() / depth * padded];
    for (column, weights) in columns.chunks_exact_mut(padded).zip(weights.chunks_exact(depth)) {
        column[..depth].copy_from_slice(weights);
    }
    columns
}

/// Puts a weight in the first extra from `first` on that has room for it, or in a new one.
fn put(extras: &mut Vec<Extra>, first: usize, lane: usize, depth: usize, weight: i16) {
    let (at, place) = ((depth / 4 * 4) as u32, depth % 4);
    let has_room = |extra: &Extra| extra.at == at && is_safe([weight, extra.weights[lane][place ^ 1].into()]);
    let index = (first..extras.len()).find(|&index| has_room(&extras[index])).unwrap_or_else(|| {
        extras.push(Extra { weights: Default::default(), at });
        extras.len() - 1
    });
    extras[index].weights[lane][place] = weight as i8;
}
