use fastrand::Rng;
use qcc_ir::{Dim, Graph};

fn result_shape(body: &str) -> String {
    let graph: Graph = format!("qir 1\n{body}\noutput y = %y").parse().unwrap();
    assert_eq!(graph.to_string().parse::<Graph>().unwrap().to_string(), graph.to_string());
    graph.ty(graph.outputs()[0].value).shape_text()
}

#[test]
fn joined_padded_and_strided_sizes_stay_known() {
    let joined = "%a = input : f32[past,4]\n%b = input : f32[sequence,4]\n%y = concat(%a, %b) {axis=0}";
    assert_eq!(result_shape(joined), "[past+sequence,4]");
    let pooled = "%x = input : f32[1,height,width,3]
        %padded = pad(%x) {pads=[[0, 0], [0, 0], [1, 2], [0, 0]]}
        %half = max_pool(%padded) {kernel=[2, 2], stride=[2, 2]}
        %y = max_pool(%half) {kernel=[2, 2], stride=[2, 2]}";
    assert_eq!(result_shape(pooled), r#"[1,height/4,"(width+3)/4",3]"#);
}

#[test]
fn equal_sizes_compare_equal_however_they_were_reached() {
    let [a, b, two] = [Dim::symbol("a"), Dim::symbol("b"), 2.into()];
    let sum = a.plus(&b);
    assert!(sum.times(&two).must_equal(&b.plus(&a).plus(&sum)));
    assert!(sum.times(&sum).times(&a).divided_by(&sum).must_equal(&a.times(&sum)));
    assert!(a.times(&two).plus(&1.into()).floor_divided_by(&two).must_equal(&a));
    assert_eq!(sum.divided_by(&two), Dim::UNKNOWN);
}

#[test]
fn a_formula_gives_what_the_same_arithmetic_on_numbers_gives() {
    let mut rng = Rng::with_seed(1);
    let mut known = 0;
    for _ in 0..300 {
        let sizes = [rng.usize(1..40), rng.usize(1..40)];
        let number = rng.usize(1..5);
        let mut pairs = vec![(Dim::symbol("a"), sizes[0]), (Dim::symbol("b"), sizes[1]), (number.into(), number)];
        for _ in 0..6 {
            let [(a, x), (b, y)] = [(); 2].map(|()| rng.choice(&pairs).unwrap().clone());
            let by = rng.usize(1..5);
            let (dim, size) = match rng.u8(..4) {
                0 => (a.plus(&b), x + y),
                1 if x.max(y) < 1 << 20 => (a.times(&b), x * y),
                2 if y > 0 => (a.divided_by(&b), x / y),
                _ => (a.floor_divided_by(&by.into()), x / by),
            };
            if dim != Dim::UNKNOWN {
                assert_eq!(dim.value(|name| sizes[usize::from(name == "b")]), Some(size), "{dim} of {sizes:?}");
                pairs.push((dim, size));
                known += 1;
            }
        }
    }
    assert!(known > 1000);
}
