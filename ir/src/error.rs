//! What can go wrong with a type, an operator or a graph.

use crate::limits::{MAX_ELEMENTS, MAX_RANK};

/// Why an operator, a type or a tensor was refused.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum OpError {
    /// A required operand is absent.
    #[error("operand {index} is missing")]
    MissingOperand {
        /// The operand's position.
        index: usize,
    },
    /// Two sizes, shapes or types that must agree do not.
    #[error("{what} should be {expected}, but is {found}")]
    Mismatch {
        /// What was compared.
        what: String,
        /// What it should be.
        expected: String,
        /// What it is.
        found: String,
    },
    /// A shape is past the [limits](crate::limits).
    #[error("the shape {shape} is past the limit of {MAX_ELEMENTS} elements and {MAX_RANK} axes")]
    TooLarge {
        /// The shape, as text.
        shape: String,
    },
    /// The system will not grant the memory that a tensor, or computing it, takes.
    #[error("there is not enough memory for {} MiB of tensors; try a smaller input or batch", bytes >> 20)]
    OutOfMemory {
        /// How much was asked for.
        bytes: usize,
    },
    /// The request makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// The request makes sense, but qcc does not implement it.
    #[error("{0} is not supported")]
    Unsupported(String),
}

impl OpError {
    /// An error saying that `what` should be `expected`, but is `found`.
    pub fn mismatch(what: impl ToString, expected: impl ToString, found: impl ToString) -> Self {
        Self::Mismatch { what: what.to_string(), expected: expected.to_string(), found: found.to_string() }
    }

    /// Blames this error on the node called `node`.
    pub fn at(self, node: &str) -> Error {
        Error { node: node.to_owned(), cause: Box::new(self) }
    }
}

/// Returns [`OpError::Invalid`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::OpError::Invalid(format!($($message)+)).into());
        }
    };
}

/// A fault in a graph, with the name of the node that has it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("node `{}`: {cause}", node.escape_debug())]
pub struct Error {
    node: String,
    cause: Box<OpError>,
}

impl Error {
    /// The name of the node at fault.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// What is wrong with it.
    pub fn cause(&self) -> &OpError {
        &self.cause
    }

    /// This fault, which lies in a body, as one of the operator that has the body.
    pub fn in_body(self) -> OpError {
        match *self.cause {
            OpError::OutOfMemory { .. } => *self.cause,
            _ => OpError::Invalid(format!("in its body, {self}")),
        }
    }
}

/// The three names most like `wanted`, quoted and joined, for a "did you mean" hint.
pub fn nearest_names<'a>(wanted: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    let mut scored: Vec<_> = names.into_iter().map(|name| (strsim::jaro_winkler(wanted, name), name)).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.dedup();
    let quoted: Vec<_> = scored.iter().take(3).map(|(_, name)| format!("`{}`", name.escape_debug())).collect();
    quoted.join(", ")
}
