//! Why a back end could not compile or run a graph.

/// Why a back end could not compile or run a graph.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A node is wrong, or failed on the values that it was given.
    #[error(transparent)]
    Graph(#[from] qcc_ir::Error),
    /// The back end cannot run these nodes.
    #[error("the `{backend}` back end cannot run:{}", list(nodes))]
    Unsupported {
        /// The back end's name.
        backend: String,
        /// Each node's name, and why not.
        nodes: Vec<(String, String)>,
    },
    /// Anything else. The text names the cause and what to try.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// A failure that `cause` describes.
    pub fn failed(cause: impl ToString) -> Self {
        Self::Failed(cause.to_string())
    }
}

fn list(nodes: &[(String, String)]) -> String {
    nodes.iter().map(|(node, reason)| format!("\n  node `{}`: {reason}", node.escape_debug())).collect()
}
