//! The long jobs.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use qcc::cli::shared::{self, Files, Printer};
use qcc::{
    Compiler, Dataset, Error, EvalOptions, Evaluation, Format, Layout, LoadOptions, Model, Profile, Progress,
    QuantizeOptions, Quantized, Result, SessionOptions, write_recipe,
};

use crate::errors::exception;
use crate::keywords::{Keywords, variant};
use crate::model::Source;
use crate::observer::observed;
use crate::options::{Data, Reading, set};

/// What every job reads from its keywords.
struct Job {
    keywords: Keywords,
    compiler: Compiler,
    progress: Progress,
    session: SessionOptions,
    loading: Option<LoadOptions>,
    reading: Reading,
    files: Files,
}

/// The figures as JSON, the sums for merging, and the thresholds that were missed.
type Evaluated = (String, Cow<'static, [u8]>, Option<PyErr>);

/// The contents of a `.qcm` file, unless the model was written to `output`.
type Converted = Option<Cow<'static, [u8]>>;

fn run<T: Send>(py: Python<'_>, mut keywords: Keywords, work: impl FnOnce(Job) -> Result<T> + Send) -> PyResult<T> {
    let is_quiet = keywords.switch("quiet").map_err(exception)?;
    observed(py, is_quiet, |progress| {
        let mut files = Files::default();
        let trace = keywords.output("trace", &mut files)?;
        let (compiler, session) = keywords.running(Compiler::new().with_progress(progress.clone()))?;
        let (loading, reading) = (keywords.loading()?, keywords.reading(&mut files)?);
        let job = Job { keywords, compiler, progress, session, loading, reading, files };
        match trace {
            Some(path) => shared::record_trace(&path, || work(job)),
            None => work(job),
        }
    })
}

impl Job {
    fn model(&mut self, source: &Source, role: &str) -> Result<Model> {
        let model = source.load(&self.compiler, self.loading.as_ref())?;
        model.path().inspect(|&path| self.files.also_reads(role, path.into()));
        Ok(model)
    }

    fn data(&mut self, data: Option<Data>, role: &str) -> Result<Option<Dataset>> {
        data.map(|data| self.reading.open(data, role, &mut self.files)).transpose()
    }

    /// The last step before the work starts.
    fn check(&self, command: &str) -> Result<()> {
        self.keywords.finish(command)?;
        self.files.check()
    }

    fn sampling(&mut self, calib: Option<Data>) -> Result<QuantizeOptions> {
        let mut options = QuantizeOptions::default().session(self.session.clone());
        for (output, input) in self.keywords.state()? {
            options = options.state(output, input);
        }
        set!(options.calibration(self.data(calib, "`calib`")?));
        Ok(options)
    }

    fn testing(
        &mut self,
        model: &Source,
        data: Data,
        against: Option<Source>,
    ) -> Result<(Model, Dataset, EvalOptions)> {
        let mut options = self.keywords.testing()?.session(self.session.clone());
        set!(options.against(against.map(|against| self.model(&against, "`against`")).transpose()?));
        let state = self.keywords.state()?;
        let data = self.reading.open(data, "`data`", &mut self.files)?.carrying_state(!state.is_empty());
        Ok((self.model(model, "the model")?.with_state(state)?, data, options))
    }
}

/// Where a quantized model goes.
struct Delivery {
    output: Option<PathBuf>,
    io_layout: Option<Layout>,
    prints_remarks: bool,
}

impl Delivery {
    fn of(job: &mut Job) -> Result<Self> {
        Ok(Self {
            output: job.keywords.output("output", &mut job.files)?,
            io_layout: job.keywords.with("io_layout", variant)?,
            prints_remarks: job.keywords.switch("remarks")?,
        })
    }

    fn deliver(&self, quantized: &Quantized, progress: &Progress) -> Result<Converted> {
        quantized.remarks.iter().filter(|_| self.prints_remarks).for_each(shared::remark);
        let rearranged = self.io_layout.map(|layout| quantized.model.with_io_layout(layout)).transpose()?;
        let model = rearranged.as_ref().unwrap_or(&quantized.model);
        match &self.output {
            Some(path) => model.save_with(path, progress).map(|()| None),
            None => Ok(Some(model.to_bytes(Format::Qcm)?.into())),
        }
    }
}

#[derive(FromPyObject)]
pub enum ProfileSource {
    Bytes(PyBackedBytes),
    File(PathBuf),
}

fn merged(sources: &[ProfileSource], files: &mut Files) -> Result<Option<Profile>> {
    let mut total: Option<Profile> = None;
    for source in sources {
        let profile = match source {
            ProfileSource::Bytes(bytes) => Profile::from_bytes(bytes)?,
            ProfileSource::File(path) => {
                files.also_reads("`profile`", path.clone());
                Profile::load(path)?
            }
        };
        match &mut total {
            Some(total) => total.merge(&profile)?,
            None => total = Some(profile),
        }
    }
    Ok(total)
}

fn evaluated(evaluation: &Evaluation) -> Result<Evaluated> {
    let json = serde_json::to_string(evaluation).map_err(Error::data)?;
    Ok((json, evaluation.to_bytes()?.into(), evaluation.check().err().map(exception)))
}

/// Gives the model, and the text that says how close it is.
#[pyfunction]
pub fn quantize(
    py: Python<'_>,
    model: Source,
    calib: Option<Data>,
    profiles: Vec<ProfileSource>,
    keywords: Keywords,
) -> PyResult<(Converted, Option<String>)> {
    run(py, keywords, |mut job| {
        const TARGETS: [&str; 2] = ["min_sqnr", "max_drop"];
        ["no_check", "stop_after", "simulated"].iter().try_for_each(|name| job.keywords.exclude(name, &TARGETS))?;
        job.keywords.exclude("simulated", &["require_integer", "io", "mode"])?;
        let delivery = Delivery::of(&mut job)?;
        let output = delivery.output.as_deref();
        let mut recipe = job.keywords.output("write_recipe", &mut job.files)?;
        if recipe.is_none() && TARGETS.iter().any(|name| job.keywords.has(name)) {
            recipe = output.map(|output| output.with_extension("recipe.toml"));
            recipe.iter().for_each(|path| job.files.also_writes("the recipe that is found", path.clone()));
        }

        let options = job.sampling(calib)?.check(!job.keywords.switch("no_check")?);
        let mut options = job.keywords.quantizing(options, output, &mut job.files)?;
        set!(options.min_sqnr(job.keywords.get("min_sqnr")?));
        set!(options.max_drop(job.keywords.get("max_drop")?));
        set!(options.stop_after(job.keywords.get::<String>("stop_after")?));
        set!(options.profile(merged(&profiles, &mut job.files)?));
        let printer = Printer::new(&job.compiler, &job.keywords.list("print_after", str::parse)?)?;
        let convert = if job.keywords.switch("simulated")? { Compiler::simulate } else { Compiler::quantize };
        let model = job.model(&model, "the model")?;
        job.check("quantize")?;
        recipe.as_deref().map(shared::check_replaceable).transpose()?;

        let quantized = convert(&job.compiler, model, &printer.watch(options))?;
        printer.name_skipped_stages();
        let converted = delivery.deliver(&quantized, &job.progress)?;
        recipe.map(|path| write_recipe(path, &quantized.recipe)).transpose()?;
        Ok((converted, quantized.check.map(|check| check.to_string())))
    })
}

/// Gives the profile's bytes, and its number of samples.
#[pyfunction]
pub fn calibrate(
    py: Python<'_>,
    model: Source,
    calib: Data,
    keywords: Keywords,
) -> PyResult<(Cow<'static, [u8]>, usize)> {
    run(py, keywords, |mut job| {
        let output = job.keywords.output("output", &mut job.files)?;
        let (options, model) = (job.sampling(Some(calib))?, job.model(&model, "the model")?);
        job.check("calibrate")?;
        let profile = job.compiler.calibrate(model, &options)?;
        output.map(|path| profile.save(path)).transpose()?;
        Ok((profile.to_bytes()?.into(), profile.sample_count()))
    })
}

#[pyfunction]
pub fn merge_profiles(profiles: Vec<ProfileSource>) -> PyResult<(Cow<'static, [u8]>, usize)> {
    let merge = || {
        let profile = merged(&profiles, &mut Files::default())?.ok_or_else(nothing_to_merge)?;
        Ok((profile.to_bytes()?.into(), profile.sample_count()))
    };
    merge().map_err(exception)
}

/// Gives the model, and its evaluation on `test`.
#[pyfunction]
pub fn train(
    py: Python<'_>,
    model: Source,
    data: Data,
    calib: Option<Data>,
    test: Option<Data>,
    keywords: Keywords,
) -> PyResult<(Converted, Option<Evaluated>)> {
    run(py, keywords, |mut job| {
        let delivery = Delivery::of(&mut job)?;
        let output = delivery.output.as_deref();
        let simulated = job.keywords.output("simulated", &mut job.files)?;
        simulated.as_deref().map(Format::of).transpose()?;
        let mut checkpoint = job.keywords.output("checkpoint", &mut job.files)?;
        if checkpoint.is_none() {
            checkpoint = output.map(|output| output.with_added_extension("checkpoint"));
            checkpoint.iter().for_each(|path| job.files.also_writes("the checkpoint", path.clone()));
        }
        let label_offset = job.keywords.get("label_offset")?.unwrap_or(0);
        let mut quantize = QuantizeOptions::default().session(job.session.clone()).label_offset(label_offset);
        set!(quantize.calibration(job.data(calib, "`calib`")?));
        let mut options =
            job.keywords.training()?.quantize(job.keywords.quantizing(quantize, output, &mut job.files)?);
        set!(options.checkpoint(checkpoint.as_ref()));
        let (data, test) = (job.reading.open(data, "`data`", &mut job.files)?, job.data(test, "`test`")?);
        let float = job.model(&model, "the model")?;
        job.check("train")?;
        test.iter().try_for_each(|test| test.samples(&float.inputs()).map(drop))?;

        let trained = job.compiler.train(float.clone(), &data, &options)?;
        let converted = delivery.deliver(&trained.quantized, &job.progress)?;
        simulated.map(|path| trained.simulated.save(path)).transpose()?;
        checkpoint.as_deref().filter(|path| path.exists()).map(remove).transpose()?;
        let options = EvalOptions::default().session(job.session).against(float).label_offset(label_offset);
        let options = options.timing(Duration::from_millis(100));
        let evaluate = |test| evaluated(&job.compiler.evaluate(&trained.quantized.model, &test, &options)?);
        Ok((converted, test.map(evaluate).transpose()?))
    })
}

fn remove(path: &Path) -> Result<()> {
    std::fs::remove_file(path).map_err(|cause| Error::from(cause).in_file(path))
}

#[pyfunction]
pub fn evaluate(
    py: Python<'_>,
    model: Source,
    data: Data,
    against: Option<Source>,
    outputs: Option<Data>,
    keywords: Keywords,
) -> PyResult<Evaluated> {
    run(py, keywords, |mut job| {
        job.keywords.switch("json")?;
        let (model, data, mut options) = job.testing(&model, data, against)?;
        set!(options.outputs(outputs.map(|it| Reading::default().open(it, "`outputs`", &mut job.files)).transpose()?));
        job.check("eval")?;
        evaluated(&job.compiler.evaluate(&model, &data, &options)?)
    })
}

#[pyfunction]
pub fn merge_evaluations(parts: Vec<PyBackedBytes>) -> PyResult<Evaluated> {
    let merge = || {
        let (first, others) = parts.split_first().ok_or_else(nothing_to_merge)?;
        let mut total = Evaluation::from_bytes(first)?;
        others.iter().try_for_each(|other| total.merge(&Evaluation::from_bytes(other)?))?;
        evaluated(&total)
    };
    merge().map_err(exception)
}

fn nothing_to_merge() -> Error {
    Error::data("there is nothing to merge")
}

/// Gives the page, its verdict and its figures.
#[pyfunction]
pub fn report(
    py: Python<'_>,
    model: Source,
    data: Data,
    against: Source,
    keywords: Keywords,
) -> PyResult<(String, String, Evaluated)> {
    run(py, keywords, |mut job| {
        let output = job.keywords.output("output", &mut job.files)?;
        let (model, data, options) = job.testing(&model, data, Some(against))?;
        job.check("report")?;
        let report = job.compiler.report(&model, &data, &options)?;
        output.map(|path| report.save(path)).transpose()?;
        Ok((report.html().into(), report.verdict().into(), evaluated(report.evaluation())?))
    })
}

/// After a failure, an older file is as it was.
#[pyfunction]
pub fn write_file(path: PathBuf, bytes: &[u8]) -> PyResult<()> {
    qcc_formats::files::write_atomically(&path, bytes).map_err(exception)
}
