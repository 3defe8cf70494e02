//! `conv_transpose` and `resize`.

use qcc_ir::ops::{ConvTranspose, Coordinates, Interpolation, Padding, Resize, Window};
use qcc_ir::testing::seeded_inputs;
use qcc_ir::{DType, ElemType, Granularity, Graph, Grid, Storage, Tensor, TensorType, Value, interpret};

fn grid(scale: f32, zero_point: i32) -> ElemType {
    Grid::per_tensor(Storage::U8, scale, zero_point).unwrap().into()
}

fn assert_expansion_is_exact(mut graph: Graph, y: Value) {
    graph.add_output("y", y);
    let inputs = seeded_inputs(&graph, 1);
    let (expected, before) = (interpret(&graph, &inputs).unwrap(), graph.to_string());
    let expanded = graph[y.node()].shared_op().expand(&mut graph, y.node()).unwrap().unwrap();
    graph.replace(y, expanded[0]).unwrap();
    assert_eq!(interpret(&graph, &inputs).unwrap(), expected, "{before}");
}

#[test]
fn a_transposed_convolution_spreads_each_pixel() {
    let mut graph = Graph::new();
    let x = graph.add_constant("x", Tensor::from_vec(&[1, 2, 1], vec![1.0f32, 10.0]));
    let weights = graph.add_constant("w", Tensor::from_vec(&[1, 3, 1], vec![1.0f32, 2.0, 3.0]));
    let op = ConvTranspose::new(Window::new([1, 2], Padding::Explicit([0, 1, 0, 0])), [0, 1], 1);
    let y = graph.add("y", op, &[x, weights]).unwrap();
    graph.add_output("y", y);
    assert_eq!(*interpret(&graph, &[]).unwrap()[0].to_f32(), [2.0, 13.0, 20.0, 30.0, 0.0]);
}

#[test]
fn an_integer_transposed_convolution_equals_its_expansion() {
    let mut rng = fastrand::Rng::with_seed(4);
    for seed in 0..300 {
        let (groups, depth, is_flat) = (rng.usize(1..3), rng.usize(1..3), rng.bool());
        let channels = groups * rng.usize(1..3);
        let mut pair = |low: usize, high| [if is_flat { low } else { rng.usize(low..high) }, rng.usize(low..high)];
        let (size, kernel, pads) = (pair(1, 5).map(|size| size + 4), pair(1, 5), [pair(0, 3), pair(0, 3)].concat());
        let padding = [Padding::Explicit(pads.try_into().unwrap()), Padding::Same, Padding::SameLower][seed % 3];
        let mut window = Window::new(pair(1, 4), padding);
        window.dilation = pair(1, 3);
        let shape = |first, plane: [usize; 2], last| [&[first], &plane[usize::from(is_flat)..], &[last]].concat();
        let scales = (0..channels).map(|channel| 0.01 + channel as f32 * 0.002).collect();
        let weight_grid = Grid::new(Storage::I8, Granularity::Axis(0), scales, vec![3]).unwrap();
        let weights = Tensor::seeded(weight_grid, &shape(channels, kernel, depth), seed as u64).unwrap();

        let mut graph = Graph::new();
        let x = graph.add_input("x", TensorType::new(grid(0.1, 99), shape(2, size, groups * depth))).unwrap();
        let weights = graph.add_constant("w", weights);
        let bias = graph.add_constant("b", Tensor::vector((0..channels as i32).map(|c| 900 * c - 500).collect()));
        let op = ConvTranspose::new(window, pair(0, 2), groups);
        let y = graph.add_as("y", op, &[x, weights, bias], grid(0.3, 120)).unwrap();
        assert_expansion_is_exact(graph, y);
    }
}

fn resized(x: &Tensor, resize: Resize) -> Tensor {
    let mut graph = Graph::new();
    let input = graph.add_constant("x", x.clone());
    let y = graph.add_as("y", resize, &[input], x.elem().clone()).unwrap();
    graph.add_output("y", y);
    interpret(&graph, &[]).unwrap().remove(0)
}

#[test]
fn each_coordinate_mode_lines_pixels_up_its_own_way() {
    let x = Tensor::from_vec(&[1, 2, 1], vec![0.0f32, 12.0]);
    for (interpolation, coordinates, expected) in [
        (Interpolation::Linear, Coordinates::HalfPixel, [0.0, 3.0, 9.0, 12.0]),
        (Interpolation::Linear, Coordinates::Asymmetric, [0.0, 6.0, 12.0, 12.0]),
        (Interpolation::Linear, Coordinates::AlignCorners, [0.0, 4.0, 8.0, 12.0]),
        (Interpolation::Nearest, Coordinates::Asymmetric, [0.0, 12.0, 12.0, 12.0]),
        (Interpolation::Floor, Coordinates::Asymmetric, [0.0, 0.0, 12.0, 12.0]),
    ] {
        assert_eq!(*resized(&x, Resize::new(Some([1, 4]), interpolation, coordinates)).to_f32(), expected);
    }
}

#[test]
fn an_integer_resize_is_within_a_step_of_the_float_one() {
    let x = Tensor::seeded(grid(0.5, 100), &[2, 5, 7, 3], 2).unwrap();
    for &interpolation in Interpolation::ALL {
        let resize = Resize::new(Some([11, 4]), interpolation, Coordinates::HalfPixel);
        let exact = resized(&x.converted(DType::F32).unwrap(), resize.clone()).converted(x.elem().clone()).unwrap();
        let pairs = resized(&x, resize).to_i64().into_iter().zip(exact.to_i64());
        assert!(pairs.map(|(a, b)| a.abs_diff(b)).max() <= Some(1), "{interpolation:?}");
    }
}

#[test]
fn a_nearest_resize_equals_its_expansion() {
    for (shape, size) in [(vec![2, 3, 5, 2], [7, 4]), (vec![2, 5, 2], [1, 9])] {
        let mut graph = Graph::new();
        let x = graph.add_input("x", TensorType::new(grid(0.1, 9), shape)).unwrap();
        let y = graph.add("y", Resize::new(Some(size), Interpolation::Nearest, Coordinates::HalfPixel), &[x]).unwrap();
        assert_expansion_is_exact(graph, y);
    }
}
