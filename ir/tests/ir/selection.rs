//! Operators whose results' sizes depend on values, regions of interest, and noise.

use qcc_ir::{Graph, Tensor, interpret};

/// The results of the last of `lines`, which are called `a`, `b` and so on.
fn results(count: usize, lines: &str) -> Vec<Tensor> {
    let names = &["a", "b", "c", "d"][..count];
    let (constants, node) = lines.rsplit_once('\n').unwrap();
    let outputs: String = names.iter().map(|name| format!("output {name} = %{name}\n")).collect();
    let graph: Graph = format!("qir 1\n{constants}\n%{} = {node}\n{outputs}", names.join(", %")).parse().unwrap();
    interpret(&graph, &[]).unwrap()
}

#[test]
fn non_zero_lists_places_in_order_and_knows_a_zero_point() {
    let found = results(1, "%x = const : q<u8, 0.5, 7>[2,3] = [7, 0, 7, 9, 7, 1]\nnon_zero(%x)");
    assert_eq!(found[0], Tensor::from_vec(&[2, 3], vec![0i64, 1, 1, 1, 0, 2]));
    assert_eq!(results(1, "%x = const : f32[2] = [0.0, -0.0]\nnon_zero(%x)")[0].shape(), [1, 0]);
}

#[test]
fn unique_gives_slices_first_places_the_inverse_and_counts() {
    let x = "%x = const : f32[4,2] = [2, 1, -1, 5, 2, 1, -3, 0]";
    let lists = |sorted| {
        results(4, &format!("{x}\nunique(%x) {{sorted={sorted}}}")).iter().map(Tensor::to_i64).collect::<Vec<_>>()
    };
    assert_eq!(lists(false), [vec![2, 1, -1, 5, -3, 0], vec![0, 1, 3], vec![0, 1, 0, 2], vec![2, 1, 1]]);
    assert_eq!(lists(true), [vec![-3, 0, -1, 5, 2, 1], vec![3, 1, 0], vec![2, 1, 2, 0], vec![1, 1, 2]]);
}

#[test]
fn top_k_takes_its_count_from_an_operand_and_agrees_with_a_full_sort() {
    let x = Tensor::seeded(qcc_ir::DType::I32, &[40], 3).unwrap().to_i64();
    let mut order: Vec<i64> = (0..40).collect();
    order.sort_by_key(|&index| -x[index as usize]);
    for count in [0, 1, 17, 40] {
        let found =
            results(2, &format!("%x = const : i32[40] = seeded(3)\n%k = const : i64[1] = {count}\ntop_k(%x, %k)"));
        assert_eq!(found[1].to_i64(), order[..count]);
    }
}

/// The second box overlaps the first by a third, and the third lies apart, with its corners swapped.
const BOXES: &str = "%boxes = const : f32[1,3,4] = [0, 0, 1, 2, 0, 1, 1, 3, 6, 6, 5, 5]
    %scores = const : f32[1,2,3] = [0.9, 0.8, 0.7, 0.1, 0.5, 0.5]
    %most = const : i64[] = 5
    %least = const : f32[] = 0.1";

#[test]
fn suppression_keeps_each_class_apart_and_its_bounds_exclusive() {
    let picks = |overlap| {
        let lines = format!(
            "{BOXES}\n%overlap = const : f32[] = {overlap}\nnon_max_suppression(%boxes, %scores, %most, %overlap, %least)"
        );
        results(2, &lines)[0].to_i64()
    };
    assert_eq!(picks(0.3), [0, 0, 0, 0, 0, 2, 0, 1, 1, 0, 1, 2]);
    assert_eq!(picks(1.0f32 / 3.0), [0, 0, 0, 0, 0, 1, 0, 0, 2, 0, 1, 1, 0, 1, 2]);
}

#[test]
fn soft_suppression_lowers_a_score_and_so_its_rank() {
    let lines = "%one = const : f32[] = 1\n%sigma = const : f32[] = 0.25\nnon_max_suppression(%boxes, %scores, %most, %one, %least, %sigma)";
    let found = results(2, &format!("{BOXES}\n{lines}"));
    assert_eq!(found[0].to_i64()[..9], [0, 0, 0, 0, 0, 2, 0, 0, 1]);
    assert!((found[1].to_f32()[2] - 0.8 * (-2.0f32 / 9.0).exp()).abs() < 1e-6);
}

#[test]
fn a_region_of_a_ramp_gives_the_centre_of_each_cell() {
    let lines = "%x = const : f32[2,2,4,1] = [9, 9, 9, 9, 9, 9, 9, 9, 0, 1, 2, 3, 0, 1, 2, 3]
        %regions = const : f32[1,4] = [2, 0, 6, 4]
        %images = const : i64[1] = 1
        roi_align(%x, %regions, %images) {size=[1, 2], scale=0.5}";
    assert_eq!(*results(1, lines)[0].to_f32(), [1.0, 2.0]);
}

#[test]
fn noise_has_its_moments_and_depends_on_both_seeds_alone() {
    let noise = |attributes: &str, step: i64| {
        let lines = format!(
            "%shape = const : i64[1] = 20001\n%step = const : i64[] = {step}\nrandom(%shape, %step) {attributes}"
        );
        results(1, &lines)[0].to_f64()
    };
    let moment = |values: &[f64], power| values.iter().map(|x| x.powi(power)).sum::<f64>() / values.len() as f64;
    let (uniform, normal) = (noise("", 0), noise("{normal=true}", 0));
    assert!(uniform.iter().all(|x| (0.0..1.0).contains(x)));
    assert!((moment(&uniform, 1) - 0.5).abs() < 0.01 && (moment(&uniform, 2) - 1.0 / 3.0).abs() < 0.01);
    assert!(moment(&normal, 1).abs() < 0.03 && (moment(&normal, 2) - 1.0).abs() < 0.05);
    assert!((moment(&normal, 4) - 3.0).abs() < 0.3);
    assert_eq!(noise("", 0), uniform);
    for other in [noise("{normal=true}", 1), noise("{normal=true, seed=1}", 0)] {
        let products: Vec<_> = normal.iter().zip(other).map(|(a, b)| a * b).collect();
        assert!(moment(&products, 1).abs() < 0.03);
    }
}
