//! The modes, on a small transformer spelled as exporters spell it.

use qcc::Tensor;

use crate::support::Scratch;

/// One block with the norm after the sum, as in BERT. A few channels of the first norm are outliers.
fn encoder() -> String {
    let gamma: Vec<_> = (0..32).map(|channel| if channel % 16 == 5 { "40.0" } else { "1.0" }).collect();
    let quiet: Vec<_> = (0..32).map(|channel| if channel % 16 == 5 { "0.005" } else { "0.2" }).collect();
    let layer = |name: &str, input: &str, seed: u32| {
        format!(
            "%{name}_seed = const : f32[32,32] = seeded({seed})
            %{name}_weights = mul(%{name}_seed, %quiet)
            %{name} = matmul(%{input}, %{name}_weights, %bias)\n"
        )
    };
    let heads = |name: &str, perm: &str| {
        format!(
            "%{name}_split = reshape(%{name}) {{shape=[axis0, axis1, 2, 16]}}
            %{name}_heads = transpose(%{name}_split) {{perm=[{perm}]}}\n"
        )
    };
    [
        format!(
            "qir 1
            %ids = input : i64[batch,sequence]
            %mask = input : i64[batch,sequence]
            %gamma = const : f32[32] = [{}]
            %quiet = const : f32[32,1] = [{}]
            %bias = const : f32[32] = seeded(9)
            %one = const : f32[] = 1.0
            %lowest = const : f32[] = -3.4028235e38
            %root = const : f32[] = 4.0
            %table = const : f32[50,32] = seeded(1)
            %tokens = gather(%table, %ids)
            %x = layer_norm(%tokens, %gamma)
            %floats = cast(%mask) : f32[batch,sequence]
            %spread = reshape(%floats) {{shape=[axis0, 1, 1, axis1]}}
            %inverted = sub(%one, %spread)
            %added = mul(%inverted, %lowest)\n",
            gamma.join(", "),
            quiet.join(", ")
        ),
        layer("q", "x", 2) + &heads("q", "0, 2, 1, 3"),
        layer("k", "x", 3) + &heads("k", "0, 2, 3, 1"),
        layer("v", "x", 4) + &heads("v", "0, 2, 1, 3"),
        "%products = matmul(%q_heads, %k_heads)
        %scaled = div(%products, %root)
        %scores = add(%scaled, %added)
        %shares = softmax(%scores) {axis=3}
        %mixed = matmul(%shares, %v_heads)
        %turned = transpose(%mixed) {perm=[0, 2, 1, 3]}
        %joined = reshape(%turned) {shape=[axis0, axis1, 32]}
        %sum = add(%joined, %tokens)
        %normed = layer_norm(%sum)\n"
            .to_owned(),
        layer("up", "normed", 5) + "%active = gelu(%up)\n" + &layer("y", "active", 6) + "output y = %y\n",
    ]
    .concat()
}

/// Sentences of `length` tokens, of which up to a third are padding.
fn sentences(count: usize, length: usize) -> [(&'static str, Tensor); 2] {
    let is_real = |at: usize| at % length < length - at / length % (length / 3 + 1);
    let ids = (0..count * length).map(|at| if is_real(at) { 1 + (at * at / 3 + 7 * at) as i64 % 49 } else { 0 });
    let mask = (0..count * length).map(|at| i64::from(is_real(at)));
    [
        ("ids", Tensor::from_vec(&[count, length], ids.collect())),
        ("mask", Tensor::from_vec(&[count, length], mask.collect())),
    ]
}

fn with_encoder() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("float.qir", encoder());
    scratch.save_arrays("data.npz", sentences(24, 12));
    scratch
}

fn decibels(exact: &[f32], found: &[f32]) -> f32 {
    let noise: f32 = exact.iter().zip(found).map(|(a, b)| (a - b).powi(2)).sum();
    10.0 * (exact.iter().map(|x| x * x).sum::<f32>() / noise).log10()
}

fn output(scratch: &Scratch, model: &str, arguments: &str) -> Vec<f32> {
    scratch.qcc(&format!("run {model} {arguments} -o out.npz"));
    scratch.array("out.npz", "y").to_f32().into_owned()
}

#[test]
fn each_mode_is_named_truthfully_and_stays_close_to_float() {
    let scratch = with_encoder();
    let exact = output(&scratch, "float.qir", "--data data.npz");
    let mut scores = Vec::new();
    for (flags, mode, layers, least) in [
        ("--mode dynamic", "dynamic", "5 dynamic, 1 weight-only", 20.0),
        ("--calib data.npz", "auto", "smoothed", 36.0),
        ("--mode weight-only", "weight-only", "6 weight-only", 36.0),
        ("--mode weight-only --weight-bits 4", "weight-only", "6 weight-only", 14.0),
        ("--weight-bits 4", "dynamic", "3 dynamic, 3 weight-only", 14.0),
        ("--weight-bits 4 --calib data.npz", "dynamic", "3 dynamic, 3 weight-only", 18.0),
        ("--mode fp16", "fp16", "6 fp16", 60.0),
        ("", "dynamic", "3 dynamic, 3 weight-only", 20.0),
    ] {
        scratch.qcc(&format!("quantize float.qir {flags} -o small.qcm"));
        let summary = scratch.json("inspect small.qcm");
        assert_eq!((&summary["provenance"]["mode"], &summary["integer_only"]), (&mode.into(), &false.into()));
        assert!(summary["provenance"]["layers"].as_str().unwrap().contains(layers), "{summary}");
        assert_eq!(summary["inputs"][0]["shape"], serde_json::json!(["batch", "sequence"]));
        scores.push(decibels(&exact, &output(&scratch, "small.qcm", "--data data.npz")));
        assert!(scores[scores.len() - 1] > least, "{flags}: {scores:?}");
    }
    assert!(scores[1] > scores[0] + 3.0, "smoothing should pay: {scores:?}");
}

#[test]
fn a_wholly_integer_transformer_gives_the_same_bits_everywhere() {
    let scratch = with_encoder();
    scratch.qcc("quantize float.qir --calib data.npz --require-integer -o integer.qir");
    let summary = scratch.json("inspect integer.qir");
    assert_eq!((&summary["integer_only"], &summary["ops"]["attention"]), (&true.into(), &1.into()));
    let found = output(&scratch, "integer.qir", "--data data.npz");
    assert!(decibels(&output(&scratch, "float.qir", "--data data.npz"), &found) > 30.0);
    for flags in ["--backend reference", "--isa portable --threads 3"] {
        assert_eq!(output(&scratch, "integer.qir", &format!("--data data.npz {flags}")), found, "{flags}");
    }
}

#[test]
fn one_file_calibrates_on_and_serves_sentences_of_any_length() {
    let scratch = with_encoder();
    (3..15).for_each(|length| scratch.save_arrays(&format!("each/{length}.npz"), sentences(1, length)));
    scratch.qcc("quantize float.qir --calib each -o small.qcm");
    for (batch, length) in [(1, 1), (3, 7), (1, 100)] {
        scratch.save_arrays("one.npz", sentences(batch, length));
        let [exact, found] = ["float.qir", "small.qcm"].map(|model| output(&scratch, model, "--input one.npz"));
        assert!(decibels(&exact, &found) > 33.0, "{batch} by {length}");
    }
}

#[test]
fn options_that_need_ranges_are_refused_in_the_other_modes() {
    let scratch = with_encoder();
    scratch.refuses(
        "quantize float.qir --mode dynamic --require-integer -o a.qir",
        &["--require-integer", "--mode static"],
    );
    scratch.refuses("quantize float.qir --mode fp16 --weight-bits 4 -o a.qir", &["weight-only"]);
    scratch.refuses("quantize float.qir --io int8 -o a.qir", &["--calib"]);
}

#[test]
fn neither_a_mask_nor_padding_sets_a_range() {
    let model = "qir 1
        %x = input : f32[batch,8,16]
        %mask = input : f32[batch,1,8]
        %w = const : f32[16,16] = seeded(1)
        %keys = matmul(%x, %w)
        %products = matmul(%x, %keys) {transpose_b=true}
        %scores = add(%products, %mask)
        %shares = softmax(%scores) {axis=2}
        %y = matmul(%shares, %x)
        output y = %y\n";
    // The last three positions are padding, and hold values a hundred times the rest.
    let is_real = |at: usize| at / 16 % 8 < 5;
    let noise = Tensor::seeded(qcc::ir::DType::F32, &[16, 8, 16], 2).unwrap().to_f32().into_owned();
    let x = noise.iter().enumerate().map(|(at, x)| x * if is_real(at) { 0.5 } else { 50.0 }).collect::<Vec<_>>();
    let real_rows =
        |y: Vec<f32>| y.into_iter().enumerate().filter(|&(at, _)| is_real(at)).map(|(_, y)| y).collect::<Vec<_>>();
    let scratch = Scratch::new();
    for fill in [f32::NEG_INFINITY, -3.4e38, -1e4] {
        let mask = (0..16 * 8).map(|at| if at % 8 < 5 { 0.0 } else { fill }).collect();
        let arrays = [("x", Tensor::from_vec(&[16, 8, 16], x.clone())), ("mask", Tensor::from_vec(&[16, 1, 8], mask))];
        scratch.save_arrays("data.npz", arrays);
        // A model that also gives its probabilities out cannot become one attention.
        for more in ["", "output shares = %shares\n"] {
            scratch.write("float.qir", [model, more].concat());
            scratch.qcc("quantize float.qir --calib data.npz --mode static -o static.qir");
            let [exact, found] =
                ["float.qir", "static.qir"].map(|model| real_rows(output(&scratch, model, "--data data.npz")));
            assert!(decibels(&exact, &found) > 30.0, "{fill} {more}: {}", decibels(&exact, &found));
        }
    }
}

/// A convolution on an image of `side` pixels, then `depth` attentions among its rows and a layer of `width` outputs.
fn hybrid(side: usize, depth: usize, width: usize) -> Scratch {
    let (scratch, channels) = (Scratch::new(), side * 8);
    let attention = |index: usize| format!("%h{} = attention(%h{index}, %h0, %h0) {{scale=0.01}}\n", index + 1);
    let attentions: String = (0..depth).map(attention).collect();
    scratch.write(
        "hybrid.qir",
        format!(
            "qir 1
            %x = input : f32[batch,{side},{side},8]
            %kernel = const : f32[8,5,5,8] = seeded(1)
            %features = conv(%x, %kernel) {{padding=[2, 2, 2, 2], clamp=[0.0, inf]}}
            %rows = reshape(%features) {{shape=[axis0, {side}, {channels}]}}
            %normed = layer_norm(%rows)
            %h0 = reshape(%normed) {{shape=[axis0, {side}, 1, {channels}]}}
            {attentions}
            %weights = const : f32[{channels},{width}] = seeded(2)
            %y = matmul(%h{depth}, %weights)
            output y = %y"
        ),
    );
    let pixels = (0..4 * side * channels).map(|index| (index as f32 * 0.37).sin() * (index as f32 * 0.011).cos());
    scratch.save_arrays("images.npz", [("x", Tensor::from_vec(&[4, side, side, 8], pixels.collect()))]);
    scratch
}

#[test]
fn auto_calibrates_heavy_convolutions_and_spares_layers_too_small_to_gain() {
    for (side, width, layers) in [(40, 16, "1 static, 1 dynamic"), (8, 64, "1 dynamic"), (8, 4, "2 weight-only")] {
        let scratch = hybrid(side, 1, width);
        let summary = scratch.qcc("quantize hybrid.qir --calib images.npz -o small.qir");
        assert!(summary.contains(&format!("layers: {layers}")), "{summary}");
        scratch.qcc("eval small.qir --against hybrid.qir --data images.npz --min-sqnr 25");
    }
}

#[test]
fn auto_calibrates_a_stem_that_does_a_twentieth_of_the_work() {
    // The convolution does 6% of the work, and then 3%.
    for (depth, is_static) in [(40, true), (80, false)] {
        let summary = hybrid(40, depth, 16).qcc("quantize hybrid.qir --calib images.npz --no-check -o small.qir");
        assert_eq!(summary.contains("1 static"), is_static, "{summary}");
    }
}

#[test]
fn attention_is_rounded_to_eight_bits_only_where_it_is_long() {
    #[cfg(target_arch = "x86_64")]
    let rounds = is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    let rounds = false;
    for (positions, bits) in [(128, "bits=16"), (512, "bits=8")] {
        let scratch = Scratch::new();
        let text = "qir 1 %x = input : f32[batch,length,2,16] %y = attention(%x, %x, %x) {scale=0.02} output y = %y";
        scratch.write("float.qir", text);
        let values = (0..4 * positions * 32).map(|index| 1.0 + (index as f32 * 0.37).sin());
        scratch.save_arrays("x.npz", [("x", Tensor::from_vec(&[4, positions, 2, 16], values.collect()))]);
        scratch.qcc("quantize float.qir --calib x.npz -o small.qir");
        let written = std::fs::read_to_string(scratch.path("small.qir")).unwrap();
        assert_eq!(written.contains(bits), rounds, "{written}");
        scratch.qcc("eval small.qir --against float.qir --data x.npz --min-sqnr 36 --seconds 0");
    }
}
