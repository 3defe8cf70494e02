//! NVIDIA's own tools accept every kind of kernel. `.ci/steps/cuda` installs them.

use std::path::Path;
use std::process::Command;

use qcc_ir::Rounding;
use qcc_ir::ops::Binary;

use super::kernels::{add_conv, every_function, with_integer_rounding};
use super::source::hostile_names;
use super::*;
use crate::gpu::nvrtc::Nvrtc;
use crate::plan::Kernel;

fn is_installed(tool: &str) -> bool {
    Command::new(tool).arg("--version").output().is_ok()
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
}

/// Layers of ResNet-50 and MobileNetV2 that between them use every tile, each with a residual add.
fn real_layers() -> Graph {
    let mut graph = Graph::new();
    let shapes = [
        [32, 224, 3, 64, 7, 2, 1],
        [32, 56, 64, 64, 3, 1, 1],
        [32, 56, 64, 256, 1, 1, 1],
        [32, 28, 256, 256, 3, 2, 1],
        [32, 56, 144, 24, 1, 1, 1],
        [32, 56, 24, 128, 1, 1, 1],
        [32, 56, 144, 144, 3, 1, 144],
        [1, 28, 512, 512, 1, 1, 1],
        [1, 7, 512, 512, 3, 1, 1],
    ];
    for shape in shapes {
        let y = add_conv(&mut graph, shape);
        let (ty, name) = (graph.ty(y).clone(), format!("residual{}", graph.inputs().len()));
        let residual = graph.add_input(&name, ty.clone()).unwrap();
        let sum = graph.add_as("sum", Binary::ADD, &[y, residual], ty.elem).unwrap();
        graph.add_output(&name, sum);
    }
    graph
}

fn inspect(cubin: &Path, kernels: &[Kernel]) {
    let code = output_of(Command::new("cuobjdump").arg("--dump-sass").arg(cubin));
    for kernel in kernels {
        let mut functions = code.split("Function : ");
        let code = functions.find(|code| code.starts_with(&format!("{}\n", kernel.name))).expect(&kernel.name);
        assert_eq!(code.contains(" IMMA.16832"), kernel.source.contains("multiply_int8"), "{}", kernel.source);
        // A spill is a store to local memory.
        assert!(kernel.macs == 0 || !code.contains(" STL"), "registers spill in:\n{}", kernel.source);
    }
}

fn check_cubins(architecture: i32) {
    let Ok(nvrtc) = Nvrtc::load() else { return skip("NVRTC is not installed") };
    if !is_installed("cuobjdump") || !is_installed("nvdisasm") {
        return skip("cuobjdump and nvdisasm are not installed");
    }
    let written = [INTEGER_CONV, INTEGER_DEPTHWISE, INTEGER_ELEMENTWISE, INTEGER_MATMUL, INTEGER_ROWS, FLOAT, TRAINING]
        .map(parse);
    let rounded = [Rounding::FixedPoint, Rounding::Shift].map(with_integer_rounding);
    let file = tempfile::NamedTempFile::new().unwrap();
    for graph in written.into_iter().chain(rounded).chain([real_layers(), every_function(), hostile_names()]) {
        let kernels = plan(&graph).kernels;
        let cubins = nvrtc.cubins(&kernels, architecture).unwrap_or_else(|error| panic!("{error}"));
        for (cubin, kernels) in cubins.iter().zip(kernels.chunks(crate::gpu::nvrtc::KERNELS_PER_CUBIN)) {
            if kernels.iter().any(|kernel| kernel.macs > 0) {
                std::fs::write(file.path(), cubin).unwrap();
                inspect(file.path(), kernels);
            }
        }
    }
}

#[test]
fn sm_80_cubins_use_tensor_cores_and_spill_nothing() {
    check_cubins(80);
}

#[test]
fn sm_90_cubins_use_tensor_cores_and_spill_nothing() {
    check_cubins(90);
}

#[test]
fn nvcc_builds_the_emitted_files_without_a_warning() {
    if !is_installed("nvcc") {
        return skip("nvcc is not installed");
    }
    for (graph, arguments) in
        [(parse(INTEGER_CONV), "model.cu example.cpp -o example"), (hostile_names(), "-c model.cu")]
    {
        let folder = tempfile::tempdir().unwrap();
        for file in crate::emit::files(&plan(&graph)) {
            std::fs::write(folder.path().join(file.name), file.contents).unwrap();
        }
        let mut nvcc = Command::new("nvcc");
        assert_eq!(
            output_of(nvcc.args(["-std=c++20", "-arch=sm_90"]).args(arguments.split(' ')).current_dir(&folder)),
            ""
        );
        if let Ok(usage) = Command::new(folder.path().join("example")).output() {
            assert!(String::from_utf8_lossy(&usage.stderr).contains("input image: f32[2,3,18,18]"));
        }
    }
}
