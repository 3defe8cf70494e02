//! The IR's element types and arithmetic in the kernels' terms. `None` means that the kernels have no such form.

use qcc_ir::arithmetic::{Bounds, Store};
use qcc_ir::ops::Geometry;
use qcc_ir::{Clamp, DType, ElemType};
use qcc_kernels::{Decoder, Encoder, Scaling, Storage, Window};

pub(crate) fn storage(elem: &ElemType) -> Option<Storage> {
    match elem.dtype() {
        DType::U8 | DType::Bool => Some(Storage::U8),
        DType::I8 => Some(Storage::I8),
        DType::U16 => Some(Storage::U16),
        DType::I16 => Some(Storage::I16),
        DType::F32 => Some(Storage::F32),
        _ => None,
    }
}

/// Reads a code as its distance from the zero point times `scale`, and a plain number as itself.
pub(crate) fn decoder(elem: &ElemType, scale: f32) -> Option<Decoder> {
    let zero = if elem.is_quantized() { elem.per_tensor_grid().ok()?.zero_point() } else { 0 };
    Some(Decoder { storage: storage(elem)?, zero, scale })
}

/// Writes values that are in units of the result's scale once `scaling` is applied.
pub(crate) fn encoder(elem: &ElemType, scaling: Scaling, clamp: Clamp) -> Option<Encoder> {
    let storage = storage(elem)?;
    if !elem.is_quantized() {
        return Some(Encoder { storage, zero: 0, scaling, clamp: [clamp.min, clamp.max] });
    }
    let Bounds { zero_point, low, high, .. } = Bounds::new(elem.per_tensor_grid().ok()?, clamp);
    Some(Encoder { storage, zero: zero_point, scaling, clamp: [low, high].map(|bound| (bound - zero_point) as f32) })
}

/// The one factor of a store under float rounding.
pub(crate) fn factor<E>(store: Result<Store, E>) -> Option<f32> {
    store.ok()?.multiplier(0).as_f32()
}

/// Whether sums of `count` such elements are exact in the kernels, or are floats.
pub(crate) fn sums_fit(elem: &ElemType, count: usize) -> bool {
    *elem == ElemType::F32 || elem.is_quantized() && count < (1 << 31) >> (8 * elem.dtype().size().min(3))
}

/// The height and width in a shape of 3 or 4 axes.
pub(crate) fn plane(shape: &[usize]) -> [usize; 2] {
    [if shape.len() == 4 { shape[1] } else { 1 }, shape[shape.len() - 2]]
}

pub(crate) fn window(geometry: &Geometry) -> Option<Window> {
    let Geometry { batch, input, output, kernel, stride, dilation, pad_before: pad, .. } = *geometry;
    modest(Window { batch, input, output, kernel, stride, dilation, pad })
}

/// Kernels write padding out, so they decline a window that would need far more of it than there is data.
pub(crate) fn modest(window: Window) -> Option<Window> {
    let is_modest = |axis: usize| {
        let gaps = (window.kernel[axis] - 1) * (window.dilation[axis] - 1);
        let limit = 4 * window.input[axis].max(window.output[axis]).max(window.kernel[axis]) + 256;
        window.pad[axis].max(gaps).max(window.stride[axis]) <= limit
    };
    (0..2).all(is_modest).then_some(window)
}
