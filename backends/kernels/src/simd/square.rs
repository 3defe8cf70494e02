//! Work across as many vectors as one has lanes, which costs far less than going across each by itself.

use super::{MAX_LANES, Simd};

/// Lane `i` of the result is all the lanes of `vectors[i]`, merged.
#[inline(always)]
pub(crate) fn fold_each<S: Simd>(simd: S, vectors: &[S::F], merge: impl Fn(S::F, S::F) -> S::F) -> S::F {
    let mut parts = [vectors[0]; MAX_LANES];
    parts[..S::LANES].copy_from_slice(&vectors[..S::LANES]);
    for round in 1..=S::LANES.ilog2() {
        for pair in 0..S::LANES >> round {
            let [even, odd] = simd.unzip(simd.bits_of(parts[2 * pair]), simd.bits_of(parts[2 * pair + 1]));
            parts[pair] = merge(simd.float_of_bits(even), simd.float_of_bits(odd));
        }
    }
    parts[0]
}

/// Swaps the rows and columns of the first `LANES` vectors.
#[inline(always)]
pub(crate) fn transpose<S: Simd>(simd: S, mut vectors: [S::I; MAX_LANES]) -> [S::I; MAX_LANES] {
    // Each round rotates the bits of every number's place by one.
    for _ in 0..S::LANES.ilog2() {
        let before = vectors;
        for pair in 0..S::LANES / 2 {
            [vectors[pair], vectors[S::LANES / 2 + pair]] = simd.unzip(before[2 * pair], before[2 * pair + 1]);
        }
    }
    vectors
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;
    use crate::simd::{Floats, dispatch};

    #[inline(always)]
    fn check<S: Simd>(simd: S) {
        let number = |row: usize, column: usize| (row * row * 100 + column) as i32;
        let numbers: [[i32; MAX_LANES]; MAX_LANES] =
            std::array::from_fn(|row| std::array::from_fn(|column| number(row, column)));
        let rows = numbers.map(|row| simd.load_ints(&row));
        let (columns, mut sums) = (transpose(simd, rows), [0.0; MAX_LANES]);
        fold_each(simd, &rows.map(|row| simd.to_floats(row)), |a, b| a + b).store(&mut sums);
        for index in 0..S::LANES {
            let column: Vec<_> = (0..S::LANES).map(|row| number(row, index)).collect();
            assert_eq!(bytemuck::cast_slice::<_, i32>(&columns[index..=index]), column);
            assert_eq!(sums[index] as i32, numbers[index][..S::LANES].iter().sum::<i32>());
        }
    }

    #[test]
    fn squares_are_transposed_and_folded() {
        for isa in Isa::available() {
            dispatch!(isa, check());
        }
    }
}
