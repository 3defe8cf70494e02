use fastrand::Rng;
use qcc_backend::{Backend, CompileOptions};
use qcc_cpu::{Cpu, Isa};
use qcc_ir::ops::{Padding, Window};
use qcc_ir::testing::{Tolerance, compare, seeded_inputs};
use qcc_ir::{Clamp, ElemType, Graph, Grid, Operator, Storage, Tensor, TensorType, Value, interpret};

/// Checks `graph` against the reference, and returns the kernel of each step.
pub fn check_on(graph: &Graph, inputs: &[Tensor], tolerance: Tolerance) -> Vec<String> {
    let (expected, mut kernels) = (interpret(graph, inputs).unwrap(), Vec::new());
    for (isa, threads) in Isa::available().flat_map(|isa| [(isa, 1), (isa, 3)]) {
        let cpu = Cpu::new(isa);
        let program = cpu
            .compile(&cpu.prepare(graph.clone()).unwrap(), &CompileOptions::default().with_threads(threads))
            .unwrap();
        let mut executor = program.executor().unwrap();
        // The second run finds the first one's bytes in the buffers.
        kernels = executor.profile(inputs).unwrap().into_iter().map(|step| step.kernel).collect();
        if let Err(difference) = compare(graph, &expected, &executor.run(inputs).unwrap(), tolerance) {
            let text: Vec<_> =
                graph.to_string().lines().map(|line| line.chars().take(200).collect::<String>()).collect();
            panic!("{isa}, {threads} threads, {kernels:?}: {difference}\n{}", text.join("\n"));
        }
    }
    kernels
}

/// Checks `graph` on seeded inputs: closely if it takes and gives only floats, else exactly. Every node must have a
/// kernel.
pub fn check(graph: &Graph) -> Vec<String> {
    let mut ends = graph.inputs().iter().chain(graph.outputs().iter().map(|output| &output.value));
    let is_float = ends.all(|&value| graph.ty(value).elem.is_float());
    let kernels =
        check_on(graph, &seeded_inputs(graph, 1), if is_float { Tolerance::Relative(2e-5) } else { Tolerance::Exact });
    assert!(!kernels.contains(&"reference".to_owned()), "{kernels:?}\n{graph}");
    kernels
}

pub fn input(graph: &mut Graph, elem: &ElemType, shape: &[usize]) -> Value {
    graph.add_input(&format!("x{}", graph.inputs().len()), TensorType::new(elem.clone(), shape)).unwrap()
}

/// A graph of one node whose operands are all inputs.
pub fn single(op: impl Operator, operands: &[(&ElemType, &[usize])], result: &ElemType) -> Graph {
    let mut graph = Graph::new();
    let operands: Vec<_> = operands.iter().map(|(elem, shape)| input(&mut graph, elem, shape)).collect();
    let y = graph.add_as("y", op, &operands, result.clone()).unwrap();
    graph.add_output("y", y);
    graph
}

/// A grid of any width that covers about -1 to 1. Some scales are powers of two, which make ties.
pub fn grid(rng: &mut Rng) -> ElemType {
    let bits = rng.choice([8, 8, 8, 4, 16]).unwrap();
    let storage = Storage::new(bits, rng.bool(), rng.u8(..4) == 0).unwrap();
    let span = if rng.bool() { 2.0 } else { 1.0 + 3.0 * rng.f32() };
    Grid::per_tensor(storage, span / (1 << bits) as f32, rng.i32(storage.min()..=storage.max())).unwrap().into()
}

/// `N` float types, or `N` grids.
pub fn elems<const N: usize>(rng: &mut Rng) -> [ElemType; N] {
    let is_float = rng.u8(..3) == 0;
    [(); N].map(|()| if is_float { ElemType::F32 } else { grid(rng) })
}

pub fn clamp(rng: &mut Rng) -> Clamp {
    rng.choice([Clamp::NONE, Clamp::RELU, Clamp { min: -0.3, max: 0.4 }]).unwrap()
}

/// Awkward sizes, now and then large enough for several threads.
pub fn shape(rng: &mut Rng, rank: usize) -> Vec<usize> {
    let mut shape: Vec<_> = (0..rank).map(|_| rng.usize(1..6)).collect();
    if rank > 0 {
        shape[rng.usize(..rank)] = rng.choice([1, 3, 16, 33, 70, 1100]).unwrap();
    }
    shape
}

/// A kernel size, and a window for images of at least 5 by 5.
pub fn window(rng: &mut Rng) -> ([usize; 2], Window) {
    let kernel = [rng.usize(1..4), rng.usize(1..4)];
    let explicit = Padding::Explicit([0, 1, 0, 1].map(|axis| rng.usize(..kernel[axis])));
    let padding = rng.choice([explicit, explicit, Padding::Same, Padding::SameLower]).unwrap();
    let mut window = Window::new([rng.usize(1..4), rng.usize(1..3)], padding);
    window.dilation = [rng.usize(1..3), rng.usize(1..3)];
    (kernel, window)
}
