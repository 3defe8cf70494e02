//! Giving an array the element type that a model wants, without losing a value.

use qcc_ir::{DType, ElemType, Tensor};

use qcc_ir::diagnostic::{Error, Result};

/// `tensor` as `elem`. Floats go through a grid; integers are taken as its stored values.
pub(crate) fn convert(tensor: &Tensor, elem: &ElemType) -> Result<Tensor> {
    if tensor.elem() == elem {
        return Ok(tensor.clone());
    }
    let is_real = tensor.elem().is_float() || tensor.elem().is_quantized();
    if elem.is_float() || (elem.is_quantized() && is_real) {
        let converted = tensor.converted(elem.clone()).map_err(Error::data)?;
        return match first_non_finite(&converted) {
            Some(_) => check_overflow(tensor, converted),
            None => Ok(converted),
        };
    }
    let (low, high) = stored_range(elem);
    if !is_real && tensor.dtype() == elem.dtype() && stored_range(tensor.elem()) == (low, high) {
        return tensor.with_elem(elem.clone()).map_err(Error::data);
    }
    let values: Vec<i128> = match tensor.dtype() {
        _ if is_real => tensor.to_f64().into_iter().map(|value| whole(value, elem)).collect::<Result<_>>()?,
        DType::U64 => tensor.to_i64().into_iter().map(|bits| (bits as u64).into()).collect(),
        _ => tensor.to_i64().into_iter().map(Into::into).collect(),
    };
    if let Some(value) = values.iter().find(|value| !(low..=high).contains(value)) {
        let error = Error::data(format!("the value {value} does not fit {}", elem.summary()));
        let help = "integers are a quantized input's stored values; give floats to have them put on its grid";
        return Err(if elem.is_quantized() { error.with_help(help) } else { error });
    }
    let values: Vec<_> = values.into_iter().map(|value| value as i64).collect();
    Tensor::from_i64(elem.clone(), tensor.shape(), &values).map_err(Error::data)
}

/// The first NaN or infinity.
pub(crate) fn first_non_finite(tensor: &Tensor) -> Option<f64> {
    match tensor.dtype() {
        DType::F64 => tensor.to_f64().into_iter().find(|value| !value.is_finite()),
        DType::F16 | DType::F32 => {
            let values = tensor.to_f32();
            // A pass with no early exit is vectorized, and nearly every tensor ends here.
            let all_finite = values.iter().fold(true, |finite, value| finite & value.is_finite());
            if all_finite { None } else { values.iter().find(|value| !value.is_finite()).map(|&value| value.into()) }
        }
        _ => None,
    }
}

fn check_overflow(given: &Tensor, converted: Tensor) -> Result<Tensor> {
    match given.to_f64().into_iter().zip(converted.to_f64()).find(|(old, new)| old.is_finite() && !new.is_finite()) {
        Some((value, _)) => Err(Error::data(format!("the value {value:e} does not fit {}", converted.dtype()))),
        None => Ok(converted),
    }
}

fn whole(value: f64, elem: &ElemType) -> Result<i128> {
    if value.fract() == 0.0 {
        return Ok(value as i128);
    }
    Err(Error::data(format!("the value {value} is not a whole number, which {} needs", elem.summary())))
}

fn stored_range(elem: &ElemType) -> (i128, i128) {
    let bits = 8 * elem.dtype().size();
    match (elem.grid(), elem.dtype()) {
        (Some(grid), _) => (grid.storage().min().into(), grid.storage().max().into()),
        (None, DType::Bool) => (0, 1),
        (None, DType::I8 | DType::I16 | DType::I32 | DType::I64) => (-1 << (bits - 1), (1 << (bits - 1)) - 1),
        (None, _) => (0, (1 << bits) - 1),
    }
}
