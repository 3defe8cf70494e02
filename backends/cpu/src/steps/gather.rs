//! Copies that follow a list of places: gathers, scatters, and any other movement that strides cannot describe.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::{BinaryKind, Gather, GatherElements, GatherNd, Pad, PadMode, Resize, Scatter};
use qcc_ir::{DType, ElemType, NodeId, OpError, Value, for_each_offset};
use qcc_kernels::movement::gather;
use qcc_kernels::pool::Scratch;
use qcc_kernels::row_major_strides;

use super::numbers::plane;
use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Io, Planned, Step};

/// How indices name runs of a tensor's bytes.
enum Addressing {
    /// Each row of indices is a place in `axes`. `places_per_batch` rows belong to one slice of the batch axes.
    Slices { axes: Vec<usize>, places_per_batch: usize },
    /// Each index replaces the place of one element along an axis of `size`, whose neighbours are `stride` apart.
    Elements { shape: Vec<usize>, strides: Vec<isize>, size: usize, stride: usize },
}

/// Where the runs start that a step copies from or to.
struct Places {
    addressing: Addressing,
    indices: DType,
    /// The bytes at one place.
    run: usize,
    /// Worked out beforehand, if the indices are constant.
    constant: Option<Vec<usize>>,
}

impl Addressing {
    fn elements(data: &[usize], indices: Vec<usize>, axis: usize) -> Self {
        let mut strides = row_major_strides(data);
        let stride = std::mem::take(&mut strides[axis]) as usize;
        Self::Elements { shape: indices, strides, size: data[axis], stride }
    }

    fn indices_per_place(&self) -> usize {
        if let Self::Slices { axes, .. } = self { axes.len() } else { 1 }
    }

    fn find<T: Copy + Into<i64>>(&self, indices: &[T], run: usize, starts: &mut [usize]) -> Result<(), OpError> {
        match self {
            Self::Slices { axes, places_per_batch } => {
                for (place, (start, row)) in starts.iter_mut().zip(indices.chunks_exact(axes.len())).enumerate() {
                    let mut slice = place / places_per_batch;
                    for (&index, &size) in row.iter().zip(axes) {
                        slice = slice * size + Gather::position(index.into(), size)?;
                    }
                    *start = slice * run;
                }
            }
            Self::Elements { shape, strides, size, stride } => {
                let mut places = starts.iter_mut();
                for_each_offset(shape, 0, strides, |offset| *places.next().expect("one for each index") = offset);
                for (start, &index) in starts.iter_mut().zip(indices) {
                    *start = (*start + Gather::position(index.into(), *size)? * stride) * run;
                }
            }
        }
        Ok(())
    }
}

impl Places {
    fn new(sizes: &Sizes<'_>, addressing: Addressing, indices: Value, run: usize) -> Option<Self> {
        let dtype = sizes.graph.ty(indices).elem.dtype();
        let constant = match sizes.constant(indices) {
            Some(indices) => {
                let mut starts = vec![0; indices.len() / addressing.indices_per_place()];
                addressing.find(&indices.to_i64(), run, &mut starts).ok()?;
                Some(starts)
            }
            None if matches!(dtype, DType::I32 | DType::I64) => None,
            None => return None,
        };
        Some(Self { addressing, indices: dtype, run, constant })
    }

    fn starts<'a>(&'a self, indices: &[u8], workspace: &'a mut Scratch) -> Result<&'a [usize], OpError> {
        if let Some(starts) = &self.constant {
            return Ok(starts);
        }
        let starts = workspace.slice(indices.len() / self.indices.size() / self.addressing.indices_per_place());
        match self.indices {
            DType::I32 => self.addressing.find(cast_slice::<u8, i32>(indices), self.run, starts)?,
            _ => self.addressing.find(cast_slice::<u8, i64>(indices), self.run, starts)?,
        }
        Ok(starts)
    }
}

/// The addressing of `gather_nd`, and the elements at one place.
fn slices(sizes: &Sizes<'_>, [data, indices]: [Value; 2], batch_axes: usize) -> Option<(Addressing, usize)> {
    let (shape, index_shape) = (sizes.shape(data), sizes.shape(indices));
    let (&depth, places) = index_shape.split_last()?;
    let (axes, slice) = shape[batch_axes..].split_at(depth);
    let places_per_batch = places[batch_axes..].iter().product();
    Some((Addressing::Slices { axes: axes.to_vec(), places_per_batch }, slice.iter().product()))
}

struct Pick {
    places: Places,
    /// The bytes after which the places are used again.
    period: usize,
}

impl Step for Pick {
    fn run(&self, io: Io<'_, '_>) -> Result<(), OpError> {
        let starts = self.places.starts(io.inputs[1], io.workspace)?;
        gather(io.inputs[0], self.period, starts, self.places.run, io.outputs[0], io.pool);
        Ok(())
    }
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = &cx.graph[id];
    if !node.is::<Gather>() && !node.is::<GatherNd>() && !node.is::<GatherElements>() {
        return None;
    }
    let operands @ [data, indices] = [node.operand(0)?, node.operand(1)?];
    let size = node.ty().elem.dtype().size();
    cx.planned(id, operands, move |sizes| {
        let (node, shape) = (&sizes.graph[id], sizes.shape(data));
        let mut period = sizes.len(data);
        let (addressing, run) = if let Some(op) = node.op_as::<Gather>() {
            period = shape[op.axis..].iter().product();
            let axes = vec![shape[op.axis]];
            (Addressing::Slices { axes, places_per_batch: sizes.len(indices) }, period / shape[op.axis])
        } else if let Some(op) = node.op_as::<GatherElements>() {
            (Addressing::elements(&shape, sizes.shape(indices), op.axis), 1)
        } else {
            slices(sizes, operands, node.op_as::<GatherNd>()?.batch_axes)?
        };
        let places = Places::new(sizes, addressing, indices, run * size)?;
        Some(Bound::new("gather", Pick { places, period: period * size }))
    })
}

struct Put {
    places: Places,
    /// How floats combine with those that are there, if they do not replace them.
    combine: Option<BinaryKind>,
}

impl Step for Put {
    fn run(&self, io: Io<'_, '_>) -> Result<(), OpError> {
        let (out, run) = (&mut *io.outputs[0], self.places.run);
        out.copy_from_slice(io.inputs[0]);
        for (&start, update) in self.places.starts(io.inputs[1], io.workspace)?.iter().zip(io.inputs[2].chunks(run)) {
            let target = &mut out[start..start + run];
            match self.combine {
                Some(kind) => {
                    for (value, &update) in
                        cast_slice_mut::<u8, f32>(target).iter_mut().zip(cast_slice::<u8, f32>(update))
                    {
                        *value = kind.on_floats((*value).into(), update.into()) as f32;
                    }
                }
                None => target.copy_from_slice(update),
            }
        }
        Ok(())
    }
}

pub(crate) fn plan_scatter(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = &cx.graph[id];
    let &Scatter { axis, combine, .. } = node.op_as()?;
    if combine.is_some() && node.ty().elem != ElemType::F32 {
        return None;
    }
    let operands @ [data, indices] = [node.operand(0)?, node.operand(1)?];
    let size = node.ty().elem.dtype().size();
    cx.planned(id, node.present_operands(), move |sizes| {
        let (addressing, run) = match axis {
            Some(axis) => (Addressing::elements(&sizes.shape(data), sizes.shape(indices), axis), 1),
            None => slices(sizes, operands, 0)?,
        };
        Some(Bound::new("scatter", Put { places: Places::new(sizes, addressing, indices, run * size)?, combine }))
    })
}

/// For each axis, which of the operand's positions each of the result's copies.
type Sources = dyn Fn(&[usize], &[usize]) -> Option<Vec<Vec<usize>>> + Send + Sync;

/// Borders that repeat the data, and resizing that picks pixels.
pub(crate) fn plan_per_axis(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = &cx.graph[id];
    let sources: Arc<Sources> = match node.op_as::<Pad>() {
        Some(op) if op.mode == PadMode::Constant => return None,
        Some(op) => {
            let op = op.clone();
            Arc::new(move |from, to| padded_sources(&op, from, to))
        }
        None => {
            let op = node.op_as::<Resize>().filter(|op| op.picks_pixels())?.clone();
            Arc::new(move |from, to| Some(resized_sources(&op, from, to)))
        }
    };
    let (x, size) = (node.operand(0)?, node.ty().elem.dtype().size());
    cx.planned(id, [x], move |sizes| {
        let shape = sizes.shape(x);
        let sources = sources(&shape, &sizes.shape(id.value()))?;
        let moves = |axis: &usize| !sources[*axis].iter().copied().eq(0..shape[*axis]);
        let first = (0..shape.len()).find(moves).unwrap_or(0);
        let end = (0..shape.len()).rfind(moves).map_or(0, |last| last + 1);
        let [period, run] = [first, end].map(|axis| shape[axis..].iter().product::<usize>() * size);
        let mut starts = vec![0];
        for axis in first..end {
            let stride = shape[axis + 1..].iter().product::<usize>() * size;
            let mut finer = Vec::with_capacity(starts.len() * sources[axis].len());
            for start in starts {
                finer.extend(sources[axis].iter().map(|source| start + source * stride));
            }
            starts = finer;
        }
        Some(Bound::from_fn("gather", move |io| gather(io.inputs[0], period, &starts, run, io.outputs[0], io.pool)))
    })
}

fn padded_sources(op: &Pad, from: &[usize], to: &[usize]) -> Option<Vec<Vec<usize>>> {
    let along =
        |axis: usize| (0..to[axis] as i64).map(|at| op.mode.source(at - op.pads[axis][0], from[axis])).collect();
    (0..from.len()).map(along).collect()
}

fn resized_sources(op: &Resize, from: &[usize], to: &[usize]) -> Vec<Vec<usize>> {
    let mut sources: Vec<Vec<_>> = from.iter().map(|&size| (0..size).collect()).collect();
    for (sources, axis) in sources[1..from.len() - 1].iter_mut().zip(4 - from.len()..) {
        *sources = op.taps(axis, plane(from)[axis], plane(to)[axis]).iter().map(|taps| taps[0].0).collect();
    }
    sources
}
