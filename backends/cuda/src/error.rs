//! What can go wrong between generated source and its results.

use cudarc::driver::DriverError;
use cudarc::nvrtc::result::NvrtcError;

const WITHOUT_GPU: &str = "`--backend cuda-emulated` runs the same kernels without a GPU";

#[derive(Debug, thiserror::Error)]
pub(crate) enum CudaError {
    #[error("no NVIDIA driver was found (libcuda)\n  help: install the driver; {WITHOUT_GPU}")]
    NoDriver,
    #[error("the NVIDIA driver finds no GPU\n  help: check `nvidia-smi` and CUDA_VISIBLE_DEVICES; {WITHOUT_GPU}")]
    NoGpu,
    #[error(
        "the NVIDIA driver supports CUDA {}.{}, but {}.{} is needed\n  help: update the driver",
        found / 1000, found % 1000 / 10, needed / 1000, needed % 1000 / 10
    )]
    OldDriver { found: i32, needed: i32 },
    #[error(
        "the GPU, {name}, has compute capability {major}.{minor}, but the kernels need 8.0 (Ampere) or newer\n  \
         help: choose another GPU with CUDA_VISIBLE_DEVICES, or use `--backend cpu`"
    )]
    OldGpu { name: String, major: i32, minor: i32 },
    #[error(
        "NVRTC, which compiles the kernels, was not found (libnvrtc)\n  help: install the CUDA toolkit or \
         `pip install nvidia-cuda-nvrtc`, and add the folder that holds the library to LD_LIBRARY_PATH"
    )]
    NoNvrtc,
    #[error("NVRTC {major}.{minor} is too old\n  help: put NVRTC 12 or newer first in LD_LIBRARY_PATH")]
    OldNvrtc { major: i32, minor: i32 },
    #[error(
        "the GPU has too little memory: the {what} need {} MiB, and {} MiB are free\n  \
         help: use a smaller batch, or stop other programs that use the GPU",
        needed.div_ceil(1 << 20), free >> 20
    )]
    OutOfMemory { what: &'static str, needed: usize, free: usize },
    #[error("the emulator has too little memory: it needs {} MiB\n  help: use a smaller batch", needed.div_ceil(1 << 20))]
    OutOfHostMemory { needed: usize },
    #[error(
        "cannot start the C++ compiler `{compiler}`: {cause}\n  help: the emulator needs g++ or clang++; name one in CXX"
    )]
    NoCompiler { compiler: String, cause: std::io::Error },
    #[error("{compiler} could not compile the generated source: {log}")]
    Compile { compiler: String, log: String },
    #[error("in the emulated kernel `{kernel}`, {report}")]
    Fault { kernel: String, report: String },
    #[error("cannot load the emulated kernels: {0}")]
    Library(#[from] libloading::Error),
    #[error("cannot use a temporary folder: {0}")]
    Io(#[from] std::io::Error),
    #[error("the NVIDIA driver failed: {0}")]
    Driver(#[from] DriverError),
    #[error("NVRTC failed: {0}")]
    Nvrtc(#[from] NvrtcError),
}
