//! Graphs for the exporters, beside the random ones: rarer operators, many axes, and each operator on each type.

use qcc::Graph;

/// A graph with one output, whose body defines `%y`. `DATA` stands for the element type.
fn parsed(body: &str, data: &str) -> Option<Graph> {
    format!("qir 1\n{}\noutput y = %y", body.replace("DATA", data).replace("; ", "\n")).parse().ok()
}

const FLOAT: &str = "f32";
const INT8: &str = "q<i8, 0.05, -9>";
const TYPES: [&str; 12] =
    [FLOAT, INT8, "q<u8, 0.04, 100>", "q<i16, 0.0002, 0>", "bool", "i8", "u8", "i16", "i32", "u32", "i64", "f16"];

/// Forms that TFLite has no one operator for. LiteRT must take each of them, in float and in int8.
const REWRITTEN: &[(&str, &str)] = &[
    ("pixel-shuffle", "%x = input : DATA[1,3,4,2,2,2]; %y = transpose(%x) {perm=[0, 1, 4, 2, 5, 3]}"),
    ("pixel-shuffle-nchw", "%x = input : DATA[2,3,2,2,4,5]; %y = transpose(%x) {perm=[0, 1, 4, 2, 5, 3]}"),
    ("transpose-7d", "%x = input : DATA[2,3,2,4,2,3,2]; %y = transpose(%x) {perm=[6, 2, 0, 4, 1, 5, 3]}"),
    ("transpose-of-ones", "%x = input : DATA[1,3,1,4,1]; %y = transpose(%x) {perm=[2, 1, 4, 3, 0]}"),
    ("mul-6d", "%x = input : DATA[2,3,2,1,1,4]; %z = input : DATA[3,2,2,3,1]; %y = mul(%x, %z) : DATA[2,3,2,2,3,4]"),
    ("add-6d", "%x = input : DATA[2,1,2,1,2,1]; %z = input : DATA[3,1,3,1,3]; %y = add(%x, %z) : DATA[2,3,2,3,2,3]"),
    ("clip-6d", "%x = input : DATA[2,2,2,2,2,2]; %y = clip(%x) {clamp=[-0.5, 0.25]} : DATA[2,2,2,2,2,2]"),
    (
        "slice-6d",
        "%x = input : DATA[2,3,2,5,2,3]; %y = slice(%x) {axes=[3, 1], starts=[4, 1], ends=[0, 3], steps=[-2, 1]}",
    ),
    ("pad-6d", "%x = input : DATA[2,3,1,2,2,3]; %y = pad(%x) {pads=[[0, 0], [1, 2], [0, 0], [0, 0], [0, 0], [2, 0]]}"),
    ("concat-7d", "%x = input : DATA[2,1,2,2,1,2,2]; %y = concat(%x, %x) {axis=3}"),
    (
        "concat-12",
        "%x = input : DATA[2,3]; %z = input : DATA[2,1]; %y = concat(%x, %z, %x, %z, %z, %x, %x, %z, %x, %z, %x, %z) {axis=1}",
    ),
    ("expand-6d", "%x = input : DATA[2,1,2,1,2]; %s = const : i64[6] = [2, 2, 3, 2, 3, 2]; %y = expand(%x, %s)"),
    ("softmax-5d", "%x = input : DATA[2,2,3,2,2]; %y = softmax(%x) {axis=2} : DATA[2,2,3,2,2]"),
    (
        "padded-average",
        "%x = input : DATA[1,8,8,3]; %y = avg_pool(%x) {kernel=[3, 3], stride=[2, 2], padding=[1, 1, 1, 1]} : DATA[1,4,4,3]",
    ),
    (
        "overhanging-average",
        "%x = input : DATA[1,6,6,2]; %y = avg_pool(%x) {kernel=[3, 3], stride=[2, 2], padding=[1, 1, 1, 1], ceil=true, count_padding=true} : DATA[1,4,4,2]",
    ),
    (
        "cropped-deconvolution",
        "%x = input : DATA[1,4,4,3]; %w = const : WEIGHTS[2,3,3,3] = seeded(1); %y = conv_transpose(%x, %w) {stride=[2, 2], padding=[1, 1, 1, 1], output_padding=[1, 1]} : DATA[1,8,8,2]",
    ),
    (
        "extended-deconvolution",
        "%x = input : DATA[1,3,3,2]; %w = const : WEIGHTS[2,2,2,2] = seeded(1); %y = conv_transpose(%x, %w) {stride=[3, 3], padding=[1, 0, 0, 0], output_padding=[2, 1]} : DATA[1,9,9,2]",
    ),
    (
        "grouped-deconvolution",
        "%x = input : DATA[1,3,3,4]; %w = const : WEIGHTS[6,3,3,2] = seeded(1); %y = conv_transpose(%x, %w) {stride=[2, 2], groups=2} : DATA[1,7,7,6]",
    ),
    (
        "inexact-nearest",
        "%x = input : DATA[1,14,2,1]; %y = resize(%x) {size=[46, 2], interpolation=floor, coordinates=asymmetric}",
    ),
    (
        "last-arg-max",
        "%x = input : DATA[3,40]; %t = concat(%x, %x) {axis=1}; %y = arg_max(%t) {axis=1, last=true, keep_dims=true}",
    ),
    ("top-k", "%x = input : DATA[2,9,3]; %y, %places = top_k(%x) {axis=1, count=4}; output places = %places"),
    (
        "bottom-k",
        "%x = input : DATA[2,3,9]; %y, %places = top_k(%x) {axis=2, count=3, smallest=true}; output places = %places",
    ),
    (
        "scatter-rows",
        "%x = input : DATA[4,3,2]; %u = input : DATA[3,2]; %i = const : i64[3,2] = [0, 1, -1, 2, 0, 1]; %y = scatter(%x, %i, %u)",
    ),
    (
        "scatter-computed",
        "%x = input : DATA[3,5]; %u = input : DATA[3,4]; %k = input : f32[3,4,5]; %i = arg_max(%k) {axis=2}; %y = scatter(%x, %i, %u) {axis=1}",
    ),
    (
        "gather-elements",
        "%x = input : DATA[3,5]; %k = input : f32[2,4,3]; %i = arg_max(%k) {axis=2}; %y = gather_elements(%x, %i) {axis=0}",
    ),
    (
        "gather-batches",
        "%x = input : DATA[2,5,3]; %i = const : i64[2,2,1] = [1, -1, 0, 3]; %y = gather_nd(%x, %i) {batch_axes=1}",
    ),
];

/// Forms of that kind with no quantized version, or no other.
const OF_ONE_TYPE: &[(&str, &str)] = &[
    (
        "scatter-add",
        "%x = input : f32[4,3]; %u = input : f32[3,3]; %i = const : i64[3,1] = [1, -3, 3]; %y = scatter(%x, %i, %u) {combine=add}",
    ),
    (
        "scatter-mul",
        "%x = input : f32[4,3]; %u = input : f32[3,3]; %i = const : i32[3,1] = [1, -3, 3]; %y = scatter(%x, %i, %u) {combine=mul}",
    ),
    (
        "scatter-min",
        "%x = input : f32[2,3]; %u = input : f32[2,2]; %i = const : i64[2,2] = [1, 1, 0, -1]; %y = scatter(%x, %i, %u) {axis=1, combine=min}",
    ),
    (
        "lstm-lengths",
        "%g = input : f32[4,3,8]; %w = const : f32[8,2] = seeded(1); %k = input : f32[3,5]; %n = arg_max(%k) {axis=1}; %y, %h, %c = recurrent(%g, %w, _, _, _, _, %n); output h = %h; output c = %c",
    ),
    (
        "gru-lengths-backwards",
        "%g = input : f32[4,3,6]; %w = const : f32[6,2] = seeded(1); %n = const : i32[3] = [4, 0, 2]; %y, %h = recurrent(%g, %w, _, _, _, _, %n) {cell=gru, reverse=true}; output h = %h",
    ),
    (
        "hard-sigmoid",
        "%x = input : q<i8, 0.04, 11>[4,256]; %y = hard_sigmoid(%x) {alpha=0.1667, beta=0.5} : q<i8, 0.00392, -128>[4,256]",
    ),
    (
        "falling-hard-sigmoid",
        "%x = input : q<i8, 0.04, 11>[4,256]; %y = hard_sigmoid(%x) {alpha=-0.2, beta=0.3} : q<i8, 0.01, -20>[4,256]",
    ),
    ("exp", "%x = input : q<i8, 0.02, 30>[4,256]; %y = exp(%x) : q<i8, 0.02, -128>[4,256]"),
    (
        "pixels-in",
        "%x = input : u8[1,4,4,3]; %p = reinterpret(%x) : q<u8, 1.0, 0>[1,4,4,3]; %y = requantize(%p) : q<i8, 1.5, -128>[1,4,4,3]",
    ),
    ("widening", "%x = input : q<i16, 0.001, 0>[8]; %y = requantize(%x) : q<i32, 0.0005, 0>[8]"),
    (
        "int4-conv",
        "%x = input : q<i8, 0.05, 3>[1,4,4,4]; %w = const : q<i4, axis=0, [0.02, 0.01], 0>[2,3,3,4] = seeded(1); %y = conv(%x, %w) : q<i8, 0.05, 0>[1,2,2,2]",
    ),
    (
        "int4-depthwise",
        "%x = input : q<i8, 0.05, 3>[1,4,4,2]; %w = const : q<i4, axis=0, [0.02, 0.01], 0>[2,3,3,1] = seeded(1); %y = conv(%x, %w) {groups=2} : q<i8, 0.05, 0>[1,2,2,2]",
    ),
    (
        "int4-dense",
        "%x = input : q<i8, 0.05, 3>[3,8]; %w = const : q<i4, axis=1, [0.02, 0.01], 0>[8,2] = seeded(1); %y = matmul(%x, %w) : q<i8, 0.05, 0>[3,2]",
    ),
    (
        "int4-weights-only",
        "%x = input : f32[3,8]; %s = const : q<i4, axis=1, [0.02, 0.01], 0>[8,2] = seeded(1); %w = dequantize(%s); %y = matmul(%x, %w)",
    ),
    // Whole numbers would meet ties as the rows are rounded, which runtimes break in their own ways.
    (
        "tied-blocks-4",
        "%k = input : f32[2,3,256]; %i = arg_max(%k) {axis=2}; %t = const : q<i4, 1.0, 0>[256,2,32] = seeded(1); %w = const : q<i4, 0.02, -2>[256,64] = seeded(1); %c = gather(%t, %i); %r = dequantize(%c); %e = reshape(%r) {shape=[2, 3, 64]}; %d = const : f32[64] = seeded(3); %x = add(%e, %d); %y = block_matmul(%x, %w)",
    ),
    (
        "tied-blocks-8",
        "%k = input : f32[3,256]; %i = arg_max(%k) {axis=1}; %t = const : q<i8n, 1.0, 0>[256,72] = seeded(1); %w = const : q<i8n, 0.02, 0>[256,72] = seeded(1); %b = const : f32[256] = seeded(2); %c = gather(%t, %i); %e = dequantize(%c); %d = const : f32[72] = seeded(3); %x = add(%e, %d); %y = block_matmul(%x, %w, %b)",
    ),
    (
        "int8-weights-only",
        "%x = input : f32[3,8]; %s = const : q<i8, axis=1, [0.02, 0.01], 0>[8,2] = seeded(1); %w = dequantize(%s); %y = matmul(%x, %w)",
    ),
];

/// Graphs whose first axis must stay free.
const FREE_BATCH: &[(&str, &str)] = &[
    (
        "free-classifier",
        "%x = input : DATA[batch,4,4,3]; %w = const : WEIGHTS[2,3,3,3] = seeded(1); %c = conv(%x, %w) : DATA[batch,2,2,2]; %f = reshape(%c) {shape=[axis0, 8]}; %m = const : WEIGHTS[8,3] = seeded(2); %y = matmul(%f, %m) : DATA[batch,3]",
    ),
    (
        "free-slices",
        "%x = input : DATA[batch,6,4]; %s = slice(%x) {axes=[1], starts=[1], ends=[5]}; %y = slice(%s) {axes=[2], starts=[0], ends=[4], steps=[2]}",
    ),
    ("free-rows", "%x = input : DATA[batch,6,4]; %r = reshape(%x) {shape=[-1, 4]}; %y = transpose(%r) {perm=[1, 0]}"),
    ("free-shuffle", "%x = input : DATA[batch,3,4,2,2,2]; %y = transpose(%x) {perm=[0, 1, 4, 2, 5, 3]}"),
];

/// Graphs with their names, which an exporter to LiteRT may not refuse.
pub fn required() -> Vec<(String, Graph)> {
    let mut graphs = Vec::new();
    for (name, body) in REWRITTEN.iter().chain(FREE_BATCH) {
        for (kind, data, weights) in [("float", FLOAT, FLOAT), ("int8", INT8, "q<i8n, 0.002, 0>")] {
            graphs.push((format!("{name}-{kind}"), parsed(&body.replace("WEIGHTS", weights), data).expect(name)));
        }
    }
    graphs.extend(OF_ONE_TYPE.iter().map(|(name, body)| (name.to_string(), parsed(body, "").expect(name))));
    graphs
}

const BINARY: &str = "add sub mul div floor_div mod pow min max prelu and or xor";
const COMPARISONS: &str = "equal not_equal less less_equal greater greater_equal";
const UNARY: &str = "abs ceil cos elu exp floor gelu hard_swish neg not relu round sigmoid sign sin square tanh";
const POSITIVE_UNARY: &str = "log rsqrt sqrt";
/// The IR lets booleans into arithmetic, and plain integers into these, which no model asks for.
const ON_REALS: &str =
    "ceil cos elu exp floor gelu hard_swish relu prelu round sigmoid sin tanh log rsqrt sqrt max-pool nearest linear";
const ON_BOOLEANS: &str = "and or xor not equal not_equal largest smallest arg-max transpose concat slice strided-slice pad mirror gather where to-float";
const OTHERS: &[(&str, &str)] = &[
    ("sum", "reduce(%x) {kind=sum, axes=[1]} : DATA[2,2,4]"),
    ("mean", "reduce(%x) {kind=mean, axes=[1]} : DATA[2,2,4]"),
    ("largest", "reduce(%x) {kind=max, axes=[1]}"),
    ("smallest", "reduce(%x) {kind=min, axes=[1]}"),
    ("product", "reduce(%x) {kind=prod, axes=[1]}"),
    ("arg-max", "arg_max(%x) {axis=1}"),
    ("running-sum", "cumsum(%x) {axis=1}"),
    ("transpose", "transpose(%x) {perm=[2, 0, 3, 1]}"),
    ("concat", "concat(%x, %x) {axis=1}"),
    ("slice", "slice(%x) {axes=[1], starts=[1], ends=[3]}"),
    ("strided-slice", "slice(%x) {axes=[3], starts=[0], ends=[4], steps=[2]}"),
    ("pad", "pad(%x) {pads=[[0, 0], [1, 1], [0, 1], [0, 0]], value=1.0}"),
    ("mirror", "pad(%x) {pads=[[0, 0], [1, 1], [0, 1], [0, 0]], mode=reflect}"),
    ("gather", "gather(%x, %indices) {axis=1}"),
    ("where", "where(%chosen, %x, %z)"),
    ("max-pool", "max_pool(%x) {kernel=[2, 2]}"),
    ("nearest", "resize(%x) {size=[6, 4]}"),
    ("linear", "resize(%x) {size=[6, 4], interpolation=linear} : DATA[2,6,4,4]"),
    ("to-float", "cast(%x) : f32[2,3,2,4]"),
    ("to-int8", "requantize(%x) : q<i8, 0.06, 3>[2,3,2,4]"),
    ("to-uint8", "requantize(%x) : q<u8, 0.06, 120>[2,3,2,4]"),
    ("to-int16", "requantize(%x) : q<i16, 0.0003, 0>[2,3,2,4]"),
];

/// Each operator on each type that the IR gives it. An exporter may refuse these.
pub fn of_each_type() -> Vec<(String, Graph)> {
    let result = " : DATA[2,3,2,4]";
    let words = |list: &'static str| list.split(' ');
    let mut operators: Vec<_> = OTHERS.iter().map(|&(name, text)| (name, text.to_owned())).collect();
    operators.extend(words(BINARY).map(|name| (name, format!("{name}(%x, %z){result}"))));
    operators.extend(words(COMPARISONS).map(|name| (name, format!("{name}(%x, %z)"))));
    operators.extend(words(UNARY).map(|name| (name, format!("{name}(%x){result}"))));
    operators.extend(words(POSITIVE_UNARY).map(|name| (name, format!("{name}(%positive){result}"))));

    let mut graphs = Vec::new();
    for (name, text) in operators {
        let count = graphs.len();
        for (index, data) in TYPES.into_iter().enumerate() {
            let is_real = data.starts_with(['f', 'q']);
            let is_among = |list| words(list).any(|other| other == name);
            if data == "bool" && !is_among(ON_BOOLEANS) || !is_real && is_among(ON_REALS) {
                continue;
            }
            let operands = format!(
                "%x = input : DATA[2,3,2,4]; %z = const : DATA[4] = {}; %indices = const : i64[2] = [2, 0]; \
                 %chosen = const : bool[2,1] = [1, 0]",
                if data == "bool" { "[1, 0, 1, 1]" } else { "[1, 3, 2, 1]" }
            );
            let positive = if text.contains("%positive") {
                format!("; %positive = clip(%x) {{clamp=[0.5, 3.0]}}{result}")
            } else {
                String::new()
            };
            let graph = parsed(&format!("{operands}{positive}; %y = {text}"), data);
            let dtype = if data.starts_with('q') { format!("grid{index}") } else { data.to_owned() };
            graphs.extend(graph.map(|graph| (format!("{name}-{dtype}"), graph)));
        }
        assert!(graphs.len() > count, "`{text}` parses with no type");
    }
    graphs
}
