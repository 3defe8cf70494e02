//! Packed weights, shared between the programs that one model has for different input shapes.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use qcc_ir::Tensor;

/// Remembers packed weights for as long as some program uses them.
#[derive(Debug, Default)]
pub(crate) struct WeightCache(Mutex<HashMap<Key, Entry>>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct Key {
    packed_type: TypeId,
    layout: String,
    addresses: Vec<usize>,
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

    /// What `pack` gives, which must depend only on `layout` and the bytes of `sources`.
    pub fn get_or_pack<T: Any + Send + Sync>(
        &self,
        sources: Vec<Tensor>,
        layout: String,
        pack: impl FnOnce() -> Option<T>,
    ) -> Option<Arc<T>> {
        let addresses = sources.iter().map(|tensor| tensor.bytes().as_ptr().addr()).collect();
        let key = Key { packed_type: TypeId::of::<T>(), layout, addresses };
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
