//! What keeps the stored constants of a model with small weights small.

use std::collections::HashMap;

use crate::ops::BlockMatMul;
use crate::{DType, ElemType, Granularity, Graph, Grid, Storage, Tensor};

/// A smaller constant saves too little by being shared.
const LEAST_SHARED: usize = 1024;

/// So many of a constant's first bytes find the one that it may equal.
const KEY_BYTES: usize = 256;

fn is_in_blocks(grid: &Grid) -> bool {
    matches!(grid.granularity(), Granularity::Block { .. })
}

/// Whether the graph has a grid or a product in blocks.
pub(super) fn has_blocks(graph: &Graph) -> bool {
    graph
        .order()
        .into_iter()
        .map(|id| &graph[id])
        .any(|node| node.is::<BlockMatMul>() || node.types().iter().any(|ty| ty.elem.grid().is_some_and(is_in_blocks)))
}

/// The scales or zero points of a grid in blocks, in a smaller type that holds them exactly, and that type's name.
pub(super) fn narrowed(grid: &Grid, values: &Tensor) -> Option<(Tensor, String)> {
    if !is_in_blocks(grid) {
        return None;
    }
    if values.dtype() == DType::F32 {
        let halves = values.converted(DType::F16).ok().filter(|halves| halves.to_f32() == values.to_f32())?;
        return Some((halves, DType::F16.to_string()));
    }
    let codes = Tensor::from_i64(codes_of(grid.storage())?, values.shape(), &values.to_i64()).ok()?;
    Some((codes, grid.storage().to_string()))
}

/// The type whose values are the integers of `storage`.
pub(super) fn codes_of(storage: Storage) -> Option<ElemType> {
    Grid::per_tensor(storage, 1.0, 0).ok().map(Into::into)
}

/// Finds the constants that a file would hold twice, as it would a table that is also a layer's weights.
#[derive(Default)]
pub(super) struct Twins(HashMap<Key, usize>);

#[derive(PartialEq, Eq, Hash)]
struct Key {
    dtype: DType,
    storage: Option<Storage>,
    len: usize,
    first_bytes: Vec<u8>,
}

impl Key {
    fn of(tensor: &Tensor) -> Self {
        let first_bytes = tensor.bytes().iter().take(KEY_BYTES).copied().collect();
        Self { dtype: tensor.dtype(), storage: tensor.elem().grid().map(Grid::storage), len: tensor.len(), first_bytes }
    }
}

impl Twins {
    /// The number that `tensor` gets: that of one of `stored` with the same bytes, or else the next.
    ///
    /// Only pairs are made, so that no file describes a model far larger than itself.
    pub fn number(&mut self, stored: &[Tensor], tensor: &Tensor) -> usize {
        if tensor.len() < LEAST_SHARED {
            return stored.len();
        }
        let key = Key::of(tensor);
        let is_equal = |&number: &usize| {
            stored.get(number).is_some_and(|other| key == Key::of(other) && other.bytes() == tensor.bytes())
        };
        if let Some(number) = self.0.remove(&key).filter(is_equal) {
            return number;
        }
        self.0.insert(key, stored.len());
        stored.len()
    }
}
