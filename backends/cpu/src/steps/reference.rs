//! The step for a node that has no kernel.

use qcc_ir::{ElemType, Node, NodeId, OpError, Rounding, Tensor, evaluate_node};

use crate::context::Context;
use crate::step::{Io, Planned, Step};

pub(crate) const NAME: &str = "reference";

struct Evaluate {
    node: Node,
    operands: Vec<Option<Operand>>,
    rounding: Rounding,
}

enum Operand {
    Constant(Tensor),
    Read(ElemType, Vec<usize>),
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Planned {
    let (node, mut reads) = (&cx.graph[id], Vec::new());
    let mut operand = |value| match cx.constant(value) {
        Some(tensor) => Operand::Constant(tensor),
        None => {
            reads.push(value);
            Operand::Read(cx.graph.ty(value).elem.clone(), cx.shape(value))
        }
    };
    let operands = node.operands().iter().map(|slot| slot.map(&mut operand)).collect();
    Planned::new(NAME, Evaluate { node: node.clone(), operands, rounding: cx.graph.rounding() }, reads)
}

impl Step for Evaluate {
    fn run(&self, io: Io<'_, '_>) -> Result<(), OpError> {
        let mut inputs = io.inputs.iter();
        let mut tensor = |operand: &Operand| match operand {
            Operand::Constant(tensor) => Ok(tensor.clone()),
            Operand::Read(elem, shape) => Tensor::from_bytes(elem.clone(), shape, inputs.next().expect("one for each")),
        };
        let operands = self.operands.iter().map(|slot| slot.as_ref().map(&mut tensor).transpose());
        let operands = operands.collect::<Result<Vec<_>, _>>()?;
        let operands: Vec<_> = operands.iter().map(Option::as_ref).collect();
        let results = evaluate_node(&self.node, &operands, self.rounding).map_err(|error| error.cause().clone())?;
        for ((out, result), ty) in io.outputs.iter_mut().zip(results).zip(self.node.types()) {
            if result.bytes().len() != out.len() {
                return Err(OpError::mismatch("a result", ty.summary(), result.ty().summary()));
            }
            out.copy_from_slice(result.bytes());
        }
        Ok(())
    }
}
