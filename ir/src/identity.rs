//! Telling whether two operators compute the same thing.

use std::any::{Any, TypeId};
use std::collections::HashSet;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use crate::{Attr, Operator, Registry};

/// The types of qcc's own operators, whose attributes hold all their state.
static BUILT_IN: LazyLock<HashSet<TypeId>> = LazyLock::new(|| {
    let registry = Registry::default();
    registry.names().filter_map(|name| registry.create(name)).map(|op| type_of(&*op)).collect()
});

fn type_of(op: &dyn Operator) -> TypeId {
    (op as &dyn Any).type_id()
}

/// An operator as the key of a map. Equal keys compute the same function.
///
/// An operator from another crate may hold more than its attributes show, so it equals only itself, unless it has no fields.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct OperatorKey(pub Arc<dyn Operator>);

impl PartialEq for OperatorKey {
    fn eq(&self, other: &Self) -> bool {
        if Arc::ptr_eq(&self.0, &other.0) {
            return true;
        }
        let ours = &*self.0;
        let theirs = &*other.0;
        let shows_all_state = size_of_val(ours) == 0 || BUILT_IN.contains(&type_of(ours));
        shows_all_state
            && ours.bodies().is_empty()
            && type_of(ours) == type_of(theirs)
            && ours.name() == theirs.name()
            && ours.attrs() == theirs.attrs()
    }
}

impl Eq for OperatorKey {}

impl Hash for OperatorKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.name().hash(state);
        self.0.attrs().iter().for_each(|(_, attr)| hash_attr(attr, state));
    }
}

fn hash_attr(attr: &Attr, state: &mut impl Hasher) {
    match attr {
        Attr::Int(number) => number.hash(state),
        // Adding zero gives −0 the bits of 0, which it equals.
        Attr::Float(number) => (number + 0.0).to_bits().hash(state),
        Attr::Word(word) => word.hash(state),
        Attr::List(items) => items.iter().for_each(|item| hash_attr(item, state)),
        Attr::Grid(grid) => grid.hash(state),
    }
}
