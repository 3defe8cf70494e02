//! What a loop keeps of each step.

use crate::limits::MAX_ELEMENTS;
use crate::{Dim, OpError, Tensor, TensorType};

/// The values that one output takes, along a new first axis.
pub(super) struct Collected<'a> {
    ty: &'a TensorType,
    /// That of the first step, once it has run.
    shape: Option<Vec<usize>>,
    steps: usize,
    bytes: Vec<u8>,
}

impl<'a> Collected<'a> {
    pub fn new(ty: &'a TensorType) -> Self {
        Self { ty, shape: None, steps: 0, bytes: Vec::new() }
    }

    pub fn push(&mut self, tensor: &Tensor) -> Result<(), OpError> {
        let first = self.shape.get_or_insert_with(|| tensor.shape().to_vec());
        if first != tensor.shape() {
            let what = format!("the shape of a collected value in step {}", self.steps);
            return Err(OpError::mismatch(what, format!("{first:?}"), format!("{:?}", tensor.shape())));
        }
        self.steps += 1;
        if self.steps.saturating_mul(tensor.len()) > MAX_ELEMENTS {
            return Err(OpError::TooLarge { shape: format!("of {} steps of {first:?}", self.steps) });
        }
        let bytes = self.bytes.len() + tensor.bytes().len();
        self.bytes.try_reserve(tensor.bytes().len()).map_err(|_| OpError::OutOfMemory { bytes })?;
        self.bytes.extend_from_slice(tensor.bytes());
        Ok(())
    }

    pub fn finish(self) -> Result<Tensor, OpError> {
        let each = self.shape.unwrap_or_else(|| self.ty.shape.iter().map(|dim| dim.fixed().unwrap_or(0)).collect());
        Tensor::from_bytes(self.ty.elem.clone(), &[&[self.steps], &each[..]].concat(), &self.bytes)
    }
}

/// The most steps that calibration sees of one loop in one sample. More would hardly move a range.
const MAX_WATCHED_STEPS: usize = 256;

/// The values that one output takes, as calibration wants them: joined along the first axis, like a larger batch.
///
/// Of a long loop, evenly spaced steps are kept. Where their shapes differ, only the rank and the last axis survive.
pub(super) struct Watched<'a> {
    ty: &'a TensorType,
    kept: Vec<Tensor>,
    steps: usize,
    stride: usize,
}

/// What calibration sees of a value of type `ty` whose body did not run.
pub(crate) fn empty_watch(ty: &TensorType) -> Result<Tensor, OpError> {
    let others = ty.shape.iter().skip(1).map(|dim| dim.fixed().unwrap_or(1));
    Tensor::zeros(ty.elem.clone(), &[0].into_iter().chain(others).collect::<Vec<_>>())
}

impl<'a> Watched<'a> {
    pub fn result_type(ty: &TensorType) -> TensorType {
        let others = ty.shape.get(1..).unwrap_or_default();
        let are_fixed = others.iter().all(|dim| dim.fixed().is_some());
        let dim = |(axis, dim): (usize, &Dim)| match dim.fixed() {
            Some(size) if are_fixed || axis + 1 == others.len() => size.into(),
            _ => Dim::UNKNOWN,
        };
        ty.with_shape([Dim::UNKNOWN].into_iter().chain(others.iter().enumerate().map(dim)))
    }

    pub fn new(ty: &'a TensorType) -> Self {
        Self { ty, kept: Vec::new(), steps: 0, stride: 1 }
    }

    pub fn push(&mut self, tensor: &Tensor) {
        if tensor.is_empty() {
            return;
        }
        if self.steps.is_multiple_of(self.stride) {
            self.kept.push(tensor.clone());
        }
        self.steps += 1;
        if self.kept.len() > MAX_WATCHED_STEPS {
            self.kept = std::mem::take(&mut self.kept).into_iter().step_by(2).collect();
            self.stride *= 2;
        }
    }

    pub fn finish(self) -> Result<Tensor, OpError> {
        let Some(first) = self.kept.first() else { return empty_watch(self.ty) };
        let mut others = first.shape().get(1..).unwrap_or_default().to_vec();
        if self.kept.iter().any(|tensor| tensor.shape().get(1..).unwrap_or_default() != others) {
            let last = first.shape().last().filter(|&last| self.kept.iter().all(|x| x.shape().last() == Some(last)));
            others.fill(1);
            others[first.rank() - 2] = last.copied().unwrap_or(1);
        }
        let row: usize = others.iter().product();
        let as_rows = |tensor: &Tensor| tensor.reshaped(&[&[tensor.len() / row], &others[..]].concat());
        let parts: Vec<_> = self.kept.iter().map(as_rows).collect::<Result<_, _>>()?;
        Tensor::concat(&parts.iter().collect::<Vec<_>>(), 0)
    }
}
