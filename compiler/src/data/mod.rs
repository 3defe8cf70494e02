//! Data sets: NumPy files, folders of them, folders of images, text, and arrays in memory.

mod classes;
mod folder;
mod hash;
mod images;
mod label_file;
mod layout;
mod numpy;
mod samples;
mod table;
#[cfg(feature = "tokenizers")]
mod text;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

pub(crate) use classes::class_count_warning;
use folder::Folder;
pub(crate) use folder::files_in;
pub(crate) use hash::{SampleHash, record_calibration_set, recorded_calibration_samples};
pub use images::{Fit, ImageOptions, Preset};
pub(crate) use numpy::ResultWriter;
pub use numpy::{NpzWriter, write_npz};
use qcc_ir::Tensor;
pub use samples::Samples;
pub(crate) use table::take_rows;
use table::{Column, Table};

use crate::inputs::{Given, convert_inputs};
use crate::model::Turn;
use crate::{Model, Port};
use qcc_ir::diagnostic::{InFile, Result};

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
    /// Unless it is empty, the numbers in `groups` are places in this list.
    group_names: Arc<[String]>,
}

#[derive(Clone)]
enum Source {
    Tables(Vec<Arc<Table>>),
    Folder(Arc<Folder>, ImageOptions),
    #[cfg(feature = "tokenizers")]
    Text(Arc<text::Text>),
}

impl Source {
    fn is_text(&self) -> bool {
        !matches!(self, Self::Tables(_) | Self::Folder(..))
    }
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
        Self {
            source,
            limit: usize::MAX,
            is_for_float: false,
            carries_state: false,
            turns: HashMap::new(),
            group_names: Arc::default(),
        }
    }

    /// At most `count` samples, spread evenly, so that a set sorted by class keeps its mix.
    ///
    /// Where state is carried from sample to sample, they are the first `count`.
    #[must_use]
    pub fn limit(self, count: usize) -> Self {
        Self { limit: count, ..self }
    }

    /// Gives the groups names. Each number in an array called `groups` is then a place in `names`.
    #[must_use]
    pub fn group_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { group_names: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Notes whether the data also feeds `other` as plain numbers. Its integers are then real values to a quantized
    /// input too, unless they are of that input's own type.
    pub(crate) fn shared_with(&self, other: &Model) -> Self {
        Self { is_for_float: other.inputs().iter().all(|input| !input.ty.elem.is_quantized()), ..self.clone() }
    }

    /// Says whether a model's [state](Model::with_state) is carried from sample to sample even if the data has arrays for it.
    #[must_use]
    pub fn carrying_state(self, carries_state: bool) -> Self {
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
