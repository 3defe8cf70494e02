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

    /// Runs one pass in a `tracing` span, and verifies the graph before and after.
    pub fn run(&mut self, pass: &dyn Pass, graph: &mut Graph) -> Result<(), PassError> {
        check_input(pass, graph)?;
        self.run_on_verified(pass, graph)
    }

    pub(super) fn run_on_verified(&mut self, pass: &dyn Pass, graph: &mut Graph) -> Result<(), PassError> {
        let _span = tracing::info_span!("pass", name = pass.name()).entered();
        let outer = std::mem::replace(&mut self.pass, pass.name().to_owned());
        let result = pass.run(graph, self);
        self.pass = outer;
        let verified = result.and_then(|()| {
            if let Some(observer) = &mut self.observer {
                observer(pass.name(), graph);
            }
            Ok(graph.verify()?)
        });
        verified.map_err(|error| error.blaming(pass.name()))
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
        self.remark(RemarkKind::Applied, node, message.into());
    }

    /// Records why the running pass left `node` alone.
    pub fn declined(&mut self, node: &str, reason: impl Into<String>) {
        self.remark(RemarkKind::Declined, node, reason.into());
    }

    /// Records something about `node` that the user should see without asking.
    pub fn warn(&mut self, node: &str, message: impl Into<String>) {
        self.remark(RemarkKind::Warning, node, message.into());
    }

    fn remark(&mut self, kind: RemarkKind, node: &str, message: String) {
        self.remarks.push(Remark { pass: self.pass.clone(), kind, node: node.to_owned(), message });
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

pub(super) fn check_input(pass: &dyn Pass, graph: &Graph) -> Result<(), PassError> {
    graph.verify().map_err(|fault| PassError::BrokenInput { pass: pass.name().to_owned(), fault })
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("rewrites", &self.rewrites).field("remarks", &self.remarks).finish()
    }
}
