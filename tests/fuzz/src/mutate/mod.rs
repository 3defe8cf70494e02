//! Changes that keep a file's structure. Most of libFuzzer's own are refused by the first layer of a loader.

mod protobuf;
mod text;

use fastrand::Rng;
pub use protobuf::protobuf;
pub use text::{qcm, text};

/// A changed copy of a file, with parts taken from a donor. `None` if it lacks the structure.
pub type Mutation = fn(own: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>>;

/// Mostly a plausible size or axis, and otherwise near the end of some integer type.
fn integer(rng: &mut Rng) -> i64 {
    if rng.u8(..3) > 0 {
        return rng.i64(-2..=6);
    }
    let power = 1i64 << [4, 7, 8, 12, 15, 16, 20, 24, 30, 31, 32, 40, 62, 63][rng.usize(..14)];
    (if rng.u8(..4) == 0 { power.wrapping_neg() } else { power }).wrapping_add(rng.i64(-1..=1))
}

fn float(rng: &mut Rng) -> f32 {
    [0.0, -0.0, -1.0, 0.5, 1e-45, 1e-20, 1e9, 1e20, f32::MAX, f32::MIN, f32::INFINITY, f32::NAN][rng.usize(..12)]
}

/// Replaces one aligned number, as in a flatbuffer or a tensor's bytes.
pub fn words(own: &[u8], _: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let number = match rng.u8(..8) {
        0 => float(rng).to_le_bytes().to_vec(),
        1 => vec![rng.u8(..160)],
        2 | 3 => integer(rng).to_le_bytes().to_vec(),
        _ => integer(rng).to_le_bytes()[..4].to_vec(),
    };
    let at = rng.choice(0..own.len() / number.len())? * number.len();
    Some([&own[..at], &number, &own[at + number.len()..]].concat())
}

/// Writes the changed file into `out`, and gives its size.
pub fn apply(mutation: Mutation, own: &[u8], donor: &[u8], out: &mut [u8], seed: u32) -> Option<usize> {
    let changed = mutation(own, donor, &mut Rng::with_seed(seed.into()))?;
    out.get_mut(..changed.len())?.copy_from_slice(&changed);
    Some(changed.len())
}

/// Makes two in three of a target's changes by a [`Mutation`], and leaves the rest to libFuzzer.
#[macro_export]
macro_rules! mutate_with {
    ($mutation:path) => {
        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
            let own = data[..size].to_vec();
            let changed =
                (seed % 3 == 0).then(|| $crate::mutate::apply($mutation, &own, &own, &mut data[..max_size], seed));
            changed.flatten().unwrap_or_else(|| libfuzzer_sys::fuzzer_mutate(data, size, max_size))
        });
        libfuzzer_sys::fuzz_crossover!(|own: &[u8], donor: &[u8], out: &mut [u8], seed: u32| {
            $crate::mutate::apply($mutation, own, donor, out, seed).unwrap_or(0)
        });
    };
}
