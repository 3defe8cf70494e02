//! An ordered list of passes.

use std::fmt;
use std::sync::Arc;

use qcc_ir::{Graph, nearest_names};

use super::context::{check_input, in_flat_form};
use super::{Context, Pass, PassError};

/// Passes in the order in which they run. Cheap to clone. Where a name occurs twice, methods take the first.
#[derive(Clone, Default)]
pub struct Pipeline {
    passes: Vec<Arc<dyn Pass + Send + Sync>>,
}

impl Pipeline {
    /// A pipeline of no passes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a pass at the end.
    pub fn with(mut self, pass: impl Pass + Send + Sync + 'static) -> Self {
        self.passes.push(Arc::new(pass));
        self
    }

    /// Adds the passes of `next` at the end.
    pub fn then(mut self, next: Pipeline) -> Self {
        self.passes.extend(next.passes);
        self
    }

    /// Adds a pass just before the one called `name`.
    pub fn with_before(mut self, name: &str, pass: impl Pass + Send + Sync + 'static) -> Result<Self, PassError> {
        self.passes.insert(self.position(name)?, Arc::new(pass));
        Ok(self)
    }

    /// Adds a pass just after the one called `name`.
    pub fn with_after(mut self, name: &str, pass: impl Pass + Send + Sync + 'static) -> Result<Self, PassError> {
        self.passes.insert(self.position(name)? + 1, Arc::new(pass));
        Ok(self)
    }

    /// Leaves out every pass called `name`.
    pub fn without(mut self, name: &str) -> Result<Self, PassError> {
        self.position(name)?;
        self.passes.retain(|pass| pass.name() != name);
        Ok(self)
    }

    /// The passes with these names, in this order.
    pub fn select(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, PassError> {
        let passes = names.into_iter().map(|name| Ok(self.passes[self.position(name.as_ref())?].clone()));
        Ok(Self { passes: passes.collect::<Result<_, PassError>>()? })
    }

    /// The passes, in order.
    pub fn passes(&self) -> impl Iterator<Item = &dyn Pass> {
        self.passes.iter().map(|pass| &**pass as &dyn Pass)
    }

    /// The names of the passes, in order.
    pub fn names(&self) -> Vec<&str> {
        self.passes().map(Pass::name).collect()
    }

    /// Runs each pass and verifies what it leaves. After an error, the graph may be half changed.
    pub fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        self.passes().next().map_or(Ok(()), |first| check_input(first, graph))?;
        in_flat_form(graph, |graph| self.passes().try_for_each(|pass| context.run_on_verified(pass, graph)))
    }

    /// The graph after the passes, ready to run, for callers who need no remarks.
    pub fn apply(&self, mut graph: Graph) -> Result<Graph, PassError> {
        self.run(&mut graph, &mut Context::new())?;
        Ok(if graph.is_flat() { graph.nested()?.into_owned() } else { graph })
    }

    fn position(&self, name: &str) -> Result<usize, PassError> {
        let unknown = || PassError::UnknownPass { name: name.to_owned(), nearest: nearest_names(name, self.names()) };
        self.passes().position(|pass| pass.name() == name).ok_or_else(unknown)
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.names()).finish()
    }
}
