//! Runs a plan on an NVIDIA GPU, through libraries that are opened only when they are needed.

#![allow(unsafe_code)]

mod launch;
pub(crate) mod nvrtc;

use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, CudaStream, DriverError, result};
use cudarc::nvrtc::Ptx;

use self::launch::GpuInstance;
use self::nvrtc::{KERNELS_PER_CUBIN, Nvrtc};
use crate::device::{Instance, Loaded};
use crate::error::CudaError;
use crate::plan::Plan;

/// CUDA 12.8, the first to have every function that is called here.
const OLDEST_DRIVER: i32 = 12_080;

/// A plan's kernels and constants on the first visible GPU.
#[derive(Clone)]
pub(crate) struct Gpu {
    plan: Arc<Plan>,
    context: Arc<CudaContext>,
    functions: Arc<[CudaFunction]>,
    constants: Arc<CudaSlice<u8>>,
    /// Whether a kernel may start before the one before it ends.
    overlaps_kernels: bool,
}

impl Gpu {
    pub fn load(plan: Arc<Plan>) -> Result<Self, CudaError> {
        let driver_version = driver_version()?;
        let context = CudaContext::new(0)?;
        // SAFETY: an arena is used on one stream only, and the constants are complete before another reads them.
        unsafe { context.disable_event_tracking() };
        let (major, minor) = context.compute_capability()?;
        if major < 8 {
            return Err(CudaError::OldGpu { name: context.name()?, major, minor });
        }
        let nvrtc = Nvrtc::load()?;
        if nvrtc.major * 1000 > driver_version {
            return Err(CudaError::OldDriver { found: driver_version, needed: nvrtc.major * 1000 });
        }

        let stream = context.new_stream()?;
        let mut constants = allocate(&stream, plan.constants.len(), "weights")?;
        if !plan.constants.is_empty() {
            stream.memcpy_htod(&plan.constants, &mut constants)?;
        }
        stream.synchronize()?;

        let mut functions = Vec::new();
        let cubins = nvrtc.cubins(&plan.kernels, major * 10 + minor)?;
        for (cubin, kernels) in cubins.into_iter().zip(plan.kernels.chunks(KERNELS_PER_CUBIN)) {
            let module = context.load_module(Ptx::from_binary(cubin))?;
            for kernel in kernels {
                let function = module.load_function(&kernel.name)?;
                let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                function.set_attribute(limit, kernel.grid.shared_bytes as i32)?;
                functions.push(function);
            }
        }
        let overlaps_kernels = major >= 9 && std::env::var_os("QCC_CUDA_NO_OVERLAP").is_none();
        Ok(Self { plan, context, functions: functions.into(), constants: Arc::new(constants), overlaps_kernels })
    }
}

impl Loaded for Gpu {
    fn instance(&self) -> Result<Box<dyn Instance>, CudaError> {
        Ok(Box::new(GpuInstance::new(self.clone())?))
    }
}

/// Starts the driver. `cudarc` would panic on a library or a function that is missing, so this comes first.
fn driver_version() -> Result<i32, CudaError> {
    // SAFETY: this only opens NVIDIA's library, whose initializers we trust.
    if !unsafe { sys::is_culib_present() } {
        return Err(CudaError::NoDriver);
    }
    match result::init() {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => return Err(CudaError::NoGpu),
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => return Err(CudaError::NoDriver),
        started => started?,
    }
    let mut version = 0;
    // SAFETY: the library is present, and the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    if version < OLDEST_DRIVER {
        return Err(CudaError::OldDriver { found: version, needed: OLDEST_DRIVER });
    }
    Ok(version)
}

/// Zeroed memory, which the driver aligns to 256 bytes.
fn allocate(stream: &Arc<CudaStream>, bytes: usize, what: &'static str) -> Result<CudaSlice<u8>, CudaError> {
    match stream.alloc_zeros(bytes.max(1)) {
        Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
            Err(CudaError::OutOfMemory { what, needed: bytes, free: stream.context().mem_get_info()?.0 })
        }
        allocated => Ok(allocated?),
    }
}
