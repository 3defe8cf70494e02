//! Operators whose results' sizes depend on values, what detectors use beside them, and noise.

use qcc_ir::DType;
use qcc_ir::ops::{NonMaxSuppression, NonZero, Random, RoiAlign, Unique};

use super::draft::{float, int, text};
use super::site::{Site, lacks};
use super::writer::{Result, channels_first};

pub fn non_zero(s: &Site, _: &NonZero) -> Result<()> {
    let mut x = s.input(0)?;
    // ONNX Runtime has it for few types.
    if !matches!(s.real_dtype()?, DType::Bool | DType::F32 | DType::I32 | DType::I64) {
        x = s.cast(&x, DType::Bool);
    }
    if s.ty(0)?.rank() == 0 {
        x = s.op("Unsqueeze", &[&x, &s.list([0])]);
    }
    s.result(&s.op("NonZero", &[&x]))
}

pub fn unique(s: &Site, op: &Unique) -> Result<()> {
    let x = s.input(0)?;
    let results = s.draft.borrow_mut().node("Unique", &[&x], vec![int("axis", op.axis), int("sorted", op.sorted)], 4);
    s.results(&results)
}

pub fn suppress(s: &Site, op: &NonMaxSuppression) -> Result<()> {
    let sigma = s.node.operand(NonMaxSuppression::SIGMA);
    if sigma.is_some_and(|sigma| s.graph.known(sigma).is_none_or(|sigma| sigma.to_f32()[0] > 0.0)) {
        return lacks("soft suppression");
    }
    let scores = s.input(1)?;
    let [overlap, score] = [s.input(NonMaxSuppression::OVERLAP)?, s.input(NonMaxSuppression::SCORE)?];
    let inputs = [&s.input(0)?, &scores, &s.indices(NonMaxSuppression::MOST)?, &overlap, &score].map(String::clone);
    let picks = s.op_with(
        "NonMaxSuppression",
        &inputs.each_ref().map(String::as_str),
        vec![int("center_point_box", op.centres)],
    );
    let picked_scores = s.op("GatherND", &[&scores, &picks]);
    s.results(&[picks, picked_scores])
}

pub fn roi_align(s: &Site, op: &RoiAlign) -> Result<()> {
    let attributes = vec![
        int("output_height", op.size[0]),
        int("output_width", op.size[1]),
        float("spatial_scale", op.scale),
        int("sampling_ratio", op.samples),
        text("mode", if op.largest { "max" } else { "avg" }),
        text("coordinate_transformation_mode", if op.half_pixel { "half_pixel" } else { "output_half_pixel" }),
    ];
    let order = channels_first(4);
    s.result_in(&s.op_with("RoiAlign", &[&s.input_in(0, &order)?, &s.input(1)?, &s.indices(2)?], attributes), order)
}

/// A runtime draws its own numbers, and new ones at each run or step.
pub fn random(s: &Site, op: &Random) -> Result<()> {
    let like = s.op("ConstantOfShape", &[&s.indices(0)?]);
    let op_type = if op.normal { "RandomNormalLike" } else { "RandomUniformLike" };
    s.result(&s.op_with(op_type, &[&like], vec![float("seed", op.seed as f32)]))
}
