//! How each operator of the IR is written, and which ones can be.

mod attention;
mod binary;
mod concat;
mod conversions;
mod cumulative;
mod indexing;
mod movement;
mod pool;
mod product;
mod reduce;
mod resize;
mod rows;
mod unary;
mod window;

use qcc_ir::{DType, Graph, NodeId, OpError, ops};

use super::fusion::Access;
use super::index::Index;
use super::writer::Writer;

/// Kernels count in 32 bits, with room left for a block that reaches past the end.
const MOST_ELEMENTS: usize = 1 << 30;

/// An operator of which any one result element can be computed alone, and cheaply.
pub(super) trait Pointwise {
    /// An expression for the result's element at `at`, in its working type.
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError>;

    /// Refuses the forms that are not written.
    fn check(&self, _graph: &Graph, _node: NodeId) -> Result<(), String> {
        Ok(())
    }
}

/// An operator that decides how its kernel is laid out.
pub(super) trait Anchor {
    /// Writes the group's kernels, passing each result element through [`Writer::epilogue`].
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError>;

    /// How the kernel reads an operand. Never [`Access::Aligned`].
    fn access(&self, _graph: &Graph, _node: NodeId, _slot: usize) -> Access {
        Access::Repeated
    }

    fn has_epilogue(&self) -> bool {
        true
    }

    /// Refuses the forms that are not written.
    fn check(&self, _graph: &Graph, _node: NodeId) -> Result<(), String> {
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(super) enum Form<'a> {
    /// Its result is known when compiling.
    Known,
    /// Reads each operand that is as large as its result at the result's own position.
    Elementwise(&'a dyn Pointwise),
    /// Reads its operand at other positions.
    Movement(&'a dyn Pointwise),
    Anchor(&'a dyn Anchor),
}

pub(super) fn form(graph: &Graph, node: NodeId) -> Option<Form<'_>> {
    macro_rules! find {
        ($form:ident: $($operator:ident),*) => {
            $(if let Some(op) = graph[node].op_as::<ops::$operator>() {
                return Some(Form::$form(op));
            })*
        };
    }
    if graph.known(node.value()).is_some() {
        return Some(Form::Known);
    }
    find!(Elementwise: BatchNorm, Binary, Cast, Clip, Dequantize, FakeQuant, Quantize, Reinterpret, Requantize);
    find!(Elementwise: Reshape, Unary, Where);
    find!(Movement: Expand, Gather, GatherElements, GatherNd, Pad, Slice, Transpose);
    find!(Anchor: Conv, ConvTranspose, ConvWeightGradient, DynamicMatMul, MatMul);
    find!(Anchor: ArgExtreme, Attention, Cumulative, LayerNorm, QuantizeRows, Reduce, Softmax);
    find!(Anchor: AvgPool, Concat, MaxPool, Resize, Scatter);
    None
}

/// Whether there is a kernel for `node` and, if not, why.
pub(crate) fn supports(graph: &Graph, node: NodeId) -> Result<(), String> {
    let name = graph[node].op().name();
    let form = form(graph, node).ok_or_else(|| format!("there is no CUDA kernel for `{name}`"))?;
    if qcc_ir::fixed_point::has_own_formula(graph, node) {
        return Err(format!("there is no CUDA kernel for `{name}` under fixed-point rounding"));
    }
    let types = || graph[node].present_operands().chain(graph.results(node)).map(|value| graph.ty(value));
    for ty in types() {
        match ty.element_count() {
            None => return Err(format!("the shape {} is found only when the model runs", ty.shape_text())),
            Some(count) if count > MOST_ELEMENTS => return Err(format!("{} has over 2^30 elements", ty.shape_text())),
            Some(_) => {}
        }
    }
    let is_concat = graph[node].is::<ops::Concat>();
    if matches!(form, Form::Known) || graph[node].is::<ops::Reshape>() || graph[node].ty().element_count() == Some(0) {
        return Ok(());
    }
    if !is_concat && graph[node].operand(0).is_some_and(|x| graph.ty(x).element_count() == Some(0)) {
        return Err(format!("there is no CUDA kernel for `{name}` of an empty tensor"));
    }
    let only_moves = matches!(form, Form::Movement(_))
        || is_concat
        || graph[node].is::<ops::Cast>()
        || graph[node].is::<ops::Where>();
    if let Some(ty) = types().find(|ty| !only_moves && matches!(ty.elem.dtype(), DType::F64 | DType::U64)) {
        return Err(format!("there is no CUDA kernel for `{name}` on {}", ty.elem));
    }
    match form {
        Form::Known => Ok(()),
        Form::Elementwise(op) | Form::Movement(op) => op.check(graph, node),
        Form::Anchor(op) => op.check(graph, node),
    }
}

/// A shape as the counts before, along and after `axis`.
fn split_at_axis(shape: &[usize], axis: usize) -> [usize; 3] {
    [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
}

/// Refuses a node whose first operand holds plain integers.
fn refuse_plain_integers(graph: &Graph, node: NodeId) -> Result<(), String> {
    match graph[node].operand(0).map(|x| &graph.ty(x).elem) {
        Some(elem) if !elem.is_float() && !elem.is_quantized() => {
            Err(format!("there is no CUDA kernel for `{}` on {elem}", graph[node].op().name()))
        }
        _ => Ok(()),
    }
}
