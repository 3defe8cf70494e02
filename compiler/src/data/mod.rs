//! Data sets: NumPy files, folders of them, folders of images, text, and arrays in memory.

mod classes;
mod convert;
mod folder;
mod hash;
mod images;
mod implied;
mod label_file;
mod layout;
mod numpy;
mod samples;
mod table;
mod text;
mod tokenizer;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

pub(crate) use convert::convert;
use folder::Folder;
pub(crate) use folder::files_in;
pub(crate) use hash::{MARKS_KEY, SampleHash, record_calibration_set, recorded_calibration_samples};
pub use images::{Fit, ImageOptions, Layout, Preset};
use implied::Given;
pub(crate) use implied::{Extent, has_cache, is_implied, state_of};
pub(crate) use numpy::ResultWriter;
pub use numpy::{NpzWriter, write_npz};
use qcc_ir::Tensor;
pub use samples::Samples;
pub(crate) use table::take_rows;
use table::{Column, Table};
use text::Text;
pub use tokenizer::Tokenizer;

use crate::model::Turn;
use crate::{Model, Port};
use qcc_ir::diagnostic::{InFile, Result, quoted};

/// Samples for calibrating, training or evaluating. Files are read a sample at a time, so any size will do.
///
/// Arrays are named after the model's inputs and hold samples along axis 0. `labels` and `groups` are optional.
#[derive(Clone)]
pub struct Dataset {
    source: Source,
    limit: usize,
    is_for_float: bool,
    /// Whether state is carried even if the data has arrays for it.
    carries_state: bool,
    /// The inputs whose arrays may be in the other layout, and what then makes them fit.
    turns: HashMap<String, Turn>,
}

#[derive(Clone)]
enum Source {
    Tables(Vec<Arc<Table>>),
    Folder(Arc<Folder>, ImageOptions),
    Text(Arc<Text>),
}

fn columns(arrays: impl IntoIterator<Item = (impl Into<String>, Tensor)>) -> Vec<Column> {
    arrays.into_iter().map(|(name, tensor)| Column::Memory(name.into(), tensor)).collect()
}

impl Dataset {
    /// Opens an `.npy` or `.npz` file, a folder of them, or a folder of images.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &ImageOptions::default())
    }

    /// Like [`open`](Self::open), and says how images are prepared.
    pub fn open_with(path: impl AsRef<Path>, images: &ImageOptions) -> Result<Self> {
        let path = path.as_ref();
        if !path.is_dir() {
            return Ok(Self::from_tables([Table::open(path)?]));
        }
        let folder = Folder::open(path, images.classes.as_deref())?;
        Ok(Self::from_source(Source::Folder(Arc::new(folder), images.clone())))
    }

    /// Opens a file of plain text, in UTF-8.
    ///
    /// A model that continues text gets it in passages of 256 tokens. One that reads a text whole gets a line at a time.
    pub fn open_text(path: impl AsRef<Path>, tokenizer: &Tokenizer) -> Result<Self> {
        let path = path.as_ref();
        let text =
            Text { text: qcc_formats::files::read_text(path)?, tokenizer: tokenizer.clone(), path: Some(path.into()) };
        Ok(Self::from_source(Source::Text(Arc::new(text))))
    }

    /// Text in memory, as [`open_text`](Self::open_text) would read it.
    pub fn from_text(text: impl Into<String>, tokenizer: &Tokenizer) -> Self {
        Self::from_source(Source::Text(Arc::new(Text { text: text.into(), tokenizer: tokenizer.clone(), path: None })))
    }

    /// Arrays in memory, as an `.npz` file would hold them.
    pub fn from_arrays(arrays: impl IntoIterator<Item = (impl Into<String>, Tensor)>) -> Self {
        Self::from_batches([arrays])
    }

    /// Batches in memory, which may differ in shape, as a folder of `.npz` files would hold them.
    pub fn from_batches(
        batches: impl IntoIterator<Item = impl IntoIterator<Item = (impl Into<String>, Tensor)>>,
    ) -> Self {
        Self::from_tables(batches.into_iter().map(|arrays| Table::new(columns(arrays))))
    }

    fn from_tables(tables: impl IntoIterator<Item = Table>) -> Self {
        Self::from_source(Source::Tables(tables.into_iter().map(Arc::new).collect()))
    }

    fn from_source(source: Source) -> Self {
        Self { source, limit: usize::MAX, is_for_float: false, carries_state: false, turns: HashMap::new() }
    }

    /// At most `count` samples, spread evenly, so that a set sorted by class keeps its mix.
    ///
    /// Where state is carried from sample to sample, they are the first `count`.
    #[must_use]
    pub fn limit(self, count: usize) -> Self {
        Self { limit: count, ..self }
    }

    /// Notes whether the data also feeds `other` as plain numbers. Its integers are then real values to a quantized
    /// input too, unless they are of that input's own type.
    pub(crate) fn shared_with(&self, other: &Model) -> Self {
        Self { is_for_float: other.inputs().iter().all(|input| !input.ty.elem.is_quantized()), ..self.clone() }
    }

    /// Says whether a model's declared state is carried even if the data has arrays for it.
    pub(crate) fn carrying_state(self, carries_state: bool) -> Self {
        Self { carries_state, ..self }
    }

    /// Lets arrays that do not fit `input` as they are be given `turn` first.
    pub(crate) fn or_turned(mut self, input: &str, turn: Turn) -> Self {
        self.turns.insert(input.into(), turn);
        self
    }

    /// Matches the data against a model's inputs. Fails if a name or a shape does not fit, or there is no sample.
    pub fn samples(&self, inputs: &[Port]) -> Result<Samples> {
        Samples::new(self, inputs)
    }
}

/// Reads every array of an `.npz` file, or the one of an `.npy` file, whose name is then empty.
pub fn read_npz(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    let table = Table::open(path.as_ref())?;
    table.read_all().map_err(|error| table.blame(error))
}

/// Reads one inference from a file: an array for each of `inputs`, in its shape and in a type that converts to its own.
///
/// State that the file lacks is as before a first run. A model with a key-value cache needs only its tokens.
pub fn read_inputs(path: impl AsRef<Path>, inputs: &[Port]) -> Result<Vec<Tensor>> {
    let (path, table) = (path.as_ref(), Table::open(path.as_ref())?);
    let given = Given::new(inputs, false, |port| table.has_input(port));
    let tensors = given.completed(inputs, table.read_whole(&given.among(inputs)).in_file(path)?)?;
    convert_inputs(&tensors, inputs).in_file(path)?;
    Ok(tensors)
}

pub(crate) fn convert_inputs(tensors: &[Tensor], inputs: &[Port]) -> Result<Vec<Tensor>> {
    let converted = |(tensor, input): (&Tensor, &Port)| {
        convert(tensor, &input.ty.elem).map_err(|error| error.within(format_args!("input {}", quoted(&input.name))))
    };
    tensors.iter().zip(inputs).map(converted).collect()
}
