//! Integer attention over many keys, under masks whose entries lie far apart.

use fastrand::Rng;
use qcc_ir::ops::Attention;
use qcc_ir::testing::{Tolerance, seeded_inputs};
use qcc_ir::{DType, ElemType, Graph, Grid, Storage, Tensor};

use crate::harness::{check_on, input};

#[test]
fn attention_on_bytes_is_exact_under_extreme_masks() {
    let mut rng = Rng::with_seed(1);
    let entries = [0.0, -0.7, -10_000.0, -10_000.5, f32::MIN, f32::NEG_INFINITY];
    // The finest scale makes the exponential's table reach further than 32-bit scores allow.
    for (scale, signed, keys) in [(0.02, false, 75), (0.3, true, 33), (1e-4, false, 17)] {
        let storage = Storage::new(8, signed, false).unwrap();
        let elem = ElemType::from(Grid::per_tensor(storage, scale, storage.max() - 90).unwrap());
        let (mut graph, queries) = (Graph::new(), 27);
        let shapes = [[1, queries, 2, 37], [1, keys, 2, 37], [1, keys, 2, 35]];
        let mut operands: Vec<_> = shapes.iter().map(|shape| input(&mut graph, &elem, shape)).collect();
        operands.push(input(&mut graph, &ElemType::F32, &[queries, keys]));
        let y = graph.add_as("y", Attention::new(0.2, f32::NEG_INFINITY), &operands, elem).unwrap();
        graph.add_output("y", y);

        // Later rows leave out more and more of the larger entries, and some have only the last.
        let entry = |at: usize| entries[rng.usize(at / keys % entries.len()..entries.len())];
        let mask: Vec<_> = (0..queries * keys).map(entry).collect();
        let mut inputs = seeded_inputs(&graph, 1);
        inputs[3] = Tensor::from_f32(DType::F32, &[queries, keys], &mask).unwrap();
        assert_eq!(check_on(&graph, &inputs, Tolerance::Exact), ["integer attention"]);
    }
}
