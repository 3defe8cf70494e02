//! The report: an evaluation and a look inside the model, on one page that needs nothing else.

mod channels;
mod lanes;
mod layers;
mod rows;
mod verdict;

use std::path::Path;

use minijinja::{Environment, context};
use verdict::Verdict;

use crate::eval::aligned;
use crate::model::MARKS_KEY;
use crate::quantize::REMARKS_KEY;
use crate::{Compiler, Dataset, EvalOptions, Evaluation, Model};
use qcc_formats::files::write_atomically;
use qcc_ir::diagnostic::{Error, ErrorKind, Result};

/// How many of the worst classes and groups the page shows.
const WORST: usize = 10;

/// One self-contained HTML page about a quantized model.
#[derive(Clone, Debug)]
pub struct Report {
    evaluation: Evaluation,
    verdict: &'static str,
    html: String,
}

impl Report {
    /// The figures behind the page.
    pub fn evaluation(&self) -> &Evaluation {
        &self.evaluation
    }

    /// The sentence at the top of the page.
    pub fn verdict(&self) -> &str {
        self.verdict
    }

    /// The page.
    pub fn html(&self) -> &str {
        &self.html
    }

    /// Writes the page.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path.as_ref(), self.html.as_bytes())
    }
}

impl Compiler {
    /// Evaluates `model` and compares it, layer by layer, with the model that `options` sets it against.
    pub fn report(&self, model: &Model, data: &Dataset, options: &EvalOptions) -> Result<Report> {
        let float = options.against.as_ref().ok_or_else(|| Error::options("a report needs a model to compare with"))?;
        let evaluation = self.evaluate(model, data, options)?;
        let (float, data) = &aligned(model, float, data)?;
        let _span = tracing::info_span!("report").entered();
        let (session, float) = (self.session(model, &options.session)?, self.session(float, &options.session)?);
        let steps = session.profile(&data.samples(session.inputs())?.get(0)?, options.timing / 2)?;
        // The nodes of bodies are listed and measured like the others.
        let flat = |model: &Model| Ok::<_, Error>(model.with_graph(model.graph().flattened()?.into_owned()));
        let (own, float) = (flat(session.model())?, flat(float.model())?);
        let graph = own.graph();
        let nodes: Vec<_> = graph.live_order().into_iter().filter(|id| graph.constant(id.value()).is_none()).collect();
        let (layers, layer_samples) = layers::measure(self, [&own, &float], &nodes, data, &options.session)?;
        let (rows, lanes_width) = rows::rows(graph, &nodes, &layers, &steps);

        let (verdict, notes) = (Verdict::on(&evaluation), model.graph().metadata());
        let page = context! {
            title => evaluation.headings()[1],
            float => evaluation.headings()[0],
            samples => evaluation.samples,
            machine => evaluation.machine.to_string(),
            version => evaluation.machine.qcc_version,
            comparison => evaluation.comparison(),
            breakdowns => evaluation.breakdowns(WORST),
            remarks => notes.get(REMARKS_KEY).map_or(Vec::new(), |remarks| remarks.lines().collect()),
            provenance => notes.iter().filter(|(key, _)| ![REMARKS_KEY, MARKS_KEY, qcc_formats::TFLITE_SOURCE_KEY].contains(&key.as_str())).collect::<Vec<_>>(),
            style => include_str!("page.css"),
            script => include_str!("page.js"),
            top_db => rows::TOP_DB,
            bins => layers::BINS,
            verdict, rows, lanes_width, layer_samples,
        };
        let mut templates = Environment::new();
        templates.set_trim_blocks(true);
        templates.set_lstrip_blocks(true);
        // The name's ending turns escaping on.
        let html = templates.render_named_str("page.html", include_str!("page.html"), page);
        let html = html.map_err(|error| Error::new(ErrorKind::Run, error))?;
        Ok(Report { evaluation, verdict: verdict.headline, html })
    }
}
