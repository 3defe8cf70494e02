//! TFLite files, out and in again.

mod control;
mod drop_in;
mod export;
mod file;
mod import;

use qcc::backend::conformance::RandomGraphs;
use qcc::ir::settings::Rules;
use qcc::ir::testing::{Tolerance, compare, seeded_inputs};
use qcc::ir::{DType, Graph, Rounding, Tensor, interpret};
use qcc::{ErrorKind, Model, Session, SessionOptions};

use crate::support::{Scratch, assert_mentions};

fn round_trip(scratch: &Scratch, graph: &Graph) -> qcc::Result<Graph> {
    Model::from(graph.clone()).save(scratch.path("m.tflite"))?;
    Ok(Model::load(scratch.path("m.tflite"))?.into_graph())
}

fn written(source: &str) -> (Scratch, Vec<u8>) {
    let scratch = Scratch::new();
    round_trip(&scratch, &source.parse().unwrap()).unwrap();
    let bytes = std::fs::read(scratch.path("m.tflite")).unwrap();
    (scratch, bytes)
}

/// `bytes` with the only run of the numbers `from` changed to `to`.
fn patched(bytes: &[u8], from: &[u32], to: &[u32]) -> Vec<u8> {
    let [from, to] = [from, to].map(|words| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    let places: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(&from)).collect();
    assert_eq!(places.len(), 1);
    [&bytes[..places[0]], &to, &bytes[places[0] + to.len()..]].concat()
}

#[test]
fn float_operators_keep_their_results() {
    let (scratch, graphs) = (Scratch::new(), RandomGraphs::float(&Rules::default()));
    let (mut kept, mut refused) = (0, 0);
    for graph in RandomGraphs::operators().flat_map(|op| (0..4).map(move |seed| (op, seed))) {
        let Some(graph) = graphs.single(graph.0, graph.1) else { continue };
        let inputs = seeded_inputs(&graph, 1);
        match round_trip(&scratch, &graph) {
            Ok(back) => {
                let [expected, found] = [&graph, &back].map(|graph| interpret(graph, &inputs).unwrap());
                compare(&graph, &expected, &found, Tolerance::Relative(1e-3))
                    .unwrap_or_else(|why| panic!("{why}\n{graph}"));
                kept += 1;
            }
            Err(error) if error.kind() == ErrorKind::Unsupported && error.node().is_some() => refused += 1,
            Err(error) => panic!("{error}\n{graph}"),
        }
    }
    assert!(kept > 5 * refused, "{kept} were written, and {refused} refused");
}

#[test]
fn an_integer_model_for_the_cpu_keeps_its_bits_and_its_edges() {
    let graph: Graph = "qir 1
        meta method = \"by hand\"
        %x = input : q<u8, 0.02, 120>[batch,3,9,9]
        %image = transpose(%x) {perm=[0, 2, 3, 1]}
        %w = const : q<i8n, axis=0, [0.01, 0.02, 0.005, 0.01], 0>[4,3,3,3] = seeded(1)
        %b = const : i32[4] = [100, -2000, 0, 7]
        %conv = conv(%image, %w, %b) {stride=[2, 2], padding=[2, 1, 0, 1], clamp=[-1.0, 5.0]} : q<u8, 0.05, 90>[batch,5,5,4]
        %d = const : q<i4, 0.1, 0>[8,3,3,1] = seeded(2)
        %depthwise = conv(%conv, %d) {groups=4, padding=same, clamp=[0.0, inf]} : q<u6, 0.1, 0>[batch,5,5,8]
        %pool = max_pool(%depthwise) {kernel=[2, 2], stride=[2, 2], ceil=true}
        %table = softsign(%pool) : q<u8, 0.004, 0>[batch,3,3,8]
        %m = const : q<i8n, axis=1, [0.01, 0.02], 0>[8,2] = seeded(3)
        %dense = matmul(%pool, %m) : q<u8, 0.1, 128>[batch,3,3,2]
        output dense = %dense
        output again = %dense
        output x_again = %x
        output table = %table"
        .parse()
        .unwrap();
    let back = round_trip(&Scratch::new(), &graph).unwrap();
    let inputs = seeded_inputs(&back, 1);
    assert_eq!(inputs[0].shape(), [3, 3, 9, 9]);
    assert_eq!(interpret(&graph, &inputs).unwrap(), interpret(&back, &inputs).unwrap());
    assert!(graph.outputs().iter().zip(back.outputs()).all(|(a, b)| a.name == b.name));
    assert_eq!(back.metadata(), graph.metadata());
    assert!(Model::from(back).is_integer_only());
}

/// The bits of the largest constant once the graph has been through a file, which must not change its results.
#[track_caller]
fn stored_bits(body: &str) -> Option<u8> {
    let graph: Graph = format!("qir 1\n{body}\noutput y = %y").parse().unwrap();
    let (back, inputs) = (round_trip(&Scratch::new(), &graph).unwrap(), seeded_inputs(&graph, 1));
    let [expected, found] = [&graph, &back].map(|graph| interpret(graph, &inputs).unwrap());
    compare(&graph, &expected, &found, Tolerance::Relative(1e-6)).unwrap();
    let constants = back.live_order().into_iter().filter_map(|id| back.constant(id.value()));
    Some(constants.max_by_key(|tensor| tensor.len())?.elem().grid()?.storage().bits())
}

#[test]
fn narrow_weights_are_int4_for_the_kernels_that_read_it() {
    let layers = [
        ("[1,4,4,3]", "[5,3,3,3]", "conv(%x, %w)", "[1,2,2,5]", [4, 8]),
        ("[1,4,4,5]", "[5,3,3,1]", "conv(%x, %w) {groups=5}", "[1,2,2,5]", [4, 8]),
        ("[1,2,2,3]", "[5,3,3,3]", "conv_transpose(%x, %w)", "[1,4,4,5]", [8, 8]),
        ("[2,7]", "[7,5]", "matmul(%x, %w)", "[2,5]", [4, 4]),
    ];
    for (x, w, layer, y, bits) in layers {
        for (data, bits) in ["q<i8, 0.1, 3>", "q<i16, 0.001, 0>"].into_iter().zip(bits) {
            for grid in ["q<i4, 0.02, 0>", "q<u4, 0.02, 8>", "q<i3n, 0.02, 0>"] {
                let body =
                    format!("%x = input : {data}{x}\n%w = const : {grid}{w} = seeded(1)\n%y = {layer} : {data}{y}");
                assert_eq!(stored_bits(&body), Some(bits), "{body}");
            }
        }
    }
}

#[test]
fn narrow_tables_are_int4_if_their_rows_are_whole_bytes() {
    let (direct, moved) =
        ("%y = dequantize(%rows)", "%moved = transpose(%rows) {perm=[1, 0]}\n%y = dequantize(%moved)");
    for (width, readers, bits) in [(6, direct, 4), (5, direct, 8), (6, moved, 8)] {
        let table = format!("%table = const : q<i4, 0.5, 1>[9,{width}] = seeded(1)");
        let body = format!(
            "%x = input : f32[3,9]\n%ids = arg_max(%x) {{axis=1}} : i64[3]\n{table}\n%rows = gather(%table, %ids)"
        );
        assert_eq!(stored_bits(&format!("{body}\n{readers}")), Some(bits), "{body}");
    }
}

#[test]
fn narrow_weights_of_a_float_layer_stay_narrow_unless_their_blocks_are_ragged() {
    let product = |grid: &str| {
        stored_bits(&format!(
            "%x = input : f32[3,8]\n%s = const : {grid}[8,2] = seeded(1)\n%w = dequantize(%s)\n%y = matmul(%x, %w)"
        ))
    };
    assert_eq!(product("q<u4, axis=1, [0.5, 0.25], [3, 9]>"), Some(4));
    assert_eq!(product("q<i4, axis=0, block=4, [0.5, 0.25, 1.0, 2.0], 0>"), Some(4));
    assert_eq!(product("q<i6, axis=0, block=4, [0.5, 0.25, 1.0, 2.0], 0>"), Some(8));
    assert_eq!(product("q<i4, axis=0, block=5, [0.5, 0.25, 1.0, 2.0], 0>"), None);
}

#[test]
fn an_integer_node_that_tflite_lacks_is_written_in_float_with_a_warning() {
    let scratch = Scratch::new();
    scratch.write(
        "m.qir",
        "qir 1\n%x = input : q<i8, 0.1, 0>[2,8]\n%norm = layer_norm(%x) : q<i8, 0.02, 0>[2,8]\noutput y = %norm",
    );
    assert_mentions(&scratch.expect(0, "opt m.qir -o m.tflite").1, &["`norm` is written in float"]);
    scratch.write("free.qir", crate::support::identity("f32[batch,length]"));
    scratch.refuses("opt free.qir -o free.tflite", &["fixed shapes", "--shape"]);
}

const CHAIN: &str = "qir 1
    %x = input : q<i8, 0.375, 0>[77,91]
    %real = dequantize(%x)
    %y = tanh(%real)
    output y = %y";

#[test]
fn a_bad_scale_in_a_tflite_file_names_the_tensor() {
    let (scratch, bytes) = written(CHAIN);
    for scale in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        scratch.write("bad.tflite", patched(&bytes, &[0.375f32.to_bits()], &[scale.to_bits()]));
        scratch.refuses("inspect bad.tflite", &["tensor `x`", "finite and positive"]);
    }
}

#[test]
fn a_cycle_or_a_vast_shape_in_a_tflite_file_is_refused() {
    let (scratch, bytes) = written("qir 1\n%x = input : f32[77,91]\n%y = reshape(%x) {shape=[-1]}\noutput y = %y");
    scratch.write("vast.tflite", patched(&bytes, &[2, 77, 91], &[2, 1 << 20, 1 << 20]));
    scratch.refuses("inspect vast.tflite", &["tensor `x`", "past the limit"]);
    // The operator's two inputs are tensors 0 and 1, and its result is tensor 2.
    scratch.write("cycle.tflite", patched(&bytes, &[2, 0, 1], &[2, 2, 1]));
    scratch.refuses("inspect cycle.tflite", &["tensor `y`", "cycle"]);
}

#[test]
fn a_stride_that_implies_a_padding_too_vast_to_store_is_refused() {
    let (scratch, bytes) = written(
        "qir 1
        %x = input : f32[1,4,4,1]
        %w = const : f32[1,3,3,1] = seeded(1)
        %y = conv_transpose(%x, %w) {stride=[2, 173]}
        output y = %y",
    );
    scratch.write("vast.tflite", patched(&bytes, &[173], &[i32::MAX as u32]));
    scratch.refuses("inspect vast.tflite", &["vast.tflite", "node `y", "`padding` is past the limit"]);
}

#[test]
fn cutting_a_tflite_file_keeps_the_part_before() {
    let (scratch, _) = written(CHAIN);
    assert_eq!(scratch.json("inspect m.tflite --cut-at real")["ops"].get("tanh"), None);
    scratch.refuses("inspect m.tflite --cut-at reel", &["`reel`", "`real`"]);
}

/// The sums are those of LiteRT 2.4.1's `BUILTIN_REF` kernels, on this graph written as a TFLite file.
#[test]
fn fixed_point_rounding_gives_the_bits_of_litert() {
    let mut graph: Graph = include_str!("../samples/fixed_point.qir").parse().unwrap();
    graph.set_rounding(Rounding::FixedPoint);
    let input = |(&value, first): (_, u64)| {
        let (ty, shape) = (graph.ty(value), graph.ty(value).fixed_shape().unwrap());
        let steps = (first..).map(|i| ((i * i * 2_654_435_761) >> 13) as i8 as f32).take(shape.iter().product());
        let steps = Tensor::from_vec(&shape, steps.collect());
        if ty.elem.is_float() { steps } else { steps.converted(DType::I8).unwrap().with_elem(ty.elem.clone()).unwrap() }
    };
    let inputs: Vec<_> = graph.inputs().iter().zip([0, 10_000, 20_000]).map(input).collect();
    for backend in ["reference", "cpu"] {
        let options = SessionOptions::default().backend(backend);
        let session: Session = qcc::Compiler::default().session(&graph.clone().into(), &options).unwrap();
        let line = |(output, values): (&qcc::ir::Output, Tensor)| {
            format!(
                "{} {}\n",
                output.name,
                values.to_i64().into_iter().zip(1..).map(|(q, place)| q * place).sum::<i64>()
            )
        };
        let sums: String = graph.outputs().iter().zip(session.run(&inputs).unwrap()).map(line).collect();
        assert_eq!(sums, include_str!("../samples/fixed_point.sums"), "on {backend}");
    }
}

/// The file holds the operators and options that qcc reads but never writes. The arrays are LiteRT 2.4.1's.
#[test]
fn operators_that_only_other_converters_write_match_litert() {
    let samples = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/samples");
    let graph = Model::load(samples.join("operators.tflite")).unwrap().into_graph();
    let arrays: std::collections::HashMap<_, _> =
        qcc::read_npz(samples.join("operators.npz")).unwrap().into_iter().collect();
    let inputs: Vec<_> = graph.inputs().iter().map(|&input| arrays[graph.value_name(input)].clone()).collect();
    let expected: Vec<_> = graph.outputs().iter().map(|output| arrays[&output.name].clone()).collect();
    compare(&graph, &expected, &interpret(&graph, &inputs).unwrap(), Tolerance::Relative(1e-5)).unwrap();
}
