//! `qcc quantize`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use qcc_ir::settings::Method;
use qcc_passes::quantize::Io;

use super::flags::{BackendFlags, DataFlags, LoadFlags};
use super::opt::readable;
use super::overlap::Files;
use super::print;
use crate::text::{Columns, byte_size};
use crate::{Compiler, Mode, Profile, QuantizeOptions, Quantized, Repair, read_recipe, write_recipe};
use qcc_formats::Format;
use qcc_formats::files::{check_writable, extension};
use qcc_ir::diagnostic::{InFile, Result, quoted};

/// A parser for one of `values` by its name, in any letter case.
pub(super) fn one_of<T: Copy + Send + Sync + 'static>(
    values: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let names = PossibleValuesParser::new(values.iter().copied().map(name));
    names.map(move |word| {
        *values
            .iter()
            .find(|&&value| name(value).eq_ignore_ascii_case(&word))
            .expect("the parser takes only these names")
    })
}

#[derive(clap::Args)]
pub(super) struct Quantize {
    /// An .onnx, .tflite, .qir or .qcm file
    #[arg(required_unless_present = "list_passes")]
    model: Option<PathBuf>,
    /// Where to write the model: a name that ends in .qir, .qcm, .onnx or .tflite
    #[arg(short, long, value_name = "OUT", required_unless_present = "list_passes")]
    output: Option<PathBuf>,
    /// Statistics from `qcc calibrate`; give the flag again to merge several
    #[arg(long, value_name = "FILE")]
    profile: Vec<PathBuf>,
    /// Raise the layers that cost least, to give the worst output this SQNR, on a quarter of the samples set aside
    #[arg(long, value_name = "DB", help_heading = "Quality")]
    min_sqnr: Option<f64>,
    /// The same, until top-1 is at most this far below float; the data needs labels
    #[arg(long, value_name = "POINTS", help_heading = "Quality")]
    max_drop: Option<f64>,
    /// Where to write the recipe [default with a quality target: OUT's name, ending in .recipe.toml]
    #[arg(long, value_name = "FILE.toml", help_heading = "Quality")]
    write_recipe: Option<PathBuf>,
    /// Let every sample set ranges, and do not measure or repair the result
    #[arg(long, conflicts_with_all = ["min_sqnr", "max_drop"], help_heading = "Quality")]
    no_check: bool,
    /// Write the model that simulates quantization in float, to train elsewhere
    #[arg(long, conflicts_with_all = ["min_sqnr", "max_drop", "require_integer", "io", "mode"])]
    simulated: bool,
    #[command(flatten)]
    samples: SampleFlags,
    #[command(flatten)]
    settings: QuantizeFlags,
    #[command(flatten)]
    loading: LoadFlags,
    /// List the stages of quantizing, in order
    #[arg(long, help_heading = "Stages")]
    list_passes: bool,
    /// Print the IR on standard error after these stages, or after all
    #[arg(long, value_name = "STAGE|all", value_delimiter = ',', help_heading = "Stages")]
    print_after: Vec<String>,
    /// Stop after this stage, and write the model as it is then
    #[arg(long, value_name = "STAGE", conflicts_with_all = ["min_sqnr", "max_drop"], help_heading = "Stages")]
    stop_after: Option<String>,
}

/// The samples to calibrate on, and what runs them.
#[derive(clap::Args)]
pub(super) struct SampleFlags {
    /// Samples like those that the model will see; a model that carries its ranges needs none
    #[arg(long, value_name = "DATA")]
    calib: Option<PathBuf>,
    /// Feed this output back as this input, sample after sample, and give both one grid
    #[arg(long, value_name = "OUT=IN", value_parser = super::words::parse_state)]
    state: Vec<(String, String)>,
    #[command(flatten)]
    backend: BackendFlags,
    #[command(flatten)]
    reading: DataFlags,
}

impl SampleFlags {
    pub fn apply(&self, compiler: Compiler) -> Result<(Compiler, QuantizeOptions)> {
        let (compiler, session) = self.backend.apply(compiler)?;
        let mut options = QuantizeOptions::default().session(session);
        for (output, input) in &self.state {
            options = options.state(output, input);
        }
        if let Some(path) = &self.calib {
            options = options.calibration(self.reading.open(path)?);
        }
        Ok((compiler, options))
    }
}

/// What the quantized model should be like.
#[derive(clap::Args)]
#[command(next_help_heading = "Quantizing")]
pub(super) struct QuantizeFlags {
    /// Whose rules to obey: a back end's name, or a runtime's such as onnx or tflite [default: OUT's format, else cpu]
    #[arg(long, value_name = "NAME")]
    target: Option<String>,
    /// What is quantized; auto chooses, and raises layers where the result is not close to float
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = one_of(Mode::ALL, Mode::name))]
    mode: Mode,
    /// The width of weights [default: 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(2..=8))]
    weight_bits: Option<u8>,
    /// The width of activations [default: 8, and 16 where that costs little and the target allows]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(2..=16))]
    activation_bits: Option<u8>,
    /// The types of the model's inputs and outputs
    #[arg(long, default_value = "float", ignore_case = true, value_parser = one_of(Io::ALL, Io::name))]
    io: Io,
    /// The axis order of the written model's image inputs and outputs; the samples keep the source's [default: the source's]
    #[arg(long, value_name = "LAYOUT", ignore_case = true)]
    io_layout: Option<crate::Layout>,
    /// Fail, naming each node, unless the result is integer-only
    #[arg(long)]
    require_integer: bool,
    /// Settings layer by layer
    #[arg(long, value_name = "FILE.toml")]
    recipe: Option<PathBuf>,
    /// How activations' ranges are chosen [default: mse]
    #[arg(long, ignore_case = true, value_parser = one_of(Method::ALL, Method::name))]
    method: Option<Method>,
    /// Choose the ranges that hold this share of the values [default for --method percentile: 99.99]
    #[arg(long, value_name = "PERCENT")]
    percentile: Option<f32>,
    /// Leave out these repairs
    #[arg(long, value_name = "REPAIR", value_delimiter = ',', ignore_case = true, value_parser = one_of(Repair::ALL, Repair::name))]
    without: Vec<Repair>,
    /// Move a trained grid that breaks the target's rules, and report the loss, rather than refuse it
    #[arg(long)]
    move_trained_grids: bool,
    /// Let weights use their whole range; without VNNI, qcc is then slower and ONNX Runtime saturates
    #[arg(long)]
    full_range_weights: bool,
    /// Print what each pass did or declined, and why
    #[arg(long)]
    remarks: bool,
    /// Add this to each label: 1 for a model whose class 0 is the background
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true, help_heading = "Data")]
    pub label_offset: i32,
}

impl QuantizeFlags {
    /// `options` with these flags, for a model that will be written to `output`.
    pub fn apply(&self, mut options: QuantizeOptions, output: &Path) -> Result<QuantizeOptions> {
        Format::of(output)?;
        check_writable(output)?;
        let format = Some(extension(output)).filter(|format| qcc_formats::rules(format).is_some());
        if let Some(target) = self.target.clone().or(format) {
            options = options.target(target);
        }
        if let Some(bits) = self.weight_bits {
            options = options.weight_bits(bits);
        }
        if let Some(bits) = self.activation_bits {
            options = options.activation_bits(bits);
        }
        if let Some(method) = self.method {
            options = options.method(method);
        }
        if let Some(percentile) = self.percentile {
            options = options.percentile(percentile);
        }
        for &repair in &self.without {
            options = options.without(repair);
        }
        if let Some(path) = &self.recipe {
            options = options.recipe(read_recipe(path)?);
        }
        let options = options.mode(self.mode).io(self.io).require_integer(self.require_integer);
        let options = options.label_offset(self.label_offset.into());
        Ok(options.move_trained_grids(self.move_trained_grids).full_range_weights(self.full_range_weights))
    }

    /// Saves the model, and says what was written.
    pub fn save(&self, compiler: &Compiler, quantized: &Quantized, source: &Path, output: &Path) -> Result<()> {
        quantized.remarks.iter().filter(|_| self.remarks).for_each(print::remark);
        let before = qcc_formats::stored_bytes(source);
        let rearranged =
            self.io_layout.map(|layout| quantized.model.with_io_layout(layout)).transpose().in_file(source)?;
        rearranged.as_ref().unwrap_or(&quantized.model).save_with(output, compiler.progress())?;
        let sizes = before.zip(qcc_formats::stored_bytes(output)).map(|(before, after)| {
            format!(", {} ({:.1}% of the source)", byte_size(after), 100.0 * after as f64 / before as f64)
        });
        print::result(format_args!(
            "wrote {}: {}{}\n",
            output.display(),
            describe(quantized),
            sizes.unwrap_or_default()
        ))?;
        let Some(arena) = qcc_formats::arena_bytes(output) else { return Ok(()) };
        print::result(format_args!("TFLite Micro needs an arena of at most {arena} bytes ({})\n", byte_size(arena)))
    }
}

fn describe(quantized: &Quantized) -> String {
    if let Some(stage) = &quantized.stopped_after {
        return format!("stopped after {}", quoted(stage));
    }
    if let Some(layers) = quantized.layers.as_ref().filter(|layers| !layers.is_empty()) {
        return format!("{} mode, with layers: {layers}", quantized.mode.name());
    }
    match quantized.model.float_ops().len() {
        0 => "integer-only".into(),
        count => format!("{count} nodes compute in float (`qcc inspect` says why)"),
    }
}

impl Quantize {
    pub fn describe(&self, files: &mut Files) {
        if let Some(path) = self.implied_recipe() {
            files.also_writes("the recipe that is found", path);
        }
    }

    /// Where a quality target's recipe goes, unless the user has said.
    fn implied_recipe(&self) -> Option<PathBuf> {
        let is_implied = self.write_recipe.is_none() && self.min_sqnr.or(self.max_drop).is_some();
        self.output.as_ref().filter(|_| is_implied).map(|output| output.with_extension("recipe.toml"))
    }

    pub fn run(self, compiler: Compiler) -> Result<()> {
        let (Some(source), Some(output), false) = (&self.model, &self.output, self.list_passes) else {
            let mut list = Columns::left_aligned();
            compiler.stages().for_each(|stage| list.row([stage.name(), stage.summary()]));
            return print::result(list);
        };
        let (compiler, options) = self.samples.apply(compiler)?;
        let options = self.apply(self.settings.apply(options, output)?)?;
        let printer = Printer::new(&compiler, &self.print_after)?;
        let options = printer.watch(options);
        let recipe_path = self.write_recipe.clone().or(self.implied_recipe());
        if let Some(path) = &recipe_path {
            check_writable(path)?;
            crate::quantize::check_replaceable(path)?;
        }

        let convert = if self.simulated { Compiler::simulate } else { Compiler::quantize };
        let quantized = convert(&compiler, compiler.load(source, &self.loading.options())?, &options)?;
        printer.name_skipped_stages();
        self.settings.save(&compiler, &quantized, source, output)?;
        match &quantized.check {
            Some(check) => print::result(check)?,
            None if options.data.is_some() || self.stop_after.is_some() => print::result("nothing was checked\n")?,
            None => print::result("nothing was checked: give --calib DATA to measure how close it is to float\n")?,
        }
        let Some(path) = recipe_path else { return Ok(()) };
        write_recipe(&path, &quantized.recipe)?;
        let quality = quantized.check.and_then(|check| check.quality).map(|quality| format!(": {quality}"));
        print::result(format_args!("wrote {}{}\n", path.display(), quality.unwrap_or_default()))
    }

    fn apply(&self, mut options: QuantizeOptions) -> Result<QuantizeOptions> {
        if let Some(decibels) = self.min_sqnr {
            options = options.min_sqnr(decibels);
        }
        if let Some(points) = self.max_drop {
            options = options.max_drop(points);
        }
        if let Some(stage) = &self.stop_after {
            options = options.stop_after(stage);
        }
        if let Some((first, others)) = self.profile.split_first() {
            let mut merged = Profile::load(first)?;
            for path in others {
                merged.merge(&Profile::load(path)?).in_file(path)?;
            }
            options = options.profile(merged);
        }
        Ok(options.check(!self.no_check))
    }
}

/// `--print-after`.
pub struct Printer {
    prints_all: bool,
    /// The stages that were asked for, and have not run yet.
    waiting: Arc<Mutex<BTreeSet<String>>>,
}

impl Printer {
    pub fn new(compiler: &Compiler, names: &[String]) -> Result<Self> {
        let is_all = |name: &&String| name.eq_ignore_ascii_case("all");
        let stages = compiler.stage_list();
        let mut waiting = BTreeSet::new();
        for name in names.iter().filter(|name| !is_all(name)) {
            waiting.insert(stages.get(stages.position(name.trim())?).name().to_owned());
        }
        Ok(Self { prints_all: names.iter().any(|name| is_all(&name)), waiting: Arc::new(waiting.into()) })
    }

    pub fn watch(&self, options: QuantizeOptions) -> QuantizeOptions {
        let prints_all = self.prints_all;
        let waiting = self.waiting.clone();
        options.after_each_stage(move |stage, graph| {
            if waiting.lock().unwrap_or_else(PoisonError::into_inner).remove(stage) || prints_all {
                print::remark(format_args!("after {stage}:\n{}", readable(graph)));
            }
        })
    }

    pub fn name_skipped_stages(&self) {
        for stage in self.waiting.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            print::remark(format_args!("the stage {} did not run on this model", quoted(stage)));
        }
    }
}
