//! What an operator is: attributes, a type rule, a reference evaluation and a quantization role.

mod attrs;
mod backward;
mod call;
mod onnx_name;
mod registry;
mod signature;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

pub use attrs::{Attr, AttrValue, Attributes, Attrs};
pub use backward::{Backward, Gradients};
pub use call::Call;
pub use onnx_name::OnnxName;
pub use registry::Registry;
pub use signature::{Entry, Signature};
pub(crate) use signature::{Fact, Operand};

use crate::{Clamp, Error, Graph, NodeId, OpError, Tensor, TensorType, Values};

/// The types of a node's results.
pub type Types = Vec<TensorType>;
/// The values of a node's results.
pub type Tensors = Vec<Tensor>;

/// Runs the body at a position on one tensor for each of its inputs, and returns its outputs.
pub type RunBody<'a> = dyn FnMut(usize, &[Tensor]) -> Result<Tensors, OpError> + 'a;

/// How the quantization passes treat an operator.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Role {
    /// Has an integer form, and its result gets a range of its own.
    Arithmetic,
    /// Arithmetic whose result never leaves these bounds.
    Bounded {
        /// The lowest result.
        min: f32,
        /// The highest result.
        max: f32,
    },
    /// Only picks or moves the values of its one data operand, so it keeps that operand's grid.
    MovesValues,
    /// Only picks or moves the values of several data operands, which want one grid.
    JoinsValues,
    /// Takes values onto a grid, off it, or from one to another.
    Converts,
    /// Has no quantized form: it works on plain floats or integers.
    Plain,
}

/// What an operand is to its operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OperandRole {
    /// Values that flow through the model.
    Data,
    /// Multiplies the first operand. If it is not a constant, it is treated as data.
    Weight {
        /// The axis of output channels, along which scales may differ.
        axis: Option<usize>,
    },
    /// Added to sums of products. Its integer form is plain `i32`, in units of the data's scale times the weight's.
    Bias,
    /// An index, a shape or a setting, which is never quantized.
    Index,
}

/// One kind of node. Given quantized operands, it is the integer form of the same operator.
pub trait Operator: Attributes + Any + Debug + Send + Sync {
    /// The name in the text form, in snake case.
    fn name(&self) -> &'static str;

    /// The result types, or why the operands are wrong.
    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError>;

    /// The reference evaluation. [`infer`](Self::infer) has accepted these very operands.
    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError>;

    /// How the quantization passes treat this operator.
    fn role(&self) -> Role {
        Role::Plain
    }

    /// What the operand at `index`, of type `ty`, is for.
    fn operand_role(&self, _index: usize, _ty: &TensorType) -> OperandRole {
        OperandRole::Data
    }

    /// Whether each result element depends only on the matching elements of the broadcast operands.
    fn is_elementwise(&self) -> bool {
        false
    }

    /// The activation that this operator applies last, if it can have one fused into it.
    fn fused_clamp(&self) -> Option<Clamp> {
        None
    }

    /// This operator with another [fused activation](Self::fused_clamp), if it can have one.
    fn with_fused_clamp(&self, _clamp: Clamp) -> Option<Arc<dyn Operator>> {
        None
    }

    /// Whether multiplying each channel (the last of `rank` axes) of the data operands by a positive factor multiplies
    /// that channel of the result by the same, any fused activation aside. It is asked only if the channels' count stays.
    fn keeps_channel_scales(&self, _rank: usize) -> bool {
        false
    }

    /// What is known of a small integer result before the model runs, for shape arithmetic on symbolic sizes.
    fn sketch(&self, _signature: &Signature<'_>) -> Option<Vec<Entry>> {
        None
    }

    /// Adds simpler nodes that compute the results of `node`, for a back end or exporter that lacks this operator.
    ///
    /// Returns `None` if there is no such form. The caller replaces the node's results with the returned values.
    fn expand(&self, _graph: &mut Graph, _node: NodeId) -> Result<Option<Values>, Error> {
        Ok(None)
    }

    /// Whether the operator only waits for its settings, and is to be [expanded](Self::expand) once they are known.
    #[doc(hidden)]
    fn is_deferred(&self) -> bool {
        false
    }

    /// The graphs that this operator runs, such as the two branches of an `if`. They read only their own inputs.
    fn bodies(&self) -> &[Graph] {
        &[]
    }

    /// This operator with other [bodies](Self::bodies), if it is one that has any.
    fn with_bodies(&self, _bodies: Vec<Graph>) -> Option<Arc<dyn Operator>> {
        None
    }

    /// The results of an operator that has [bodies](Self::bodies), for operands that suit its type rule.
    ///
    /// `run` runs a body, so a back end can compile those and leave the decisions to this.
    fn drive(&self, _operands: &[Option<&Tensor>], _run: &mut RunBody<'_>) -> Result<Tensors, OpError> {
        Err(OpError::Invalid(format!("`{}` has no bodies to run", self.name())))
    }

    /// The node of a custom domain that this operator is read from and written as, in ONNX files.
    ///
    /// The node has the same operands, results and attributes. Without a name, the operator is written through
    /// [`expand`](Self::expand).
    fn onnx_name(&self) -> Option<OnnxName> {
        None
    }

    /// Adds nodes that compute the gradients of the operands from that of the result.
    ///
    /// Returns `None` if there is no rule, and differentiation then goes through [`expand`](Self::expand).
    fn gradient(&self, _backward: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        Ok(None)
    }
}

impl dyn Operator {
    /// This operator as a `T`, if it is one.
    pub fn downcast<T: Operator>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}
