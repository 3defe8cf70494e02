//! What passes share while they run: remarks, the count of rewrites, and whoever watches.

use std::fmt;

use qcc_ir::Graph;

use super::{Pass, PassError};

/// What a [`Remark`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RemarkKind {
    /// The pass changed something.
    Applied,
    /// The pass found its pattern, but left it alone.
    Declined,
    /// Something that the user should see without asking.
    Warning,
}

/// What a [`Remark`] says, for programs that act on it. Its message is for people, and may change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fact {
    /// The node has an integer form but computes in float, for this reason.
    StaysInFloat(String),
    /// The node's weights or table took this form, which needs no calibrated range.
    Compressed(LayerForm),
    /// Tensors with different grids met at the node, and were brought to one grid or joined in float.
    GridsConflict,
}

/// The form of a layer that has no calibrated ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayerForm {
    /// Integer products, with each row's range taken at run time.
    Dynamic,
    /// The same, with the rows' outliers moved into the weights.
    SmoothedDynamic,
    /// Integer weights, which are widened as they are used.
    WeightOnly,
    /// Half-size float weights.
    Fp16,
}

/// What a pass did or declined to do at one node, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Remark {
    /// The pass that spoke.
    pub pass: String,
    /// Whether it acted.
    pub kind: RemarkKind,
    /// The node's name.
    pub node: String,
    /// What happened.
    pub message: String,
    /// The same as data, where there is a [`Fact`] for it.
    pub fact: Option<Fact>,
}

impl fmt::Display for Remark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            RemarkKind::Applied => "",
            RemarkKind::Declined => "declined: ",
            RemarkKind::Warning => "warning: ",
        };
        write!(f, "{}: `{}`: {kind}{}", self.pass, self.node.escape_debug(), self.message)
    }
}

type Observer = Box<dyn FnMut(&str, &Graph) + Send>;

/// Runs passes, and gathers what they say.
#[derive(Default)]
pub struct Context {
    pass: String,
    remarks: Vec<Remark>,
    rewrites: usize,
    rewrite_limit: Option<usize>,
    observer: Option<Observer>,
}

impl Context {
    /// A context with no limit and no observer.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows only the first `count` rewrites, to find the one that spoils a model by bisection.
    pub fn stop_after(self, count: usize) -> Self {
        Self { rewrite_limit: Some(count), ..self }
    }

    /// Calls `observer` with each pass's name and the graph that it left, before that is verified.
    pub fn after_each(self, observer: impl FnMut(&str, &Graph) + Send + 'static) -> Self {
        Self { observer: Some(Box::new(observer)), ..self }
    }

    /// Runs one pass in a `tracing` span, and verifies the graph before and after. The pass reaches into bodies.
    pub fn run(&mut self, pass: &dyn Pass, graph: &mut Graph) -> Result<(), PassError> {
        check_input(pass, graph)?;
        in_flat_form(graph, |graph| self.run_on_verified(pass, graph))
    }

    pub(super) fn run_on_verified(&mut self, pass: &dyn Pass, graph: &mut Graph) -> Result<(), PassError> {
        self.run_as(pass.name(), graph, |graph, context| pass.run(graph, context))
    }

    /// Runs `change` as a pass called `name`, on a graph that is known to be well formed, and verifies what it leaves.
    pub fn run_as(
        &mut self,
        name: &str,
        graph: &mut Graph,
        change: impl FnOnce(&mut Graph, &mut Self) -> Result<(), PassError>,
    ) -> Result<(), PassError> {
        let _span = tracing::info_span!("pass", name).entered();
        let outer = std::mem::replace(&mut self.pass, name.to_owned());
        let result = change(graph, self);
        self.pass = outer;
        let verified = result.and_then(|()| {
            if let Some(observer) = &mut self.observer {
                observer(name, graph);
            }
            Ok(graph.verify()?)
        });
        verified.map_err(|error| error.blaming(name))
    }

    /// Counts one rewrite, or returns `false` if [`stop_after`](Self::stop_after) allows no more.
    pub fn may_rewrite(&mut self) -> bool {
        let allowed = self.rewrite_limit.is_none_or(|limit| self.rewrites < limit);
        self.rewrites += usize::from(allowed);
        allowed
    }

    /// How many rewrites have been made.
    pub fn rewrite_count(&self) -> usize {
        self.rewrites
    }

    /// Records what the running pass did at `node`.
    pub fn applied(&mut self, node: &str, message: impl Into<String>) {
        self.remark(RemarkKind::Applied, node, message.into(), None);
    }

    /// Records why the running pass left `node` alone.
    pub fn declined(&mut self, node: &str, reason: impl Into<String>) {
        self.remark(RemarkKind::Declined, node, reason.into(), None);
    }

    /// Records something about `node` that the user should see without asking.
    pub fn warn(&mut self, node: &str, message: impl Into<String>) {
        self.remark(RemarkKind::Warning, node, message.into(), None);
    }

    /// Records what the running pass did at `node`, in words and as data.
    pub(crate) fn applied_with(&mut self, fact: Fact, node: &str, message: impl Into<String>) {
        self.remark(RemarkKind::Applied, node, message.into(), Some(fact));
    }

    /// Records why `node` will compute in float.
    pub(crate) fn stays_in_float(&mut self, node: &str, reason: &str) {
        self.stays_in_float_as(RemarkKind::Declined, node, reason);
    }

    pub(crate) fn stays_in_float_as(&mut self, kind: RemarkKind, node: &str, reason: &str) {
        self.remark(kind, node, format!("stays in float: {reason}"), Some(Fact::StaysInFloat(reason.into())));
    }

    fn remark(&mut self, kind: RemarkKind, node: &str, message: String, fact: Option<Fact>) {
        self.remarks.push(Remark { pass: self.pass.clone(), kind, node: node.to_owned(), message, fact });
    }

    /// Everything that passes have said, in order.
    pub fn remarks(&self) -> &[Remark] {
        &self.remarks
    }

    /// Takes the remarks out.
    pub fn take_remarks(&mut self) -> Vec<Remark> {
        std::mem::take(&mut self.remarks)
    }
}

/// Calls `change` with the nodes of every body among the graph's own, and nests them again.
pub(super) fn in_flat_form(
    graph: &mut Graph,
    change: impl FnOnce(&mut Graph) -> Result<(), PassError>,
) -> Result<(), PassError> {
    if !graph.is_nested() {
        return change(graph);
    }
    let mut flat = graph.flattened()?.into_owned();
    change(&mut flat)?;
    *graph = flat.nested()?.into_owned();
    Ok(())
}

pub(super) fn check_input(pass: &dyn Pass, graph: &Graph) -> Result<(), PassError> {
    graph.verify().map_err(|fault| PassError::BrokenInput { pass: pass.name().to_owned(), fault })
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("rewrites", &self.rewrites).field("remarks", &self.remarks).finish()
    }
}
