//! The sizes of one run.

use std::ops::Deref;

use qcc_ir::{Dim, Tensor, TensorType, Value};

use crate::context::Context;

/// A value with more elements than this is data, even if a size depends on it.
pub(crate) const MAX_DECIDING_ELEMENTS: usize = 64;

/// What an executor knows of one value.
#[derive(Clone)]
pub(crate) struct Entry {
    pub ty: TensorType,
    /// 0 while a size is unknown.
    pub bytes: usize,
    /// The value itself, if it is a constant or may decide a size.
    pub known: Option<Tensor>,
}

impl Entry {
    pub fn new(ty: TensorType, known: Option<Tensor>) -> Self {
        Self { bytes: ty.element_count().unwrap_or(0) * ty.elem.dtype().size(), ty, known }
    }

    /// Whether either may stand for the other while sizes are worked out. Only a small operand's value can change.
    pub fn gives_the_same_sizes(&self, other: &Self) -> bool {
        let is_data = |known: &Tensor| known.len() > MAX_DECIDING_ELEMENTS;
        self.ty.shape == other.ty.shape && (self.known.as_ref().is_some_and(is_data) || self.known == other.known)
    }
}

/// What the code that binds a step may ask. Every value that the step touches has a fixed shape here.
pub(crate) struct Sizes<'a> {
    cx: Context<'a>,
    /// By [`Context::number`]. Without them, the graph's own types are fixed.
    entries: Option<&'a [Entry]>,
}

impl<'a> Deref for Sizes<'a> {
    type Target = Context<'a>;

    fn deref(&self) -> &Context<'a> {
        &self.cx
    }
}

impl<'a> Sizes<'a> {
    pub fn new(cx: Context<'a>, entries: &'a [Entry]) -> Self {
        Self { cx, entries: Some(entries) }
    }

    pub fn fixed(cx: Context<'a>) -> Self {
        Self { cx, entries: None }
    }

    pub fn ty(&self, value: Value) -> &'a TensorType {
        match self.entries {
            Some(entries) => &entries[self.number(value)].ty,
            None => self.cx.graph.ty(value),
        }
    }

    pub fn shape(&self, value: Value) -> Vec<usize> {
        self.ty(value).shape.iter().map(|dim| Dim::fixed(dim).unwrap_or(0)).collect()
    }

    pub fn len(&self, value: Value) -> usize {
        self.ty(value).element_count().unwrap_or(0)
    }

    /// The value of a constant, or of a small operand that decides a size.
    pub fn known(&self, value: Value) -> Option<&'a Tensor> {
        match self.entries {
            Some(entries) => entries[self.number(value)].known.as_ref(),
            None => self.cx.graph.known(value),
        }
    }
}
