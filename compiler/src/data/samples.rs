//! A data set matched against a model's inputs.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use qcc_ir::{ElemType, Tensor};

use super::folder::{Entry, Folder};
use super::images::Preparer;
use super::layout::SavedLayout;
use super::table::{Division, GROUPS, LABELS, Table};
use super::{Dataset, Source};
use crate::Port;
use crate::inputs::{Given, convert, convert_inputs, first_non_finite, has_cache, state_of};
use qcc_ir::diagnostic::{Error, Result, quoted};

/// How many of a folder's files stay open.
const OPEN_FILES: usize = 32;

/// Inputs for one model, by index, from any thread. A sample is one inference.
///
/// Where the model fixes a batch above 1, a sample holds that many rows, and the last is filled up with repeats.
pub struct Samples {
    inputs: Vec<Port>,
    given: Given,
    /// Each input that is carried from sample to sample, by its position, and the output that returns as it.
    carried: Vec<(usize, String)>,
    /// Whether each sample is a text that the model continues.
    is_continued_text: bool,
    saved: SavedLayout,
    reader: Reader,
    folder: Option<Arc<Folder>>,
    available: usize,
    len: usize,
    has_labels: bool,
    has_groups: bool,
    group_names: Arc<[String]>,
    finite_only: bool,
    is_for_float: bool,
    warnings: Vec<String>,
}

enum Reader {
    Arrays { parts: Vec<Part>, open: Mutex<VecDeque<(usize, Arc<Table>)>> },
    Images(Preparer, Arc<Folder>),
}

/// One file, or one batch in memory.
struct Part {
    /// Absent for a folder's file, which is opened when it is needed.
    table: Option<Arc<Table>>,
    division: Division,
    first_sample: usize,
}

/// Where a sample is.
enum Place<'a> {
    Arrays { table: Arc<Table>, division: &'a Division, sample: usize, entry: Option<&'a Entry> },
    Images(&'a Preparer, &'a [Entry]),
}

impl Samples {
    pub(super) fn new(dataset: &Dataset, inputs: &[Port]) -> Result<Self> {
        let folder = if let Source::Folder(folder, _) = &dataset.source { Some(folder.clone()) } else { None };
        let entries = folder.as_ref().map_or(&[][..], |folder| &folder.entries);
        let mut warnings = folder.as_ref().map_or(Vec::new(), |folder| folder.warnings.clone());
        let mut has_labels = entries.iter().any(|entry| entry.label.is_some());
        let mut has_groups = entries.iter().any(|entry| entry.group.is_some());
        let (all_inputs, given) = (inputs, given_by(dataset, inputs)?);
        let states = all_inputs.iter().enumerate().filter_map(|(input, port)| Some((input, state_of(port)?)));
        let carried = states.filter(|(input, state)| state.is_declared && !given.contains(*input));
        let carried: Vec<_> = carried.map(|(input, state)| (input, state.output.clone())).collect();
        let mut inputs = given.among(all_inputs);
        inputs.iter_mut().for_each(|input| input.repeats |= !carried.is_empty());
        let inputs = &inputs[..];
        let (mut parts, mut available, mut saved) = (Vec::new(), 0, SavedLayout::like(inputs));
        let mut add = |table: Arc<Table>, keep: bool| {
            if let Some(other) = parts.is_empty().then(|| SavedLayout::other(&table, inputs, &dataset.turns)).flatten()
            {
                saved = other;
            }
            let division = table.divide(&saved.ports).map_err(|error| table.blame(error))?;
            has_labels |= table.has(LABELS);
            has_groups |= table.has(GROUPS);
            let first_sample = available;
            available += division.samples;
            parts.push(Part { table: keep.then_some(table), division, first_sample });
            Ok::<_, Error>(())
        };
        let reader = match &dataset.source {
            Source::Folder(folder, options) if folder.holds_images => {
                let preparer = Preparer::new(inputs, options).map_err(|error| error.in_file(&folder.root))?;
                warnings.extend(preparer.warning(options));
                available = entries.len().div_ceil(preparer.batch);
                Reader::Images(preparer, folder.clone())
            }
            source => {
                match source {
                    Source::Tables(tables) => tables.iter().try_for_each(|table| add(table.clone(), true))?,
                    #[cfg(feature = "tokenizers")]
                    Source::Text(text) => {
                        text.tables(all_inputs)?.into_iter().try_for_each(|table| add(table.into(), true))?
                    }
                    Source::Folder(..) => {
                        entries.iter().try_for_each(|entry| add(Table::open(&entry.path)?.into(), false))?
                    }
                }
                Reader::Arrays { parts, open: Mutex::default() }
            }
        };
        let len = available.min(dataset.limit);
        if len == 0 {
            let error = Error::data("there are no samples").with_help("put at least one sample along axis 0");
            return Err(match &dataset.source {
                Source::Tables(tables) => tables.iter().fold(error, |error, table| table.blame(error)),
                Source::Folder(folder, _) => error.in_file(&folder.root),
                #[cfg(feature = "tokenizers")]
                Source::Text(_) => error,
            });
        }
        Ok(Self {
            inputs: all_inputs.into(),
            carried,
            given,
            is_continued_text: match &dataset.source {
                #[cfg(feature = "tokenizers")]
                Source::Text(text) => text.is_continued_by(all_inputs)?,
                _ => has_cache(all_inputs),
            },
            saved,
            reader,
            folder,
            available,
            len,
            has_labels,
            has_groups,
            group_names: dataset.group_names.clone(),
            finite_only: true,
            is_for_float: dataset.is_for_float,
            warnings,
        })
    }

    /// Lets NaN and infinity through, which are otherwise refused.
    #[must_use]
    pub fn allow_non_finite(self) -> Self {
        Self { finite_only: false, ..self }
    }

    /// The number of samples, which is at least 1.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the data has labels.
    pub fn has_labels(&self) -> bool {
        self.has_labels
    }

    /// The name of each class by its number, where the labels were names.
    pub fn class_names(&self) -> &[String] {
        self.folder.as_ref().map_or(&[], |folder| &folder.class_names)
    }

    /// What the user should know about how the data is read.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The inputs whose state is carried from sample to sample, by position, and the output that returns as each.
    pub(crate) fn carried(&self) -> &[(usize, String)] {
        &self.carried
    }

    pub(crate) fn is_continued_text(&self) -> bool {
        self.is_continued_text
    }

    /// Whether the sample goes on from the one before. A new group starts afresh, and so does a new file, unless every
    /// file is one sample.
    pub(crate) fn follows_on(&self, index: usize) -> Result<bool> {
        let starts_a_file = match &self.reader {
            Reader::Arrays { parts, .. } if parts.len() < self.available => {
                parts.binary_search_by_key(&index, |part| part.first_sample).is_ok()
            }
            _ => false,
        };
        Ok(index > 0 && !starts_a_file && self.groups(index)? == self.groups(index - 1)?)
    }

    /// A tensor for each input, in its type. State that the data lacks is as before a first run.
    pub fn get(&self, index: usize) -> Result<Vec<Tensor>> {
        self.convert(index, &self.as_stored(index)?)
    }

    /// The sample before its conversion to the inputs' types.
    pub(crate) fn as_stored(&self, index: usize) -> Result<Vec<Tensor>> {
        let given = match self.place(index)? {
            Place::Arrays { table, division, sample, .. } => {
                self.saved.for_inputs(&table.read_sample(division, sample).map_err(|error| table.blame(error))?)?
            }
            Place::Images(preparer, entries) => {
                vec![preparer.read(&entries.iter().map(|entry| &*entry.path).collect::<Vec<_>>())?]
            }
        };
        let mut tensors = self.given.completed(&self.inputs, given).map_err(|error| self.blame(index, error))?;
        for (tensor, input) in tensors.iter().zip(&self.inputs).filter(|_| self.finite_only) {
            let is_faulty = |value: &f64| value.is_nan() || *value == f64::INFINITY;
            let fault =
                if input.is_mask { tensor.to_f64().into_iter().find(is_faulty) } else { first_non_finite(tensor) };
            if let Some(value) = fault {
                let error = Error::data(format!("input {} holds {value}", quoted(&input.name)));
                return Err(self.blame(index, error.with_help("remove or repair this sample")));
            }
        }
        for (tensor, input) in tensors.iter_mut().zip(&self.inputs) {
            if self.is_for_float && input.ty.elem.is_quantized() && tensor.dtype() != input.ty.elem.dtype() {
                *tensor = convert(tensor, &ElemType::F32)?;
            }
        }
        Ok(tensors)
    }

    /// A sample's tensors in the layout that they were saved in.
    pub(crate) fn in_saved_layout(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        if self.saved.ports.len() == inputs.len() {
            return self.saved.as_saved(inputs);
        }
        let is_fed = |input: &usize| self.carried.iter().all(|(carried, _)| carried != input);
        Ok((0..inputs.len()).filter(is_fed).map(|input| inputs[input].clone()).collect())
    }

    pub(crate) fn convert(&self, index: usize, stored: &[Tensor]) -> Result<Vec<Tensor>> {
        convert_inputs(stored, &self.inputs).map_err(|error| self.blame(index, error))
    }

    /// How many rows of the sample are real, and how many it has. They differ in a last batch that was filled up.
    pub fn rows(&self, index: usize) -> Result<(usize, usize)> {
        Ok(match self.place(index)? {
            Place::Arrays { division, sample, .. } => (division.rows_of(sample).len(), division.batch),
            Place::Images(preparer, entries) => (entries.len(), preparer.batch),
        })
    }

    /// The sample's labels, with its real rows along axis 0, in whatever type they were saved.
    pub fn labels(&self, index: usize) -> Result<Tensor> {
        let labels = match self.place(index)? {
            Place::Arrays { table, division, sample, entry } => {
                let own = table.read_labels(division, sample).map_err(|error| table.blame(error))?;
                own.or_else(|| Some(Tensor::vector(vec![entry?.label?; division.rows_of(sample).len()])))
            }
            Place::Images(_, entries) => {
                entries.iter().map(|entry| entry.label).collect::<Option<_>>().map(Tensor::vector)
            }
        };
        let help = "add a `labels` array, a row in labels.csv, or a subfolder for each class";
        labels.ok_or_else(|| self.blame(index, Error::data("it has no label").with_help(help)))
    }

    /// The group of each real row, or nothing if the data has no groups.
    pub fn groups(&self, index: usize) -> Result<Vec<String>> {
        if !self.has_groups {
            return Ok(Vec::new());
        }
        let group = |entry: Option<&Entry>| entry.and_then(|entry| entry.group.clone()).unwrap_or_default();
        Ok(match self.place(index)? {
            Place::Arrays { table, division, sample, entry } => {
                let own = table.read_groups(division, sample, &self.group_names).map_err(|error| table.blame(error))?;
                own.unwrap_or_else(|| vec![group(entry); division.rows_of(sample).len()])
            }
            Place::Images(_, entries) => entries.iter().map(Some).map(group).collect(),
        })
    }

    /// Names the sample and its file in `error`.
    pub fn blame(&self, index: usize, error: Error) -> Error {
        match self.place(index) {
            Ok(Place::Arrays { table, division, sample, .. }) => {
                let rows = division.rows_of(sample);
                let row = if self.folder.is_some() || rows.len() > 1 {
                    rows.start
                } else {
                    self.spread(index) * division.batch
                };
                let last = if rows.len() > 1 { format!(" to {}", rows.end - 1) } else { String::new() };
                table.blame(error.within(format_args!("sample {row}{last}")))
            }
            Ok(Place::Images(_, entries)) => error.in_file(&entries[0].path),
            Err(_) => error,
        }
    }

    fn spread(&self, index: usize) -> usize {
        if !self.carried.is_empty() {
            return index;
        }
        (index as u128 * self.available as u128 / self.len as u128) as usize
    }

    fn place(&self, index: usize) -> Result<Place<'_>> {
        if index >= self.len {
            return Err(Error::data(format!("there is no sample {index} among {}", self.len)));
        }
        let index = self.spread(index);
        match &self.reader {
            Reader::Images(preparer, folder) => {
                let rest = &folder.entries[index * preparer.batch..];
                Ok(Place::Images(preparer, &rest[..preparer.batch.min(rest.len())]))
            }
            Reader::Arrays { parts, open } => {
                let number = parts.partition_point(|part| part.first_sample <= index) - 1;
                let (part, entry) = (&parts[number], self.folder.as_ref().map(|folder| &folder.entries[number]));
                let table = match (&part.table, entry) {
                    (Some(table), _) => table.clone(),
                    (None, entry) => self.reopen(open, number, entry, &part.division)?,
                };
                Ok(Place::Arrays { table, division: &part.division, sample: index - part.first_sample, entry })
            }
        }
    }

    fn reopen(
        &self,
        open: &Mutex<VecDeque<(usize, Arc<Table>)>>,
        number: usize,
        entry: Option<&Entry>,
        division: &Division,
    ) -> Result<Arc<Table>> {
        let mut open = open.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, table)) = open.iter().find(|(other, _)| *other == number) {
            return Ok(table.clone());
        }
        let table = Arc::new(Table::open(&entry.expect("only a folder's files are closed").path)?);
        if table.divide(&self.saved.ports).ok().as_ref() != Some(division) {
            return Err(table.blame(Error::data("the file changed while it was being read")));
        }
        open.truncate(OPEN_FILES - 1);
        open.push_front((number, table.clone()));
        Ok(table)
    }
}

/// Goes by the first file.
fn given_by(dataset: &Dataset, inputs: &[Port]) -> Result<Given> {
    let first = match &dataset.source {
        _ if inputs.iter().all(|input| input.role.is_none()) => None,
        Source::Tables(tables) => tables.first().cloned(),
        Source::Folder(folder, _) if !folder.holds_images => {
            folder.entries.first().map(|entry| Table::open(&entry.path).map(Arc::new)).transpose()?
        }
        _ => None,
    };
    let is_carried = |input: &Port| dataset.carries_state && state_of(input).is_some_and(|state| state.is_declared);
    let has = |input: &Port| first.as_ref().is_some_and(|table| table.has_input(input)) && !is_carried(input);
    Ok(Given::new(inputs, dataset.source.is_text(), has))
}
