//! Neighbouring convolutions and pools on large images, as one step.

use std::sync::Arc;

use qcc_ir::ops::{Conv, MaxPool};
use qcc_ir::{Dim, NodeId, Value};
use qcc_kernels::chain::{Band, Chain, Link};
use smallvec::SmallVec;

use super::numbers;
use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Io, Planned, Work};

/// With more inputs, a whole window's products take so long that memory keeps up.
const FEW_INPUTS: usize = 4;

/// A step that a chain takes, over images of a fixed size.
struct Member {
    planned: Planned,
    link: Link,
}

/// How the step for `id` would be part of a chain.
fn link(cx: &Context<'_>, id: NodeId, planned: &Planned) -> Option<Link> {
    let node = &cx.graph[planned.shown_as.unwrap_or(id)];
    let data = node.operand(0).filter(|_| planned.takes_bands)?;
    let sizes = cx.graph.ty(data).shape.iter().skip(1).map(Dim::fixed);
    let image: Vec<_> = [Some(1)].into_iter().chain(sizes).collect::<Option<_>>()?;
    let geometry = if let Some(conv) = node.op_as::<Conv>() {
        let weights = cx.fixed_shape(node.operand(1)?)?;
        let (geometry, inputs) = (conv.geometry(&image, &weights).ok()?, *weights.last()?);
        let taps = weights[1..].iter().product::<usize>() / inputs;
        let is_light = if conv.groups > 1 { inputs == 1 } else { taps == 1 || (inputs <= FEW_INPUTS && taps <= 9) };
        is_light.then_some(geometry)?
    } else {
        let pool = node.op_as::<MaxPool>()?;
        pool.window.geometry(&image, pool.kernel).ok()?
    };
    let pixel_bytes = |value: Value| Some(cx.row_len(value)? * cx.graph.ty(value).elem.dtype().size());
    let is_unbroadcast = cx.graph[id].ty().shape.iter().skip(1).eq(node.ty().shape.iter().skip(1));
    let link =
        Link { window: numbers::window(&geometry)?, pixel_bytes: [pixel_bytes(data)?, pixel_bytes(id.value())?] };
    (is_unbroadcast && link.takes_bands()).then_some(link)
}

/// The member that makes the data of `next`, if nothing else reads that and it is large.
fn before(cx: &Context<'_>, next: &Member, offer: fn(&Context<'_>, NodeId) -> Option<Planned>) -> Option<Member> {
    let data = next.planned.reads[0];
    let is_worth_it = next.link.has_large_input() && cx.graph.only_use(data).is_some() && !cx.is_constant(data);
    // Planning a branch or a loop takes long, and it is no member.
    let planned = (is_worth_it && cx.graph[data.node()].op().bodies().is_empty()).then(|| offer(cx, data.node()))??;
    // An add that may broadcast in some run is checked only at the end of a step.
    let is_certain = |&value: &Value| {
        let [own, whole] = [value, data].map(|value| &cx.graph.ty(value).shape);
        own.len() == whole.len() && own.iter().zip(whole.iter()).all(|(own, whole)| own.must_equal(whole))
    };
    let link = link(cx, data.node(), &planned).filter(|_| planned.unbroadcast.iter().all(is_certain))?;
    Some(Member { planned, link })
}

/// The step for the chain that ends in `last`, the step for `id`, or else `last` itself. `offer` plans the others.
pub(crate) fn plan(
    cx: &Context<'_>,
    id: NodeId,
    last: Planned,
    offer: fn(&Context<'_>, NodeId) -> Option<Planned>,
) -> Option<Planned> {
    let Some(link) = link(cx, id, &last) else { return Some(last) };
    let mut members = vec![Member { planned: last, link }];
    while members.len() < Chain::MOST_LINKS
        && let Some(member) = before(cx, &members[0], offer)
    {
        members.insert(0, member);
    }
    if members.len() == 1 {
        return members.pop().map(|only| only.planned);
    }
    let others = members.iter().flat_map(|member| &member.planned.reads[1..]);
    let reads: Vec<_> = members[0].planned.reads[..1].iter().chain(others).copied().collect();
    let last = &members[members.len() - 1].planned;
    let (shown_as, suffix, unbroadcast) = (last.shown_as, last.suffix, last.unbroadcast.clone());
    let chain = Arc::new(Chain::new(members.iter().map(|member| member.link).collect()));
    let bind = move |sizes: &Sizes<'_>| {
        let (mut steps, mut names, mut macs, mut first_read) = (Vec::new(), Vec::new(), 0, 1);
        for Member { planned, .. } in &members {
            let bound = match &planned.work {
                Work::Bound(bound) => bound.clone(),
                Work::Open(bind) => bind(sizes)?,
                Work::OnTensors { .. } => return None,
            };
            steps.push((bound.windowed?, first_read..first_read + planned.reads.len() - 1));
            names.push(bound.kernel);
            (macs, first_read) = (macs + bound.macs, first_read + planned.reads.len() - 1);
        }
        let chain = chain.clone();
        let step = Bound::from_fn(format!("chain of {}", names.join("; ")), move |io| {
            let compute = |Band { link, window, first_pixel, input, out, pool, workspace }: Band<'_>| {
                let (step, reads) = &steps[link];
                let others = io.inputs[reads.clone()].iter().copied();
                let inputs: SmallVec<[_; 3]> = [input].into_iter().chain(others).collect();
                step(&window, first_pixel, Io { inputs: &inputs, outputs: &mut [out], workspace, pool });
            };
            chain.run(io.inputs[0], io.outputs[0], io.workspace, io.pool, &compute);
        });
        Some(Bound { macs, ..step })
    };
    Some(Planned { shown_as, suffix, unbroadcast, ..cx.planned(id, reads, bind)? })
}
