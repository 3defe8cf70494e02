//! What keeps depthwise networks, with their gates and maps, both close to float and fast.

use qcc::ir::settings::{LayerMode, Recipe, Selector, Settings};
use qcc::ir::testing::seeded_inputs;
use qcc::ir::{DType, Graph};
use qcc::{Mode, Model, QuantizeOptions, Repair, Tensor};

use crate::hard_models::centred_sqnr;
use crate::quantize_faults::{calibrated_on, grid, parse, quantize};

fn on_seeded(graph: &Graph, count: u64) -> QuantizeOptions {
    calibrated_on(graph, (0..count).map(|seed| seeded_inputs(graph, seed)))
}

fn closeness(graph: &Graph, model: &Model) -> f32 {
    centred_sqnr(graph, model, &seeded_inputs, 0, |_, _| true)
}

#[test]
fn channels_are_equalized_through_a_squeeze_and_excitation() {
    let seeded = |seed| Tensor::seeded(DType::F32, &[64], seed).unwrap().to_f32().into_owned();
    let size = |channel: usize| if channel == 0 { 50.0 } else { 1.0 };
    let writing: Vec<_> = seeded(1).iter().enumerate().map(|(at, w)| w * size(at / 8)).collect();
    let reading = |seed| seeded(seed).iter().enumerate().map(|(at, w)| w / size(at % 8)).collect::<Vec<_>>();
    let graph = parse(&format!(
        "%x = input : f32[1,6,6,8] %u = const : f32[8,1,1,8] = {writing:?} %v = const : f32[8,1,1,8] = {:?}
         %w = const : f32[8,1,1,8] = {:?} %h = conv(%x, %u) %mean = avg_pool(%h) {{kernel=[6, 6]}}
         %s = conv(%mean, %v) %gate = sigmoid(%s) %passed = mul(%gate, %h) %y = conv(%passed, %w) output y = %y",
        reading(2),
        reading(3)
    ));
    let options = || on_seeded(&graph, 32).mode(Mode::Static);
    let plain = closeness(&graph, &quantize(&graph, &options().without(Repair::Equalize)).model);
    let equalized = closeness(&graph, &quantize(&graph, &options()).model);
    assert!(equalized > 25.0 && equalized > plain + 10.0, "{plain} and {equalized}");
}

#[test]
fn a_weight_only_convolution_is_rounded_on_the_samples() {
    // The data has a large mean, which a corrected bias takes the weights' error off.
    let graph = parse(
        "%x = input : f32[1,6,6,8] %far = const : f32[] = 30.0 %high = add(%x, %far) %kept = abs(%high)
         %w = const : f32[4,3,3,8] = seeded(1) %y = conv(%kept, %w) output y = %y",
    );
    let weight_only = Settings::default().mode(LayerMode::WeightOnly);
    let options =
        || on_seeded(&graph, 32).mode(Mode::Static).recipe(Recipe::new().with(Selector::All, weight_only.clone()));
    let plain = quantize(&graph, &options().without(Repair::Compensate)).model;
    let compensated = quantize(&graph, &options()).model;
    assert_eq!(grid(&compensated, "w").storage().bits(), 8);
    assert!(closeness(&graph, &compensated) > closeness(&graph, &plain) + 10.0);
}

#[test]
fn a_repair_takes_float_where_16_bits_would_be_slower() {
    let graph = parse(
        "%x = input : f32[1,32,32,32] %w = const : f32[32,7,7,1] = seeded(1) %v = const : f32[32,7,7,1] = seeded(2)
         %a = conv(%x, %w) {groups=32} %y = conv(%a, %v) {groups=32} output y = %y",
    );
    let quantized = quantize(&graph, &on_seeded(&graph, 8).min_sqnr(41.0));
    let raised = quantized.check.unwrap().raised;
    assert!(raised.contains(&"`y`: float".to_owned()), "{raised:?}");
    assert!(closeness(&graph, &quantized.model) > 41.0);
}

#[test]
fn a_mobile_network_with_a_little_attention_gets_static_convolutions() {
    let graph = parse(
        "%x = input : f32[1,24,24,64] %d = const : f32[64,3,3,1] = seeded(1) %p = const : f32[64,1,1,64] = seeded(2)
         %spread = conv(%x, %d) {groups=64, padding=same} %mixed = conv(%spread, %p)
         %few = avg_pool(%mixed) {kernel=[6, 6], stride=[6, 6]} %y = attention(%few, %few, %few) output y = %y",
    );
    let model = quantize(&graph, &on_seeded(&graph, 4).check(false)).model;
    assert_eq!([grid(&model, "spread"), grid(&model, "mixed")].map(|grid| grid.storage().bits()), [8, 16]);
}

#[test]
fn a_map_whose_peaks_vary_gets_room_beyond_a_few_samples() {
    let graph = parse(
        "%x = input : f32[1,32,32,1] %w = const : f32[1,1,1,1] = [1.0] %h = conv(%x, %w) %v = const : f32[2,1,1,1] = [1.0, 0.5] %y = conv(%h, %v) output y = %y",
    );
    // Each sample has one object, of many pixels, which is stronger than the last sample's.
    let sample = |strength: u8| {
        let background = Tensor::seeded(DType::F32, &[1024], strength.into()).unwrap();
        let pixels = background.to_f32().into_owned().into_iter().enumerate();
        vec![Tensor::from_vec(
            &[1, 32, 32, 1],
            pixels.map(|(at, x)| if at < 64 { f32::from(strength) } else { x }).collect(),
        )]
    };
    let model = quantize(&graph, &calibrated_on(&graph, (1..=12).map(sample)).check(false)).model;
    let (_, highest) = grid(&model, "h").range();
    assert!((18.0..36.0).contains(&highest), "{highest}");
}

#[test]
fn the_one_sample_with_a_find_sets_ranges_wherever_it_falls() {
    let graph = parse(
        "%x = input : f32[1,4] %bar = const : f32[] = 1.0 %over = sub(%x, %bar) {clamp=[0, inf]}
         %w = const : f32[4,2] = seeded(1) %y = matmul(%over, %w) output y = %y",
    );
    for seed in 0..12 {
        let find = vec![Tensor::from_vec(&[1, 4], vec![3.0f32, 0.0, 0.0, seed as f32 / 16.0])];
        let samples = (0..31).map(|seed| seeded_inputs(&graph, seed)).chain([find]);
        let model = quantize(
            &graph,
            &calibrated_on(&graph, samples).mode(Mode::Static).method(qcc::ir::settings::Method::MinMax),
        )
        .model;
        assert!(grid(&model, "over").range().1 > 1.9, "{seed}");
    }
}
