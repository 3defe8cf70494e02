//! Local rewrites: a rule looks at one node and proposes a patch, and the driver checks and applies it.

use std::fmt;
use std::sync::Arc;

use qcc_ir::{Error, Graph, NewNode, NodeId, OpError, Operator, Tensor, Value, Values};

use super::{Context, Pass, PassError};

/// Rules that feed each other settle in a few sweeps. This many means that they undo each other.
const MAX_SWEEPS: usize = 64;

/// Why a rule proposes no patch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Skip {
    /// This is not the rule's pattern.
    NoMatch,
    /// This is the pattern, but the rewrite would be wrong or useless. The reason becomes a remark.
    Declined(String),
}

impl Skip {
    /// Declines for `reason`.
    pub fn because(reason: impl Into<String>) -> Self {
        Self::Declined(reason.into())
    }
}

impl From<OpError> for Skip {
    fn from(cause: OpError) -> Self {
        Self::because(cause.to_string())
    }
}

/// Pattern matching on a [`Graph`]. Each method fails with a [`Skip`], so a rule is a chain of `?`.
pub trait Match {
    /// The operator of `node`, if it is a `T`, and its first `N` operands.
    fn matches<T: Operator, const N: usize>(&self, node: NodeId) -> Result<(&T, [Value; N]), Skip>;

    /// The tensor of `value`, if it is a constant.
    fn matches_constant(&self, value: Value) -> Result<&Tensor, Skip>;

    /// Declines if `value` is read more than once. Being a graph output counts.
    fn require_one_use(&self, value: Value) -> Result<(), Skip>;
}

impl Match for Graph {
    fn matches<T: Operator, const N: usize>(&self, node: NodeId) -> Result<(&T, [Value; N]), Skip> {
        let op = self[node].op_as().ok_or(Skip::NoMatch)?;
        let mut operands = [node.value(); N];
        for (index, operand) in operands.iter_mut().enumerate() {
            *operand = self[node].operand(index).ok_or(Skip::NoMatch)?;
        }
        Ok((op, operands))
    }

    fn matches_constant(&self, value: Value) -> Result<&Tensor, Skip> {
        self.constant(value).ok_or(Skip::NoMatch)
    }

    fn require_one_use(&self, value: Value) -> Result<(), Skip> {
        let shared = || Skip::because(format!("`{}` is also used elsewhere", self.value_name(value).escape_debug()));
        self.only_use(value).map(drop).ok_or_else(shared)
    }
}

type Build = Box<dyn FnOnce(&mut Graph) -> Result<Values, Error>>;

/// What takes the place of the node that a rule matched. The types must stay the same.
pub struct Patch {
    build: Build,
    note: Option<String>,
}

impl Patch {
    /// Replaces the node by one new node, whose result takes over the old one's name.
    pub fn replace(node: NodeId, by: NewNode) -> Self {
        Self::build(move |graph| Ok(graph.insert(by)?.value())).keeping_name_of(node)
    }

    /// Replaces the node by a value that the graph already has.
    pub fn forward(value: Value) -> Self {
        Self::build(move |_| Ok(value))
    }

    /// Replaces the node by the value that `build` adds with the graph builder.
    pub fn build(build: impl FnOnce(&mut Graph) -> Result<Value, Error> + 'static) -> Self {
        Self::build_all(|graph| Ok(Values::from_elem(build(graph)?, 1)))
    }

    /// Like [`build`](Self::build), for a node with several results.
    pub fn build_all(build: impl FnOnce(&mut Graph) -> Result<Values, Error> + 'static) -> Self {
        Self { build: Box::new(build), note: None }
    }

    /// Gives the new values the names of the results of `node`, so that recipes and reports still find them.
    pub fn keeping_name_of(self, node: NodeId) -> Self {
        let build = Box::new(move |graph: &mut Graph| {
            let values = (self.build)(graph)?;
            for (old, &new) in graph.results(node).into_iter().zip(&values) {
                let name = graph.value_name(old).to_owned();
                graph.rename_value(new, &name);
            }
            Ok(values)
        });
        Self { build, note: self.note }
    }

    /// Says what was done, for the remark.
    pub fn noting(self, note: impl Into<String>) -> Self {
        Self { note: Some(note.into()), ..self }
    }

    fn apply(self, graph: &mut Graph, node: NodeId, context: &mut Context) -> Result<(), Error> {
        let (old, new) = (graph.results(node), (self.build)(graph)?);
        if old.len() != new.len() {
            return Err(OpError::mismatch("the number of replacements", old.len(), new.len()).at(graph[node].name()));
        }
        let note = self.note.unwrap_or_else(|| format!("replaced by a {}", graph[new[0].node()].op().name()));
        context.applied(graph[node].name(), note);
        for (&old, &new) in old.iter().zip(&new) {
            graph.replace(old, new)?;
        }
        graph.remove_if_unused(node);
        new.iter().for_each(|value| graph.remove_if_unused(value.node()));
        Ok(())
    }
}

impl fmt::Debug for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Patch").field("note", &self.note).finish_non_exhaustive()
    }
}

type Rule = Arc<dyn Fn(&Graph, NodeId) -> Result<Patch, Skip> + Send + Sync>;

/// A pass that offers each node, after its operands, to some rules, until none of them proposes a patch.
#[derive(Clone)]
pub struct Rewrite {
    name: String,
    summary: String,
    rules: Vec<Rule>,
}

impl Rewrite {
    /// A pass of one rule.
    pub fn new(name: &str, rule: impl Fn(&Graph, NodeId) -> Result<Patch, Skip> + Send + Sync + 'static) -> Self {
        Self { name: name.to_owned(), summary: String::new(), rules: vec![Arc::new(rule)] }
    }

    /// Adds a rule, which is tried where the earlier ones skip.
    pub fn or(mut self, rule: impl Fn(&Graph, NodeId) -> Result<Patch, Skip> + Send + Sync + 'static) -> Self {
        self.rules.push(Arc::new(rule));
        self
    }

    /// Sets the line that `--list-passes` shows.
    pub fn described(self, summary: &str) -> Self {
        Self { summary: summary.to_owned(), ..self }
    }

    fn propose(&self, graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
        let mut skip = Skip::NoMatch;
        for rule in &self.rules {
            match rule(graph, node) {
                Ok(patch) => return Ok(patch),
                Err(Skip::NoMatch) => {}
                Err(declined) => skip = declined,
            }
        }
        Err(skip)
    }
}

impl Pass for Rewrite {
    fn name(&self) -> &str {
        &self.name
    }

    fn summary(&self) -> &str {
        &self.summary
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        // A dead reader would make a value look shared.
        graph.remove_dead();
        for _ in 0..MAX_SWEEPS {
            let (before, mut declined) = (context.rewrite_count(), Vec::new());
            // A patch removes only its node and what came before, so the ids still to come stay valid.
            for node in graph.live_order() {
                match self.propose(graph, node) {
                    Ok(patch) if context.may_rewrite() => patch.apply(graph, node, context)?,
                    Ok(_) => return Ok(()),
                    Err(Skip::Declined(reason)) => declined.push((node, reason)),
                    Err(Skip::NoMatch) => {}
                }
            }
            if context.rewrite_count() == before {
                declined.into_iter().for_each(|(node, reason)| context.declined(graph[node].name(), reason));
                return Ok(());
            }
            graph.remove_dead();
        }
        Err(PassError::failed(format!("its rules still match their own results after {MAX_SWEEPS} sweeps")))
    }
}

impl fmt::Debug for Rewrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rewrite").field("name", &self.name).finish_non_exhaustive()
    }
}
