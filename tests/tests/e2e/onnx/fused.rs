//! ONNX Runtime's fused operators, against the same computation in ONNX's own.

use qcc::Tensor;
use qcc::ir::{DType, interpret};

use super::file::{File, assert_close, float, float_list, floats, int, ints, list, seeded, text};

fn numbers(shape: &[usize], values: &[i32]) -> Tensor {
    Tensor::from_vec(shape, values.to_vec())
}

#[test]
fn attention_with_projections_and_a_mask_is_the_standard_one() {
    let x = [seeded(&[2, 3, 4], 1)];
    let file = File::of("2 3 4").weight("w", seeded(&[4, 12], 2)).weight("b", seeded(&[12], 3));
    let file = file.node("p = MatMul x w", &[]).node("all = Add p b", &[]);
    let file = file.node("q k v = Split all", &[int("axis", 2)]).node("pq pk pv = Split p", &[int("axis", 2)]);
    let open = Tensor::from_i64(DType::Bool, &[2, 1, 1, 3], &[1, 1, 1, 1, 1, 0]).unwrap();
    for causal in [0, 1] {
        let attributes = [int("q_num_heads", 2), int("kv_num_heads", 2), int("is_causal", causal)];
        let expected = file.clone().weight("m", open.clone()).node("y = Attention q k v m", &attributes).run(&x);
        for mask in [numbers(&[2], &[3, 2]), numbers(&[2, 3], &[1, 1, 1, 1, 1, 0])] {
            for formula in ["y = com.microsoft.Attention x w b m", "y = com.microsoft.MultiHeadAttention pq pk pv b m"]
            {
                let attributes = [int("num_heads", 2), int("unidirectional", causal)];
                assert_close(&file.clone().weight("m", mask.clone()).node(formula, &attributes).run(&x), &expected);
            }
        }
    }
}

#[test]
fn grouped_attention_step_by_step_is_one_causal_run() {
    let angles = |file: File| file.weight("cos", seeded(&[4, 1], 1)).weight("sin", seeded(&[4, 1], 2));
    let x = seeded(&[1, 3, 8], 3);
    let whole = angles(File::of("1 3 8")).weight("parts", list(&[4, 2, 2])).weight("start", list(&[0]));
    let whole = whole.node("q k v = Split x parts", &[int("axis", 2)]);
    let whole = whole.node("rq = com.microsoft.RotaryEmbedding q start cos sin", &[]);
    let whole = whole.weight("at", Tensor::from_vec(&[1, 3], vec![0i64, 1, 2]));
    let whole = whole.node("rk = RotaryEmbedding k cos sin at", &[int("num_heads", 1)]);
    let whole =
        whole.node("y = Attention rq rk v", &[int("q_num_heads", 2), int("kv_num_heads", 1), int("is_causal", 1)]);
    let expected = whole.run(std::slice::from_ref(&x));

    let step =
        angles(File::of("1 steps 8")).input("keys", DType::F32, "1 1 past 2").input("values", DType::F32, "1 1 past 2");
    let step = step.input("last", DType::I32, "1").input("total", DType::I32, "").output("k").output("v");
    let attributes = [int("num_heads", 2), int("kv_num_heads", 1), int("do_rotary", 1)];
    let step =
        step.node("y k v = com.microsoft.GroupQueryAttention x _ _ keys values last total cos sin", &attributes).load();
    // The cache either grows, or has its whole length from the start.
    for room in [0, 4] {
        let mut cache = vec![Tensor::zeros(DType::F32, &[1, 1, room, 2]).unwrap(); 2];
        let mut found = Vec::new();
        for (start, end) in [(0, 2), (2, 3)] {
            let new = floats(&[1, end - start, 8], &x.to_f32()[start * 8..end * 8]);
            let sizes = vec![numbers(&[1], &[end as i32 - 1]), Tensor::scalar(end as i32)];
            cache = interpret(step.graph(), &[vec![new], cache, sizes].concat()).unwrap();
            found.extend(cache.remove(0).to_f32().iter());
        }
        assert_eq!(cache[0].shape(), [1, 1, room.max(3), 2]);
        assert_close(&floats(&[1, 3, 4], &found), &expected);
    }
}

#[test]
fn a_fused_embedding_adds_its_tables_and_counts_its_mask() {
    let file = File::default().input("ids", DType::I32, "1 2").output("y").weight("at", list(&[0, 1]));
    let file =
        file.weight("words", seeded(&[3, 4], 1)).weight("places", seeded(&[5, 4], 2)).weight("g", seeded(&[4], 3));
    let plain =
        file.clone().node("w = Gather words ids", &[]).node("p = Gather places at", &[]).node("s = Add w p", &[]);
    let ids = [numbers(&[1, 2], &[2, 0])];
    let expected = plain.node("y = LayerNormalization s g g", &[float("epsilon", 1e-12)]).run(&ids);
    let fused = file.weight("mask", numbers(&[1, 2], &[1, 0])).output("length");
    let fused = fused.node("y length = com.microsoft.EmbedLayerNormalization ids _ words places _ g g mask", &[]);
    let found = interpret(fused.load().graph(), &ids).unwrap();
    assert_close(&found[0], &expected);
    assert_eq!(found[1], numbers(&[1], &[1]));
}

#[test]
fn fused_layers_apply_their_activation_last() {
    let file = File::of("1 1 1 2").weight("w", floats(&[1, 1, 1, 1], &[2.0]));
    let attributes =
        [text("activation", "Clip"), float_list("activation_params", &[0.0, 6.0]), ints("kernel_shape", &[1, 1])];
    let y = file.node("y = com.microsoft.FusedConv x w _ x", &attributes).run(&[floats(&[1, 1, 1, 2], &[1.0, 2.5])]);
    assert_eq!(*y.to_f32(), [3.0, 6.0]);
    let file = File::of("2 1").weight("w", floats(&[1, 1], &[2.0]));
    let file = file
        .node("y = com.microsoft.FusedGemm x w", &[text("activation", "LeakyRelu"), float("activation_alpha", 0.25)]);
    assert_eq!(*file.run(&[floats(&[2, 1], &[1.0, -2.0])]).to_f32(), [2.0, -1.0]);
}

#[test]
fn a_table_in_packed_blocks_gives_its_rows() {
    let file =
        File::default().input("ids", DType::I64, "1").output("y").weight("s", floats(&[2, 2], &[1.0, 1.0, 0.5, -2.0]));
    let file = file.weight("table", Tensor::from_vec(&[2, 2], vec![0u8, 0, 0xf9, 0x70]));
    let rows = |formula| {
        file.clone().weight("z", Tensor::from_vec(&[2, 1], vec![0u8, 0x21])).node(formula, &[int("block_size", 2)])
    };
    assert_eq!(
        *rows("y = com.microsoft.GatherBlockQuantized table ids s").run(&[list(&[1])]).to_f32(),
        [0.5, 3.5, 16.0, 2.0]
    );
    assert_eq!(
        *rows("y = com.microsoft.GatherBlockQuantized table ids s z").run(&[list(&[1])]).to_f32(),
        [4.0, 7.0, 4.0, -10.0]
    );
}

#[test]
fn a_dynamically_quantized_lstm_is_the_float_one_with_its_weights() {
    let stored = |seed| {
        let grid = qcc::ir::Grid::per_tensor(qcc::ir::Storage::I8, 0.01, 3).unwrap();
        Tensor::seeded(grid, &[2, 2, 8], seed).unwrap()
    };
    let real = |seed| stored(seed).converted(DType::F32).unwrap().transposed(&[0, 2, 1]).unwrap();
    let attributes = [text("direction", "bidirectional"), int("hidden_size", 2)];
    let x = [seeded(&[3, 1, 2], 1)];
    let expected =
        File::of("3 1 2").weight("w", real(2)).weight("r", real(3)).node("y = LSTM x w r", &attributes).run(&x);
    for shape in [&[2][..], &[2, 8]] {
        let count = shape.iter().product();
        let file = File::of("3 1 2").weight("w", stored(2)).weight("r", stored(3));
        let file =
            file.weight("s", floats(shape, &vec![0.01; count])).weight("z", Tensor::from_vec(shape, vec![3i8; count]));
        assert_close(
            &file.node("y = com.microsoft.DynamicQuantizeLSTM x w r _ _ _ _ _ s z s z", &attributes).run(&x),
            &expected,
        );
    }
}

#[test]
fn a_model_builders_decoder_runs_through_a_stream() {
    let file = File::default().input("ids", DType::I64, "batch steps").input("mask", DType::I64, "batch total");
    let file = file.input("keys", DType::F32, "batch 1 past 4").input("values", DType::F32, "batch 1 past 4");
    let file = file.output("y").output("k").output("v").weight("one", list(&[1])).weight("at", Tensor::scalar(1i64));
    let file = file.weight("words", seeded(&[9, 16], 1)).weight("head", seeded(&[8, 9], 2));
    let file = file.weight("cos", seeded(&[6, 2], 3)).weight("sin", seeded(&[6, 2], 4));
    let to_i32 = [int("to", 6)];
    let file = file.node("count = ReduceSum mask one", &[]).node("index = Sub count one", &[]);
    let file = file.node("last = Cast index", &to_i32).node("shape = Shape mask", &[]);
    let file = file.node("length = Gather shape at", &[]).node("total = Cast length", &to_i32);
    let attributes = [int("num_heads", 2), int("kv_num_heads", 1), int("do_rotary", 1)];
    let file = file.node("x = Gather words ids", &[]);
    let file = file.node("a k v = com.microsoft.GroupQueryAttention x _ _ keys values last total cos sin", &attributes);
    let model = file.node("y = MatMul a head", &[]).load();

    let ids = |ids: &[i64]| Tensor::from_vec(&[1, ids.len()], ids.to_vec());
    let empty = Tensor::zeros(DType::F32, &[1, 1, 0, 4]).unwrap();
    let whole = interpret(model.graph(), &[ids(&[3, 1, 8, 5]), ids(&[1; 4]), empty.clone(), empty]).unwrap();
    let mut stream = qcc::Session::new(&model).unwrap().stream().unwrap();
    let parts = [&[3, 1][..], &[8], &[5]].map(|part| stream.run(&[ids(part)]).unwrap().remove(0));
    assert_close(&Tensor::concat(&parts.each_ref(), 1).unwrap(), &whole[0]);
    assert_close(&stream.state().unwrap()[0].1, &whole[1]);
    let refusal = stream.run(&[ids(&[1, 2, 3])]).unwrap_err().to_string();
    assert!(refusal.contains("the context would be 7 tokens long, and the most is 6"), "{refusal}");
}
