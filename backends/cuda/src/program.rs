//! A plan behind the back-end traits.

use std::sync::{Arc, Mutex, PoisonError};

use qcc_backend::{EmittedFile, Error, Executor, Program, StatefulExecutor};
use qcc_ir::Tensor;

use crate::device::Loaded;
use crate::emit;
use crate::emulator::Emulator;
use crate::error::CudaError;
use crate::executor::CudaExecutor;
use crate::gpu::Gpu;
use crate::plan::Plan;
use crate::resident::Resident;

/// Where a program runs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    Gpu,
    Emulator { shuffle_seed: Option<u64> },
}

pub(crate) struct CudaProgram {
    plan: Arc<Plan>,
    target: Target,
    /// Filled by the first executor, so that writing the files needs no device.
    loaded: Mutex<Option<Box<dyn Loaded>>>,
}

impl CudaProgram {
    pub fn new(plan: Plan, target: Target) -> Self {
        Self { plan: Arc::new(plan), target, loaded: Mutex::new(None) }
    }

    fn load(&self) -> Result<Box<dyn Loaded>, CudaError> {
        Ok(match self.target {
            Target::Gpu => Box::new(Gpu::load(self.plan.clone())?),
            Target::Emulator { shuffle_seed } => Box::new(Emulator::load(self.plan.clone(), shuffle_seed)?),
        })
    }

    fn start(&self) -> Result<CudaExecutor, CudaError> {
        let mut slot = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let loaded = match slot.take() {
            Some(loaded) => loaded,
            None => self.load()?,
        };
        Ok(CudaExecutor::new(self.plan.clone(), slot.insert(loaded).instance()?))
    }
}

impl From<CudaError> for Error {
    fn from(error: CudaError) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Program for CudaProgram {
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        Ok(Box::new(self.start()?))
    }

    fn stateful_executor(self: Arc<Self>, state: Vec<Tensor>) -> Result<Box<dyn StatefulExecutor>, Error> {
        Ok(Box::new(Resident::new(self.start()?, &state)?))
    }

    fn files(&self) -> Vec<EmittedFile> {
        emit::files(&self.plan)
    }
}
