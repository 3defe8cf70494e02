//! The typed IR of qcc: types, operators, graphs, the text form and the reference interpreter.
//!
//! ```
//! use qcc_ir::{DType, Graph, Tensor, TensorType, interpret, ops::Clip};
//!
//! let mut graph = Graph::new();
//! let x = graph.add_input("x", TensorType::new(DType::F32, [2]))?;
//! let y = graph.add("y", Clip::RELU, &[x])?;
//! graph.add_output("y", y);
//! let outputs = interpret(&graph, &[Tensor::from_vec(&[2], vec![-1.0f32, 2.0])])?;
//! assert_eq!(*outputs[0].to_f32(), [0.0, 2.0]);
//! # Ok::<(), qcc_ir::Error>(())
//! ```

pub mod arithmetic;
mod builder;
#[doc(hidden)]
pub mod diagnostic;
mod error;
pub mod fixed_point;
#[doc(hidden)]
pub mod flat;
mod graph;
mod identity;
mod interpret;
pub mod limits;
mod operator;
pub mod ops;
mod residual;
pub mod settings;
mod tensor;
pub mod testing;
pub mod text;
mod types;

pub use arithmetic::{Clamp, Rounding};
pub use builder::{Builder, Term};
pub use error::{Error, OpError};
pub use graph::{Binding, Graph, NewNode, Node, NodeId, Operands, Output, Use, Value, Values};
pub use interpret::{evaluate_node, interpret, interpret_with};
pub use operator::{
    Attr, AttrValue, Attributes, Attrs, Backward, Call, Entry, Gradients, OnnxName, OperandRole, Operator, Registry,
    Role, RunBody, Signature, Tensors, Types,
};
pub use tensor::{Element, Tensor};
pub use types::{DType, Dim, ElemType, Granularity, Grid, Shape, Storage, TensorType, broadcast_shapes};

// Plumbing that qcc's other crates share.
#[doc(hidden)]
pub use {
    error::nearest_names,
    identity::OperatorKey,
    interpret::{SizedOperand, infer_node},
    residual::ResidualAdd,
    tensor::{check_memory, contiguous_strides, for_each_offset},
};
