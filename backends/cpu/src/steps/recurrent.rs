//! Recurrent layers: the IR's own step, around faster products.

use std::sync::Arc;

use qcc_ir::ops::{Cell, Recurrent};
use qcc_ir::{Clamp, ElemType, Grid, NodeId, Tensor};
use qcc_kernels::recurrent::{FloatRows, IntegerRows, read_row, write_row};
use qcc_kernels::{Isa, Scaling};

use super::numbers::{decoder, encoder};
use crate::context::Context;
use crate::step::{Bound, Io, Planned};
use crate::weights::Layout;

enum Rows {
    Float(FloatRows),
    Integer(IntegerRows),
}

impl Rows {
    fn new(weights: &Tensor, rows: std::ops::Range<usize>) -> Self {
        let depth = weights.shape()[1];
        let elements = rows.start * depth..rows.end * depth;
        let Some(grid) = weights.elem().grid() else {
            return Self::Float(FloatRows::new(&weights.to_f32()[elements], depth));
        };
        let steps: Vec<_> = weights.centered()[elements].iter().map(|&steps| steps as i16).collect();
        Self::Integer(IntegerRows::new(&steps, rows.map(|row| grid.channel(row).0).collect()))
    }

    fn times(&self, isa: Isa, state: &[f32], grid: Option<&Grid>, codes: &mut [i16], out: &mut [f32]) {
        match self {
            Self::Float(rows) => rows.times(isa, state, out),
            Self::Integer(rows) => {
                let scale = Recurrent::quantize_state(state, grid, codes);
                rows.times(isa, codes, scale, out);
            }
        }
    }
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = &cx.graph[id];
    let op = node.op_as::<Recurrent>().filter(|_| node.operand(Recurrent::LENGTHS).is_none())?.clone();
    let size = cx.row_len(id.value())?;
    let width = op.cell.gate_count() * size;
    // This cell multiplies the candidate's rows by another vector than the gates'.
    let split = if op.cell == Cell::Gru { 2 * size } else { width };
    let weights = cx.packed(&[node.operand(Recurrent::WEIGHTS)?], Layout::Recurrent { split }, |weights| {
        let parts = [0..split, split..width].into_iter().filter(|rows| !rows.is_empty());
        parts.map(|rows| Rows::new(&weights[0], rows)).collect::<Vec<_>>()
    })?;
    let setting =
        |index| node.operand(index).map_or(Some(Vec::new()), |value| Some(cx.constant(value)?.to_f32().into()));
    let (bias, peepholes) = (setting(Recurrent::CANDIDATE_BIAS)?, setting(Recurrent::PEEPHOLES)?);

    let step_of = |elem: &ElemType| elem.grid().map_or(1.0, Grid::scale);
    let (mut reads, mut readers) = (Vec::new(), [None; 3]);
    for (reader, index) in readers.iter_mut().zip([Recurrent::GATES, Recurrent::FIRST_HIDDEN, Recurrent::FIRST_CELL]) {
        if let Some(value) = node.operand(index) {
            let elem = &cx.graph.ty(value).elem;
            *reader = Some((reads.len(), decoder(elem, step_of(elem))?));
            reads.push(value);
        }
    }
    let writers = node.types().iter().map(|ty| encoder(&ty.elem, Scaling::Over(step_of(&ty.elem)), Clamp::NONE));
    let (writers, grid, isa) = (writers.collect::<Option<Vec<_>>>()?, node.ty().elem.grid().cloned(), cx.isa);
    let name = if matches!(weights[0], Rows::Integer(_)) { "recurrent, integer products" } else { "recurrent" };

    let run = Arc::new(move |io: Io<'_, '_>, [time, batch]: [usize; 2]| {
        let (floats, codes) =
            io.workspace.slice::<f32>(2 * width + 2 * size + size.div_ceil(2)).split_at_mut(2 * (width + size));
        let (rows, states) = floats.split_at_mut(2 * width);
        let ((gates, work), (hidden, cell)) = (rows.split_at_mut(width), states.split_at_mut(size));
        let read = |which: usize, row: usize, out: &mut [f32]| match &readers[which] {
            Some((input, decoder)) => read_row(decoder, io.inputs[*input], row * out.len(), out),
            None => out.fill(0.0),
        };
        let mut product = |state: &[f32], first_row: usize, out: &mut [f32]| {
            weights[first_row / split].times(isa, state, grid.as_ref(), bytemuck::cast_slice_mut(codes), out);
        };
        for row in 0..batch {
            read(1, row, hidden);
            read(2, row, cell);
            for step in 0..time {
                let at = (if op.reverse { time - 1 - step } else { step }) * batch + row;
                read(0, at, gates);
                op.step([gates, &bias, &peepholes], [hidden, cell], work, &mut product);
                write_row(isa, &writers[0], hidden, io.outputs[0], at * size);
            }
            for ((state, writer), out) in [&*hidden, &*cell].into_iter().zip(&writers[1..]).zip(&mut io.outputs[1..]) {
                write_row(isa, writer, state, out, row * size);
            }
        }
    });
    cx.planned(id, reads, move |sizes| {
        let [time, batch, _] = sizes.shape(id.value())[..] else { return None };
        let run = run.clone();
        Some(Bound::from_fn(name, move |io| run(io, [time, batch])).macs(time * batch * width * size))
    })
}
