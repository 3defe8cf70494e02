//! Finding operators by name.

use std::sync::Arc;

use indexmap::IndexMap;

use crate::Operator;

type Factory = Arc<dyn Fn() -> Box<dyn Operator> + Send + Sync>;

/// The operators that the parser knows. The default holds qcc's own.
#[derive(Clone)]
pub struct Registry {
    factories: IndexMap<&'static str, Factory>,
}

impl Registry {
    /// Adds an operator under its name. `prototype` holds the default of each attribute.
    pub fn register(&mut self, prototype: impl Operator + Clone) -> &mut Self {
        self.factories.insert(prototype.name(), Arc::new(move || Box::new(prototype.clone())));
        self
    }

    /// The operator called `name`, with default attributes.
    pub fn create(&self, name: &str) -> Option<Box<dyn Operator>> {
        self.factories.get(name).map(|factory| factory())
    }

    /// The names of all the operators.
    pub fn names(&self) -> impl Iterator<Item = &'static str> + '_ {
        self.factories.keys().copied()
    }
}

impl Default for Registry {
    fn default() -> Self {
        let mut registry = Self { factories: IndexMap::new() };
        crate::ops::register(&mut registry);
        registry
    }
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.names()).finish()
    }
}
