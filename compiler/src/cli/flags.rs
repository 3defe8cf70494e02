//! Groups of flags that several commands share.

use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::PossibleValuesParser;
use qcc_cpu::Isa;
use qcc_ir::{Dim, Rounding, Tensor};

use super::quantize::one_of;
use super::words::{parse_channels, parse_fraction, parse_shape, parse_size, parse_state, parse_value, read_classes};
use crate::{Compiler, Dataset, Fit, ImageOptions, Layout, LoadOptions, Model, Preset, SessionOptions, Tokenizer};
use qcc_ir::diagnostic::{Error, Result};

const MAX_THREADS: i64 = 1024;

/// The model, and how to read it.
#[derive(Args)]
pub(super) struct ModelFlags {
    /// An .onnx, .tflite, .qir or .qcm file
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    #[command(flatten)]
    pub options: LoadFlags,
}

impl ModelFlags {
    pub fn load(&self, compiler: &Compiler) -> Result<Model> {
        compiler.load(&self.path, &self.options.options())
    }
}

#[derive(Args)]
pub(super) struct LoadFlags {
    /// Fix an input's shape, as in input=1x3x224x224 (? leaves a size free), or a free dimension, as in batch=1
    #[arg(long, value_name = "NAME=SHAPE", value_parser = parse_shape, help_heading = "Reading the model")]
    shape: Vec<(String, Vec<Dim>)>,
    /// Make an input a constant, as in sr=16000: one number, or one for each element with commas between
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_value, help_heading = "Reading the model")]
    fix: Vec<(String, Tensor)>,
    /// Make these tensors the outputs, and leave out what follows them
    #[arg(long, value_name = "TENSOR", value_delimiter = ',', help_heading = "Reading the model")]
    cut_at: Vec<String>,
    /// How integer operators rescale: fixed-point gives the bits of LiteRT's reference kernels [default: the file's
    /// way, or the target's]
    #[arg(long, ignore_case = true, value_parser = one_of(Rounding::ALL, Rounding::name), help_heading = "Reading the model")]
    rounding: Option<Rounding>,
}

impl LoadFlags {
    pub fn options(&self) -> LoadOptions {
        let mut options = LoadOptions::default();
        for name in &self.cut_at {
            options = options.cut_at(name);
        }
        for (name, dims) in &self.shape {
            options = options.shape(name, dims);
        }
        for (name, value) in &self.fix {
            options = options.fix(name, value.clone());
        }
        if let Some(rounding) = self.rounding {
            options = options.rounding(rounding);
        }
        options
    }
}

/// The outputs that return as inputs.
#[derive(Args)]
pub(super) struct StateFlags {
    /// Feed an output back as an input, from zeros [default: the pairs that the file names]
    #[arg(long, value_name = "OUT=IN", value_parser = parse_state, help_heading = "Running")]
    state: Vec<(String, String)>,
}

impl StateFlags {
    pub fn on_model(&self, model: Model) -> Result<Model> {
        if self.state.is_empty() { Ok(model) } else { model.with_state(self.state.clone()) }
    }

    /// State that is asked for is carried, even if the data has arrays for it.
    pub fn on_data(&self, data: Dataset) -> Dataset {
        data.carrying_state(!self.state.is_empty())
    }
}

/// What runs the model.
#[derive(Args)]
pub(super) struct BackendFlags {
    /// What runs the model: cpu (the default), reference, cuda, cuda-emulated, or one that was added
    #[arg(long, value_name = "NAME", help_heading = "Running")]
    pub backend: Option<String>,
    /// Run on the CPU the nodes that the back end cannot run, in place of refusing them
    #[arg(long, help_heading = "Running")]
    cpu_fallback: bool,
    /// How many threads to use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_THREADS), help_heading = "Running")]
    pub threads: Option<u16>,
    /// The instruction set of the CPU's kernels
    #[arg(long, ignore_case = true, help_heading = "Running", value_parser = PossibleValuesParser::new(
        ["auto", "portable", "avx2", "avx-vnni", "avx512", "avx512-vnni", "amx", "neon", "neon-dot", "neon-i8mm"]
    ))]
    isa: Option<String>,
}

impl BackendFlags {
    /// The compiler and the options that these flags ask for.
    pub fn apply(&self, mut compiler: Compiler) -> Result<(Compiler, SessionOptions)> {
        let mut options = SessionOptions::default().cpu_fallback(self.cpu_fallback);
        if let Some(isa) = &self.isa {
            compiler = compiler.with_isa(isa.parse::<Isa>().map_err(Error::options)?);
        }
        if let Some(backend) = &self.backend {
            options = options.backend(compiler.backend(backend)?.name());
        }
        if let Some(threads) = self.threads {
            options = options.threads(threads.into());
        }
        Ok((compiler, options))
    }
}

/// How a data set is read. Each command names the data with a flag of its own.
#[derive(Args)]
pub(super) struct DataFlags {
    /// Use at most N samples, spread evenly over the data
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Data")]
    limit: Option<u32>,
    /// Read the data as a file of plain text, with this tokenizer.json
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    tokenizer: Option<PathBuf>,
    /// Prepare images as a family of models expects; the flags below override it
    #[arg(long, ignore_case = true, help_heading = "Folders of images")]
    preset: Option<Preset>,
    /// What to do with an image of other proportions [default: crop]
    #[arg(long, ignore_case = true, help_heading = "Folders of images")]
    fit: Option<Fit>,
    /// Scale the shorter side to this size before cropping the middle
    #[arg(long, value_name = "PIXELS", help_heading = "Folders of images")]
    resize: Option<u32>,
    /// The size to feed a model that leaves it free
    #[arg(long, visible_alias = "crop", value_name = "WxH", value_parser = parse_size, help_heading = "Folders of images")]
    image_size: Option<[u32; 2]>,
    /// Where the input has its channels, if its shape does not show it
    #[arg(long, ignore_case = true, help_heading = "Folders of images")]
    layout: Option<Layout>,
    /// Put blue first
    #[arg(long, help_heading = "Folders of images")]
    bgr: bool,
    /// Multiply each pixel, 0 to 255, by this number or fraction [default: 1/255]
    #[arg(long, value_name = "X", value_parser = parse_fraction, help_heading = "Folders of images")]
    scale: Option<f32>,
    /// Then subtract this: one number, or one for each channel
    #[arg(long, value_name = "R,G,B", value_parser = parse_channels, allow_hyphen_values = true, help_heading = "Folders of images")]
    mean: Option<[f32; 3]>,
    /// Then divide by this: one number, or one for each channel
    #[arg(long, value_name = "R,G,B", value_parser = parse_channels, help_heading = "Folders of images")]
    std: Option<[f32; 3]>,
    /// The classes' names in the model's order, one to a line [default: alphabetical]
    #[arg(long, value_name = "FILE", help_heading = "Folders of images")]
    classes: Option<PathBuf>,
}

impl DataFlags {
    pub fn open(&self, path: &Path) -> Result<Dataset> {
        let dataset = match &self.tokenizer {
            Some(tokenizer) => Dataset::open_text(path, &Tokenizer::open(tokenizer)?)?,
            None => Dataset::open_with(path, &self.image_options()?)?,
        };
        Ok(dataset.limit(self.limit.map_or(usize::MAX, |limit| limit as usize)))
    }

    fn image_options(&self) -> Result<ImageOptions> {
        let mut options = ImageOptions::default();
        if let Some(preset) = self.preset {
            options = options.preset(preset);
        }
        if let Some(fit) = self.fit {
            options = options.fit(fit);
        }
        if let Some(side) = self.resize {
            options = options.resize(side);
        }
        if let Some([width, height]) = self.image_size {
            options = options.size(width, height);
        }
        if let Some(layout) = self.layout {
            options = options.layout(layout);
        }
        if self.bgr {
            options = options.bgr(true);
        }
        if let Some(scale) = self.scale {
            options = options.scale(scale);
        }
        if let Some(mean) = self.mean {
            options = options.mean(mean);
        }
        if let Some(std) = self.std {
            options = options.std(std);
        }
        if let Some(path) = &self.classes {
            options = options.classes(read_classes(path)?);
        }
        Ok(options)
    }
}
