//! Runs a plan.

mod bind;
mod frame;
mod memory;
mod stateful;

use std::sync::Arc;

pub(crate) use frame::Frame;
use qcc_backend::{Error, Executor, Program, StatefulExecutor, StepProfile};
use qcc_ir::Tensor;
use qcc_kernels::pool::{Pool, Scratch};

use crate::plan::Plan;
use crate::step::{Resources, TensorStep};

pub(crate) struct CpuProgram {
    pub plan: Arc<Plan>,
    pub threads: usize,
}

impl CpuProgram {
    fn resources(&self) -> Resources {
        Resources { workspace: Scratch::default(), pool: Pool::new(self.threads), profile: None }
    }
}

impl Program for CpuProgram {
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        Ok(Box::new(CpuExecutor { frame: Frame::new(self.plan.clone()), resources: self.resources() }))
    }

    fn stateful_executor(self: Arc<Self>, state: Vec<Tensor>) -> Result<Box<dyn StatefulExecutor>, Error> {
        Ok(Box::new(stateful::WithState { frame: Frame::new(self.plan.clone()), resources: self.resources(), state }))
    }

    fn remarks(&self) -> Vec<String> {
        self.plan.analysis.remarks.texts()
    }
}

struct CpuExecutor {
    frame: Frame,
    resources: Resources,
}

impl Executor for CpuExecutor {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        self.frame.run(inputs, &mut self.resources)
    }

    fn profile(&mut self, inputs: &[Tensor]) -> Result<Vec<StepProfile>, Error> {
        self.resources.profile = Some(Vec::new());
        let outputs = self.run(inputs);
        let profile = self.resources.profile.take();
        outputs.map(|_| profile.unwrap_or_default())
    }
}
