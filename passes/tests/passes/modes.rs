use std::sync::LazyLock;

use qcc_ir::ops::{Attention, BlockMatMul, DynamicMatMul, QuantizeRows};
use qcc_ir::settings::GroupLimit;
use qcc_ir::{Graph, Tensor, interpret};
use qcc_passes::quantize::{Compress, Compression, Config};
use qcc_passes::testing::{Snapshots, Tolerance, compare, seeded_inputs};
use qcc_passes::{Context, Pass, PassError, Pipeline};

static DEFAULT: LazyLock<Config> = LazyLock::new(Config::default);

/// A pipeline keeps its passes, so this one owns its configuration.
struct Owned(fn() -> Compression<'static>, Config);

impl Pass for Owned {
    fn name(&self) -> &str {
        "compress"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        Compress::new(self.0(), &self.1).run(graph, context)
    }
}

fn check(folder: &str, pass: Owned, tolerance: f64) {
    Snapshots::new(Pipeline::new().with(pass))
        .with_tolerance(tolerance)
        .check(format!("tests/cases/compress/{folder}"));
}

#[test]
fn each_mode_shrinks_layers_and_tables() {
    let mut narrow = Config::default();
    narrow.defaults.weight_bits = Some(4);
    check("dynamic", Owned(|| Compression::Dynamic, DEFAULT.clone()), 0.02);
    check("blocks", Owned(|| Compression::Dynamic, narrow.clone()), 0.2);
    check("weight-only", Owned(|| Compression::WeightOnly, narrow), 0.2);
    check("fp16", Owned(|| Compression::Fp16, DEFAULT.clone()), 0.003);
}

const LAYER: &str = "qir 1
    %x = input : f32[rows,64]
    %w = const : f32[64,48] = seeded(1)
    %y = matmul(%x, %w)
    output y = %y";

fn compressed(compression: Compression<'_>, config: &Config) -> Graph {
    let mut graph = LAYER.parse().unwrap();
    Context::new().run(&Compress::new(compression, config), &mut graph).unwrap();
    graph
}

#[test]
fn rounded_weights_meet_a_required_limit() {
    for limit in [GroupLimit::PAIRS, GroupLimit::FOURS] {
        let mut config = Config::default();
        config.rules.required_limit = Some(limit);
        let graph = compressed(Compression::Dynamic, &config);
        let weights = graph[graph.outputs()[0].value.node()].operand(3).unwrap();
        let mut sums = vec![[0, 0]; 64 * 48];
        for (index, code) in graph.constant(weights).unwrap().to_i64().into_iter().enumerate() {
            sums[limit.group_of(index)][usize::from(code < 0)] += code.abs();
        }
        assert!((120..=128).contains(sums.iter().flatten().max().unwrap()));
    }
}

#[test]
fn measuring_does_not_depend_on_the_order_of_the_samples() {
    let sample = |seed| {
        let noise = Tensor::seeded(qcc_ir::DType::F32, &[100, 64], seed).unwrap().to_f32().into_owned();
        let with_outlier = noise.iter().enumerate().map(|(at, x)| x * if at % 64 == 3 { 30.0 } else { 1.0 });
        vec![Tensor::from_vec(&[100, 64], with_outlier.collect())]
    };
    let forwards: Vec<_> = (0..6).map(sample).collect();
    let backwards: Vec<_> = (0..6).rev().map(sample).collect();
    let [first, second] =
        [&forwards, &backwards].map(|samples| compressed(Compression::Measured(samples), &DEFAULT).to_string());
    assert!(first.contains("smoothed"));
    assert_eq!(first, second);
}

#[test]
fn expanded_operators_compute_the_same() {
    let attention = "qir 1
        %q = input : f32[2,3,2,4]
        %k = input : f32[2,5,2,4]
        %keep = input : bool[2,1,3,1]
        %y = attention(%q, %k, %k, %keep) {scale=0.5}
        output y = %y";
    let blocks = "qir 1
        %x = input : f32[2,3,40]
        %w = const : q<u3, axis=1, block=32, [0.5, 0.25, 0.1, 0.2], [0, 7, 3, 4]>[2,40] = seeded(1)
        %bias = const : f32[2] = seeded(2)
        %y = block_matmul(%x, %w, %bias)
        output y = %y";
    for before in [compressed(Compression::Dynamic, &DEFAULT), attention.parse().unwrap(), blocks.parse().unwrap()] {
        let mut after = before.clone();
        for id in before.live_order() {
            let node = &before[id];
            let is_product = node.is::<DynamicMatMul>() || node.is::<BlockMatMul>();
            if node.is::<Attention>() || node.is::<QuantizeRows>() || is_product {
                let values = node.op().expand(&mut after, id).unwrap().unwrap();
                before.results(id).into_iter().zip(values).for_each(|(old, new)| after.replace(old, new).unwrap());
            }
        }
        let inputs = seeded_inputs(&before, 1);
        let [expected, found] = [&before, &after].map(|graph| interpret(graph, &inputs).unwrap());
        compare(&before, &expected, &found, Tolerance::Relative(1e-5)).unwrap();
    }
}
