//! Comparing outputs whose size or order depends on values, so that two right models need not agree on them.

mod kinds;
mod lists;
mod spectrum;

use indexmap::IndexMap;
use kinds::Kind;
use lists::List;
use qcc_ir::diagnostic::{Error, Result, quoted};
use qcc_ir::{Graph, Tensor};

/// How one output may differ from its reference.
#[derive(Clone, Debug)]
pub(super) struct Freedom {
    name: String,
    kind: Kind,
    /// Whether each axis is free.
    axes: Vec<bool>,
}

/// One output of one sample, as it is to be compared.
pub(super) enum Aligned {
    /// Value by value, as it is.
    InPlace,
    /// The entries that both models gave, as rows in one order. `entries` is the length of the longer list.
    Paired {
        own: Tensor,
        reference: Tensor,
        entries: usize,
    },
    Spectra {
        own: Tensor,
        reference: Tensor,
    },
    /// Its sizes differ along several axes.
    Incomparable,
}

/// The same, before the lists are paired.
enum Form {
    Done(Aligned),
    List(List),
}

pub(super) fn freedoms(graph: &Graph) -> Vec<Freedom> {
    let freedom = |(output, kind): (&qcc_ir::Output, Kind)| Freedom {
        name: output.name.clone(),
        kind,
        axes: graph.ty(output.value).shape.iter().map(|dim| dim.fixed().is_none()).collect(),
    };
    graph.outputs().iter().zip(kinds::of_outputs(graph)).map(freedom).collect()
}

/// Aligns each output with its reference. Lists of one length are taken to describe the same entries.
pub(super) fn align(freedoms: &[Freedom], outputs: &[Tensor], references: &[Tensor]) -> Result<Vec<Aligned>> {
    let mut aligned: Vec<_> = outputs.iter().map(|_| Aligned::InPlace).collect();
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for (index, (freedom, reference)) in freedoms.iter().zip(references).enumerate() {
        let blame = |error: Error| error.within(format_args!("output {}", quoted(&freedom.name)));
        match freedom.form(&outputs[index], reference).map_err(blame)? {
            Form::Done(done) => aligned[index] = done,
            Form::List(list) => groups.entry(list.counts()).or_default().push((index, list)),
        }
    }
    for ([own_count, reference_count], group) in groups {
        let pairs = lists::pair(&group.iter().map(|(_, list)| list).collect::<Vec<_>>());
        for (index, list) in &group {
            let [own, reference] = list.paired(&pairs);
            aligned[*index] = Aligned::Paired { own, reference, entries: own_count.max(reference_count) };
        }
    }
    Ok(aligned)
}

impl Freedom {
    fn form(&self, own: &Tensor, reference: &Tensor) -> Result<Form> {
        let is_alike = squeezed(own.shape()) == squeezed(reference.shape());
        let has_own_rank = own.rank() == self.axes.len() && reference.rank() == own.rank();
        if is_alike && (self.kind == Kind::Fixed || !has_own_rank || own.rank() == 0) {
            return Ok(Form::Done(Aligned::InPlace));
        }
        let differs = |axis: &usize| own.shape()[*axis] != reference.shape()[*axis];
        if !has_own_rank || (0..own.rank()).filter(differs).any(|axis| !self.axes[axis]) {
            let shapes = format!("{:?} in one model and {:?} in the other", own.shape(), reference.shape());
            return Err(Error::data(format!("its shape is {shapes}")));
        }
        let axis = match (0..own.rank()).filter(differs).collect::<Vec<_>>()[..] {
            [] => self.likely_axis(own.shape()),
            [axis] => axis,
            _ => return Ok(Form::Done(Aligned::Incomparable)),
        };
        let is_real = own.elem().is_float() || own.elem().is_quantized();
        let has_one_channel = (1..own.rank()).all(|other| other == axis || own.shape()[other] == 1);
        if self.kind == Kind::Stretched && is_real && has_one_channel {
            let [own, reference] = spectrum::summaries(&own.to_f32(), &reference.to_f32()).map(Tensor::vector);
            return Ok(Form::Done(Aligned::Spectra { own, reference }));
        }
        Ok(Form::List(List::new(own, reference, axis)?))
    }

    /// The axis that counts the entries: a free one if there is any, and not a batch if there is another.
    fn likely_axis(&self, shape: &[usize]) -> usize {
        let has_free_axis = self.axes.contains(&true);
        let candidates: Vec<_> = (0..shape.len()).filter(|&axis| self.axes[axis] || !has_free_axis).collect();
        let long: Vec<_> = candidates.iter().copied().filter(|&axis| shape[axis] != 1).collect();
        match long[..] {
            [0, second, ..] if shape.len() > 2 => second,
            [first, ..] => first,
            [] => candidates[candidates.len() - 1],
        }
    }
}

pub(super) fn squeezed(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}
