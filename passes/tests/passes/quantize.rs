//! The quantization passes.

use proptest::prelude::*;
use qcc_ir::settings::{GroupLimit, Method};
use qcc_ir::{Clamp, DType, Graph, Tensor, interpret};
use qcc_passes::quantize::{
    Config, Conform, Dedupe, Equalize, FreezeRanges, InsertFakeQuant, Lower, Profile, Raise, RoundWeights, Statistics,
    observe,
};
use qcc_passes::testing::{Snapshots, seeded_inputs};
use qcc_passes::{Context, Pass, PassError, Pipeline};

type Samples = Vec<Vec<Tensor>>;

/// A pass that borrows its samples, made into one that a pipeline can own.
struct WithSamples(fn(&mut Graph, &Samples, &mut Context) -> Result<(), PassError>);

impl Pass for WithSamples {
    fn name(&self) -> &str {
        "with-samples"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        let samples = (0..8).map(|seed| seeded_inputs(graph, seed)).collect();
        self.0(graph, &samples, context)
    }
}

fn snapshots(pass: impl Pass + Send + Sync + 'static) -> Snapshots {
    Snapshots::new(Pipeline::new().with(pass))
}

fn case(name: &str) -> Graph {
    std::fs::read_to_string(format!("tests/cases/{name}.qir")).unwrap().parse().unwrap()
}

fn run(pass: &dyn Pass, mut graph: Graph) -> Graph {
    Context::new().run(pass, &mut graph).unwrap();
    graph
}

#[test]
fn the_three_rules_keep_the_results_once_calibrated() {
    let calibrate = WithSamples(|graph, samples, context| {
        let config = Config::default();
        context.run(&InsertFakeQuant::new(&config), graph)?;
        context.run(&FreezeRanges::new(&config, &observe(graph, samples, &(), false)?.profile), graph)
    });
    snapshots(calibrate).with_tolerance(0.02).check("tests/cases/insert-fake-quant");
}

#[test]
fn ranges_are_variables_until_calibrated_and_inserting_twice_changes_nothing() {
    let insert = InsertFakeQuant::new(&Config::default());
    insta::assert_snapshot!(run(&insert, case("insert-fake-quant/three_rules")));
    for name in ["three_rules", "indices_and_shapes", "already_there", "beside_float"] {
        let once = run(&insert, case(&format!("insert-fake-quant/{name}")));
        assert_eq!(run(&insert, once.clone()).to_string(), once.to_string());
    }
}

#[test]
fn conflicts_are_resolved_with_little_loss() {
    snapshots(Dedupe::new(&Config::default())).with_tolerance(0.025).check("tests/cases/dedupe");
}

#[test]
fn lowering_stays_within_a_step_of_the_simulation() {
    snapshots(Lower::new(&Config::default())).with_tolerance(0.02).check("tests/cases/lower");
}

#[test]
fn raising_keeps_the_results_and_lowering_undoes_it() {
    snapshots(Raise::new()).with_tolerance(0.02).check("tests/cases/raise");
    let integer = case("raise/integer_layer");
    let again = run(&Lower::new(&Config::default()), run(&Raise::new(), integer.clone()));
    let inputs = seeded_inputs(&integer, 1);
    assert_eq!(interpret(&again, &inputs), interpret(&integer, &inputs));
    assert!(again.to_string().contains("i32[2] = [1000, -300]"), "{again}");
}

#[test]
fn a_trained_grid_that_breaks_the_rules_is_refused_or_moved() {
    let mut config = Config::default();
    (config.rules.signed_activations, config.rules.power_of_two_scales) = (Some(true), true);
    config.rules.fused_activations = Some(vec![Clamp::RELU]);
    let refusal = Pipeline::new().with(Conform::new(&config)).apply(case("conform/other_rules")).unwrap_err();
    assert!(refusal.to_string().contains("`w.real` has a scale that is not a power of two"), "{refusal}");
    config.move_trained_grids = true;
    snapshots(Conform::new(&config)).with_tolerance(0.02).check("tests/cases/conform");
}

#[test]
fn equalizing_keeps_the_float_results() {
    let equalize =
        WithSamples(|graph, samples, context| context.run(&Equalize::new(&Config::default(), samples), graph));
    snapshots(equalize).with_tolerance(1e-5).check("tests/cases/equalize");
}

#[test]
fn weights_are_rounded_within_a_required_limit() {
    let round = WithSamples(|graph, _, context| {
        let mut config = Config::default();
        config.rules.required_limit = Some(GroupLimit::PAIRS);
        context.run(&RoundWeights::new(&config), graph)
    });
    snapshots(round).with_tolerance(0.02).check("tests/cases/round-weights");
}

/// A dense layer of seeded weights, rounded with or without samples whose columns are nearly equal.
fn rounded_layer(config: &Config, depth: usize, seed: u64, compensates: bool) -> (Graph, Graph, Vec<Tensor>) {
    let text = format!(
        "qir 1 %x = input : f32[64,{depth}] %w = const : f32[5,{depth}] = seeded({seed}) %y = matmul(%x, %w) {{transpose_b=true}} output y = %y"
    );
    let float: Graph = text.parse().unwrap();
    let sample = |seed| {
        let noise = Tensor::seeded(DType::F32, &[64, depth], seed).unwrap().to_f32().into_owned();
        vec![Tensor::from_vec(
            &[64, depth],
            (0..noise.len()).map(|at| 1.0 + noise[at / depth] + 0.1 * noise[at]).collect(),
        )]
    };
    let graph = run(&InsertFakeQuant::new(config), float.clone());
    let observations = observe(&graph, &(0..8).map(sample).collect::<Vec<_>>(), &(), compensates).unwrap();
    let graph = run(&FreezeRanges::new(config, &observations.profile), graph);
    (float, run(&RoundWeights::new(config).with_observations(&observations), graph), sample(99))
}

#[test]
fn compensated_errors_cancel_on_correlated_data() {
    let mut config = Config::default();
    config.defaults = config.defaults.weight_bits(4);
    let [nearest, compensated] = [false, true].map(|compensates| {
        let (float, rounded, inputs) = rounded_layer(&config, 64, 1, compensates);
        let [exact, found] = [float, rounded].map(|graph| interpret(&graph, &inputs).unwrap()[0].to_f64());
        exact.iter().zip(found).map(|(exact, found)| (exact - found).powi(2)).sum::<f64>()
    });
    assert!(compensated < nearest / 10.0, "{compensated} against {nearest}");
}

#[test]
fn each_method_gives_its_own_range() {
    // Samples of 0 to 1, whose largest values are 2, 2, 2 and 6.
    let sample = |peak| Statistics::of(&(0..30_000).map(|i| i as f32 / 30_000.0).chain([peak]).collect::<Vec<_>>());
    let mut statistics = Statistics::default();
    [2.0, 2.0, 6.0, 2.0].into_iter().for_each(|peak| statistics.merge(&sample(peak)));
    let profile = Profile::from([("x".into(), statistics.clone()), ("y".into(), statistics)]);
    let expected = [
        (Method::MinMax, 5.99..6.01),
        (Method::MeanExtremes, 2.9..3.1),
        (Method::Percentile, 0.95..1.05),
        (Method::Mse, 4.5..5.5),
        // Flat data loses nothing to a coarser grid, so this need only cover it and leave out the farthest peak.
        (Method::Entropy, 0.95..4.0),
    ];
    for (method, within) in expected {
        let mut config = Config::default();
        config.defaults = config.defaults.method(method).activation_bits(4);
        let graph = run(
            &InsertFakeQuant::new(&config),
            "qir 1 %x = input : f32[2] %y = relu(%x) output y = %y".parse().unwrap(),
        );
        let graph = run(&Lower::new(&config), run(&FreezeRanges::new(&config, &profile), graph));
        let top = interpret(&graph, &[Tensor::vector(vec![0f32, 100.0])]).unwrap()[0].to_f32()[1];
        assert!(within.contains(&top), "{method:?} reaches {top}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_group_of_weights_ever_breaks_a_required_limit(depth in 1usize..70, seed in 0u64..1000, fours: bool, compensates: bool) {
        let (mut config, limit) = (Config::default(), if fours { GroupLimit::FOURS } else { GroupLimit::PAIRS });
        config.rules.required_limit = Some(limit);
        let graph = rounded_layer(&config, depth, seed, compensates).1;
        let weights = graph.order().into_iter().find_map(|id| graph.constant(id.value()).filter(|tensor| tensor.rank() == 2)).unwrap();
        for row in weights.to_i64().chunks(depth) {
            let mut sums = vec![[0; 2]; depth + 8];
            row.iter().enumerate().for_each(|(column, &w)| sums[limit.group_of(column)][usize::from(w > 0)] += w.abs());
            prop_assert!(sums.iter().flatten().all(|&sum| sum <= 128), "{row:?}");
        }
    }

    #[test]
    fn statistics_merge_exactly_in_any_order(samples in prop::collection::vec(prop::collection::vec(any::<f32>(), 0..50), 1..6)) {
        let merged = |samples: &mut dyn Iterator<Item = &Vec<f32>>| {
            let mut all = Statistics::default();
            samples.for_each(|sample| all.merge(&Statistics::of(sample)));
            all
        };
        let forwards = merged(&mut samples.iter());
        prop_assert_eq!(&forwards, &merged(&mut samples.iter().rev()));
        prop_assert_eq!(Statistics::from_parts(forwards.range(), forwards.bins()), Some(forwards));
    }
}

#[test]
fn depthwise_sums_are_kept_within_16_bits_where_the_target_gains() {
    let float: Graph = "qir 1 %x = input : f32[1,12,12,16] %w = const : f32[16,3,3,1] = seeded(4)
        %y = conv(%x, %w) {groups=16} output y = %y"
        .parse()
        .unwrap();
    // Most values lie near zero, as activations do.
    let sample = |seed| {
        let even = seeded_inputs(&float, seed).remove(0);
        vec![Tensor::from_vec(even.shape(), even.to_f32().iter().map(|x| x.powi(9)).collect())]
    };
    let [plain, short] = [false, true].map(|gains| {
        let mut config = Config::default();
        config.rules.short_depthwise_sums = gains;
        let graph = run(&InsertFakeQuant::new(&config), float.clone());
        let observations = observe(&graph, &(0..8).map(sample).collect::<Vec<_>>(), &(), true).unwrap();
        let graph = run(&FreezeRanges::new(&config, &observations.profile), graph);
        let graph = run(&RoundWeights::new(&config).with_observations(&observations), graph);
        let weights = graph.order().into_iter().find_map(|id| graph.constant(id.value()).filter(|w| w.rank() == 4));
        let fits = weights.unwrap().to_i64().chunks(9).all(|w| {
            let pairs_fit = [[0, 3], [1, 4], [2, 5], [6, 7]].iter().all(|&[a, b]| (w[a] + w[b]).abs() <= 128);
            pairs_fit && w.iter().map(|w| w.abs()).sum::<i64>() <= 257
        });
        assert_eq!(fits, gains);
        let [exact, found] = [&float, &graph].map(|graph| interpret(graph, &sample(99)).unwrap()[0].to_f64());
        exact.iter().zip(&found).map(|(a, b)| (a - b).powi(2)).sum::<f64>()
    });
    assert!(short < 2.0 * plain, "{short} against {plain}");
}
