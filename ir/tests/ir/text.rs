//! The text form.

use proptest::prelude::*;
use qcc_ir::ops::Clip;
use qcc_ir::settings::Settings;
use qcc_ir::{DType, Dim, Graph, Registry, Tensor, TensorType, text};

const SAMPLE: &str = r#"qir 2
rounding fixed-point
meta note = "two\nlines"
annotate y {weight_bits=4, range=[-1.0, 2.5]}
%x = input : q<u8, 0.1, 3>[2*batch,?,"a b",2]
%w = const : q<i4, axis=0, [0.5, 1e-7], [0, -1]>[2,1,1,2] = [1, -8, 7, 0]
%y = conv(%x, %w) {padding=same, clamp=[0.0, inf]} : q<i16, 0.25, 0>[2*batch,?,"a b",2] @"first/conv 1"
%table = const : q<i8n, axis=1, block=2, [1.0, 2.0], 0>[1,3] = [1, 2, 3]
%real = dequantize(%table) : f32[1,3]
%odd = const : f32[3] = [0x7fc00001, -0.0, -inf]
%normed = layer_norm(%real, _, %odd) : f32[1,3]
output y = %y
output "0" = %normed
"#;

#[test]
fn printing_what_was_parsed_gives_the_same_text() {
    assert_eq!(SAMPLE.parse::<Graph>().unwrap().to_string(), SAMPLE);
}

#[test]
fn large_constants_and_lists_of_scales_stand_apart_and_come_back() {
    let scales = vec!["0.5"; 20].join(", ");
    let graph: Graph =
        format!("qir 1 %w = const : q<i8, axis=0, [{scales}], 0>[20,2] = seeded(1) output w = %w").parse().unwrap();
    let split = text::split(&graph);
    let printed = split.text(Some("w.bin"));
    assert_eq!(printed, "qir 1\nconstants w.bin\n%w = const : q<i8, axis=0, #0[20], 0>[20,2] = #1\noutput w = %w\n");
    let parsed = text::parse_split(&printed, &Registry::default(), |_, index, _| Ok(split.tensors()[index].clone()));
    assert_eq!(parsed.unwrap().to_string(), graph.to_string());
}

#[test]
fn an_error_points_at_its_line_and_column() {
    let cases = [
        ("%y = relu(%z)", 11, "no value of this name"),
        ("%y = rleu(%x)", 6, "`relu`"),
        ("%y = softmax(%x) {axsi=0}", 19, "no attribute `axsi`"),
        ("%y = softmax(%x) {axis=1}", 6, "has no axis 1"),
        ("%y = relu(%x) : f32[3]", 15, "should be f32[2], but is f32[3]"),
        ("%x = relu(%x)", 1, "already defined"),
        ("%y = const : u8[2] = [1, 256]", 26, "number of type u8"),
        ("%y = const : u8[2] = [1]", 22, "1 values do not fill"),
        ("%y = const : q<i4, 1, 0>[1] = [8]", 31, "outside the type's -8 to 7"),
        ("%y = input : q<u8, 0, 0>[1]", 15, "finite and positive"),
        ("%y = input : q<u8, 1, 256>[1]", 15, "zero point 256"),
        ("%y = input : q<u1, 1, 0>[1]", 16, "storage range"),
        ("%y = input : q<u8, axis=0, [1, 2], 0>[3]", 14, "2 scales does not fit"),
        ("%y = input : f32[1048576,1048576]", 14, "past the limit"),
    ];
    for (line, column, phrase) in cases {
        let error = format!("qir 1\n%x = input : f32[2]\n{line}\noutput y = %y").parse::<Graph>().unwrap_err();
        assert!((error.line, error.column) == (3, column) && error.message.contains(phrase), "{error}");
    }
    assert!("qir 3".parse::<Graph>().unwrap_err().message.contains("upgrade qcc"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_name_stays_text_and_any_float_keeps_its_bits(name in "(<script>|\\*/ x|[\"\n;%@\\\\]|.){0,6}", bits: u32) {
        let mut graph = Graph::new();
        let x = graph.add_input(&name, TensorType::new(DType::F32, [Dim::symbol(&name)])).unwrap();
        let y = graph.add(&name, Clip::RELU, &[x]).unwrap();
        let constant = graph.add_constant(&name, Tensor::scalar(f32::from_bits(bits)));
        graph.annotate(y, Settings::default().float(true));
        graph.add_output(&name, y);
        graph.add_output("the constant", constant);

        let parsed: Graph = graph.to_string().parse().unwrap();
        prop_assert_eq!(parsed.to_string(), graph.to_string());
        prop_assert_eq!(parsed[parsed.outputs()[0].value.node()].name(), name);
        prop_assert_eq!(parsed.constant(parsed.outputs()[1].value), graph.constant(constant));
    }
}
