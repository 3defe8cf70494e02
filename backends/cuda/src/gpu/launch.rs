//! One arena on the GPU, with the whole model recorded as a CUDA graph.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent_flags, CUlaunchAttributeID, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, CudaSlice, CudaStream, DevicePtr, result};

use super::{Gpu, allocate};
use crate::device::Instance;
use crate::error::CudaError;
use crate::plan::{Region, Space};

pub(super) struct GpuInstance {
    /// Declared first, so that it goes before the memory and kernels that it refers to.
    graph: Option<CudaGraph>,
    arena: CudaSlice<u8>,
    stream: Arc<CudaStream>,
    gpu: Gpu,
}

// SAFETY: a CUDA graph may move between threads but not be used by two at once, which `&mut self` rules out.
unsafe impl Send for GpuInstance {}

impl GpuInstance {
    pub fn new(gpu: Gpu) -> Result<Self, CudaError> {
        let stream = gpu.context.new_stream()?;
        let arena = allocate(&stream, gpu.plan.arena_bytes, "activations")?;
        let mut instance = Self { graph: None, arena, stream, gpu };
        if !instance.gpu.plan.kernels.is_empty() {
            instance.graph = instance.record()?;
        }
        Ok(instance)
    }

    fn record(&self) -> Result<Option<CudaGraph>, CudaError> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let launched = (0..self.gpu.functions.len())
            .try_for_each(|index| self.launch(index, self.gpu.overlaps_kernels && index > 0));
        // The capture must end even if a launch failed, or the stream stays unusable.
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags(0));
        launched?;
        Ok(graph?)
    }

    fn address(&self, region: Region) -> sys::CUdeviceptr {
        let memory = match region.space {
            Space::Constants => &*self.gpu.constants,
            Space::Arena => &self.arena,
        };
        memory.device_ptr(&self.stream).0 + region.offset as u64
    }

    fn launch(&self, index: usize, starts_early: bool) -> Result<(), CudaError> {
        let kernel = &self.gpu.plan.kernels[index];
        let mut addresses: Vec<_> = kernel.arguments.iter().map(|&region| self.address(region)).collect();
        let mut parameters: Vec<*mut c_void> = addresses.iter_mut().map(|address| (&raw mut *address).cast()).collect();
        let mut early_start = sys::CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        early_start.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: kernel.grid.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: kernel.grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.grid.shared_bytes as u32,
            hStream: self.stream.cu_stream(),
            attrs: &raw mut early_start,
            numAttrs: starts_early.into(),
        };
        let function = self.gpu.functions[index].cu_function();
        self.gpu.context.bind_to_thread()?;
        // SAFETY: the kernel was generated with one pointer parameter for each argument and stays within their
        // regions, which lie in memory that `self` keeps alive. The driver copies the parameters before returning.
        unsafe { sys::cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), std::ptr::null_mut()) }.result()?;
        Ok(())
    }
}

impl Instance for GpuInstance {
    fn write(&mut self, region: Region, bytes: &[u8]) -> Result<(), CudaError> {
        // The driver has taken its own copy of pageable memory by the time that this returns.
        Ok(self.stream.memcpy_htod(bytes, &mut self.arena.slice_mut(region.range()))?)
    }

    fn run(&mut self) -> Result<(), CudaError> {
        let Some(graph) = &self.graph else { return Ok(()) };
        if tracing::span_enabled!(tracing::Level::INFO) {
            // Keeps the upload out of the replay's span.
            self.stream.synchronize()?;
        }
        let _span = tracing::info_span!("cuda_replay").entered();
        graph.launch()?;
        Ok(self.stream.synchronize()?)
    }

    fn run_timed(&mut self) -> Result<Vec<Duration>, CudaError> {
        let mark = || self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        let mut marks = vec![mark()?];
        for index in 0..self.gpu.functions.len() {
            self.launch(index, false)?;
            marks.push(mark()?);
        }
        let between = |pair: &[cudarc::driver::CudaEvent]| {
            Ok(Duration::from_secs_f32(pair[0].elapsed_ms(&pair[1])?.max(0.0) / 1e3))
        };
        marks.windows(2).map(between).collect()
    }

    fn copy(&mut self, from: Region, to: Region) -> Result<(), CudaError> {
        let (source, target, bytes) = (self.address(from), self.address(to), from.bytes.min(to.bytes));
        self.gpu.context.bind_to_thread()?;
        // SAFETY: a plan's regions lie in the arena, which is freed on this stream, and so after the copy.
        Ok(unsafe { result::memcpy_dtod_async(target, source, bytes, self.stream.cu_stream()) }?)
    }

    fn read(&mut self, region: Region, bytes: &mut [u8]) -> Result<(), CudaError> {
        self.stream.memcpy_dtoh(&self.arena.slice(region.range()), bytes)?;
        Ok(self.stream.synchronize()?)
    }
}
