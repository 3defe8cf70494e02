//! Gives each result a buffer, once for all sizes. Values that are never alive together share one.

use std::collections::BTreeSet;

use qcc_ir::TensorType;

/// Stands for every free size. It only has to tell large tensors from small ones.
const TYPICAL_SIZE: usize = 256;

#[derive(Default)]
pub(super) struct Buffers {
    /// The typical size of the largest value that each has held.
    sizes: Vec<usize>,
    /// Each free buffer's size and number.
    free: BTreeSet<(usize, usize)>,
}

impl Buffers {
    pub fn count(&self) -> usize {
        self.sizes.len()
    }

    /// A buffer that no earlier value had.
    pub fn take_new(&mut self) -> usize {
        self.sizes.push(0);
        self.sizes.len() - 1
    }

    /// The smallest free buffer that fits, or else the largest, which grows.
    pub fn take(&mut self, ty: &TensorType) -> usize {
        let sizes = ty.shape.iter().map(|dim| dim.value(|_| TYPICAL_SIZE).unwrap_or(TYPICAL_SIZE));
        let size = sizes.fold(ty.elem.dtype().size(), usize::saturating_mul);
        let found = self.free.range((size, 0)..).next().or(self.free.last()).copied();
        let buffer = match found {
            Some(found) => self.free.take(&found).map_or(0, |(_, buffer)| buffer),
            None => self.take_new(),
        };
        self.sizes[buffer] = self.sizes[buffer].max(size);
        buffer
    }

    pub fn give_back(&mut self, buffer: usize) {
        self.free.insert((self.sizes[buffer], buffer));
    }
}

#[cfg(test)]
mod tests {
    use qcc_ir::{DType, Dim};

    use super::*;

    #[test]
    fn a_small_value_leaves_the_large_buffer_free() {
        let rows = |width: usize| TensorType::new(DType::F32, [Dim::symbol("rows"), width.into()]);
        let mut buffers = Buffers::default();
        let [large, small] = [rows(1536), rows(384)].map(|ty| buffers.take(&ty));
        buffers.give_back(large);
        buffers.give_back(small);
        assert_eq!([rows(100), rows(2000)].map(|ty| buffers.take(&ty)), [small, large]);
        assert_eq!(buffers.count(), 2);
    }
}
