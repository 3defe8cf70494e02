//! The fixed parts of the kernels, carried in the binary.

/// File names and contents. Generated source includes `qcc.cuh`, which includes the rest.
pub(crate) const HEADERS: [(&str, &str); 12] = [
    ("depthwise.cuh", include_str!("../kernels/depthwise.cuh")),
    ("device.cuh", include_str!("../kernels/device.cuh")),
    ("fake_quant.cuh", include_str!("../kernels/fake_quant.cuh")),
    ("fragment.cuh", include_str!("../kernels/fragment.cuh")),
    ("functions.cuh", include_str!("../kernels/functions.cuh")),
    ("gemm_int8.cuh", include_str!("../kernels/gemm_int8.cuh")),
    ("gemm_plain.cuh", include_str!("../kernels/gemm_plain.cuh")),
    ("numbers.cuh", include_str!("../kernels/numbers.cuh")),
    ("qcc.cuh", include_str!("../kernels/qcc.cuh")),
    ("team.cuh", include_str!("../kernels/team.cuh")),
    ("types.cuh", include_str!("../kernels/types.cuh")),
    ("window.cuh", include_str!("../kernels/window.cuh")),
];

/// `ingredients` and the text of every header: a key for the cache.
pub(crate) fn with_headers<'a>(ingredients: &[&'a str]) -> Vec<&'a str> {
    ingredients.iter().copied().chain(HEADERS.map(|(_, text)| text)).collect()
}
