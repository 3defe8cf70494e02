//! Steps that do the work of several nodes.

use fastrand::Rng;
use qcc_ir::testing::{Tolerance, seeded_inputs};
use qcc_ir::{DType, Graph, Tensor};

use crate::harness::{check, check_on};

fn parse(body: &str) -> Graph {
    format!("qir 1\n{body}\noutput y = %y").parse().unwrap_or_else(|error| panic!("{error}\n{body}"))
}

/// The weights' shape and the attributes of some layers from and to `channels` channels.
fn layers(channels: usize) -> [(String, String); 4] {
    [
        (format!("{channels},1,1,{channels}"), String::new()),
        (format!("{channels},3,3,{channels}"), "{padding=[1, 1, 1, 1]}".into()),
        (format!("{channels},3,3,1"), format!("{{padding=[1, 1, 1, 1], groups={channels}}}")),
        (format!("{channels},5,5,1"), format!("{{padding=[2, 2, 2, 2], groups={channels}}}")),
    ]
}

#[test]
fn float_layers_apply_the_activation_after_them() {
    let activations = ["hard_swish(%z)", "silu(%z)", "gelu(%z)", "leaky_relu(%z) {alpha=0.2}", "prelu(%z, %slopes)"];
    for (index, activation) in activations.into_iter().enumerate() {
        let channels = [5, 16, 24, 67, 70][index];
        for (case, (weights, attributes)) in layers(channels).into_iter().enumerate() {
            let (z, suffix) = match (index + case) % 2 {
                0 => (format!("%z = conv(%x, %w) {attributes}"), " + activation"),
                _ => (format!("%c = conv(%x, %w) {attributes}\n%z = add(%c, %x)"), " + add + activation"),
            };
            let kernels = check(&parse(&format!(
                "%x = input : f32[2,5,7,{channels}]\n%w = const : f32[{weights}] = seeded(1)
                 %slopes = const : f32[{channels}] = seeded(2)\n{z}\n%y = {activation}"
            )));
            assert!(matches!(&kernels[..], [only] if only.ends_with(suffix)), "{kernels:?}");
        }
    }
}

#[test]
fn integer_layers_apply_the_activation_after_them() {
    for (index, channels) in [5, 16, 24, 70, 200].into_iter().enumerate() {
        for (case, (weights, attributes)) in layers(channels).into_iter().enumerate().skip(2 * (channels / 200)) {
            let shape = format!("[1,6,9,{channels}]");
            let conv = format!("conv(%x, %w) {attributes} : q<u8, 0.05, 120>{shape}");
            let added = format!("%c = {conv}\n%z = add(%c, %x) : q<i8, 0.06, -3>{shape}");
            let (nodes, suffix) = match (index + case) % 4 {
                0 => (format!("%z = {conv}\n%y = hard_swish(%z) : q<u8, 0.03, 14>{shape}"), " + activation"),
                1 => (format!("{added}\n%y = silu(%z) : q<i8, 0.03, -110>{shape}"), " + add + activation"),
                2 => (format!("%z = {conv}\n%y = prelu(%z, %slopes) : q<u8, 0.04, 99>{shape}"), " + activation"),
                _ => (format!("%z = {conv}\n%y = prelu(%z, %slopes) : q<i16, 0.001, 7>{shape}"), " + activation"),
            };
            let kernels = check(&parse(&format!(
                "%x = input : q<u8, 0.01, 128>{shape}\n%w = const : q<i8, 0.008, 0>[{weights}] = seeded(1)
                 %slopes = const : q<i8, 0.007, 5>[{channels}] = seeded(2)\n{nodes}"
            )));
            assert!(matches!(&kernels[..], [only] if only.ends_with(suffix)), "{kernels:?}");
        }
    }
}

#[test]
fn a_leaky_relu_of_sixteen_bit_codes_is_done_in_the_store() {
    let grids = [
        ["q<i16, 0.00033050714, 26749>", "q<u8, 0.015625, 128>"],
        ["q<u16, 0.00007, 30000>", "q<i8, 0.011, -100>"],
        ["q<i16, 0.0001, -700>", "q<i16, 0.00007, -20000>"],
        ["q<u8, 0.05, 120>", "q<u16, 0.0003, 9000>"],
        ["q<i16, 0.0001, 0>", "q<u8, 0.000000000001, 9>"],
    ];
    for (index, [own, result]) in grids.into_iter().enumerate() {
        let channels = [5, 16, 24, 70, 33][index];
        for (case, (weights, attributes)) in layers(channels).into_iter().enumerate() {
            let (shape, alpha) = (format!("[1,6,9,{channels}]"), [0.1, 0.0, -0.5, 1.5][(index + case) % 4]);
            let kernels = check(&parse(&format!(
                "%x = input : q<u8, 0.01, 128>{shape}\n%w = const : q<i8, 0.008, 0>[{weights}] = seeded(1)
                 %z = conv(%x, %w) {attributes} : {own}{shape}\n%y = leaky_relu(%z) {{alpha={alpha:?}}} : {result}{shape}"
            )));
            assert!(matches!(&kernels[..], [only] if only.ends_with(" + leaky relu")), "{kernels:?}");
        }
    }
}

#[test]
fn a_leaky_relu_in_the_store_is_right_for_every_code() {
    let pairs: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let inputs = [Tensor::from_bytes(DType::U8, &[65536, 2], &pairs).unwrap()];
    for (scale, zero, step) in [(0.00033050714, 26749, 0.015625), (0.0001234, -5, 0.0171), (0.003, 900, 0.3)] {
        let graph = parse(&format!(
            "%bytes = input : u8[65536,2]\n%x = reinterpret(%bytes) : q<u8, 1.0, 128>[65536,2]
             %w = const : q<i16, {scale}, 0>[2,1] = [1, 256]\n%z = matmul(%x, %w) : q<i16, {scale}, {zero}>[65536,1]
             %y = leaky_relu(%z) {{alpha=0.1}} : q<u8, {step}, 128>[65536,1]"
        ));
        let kernels = check_on(&graph, &inputs, Tolerance::Exact);
        assert!(matches!(&kernels[..], [only] if only.ends_with(" + leaky relu")), "{kernels:?}");
    }
}

#[test]
fn a_mobile_block_on_large_images_runs_in_bands() {
    let cases = [
        (3, "padding=[1, 1, 1, 1]", "%y = add(%c, %x)"),
        (3, "padding=[0, 0, 1, 1], stride=[2, 2]", "%y = silu(%c)"),
        (5, "padding=[2, 2, 2, 2], stride=[2, 2]", "%y = silu(%c)"),
    ];
    for (side, attributes, last) in cases {
        let graph = parse(&format!(
            "%x = input : f32[2,61,55,3]\n%wa = const : f32[40,1,1,3] = seeded(1)\n%bias = const : f32[40] = seeded(2)
             %wb = const : f32[40,{side},{side},1] = seeded(3)\n%wc = const : f32[3,1,1,40] = seeded(4)
             %a = conv(%x, %wa, %bias)\n%bent = hard_swish(%a)
             %b = conv(%bent, %wb, %bias) {{{attributes}, groups=40, clamp=[0.0, 6.0]}}\n%c = conv(%b, %wc)\n{last}"
        ));
        let kernels = check(&graph);
        assert!(kernels[0].starts_with("chain of f32 conv; f32 depthwise"), "{kernels:?}");
    }
}

#[test]
fn a_first_layer_and_two_depthwise_ones_run_in_one_chain() {
    for first in ["padding=[1, 1, 1, 1]", "padding=[0, 0, 1, 1], stride=[2, 1]", "padding=[2, 0, 2, 3]"] {
        let graph = parse(&format!(
            "%x = input : f32[2,125,55,3]\n%wa = const : f32[40,3,3,3] = seeded(1)
             %wb = const : f32[40,3,3,1] = seeded(2)\n%wc = const : f32[40,1,1,40] = seeded(3)
             %a = conv(%x, %wa) {{{first}}}\n%b = conv(%a, %wb) {{padding=[1, 1, 1, 1], groups=40}}
             %c = conv(%b, %wc)\n%y = conv(%c, %wb) {{padding=[1, 1, 1, 1], stride=[2, 2], groups=40}}"
        ));
        assert_eq!(check(&graph), ["chain of f32 conv; f32 depthwise; f32 conv; f32 depthwise"]);
    }
}

#[test]
fn integer_layers_a_residual_and_a_pool_run_in_one_chain() {
    for grid in ["q<u8, 0.05, 3>", "q<i16, 0.0002, -700>"] {
        let graph = parse(&format!(
            "%x = input : q<u8, 0.01, 128>[2,131,127,3]\n%r = input : {grid}[2,131,127,32]
             %wa = const : q<i8, 0.008, 0>[32,3,3,3] = seeded(1)\n%wb = const : q<i8, 0.004, 0>[32,3,3,1] = seeded(2)
             %a = conv(%x, %wa) {{padding=[1, 1, 1, 1], clamp=[0.0, 6.0]}} : {grid}[2,131,127,32]
             %b = conv(%a, %wb) {{padding=[1, 1, 1, 1], groups=32}} : {grid}[2,131,127,32]
             %c = add(%b, %r) : {grid}[2,131,127,32]
             %y = max_pool(%c) {{kernel=[3, 3], stride=[2, 2], padding=[1, 1, 1, 1]}}"
        ));
        let kernels = check(&graph);
        assert!(
            matches!(&kernels[..], [only] if only.starts_with("chain of") && only.ends_with("max pool")),
            "{kernels:?}"
        );
    }
}

#[test]
fn a_chain_of_too_few_lines_for_its_threads_is_right_too() {
    let kernels = check(&parse(
        "%x = input : f32[1,1024,1,16]\n%w = const : f32[128,1,1,16] = seeded(1)
         %a = conv(%x, %w)\n%y = max_pool(%a) {kernel=[1024, 1]}",
    ));
    assert_eq!(kernels, ["chain of f32 conv; max pool"]);
}

#[test]
fn a_residual_that_may_broadcast_over_the_batch_ends_a_chain() {
    let graph = parse(
        "%x = input : f32[?,128,128,1]\n%r = input : f32[?,128,128,8]\n%w = const : f32[8,1,1,1] = seeded(1)
         %a = conv(%x, %w)\n%b = add(%a, %r)\n%y = max_pool(%b) {kernel=[2, 2], stride=[2, 2]}",
    );
    for batches in [[2, 1], [1, 2], [2, 2]] {
        let inputs = [(batches[0], 1), (batches[1], 8)]
            .map(|(batch, channels)| Tensor::seeded(DType::F32, &[batch, 128, 128, channels], 1).unwrap());
        check_on(&graph, &inputs, Tolerance::Relative(2e-5));
    }
}

#[test]
fn a_head_of_few_channels_takes_its_bias_residual_and_activation() {
    for (inputs, outputs) in [(32, 1), (48, 2), (80, 3)] {
        let kernels = check(&parse(&format!(
            "%x = input : f32[2,9,11,{inputs}]\n%r = input : f32[2,9,11,{outputs}]
             %w = const : f32[{outputs},1,1,{inputs}] = seeded(1)\n%bias = const : f32[{outputs}] = seeded(2)
             %a = conv(%x, %w, %bias) {{clamp=[-2.0, 6.0]}}\n%b = add(%a, %r)\n%y = silu(%b)"
        )));
        assert_eq!(kernels, ["f32 conv + add + activation"]);
    }
}

#[test]
fn one_long_line_is_left_to_layers_that_threads_can_share() {
    let graph = parse(
        "%x = input : f32[1,16384,2]\n%wa = const : f32[8,1,2] = seeded(1)\n%wb = const : f32[2,1,8] = seeded(2)
         %a = conv(%x, %wa)\n%y = conv(%a, %wb)",
    );
    assert_eq!(check(&graph), ["f32 conv"; 2]);
}

#[test]
fn a_product_with_one_hot_rows_is_a_lookup() {
    let float = "%w = const : f32[4,9] = seeded(1)\n%y = matmul(%hot, %w)";
    let integer = "%q = quantize(%hot) : q<u8, 0.004, 0>[2,4,4]\n%w = const : q<i8, 0.01, 0>[4,9] = seeded(1)
                   %y = matmul(%q, %w) : q<u8, 0.01, 100>[2,4,9]";
    for (dtype, name) in [(DType::I32, "i32"), (DType::I64, "i64")] {
        for product in [float, integer] {
            let graph = parse(&format!(
                "%x = input : {name}[2,4,1]\n%classes = const : {name}[1,1,4] = [-1, 0, 1, 2]
                 %same = equal(%x, %classes)\n%hot = cast(%same) : f32[2,4,4]\n{product}"
            ));
            let indices = [-2, -1, 0, 1, 2, 3, i32::MAX.into(), i32::MIN.into()];
            let indices = Tensor::from_i64(dtype, &[2, 4, 1], &indices).unwrap();
            assert_eq!(check_on(&graph, &[indices], Tolerance::Exact), ["one-hot rows"]);
        }
    }
}

#[test]
fn a_convolution_of_codes_with_a_zero_point_from_the_run_is_one_step() {
    let mut rng = Rng::with_seed(1);
    for (weights, attributes) in layers(20) {
        let shape = "[2,9,10,20]";
        let in_floats = format!(
            "%codes = reinterpret(%x) : q<u8, 1.0, 0>{shape}\n%w = const : q<i8, 1.0, 0>[{weights}] = seeded(1)
             %a = conv(%codes, %w) {attributes} : f32{shape}\n%all = cast(%a) : i32{shape}
             %size = const : i64[4] = {shape}\n%zeros = expand(%zero, %size)
             %flat = reinterpret(%zeros) : q<u8, 1.0, 0>{shape}
             %b = conv(%flat, %w) {attributes} : f32{shape}\n%share = cast(%b) : i32{shape}\n%sums = sub(%all, %share)"
        );
        let in_integers = format!(
            "%wide = cast(%x) : i32{shape}\n%offset = cast(%zero) : i32[]\n%centred = sub(%wide, %offset)
             %bytes = const : i8[{weights}] = seeded(1)\n%w = cast(%bytes) : i32[{weights}]
             %sums = conv(%centred, %w) {attributes}"
        );
        for sums in [in_floats, in_integers] {
            let graph = parse(&format!(
                "%x = input : u8{shape}\n%zero = input : u8[]\n%scale = input : f32[]\n{sums}
                 %floats = cast(%sums) : f32{shape}\n%scaled = mul(%floats, %scale)
                 %bias = const : f32[1,1,1,20] = seeded(2)\n%y = add(%scaled, %bias)"
            ));
            let mut inputs = seeded_inputs(&graph, 1);
            let codes: Vec<_> = (0..inputs[0].len()).map(|_| rng.u8(..)).collect();
            inputs[0] = Tensor::from_bytes(DType::U8, &[2, 9, 10, 20], &codes).unwrap();
            inputs[1] = Tensor::from_bytes(DType::U8, &[], &[rng.u8(1..)]).unwrap();
            let kernels = check_on(&graph, &inputs, Tolerance::Exact);
            assert!(matches!(&kernels[..], [only] if only.starts_with("per-tensor")), "{kernels:?}");
        }
    }
}

#[test]
fn sixteen_bit_codes_are_resized_by_a_kernel() {
    for (elem, interpolation) in [("q<i16, 0.0001, -700>", "linear"), ("q<u16, 0.0001, 40000>", "cubic")] {
        let graph = parse(&format!(
            "%x = input : {elem}[2,5,6,3]
             %y = resize(%x) {{size=[11, 9], interpolation={interpolation}}} : {elem}[2,11,9,3]"
        ));
        assert_eq!(check(&graph), ["resample"]);
    }
}
