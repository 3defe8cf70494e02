//! Attention that reads its keys and values where they lie: not transposed, not repeated for each head of a group, and
//! with a causal mask that is never built.

use qcc_ir::ops::{Attention, Binary, BinaryKind, Cast, Expand, Gather, Range, Reshape, Transpose};
use qcc_ir::{
    Attributes, Call, DType, Dim, ElemType, Error, Graph, NewNode, NodeId, OpError, Operator, Signature, Tensor,
    TensorType, Tensors, Types, Value, ensure, interpret,
};

/// How many conditions a mask is taken apart into, and how many reshapes may lie around each.
const MAX_STEPS: usize = 8;

/// Float attention on `query, key, value, mask?, last_keys?`.
///
/// `last_keys` broadcasts to `[batch, 1, query, 1]`, and a key after a query's last is masked too.
#[derive(Clone, Debug)]
pub(crate) struct AttentionInPlace {
    pub attention: Attention,
    /// For the keys and for the values: which axes are the batch, the position and the head. The width is the last.
    pub axes: [[usize; 3]; 2],
}

impl AttentionInPlace {
    pub const MASK: usize = 3;
    pub const LAST_KEYS: usize = 4;

    /// The plain operators that this stands for, on constants.
    fn spelled_out(&self, call: &Call<'_>) -> Result<Graph, Error> {
        let (mut graph, name) = (Graph::new(), self.name());
        let constant = |graph: &mut Graph, slot| call.optional(slot).map(|x| graph.add_constant(name, x.clone()));
        let mut operands: Vec<_> = (0..=Self::MASK).map(|slot| constant(&mut graph, slot)).collect();
        let (heads, mut keys) = (call.shape()[2], 0);
        for (operand, [batch, position, head]) in operands[1..3].iter_mut().flatten().zip(self.axes) {
            let turned = graph.add(name, Transpose::new([batch, position, head, 3]), &[*operand])?;
            let shape = graph.ty(turned).fixed_shape().unwrap_or_default();
            let sources = (0..heads).map(|head| (head * shape[2] / heads) as i64);
            let sources = graph.add_constant(name, Tensor::vector(sources.collect()));
            (*operand, keys) = (graph.add(name, Gather::new(2), &[turned, sources])?, shape[1]);
        }
        if let Some(last) = constant(&mut graph, Self::LAST_KEYS) {
            let places = graph.add_constant(name, Tensor::vector((0..keys as i64).collect()));
            let mut mask = graph.add(name, Binary::new(BinaryKind::LessEqual), &[places, last])?;
            if let Some(other) = operands[Self::MASK] {
                mask = graph.add(name, Binary::new(BinaryKind::And), &[mask, other])?;
            }
            operands[Self::MASK] = Some(mask);
        }
        let result = graph.insert(NewNode::new(name, self.attention.clone(), operands))?.value();
        graph.add_output(name, result);
        Ok(graph)
    }
}

impl Attributes for AttentionInPlace {}

impl Operator for AttentionInPlace {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [query, key, value] = [signature.ty(0)?, signature.ty(1)?, signature.ty(2)?];
        let dim = |ty: &TensorType, side: usize, axis: usize| ty.shape[self.axes[side][axis]].clone();
        let shared = |axis: usize, what: &str| dim(key, 0, axis).unify(&dim(value, 1, axis), what);
        let batch = query.shape[0].unify(&shared(0, "the batch size")?, "the batch size")?;
        let keys = shared(1, "the number of values")?;
        let (heads, key_heads) = (&query.shape[2], shared(2, "the number of heads")?);
        let divides = heads.fixed().zip(key_heads.fixed()).is_none_or(|(all, shared)| all.is_multiple_of(shared));
        ensure!(divides, "its {heads} heads do not split into {key_heads} groups");
        query.shape[3].unify(&key.shape[3], "the width of a key")?;
        let scores = TensorType::new(DType::Bool, [&batch, heads, &query.shape[1], &keys]);
        for mask in [Self::MASK, Self::LAST_KEYS].into_iter().filter_map(|slot| signature.optional(slot)) {
            let fits = |(own, whole): (&Dim, &Dim)| own.is(1) || own.may_equal(whole);
            let broadcasts = mask.shape.iter().rev().zip(scores.shape.iter().rev()).all(fits);
            ensure!(broadcasts, "its mask {} does not broadcast to {}", mask.shape_text(), scores.shape_text());
        }
        Ok(vec![query.with_shape([&batch, &query.shape[1], heads, &value.shape[3]])])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        self.spelled_out(call).and_then(|graph| interpret(&graph, &[])).map_err(|error| error.cause().clone())
    }
}

pub(super) fn read_in_place(graph: &mut Graph, id: NodeId) -> Result<(), Error> {
    let node = &graph[id];
    let Some(attention) = node.op_as::<Attention>().filter(|_| node.ty().elem == ElemType::F32).cloned() else {
        return Ok(());
    };
    let [Some(query), Some(key), Some(value), ..] = *node.operands() else { return Ok(()) };
    if graph.ty(query).elem != ElemType::F32 {
        return Ok(());
    }
    let mut sources = [key, value].map(|operand| Source::of(graph, operand, true));
    if sources[0].heads(graph) != sources[1].heads(graph) {
        sources = [key, value].map(|operand| Source::of(graph, operand, false));
    }
    let (name, mask) = (node.name().to_owned(), node.operand(3));
    let mut conditions = mask.map_or(Vec::new(), |mask| conditions(graph, mask));
    let keys = &graph.ty(key).shape[1];
    let causal = conditions.iter().enumerate().find_map(|(at, &x)| Some((at, last_keys(graph, x, keys)?)));
    let causal = causal.filter(|_| attention.fill <= Attention::SHUTS_OUT);
    if causal.is_none() && [sources[0].value, sources[1].value] == [key, value] {
        return Ok(());
    }
    let mut mask = mask;
    if let Some((at, _)) = causal {
        conditions.remove(at);
        mask = conditions.pop();
        for other in conditions {
            mask = mask.map(|mask| graph.add(&name, Binary::new(BinaryKind::And), &[mask, other])).transpose()?;
        }
    }
    let op = AttentionInPlace { attention, axes: sources.map(|source| source.axes) };
    let operands = [Some(query), Some(sources[0].value), Some(sources[1].value), mask, causal.map(|(_, last)| last)];
    let result = graph.insert(NewNode::new(&name, op, operands))?.value();
    graph.replace(id.value(), result)
}

/// Where keys or values come from, and which of its axes are the batch, the position and the head.
#[derive(Clone, Copy)]
struct Source {
    value: Value,
    axes: [usize; 3],
}

impl Source {
    fn of(graph: &Graph, value: Value, through_groups: bool) -> Self {
        let mut source = Self { value, axes: [0, 1, 2] };
        while let Some(earlier) =
            source.untransposed(graph).or_else(|| source.unrepeated(graph).filter(|_| through_groups))
        {
            source = earlier;
        }
        source
    }

    fn heads(self, graph: &Graph) -> Dim {
        graph.ty(self.value).shape[self.axes[2]].clone()
    }

    fn untransposed(self, graph: &Graph) -> Option<Self> {
        let transpose = Transpose::behind(graph, self.value).filter(|transpose| transpose.perm[3] == 3)?;
        Some(Self { value: graph[self.value.node()].operand(0)?, axes: self.axes.map(|axis| transpose.perm[axis]) })
    }

    /// Through a new axis of 1 after the heads, which is expanded and merged with them.
    fn unrepeated(self, graph: &Graph) -> Option<Self> {
        let expanded = operand_of::<Reshape>(graph, self.value)?;
        let split = operand_of::<Expand>(graph, expanded)?;
        let source = operand_of::<Reshape>(graph, split)?;
        let [merged, expanded, split, before] = [self.value, expanded, split, source].map(|x| &graph.ty(x).shape);
        let head = self.axes[2];
        if [expanded.len(), split.len(), before.len()] != [5, 5, 4] || !split[head + 1].is(1) {
            return None;
        }
        let heads = before[head].fixed()?;
        let repeats =
            split[head].is(heads) && expanded[head].is(heads) && merged[head].is(heads * expanded[head + 1].fixed()?);
        // A reshape keeps the number of elements, so one size that nothing proves equal must be so.
        let mut unproven = 0;
        for axis in (0..4).filter(|&axis| axis != head) {
            let wide = axis + usize::from(axis > head);
            let all = [&merged[axis], &expanded[wide], &split[wide]];
            if !all.iter().all(|dim| dim.must_equal(&before[axis])) {
                unproven += if all.iter().all(|&dim| *dim == Dim::UNKNOWN) && axis == self.axes[1] { 1 } else { 2 };
            }
        }
        (repeats && unproven <= 1).then_some(Self { value: source, ..self })
    }
}

fn operand_of<T: Operator>(graph: &Graph, value: Value) -> Option<Value> {
    graph.producer::<T>(value).and(graph[value.node()].operand(0))
}

/// What `mask` is the conjunction of. Attention broadcasts each itself.
fn conditions(graph: &Graph, mask: Value) -> Vec<Value> {
    let (mut found, mut pending) = (Vec::new(), vec![mask]);
    while let Some(value) = pending.pop() {
        let node = &graph[value.node()];
        let is_and = node.op_as() == Some(&Binary::new(BinaryKind::And));
        if is_and && found.len() + pending.len() < MAX_STEPS {
            pending.extend(node.present_operands());
        } else if let Some(inner) = operand_of::<Expand>(graph, value) {
            pending.push(inner);
        } else if graph.known(value).is_none_or(|known| known.dtype() != DType::Bool || known.bytes().contains(&0)) {
            found.push(value);
        }
    }
    found
}

/// The `last` of `0, 1, 2, .. <= last`, if `condition` is that, with the numbers along its last axis, one for each key.
fn last_keys(graph: &Graph, condition: Value, keys: &Dim) -> Option<Value> {
    let node = &graph[condition.node()];
    let (places, last) = match node.op_as::<Binary>()?.kind {
        BinaryKind::LessEqual => (node.operand(0)?, node.operand(1)?),
        BinaryKind::GreaterEqual => (node.operand(1)?, node.operand(0)?),
        _ => return None,
    };
    let (count, others) = graph.ty(places).shape.split_last()?;
    let last_ty = graph.ty(last);
    let is_one = |back: usize| last_ty.shape.iter().rev().nth(back).is_none_or(|dim| dim.is(1));
    let fits = count.must_equal(keys)
        && others.iter().all(|dim| dim.is(1))
        && last_ty.elem == DType::I64.into()
        && is_one(0)
        && is_one(2);
    (fits && counts_from_zero(graph, places)).then_some(last)
}

fn counts_from_zero(graph: &Graph, mut value: Value) -> bool {
    for _ in 0..MAX_STEPS {
        let node = &graph[value.node()];
        if node.is::<Range>() {
            let number = |slot| Some(graph.known(node.operand(slot)?)?.to_f64()[0]);
            return [number(0), number(2)] == [Some(0.0), Some(1.0)];
        }
        let widens = node.is::<Cast>() && node.ty().elem == DType::I64.into();
        match node.operand(0).filter(|_| node.is::<Reshape>() || widens) {
            Some(source) => value = source,
            None => break,
        }
    }
    false
}
