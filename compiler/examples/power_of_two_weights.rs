//! Trains a model whose weights are all 0 or a power of two, so that a chip could shift where others multiply.
//!
//! The fake-quant is written from IR operators, so it trains on any back end with no new kernel.
//!
//! ```text
//! cargo run --release --example power_of_two_weights [MODEL TRAINING_DATA TEST_DATA]
//! ```

use std::f32::consts::{LN_2, LOG2_E};

use qcc::ir::ops::{BinaryKind, StopGradient, UnaryKind};
use qcc::ir::{Builder, Value};
use qcc::{Compiler, Dataset, EvalOptions, FakeQuantSite, Model, TrainOptions};

/// Rounds each weight to the nearest of 0, ±1, ±2, ±4, .. steps of its grid.
fn power_of_two(b: &Builder<'_>, site: &FakeQuantSite) -> Result<Option<Value>, qcc::ir::Error> {
    if !site.is_weight {
        return Ok(None);
    }
    let step = b.div(site.max, site.storage.max() as f32)?;
    let steps = b.div(b.unary(UnaryKind::Abs, site.x)?, step)?;
    let exponent = b.mul(b.unary(UnaryKind::Log, b.binary(BinaryKind::Max, steps, 1.0)?)?, LOG2_E)?;
    let exponent =
        b.binary(BinaryKind::Min, b.unary(UnaryKind::Round, exponent)?, site.storage.max().ilog2() as f32)?;
    let size = b.mul(b.unary(UnaryKind::Exp, b.mul(exponent, LN_2)?)?, step)?;
    let size = b.select(b.binary(BinaryKind::Less, steps, 0.5)?, 0.0, size)?;
    let rounded = b.mul(size, b.unary(UnaryKind::Sign, site.x)?)?;
    // The value of `rounded`, with the gradient of `x`.
    b.add(site.x, b.node(StopGradient, &[b.sub(rounded, site.x)?])?).map(Some)
}

fn main() -> qcc::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let [model, training, test] = ["fashion.onnx", "calib.npz", "test.npz"]
        .map(|demo| arguments.next().unwrap_or_else(|| format!("{}/demo/{demo}", env!("CARGO_MANIFEST_DIR"))));
    let (compiler, float) = (Compiler::new(), Model::load(model)?);
    let (training, test) = (Dataset::open(training)?, Dataset::open(test)?);
    for epochs in [0, 40] {
        // These weights lie many steps of the grid apart, so they must move further than usual.
        let options = TrainOptions::default().fake_quant(power_of_two).learning_rate(0.2).epochs(epochs);
        let model = compiler.train(float.clone(), &training, &options)?.quantized.model;
        let evaluation = compiler.evaluate(&model, &test, &EvalOptions::default().against(float.clone()))?;
        println!("after {epochs} epochs\n{evaluation}");
    }
    Ok(())
}
