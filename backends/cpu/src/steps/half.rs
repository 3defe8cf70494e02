//! Casts between 16-bit and 32-bit floats, as at the ends of a float16 model.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use qcc_ir::ops::Cast;
use qcc_ir::{DType, NodeId};

use crate::context::Context;
use crate::step::Planned;

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let x = cx.graph[id].operand(0).filter(|_| cx.graph[id].is::<Cast>())?;
    match [x, id.value()].map(|value| cx.graph.ty(value).elem.dtype()) {
        [DType::F16, DType::F32] => Some(Planned::from_fn("widen f16", [x], |io| {
            cast_slice::<u8, f16>(io.inputs[0]).convert_to_f32_slice(cast_slice_mut(io.outputs[0]));
        })),
        [DType::F32, DType::F16] => Some(Planned::from_fn("narrow to f16", [x], |io| {
            cast_slice_mut::<u8, f16>(io.outputs[0]).convert_from_f32_slice(cast_slice(io.inputs[0]));
        })),
        _ => None,
    }
}
