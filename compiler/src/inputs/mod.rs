//! What a caller gives a model: arrays in other types, and inputs that are left out.

mod convert;
mod implied;

pub(crate) use convert::{convert, first_non_finite};
pub(crate) use implied::{Extent, Given, has_cache, is_implied, state_of};
use qcc_ir::Tensor;
use qcc_ir::diagnostic::{Result, quoted};

use crate::Port;

pub(crate) fn convert_inputs(tensors: &[Tensor], inputs: &[Port]) -> Result<Vec<Tensor>> {
    let converted = |(tensor, input): (&Tensor, &Port)| {
        convert(tensor, &input.ty.elem).map_err(|error| error.within(format_args!("input {}", quoted(&input.name))))
    };
    tensors.iter().zip(inputs).map(converted).collect()
}
