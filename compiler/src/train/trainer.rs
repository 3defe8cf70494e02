//! The training loop.

use std::time::{Duration, Instant};

use qcc_ir::{Graph, Tensor};
use sha2::{Digest, Sha256};

use super::batches::Batches;
use super::checkpoint::Progress;
use super::loss::Classes;
use super::network::{FAKE_QUANT_MARK, Network};
use super::options::{Ranges, Settings, TrainOptions};
use super::{Epoch, optimizer, step};
use crate::data::SampleHash;
use crate::error::{Error, ErrorKind, Result, quoted};
use crate::quantize::Job;
use crate::{Compiler, Model, Samples, Session};

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(30);

/// How many batches decide whether training has helped.
const CHECKED_BATCHES: usize = 16;

struct Trainer<'a> {
    compiler: &'a Compiler,
    options: &'a TrainOptions,
    network: Network<'a>,
    teacher: &'a Graph,
    batches: Batches<'a>,
    /// The steps of all epochs.
    steps: usize,
    progress: Progress,
    /// What a checkpoint of this run is known by.
    fingerprint: String,
    compiled: Option<Step>,
}

struct Step {
    quantizes: bool,
    session: Session,
    classes: Option<Classes>,
}

/// The trained form of `simulated`, and fake-quant's share of a step. `float` is the model that it simulates.
pub(super) fn train(
    job: &Job<'_>,
    options: &TrainOptions,
    samples: &Samples,
    float: &Graph,
    simulated: &Graph,
) -> Result<(Graph, Option<f64>)> {
    let (compiler, settings) = (job.compiler, &options.settings);
    // A trained scale would not be a power of two.
    let ranges = if job.config.rules.power_of_two_scales { Ranges::Fixed } else { settings.ranges };
    let network = Network::new(simulated, float, ranges, options.fake_quant.as_deref());
    let batches = Batches::new(compiler, &options.quantize.session, float, samples, settings.batch_size)?;
    let progress = Progress { step: 0, loss_sum: 0.0, state: step::starting_state(&network, settings) };
    let (steps, fingerprint) =
        (settings.epochs.saturating_mul(batches.count()), fingerprint(settings, &batches, &progress.state)?);
    if settings.delay > 0 && settings.delay >= steps {
        return Err(Error::options(format!(
            "a delay of {} steps leaves none of the {steps} for fake-quant",
            settings.delay
        )));
    }
    let mut trainer =
        Trainer { compiler, options, network, teacher: float, batches, steps, progress, fingerprint, compiled: None };
    if let Some(path) = &options.checkpoint {
        trainer.progress.resume(path, &trainer.fingerprint)?;
        if trainer.progress.step > 0 {
            compiler.progress().warn(format!(
                "resuming from {} after step {} of {steps}",
                path.display(),
                trainer.progress.step
            ));
        }
    }
    while trainer.progress.step < steps {
        trainer.epoch()?;
    }
    trainer.keep_the_better()?;
    Ok((trainer.network.frozen(&trainer.progress.state)?, trainer.fake_quant_share()?))
}

fn fingerprint(settings: &Settings, batches: &Batches<'_>, state: &[Tensor]) -> Result<String> {
    let (count, mut hash) = (batches.samples.len(), Sha256::new());
    hash.update(format!("{settings:?} {count} {}", batches.size));
    for index in (0..count).step_by(count.div_ceil(64)) {
        hash.update(SampleHash::of(&batches.samples.get(index)?).0.to_le_bytes());
    }
    state.iter().for_each(|tensor| hash.update(tensor.bytes()));
    Ok(format!("{:x}", hash.finalize()))
}

impl Trainer<'_> {
    /// Runs what is left of the present epoch.
    fn epoch(&mut self) -> Result<()> {
        let (count, settings) = (self.batches.count(), &self.options.settings);
        let (epoch, done) = (self.progress.step / count, self.progress.step % count);
        let name = format!("epoch {} of {}", epoch + 1, settings.epochs);
        let _span = tracing::info_span!("train", name = %name).entered();
        let (order, task) =
            (self.batches.order(settings.seed, epoch), self.compiler.progress().task(&name, count - done));
        if done == 0 {
            self.progress.loss_sum = 0.0;
        }
        let (start, mut saved) = (Instant::now(), Instant::now());
        for indices in order.chunks_exact(self.batches.size).skip(done) {
            self.step(indices)?;
            let going_on = task.advance();
            let is_due =
                going_on.is_err() || self.progress.step.is_multiple_of(count) || saved.elapsed() >= CHECKPOINT_INTERVAL;
            if let Some(path) = self.options.checkpoint.as_ref().filter(|_| is_due) {
                self.progress.save(path, &self.fingerprint)?;
                saved = Instant::now();
            }
            going_on?;
        }
        drop(task);
        let samples_per_second = ((count - done) * self.batches.size) as f64 / start.elapsed().as_secs_f64();
        let epoch = Epoch { number: epoch + 1, loss: self.progress.loss_sum / count as f64, samples_per_second };
        self.options.on_epoch.iter().for_each(|observe| observe(&epoch));
        Ok(())
    }

    /// The session and the inputs of the present step, for these samples.
    fn prepare(&mut self, indices: &[usize]) -> Result<(&Session, Vec<Tensor>)> {
        let (settings, mut inputs) = (&self.options.settings, self.batches.inputs(indices)?);
        let quantizes = self.progress.step >= settings.delay;
        let step = match self.compiled.take().filter(|step| step.quantizes == quantizes) {
            Some(step) => step,
            None => {
                let (graph, classes) =
                    step::build(&self.network, self.teacher, settings, (&inputs, &self.progress.state), quantizes)?;
                Step {
                    quantizes,
                    session: self.compiler.session(&Model::from(graph), &self.options.quantize.session)?,
                    classes,
                }
            }
        };
        let step = self.compiled.insert(step);
        inputs.push(Tensor::scalar(optimizer::rate(settings, self.progress.step, self.steps)));
        inputs.extend(self.progress.state.iter().cloned());
        inputs.extend(step.classes.as_ref().map(|classes| classes.one_hot(self.batches.samples, indices)).transpose()?);
        Ok((&step.session, inputs))
    }

    fn step(&mut self, indices: &[usize]) -> Result<()> {
        let (session, inputs) = self.prepare(indices)?;
        let mut state = session.run(&inputs)?;
        let loss = state.remove(0).to_f64()[0];
        // Fake-quant turns NaN into 0, so the loss alone could hide a broken weight.
        let is_finite = |tensor: &Tensor| tensor.to_f32().iter().fold(true, |all, x| all & x.is_finite());
        let broken = self.network.variables.iter().zip(&state).find(|(_, tensor)| !is_finite(tensor));
        let cause = match broken {
            _ if !loss.is_finite() => format!("the loss is {loss}"),
            Some((variable, _)) => format!("{} is no longer finite", quoted(&variable.name)),
            None => {
                self.progress =
                    Progress { step: self.progress.step + 1, loss_sum: self.progress.loss_sum + loss, state };
                return Ok(());
            }
        };
        let message = format!("training stopped at step {} of {}: {cause}", self.progress.step + 1, self.steps);
        let help = "try a lower --learning-rate, and check that the float model gives finite outputs on this data";
        Err(Error::new(ErrorKind::Run, message).with_help(help))
    }

    /// The mean loss of the present state on a few batches.
    fn checked_loss(&mut self) -> Result<f64> {
        let (order, mut sum) = (self.batches.order(self.options.settings.seed, 0), 0.0);
        let count = CHECKED_BATCHES.min(self.batches.count());
        for indices in order.chunks_exact(self.batches.size).take(count) {
            let (session, inputs) = self.prepare(indices)?;
            sum += session.run(&inputs)?[0].to_f64()[0];
        }
        Ok(sum / count as f64)
    }

    /// Goes back to the starting state if training has made the loss worse, as a short run from a good start can.
    fn keep_the_better(&mut self) -> Result<()> {
        if self.steps == 0 {
            return Ok(());
        }
        let after = self.checked_loss()?;
        let trained =
            std::mem::replace(&mut self.progress.state, step::starting_state(&self.network, &self.options.settings));
        let before = self.checked_loss()?;
        if after <= before {
            self.progress.state = trained;
        } else {
            self.compiler.progress().warn(format!(
                "training raised the loss from {before:.3e} to {after:.3e}, so the untrained model is kept; \
                 try more epochs or a lower --learning-rate"
            ));
        }
        Ok(())
    }

    /// Profiles one more step, whose results are dropped. Its rows go to any trace.
    fn fake_quant_share(&mut self) -> Result<Option<f64>> {
        if self.compiled.is_none() {
            return Ok(None);
        }
        let (session, inputs) = self.prepare(&(0..self.batches.size).collect::<Vec<_>>())?;
        let rows = session.profile(&inputs, Duration::ZERO)?;
        let time = |mark: &str| rows.iter().filter(|row| row.node.contains(mark)).map(|row| row.ms).sum::<f64>();
        Ok(Some(time(FAKE_QUANT_MARK) / time("")).filter(|share| share.is_finite()))
    }
}
