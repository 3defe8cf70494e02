//! Spelling types, numbers and names in C++.

use qcc_ir::arithmetic::Bounds;
use qcc_ir::{DType, ElemType, Tensor};

const LONGEST_NAME: usize = 48;

/// The type of an element in memory.
pub(super) fn stored_type(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "u8" } else { dtype.name() }
}

/// The type of an element while a kernel works on it.
pub(super) fn working_type(elem: &ElemType) -> &'static str {
    match elem {
        ElemType::Quantized(_) => "i32",
        ElemType::Plain(DType::F16) => "f32",
        ElemType::Plain(dtype) => stored_type(*dtype),
    }
}

/// A literal with exactly this value.
pub(super) fn float(value: f32) -> String {
    match value {
        f32::INFINITY => "infinity()".into(),
        f32::NEG_INFINITY => "(-infinity())".into(),
        _ if value.is_nan() => "not_a_number()".into(),
        _ if value.is_sign_negative() => format!("({value:?}f)"),
        _ => format!("{value:?}f"),
    }
}

/// The first element of `tensor`, in its working type.
pub(super) fn literal(tensor: &Tensor) -> String {
    match tensor.elem() {
        ElemType::Plain(DType::F16 | DType::F32) => float(tensor.to_f32()[0]),
        ElemType::Plain(DType::F64) if tensor.to_f64()[0].is_finite() => format!("f64({:?})", tensor.to_f64()[0]),
        ElemType::Plain(DType::F64) => format!("f64({})", float(tensor.to_f32()[0])),
        elem => match tensor.to_i64()[0] {
            i64::MIN => format!("{}(1ull << 63)", working_type(elem)),
            whole => format!("{}({whole})", working_type(elem)),
        },
    }
}

/// `x - amount`, without a needless term.
pub(super) fn minus(x: &str, amount: i32) -> String {
    match amount {
        0 => x.into(),
        1.. => format!("({x} - {amount})"),
        _ => format!("({x} + {})", amount.unsigned_abs()),
    }
}

pub(super) fn bounds(bounds: Bounds) -> String {
    format!("{{{}, {}, {}}}", bounds.zero_point, bounds.low, bounds.high)
}

/// The ASCII letters and digits of a name from a model, joined by single underscores.
pub(super) fn identifier(name: &str) -> String {
    let words: Vec<_> = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let joined = words.join("_");
    joined[joined.len().saturating_sub(LONGEST_NAME)..].trim_start_matches('_').into()
}

/// A name from a model as a string literal, which is also safe in a comment of either kind.
pub(crate) fn quoted(name: &str) -> String {
    let spell = |byte: u8| match byte {
        b'"' | b'\\' | b'*' | b'?' | ..b' ' | 0x7f.. => format!("\\{byte:03o}"),
        _ => char::from(byte).into(),
    };
    format!("\"{}\"", name.bytes().map(spell).collect::<String>())
}

/// The largest power of two, up to `most`, that divides `count`.
pub(super) fn lanes_dividing(count: usize, most: usize) -> usize {
    1 << (count | most).trailing_zeros()
}
