//! What a decoder needs: grouped heads, a causal mask, rotary embeddings, and a cache that grows in place.

use fastrand::Rng;
use qcc_backend::{Backend, CompileOptions, legalize};
use qcc_cpu::Cpu;
use qcc_ir::testing::Tolerance;
use qcc_ir::{DType, ElemType, Graph, Tensor, interpret};

use crate::harness::{check, check_on};

fn floats(shape: &[usize], seed: u64) -> Tensor {
    Tensor::seeded(ElemType::F32, shape, seed).unwrap()
}

fn grouped_causal(shared: usize, group: usize, width: usize, fill: &str) -> Graph {
    let heads = shared * group;
    let repeated = |name: &str| {
        format!(
            "%{name} = input : f32[b,{shared},keys,{width}]
            %{name}.split = reshape(%{name}) {{shape=[axis0, {shared}, 1, axis2, {width}]}}
            %{name}.wide = expand(%{name}.split, %times)
            %{name}.merged = reshape(%{name}.wide) {{shape=[axis0, {heads}, axis3, {width}]}}
            %{name}.turned = transpose(%{name}.merged) {{perm=[0, 2, 1, 3]}}"
        )
    };
    let (key, value) = (repeated("k"), repeated("v"));
    let text = format!(
        "qir 1
        %times = const : i64[3] = [{group}, 1, 1]
        %q = input : f32[b,queries,{heads},{width}]
        {key}
        {value}
        %last = input : i64[queries,1]
        %kept = input : bool[b,1,1,keys]
        %shape = shape(%k)
        %zero = const : i64[] = 0
        %one = const : i64[] = 1
        %two = const : i64[] = 2
        %count = gather(%shape, %two)
        %places = range(%zero, %count, %one)
        %causal = less_equal(%places, %last)
        %mask = and(%causal, %kept)
        %y = attention(%q, %k.turned, %v.turned, %mask) {{scale=0.4, fill={fill}}}
        output y = %y"
    );
    text.parse().unwrap()
}

#[test]
fn grouped_heads_are_not_repeated_and_a_causal_mask_is_not_built() {
    let mut rng = Rng::with_seed(1);
    for round in 0..16 {
        let (shared, group, width) = (rng.usize(1..4), rng.usize(1..4), rng.choice([2, 16, 21]).unwrap());
        let (batch, queries) = (rng.usize(1..3), rng.choice([1, 2, 4, 5, 50]).unwrap());
        let keys = queries + rng.choice([0, 1, 6, 200]).unwrap();
        let graph = grouped_causal(shared, group, width, ["-inf", "-3e38"][round % 2]);
        // Padding on the left leaves the first queries without any key.
        let padding = rng.usize(..3);
        let kept: Vec<_> = (0..batch * keys).map(|at| u8::from(at >= padding)).collect();
        let inputs = [
            floats(&[batch, queries, shared * group, width], 1),
            floats(&[batch, shared, keys, width], 2),
            floats(&[batch, shared, keys, width], 3),
            Tensor::from_vec(&[queries, 1], (keys - queries..keys).map(|last| last as i64).collect()),
            Tensor::from_bytes(DType::Bool, &[batch, 1, 1, keys], &kept).unwrap(),
        ];
        assert_eq!(check_on(&graph, &inputs, Tolerance::Relative(5e-5)), ["f32 attention"]);
        let prepared = Cpu::default().prepare(graph.clone()).unwrap();
        assert_eq!(interpret(&prepared, &inputs).unwrap(), interpret(&graph, &inputs).unwrap());
    }
}

#[test]
fn a_rotary_embedding_is_one_step() {
    let text = "qir 1
        %x = input : f32[2,n,3,6]
        %cos = input : f32[n,1,6]
        %sin = input : f32[2,n,1,6]
        %first = slice(%x) {axes=[3], starts=[0], ends=[3]}
        %second = slice(%x) {axes=[3], starts=[3], ends=[99]}
        %negated = neg(%second)
        %turned = concat(%negated, %first) {axis=3}
        %a = mul(%cos, %x)
        %b = mul(%turned, %sin)
        %y = add(%b, %a)
        output y = %y";
    assert_eq!(check(&text.parse().unwrap()), ["rotary"]);
}

#[test]
fn a_cache_grows_in_place_and_survives_a_failed_run() {
    let text = "qir 1
        %past = input : f32[past,3]
        %sum = input : f32[3]
        %new = input : f32[n,3]
        %at = input : i64[]
        %all = concat(%past, %new) {axis=0}
        %row = gather(%all, %at)
        %total = add(%sum, %row)
        %old = reduce(%past) {kind=sum, axes=[0]}
        output old = %old
        output all = %all
        output total = %total";
    let (graph, cpu): (Graph, _) = (text.parse().unwrap(), Cpu::default());
    let program = cpu.compile(&legalize(&cpu, graph.clone()).unwrap(), &CompileOptions::default()).unwrap();
    let whole = |shape: &[usize], first: usize| {
        Tensor::from_vec(shape, (first..).take(shape.iter().product()).map(|x| x as f32).collect())
    };
    let mut state = vec![whole(&[0, 3], 0), whole(&[3], 1)];
    let mut executor = program.stateful_executor(state.clone()).unwrap();
    for (round, (rows, at)) in [(2, 9), (2, 1), (1, 2), (40, 99), (0, -1), (40, 30), (1, 0)].into_iter().enumerate() {
        let inputs = [whole(&[rows, 3], 10 * round), Tensor::scalar(at as i64)];
        match interpret(&graph, &[&state[..], &inputs].concat()) {
            Ok(mut expected) => {
                state = expected.split_off(1);
                assert_eq!(executor.step(&inputs).unwrap(), expected);
            }
            Err(_) => assert!(executor.step(&inputs).is_err()),
        }
        assert_eq!(executor.state().unwrap(), state);
    }
    assert_eq!(state[0].shape(), [44, 3]);
}
