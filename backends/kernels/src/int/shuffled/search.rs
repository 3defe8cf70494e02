//! Finds how each lane should deal a step's inputs to its two fours. All lanes try the same deal at once.

use std::array::from_fn;

use super::{LANES, Limit, STEP, Weights};

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub input: u8,
    pub mirrored: bool,
}

impl Member {
    /// What the input's weights are multiplied by.
    pub fn sign(self) -> i16 {
        1 - 2 * i16::from(self.mirrored)
    }
}

/// The 35 ways to split eight inputs into two fours.
const SPLITS: [[[u8; 4]; 2]; 35] = {
    let (mut splits, mut index) = ([[[0; 4]; 2]; 35], 0);
    // Successive splits should have little in common, so the sets are taken with a stride.
    let mut count = 0;
    while count < 128 {
        let second: u8 = ((count * 45 + 120) % 128 * 2) as u8;
        if second.count_ones() == 4 {
            let (mut input, mut lens) = (0, [0; 2]);
            while input < STEP {
                let side = (second >> input & 1) as usize;
                splits[index][side][lens[side]] = input as u8;
                (input, lens[side]) = (input + 1, lens[side] + 1);
            }
            index += 1;
        }
        count += 1;
    }
    splits
};

/// For each column, the sum of some positive weights, and that of the negative ones' sizes.
#[derive(Clone, Copy)]
struct Load([[u8; 2 * LANES]; 2]);

impl Load {
    /// Those of an input and of its mirror, where -128 would become a weight that no byte holds.
    #[inline(always)]
    fn of(weights: &[i16; 2 * LANES]) -> [Self; 2] {
        let [up, down] = [1, -1].map(|sign| weights.map(|weight| (sign * weight).max(0) as u8));
        [Self([up, down]), Self([down.map(|size| size + size / 128), up])]
    }

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        Self(from_fn(|side| from_fn(|column| self.0[side][column].saturating_add(other.0[side][column]))))
    }

    /// For each lane, eight times the number of its columns that break the limit.
    #[inline(always)]
    fn penalties(self) -> [u8; LANES] {
        let broken: [u8; 2 * LANES] = from_fn(|column| 8 * u8::from(self.0[0][column].max(self.0[1][column]) > 128));
        from_fn(|lane| broken[lane] + broken[LANES + lane])
    }
}

/// What each lane does with a step's inputs.
pub(super) struct Deal {
    /// Under [`Limit::Pairs`], each half of a four is a sum of its own.
    pub fours: [[[Member; 4]; 2]; LANES],
    /// Whether the lane's weights then fit bytes and meet the limit.
    pub fits: [bool; LANES],
}

/// The deal that breaks `limit` in the fewest sums. The weights must fit a byte.
pub(super) fn deal(limit: Limit, weights: &Weights) -> Deal {
    let loads: [_; STEP] = from_fn(|input| Load::of(&weights[input]));
    // For each lane, from the highest bits down: how many sums break the limit, the split, and the mirrors of each four.
    let mut best = [u16::MAX; LANES];
    for (index, split) in SPLITS.iter().enumerate() {
        let [first, second] = split.map(|four| {
            let four = four.map(|input| &loads[usize::from(input) % STEP]);
            if limit == Limit::Pairs { mirrors_for_pairs(four) } else { mirrors_for_a_four(four) }
        });
        for (lane, best) in best.iter_mut().enumerate() {
            let [first, second] = [first[lane], second[lane]].map(u16::from);
            *best = (*best).min((first / 8 + second / 8) << 12 | (index as u16) << 6 | (second % 8) << 3 | (first % 8));
        }
        if best.iter().fold(0, |all, best| all | best) >> 12 == 0 {
            break;
        }
    }
    let fours = best.map(|best| {
        from_fn(|side| {
            let (four, mirrors) = (SPLITS[usize::from(best >> 6 & 63)][side], (best >> (3 * side) & 7) << 1);
            from_fn(|place| Member { input: four[place], mirrored: mirrors >> place & 1 == 1 })
        })
    });
    Deal { fours, fits: best.map(|best| best >> 12 == 0) }
}

/// For each lane, the least penalty plus the bits of the last three inputs that are mirrored for it.
#[inline(always)]
fn mirrors_for_a_four([a, b, c, d]: [&[Load; 2]; 4]) -> [u8; LANES] {
    let mut best = [u8::MAX; LANES];
    for mirrors in 0..8 {
        let penalties = a[0].plus(b[mirrors & 1]).plus(c[mirrors >> 1 & 1]).plus(d[mirrors >> 2]).penalties();
        best = from_fn(|lane| best[lane].min(penalties[lane] + mirrors as u8));
    }
    best
}

/// The same, where the first two and the last two are sums of their own.
#[inline(always)]
fn mirrors_for_pairs([a, b, c, d]: [&[Load; 2]; 4]) -> [u8; LANES] {
    let best = |first: Load, second: &[Load; 2], bit: u8| -> [u8; LANES] {
        let [plain, mirrored] = second.map(|second| first.plus(second).penalties());
        from_fn(|lane| plain[lane].min(mirrored[lane] + bit))
    };
    let (first, second) = (best(a[0], b, 1), best(c[0], d, 4));
    from_fn(|lane| first[lane] + second[lane])
}
