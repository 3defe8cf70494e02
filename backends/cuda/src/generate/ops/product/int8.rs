//! Products of bytes on the tensor cores.
//!
//! The cores multiply stored values, so the zero points come out afterwards:
//! `Σ (x − zx)(w − zw) = Σ x·w − zw·Σ x − zx·Σ (w − zw)`. Weights are padded with `zw`, which makes any padding of
//! the data count for nothing.

use qcc_ir::{DType, Grid, OpError, Tensor, Value};

use super::Problem;
use crate::generate::code::lanes_dividing;
use crate::generate::index::{Index, Lanes};
use crate::generate::memory::Buffer;
use crate::generate::ops::MOST_ELEMENTS;
use crate::generate::team::Fold;
use crate::generate::tiling::{Product, Tiling};
use crate::generate::writer::Writer;

/// The least that `cp.async` copies, and the most.
const NARROWEST_COPY: usize = 4;
const WIDEST_COPY: usize = 16;

/// Whether the data can be copied from where it is, and need not be laid out afresh.
pub(super) fn reads_in_place(problem: &Problem<'_>) -> bool {
    problem.channels().is_multiple_of(NARROWEST_COPY) && problem.data_groups.step().is_some()
}

fn padded_channels(problem: &Problem<'_>) -> usize {
    match problem.channels() {
        channels if reads_in_place(problem) => channels,
        channels @ ..WIDEST_COPY => channels.next_power_of_two().max(NARROWEST_COPY),
        channels => channels.next_multiple_of(WIDEST_COPY),
    }
}

fn input_pixels(problem: &Problem<'_>) -> usize {
    problem.geometry.batch * problem.geometry.input[0] * problem.geometry.input[1]
}

fn padded_product(problem: &Problem<'_>) -> Product {
    Product { depth: problem.product.depth / problem.channels() * padded_channels(problem), ..problem.product }
}

/// Whether the padded operands can still be indexed, and their sums held, in 32 bits.
pub(super) fn fits(problem: &Problem<'_>) -> bool {
    let Product { groups, columns, depth, .. } = padded_product(problem);
    let largest = (input_pixels(problem) * padded_channels(problem)).max(columns * (depth + 128));
    groups * largest <= MOST_ELEMENTS && (depth + 128) * 255 * 255 <= i32::MAX as usize
}

/// Copies the data to `[groups, pixels, padded channels]`.
fn write_widening(problem: &Problem<'_>, writer: &mut Writer<'_>) -> Result<Buffer, OpError> {
    let (channels, padded, pixels) = (problem.channels(), padded_channels(problem), input_pixels(problem));
    let (count, dtype) = (problem.product.groups * pixels * padded, writer.elem(problem.data).dtype());
    let scratch = writer.resources.scratch(count);
    let grid = writer.spread(count, NARROWEST_COPY, 0);
    let pixel = format!("first / {padded}u % {pixels}u * {}u", problem.geometry.channels);
    let start = problem.data_groups.offset_plus(&format!("first / {}u", pixels * padded), &pixel);
    let start = writer.define("u32", "start", &start);
    writer.collect_lanes(dtype, NARROWEST_COPY, &mut |writer| {
        let at = writer.define("u32", "at", &format!("{start} + min(int(first % {padded}u) + lane, {})", channels - 1));
        writer.element(problem.data, &Index::free(&at))
    })?;
    let widened = writer.output(scratch, dtype, "widened");
    writer.line(format!("store({widened}, first, results);"));
    writer.end_kernel(Some("widen"), grid);
    Ok(scratch)
}

/// The weights as `[groups, columns, row_bytes]`, and the sum of each row's centered values.
enum Packed {
    Constant { weights: Buffer, sums: Vec<i64> },
    Computed { weights: Buffer, sums: Buffer },
}

fn pack_constant(
    problem: &Problem<'_>,
    writer: &mut Writer<'_>,
    tensor: &Tensor,
    grid: &Grid,
    row_bytes: usize,
) -> Packed {
    let (Product { groups, columns, depth, .. }, source) = (problem.product, tensor.bytes());
    let (channels, padded) = (problem.channels(), padded_channels(problem));
    let (column_step, depth_step) = if problem.is_depth_last { (depth, 1) } else { (1, columns) };
    let value = |byte: u8| if grid.storage().is_signed() { i64::from(byte as i8) } else { i64::from(byte) };
    let (mut packed, mut sums) = (vec![0; groups * columns * row_bytes], Vec::new());
    for (channel, row) in packed.chunks_mut(row_bytes).enumerate() {
        let zero = grid.channel(channel).1;
        row.fill(zero as u8);
        for (tap, part) in row.chunks_mut(padded).take(depth / channels).enumerate() {
            let start = channel * column_step + tap * channels * depth_step;
            part[..channels]
                .iter_mut()
                .zip(source[start..].iter().step_by(depth_step))
                .for_each(|(to, from)| *to = *from);
        }
        sums.push(row.iter().map(|&byte| value(byte) - i64::from(zero)).sum());
    }
    Packed::Constant { weights: Buffer::Constant(writer.resources.constant(&packed)), sums }
}

fn write_packing(
    problem: &Problem<'_>,
    writer: &mut Writer<'_>,
    grid: &Grid,
    row_bytes: usize,
) -> Result<Packed, OpError> {
    let Product { groups, columns, depth, .. } = problem.product;
    let (channels, padded, rows) = (problem.channels(), padded_channels(problem), groups * columns);
    let (weights, sums) = (writer.resources.scratch(rows * row_bytes), writer.resources.scratch(rows * 4));
    let packed = writer.output(weights, grid.storage().dtype(), "packed");
    let teams = writer.form_teams(rows, row_bytes, problem.is_depth_last);
    if groups > 1 {
        writer.line(format!("const u32 group = row / {columns}u;"));
    }
    writer.line(format!("const u32 column = row % {columns}u;"));
    let zero = writer.whole_for("zero_points", grid.zero_points(), &Index::free(&problem.channel()));
    let zero = writer.define("i32", "zero", &zero);
    let sum = writer.fold_row(teams, "sum", Fold::sum("i32"), &mut |writer| {
        writer.line(format!("const u32 tap = k / {padded}u, channel = k % {padded}u;"));
        writer.line(format!("i32 weight = {zero};"));
        writer.open(format!("if (tap < {} && channel < {channels})", depth / channels));
        let weight =
            writer.element(problem.weights, &problem.weight_index(&format!("(tap * {channels}u + channel)")))?;
        writer.line(format!("weight = {weight};"));
        writer.close("");
        writer.line(format!("if (!team.is_spare) {packed}[row * {row_bytes}u + k] = weight;"));
        Ok(format!("weight - {zero}"))
    })?;
    let memory = writer.output(sums, DType::I32, "sums");
    writer.line(format!("if (team.member == 0 && !team.is_spare) {memory}[row] = {sum};"));
    writer.end_kernel(Some("pack"), teams.grid);
    Ok(Packed::Computed { weights, sums })
}

pub(super) fn write(problem: &Problem<'_>, writer: &mut Writer<'_>) -> Result<(), OpError> {
    let (data_grid, weight_grid) = problem.grids().expect("only quantized operands get the tensor cores");
    let (product, channels) = (padded_product(problem), padded_channels(problem));
    let copy_bytes = lanes_dividing(channels, WIDEST_COPY);
    let tiling = Tiling::for_int8(product, copy_bytes);
    let row_bytes = product.depth.next_multiple_of(tiling.depth);

    let packed = match problem.graph.known(problem.weights) {
        Some(tensor) if problem.has_channel_groups || product.groups == 1 => {
            pack_constant(problem, writer, tensor, weight_grid, row_bytes)
        }
        _ => write_packing(problem, writer, weight_grid, row_bytes)?,
    };
    let (x, pixel_stride, group_stride) = match problem.data_groups.step().filter(|_| reads_in_place(problem)) {
        Some(step) => (writer.memory(problem.data), problem.geometry.channels, step),
        None => {
            let widened = write_widening(problem, writer)?;
            (writer.input(widened, data_grid.storage().dtype(), "x"), channels, input_pixels(problem) * channels)
        }
    };
    let (Packed::Constant { weights, .. } | Packed::Computed { weights, .. }) = packed;
    let weights = writer.input(weights, weight_grid.storage().dtype(), "weights");

    writer.declare_window(&problem.geometry);
    writer.declare_product(product, tiling.splits);
    let zero = data_grid.zero_point();
    writer.line(format!(
        "constexpr Image image{{.window = window, .pixel_stride = {pixel_stride}, .channels = {channels}, .group_stride = {group_stride}, .zero_point = {zero}}};"
    ));
    if let Packed::Computed { .. } = packed {
        writer.line("wait_for_inputs();");
    }
    let needs_row_sums = weight_grid.zero_points().iter().any(|&zero| zero != 0);
    let tile = format!("Tile<{}, {}, {}, {}>", tiling.rows, tiling.columns, tiling.depth, tiling.warp_rows());
    writer.line(format!(
        "auto fragment = multiply_int8<{tile}, {copy_bytes}, {needs_row_sums}>(product, image, {x}, {weights});"
    ));
    writer.join_splits(product, tiling, DType::I32, tiling.warp_rows() / 8 * (8 + usize::from(needs_row_sums)));

    let channel = Index::run(&problem.channel());
    writer.store_fragment(problem.node, product, 8, &problem.result_place(), &|writer| {
        // Unsigned, since only the whole sum is sure to fit.
        let mut sum = "u32(sums[lane])".to_owned();
        if needs_row_sums {
            sum +=
                &format!(" - u32(*row_sum) * {}", writer.whole_for("zero_points", weight_grid.zero_points(), &channel));
        }
        if let Some(row_grids) = problem.row_grids {
            return finish_on_row_grids(problem, writer, &sum, &packed, row_grids);
        }
        sum += &match &packed {
            Packed::Constant { sums, .. } => {
                format!(" + {}", writer.whole_for("offsets", &problem.offsets(sums), &channel))
            }
            Packed::Computed { .. } => format!(" - u32({}) * {zero}", weight_sum(problem, writer, &packed)),
        };
        let sum = writer.define("i32", "sum", &sum);
        problem.finish(writer, &sum, &channel, matches!(packed, Packed::Constant { .. }))
    })?;
    writer.end_kernel(None, tiling.int8_grid(product));
    Ok(())
}

/// The sum of the centered weights of `column` in `group`.
fn weight_sum(problem: &Problem<'_>, writer: &mut Writer<'_>, packed: &Packed) -> String {
    let Product { groups, columns, .. } = problem.product;
    let at = Index::run(&if groups > 1 { format!("(group * {columns}u + column)") } else { "column".into() });
    let sums = match packed {
        Packed::Constant { sums, .. } => {
            writer.table("weight_sums", &sums.iter().map(|&sum| sum as i32).collect::<Vec<_>>())
        }
        Packed::Computed { sums, .. } => writer.input(*sums, DType::I32, "weight_sums"),
    };
    writer.load(&sums, &at)
}

/// The float result for data whose rows each have a scale and a zero point.
fn finish_on_row_grids(
    problem: &Problem<'_>,
    writer: &mut Writer<'_>,
    sum: &str,
    packed: &Packed,
    [scales, zero_points]: [Value; 2],
) -> Result<String, OpError> {
    let (row, column) = (Index { base: "row".into(), lanes: Lanes::Same }, Index::run("column"));
    let (scale, zero) = (writer.element(scales, &row)?, writer.element(zero_points, &row)?);
    let sum = format!("{sum} - u32({}) * {zero}", weight_sum(problem, writer, packed));
    let sum = writer.define("i32", "sum", &sum);
    let step = writer.float_for("scales", problem.grids().map_or(&[1.0], |grids| grids.1.scales()), &column);
    let bias = problem.bias.map_or(Ok("0.0f".into()), |bias| writer.element(bias, &column))?;
    Ok(format!("__fadd_rn(__fmul_rn(f32({sum}), __fmul_rn({scale}, {step})), {bias})"))
}
