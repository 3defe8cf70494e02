//! Keywords as the library's options.

use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use qcc::cli::shared::{self, Files};
use qcc::ir::Rounding;
use qcc::ir::settings::Method;
use qcc::passes::quantize::Io;
use qcc::{
    Compiler, Dataset, EvalOptions, Format, ImageOptions, LoadOptions, Loss, Mode, Optimizer, QuantizeOptions, Ranges,
    Repair, Result, Schedule, SessionOptions, Tokenizer, TrainOptions, read_recipe,
};

use crate::arrays::{Encoded, decoded};
use crate::keywords::{Keywords, one_of, variant};

const MAX_THREADS: usize = 1024;

/// Calls a builder's method for an option that was given.
macro_rules! set {
    ($options:ident.$method:ident($value:expr)) => {
        if let Some(value) = $value {
            $options = $options.$method(value);
        }
    };
}
pub(crate) use set;

/// A path or batches of named arrays, and the names of its groups.
#[derive(FromPyObject)]
pub struct Data(Stored, Vec<String>);

#[derive(FromPyObject)]
enum Stored {
    OnDisk(PathBuf),
    InMemory(Vec<Vec<(String, Encoded)>>),
}

/// How data sets are read.
#[derive(Default)]
pub struct Reading {
    limit: Option<usize>,
    tokenizer: Option<Tokenizer>,
    images: ImageOptions,
}

impl Reading {
    pub fn open(&self, Data(stored, group_names): Data, role: &str, files: &mut Files) -> Result<Dataset> {
        let mut dataset = match stored {
            Stored::OnDisk(path) => {
                files.also_reads(role, path.clone());
                match &self.tokenizer {
                    Some(tokenizer) => Dataset::open_text(path, tokenizer)?,
                    None => Dataset::open_with(path, &self.images)?,
                }
            }
            Stored::InMemory(_) if self.tokenizer.is_some() => {
                return Err(qcc::Error::options("`tokenizer` is for a file of text, but the data is arrays"));
            }
            Stored::InMemory(batches) => {
                let named = |(name, array)| Ok((name, decoded(array)?));
                let batch = |arrays: Vec<_>| arrays.into_iter().map(named).collect::<Result<Vec<_>>>();
                Dataset::from_batches(batches.into_iter().map(batch).collect::<Result<Vec<_>>>()?)
            }
        };
        set!(dataset.limit(self.limit));
        Ok(dataset.group_names(group_names))
    }
}

impl Keywords {
    /// A file that is read, and so must not be written.
    pub fn input(&mut self, name: &str, files: &mut Files) -> Result<Option<PathBuf>> {
        Ok(self.path(name)?.inspect(|path| files.also_reads(&format!("`{name}`"), path.clone())))
    }

    pub fn output(&mut self, name: &str, files: &mut Files) -> Result<Option<PathBuf>> {
        let Some(path) = self.path(name)? else { return Ok(None) };
        qcc_formats::files::check_writable(&path)?;
        files.also_writes(&format!("`{name}`"), path.clone());
        Ok(Some(path))
    }

    /// `None` if no option changes how a model is read.
    pub fn loading(&mut self) -> Result<Option<LoadOptions>> {
        if !["cut_at", "shape", "fix", "rounding"].iter().any(|name| self.has(name)) {
            return Ok(None);
        }
        let mut options = LoadOptions::default();
        for name in self.list("cut_at", str::parse::<String>)? {
            options = options.cut_at(name);
        }
        for (name, dims) in self.all("shape", shared::parse_shape)? {
            options = options.shape(name, dims);
        }
        for (name, value) in self.all("fix", shared::parse_value)? {
            options = options.fix(name, value);
        }
        set!(options.rounding(self.with("rounding", one_of(Rounding::ALL, Rounding::name))?));
        Ok(Some(options))
    }

    pub fn state(&mut self) -> Result<Vec<(String, String)>> {
        self.all("state", shared::parse_state)
    }

    pub fn running(&mut self, mut compiler: Compiler) -> Result<(Compiler, SessionOptions)> {
        set!(compiler.with_isa(self.get("isa")?));
        let mut options = SessionOptions::default().cpu_fallback(self.switch("cpu_fallback")?);
        if let Some(backend) = self.get::<String>("backend")? {
            options = options.backend(compiler.backend(&backend)?.name());
        }
        set!(options.threads(self.within("threads", 0..=MAX_THREADS)?));
        Ok((compiler, options))
    }

    pub fn reading(&mut self, files: &mut Files) -> Result<Reading> {
        let mut images = ImageOptions::default();
        set!(images.preset(self.with("preset", variant)?));
        set!(images.fit(self.with("fit", variant)?));
        set!(images.resize(self.get("resize")?));
        if let Some([width, height]) =
            self.with("crop", shared::parse_size)?.or(self.with("image_size", shared::parse_size)?)
        {
            images = images.size(width, height);
        }
        set!(images.layout(self.with("layout", variant)?));
        set!(images.bgr(self.switch("bgr")?.then_some(true)));
        set!(images.scale(self.with("scale", shared::parse_fraction)?));
        set!(images.mean(self.with("mean", shared::parse_channels)?));
        set!(images.std(self.with("std", shared::parse_channels)?));
        set!(images.classes(self.input("classes", files)?.as_deref().map(shared::read_classes).transpose()?));
        let tokenizer = self.input("tokenizer", files)?.map(Tokenizer::open).transpose()?;
        Ok(Reading { limit: self.within("limit", 1..=u32::MAX as usize)?, tokenizer, images })
    }

    /// What `quantize` and `train` share, for a model that will be written to `output`.
    pub fn quantizing(
        &mut self,
        mut options: QuantizeOptions,
        output: Option<&Path>,
        files: &mut Files,
    ) -> Result<QuantizeOptions> {
        let format =
            output.map(Format::of).transpose()?.filter(|format| matches!(format, Format::Onnx | Format::Tflite));
        set!(options.target(self.get::<String>("target")?.or(format.map(|format| format.name().into()))));
        set!(options.mode(self.with("mode", one_of(Mode::ALL, Mode::name))?));
        set!(options.weight_bits(self.within("weight_bits", 2..=8)?));
        set!(options.activation_bits(self.within("activation_bits", 2..=16)?));
        set!(options.io(self.with("io", one_of(Io::ALL, Io::name))?));
        set!(options.method(self.with("method", one_of(Method::ALL, Method::name))?));
        set!(options.percentile(self.get("percentile")?));
        set!(options.recipe(self.input("recipe", files)?.map(read_recipe).transpose()?));
        set!(options.label_offset(self.get("label_offset")?));
        for repair in self.list("without", one_of(Repair::ALL, Repair::name))? {
            options = options.without(repair);
        }
        Ok(options
            .require_integer(self.switch("require_integer")?)
            .move_trained_grids(self.switch("move_trained_grids")?)
            .full_range_weights(self.switch("full_range_weights")?))
    }

    pub fn training(&mut self) -> Result<TrainOptions> {
        let mut options = TrainOptions::default();
        set!(options.epochs(self.get("epochs")?));
        set!(options.batch_size(self.get("batch_size")?));
        set!(options.learning_rate(self.get("lr")?.or(self.get("learning_rate")?)));
        set!(options.loss(self.with("loss", one_of(Loss::ALL, Loss::name))?));
        set!(options.optimizer(self.with("optimizer", one_of(Optimizer::ALL, Optimizer::name))?));
        set!(options.schedule(self.with("schedule", one_of(Schedule::ALL, Schedule::name))?));
        set!(options.ranges(self.with("ranges", one_of(Ranges::ALL, Ranges::name))?));
        set!(options.delay(self.get("delay")?));
        set!(options.seed(self.get("seed")?));
        Ok(options)
    }

    pub fn testing(&mut self) -> Result<EvalOptions> {
        let mut options = EvalOptions::default();
        set!(options.timing(self.with("seconds", shared::parse_seconds)?));
        set!(options.label_offset(self.get("label_offset")?));
        Ok(options
            .max_drop(self.with("max_drop", shared::parse_points)?)
            .min_sqnr(self.get::<f64>("min_sqnr")?)
            .max_ms(self.get::<f64>("max_ms")?)
            .max_bytes(self.with("max_bytes", shared::parse_bytes)?))
    }
}
