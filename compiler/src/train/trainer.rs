//! The training loop.

use std::rc::Rc;
use std::time::{Duration, Instant};

use qcc_ir::{Graph, Tensor};

use super::batches::Batches;
use super::checkpoint::Progress;
use super::identity::Identity;
use super::loss::Classes;
use super::network::{FAKE_QUANT_MARK, Network};
use super::options::{Ranges, TrainOptions};
use super::{Epoch, optimizer, step};
use crate::progress::Task;
use crate::quantize::Job;
use crate::session::Stepper;
use crate::{Compiler, Model, Samples, Session};
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};

/// How often the state is fetched from the back end, checked and saved.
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
    identity: Identity,
    compiled: Option<Rc<Step>>,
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
    let steps = settings.epochs.saturating_mul(batches.count());
    let identity = Identity::of(options, &batches, &progress.state)?;
    if settings.delay > 0 && settings.delay >= steps {
        return Err(Error::options(format!(
            "a delay of {} steps leaves none of the {steps} for fake-quant",
            settings.delay
        )));
    }
    let mut trainer =
        Trainer { compiler, options, network, teacher: float, batches, steps, progress, identity, compiled: None };
    if let Some(path) = &options.checkpoint {
        trainer.progress.resume(path, &trainer.identity)?;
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
        let start = Instant::now();
        while self.progress.step < (epoch + 1) * count {
            self.stretch(&order, &task)?;
        }
        drop(task);
        let samples_per_second = ((count - done) * self.batches.size) as f64 / start.elapsed().as_secs_f64();
        let epoch = Epoch { number: epoch + 1, loss: self.progress.loss_sum / count as f64, samples_per_second };
        self.options.on_epoch.iter().for_each(|observe| observe(&epoch));
        Ok(())
    }

    /// Runs steps until the next checkpoint is due or fake-quant starts. Meanwhile, the back end holds the state.
    fn stretch(&mut self, order: &[usize], task: &Task<'_>) -> Result<()> {
        let (step, start) = (self.compile()?, Instant::now());
        let mut stepper = Stepper::new(std::mem::take(&mut self.progress.state));
        let mut going_on = Ok(());
        for indices in order.chunks_exact(self.batches.size).skip(self.progress.step % self.batches.count()) {
            let loss = match stepper.step(&step.session, &self.inputs(&step, indices)?) {
                Ok(outputs) => outputs[0].to_f64()[0],
                // A node may be the first to notice that a variable has broken.
                Err(error) => {
                    return stepper.state(&step.session).map_or(Ok(()), |state| self.check(&state)).and(Err(error));
                }
            };
            self.progress.step += 1;
            if !loss.is_finite() {
                return Err(self.diverged(format!("the loss is {loss}")));
            }
            self.progress.loss_sum += loss;
            going_on = task.advance();
            if going_on.is_err() || self.quantizes() != step.quantizes || start.elapsed() >= CHECKPOINT_INTERVAL {
                break;
            }
        }
        self.progress.state = stepper.state(&step.session)?;
        self.check(&self.progress.state)?;
        self.options.checkpoint.iter().try_for_each(|path| self.progress.save(path, &self.identity))?;
        going_on
    }

    /// Fake-quant turns NaN into 0, so the loss alone could hide a broken weight.
    fn check(&self, state: &[Tensor]) -> Result<()> {
        let is_finite = |tensor: &Tensor| tensor.to_f32().iter().all(|x| x.is_finite());
        match self.network.variables.iter().zip(state).find(|(_, tensor)| !is_finite(tensor)) {
            Some((variable, _)) => Err(self.diverged(format!("{} is no longer finite", quoted(&variable.name)))),
            None => Ok(()),
        }
    }

    fn diverged(&self, cause: String) -> Error {
        let message = format!("training stopped at step {} of {}: {cause}", self.progress.step, self.steps);
        let help = "try a lower --learning-rate, and check that the float model gives finite outputs on this data";
        Error::new(ErrorKind::Run, message).with_help(help)
    }

    fn quantizes(&self) -> bool {
        self.progress.step >= self.options.settings.delay
    }

    /// What runs the present step.
    fn compile(&mut self) -> Result<Rc<Step>> {
        let quantizes = self.quantizes();
        let step = match self.compiled.take().filter(|step| step.quantizes == quantizes) {
            Some(step) => step,
            None => {
                let (settings, batch) = (&self.options.settings, self.batches.inputs(&self.batches.first_indices())?);
                let (graph, classes) =
                    step::build(&self.network, self.teacher, settings, (&batch, &self.progress.state), quantizes)?;
                let (samples, offset) = (self.batches.samples, self.options.quantize.label_offset);
                let doubt = classes.as_ref().and_then(|classes| {
                    crate::data::class_count_warning(samples.class_names().len(), classes.count(), offset)
                });
                doubt.iter().for_each(|warning| self.compiler.progress().warn(warning));
                let session = self.compiler.session(&Model::from(graph), &self.options.quantize.session)?;
                Rc::new(Step { quantizes, session, classes })
            }
        };
        Ok(self.compiled.insert(step).clone())
    }

    /// The present step's inputs after the state, for these samples.
    fn inputs(&self, step: &Step, indices: &[usize]) -> Result<Vec<Tensor>> {
        let mut inputs = self.batches.inputs(indices)?;
        inputs.push(Tensor::scalar(optimizer::rate(&self.options.settings, self.progress.step, self.steps)));
        if let Some(classes) = &step.classes {
            inputs.push(classes.one_hot(self.batches.samples, indices, self.options.quantize.label_offset)?);
        }
        Ok(inputs)
    }

    /// The present step and all its inputs, for a run whose next state is dropped.
    fn trial(&mut self, indices: &[usize]) -> Result<(Rc<Step>, Vec<Tensor>)> {
        let step = self.compile()?;
        let inputs = [self.progress.state.clone(), self.inputs(&step, indices)?].concat();
        Ok((step, inputs))
    }

    /// The mean loss of the present state on a few batches.
    fn checked_loss(&mut self) -> Result<f64> {
        let (order, mut sum) = (self.batches.order(self.options.settings.seed, 0), 0.0);
        let count = CHECKED_BATCHES.min(self.batches.count());
        for indices in order.chunks_exact(self.batches.size).take(count) {
            let (step, inputs) = self.trial(indices)?;
            sum += step.session.run(&inputs)?[0].to_f64()[0];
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
        let (step, inputs) = self.trial(&self.batches.first_indices())?;
        let rows = step.session.profile(&inputs, Duration::ZERO)?;
        let time = |mark: &str| rows.iter().filter(|row| row.node.contains(mark)).map(|row| row.ms).sum::<f64>();
        Ok(Some(time(FAKE_QUANT_MARK) / time("")).filter(|share| share.is_finite()))
    }
}
