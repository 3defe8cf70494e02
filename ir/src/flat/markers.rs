//! The operators that mark the edges of a body in the flat form.

use crate::ops::control::{LoopTypes, check_single, joined_types, step_count, types_from};
use crate::{
    Attributes, Call, DType, Dim, Entry, OpError, OperandRole, Operator, Role, Signature, TensorType, Tensors, Types,
    attributes, ensure,
};

fn cannot_run() -> Result<Tensors, OpError> {
    Err(OpError::Invalid("it marks the edge of a body, and cannot run until the graph is nested again".into()))
}

fn data_then_index(index: usize) -> OperandRole {
    if index == 0 { OperandRole::Data } else { OperandRole::Index }
}

/// Begins a body. Its result is the number of the step, which is 0 in a branch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BodyStart;

impl Attributes for BodyStart {}

impl Operator for BodyStart {
    fn name(&self) -> &'static str {
        "body_start"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [] = signature.exactly()?;
        Ok(vec![TensorType::new(DType::I64, [0usize; 0])])
    }

    fn eval(&self, _: &Call<'_>) -> Result<Tensors, OpError> {
        cannot_run()
    }
}

/// A value from around a body, as that body reads it: `value, start`. It keeps its grid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BodyInput;

impl Attributes for BodyInput {}

impl Operator for BodyInput {
    fn name(&self) -> &'static str {
        "body_input"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [value, _] = signature.exactly()?;
        Ok(vec![value.clone()])
    }

    fn eval(&self, _: &Call<'_>) -> Result<Tensors, OpError> {
        cannot_run()
    }

    fn role(&self) -> Role {
        Role::MovesValues
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        data_then_index(index)
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        signature.entries(0).ok()
    }
}

/// What a loop carries, at the start of a step: `first value, start`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct BodyCarried {
    /// Which of the carried values it is.
    pub index: usize,
    /// The axes whose sizes change from step to step.
    pub free_axes: Vec<usize>,
}

attributes!(BodyCarried { index, free_axes });

impl Operator for BodyCarried {
    fn name(&self) -> &'static str {
        "body_carried"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [first, _] = signature.exactly()?;
        let dim = |(axis, dim): (usize, &Dim)| if self.free_axes.contains(&axis) { Dim::UNKNOWN } else { dim.clone() };
        Ok(vec![first.with_shape(first.shape.iter().enumerate().map(dim))])
    }

    fn eval(&self, _: &Call<'_>) -> Result<Tensors, OpError> {
        cannot_run()
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        data_then_index(index)
    }
}

/// Ends both bodies of an [`If`](crate::ops::If). It reads the condition, the two starts, and each body's outputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IfEnd;

impl Attributes for IfEnd {}

impl IfEnd {
    /// The positions of the two starts among the operands.
    pub const STARTS: [usize; 2] = [1, 2];
    /// The position of the first body's first output.
    pub const FIRST_OUTPUT: usize = 3;
}

impl Operator for IfEnd {
    fn name(&self) -> &'static str {
        "if_end"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let operands = types_from(signature, 0)?;
        ensure!(operands.len() > Self::FIRST_OUTPUT, "it needs a condition, two starts and the bodies' outputs");
        check_single(&operands[0], DType::Bool, "its condition")?;
        let outputs = &operands[Self::FIRST_OUTPUT..];
        let (then, otherwise) = outputs.split_at(outputs.len() / 2);
        joined_types(then, otherwise)
    }

    fn eval(&self, _: &Call<'_>) -> Result<Tensors, OpError> {
        cannot_run()
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index < Self::FIRST_OUTPUT { OperandRole::Index } else { OperandRole::Data }
    }
}

/// Ends the body of a [`Loop`](crate::ops::Loop). It reads that operator's count and condition, the start, the first
/// carried values, and the body's outputs.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LoopEnd {
    /// How many values are carried.
    pub carried: usize,
    pub(super) watched: usize,
}

attributes!(LoopEnd { carried, watched });

impl LoopEnd {
    /// The position of the start among the operands.
    pub const START: usize = 2;

    /// The end of a loop that carries `carried` values.
    pub fn new(carried: usize) -> Self {
        Self { carried, watched: 0 }
    }

    /// The position of the body's first output, which says whether to go on.
    pub(super) fn first_output(&self) -> usize {
        Self::START + 1 + self.carried
    }
}

impl Operator for LoopEnd {
    fn name(&self) -> &'static str {
        "loop_end"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.ty(Self::START)?;
        signature.ty(self.first_output())?;
        let types = types_from(signature, Self::START + 1)?;
        let (first, outputs) = types.split_at(self.carried);
        let always_goes_on = signature.known(self.first_output()).is_some_and(|condition| condition.bytes() == [1]);
        LoopTypes { steps: step_count(signature, always_goes_on)?, first, outputs, watched: self.watched }.results()
    }

    fn eval(&self, _: &Call<'_>) -> Result<Tensors, OpError> {
        cannot_run()
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index <= Self::START || index == self.first_output() { OperandRole::Index } else { OperandRole::Data }
    }
}
