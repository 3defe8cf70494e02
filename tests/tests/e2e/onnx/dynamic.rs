//! Files from ONNX Runtime's `quantize_dynamic`.

use fastrand::Rng;
use qcc::ir::{DType, interpret};
use qcc::{Session, Tensor};

use super::file::{File, int};

/// A layer as that tool writes it, with a residual add. `weight` gives the stored weights.
fn layer(depth: usize, dtype: DType, scale_count: usize, weight: impl FnMut(usize) -> i64) -> File {
    let weights = Tensor::from_i64(dtype, &[depth, 24], &Vec::from_iter((0..depth * 24).map(weight))).unwrap();
    let per_column = &[24][..usize::from(scale_count > 1)];
    let zero_points =
        Vec::from_iter((0..scale_count as i64).map(|at| if dtype == DType::U8 { 3 + 10 * at } else { 0 }));
    let scales = Vec::from_iter((0..scale_count).map(|at| 0.001 * (at + 1) as f32));
    File::of(&format!("2 n {depth}"))
        .input("skip", DType::F32, "2 n 24")
        .weight("w", weights)
        .weight("w_zero", Tensor::from_i64(dtype, per_column, &zero_points).unwrap())
        .weight("w_scale", Tensor::from_vec(per_column, scales))
        .weight("bias", Tensor::seeded(DType::F32, &[24], 1).unwrap())
        .node("q scale zero = DynamicQuantizeLinear x", &[])
        .node("sums = MatMulInteger q w zero w_zero", &[])
        .node("floats = Cast sums", &[int("to", 1)])
        .node("scales = Mul scale w_scale", &[])
        .node("product = Mul floats scales", &[])
        .node("biased = Add bias product", &[])
        .node("y = Add biased skip", &[])
}

#[test]
fn a_dynamically_quantized_layer_is_one_integer_kernel_with_the_references_bits() {
    let mut rng = Rng::with_seed(1);
    // At the greater depth, the sums do not fit an `f32`.
    for (depth, dtype, scale_count) in
        [(37, DType::I8, 24), (37, DType::U8, 1), (64, DType::U8, 24), (1100, DType::I8, 1), (1100, DType::U8, 24)]
    {
        let file = layer(depth, dtype, scale_count, |_| rng.i64(0..256));
        let model = file.load();
        let session = Session::new(&model).unwrap();
        for rows in [1, 19] {
            let inputs = [depth, 24].map(|width| Tensor::seeded(DType::F32, &[2, rows, width], rng.u64(..)).unwrap());
            assert_eq!(session.run(&inputs).unwrap(), interpret(model.graph(), &inputs).unwrap(), "{depth} {dtype}");
        }
        let profile = file.saved().qcc("bench m.onnx --shape n=5 --seconds 0 --profile");
        let fused = profile
            .lines()
            .any(|line| line.contains("matmul") && line.contains("per-tensor") && line.contains("+ add"));
        assert!(fused && profile.contains("per-tensor quantize") && !profile.contains("reference"), "{profile}");
        assert!(profile.contains("per-tensor scale") && profile.contains("per-tensor zero point"), "{profile}");
    }
}
