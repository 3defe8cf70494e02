//! `random`.

use crate::{
    Call, DType, Dim, Entry, OpError, OperandRole, Operator, Signature, Tensor, TensorType, Tensors, Types, attributes,
    ensure,
};

/// Seeded noise in `f32`, of the shape in its first operand: uniform from 0 to 1, or standard normal.
///
/// Graphs are pure, so every run gives the same numbers, with the same bits everywhere. A second operand, such as the
/// step of a loop, is one more seed.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Random {
    /// Whether the numbers are normal.
    pub normal: bool,
    /// Different seeds give unrelated numbers.
    pub seed: i64,
}

attributes!(Random { normal, seed });

impl Random {
    /// Uniform or, with `normal`, normal noise.
    pub fn new(normal: bool, seed: i64) -> Self {
        Self { normal, seed }
    }

    /// Fills `values` with the first numbers for the second seed `step`.
    pub fn fill(&self, step: i64, values: &mut [f32]) {
        // SplitMix64. Stored models depend on these numbers, and a crate's generator may change between its versions.
        const INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix = |x: u64| {
            let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            x ^ (x >> 31)
        };
        let fraction = |bits: u64| (bits & 0xff_ffff) as f32 / (1 << 24) as f32;
        let mut state = mix(mix(self.seed as u64).wrapping_add(step as u64));
        for pair in values.chunks_mut(2) {
            state = state.wrapping_add(INCREMENT);
            let bits = mix(state);
            let mut numbers = [fraction(bits >> 32), fraction(bits)];
            if self.normal {
                let radius = (-2.0 * libm::logf(1.0 - numbers[0])).sqrt();
                let (sin, cos) = libm::sincosf(std::f32::consts::TAU * numbers[1]);
                numbers = [radius * cos, radius * sin];
            }
            pair.copy_from_slice(&numbers[..pair.len()]);
        }
    }
}

impl Operator for Random {
    fn name(&self) -> &'static str {
        "random"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(2)?;
        let sizes = signature.entries(0)?;
        ensure!(sizes.iter().filter_map(Entry::int).all(|size| size >= 0), "its shape has a negative size");
        if signature.optional(1).is_some() {
            ensure!(signature.entries(1)?.len() == 1, "its second seed should be one integer");
        }
        Ok(vec![TensorType::new(DType::F32, sizes.iter().map(|size| size.dim().unwrap_or(Dim::UNKNOWN)))])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let shape = call.shape();
        let mut values = vec![0.0; shape.iter().product()];
        self.fill(call.optional(1).map_or(0, |step| step.to_i64()[0]), &mut values);
        Ok(vec![Tensor::from_vec(&shape, values)])
    }

    fn operand_role(&self, _: usize, _: &TensorType) -> OperandRole {
        OperandRole::Index
    }
}
