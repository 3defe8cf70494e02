//! `qcc opt`.

use std::path::{Path, PathBuf};

use qcc_ir::Graph;
use qcc_ir::text::dot;
use qcc_passes::{Context, Pipeline, RemarkKind};

use super::flags::LoadFlags;
use super::overlap::Files;
use super::print;
use crate::Compiler;
use crate::text::Columns;
use qcc_formats::files::write_atomically;
use qcc_ir::diagnostic::{Error, Result, listed};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Emit {
    /// The text form of the IR
    Qir,
    /// A graph for Graphviz: pipe it into `dot -Tsvg`
    Dot,
}

#[derive(clap::Args)]
pub(super) struct Opt {
    /// An .onnx, .tflite, .qir or .qcm file
    #[arg(required_unless_present = "list_passes")]
    model: Option<PathBuf>,
    /// The passes to run, in order. `cleanup` stands for those that run before quantizing or compiling
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    passes: Vec<String>,
    /// Write the result to a model file, in place of printing it
    #[arg(short, long, value_name = "OUT.qir")]
    output: Option<PathBuf>,
    /// What to print
    #[arg(long, ignore_case = true, default_value = "qir")]
    emit: Emit,
    /// Print the values of large constants too, so that the text can be read back
    #[arg(long)]
    all_values: bool,
    /// List the passes
    #[arg(long)]
    list_passes: bool,
    /// Print the IR on standard error after these passes, or after all
    #[arg(long, value_name = "PASS|all", value_delimiter = ',')]
    print_after: Vec<String>,
    /// Make only the first N rewrites, to find the one at fault by bisection
    #[arg(long, value_name = "N")]
    stop_after: Option<usize>,
    /// Say what each pass did or declined to do, and why
    #[arg(long)]
    remarks: bool,
    #[command(flatten)]
    reading: LoadFlags,
}

impl Opt {
    pub fn describe(&self, files: &mut Files) {
        if matches!(self.emit, Emit::Qir) {
            files.allow_rewriting_the_model();
        }
    }

    pub fn run(self, compiler: Compiler) -> Result<()> {
        let Some(path) = self.model.as_ref().filter(|_| !self.list_passes) else {
            let mut list = Columns::left_aligned();
            compiler.passes().passes().for_each(|pass| list.row([pass.name(), pass.summary()]));
            return print::result(list);
        };
        let pipeline = self.passes.iter().try_fold(Pipeline::new(), |pipeline, name| match name.trim() {
            "cleanup" => Ok(pipeline.then(Pipeline::cleanup())),
            name => compiler.passes().select([name]).map(|pass| pipeline.then(pass)),
        })?;
        compiler.passes().select(self.print_after.iter().filter(|name| *name != "all"))?;
        let model = compiler.load(path, &self.reading.options())?;
        if let Some(output) = &self.output {
            refuse_loss_in_place(model.graph(), path, output)?;
        }
        let mut graph = model.graph().clone();
        let mut context = self.context();
        let outcome = pipeline.run(&mut graph, &mut context);
        for remark in context.remarks().iter().filter(|remark| self.remarks || remark.kind == RemarkKind::Warning) {
            print::remark(remark);
        }
        outcome.map_err(|error| model.blame(error))?;
        if self.stop_after.is_some() {
            print::remark(format_args!("made {} rewrites", context.rewrite_count()));
        }
        match (self.emit, &self.output) {
            (Emit::Dot, Some(path)) => write_atomically(path, dot(&graph).as_bytes()),
            (Emit::Dot, None) => print::result(dot(&graph)),
            (Emit::Qir, Some(path)) => model.with_graph(graph).save_with(path, compiler.progress()),
            (Emit::Qir, None) if self.all_values => print::result(graph),
            (Emit::Qir, None) => print::result(readable(&graph)),
        }
    }

    fn context(&self) -> Context {
        let shown = self.print_after.clone();
        let context = Context::new().after_each(move |pass, graph| {
            if shown.iter().any(|name| name == pass || name == "all") {
                print::remark(format_args!("after {pass}:\n{}", readable(graph)));
            }
        });
        self.stop_after.into_iter().fold(context, Context::stop_after)
    }
}

fn refuse_loss_in_place(graph: &Graph, source: &Path, output: &Path) -> Result<()> {
    let unread = qcc_formats::unread_signatures(graph)?;
    if unread.is_empty() || output.canonicalize().ok() != source.canonicalize().ok() {
        return Ok(());
    }
    let message =
        format!("rewriting it in place would lose these signatures, which qcc does not read: {}", listed(unread));
    Err(Error::options(message).in_file(source).with_help("give -o another name"))
}

/// The text form without the values of large constants.
pub(super) fn readable(graph: &Graph) -> String {
    qcc_ir::text::split(graph).text(None)
}
