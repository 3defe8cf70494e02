//! Seeded inputs, and comparing results, for tests of passes and back ends.

use crate::{Graph, Tensor};

/// The size that tests give to an axis that is not fixed.
const FREE_SIZE: usize = 3;

/// A [seeded](Tensor::seeded) tensor for each input of `graph`. Every symbol and unknown size is 3.
///
/// # Panics
/// If that makes an input larger than the [limits](crate::limits) allow.
pub fn seeded_inputs(graph: &Graph, seed: u64) -> Vec<Tensor> {
    let size = |dim: &crate::Dim| dim.parts().map_or(FREE_SIZE, |(n, symbols)| n * FREE_SIZE.pow(symbols.len() as u32));
    let tensor = |(&input, index)| {
        let ty = graph.ty(input);
        let shape: Vec<_> = ty.shape.iter().map(size).collect();
        Tensor::seeded(ty.elem.clone(), &shape, seed.wrapping_mul(1009).wrapping_add(index)).expect("a small input")
    };
    graph.inputs().iter().zip(0..).map(tensor).collect()
}

/// How far two results may differ.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Tolerance {
    /// Every value is equal. Any two NaNs are, and so are the two zeros.
    Exact,
    /// Floats differ by at most this share of the tensor's largest finite magnitude. Integers are equal.
    Relative(f64),
}

/// Checks the outputs of `graph` against those expected, and describes the first difference.
pub fn compare(graph: &Graph, expected: &[Tensor], found: &[Tensor], tolerance: Tolerance) -> Result<(), String> {
    if expected.len() != found.len() {
        return Err(format!("there should be {} outputs, but there are {}", expected.len(), found.len()));
    }
    for (output, (expected, found)) in graph.outputs().iter().zip(expected.iter().zip(found)) {
        compare_tensors(expected, found, tolerance)
            .map_err(|difference| format!("output `{}` {difference}", output.name.escape_debug()))?;
    }
    Ok(())
}

fn compare_tensors(expected: &Tensor, found: &Tensor, tolerance: Tolerance) -> Result<(), String> {
    if expected.ty() != found.ty() {
        return Err(format!("should be {}, but is {}", expected.ty().summary(), found.ty().summary()));
    }
    if !expected.elem().is_float() {
        let (expected, found) = (expected.to_i64(), found.to_i64());
        return describe(&expected, &found, |a, b| a == b);
    }
    let (expected, found) = (expected.to_f64(), found.to_f64());
    let largest = expected.iter().filter(|x| x.is_finite()).fold(0.0, |largest: f64, x| largest.max(x.abs()));
    let allowed = if let Tolerance::Relative(share) = tolerance { share * largest } else { 0.0 };
    describe(&expected, &found, |a, b| a == b || (a - b).abs() <= allowed || a.is_nan() && b.is_nan())
}

fn describe<T: Copy + std::fmt::Display>(
    expected: &[T],
    found: &[T],
    agree: impl Fn(T, T) -> bool,
) -> Result<(), String> {
    let mut wrong = (0..expected.len()).filter(|&index| !agree(expected[index], found[index]));
    let Some(first) = wrong.next() else { return Ok(()) };
    let (count, total, expected, found) = (wrong.count() + 1, expected.len(), expected[first], found[first]);
    Err(format!("differs in {count} of {total} elements; element {first} should be {expected}, but is {found}"))
}
