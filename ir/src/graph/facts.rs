//! Inferring a node's types, and following shape arithmetic so that ranks and symbolic sizes stay known.

use super::{Graph, Value};
use crate::interpret::evaluate;
use crate::operator::{Fact, Operand};
use crate::ops::Constant;
use crate::{DType, ElemType, Entry, OpError, OperandRole, Operator, Role, Rounding, Signature, Tensor, Types, ensure};

impl Graph {
    pub(super) fn fact(&self, value: Value) -> Option<&Fact> {
        self[value.node()].fact.as_ref().filter(|_| value.index() == 0)
    }

    pub(super) fn typed_operands(&self, operands: &[Option<Value>]) -> Vec<Option<Operand<'_>>> {
        operands.iter().map(|slot| slot.map(|value| Operand { ty: self.ty(value), fact: self.fact(value) })).collect()
    }

    pub(super) fn analyse(
        &self,
        op: &dyn Operator,
        operands: &[Option<Value>],
        declared: &[ElemType],
    ) -> Result<(Types, Option<Fact>), OpError> {
        let signature = Signature { operands: &self.typed_operands(operands), declared };
        let types = signature.infer(op)?;
        let fact = match op.downcast::<Constant>() {
            Some(constant) => Some(Fact::Exact(constant.tensor().clone())),
            None => signature.fact(op, &types),
        };
        Ok((types, fact))
    }
}

impl Signature<'_> {
    /// The operator's type rule, with the checks that hold for every operator.
    pub(crate) fn infer(&self, op: &dyn Operator) -> Result<Types, OpError> {
        let types = op.infer(self)?;
        ensure!(!types.is_empty(), "an operator must have a result");
        types.iter().try_for_each(|ty| ty.check())?;
        Ok(types)
    }

    fn fact(&self, op: &dyn Operator, types: &Types) -> Option<Fact> {
        let is_small = |ty: &crate::TensorType| ty.element_count().is_some_and(|count| count <= Self::MAX_TRACKED);
        let [result] = &types[..] else { return None };
        if !is_small(result) || result.elem.is_quantized() || self.operands.is_empty() || op.role() == Role::Converts {
            return None;
        }
        // A loop may run for long, whatever the size of its operands.
        if !op.bodies().is_empty() {
            return None;
        }
        let present = || (0..self.operand_count()).filter(|&index| self.optional(index).is_some());
        if present().all(|index| self.known(index).is_some() && self.optional(index).is_some_and(is_small)) {
            let operands: Vec<_> = (0..self.operand_count()).map(|index| self.known(index)).collect();
            return evaluate(op, &operands, self.declared, Rounding::Float).ok()?.pop().map(Fact::Exact);
        }
        if result.elem.is_float() {
            return None;
        }
        let entries = op.sketch(self)?;
        if Some(entries.len()) != result.element_count() {
            return None;
        }
        match entries.iter().map(Entry::int).collect::<Option<Vec<_>>>() {
            Some(ints) => Tensor::from_i64(result.elem.clone(), &result.fixed_shape()?, &ints).ok().map(Fact::Exact),
            None => Some(Fact::Partial(entries)),
        }
    }

    /// The [sketch](Operator::sketch) of an operator that moves the elements of its data operands without reading them.
    ///
    /// It runs the operator on tickets that stand for the entries.
    pub fn moved_entries(&self, op: &dyn Operator) -> Option<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut operands = Vec::new();
        for index in 0..self.operand_count() {
            operands.push(match self.optional(index) {
                Some(ty) if op.operand_role(index, ty) == OperandRole::Data => {
                    let first = entries.len() as i64;
                    entries.extend(self.entries(index).ok()?);
                    Some(Tensor::from_vec(&ty.fixed_shape()?, (first..entries.len() as i64).collect()))
                }
                Some(_) => Some(self.known(index)?.clone()),
                None => None,
            });
        }
        let operands: Vec<_> = operands.iter().map(Option::as_ref).collect();
        let tickets = evaluate(op, &operands, &[DType::I64.into()], Rounding::Float).ok()?.pop()?.to_i64();
        tickets.into_iter().map(|ticket| entries.get(usize::try_from(ticket).ok()?).cloned()).collect()
    }
}
