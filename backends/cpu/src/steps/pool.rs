//! Max and average pools.

use std::collections::HashMap;

use qcc_ir::arithmetic::Store;
use qcc_ir::ops::{AvgPool, MaxPool};
use qcc_ir::{Clamp, NodeId};
use qcc_kernels::Scaling;
use qcc_kernels::reduce::{average_pool, max_pool};

use super::numbers::{self, decoder, encoder, factor, sums_fit};
use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Planned};

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let x = cx.graph[id].operand(0).filter(|_| cx.graph[id].is::<MaxPool>() || cx.graph[id].is::<AvgPool>())?;
    let planned = cx.planned(id, [x], move |sizes| match sizes.graph[id].op_as() {
        Some(op) => bind_max(sizes, id, op),
        None => bind_average(sizes, id, sizes.graph[id].op_as()?),
    });
    planned.map(Planned::taking_bands)
}

fn bind_max(cx: &Sizes<'_>, id: NodeId, op: &MaxPool) -> Option<Bound> {
    let x = cx.graph[id].operand(0)?;
    let geometry = op.window.geometry(&cx.shape(x), op.kernel).ok()?;
    let (window, storage, isa) = (numbers::window(&geometry)?, numbers::storage(&cx.graph.ty(x).elem)?, cx.isa);
    // A window that holds only padding gives the least of its type, which the kernel does not know for a narrow one.
    let [height, width] = window.output;
    let sees_data =
        (0..height).map(|row| row * width).chain(0..width).all(|pixel| geometry.taps(pixel).next().is_some());
    sees_data.then(|| {
        Bound::windowed("max pool", window, move |window, _, io| {
            max_pool(isa, window, geometry.channels, storage, io.inputs[0], io.outputs[0], io.pool);
        })
    })
}

fn bind_average(cx: &Sizes<'_>, id: NodeId, op: &AvgPool) -> Option<Bound> {
    let x = cx.graph[id].operand(0)?;
    let (elem, result) = (&cx.graph.ty(x).elem, &cx.graph[id].ty().elem);
    let geometry = op.window.geometry(&cx.shape(x), op.kernel).ok()?;
    let window = numbers::window(&geometry).filter(|window| sums_fit(elem, window.taps()))?;
    let mut by_count = HashMap::new();
    let mut factor_at = |pixel: usize| {
        let count = op.count(&geometry, pixel);
        *by_count.entry(count).or_insert_with(|| match elem.grid() {
            Some(grid) => factor(Store::for_mean(grid, count, result, cx.graph.rounding())),
            None => Some(1.0 / count.max(1) as f32),
        })
    };
    let ([height, width], mut factors) = (window.output, Vec::new());
    for first in (0..height).map(|row| row * width) {
        // Rows that start with equally many taps are alike throughout.
        let count = op.count(&geometry, first);
        if first > 0 && count > 0 && count == op.count(&geometry, first - width) {
            factors.extend_from_within(first - width..);
        } else {
            factors.extend((first..first + width).map(&mut factor_at).collect::<Option<Vec<_>>>()?);
        }
    }
    let (read, encoder, isa) = (decoder(elem, 1.0)?, encoder(result, Scaling::Times(1.0), Clamp::NONE)?, cx.isa);
    Some(Bound::from_fn("average pool", move |io| {
        average_pool(isa, &window, (io.inputs[0], read.storage, read.zero), &factors, &encoder, io.outputs[0], io.pool);
    }))
}
