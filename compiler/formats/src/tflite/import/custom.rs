//! The custom operators, and those of MediaPipe among them. Its options are C structures of 32-bit words.

use qcc_ir::ops::{ArgExtreme, Binary, BinaryKind, Concat, MaxPool, Pad, PadMode, Padding, Slice, Where, Window};
use qcc_ir::{Clamp, DType, Dim, ElemType, Tensor, Value};

use super::layers::transposed_products;
use super::site::{Site, clamp, invalid, size, unsupported};
use super::table::Import;
use qcc_ir::diagnostic::Result;

pub(super) const OPERATORS: [(&str, Import); 4] = [
    ("TFLite_Detection_PostProcess", super::detection::post_process),
    ("Convolution2DTransposeBias", transpose_conv_bias),
    ("MaxPoolingWithArgmax2D", max_pool_with_places),
    ("MaxUnpooling2D", max_unpool),
];

/// A place in a window is stored as a float, with this added so that truncating gives it back.
const PLACE_MARGIN: f32 = 0.1;
/// Each tap of a window becomes a node.
const MAX_TAPS: usize = 1 << 10;

fn words<const N: usize>(site: &Site<'_, '_>) -> Result<[i32; N]> {
    let bytes = site.custom_options().get(..4 * N).ok_or_else(|| invalid("its options are cut short"))?;
    Ok(std::array::from_fn(|index| bytemuck::pod_read_unaligned(&bytes[4 * index..][..4])))
}

fn window([padding, stride_across, stride_down]: [i32; 3]) -> Result<Window> {
    let padding = match padding {
        1 => Padding::Same,
        2 => Padding::Explicit([0; 4]),
        other => return Err(invalid(format!("there is no padding with code {other}"))),
    };
    Ok(Window::new([size(stride_down)?, size(stride_across)?], padding))
}

fn transpose_conv_bias(site: &mut Site<'_, '_>) -> Result<()> {
    let window = window(words(site)?)?;
    let x = site.input(0)?;
    let weights = site.input(1)?;
    let bias = site.input(2)?;
    let mut result = [0; 2];
    for (axis, size) in result.iter_mut().enumerate() {
        let stride = window.stride[axis];
        let spread = site.size_of(x, axis + 1)?.saturating_sub(1) * stride;
        let last = if window.padding == Padding::Same { stride } else { site.size_of(weights, axis + 1)? };
        // "Same" padding allows several sizes, and XNNPACK takes the one that the file states.
        let stated = site.stated_result_size(axis + 1).filter(|stated| (spread + 1..=spread + last).contains(stated));
        *size = stated.filter(|_| window.padding == Padding::Same).unwrap_or(spread + last);
    }
    let y = transposed_products(site, window, result, Clamp::NONE, [x, weights], Some(bias))?;
    site.finish(y)
}

struct Pool {
    window: Window,
    kernel: [usize; 2],
    clamp: Clamp,
}

fn pool_options(site: &Site<'_, '_>) -> Result<Pool> {
    let [padding, stride_across, stride_down, width, height, activation] = words(site)?;
    let kernel = [size(height)?, size(width)?];
    if !(1..=MAX_TAPS).contains(&(kernel[0] * kernel[1])) {
        return Err(unsupported(format!("a window of {height} by {width}")));
    }
    let clamp = clamp(u8::try_from(activation).unwrap_or(u8::MAX))?;
    Ok(Pool { window: window([padding, stride_across, stride_down])?, kernel, clamp })
}

fn max_pool_with_places(site: &mut Site<'_, '_>) -> Result<()> {
    let pool = pool_options(site)?;
    let x = site.input(0)?;
    if site.output_count() != 2 {
        return Err(invalid("it should have two results"));
    }
    let largest = site.add(MaxPool::new(pool.kernel, pool.window), &[x])?;
    let largest = site.clamped(largest, pool.clamp)?;
    site.define(0, largest)?;

    let taps = taps(site, x, &pool)?;
    let places = site.add(ArgExtreme::new(false, 4), &[taps])?;
    let places = site.convert(places, ElemType::F32)?;
    let margin = site.constant(Tensor::scalar(PLACE_MARGIN));
    let places = site.add(Binary::ADD, &[places, margin])?;
    site.define(1, places)
}

/// The values of each window, along a fifth axis.
fn taps(site: &mut Site<'_, '_>, x: Value, pool: &Pool) -> Result<Value> {
    let plane = [1, site.size_of(x, 1)?, site.size_of(x, 2)?, site.size_of(x, 3)?];
    let geometry = pool.window.geometry(&plane, pool.kernel)?;
    let [down, across] = [0, 1].map(|axis| [geometry.pad_before[axis] as i64, geometry.pad_after[axis] as i64]);
    let mut border = Pad::new(vec![[0, 0], down, across, [0, 0]], PadMode::Constant);
    border.value = f32::MIN;
    let padded = if [down, across] == [[0, 0]; 2] { x } else { site.add(border, &[x])? };
    let mut shape = site.ty(padded).shape;
    shape.push(1.into());
    let padded = site.reshaped(padded, &shape)?;

    let mut taps = Vec::new();
    for tap in 0..pool.kernel[0] * pool.kernel[1] {
        let first = [tap / pool.kernel[1], tap % pool.kernel[1]];
        let ends = [0, 1].map(|axis| (first[axis] + (geometry.output[axis] - 1) * geometry.stride[axis] + 1) as i64);
        let mut slice = Slice::new(vec![1, 2], first.map(|start| start as i64).into(), ends.into());
        slice.steps = geometry.stride.map(|step| step as i64).into();
        taps.push(site.add(slice, &[padded])?);
    }
    site.add(Concat::new(4), &taps)
}

fn max_unpool(site: &mut Site<'_, '_>) -> Result<()> {
    let Pool { window, kernel: [down, across], .. } = pool_options(site)?;
    if window.stride != [down, across] {
        return Err(unsupported("unpooling with a stride other than its window"));
    }
    let x = site.input(0)?;
    let places = site.input(1)?;
    let [batch, height, width, channels] = &site.ty(x).shape[..] else {
        return Err(invalid("its input should have four axes"));
    };
    let one = Dim::from(1);
    let spread = [batch, height, &one, width, &one, channels].map(Dim::clone);
    let x = site.reshaped(x, &spread)?;
    let places = site.convert(places, DType::I32.into())?;
    let places = site.reshaped(places, &spread)?;
    let each_place = site.constant(Tensor::from_vec(&[down, 1, across, 1], (0..(down * across) as i32).collect()));
    let is_chosen = site.add(Binary::new(BinaryKind::Equal), &[places, each_place])?;
    let zero = site.constant(Tensor::zeros(site.ty(x).elem, &[])?);
    let y = site.add(Where, &[is_chosen, x, zero])?;
    let shape = [batch.clone(), height.times(&down.into()), width.times(&across.into()), channels.clone()];
    let y = site.reshaped(y, &shape)?;
    site.finish(y)
}
