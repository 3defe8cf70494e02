//! `transpose`.

use crate::ops::Reshape;
use crate::{
    Backward, Call, Dim, Entry, Error, Gradients, Graph, OpError, Operator, Role, Signature, Tensors, Types, Value,
    attributes,
};

/// Reorders axes.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Transpose {
    /// The result's axis `i` is the operand's axis `perm[i]`.
    pub perm: Vec<usize>,
}

attributes!(Transpose { perm });

impl Transpose {
    /// A transpose by `perm`.
    pub fn new(perm: impl Into<Vec<usize>>) -> Self {
        Self { perm: perm.into() }
    }

    /// The transpose that moves axis 1 of `rank` axes to the end, as from NCHW to NHWC.
    pub fn channels_last(rank: usize) -> Self {
        Self { perm: (0..rank).filter(|&axis| axis != 1).chain((rank > 1).then_some(1)).collect() }
    }

    /// The transpose that undoes this one.
    pub fn inverse(&self) -> Self {
        let mut perm: Vec<_> = (0..self.perm.len()).collect();
        perm.sort_by_key(|&axis| self.perm[axis]);
        Self { perm }
    }

    /// The transpose that gives `value`. Clean-up writes one that moves only axes of size 1 as a reshape, which counts.
    pub fn behind(graph: &Graph, value: Value) -> Option<Self> {
        if let Some(transpose) = graph.producer::<Self>(value) {
            return Some(transpose.clone());
        }
        graph.producer::<Reshape>(value)?;
        let (before, after) = (&graph.ty(graph[value.node()].operand(0)?).shape, &graph.ty(value).shape);
        let (ones, others): (Vec<_>, Vec<_>) = (0..before.len()).partition(|&axis| before[axis].is(1));
        let (mut ones, mut others) = (ones.into_iter(), others.into_iter());
        let source = |dim: &Dim| if dim.is(1) { ones.next() } else { others.next().filter(|&it| before[it] == *dim) };
        let perm: Vec<_> = after.iter().map(source).collect::<Option<_>>()?;
        (perm.len() == before.len()).then_some(Self { perm })
    }
}

impl Operator for Transpose {
    fn name(&self) -> &'static str {
        "transpose"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        Ok(vec![x.transposed(&self.perm)?])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        Ok(vec![call.operand(0)?.transposed(&self.perm)?])
    }

    fn role(&self) -> Role {
        Role::MovesValues
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        signature.moved_entries(self)
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        b.summed([b.node(self.inverse(), &[b.gradient()])?])
    }

    fn keeps_channel_scales(&self, rank: usize) -> bool {
        self.perm.last() == Some(&rank.wrapping_sub(1))
    }
}
