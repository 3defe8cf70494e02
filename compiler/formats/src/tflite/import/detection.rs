//! `TFLite_Detection_PostProcess`, the end of an SSD detector: boxes from anchors, and their suppression.

use qcc_ir::diagnostic::Result;
use qcc_ir::ops::{
    Binary, BinaryKind, Concat, Extent, Gather, NonMaxSuppression, Reduce, ReduceKind, Reshape, TopK, Unary, UnaryKind,
};
use qcc_ir::{DType, Tensor, Value};

use super::site::{Site, invalid, size, unsupported};

struct Options {
    detections: usize,
    classes_per_detection: usize,
    /// The most boxes of one class, if each class is suppressed apart. Otherwise a box counts with its best class.
    each_class: Option<usize>,
    classes: usize,
    least_score: f32,
    overlap: f32,
    /// What the encoded centre and sizes are divided by.
    scales: [f32; 4],
}

impl Options {
    fn read(bytes: &[u8]) -> Result<Self> {
        let map = flexbuffers::Reader::get_root(bytes).and_then(|root| root.get_map());
        let map = map.map_err(|cause| invalid(format!("its options are damaged: {cause}")))?;
        let required = |key: &str| map.index(key).map_err(|_| invalid(format!("its options lack `{key}`")));
        let number = |key: &str| required(key).map(|value| value.as_f32());
        let count = |key: &str| size(required(key)?.as_i64());
        let each_class = map.index("detections_per_class").map_or(Ok(100), |value| size(value.as_i64()))?;
        Ok(Self {
            detections: count("max_detections")?,
            classes_per_detection: count("max_classes_per_detection")?,
            each_class: map.index("use_regular_nms").is_ok_and(|value| value.as_bool()).then_some(each_class),
            classes: count("num_classes")?,
            least_score: number("nms_score_threshold")?,
            overlap: number("nms_iou_threshold")?,
            scales: [number("y_scale")?, number("x_scale")?, number("h_scale")?, number("w_scale")?],
        })
    }
}

/// Lists with an entry for each detection.
struct Detections {
    anchors: Value,
    classes: Value,
    scores: Value,
    count: Value,
}

pub(super) fn post_process(site: &mut Site<'_, '_>) -> Result<()> {
    let options = Options::read(site.custom_options())?;
    let mut of_one_image = |position| {
        let x = site.real_input(position)?;
        let ty = site.ty(x);
        if ty.rank() != 3 || !ty.shape[0].may_equal(&1.into()) {
            return Err(unsupported(format!("an input of the shape {}", ty.shape_text())));
        }
        site.reshaped(x, &ty.shape[1..])
    };
    let (encodings, scores) = (of_one_image(0)?, of_one_image(1)?);
    let boxes = decoded(site, encodings, options.scales)?;
    // A first column for the background is left out.
    let background = site.size_of(scores, 1)?.checked_sub(options.classes).filter(|&extra| extra <= 1);
    let background =
        background.ok_or_else(|| invalid(format!("it should have scores for {} classes", options.classes)))?;
    let scores = site.sliced(scores, 1, background, options.classes)?;

    let found = match options.each_class {
        Some(most) => by_each_class(site, &options, boxes, scores, most)?,
        None => by_best_class(site, &options, boxes, scores)?,
    };
    let rows = options.detections.saturating_mul(options.classes_per_detection);
    let picked = site.add(Gather::new(0), &[boxes, found.anchors])?;
    let classes = site.convert(found.classes, DType::F32.into())?;
    let mut results = Vec::new();
    for list in [picked, classes, found.scores] {
        let full = site.filled_up(list, rows)?;
        results.push(site.add(Reshape::to(&[&[1], &site.fixed_shape(full)?[..]].concat()), &[full])?);
    }
    results.push(site.add(Reshape::to(&[1]), &[found.count])?);
    site.define_all(&results)
}

/// Each anchor's box, as top, left, bottom and right.
fn decoded(site: &mut Site<'_, '_>, encodings: Value, scales: [f32; 4]) -> Result<Value> {
    let anchors = site.real_input(2)?;
    let (anchor_centres, anchor_sizes) = (site.sliced(anchors, 1, 0, 2)?, site.sliced(anchors, 1, 2, 2)?);
    let encodings = site.sliced(encodings, 1, 0, 4)?;
    let scales = site.constant(Tensor::vector(scales.into()));
    let encodings = site.add(Binary::new(BinaryKind::Div), &[encodings, scales])?;
    let (shifts, growths) = (site.sliced(encodings, 1, 0, 2)?, site.sliced(encodings, 1, 2, 2)?);

    let shifts = site.add(Binary::MUL, &[shifts, anchor_sizes])?;
    let centres = site.add(Binary::ADD, &[shifts, anchor_centres])?;
    let half = site.constant(Tensor::scalar(0.5f32));
    let anchor_halves = site.add(Binary::MUL, &[anchor_sizes, half])?;
    let growths = site.add(Unary::new(UnaryKind::Exp), &[growths])?;
    let halves = site.add(Binary::MUL, &[growths, anchor_halves])?;
    let corners = [site.add(Binary::SUB, &[centres, halves])?, site.add(Binary::ADD, &[centres, halves])?];
    site.add(Concat::new(1), &corners)
}

/// The rows and the scores of the boxes that are left, for scores with a column for each class.
fn suppressed(
    site: &mut Site<'_, '_>,
    options: &Options,
    boxes: Value,
    scores: Value,
    most: usize,
) -> Result<[Value; 2]> {
    let as_batch = || Reshape::new([Extent::Fixed(1), Extent::Axis(0), Extent::Axis(1)]);
    let scores = site.transposed(scores, &[1, 0])?;
    let operands = [
        site.add(as_batch(), &[boxes])?,
        site.add(as_batch(), &[scores])?,
        site.constant(Tensor::scalar(most as i64)),
        site.constant(Tensor::scalar(options.overlap)),
        site.constant(Tensor::scalar(options.least_score.next_down())),
    ];
    let picks = site.add(NonMaxSuppression::new(false), &operands)?.node();
    Ok([picks.result(0), picks.result(1)])
}

fn by_each_class(
    site: &mut Site<'_, '_>,
    options: &Options,
    boxes: Value,
    scores: Value,
    most: usize,
) -> Result<Detections> {
    let [rows, scores] = suppressed(site, options, boxes, scores, most.min(options.detections))?;
    let found = site.row_count(rows)?;
    let limit = site.constant(Tensor::scalar(options.detections as i64));
    let count = site.add(Binary::new(BinaryKind::Min), &[found, limit])?;
    let best = site.add(TopK::new(0, 0, false), &[scores, count])?.node();
    let rows = site.add(Gather::new(0), &[rows, best.result(1)])?;
    Ok(Detections { anchors: site.pick(rows, 1, 2)?, classes: site.pick(rows, 1, 1)?, scores: best.value(), count })
}

fn by_best_class(site: &mut Site<'_, '_>, options: &Options, boxes: Value, scores: Value) -> Result<Detections> {
    let listed = options.classes_per_detection;
    if !(1..=options.classes).contains(&listed) {
        return Err(unsupported(format!("{listed} classes for each detection, out of {}", options.classes)));
    }
    let best = site.add(Reduce::new(ReduceKind::Max, vec![1], true), &[scores])?;
    let [rows, _] = suppressed(site, options, boxes, best, options.detections)?;
    let anchors = site.pick(rows, 1, 2)?;
    let scores = site.add(Gather::new(0), &[scores, anchors])?;
    let ranked = site.add(TopK::new(1, listed, false), &[scores])?.node();

    // A box is listed once for each of its best classes.
    let column = site.constant(Tensor::vector(vec![2i64; listed]));
    let repeated = site.add(Gather::new(1), &[rows, column])?;
    let mut as_list = |x| site.add(Reshape::new([Extent::Rest]), &[x]);
    let (anchors, classes, scores) = (as_list(repeated)?, as_list(ranked.result(1))?, as_list(ranked.value())?);
    Ok(Detections { anchors, classes, scores, count: site.row_count(rows)? })
}
