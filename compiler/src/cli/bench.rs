//! `qcc bench`.

use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexSet;
use serde::Serialize;

use super::flags::{BackendFlags, ModelFlags, StateFlags};
use super::print;
use super::words::parse_seconds;
use crate::inputs::state_of;
use crate::text::{Columns, shortened, significant};
use crate::{Compiler, Latency, Machine, Step, read_inputs};
use qcc_ir::diagnostic::{Result, listed, quoted};

/// What the CPU calls the kernel of a node that has none.
const REFERENCE: &str = "reference";

#[derive(clap::Args)]
pub(super) struct Bench {
    #[command(flatten)]
    model: ModelFlags,
    /// The inference to time [default: seeded values, with 1 for a free dimension]
    #[arg(long, value_name = "X.npz")]
    input: Option<PathBuf>,
    /// How long to time it for
    #[arg(long, value_name = "S", default_value = "2", value_parser = parse_seconds)]
    seconds: Duration,
    /// Show each node's time too
    #[arg(long)]
    profile: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    backend: BackendFlags,
}

#[derive(Serialize)]
struct Timings {
    #[serde(flatten)]
    latency: Latency,
    machine: Machine,
    /// The percentage of the time in nodes that have no kernel.
    reference_share: f64,
    /// Their operators, the slowest first.
    #[serde(skip)]
    reference_operators: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Vec<Step>>,
}

impl Bench {
    pub fn run(self, compiler: Compiler) -> Result<()> {
        let (compiler, options) = self.backend.apply(compiler)?;
        let session = compiler.session(&self.state.on_model(self.model.load(&compiler)?)?, &options)?;
        let inputs = match &self.input {
            Some(path) => read_inputs(path, session.inputs())?,
            None => session.example_inputs()?,
        };
        let is_guessed = |dim: &qcc_ir::Dim| self.input.is_none() && dim.fixed().is_none();
        let given = session.inputs().iter().filter(|input| state_of(input).is_none());
        for input in given.filter(|input| input.ty.shape.iter().skip(1).any(is_guessed)) {
            let (name, shape) = (quoted(&input.name), input.ty.shape_text());
            compiler.progress().warn(format!(
                "input {name} is {shape}, and its free sizes are taken as 1; give `--shape` or `--input`"
            ));
        }
        let latency = session.bench(&inputs, self.seconds)?;
        let wants_steps = self.profile || tracing::enabled!(tracing::Level::INFO);
        let mut steps = Vec::new();
        if wants_steps || options.is_on_cpu() {
            steps = session.profile(&inputs, if wants_steps { self.seconds / 2 } else { self.seconds / 20 })?;
        }
        let mut slow: Vec<_> = steps.iter().filter(|step| options.is_on_cpu() && step.kernel == REFERENCE).collect();
        slow.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        let total = steps.iter().map(|step| step.ms).sum::<f64>().max(f64::MIN_POSITIVE);
        let timings = Timings {
            latency,
            machine: session.machine(),
            reference_share: slow.iter().fold(0.0, |share, step| share + 100.0 * step.ms / total),
            reference_operators: slow.iter().map(|step| step.op.clone()).collect::<IndexSet<_>>().into_iter().collect(),
            profile: self.profile.then_some(steps),
        };
        if self.json { print::json(&timings) } else { print::result(timings.text()) }
    }
}

impl Timings {
    fn text(&self) -> String {
        let Latency { min_ms, median_ms, p90_ms, runs, .. } = self.latency;
        let [best, median, slow] = [min_ms, median_ms, p90_ms].map(significant);
        let profile = self.profile.as_deref().map(profile_text).unwrap_or_default();
        let mut text = format!("{profile}best {best} ms, median {median} ms, 90% under {slow} ms, in {runs} runs\n");
        if !self.reference_operators.is_empty() {
            let (share, operators) = (self.reference_share, listed(&self.reference_operators));
            text +=
                &format!("{share:.1}% of the time is in nodes that run by their reference evaluation: {operators}\n");
        }
        format!("{text}{}\n", self.machine)
    }
}

fn profile_text(steps: &[Step]) -> String {
    let total: f64 = steps.iter().map(|step| step.ms).sum();
    let figures = |ms: f64, macs: u64| {
        let rate = if macs > 0 { significant(macs as f64 / ms / 1e6) } else { String::new() };
        [format!("{ms:.4}"), format!("{:.1}%", 100.0 * ms / total), rate]
    };
    let mut by_node = Columns::numeric(3..6);
    by_node.row(["node", "operator", "kernel", "ms", "share", "GMAC/s"]);
    let mut kernels = indexmap::IndexMap::<_, (usize, f64, u64)>::new();
    for step in steps {
        by_node.row([&shortened(&step.node), &step.op, &step.kernel].into_iter().chain(&figures(step.ms, step.macs)));
        let (count, ms, macs) = kernels.entry(&step.kernel).or_default();
        (*count, *ms, *macs) = (*count + 1, *ms + step.ms, *macs + step.macs);
    }
    kernels.sort_by(|_, a, _, b| b.1.total_cmp(&a.1));
    let mut by_kernel = Columns::numeric(1..5);
    by_kernel.row(["kernel", "nodes", "ms", "share", "GMAC/s"]);
    for (kernel, (count, ms, macs)) in kernels {
        by_kernel.row([kernel, &count.to_string()].into_iter().chain(&figures(ms, macs)));
    }
    format!("{by_node}\n{by_kernel}\n")
}
