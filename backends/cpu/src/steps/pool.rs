//! Max and average pools.

use std::collections::HashMap;

use qcc_ir::arithmetic::Store;
use qcc_ir::ops::{AvgPool, MaxPool};
use qcc_ir::{Clamp, NodeId};
use qcc_kernels::Scaling;
use qcc_kernels::reduce::{average_pool, max_pool};

use super::numbers::{self, decoder, encoder, factor, sums_fit};
use crate::context::Context;
use crate::step::Planned;

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    match cx.graph[id].op_as() {
        Some(op) => plan_max(cx, id, op),
        None => plan_average(cx, id, cx.graph[id].op_as()?),
    }
}

fn plan_max(cx: &Context<'_>, id: NodeId, op: &MaxPool) -> Option<Planned> {
    let x = cx.graph[id].operand(0)?;
    let geometry = op.window.geometry(&cx.shape(x), op.kernel).ok()?;
    let (window, storage, isa) = (numbers::window(&geometry)?, numbers::storage(&cx.graph.ty(x).elem)?, cx.isa);
    // A window that holds only padding gives the least of its type, which the kernel does not know for a narrow one.
    let sees_data = (0..window.output[0] * window.output[1]).all(|pixel| geometry.taps(pixel).next().is_some());
    sees_data.then(|| {
        Planned::from_fn("max pool", [x], move |io| {
            max_pool(isa, &window, geometry.channels, storage, io.inputs[0], io.outputs[0], io.pool);
        })
    })
}

fn plan_average(cx: &Context<'_>, id: NodeId, op: &AvgPool) -> Option<Planned> {
    let x = cx.graph[id].operand(0)?;
    let (elem, result) = (&cx.graph.ty(x).elem, &cx.graph[id].ty().elem);
    let geometry = op.window.geometry(&cx.shape(x), op.kernel).ok()?;
    let window = numbers::window(&geometry).filter(|window| sums_fit(elem, window.taps()))?;
    let mut by_count = HashMap::new();
    let factors = (0..window.output[0] * window.output[1]).map(|pixel| {
        let count = op.count(&geometry, pixel);
        *by_count.entry(count).or_insert_with(|| match elem.grid() {
            Some(grid) => factor(Store::for_mean(grid, count, result, cx.graph.rounding())),
            None => Some(1.0 / count.max(1) as f32),
        })
    });
    let factors: Vec<_> = factors.collect::<Option<_>>()?;
    let (read, encoder, isa) = (decoder(elem, 1.0)?, encoder(result, Scaling::Times(1.0), Clamp::NONE)?, cx.isa);
    Some(Planned::from_fn("average pool", [x], move |io| {
        average_pool(isa, &window, (io.inputs[0], read.storage, read.zero), &factors, &encoder, io.outputs[0], io.pool);
    }))
}
