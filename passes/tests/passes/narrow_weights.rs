use qcc_ir::ops::BlockMatMul;
use qcc_ir::settings::{Selector, Settings};
use qcc_ir::{DType, Graph, Tensor, interpret};
use qcc_passes::Context;
use qcc_passes::quantize::{Compress, Compression, Config};

/// A depth that is no whole number of blocks.
const LAYER: &str = "qir 1
    %x = input : f32[rows,72]
    %w = const : f32[72,20] = seeded(1)
    %y = matmul(%x, %w)
    output y = %y";

fn with_bits(bits: u8) -> Config {
    let mut config = Config::default();
    config.defaults.weight_bits = Some(bits);
    config
}

fn noise(shape: &[usize], seed: u64) -> Vec<f32> {
    Tensor::seeded(DType::F32, shape, seed).unwrap().to_f32().into_owned()
}

/// Rows whose channels follow four hidden causes, and a little of their own.
fn correlated(seed: u64) -> Vec<Tensor> {
    let (causes, mixture, own) = (noise(&[100, 4], seed), noise(&[4, 72], 99), noise(&[100, 72], seed + 50));
    let value = |at: usize| (0..4).map(|k| causes[at / 72 * 4 + k] * mixture[k * 72 + at % 72]).sum::<f32>();
    vec![Tensor::from_vec(&[100, 72], (0..7200).map(|at| value(at) + 0.1 * own[at]).collect())]
}

fn compressed(model: &str, pass: &Compress<'_>) -> Graph {
    let mut graph = model.parse().unwrap();
    Context::new().run(pass, &mut graph).unwrap();
    graph
}

fn decibels(model: &str, graph: &Graph, inputs: &[Tensor]) -> f32 {
    let [exact, found] = [&model.parse().unwrap(), graph].map(|graph| interpret(graph, inputs).unwrap().remove(0));
    let noise: f32 = exact.to_f32().iter().zip(&*found.to_f32()).map(|(a, b)| (a - b).powi(2)).sum();
    10.0 * (exact.to_f32().iter().map(|x| x * x).sum::<f32>() / noise).log10()
}

/// The width of each product in blocks, in order.
fn widths(graph: &Graph) -> Vec<u8> {
    let products = graph.live_order().into_iter().filter(|&id| graph[id].is::<BlockMatMul>());
    products.map(|id| graph.ty(graph[id].operand(1).unwrap()).elem.grid().unwrap().storage().bits()).collect()
}

#[test]
fn samples_make_errors_cancel_at_every_width_and_do_little_harm_to_unlike_data() {
    let samples: Vec<_> = (0..4).map(correlated).collect();
    let unlike = [Tensor::seeded(DType::F32, &[100, 72], 7).unwrap()];
    for bits in 2..=6 {
        let config = with_bits(bits);
        let plain = compressed(LAYER, &Compress::new(Compression::WeightOnly, &config));
        let compensated = compressed(LAYER, &Compress::new(Compression::WeightOnly, &config).compensating_on(&samples));
        let gain = |inputs: &[Tensor]| decibels(LAYER, &compensated, inputs) - decibels(LAYER, &plain, inputs);
        assert!(decibels(LAYER, &plain, &unlike) > 6.0 * f32::from(bits) - 2.0, "{bits} bits");
        assert!(gain(&correlated(9)) > 4.0, "{bits} bits: {}", gain(&correlated(9)));
        assert!(gain(&unlike) > -3.0, "{bits} bits: {}", gain(&unlike));
    }
}

#[test]
fn samples_that_say_nothing_leave_plain_rounding() {
    let config = with_bits(4);
    let plain = compressed(LAYER, &Compress::new(Compression::Dynamic, &config)).to_string();
    for value in [0.0, f32::NAN, 3e38] {
        let samples = vec![vec![Tensor::from_vec(&[2, 72], vec![value; 144])]];
        let pass = Compress::new(Compression::Dynamic, &config).compensating_on(&samples);
        assert_eq!(compressed(LAYER, &pass).to_string(), plain, "{value}");
    }
}

#[test]
fn weights_of_any_size_keep_their_precision() {
    let inputs = [Tensor::seeded(DType::F32, &[8, 72], 7).unwrap()];
    for size in [1e-12, 5e-3, 1e12] {
        let weights: Vec<_> = noise(&[72, 20], 1).iter().map(|weight| weight * size).collect();
        let model = LAYER.replace("seeded(1)", &format!("{weights:?}"));
        let graph = compressed(&model, &Compress::new(Compression::Dynamic, &with_bits(4)));
        assert!(decibels(&model, &graph, &inputs) > 22.0, "{size}");
    }
}

#[test]
fn the_head_and_a_small_noisy_layer_get_8_bits_unless_a_recipe_sets_them() {
    let model = "qir 1
        %x = input : f32[rows,72]
        %w1 = const : f32[72,128] = seeded(1)
        %w2 = const : f32[128,2] = seeded(2)
        %w3 = const : f32[128,16] = seeded(3)
        %w4 = const : f32[18,32] = seeded(4)
        %a = matmul(%x, %w1) {clamp=[0.0, inf]}
        %small = matmul(%a, %w2)
        %wide = matmul(%a, %w3)
        %both = concat(%small, %wide) {axis=1}
        %head = matmul(%both, %w4)
        output y = %head";
    let samples = vec![correlated(1)];
    let widths_with = |config: &Config| {
        let pass = Compress::new(Compression::Dynamic, config).compensating_on(&samples).raising_worst_layers();
        widths(&compressed(model, &pass))
    };
    let mut config = with_bits(4);
    assert_eq!(widths_with(&config), [4, 8, 4, 8]);
    config.recipe = config.recipe.with(Selector::Exact("head".into()), Settings::default().weight_bits(3));
    assert_eq!(widths_with(&config), [4, 8, 4, 3]);
}

#[test]
fn a_model_with_a_cache_multiplies_in_blocks_at_8_bits() {
    let model = "qir 1
        %x = input : f32[1,new,1,32]
        %past = input : f32[1,old,1,32]
        %w = const : f32[32,32] = seeded(1)
        %key = matmul(%x, %w)
        %keys = concat(%past, %key) {axis=1}
        %y = attention(%x, %keys, %keys)
        output y = %y";
    let widths_of = |model: &str| widths(&compressed(model, &Compress::new(Compression::Dynamic, &Config::default())));
    assert_eq!(widths_of(&format!("{model}\noutput present = %keys")), [8]);
    assert!(widths_of(model).is_empty());
}
