//! A source node as an operator's importer sees it: inputs, attributes, and the builder.

use std::cell::RefCell;
use std::ops::Deref;

use qcc_ir::limits::MAX_RANK;
use qcc_ir::{OpError, Tensor, Value, ensure};

use super::builder::{Builder, Result};
use super::ops::sequences;
use super::order::name_of;
use super::source::Source;
use crate::onnx::proto;
use qcc_ir::diagnostic::quoted;

/// Attributes that make no difference to inference in qcc's types.
const WITHOUT_EFFECT: [&str; 12] = [
    "consumed_inputs",
    "is_test",
    "momentum",
    "precision",
    "ratio",
    "round_mode",
    "saturate",
    "seed",
    "softmax_precision",
    "sorted",
    "stash_type",
    "storage_order",
];

pub struct Node<'a> {
    builder: &'a Builder,
    files: &'a Source,
    pub source: &'a proto::Node,
    pub opset: i64,
    pub inputs: Vec<Option<Value>>,
    /// The step of the innermost loop around the node.
    pub step: Option<Value>,
    wanted: Vec<bool>,
    attributes_read: RefCell<Vec<&'a str>>,
}

impl Deref for Node<'_> {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        self.builder
    }
}

pub fn unsupported<T>(what: impl Into<String>) -> Result<T> {
    Err(OpError::Unsupported(what.into()))
}

/// An axis of `rank` that may count from the end.
pub fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    let place = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok().filter(|&place| place < rank);
    place.ok_or_else(|| OpError::Invalid(format!("there is no axis {axis} among {rank}")))
}

pub fn axes_of(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    ensure!(axes.len() <= MAX_RANK, "{} axes are past the limit of {MAX_RANK}", axes.len());
    axes.iter().map(|&axis| axis_of(axis, rank)).collect()
}

/// A count that is small enough for any product of two to fit.
pub fn count_of(value: i64, what: &str) -> Result<usize> {
    ensure!((0..1 << 31).contains(&value), "its {what} cannot be {value}");
    Ok(value as usize)
}

impl<'a> Node<'a> {
    pub fn new(
        builder: &'a Builder,
        files: &'a Source,
        source: &'a proto::Node,
        opset: i64,
        inputs: Vec<Option<Value>>,
        wanted: Vec<bool>,
    ) -> Self {
        Self { builder, files, source, opset, inputs, step: None, wanted, attributes_read: RefCell::default() }
    }

    /// Adds the node. An attribute that the handler did not read might change the result, so it is refused.
    pub fn import(&self, handler: impl FnOnce(&Self) -> Result<Vec<Value>>) -> Result<Vec<Value>> {
        self.begin(name_of(self.source));
        let mut tensors = self.inputs.iter().skip(sequences::reads_one(self.op_type()).into()).flatten();
        if tensors.any(|&input| self.is_sequence(input)) {
            return unsupported("a sequence as an input");
        }
        let results = handler(self)?;
        let is_read = |name: &str| self.attributes_read.borrow().contains(&name) || WITHOUT_EFFECT.contains(&name);
        if let Some(attribute) = self.source.attribute.iter().find(|attribute| !is_read(&attribute.name)) {
            return unsupported(format!("the attribute {}", quoted(&attribute.name)));
        }
        if let Some(index) = (results.len()..self.wanted.len()).find(|&index| self.wants(index)) {
            return unsupported(format!("output {} in use", index + 1));
        }
        results.iter().zip(&self.source.output).for_each(|(&value, name)| self.name_value(value, name));
        Ok(results)
    }

    pub fn op_type(&self) -> &'a str {
        &self.source.op_type
    }

    /// Whether the output at `index` is read.
    pub fn wants(&self, index: usize) -> bool {
        self.wanted.get(index) == Some(&true)
    }

    /// An input with any grid that qcc knows it to be on.
    pub fn stored(&self, index: usize) -> Result {
        self.inputs.get(index).copied().flatten().ok_or(OpError::MissingOperand { index })
    }

    /// An input as ONNX means it, where quantized values are plain integers.
    pub fn input(&self, index: usize) -> Result {
        self.plain(self.stored(index)?)
    }

    /// An input whose values are only moved, so that a per-tensor grid can stay on them.
    pub fn moved(&self, index: usize) -> Result {
        let x = self.stored(index)?;
        if self.ty(x).check_movable().is_ok() { Ok(x) } else { self.input(index) }
    }

    /// An optional input. Exporters also leave one out by giving an empty list.
    pub fn optional(&self, index: usize) -> Option<Value> {
        self.input(index).ok().filter(|&x| self.rank(x) != 1 || self.ty(x).element_count() != Some(0))
    }

    pub fn all_inputs(&self) -> Result<Vec<Value>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// Refuses any input from `first` on, which might change the result.
    pub fn takes_none_from(&self, first: usize) -> Result<()> {
        match (first..self.inputs.len()).find(|&index| self.optional(index).is_some()) {
            Some(index) => unsupported(format!("input {} in use", index + 1)),
            None => Ok(()),
        }
    }

    /// Whether all the inputs from `first` on are absent or known.
    pub fn knows_from(&self, first: usize) -> bool {
        (first..self.inputs.len()).all(|index| self.optional(index).is_none() || self.setting(index).is_some())
    }

    /// An optional input's value, if it is known.
    pub fn setting(&self, index: usize) -> Option<Tensor> {
        self.known(self.optional(index)?)
    }

    /// A list of integers that older operator sets keep in an attribute, and newer ones in a known input.
    pub fn ints_or_input(&self, name: &str, index: usize) -> Option<Vec<i64>> {
        self.ints(name).map(<[i64]>::to_vec).or_else(|| Some(self.setting(index)?.to_i64()))
    }

    /// The single number in a known input.
    pub fn number(&self, index: usize) -> Option<f64> {
        self.setting(index).filter(|tensor| tensor.len() == 1).map(|tensor| tensor.to_f64()[0])
    }

    pub fn attribute(&self, name: &str) -> Option<&'a proto::Attribute> {
        let attribute = self.source.attribute.iter().find(|attribute| attribute.name == name)?;
        self.attributes_read.borrow_mut().push(&attribute.name);
        Some(attribute)
    }

    /// Accepts attributes that have no effect on this node.
    pub fn ignore(&self, names: &[&str]) {
        for name in names {
            self.attribute(name);
        }
    }

    pub fn optional_int(&self, name: &str) -> Option<i64> {
        self.attribute(name).map(|attribute| attribute.i.unwrap_or_default())
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.optional_int(name).unwrap_or(default)
    }

    /// An attribute that must be there, and positive.
    pub fn positive(&self, name: &str) -> Result<usize> {
        ensure!(self.int(name, 0) > 0, "it needs a positive `{name}`");
        count_of(self.int(name, 0), name)
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub fn optional_float(&self, name: &str) -> Option<f32> {
        self.attribute(name).map(|attribute| attribute.f.unwrap_or_default())
    }

    pub fn float(&self, name: &str, default: f32) -> f32 {
        self.optional_float(name).unwrap_or(default)
    }

    pub fn ints(&self, name: &str) -> Option<&'a [i64]> {
        self.attribute(name).map(|attribute| &attribute.ints[..])
    }

    pub fn floats(&self, name: &str) -> &'a [f32] {
        self.attribute(name).map_or(&[], |attribute| &attribute.floats)
    }

    pub fn text(&self, name: &str, default: &str) -> String {
        let bytes = self.attribute(name).and_then(|attribute| attribute.s.as_deref());
        bytes.filter(|bytes| !bytes.is_empty()).map_or(default.into(), |bytes| String::from_utf8_lossy(bytes).into())
    }

    /// The value that goes with a keyword attribute. The first is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let word = self.text(name, choices[0].0);
        let found = choices.iter().find(|choice| choice.0 == word);
        found.map_or_else(|| unsupported(format!("the {name} {}", quoted(&word))), |choice| Ok(choice.1))
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        self.attribute(name).and_then(|attribute| attribute.t.as_ref()).map(|t| self.files.tensor(t)).transpose()
    }

    /// The attribute `axis`, as an axis of `x`.
    pub fn axis(&self, x: Value, default: i64) -> Result<usize> {
        axis_of(self.int("axis", default), self.rank(x))
    }

    /// Puts the result of a channels-last operator back in ONNX's order. Both carry the tensor's name, since passes
    /// remove the transpose.
    pub fn channels_first(&self, y: Value) -> Result {
        self.source.output.first().inspect(|name| self.name_value(y, name));
        if self.rank(y) < 3 { Ok(y) } else { self.move_axis(y, self.rank(y) - 1, 1) }
    }
}
