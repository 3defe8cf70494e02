//! How the time of the clean-up pipeline grows with the size of a graph: `cargo bench -p qcc-passes`.
//!
//! An argument picks one kind of graph by name.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use qcc_ir::ops::{BatchNorm, Binary, Clip, Concat, Conv, Transpose, Unary, UnaryKind};
use qcc_ir::{DType, Error, Graph, Tensor, TensorType, Value};
use qcc_passes::{Context, Pipeline};

const SIZES: [usize; 3] = [1_000, 10_000, 100_000];

/// Adds nodes after an input until the graph has about this many, and returns the output.
type Shape = fn(&mut Graph, Value, usize) -> Result<Value, Error>;

/// Residual blocks as the ONNX importer leaves them. All the batch norms share one constant.
fn deep(graph: &mut Graph, mut x: Value, size: usize) -> Result<Value, Error> {
    let (last, ones) = (Transpose::channels_last(4), graph.add_constant("ones", Tensor::vector(vec![1.0f32; 4])));
    while graph.node_count() < size {
        let weights = graph.add_constant("weights", Tensor::from_vec(&[4, 1, 1, 4], vec![0.5f32; 16]));
        let mut y = graph.add("in", last.clone(), &[x])?;
        y = graph.add("conv", Conv::default(), &[y, weights])?;
        y = graph.add("norm", BatchNorm::default(), &[y, ones, ones, ones, ones])?;
        y = graph.add("out", last.inverse(), &[y])?;
        y = graph.add("add", Binary::ADD, &[y, x])?;
        x = graph.add("relu", Clip::RELU, &[y])?;
    }
    Ok(x)
}

/// One value that every branch reads, and one concat that reads every branch.
fn wide(graph: &mut Graph, x: Value, size: usize) -> Result<Value, Error> {
    let (x, mut branches) = (graph.add("in", Transpose::channels_last(4), &[x])?, Vec::new());
    while graph.node_count() < size {
        let offset = graph.add_constant("offset", Tensor::scalar(branches.len() as f32 + 1.0));
        let sum = graph.add("add", Binary::ADD, &[x, offset])?;
        branches.push(graph.add("relu", Clip::RELU, &[sum])?);
    }
    graph.add("join", Concat::new(0), &branches)
}

/// Transposes that no greedy pass removes, so that every node goes through equality saturation.
fn tangled(graph: &mut Graph, mut x: Value, size: usize) -> Result<Value, Error> {
    while graph.node_count() < size {
        let mut y = graph.add("turn", Transpose::new([0, 1, 3, 2]), &[x])?;
        let gate = graph.add("gate", Unary::new(UnaryKind::Tanh), &[x])?;
        y = graph.add("mix", Binary::MUL, &[y, gate])?;
        y = graph.add("back", Transpose::new([0, 1, 3, 2]), &[y])?;
        let weights = graph.add_constant("weights", Tensor::from_vec(&[4, 1, 1, 4], vec![0.5f32; 16]));
        x = graph.add("conv", Conv::default(), &[y, weights])?;
    }
    Ok(x)
}

/// The time of each pass, with its verification.
fn time_passes(shape: Shape, size: usize) -> Result<Vec<(String, Duration)>, Box<dyn std::error::Error>> {
    let mut graph = Graph::new();
    let x = graph.add_input("x", TensorType::new(DType::F32, [1, 4, 4, 4]))?;
    let y = shape(&mut graph, x, size)?;
    graph.add_output("y", y);
    let ((sender, times), mut start) = (mpsc::channel(), Instant::now());
    let lap = move |pass: &str, _: &Graph| {
        _ = sender.send((pass.to_owned(), std::mem::replace(&mut start, Instant::now()).elapsed()));
    };
    Pipeline::cleanup().run(&mut graph, &mut Context::new().after_each(lap))?;
    Ok(times.try_iter().collect())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("{:8} {:>8} {:>10} {:>8}  slowest pass", "graph", "nodes", "ms", "µs/node");
    let wanted = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let shapes = [("deep", deep as Shape), ("wide", wide), ("tangled", tangled)];
    for (name, shape) in shapes.into_iter().filter(|(name, _)| wanted.as_ref().is_none_or(|wanted| wanted == name)) {
        for size in SIZES {
            let times = time_passes(shape, size)?;
            let total = times.iter().map(|(_, time)| time).sum::<Duration>().as_secs_f64();
            let (slowest, time) = times.iter().max_by_key(|(_, time)| time).ok_or("no passes")?;
            let (each, share) = (total * 1e6 / size as f64, 100.0 * time.as_secs_f64() / total);
            println!("{name:8} {size:>8} {:>10.1} {each:>8.1}  {slowest} ({share:.0}%)", total * 1e3);
        }
    }
    Ok(())
}
