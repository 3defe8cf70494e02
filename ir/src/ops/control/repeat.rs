//! `loop`.

use std::sync::Arc;

use super::collect::{Collected, Watched};
use super::{body_results, check_single, either, tensors_from, truth, types_from};
use crate::limits::MAX_LOOP_STEPS;
use crate::ops::{Concat, Extent, Reshape};
use crate::{
    Call, DType, Dim, Error, Graph, NodeId, OpError, OperandRole, Operator, RunBody, Signature, Tensor, TensorType,
    Tensors, Types, Value, Values, attributes, ensure,
};

/// Unrolling copies the body for each step. Past this many nodes, compiling them would take longer than it is worth.
const MAX_UNROLLED_NODES: usize = 20_000;

/// Runs its body again and again, for at most [`MAX_LOOP_STEPS`] steps.
///
/// The operands are the most steps (`i64`) and whether to start (`bool`), both optional, then the first values of what
/// is carried from step to step, then what the body only reads. The body takes the number of the step, an `i64` from 0,
/// and those values. It gives whether to go on, the next carried values, and values to collect.
///
/// The results are the last carried values, and each collected value of every step, along a new first axis.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Loop {
    /// How many values are carried.
    pub carried: usize,
    /// How many of the last outputs are kept for calibration, rather than collected: see [`Watched`].
    pub(crate) watched: usize,
    bodies: Vec<Graph>,
}

attributes!(Loop { carried, watched });

impl Loop {
    /// The position of the most steps among the operands.
    pub const STEPS: usize = 0;
    /// The position of the condition for the first step.
    pub const CONDITION: usize = 1;
    /// The position of the first carried value.
    pub const FIRST_CARRIED: usize = 2;

    /// A loop over `body` that carries `carried` values.
    pub fn new(body: Graph, carried: usize) -> Self {
        Self { carried, watched: 0, bodies: vec![body] }
    }

    fn body(&self) -> Result<&Graph, OpError> {
        let [body] = &self.bodies[..] else {
            return Err(OpError::mismatch("the number of bodies", 1, self.bodies.len()));
        };
        ensure!(!body.outputs().is_empty(), "its body should say whether to go on");
        Ok(body)
    }

    /// Whether only the count of steps ends the loop, once it has started.
    fn always_goes_on(body: &Graph) -> bool {
        body.known(body.outputs()[0].value).is_some_and(|condition| truth(condition) == Ok(true))
    }
}

/// How many steps a loop takes, as far as that is known. Its operands begin as those of [`Loop`].
pub(crate) fn step_count(signature: &Signature<'_>, always_goes_on: bool) -> Result<Dim, OpError> {
    let mut starts = true;
    if let Some(condition) = signature.optional(Loop::CONDITION) {
        check_single(condition, DType::Bool, "its condition")?;
        starts = signature.known(Loop::CONDITION).is_some_and(|condition| truth(condition) == Ok(true));
    }
    let Some(steps) = signature.optional(Loop::STEPS) else { return Ok(Dim::UNKNOWN) };
    check_single(steps, DType::I64, "its count of steps")?;
    let count = signature.entries(Loop::STEPS).ok().and_then(|entries| entries[0].dim());
    let is_allowed = |count: &Dim| count.fixed().is_none_or(|count| count <= MAX_LOOP_STEPS);
    Ok(count.filter(|count| starts && always_goes_on && is_allowed(count)).unwrap_or(Dim::UNKNOWN))
}

/// What a loop's type rule looks at.
pub(crate) struct LoopTypes<'a> {
    pub steps: Dim,
    /// The carried values, before the first step.
    pub first: &'a [TensorType],
    /// The body's outputs.
    pub outputs: &'a [TensorType],
    pub watched: usize,
}

impl LoopTypes<'_> {
    pub fn results(&self) -> Result<Types, OpError> {
        let needed = 1 + self.first.len() + self.watched;
        ensure!(self.outputs.len() >= needed, "its body has {} outputs, but needs {needed}", self.outputs.len());
        check_single(&self.outputs[0], DType::Bool, "the first output of its body")?;
        let (next, rest) = self.outputs[1..].split_at(self.first.len());
        let (collected, watched) = rest.split_at(rest.len() - self.watched);

        let mut results = Types::new();
        for (index, (first, next)) in self.first.iter().zip(next).enumerate() {
            results.push(either(first, next, || format!("carried value {index}"))?);
        }
        for ty in collected {
            ty.check_movable()?;
            results.push(ty.with_shape([&self.steps].into_iter().chain(&ty.shape)));
        }
        results.extend(watched.iter().map(Watched::result_type));
        Ok(results)
    }
}

fn endless() -> OpError {
    OpError::Invalid(format!("the loop does not end within the limit of {MAX_LOOP_STEPS} steps; check its inputs"))
}

impl Operator for Loop {
    fn name(&self) -> &'static str {
        "loop"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let body = self.body()?;
        let passed = types_from(signature, Self::FIRST_CARRIED)?;
        ensure!(self.carried <= passed.len(), "it carries {} values, but is given {}", self.carried, passed.len());
        let step = TensorType::new(DType::I64, [0usize; 0]);
        let outputs = body_results(body, &[&[step], &passed[..]].concat())?;
        let steps = step_count(signature, Self::always_goes_on(body))?;
        let results =
            LoopTypes { steps, first: &passed[..self.carried], outputs: &outputs, watched: self.watched }.results()?;
        for (index, (&input, next)) in body.inputs()[1..].iter().zip(&outputs[1..]).take(self.carried).enumerate() {
            if !body.ty(input).is_compatible(next) {
                let what = format!("the next carried value {index}");
                return Err(OpError::mismatch(what, body.ty(input).summary(), next.summary()));
            }
        }
        Ok(results)
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        call.interpret_bodies(self)
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index < Self::FIRST_CARRIED { OperandRole::Index } else { OperandRole::Data }
    }

    fn bodies(&self) -> &[Graph] {
        &self.bodies
    }

    fn with_bodies(&self, bodies: Vec<Graph>) -> Option<Arc<dyn Operator>> {
        Some(Arc::new(Self { carried: self.carried, watched: self.watched, bodies }))
    }

    fn drive(&self, operands: &[Option<&Tensor>], run: &mut RunBody<'_>) -> Result<Tensors, OpError> {
        let body = self.body()?;
        let optional = |index: usize| operands.get(index).copied().flatten();
        let mut most_steps = i64::MAX;
        if let Some(steps) = optional(Self::STEPS) {
            check_single(&steps.ty(), DType::I64, "its count of steps")?;
            most_steps = steps.to_i64()[0];
        }
        let mut goes_on = optional(Self::CONDITION).map_or(Ok(true), truth)?;
        if goes_on && most_steps > MAX_LOOP_STEPS as i64 && Self::always_goes_on(body) {
            return Err(endless());
        }

        let kept: Vec<_> = body.outputs()[1 + self.carried..].iter().map(|output| body.ty(output.value)).collect();
        let (collected, watched) = kept.split_at(kept.len() - self.watched);
        let mut collected: Vec<_> = collected.iter().map(|ty| Collected::new(ty)).collect();
        let mut watched: Vec<_> = watched.iter().map(|ty| Watched::new(ty)).collect();
        let mut inputs = vec![Tensor::scalar(0i64)];
        inputs.extend(tensors_from(operands, Self::FIRST_CARRIED)?);

        let mut step = 0;
        while goes_on && step < most_steps {
            if step == MAX_LOOP_STEPS as i64 {
                return Err(endless());
            }
            inputs[0] = Tensor::scalar(step);
            let outputs = run(0, &inputs)?;
            goes_on = truth(&outputs[0])?;
            let (next, rest) = outputs[1..].split_at(self.carried);
            inputs[1..=self.carried].clone_from_slice(next);
            collected.iter_mut().zip(rest).try_for_each(|(all, tensor)| all.push(tensor))?;
            watched.iter_mut().zip(&rest[collected.len()..]).for_each(|(all, tensor)| all.push(tensor));
            step += 1;
        }
        let carried = inputs.drain(1..=self.carried).map(Ok);
        let collected = collected.into_iter().map(Collected::finish);
        carried.chain(collected).chain(watched.into_iter().map(Watched::finish)).collect()
    }

    /// A short loop of a known count is its body, once for each step.
    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let name = graph[node].name().to_owned();
        let body = self.body().map_err(|cause| cause.at(&name))?;
        let known = |slot| graph[node].operand(slot).map(|operand| graph.known(operand));
        let starts = known(Self::CONDITION).is_none_or(|known| known.is_some_and(|x| truth(x) == Ok(true)));
        let steps = known(Self::STEPS).flatten().map_or(0, |steps| steps.to_i64()[0]);
        let is_short = (1..=(MAX_UNROLLED_NODES / body.node_count()) as i64).contains(&steps);
        if !starts || !is_short || !Self::always_goes_on(body) || self.watched > 0 {
            return Ok(None);
        }

        let mut passed: Vec<_> = graph[node].operands().iter().skip(Self::FIRST_CARRIED).flatten().copied().collect();
        let mut collected = vec![Vec::new(); body.outputs().len() - 1 - self.carried];
        for step in 0..steps {
            let step = graph.add_constant(&name, Tensor::scalar(step));
            let outputs = graph.splice(body, &[&[step], &passed[..]].concat())?;
            let (next, rest) = outputs[1..].split_at(self.carried);
            passed[..self.carried].copy_from_slice(next);
            for (all, &value) in collected.iter_mut().zip(rest) {
                let axes = (0..graph.ty(value).rank()).map(Extent::Axis);
                all.push(graph.add(&name, Reshape::new([Extent::Fixed(1)].into_iter().chain(axes)), &[value])?);
            }
        }
        let stacked = collected.iter().map(|all: &Vec<Value>| graph.add(&name, Concat::new(0), all));
        passed[..self.carried].iter().copied().map(Ok).chain(stacked).collect::<Result<_, _>>().map(Some)
    }
}
