//! Branches and loops. Each body is planned once, and the operator says when it runs.

use std::sync::Arc;

use qcc_backend::{Error, StepProfile};
use qcc_ir::{Node, NodeId, OpError, Tensor};

use crate::context::Context;
use crate::executor::Frame;
use crate::step::{Planned, Resources, TensorStep};

struct Drive {
    node: Arc<Node>,
    bodies: Vec<Frame>,
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let bodies = cx.graph[id].op().bodies();
    if bodies.is_empty() {
        return None;
    }
    let plans: Vec<_> = bodies.iter().map(|body| cx.inner_plan(body.clone()).ok()).collect::<Option<_>>()?;
    let node = Arc::new(cx.graph[id].clone());
    let start = move || Drive { node: node.clone(), bodies: plans.iter().cloned().map(Frame::new).collect() };
    Some(Planned::on_tensors("bodies", cx.graph[id].present_operands(), start))
}

impl TensorStep for Drive {
    fn run(&mut self, reads: &[Tensor], resources: &mut Resources) -> Result<Vec<Tensor>, Error> {
        let mut reads = reads.iter();
        let operands: Vec<_> = self.node.operands().iter().map(|slot| slot.and_then(|_| reads.next())).collect();
        // A body's own error names the node at fault.
        let mut fault = None;
        let first_row = resources.profile.as_ref().map_or(0, Vec::len);
        let results = self.node.op().drive(&operands, &mut |index, inputs| {
            let outputs = self.bodies[index].run(inputs, resources);
            if let Some(rows) = &mut resources.profile {
                let own = rows.split_off(first_row);
                rows.extend(StepProfile::summed(own));
            }
            outputs.map_err(|error| OpError::Invalid(fault.insert(error).to_string()))
        });
        results.map_err(|cause| fault.unwrap_or_else(|| cause.at(self.node.name()).into()))
    }
}
