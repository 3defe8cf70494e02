//! The launcher against `mock_driver.cpp`. Each case runs this test binary again, with the mock on its library path.

#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Command;

use qcc_ir::testing::Tolerance;

use super::*;

const EXPECTATION: &str = "MOCK_EXPECTATION";

/// What happens in the child process: an error that holds `expected`, or right results if that is empty.
fn run_on_mock(graph: &Graph, expected: &str) {
    let program = Cuda::gpu().compile(graph, &CompileOptions::default()).unwrap();
    if !expected.is_empty() {
        let error = program.executor().err().unwrap().to_string();
        return assert!(error.contains(expected) && error.contains("help:"), "{error}");
    }
    // Both share the weights, and run on a thread that did not make them.
    for (seed, mut executor) in (0..).zip([program.clone().executor().unwrap(), program.executor().unwrap()]) {
        let inputs = seeded_inputs(graph, seed);
        let work = || {
            assert!(executor.profile(&seeded_inputs(graph, 9)).unwrap().iter().any(|step| step.node == "stem"));
            executor.run(&inputs).unwrap()
        };
        let found = std::thread::scope(|scope| scope.spawn(work).join().unwrap());
        compare(graph, &interpret(graph, &inputs).unwrap(), &found, Tolerance::Exact).unwrap();
    }
}

fn spawn(folder: &Path, setting: (&str, &str), expected: &str) {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .envs([("LD_LIBRARY_PATH", folder), ("QCC_CACHE_DIR", folder), ("MOCK_KERNELS", &folder.join("kernels.so"))])
        .envs([setting, (EXPECTATION, expected)])
        .output()
        .unwrap();
    let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
    assert!(passed, "with {setting:?}: {}", String::from_utf8_lossy(&output.stderr));
}

fn build_mock(folder: &Path) {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/tests/mock_driver.cpp");
    let flags = ["-std=c++20", "-shared", "-fPIC", source, "-ldl", "-o", "libcuda.so"];
    assert!(Command::new("c++").args(flags).current_dir(folder).status().unwrap().success());
}

/// Whether this machine has a real library that the mock's absence would uncover.
fn is_installed(library: &str) -> bool {
    let known = Command::new("/sbin/ldconfig").arg("-p").output();
    known.is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains(library))
}

#[test]
fn the_launcher_runs_a_graph_and_explains_each_failure() {
    let graph = parse(INTEGER_CONV);
    if let Ok(expected) = std::env::var(EXPECTATION) {
        return run_on_mock(&graph, &expected);
    }
    let (folder, plan) = (tempfile::tempdir().unwrap(), plan(&graph));
    let (folder, usual) = (folder.path(), ("MOCK_GPUS", "1"));
    std::fs::write(folder.join("kernels.so"), crate::emulator::build::library(&plan.kernels).unwrap()).unwrap();
    if !is_installed("libcuda.so") {
        spawn(folder, usual, "no NVIDIA driver was found");
    }

    build_mock(folder);
    spawn(folder, ("MOCK_GPUS", "0"), "finds no GPU");
    spawn(folder, ("MOCK_DRIVER", "12020"), "supports CUDA 12.2, but 12.8 is needed");
    spawn(folder, ("MOCK_CAPABILITY", "7"), "Mock GPU, has compute capability 7.0");
    if !is_installed("libnvrtc.so") {
        spawn(folder, usual, "NVRTC, which compiles the kernels, was not found");
    }

    std::fs::hard_link(folder.join("libcuda.so"), folder.join("libnvrtc.so")).unwrap();
    spawn(folder, ("MOCK_DRIVER", "12090"), "supports CUDA 12.9, but 13.0 is needed");
    spawn(folder, ("MOCK_MEMORY", "100"), "too little memory: the weights need 1 MiB");
    spawn(folder, ("MOCK_MEMORY", &(plan.constants.len() + 100).to_string()), "too little memory: the activations");
    spawn(folder, ("MOCK_CAPABILITY", "8"), "");
    spawn(folder, ("MOCK_CAPABILITY", "9"), "");
}

#[test]
fn state_crosses_to_the_device_once_and_back_once() {
    let graph = parse(state::GRAPH);
    if std::env::var(EXPECTATION).is_ok() {
        return state::check_steps(&Cuda::gpu(), &graph);
    }
    let (folder, plan) = (tempfile::tempdir().unwrap(), plan(&graph));
    let folder = folder.path();
    std::fs::write(folder.join("kernels.so"), crate::emulator::build::library(&plan.kernels).unwrap()).unwrap();
    build_mock(folder);
    std::fs::hard_link(folder.join("libcuda.so"), folder.join("libnvrtc.so")).unwrap();
    // Everything else that crosses is smaller than the sum.
    spawn(folder, ("MOCK_CROSSING_BYTES", &(3 * plan.inputs[0].region.bytes).to_string()), "");
}
