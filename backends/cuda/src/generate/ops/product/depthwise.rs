//! Convolutions with few channels in a group: a thread walks one window for a few neighbouring channels.

use qcc_ir::OpError;

use super::Problem;
use crate::generate::index::Index;
use crate::generate::tiling::Product;
use crate::generate::writer::Writer;

/// The taps are unrolled.
const MOST_PACKED_TAPS: usize = 128;

/// Whether each channel has its own window of constant weights that, centered, are signed bytes.
pub(super) fn can_pack(problem: &Problem<'_>) -> bool {
    let Product { groups, columns, depth, .. } = problem.product;
    let is_depthwise = columns == 1 && problem.channels() == 1 && groups.is_multiple_of(4) && depth <= MOST_PACKED_TAPS;
    let weights = problem.graph.known(problem.weights).filter(|_| is_depthwise);
    weights.is_some_and(|weights| weights.centered().iter().all(|weight| (-128.0..128.0).contains(weight)))
}

/// Four taps to an instruction.
pub(super) fn write_packed(problem: &Problem<'_>, writer: &mut Writer<'_>) -> Result<(), OpError> {
    let Product { groups: channels, depth: taps, .. } = problem.product;
    let weights = problem.graph.known(problem.weights).expect("only constant weights are packed").centered();
    let mut words = vec![0u32; taps.div_ceil(4) * channels];
    for (index, &weight) in weights.iter().enumerate() {
        let (channel, tap) = (index / taps, index % taps);
        words[tap / 4 * channels + channel] |= u32::from(weight as i8 as u8) << (tap % 4 * 8);
    }
    let sums: Vec<_> = weights.chunks(taps).map(|window| window.iter().sum::<f64>() as i64).collect();

    let (x, words) = (writer.memory(problem.data), writer.table("weights", &words));
    let (lanes, zero) = (writer.lanes_for(channels), writer.elem(problem.data).per_tensor_grid()?.zero_point());
    writer.declare_window(&problem.geometry);
    let grid = writer.spread(writer.count(problem.node.value()), lanes, 0);
    writer.line(format!("const auto sums = depthwise_int8<{lanes}>(window, {channels}, {zero}, {x}, {words}, first);"));
    let channel = Index::run(&writer.define("u32", "channel", &format!("first % {channels}u")));
    writer.store_lanes(grid, lanes, &mut |writer, at| {
        let offset = writer.whole_for("offsets", &problem.offsets(&sums), &channel);
        let sum = writer.define("i32", "sum", &format!("u32(sums[lane]) + {offset}"));
        let result = problem.finish(writer, &sum, &channel, true)?;
        writer.epilogue(problem.node, at, &result)
    })
}

/// One product at a time, for any type and any groups.
pub(super) fn write_direct(problem: &Problem<'_>, writer: &mut Writer<'_>) -> Result<(), OpError> {
    let Product { groups, columns, depth, .. } = problem.product;
    let (outputs, channels, ty) = (groups * columns, problem.channels(), problem.sum_type());
    let lanes = writer.lanes_for(outputs);
    writer.declare_window(&problem.geometry);
    let grid = writer.spread(writer.count(problem.node.value()), lanes, 0);
    let channel = Index::run(&writer.define("u32", "channel", &format!("first % {outputs}u")));
    writer.line(format!("{ty} sums[{lanes}] = {{}};"));
    let same_channels = writer.open_taps(&problem.geometry, problem.pixel_finder(), outputs);
    writer.open(format!("for (int k = 0; k < {channels}; ++k)"));
    writer.open_lanes(lanes);
    let (output, stride) = (writer.position(&channel), problem.geometry.channels);
    let at = match (columns, channels) {
        (1, 1) => same_channels,
        _ => Index::free(&format!("(pixel * {stride}u + {output} / {columns}u * {channels}u + k)")),
    };
    let x = writer.centered(problem.data, &at, &at)?;
    let at = Index::free(&format!("({output} * {depth}u + tap * {channels}u + k)"));
    let weight = writer.centered(problem.weights, &at, &channel)?;
    writer.line(format!("sums[lane] = multiply_add({ty}({x}), {ty}({weight}), sums[lane]);"));
    writer.close_lanes();
    writer.close("");
    writer.close("");
    writer.store_lanes(grid, lanes, &mut |writer, at| {
        let result = problem.finish(writer, "sums[lane]", &channel, false)?;
        writer.epilogue(problem.node, at, &result)
    })
}
