//! Packed weights, shared between the programs that one model has for different input shapes.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use qcc_ir::{OperatorKey, Tensor, TensorType};
use qcc_kernels::Window;
use qcc_kernels::int::{Codes, SizeClass};

/// Remembers packed weights for as long as some program uses them.
#[derive(Debug, Default)]
pub(crate) struct WeightCache(Mutex<HashMap<Key, Entry>>);

/// The kernel that weights are packed for, with all that the packing depends on apart from the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Layout {
    FloatConv {
        groups: usize,
        is_depthwise: bool,
    },
    FloatConvTranspose {
        groups: usize,
        window: Window,
    },
    FloatMatMul {
        transpose_b: bool,
    },
    Compressed {
        transpose_b: bool,
    },
    Blocks,
    Integer {
        class: SizeClass,
        codes: Codes,
        groups: usize,
        outputs_last: bool,
        stride: [usize; 2],
        dilation: [usize; 2],
    },
    PerRow {
        class: SizeClass,
    },
    Recurrent {
        split: usize,
    },
}

/// One of the values that weights are computed from.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Stored { ty: TensorType, address: usize },
    Computed { ty: TensorType, op: OperatorKey, result: usize },
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Key {
    packed_type: TypeId,
    layout: Layout,
    origins: Vec<Origin>,
}

#[derive(Debug)]
struct Entry {
    /// Keeps the addresses from being used for other tensors.
    _sources: Vec<Tensor>,
    packed: Weak<dyn Any + Send + Sync>,
}

impl WeightCache {
    fn entries(&self) -> MutexGuard<'_, HashMap<Key, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What `pack` gives, which must depend only on `layout` and `origins`. `sources` are the stored ones' tensors.
    pub fn get_or_pack<T: Any + Send + Sync>(
        &self,
        sources: Vec<Tensor>,
        origins: Vec<Origin>,
        layout: Layout,
        pack: impl FnOnce() -> Option<T>,
    ) -> Option<Arc<T>> {
        let key = Key { packed_type: TypeId::of::<T>(), layout, origins };
        if let Some(packed) = self.entries().get(&key).and_then(|entry| entry.packed.upgrade()) {
            return packed.downcast().ok();
        }
        let packed = Arc::new(pack()?);
        self.entries().insert(key, Entry { _sources: sources, packed: Arc::<T>::downgrade(&packed) });
        Some(packed)
    }

    /// Lets go of the tensors of programs that have been dropped.
    pub fn forget_unused(&self) {
        self.entries().retain(|_, entry| entry.packed.strong_count() > 0);
    }
}
