//! A step: one kernel call, with everything worked out that does not depend on the data.
//!
//! A chooser looks at a node once, when shapes may still be symbolic, and offers a [`Planned`] in one of three forms:
//!
//! - [`Planned::from_fn`], if one step serves every size.
//! - [`Context::planned`], with a closure that binds a step to each set of [`Sizes`]. That closure runs at every new size,
//!   so tables and multipliers are made before it, and weights come from [`Context::packed`], which remembers them.
//! - [`Planned::on_tensors`], if the sizes of the results depend on the operands' values.

use std::borrow::Cow;
use std::sync::Arc;

use qcc_backend::{Error, StepProfile};
use qcc_ir::{NodeId, OpError, Tensor, Value};
use qcc_kernels::Window;
use qcc_kernels::pool::{Pool, Scratch};

use crate::context::Context;
use crate::sizes::Sizes;

/// What a step works on. Each slice is aligned for its elements, and is empty only if the step takes that.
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

/// What all the steps of one executor share, those of inner plans too.
pub(crate) struct Resources {
    pub workspace: Scratch,
    pub pool: Pool,
    /// The steps so far, if the run is being profiled.
    pub profile: Option<Vec<StepProfile>>,
}

/// A step that makes its own results. Each executor has its own, so it may keep working memory.
pub(crate) trait TensorStep: Send {
    /// The node's results, for the values in [`Planned::reads`]. Any of them may be empty.
    fn run(&mut self, reads: &[Tensor], resources: &mut Resources) -> Result<Vec<Tensor>, Error>;
}

/// A step that takes its window, and the place of the window's first result among all the step's pixels.
pub(crate) type Windowed = dyn Fn(&Window, usize, Io<'_, '_>) + Send + Sync;

/// A step for one set of sizes.
#[derive(Clone)]
pub(crate) struct Bound {
    /// The name in profiles.
    pub kernel: Cow<'static, str>,
    pub step: Arc<dyn Step>,
    /// The same step, for any band of lines of its first operand and its result.
    pub windowed: Option<Arc<Windowed>>,
    pub macs: u64,
}

impl Bound {
    pub fn new(kernel: impl Into<Cow<'static, str>>, step: impl Step) -> Self {
        Self { kernel: kernel.into(), step: Arc::new(step), windowed: None, macs: 0 }
    }

    /// A step that cannot fail.
    pub fn from_fn(kernel: impl Into<Cow<'static, str>>, step: impl Fn(Io<'_, '_>) + Send + Sync + 'static) -> Self {
        Self::new(kernel, step)
    }

    /// A step over `window` that a chain can also run in bands.
    pub fn windowed(
        kernel: impl Into<Cow<'static, str>>,
        window: Window,
        step: impl Fn(&Window, usize, Io<'_, '_>) + Send + Sync + 'static,
    ) -> Self {
        let step = Arc::new(step);
        Self { windowed: Some(step.clone()), ..Self::from_fn(kernel, move |io| step(&window, 0, io)) }
    }

    pub fn macs(self, macs: usize) -> Self {
        Self { macs: macs as u64, ..self }
    }
}

/// Gives the step for some sizes, or declines. Then the step's nodes are planned anew for those sizes alone.
pub(crate) type Binder = dyn Fn(&Sizes<'_>) -> Option<Bound> + Send + Sync;

pub(crate) enum Work {
    Bound(Bound),
    Open(Box<Binder>),
    OnTensors { kernel: &'static str, start: Box<dyn Fn() -> Box<dyn TensorStep> + Send + Sync> },
}

/// How a node's results are computed.
pub(crate) struct Planned {
    pub work: Work,
    /// The node's operands, or earlier values if the step also does the work of their producers.
    pub reads: Vec<Value>,
    /// The node that profiles and errors name, if it is a fused one.
    pub shown_as: Option<NodeId>,
    /// What follows the kernel's name in profiles.
    pub suffix: &'static str,
    /// Values that the step takes to be as long as its result, which symbolic shapes may not prove.
    pub unbroadcast: Vec<Value>,
    pub takes_empty_operands: bool,
    /// Whether the step will be [windowed](Bound::windowed), if it is a convolution or a max pool.
    pub takes_bands: bool,
}

impl Planned {
    pub fn of(work: Work, reads: impl IntoIterator<Item = Value>) -> Self {
        let reads = reads.into_iter().collect();
        Self {
            work,
            reads,
            shown_as: None,
            suffix: "",
            unbroadcast: Vec::new(),
            takes_empty_operands: false,
            takes_bands: false,
        }
    }

    /// A step that serves every size, and cannot fail.
    pub fn from_fn(
        kernel: impl Into<Cow<'static, str>>,
        reads: impl IntoIterator<Item = Value>,
        step: impl Fn(Io<'_, '_>) + Send + Sync + 'static,
    ) -> Self {
        Self::of(Work::Bound(Bound::new(kernel, step)), reads)
    }

    /// A step that sizes its own results. `start` makes one for each executor.
    pub fn on_tensors<S: TensorStep + 'static>(
        kernel: &'static str,
        reads: impl IntoIterator<Item = Value>,
        start: impl Fn() -> S + Send + Sync + 'static,
    ) -> Self {
        Self::of(Work::OnTensors { kernel, start: Box::new(move || Box::new(start())) }, reads)
    }

    pub fn shown_as(self, node: NodeId) -> Self {
        Self { shown_as: Some(node), ..self }
    }

    pub fn followed_by(self, suffix: &'static str) -> Self {
        Self { suffix, ..self }
    }

    pub fn without_broadcasting(mut self, values: impl IntoIterator<Item = Value>) -> Self {
        self.unbroadcast.extend(values);
        self
    }

    pub fn taking_bands(self) -> Self {
        Self { takes_bands: true, ..self }
    }

    pub fn taking_empty_operands(self) -> Self {
        Self { takes_empty_operands: true, ..self }
    }
}

impl Context<'_> {
    /// The step that `bind` gives for node `id`: now if its sizes are fixed, and else whenever they change.
    pub fn planned(
        &self,
        id: NodeId,
        reads: impl IntoIterator<Item = Value>,
        bind: impl Fn(&Sizes<'_>) -> Option<Bound> + Send + Sync + 'static,
    ) -> Option<Planned> {
        let reads: Vec<_> = reads.into_iter().collect();
        let is_open = self.is_open(id) || reads.iter().any(|&value| self.fixed_len(value).is_none());
        let work = if is_open { Work::Open(Box::new(bind)) } else { Work::Bound(bind(&Sizes::fixed(*self))?) };
        Some(Planned::of(work, reads))
    }
}
