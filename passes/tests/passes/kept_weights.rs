use qcc_passes::Pipeline;
use qcc_passes::quantize::{LowerRecurrent, SnappedWeights};
use qcc_passes::testing::Snapshots;

#[test]
fn float_weights_on_a_grid_keep_it() {
    let pipeline = Pipeline::new().with(SnappedWeights::default());
    Snapshots::new(pipeline).with_tolerance(1e-5).check("tests/cases/snapped-weights");
}

#[test]
fn recurrent_products_become_integer() {
    let pipeline = Pipeline::new().with(LowerRecurrent::default());
    Snapshots::new(pipeline).with_tolerance(0.03).check("tests/cases/lower-recurrent");
}
