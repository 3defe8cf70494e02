//! A step: one kernel call, with everything worked out that does not depend on the data.

use qcc_ir::{NodeId, OpError, Value};
use qcc_kernels::pool::{Pool, Scratch};

/// What a step works on. No slice is empty, and each is aligned for its elements.
pub(crate) struct Io<'a, 'b> {
    /// The bytes of the values in [`Planned::reads`].
    pub inputs: &'a [&'b [u8]],
    /// Room for the node's results, which holds stale bytes.
    pub outputs: &'a mut [&'b mut [u8]],
    /// Working memory that all steps share. It grows during the first run.
    pub workspace: &'a mut Scratch,
    pub pool: &'a mut Pool,
}

pub(crate) trait Step: Send + Sync + 'static {
    fn run(&self, io: Io<'_, '_>) -> Result<(), OpError>;
}

impl<F: Fn(Io<'_, '_>) + Send + Sync + 'static> Step for F {
    fn run(&self, io: Io<'_, '_>) -> Result<(), OpError> {
        self(io);
        Ok(())
    }
}

/// The step that computes a node's results.
pub(crate) struct Planned {
    /// The name in profiles.
    pub kernel: String,
    pub step: Box<dyn Step>,
    /// The node's operands, or earlier values if the step also does the work of their producers.
    pub reads: Vec<Value>,
    pub macs: u64,
    /// The node that profiles and errors name, if it is a fused one.
    pub shown_as: Option<NodeId>,
}

impl Planned {
    pub fn new(kernel: impl Into<String>, step: impl Step, reads: impl IntoIterator<Item = Value>) -> Self {
        let reads = reads.into_iter().collect();
        Self { kernel: kernel.into(), step: Box::new(step), reads, macs: 0, shown_as: None }
    }

    /// A step that cannot fail.
    pub fn from_fn(
        kernel: impl Into<String>,
        reads: impl IntoIterator<Item = Value>,
        step: impl Fn(Io<'_, '_>) + Send + Sync + 'static,
    ) -> Self {
        Self::new(kernel, step, reads)
    }

    pub fn macs(self, macs: usize) -> Self {
        Self { macs: macs as u64, ..self }
    }

    pub fn shown_as(self, node: NodeId) -> Self {
        Self { shown_as: Some(node), ..self }
    }
}
