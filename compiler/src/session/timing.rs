//! Latency, whole and node by node.

use std::time::{Duration, Instant};

use qcc_ir::Tensor;
use serde::{Deserialize, Serialize};

use super::{Runner, Session};
use qcc_ir::diagnostic::Result;

/// The times of repeated inferences, each from the caller's inputs to the caller's outputs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Latency {
    /// The best run.
    pub min_ms: f64,
    /// The middle one.
    pub median_ms: f64,
    /// Their mean.
    pub mean_ms: f64,
    /// What nine runs in ten beat.
    pub p90_ms: f64,
    /// The worst.
    pub max_ms: f64,
    /// How many were timed, after one to warm up.
    pub runs: usize,
}

/// One step of a run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// The name of the node, or of the first of several that run as one.
    pub node: String,
    /// Its operator.
    pub op: String,
    /// The kernel that ran it.
    pub kernel: String,
    /// The multiply-adds that it stands for.
    pub macs: u64,
    /// Its best time.
    pub ms: f64,
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Latency {
    fn of(mut times: Vec<f64>) -> Self {
        times.sort_by(f64::total_cmp);
        let runs = times.len();
        let (min_ms, median_ms, p90_ms, max_ms) = (times[0], times[runs / 2], times[runs * 9 / 10], times[runs - 1]);
        Self { min_ms, median_ms, mean_ms: times.iter().sum::<f64>() / runs as f64, p90_ms, max_ms, runs }
    }
}

fn time(runner: &mut Runner, inputs: &[Tensor], span: Duration, times: &mut Vec<f64>) -> Result<()> {
    let start = Instant::now();
    loop {
        let began = Instant::now();
        let outputs = runner.run(inputs)?;
        let ended = Instant::now();
        drop(std::hint::black_box(outputs));
        times.push(milliseconds(ended - began));
        if ended - start >= span {
            return Ok(());
        }
    }
}

/// Times each job for `span`. They take short turns, so that a busy moment slows them all alike.
pub(crate) fn time_in_turns(jobs: &[(&Session, Vec<Tensor>)], span: Duration) -> Result<Vec<Latency>> {
    let _span = tracing::info_span!("time").entered();
    let turns = if jobs.len() > 1 { 4 } else { 1 };
    let mut timers: Vec<_> = jobs.iter().map(|(session, inputs)| (session.runner(), inputs, Vec::new())).collect();
    timers.iter_mut().try_for_each(|(runner, inputs, _)| runner.run(inputs).map(drop))?;
    for _ in 0..turns {
        timers.iter_mut().try_for_each(|(runner, inputs, times)| time(runner, inputs, span / turns, times))?;
    }
    Ok(timers.into_iter().map(|(_, _, times)| Latency::of(times)).collect())
}

impl Session {
    /// Runs `inputs` again and again for `span`.
    pub fn bench(&self, inputs: &[Tensor], span: Duration) -> Result<Latency> {
        Ok(time_in_turns(&[(self, inputs.into())], span)?.remove(0))
    }

    /// Each step of a run, in order, with its best time in `span`. Empty if the back end does not tell.
    pub fn profile(&self, inputs: &[Tensor], span: Duration) -> Result<Vec<Step>> {
        let mut runner = self.runner();
        let mut best = runner.profile(inputs)?;
        let start = Instant::now();
        loop {
            best.iter_mut().zip(runner.profile(inputs)?).for_each(|(best, step)| best.time = best.time.min(step.time));
            if start.elapsed() >= span {
                break;
            }
        }
        let step = |step: qcc_backend::StepProfile| {
            let (node, op, kernel, ms) = (step.node, step.op, step.kernel, milliseconds(step.time));
            let backend = step.fallback.as_deref().unwrap_or(self.backend.name());
            tracing::info!(name = %node, op = %op, kernel = %kernel, backend = %backend, step_ms = ms);
            Step { node, op, kernel, macs: step.macs, ms }
        };
        Ok(best.into_iter().map(step).collect())
    }
}
