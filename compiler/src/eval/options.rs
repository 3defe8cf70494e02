//! What to evaluate against, and what to insist on.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Dataset, Model, SessionOptions};

/// How [`Compiler::evaluate`](crate::Compiler::evaluate) works.
#[derive(Clone)]
pub struct EvalOptions {
    pub(crate) session: SessionOptions,
    pub(crate) against: Option<Model>,
    pub(crate) outputs: Option<Dataset>,
    pub(crate) thresholds: Thresholds,
    pub(crate) timing: Duration,
    pub(crate) label_offset: i64,
}

/// The limits that a model was held to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Thresholds {
    /// The largest loss of top-1 accuracy, in points.
    pub max_drop: Option<f64>,
    /// The lowest SQNR of any output, in dB.
    pub min_sqnr: Option<f64>,
    /// The longest median latency, in milliseconds.
    pub max_ms: Option<f64>,
    /// The largest file.
    pub max_bytes: Option<u64>,
}

impl Thresholds {
    pub(crate) fn any(&self) -> bool {
        self.max_drop.or(self.min_sqnr).or(self.max_ms).is_some() || self.max_bytes.is_some()
    }
}

impl Default for EvalOptions {
    fn default() -> Self {
        let (session, thresholds, timing) = (SessionOptions::default(), Thresholds::default(), Duration::from_secs(1));
        Self { session, against: None, outputs: None, thresholds, timing, label_offset: 0 }
    }
}

impl EvalOptions {
    /// Where the models run.
    #[must_use]
    pub fn session(self, session: SessionOptions) -> Self {
        Self { session, ..self }
    }

    /// The model to compare with, which is usually the float one.
    #[must_use]
    pub fn against(self, model: Model) -> Self {
        Self { against: Some(model), ..self }
    }

    /// Scores these outputs, which another runtime or a board produced from the same samples, in place of qcc's own.
    ///
    /// With no other model to compare with, they are compared with qcc's own.
    #[must_use]
    pub fn outputs(self, outputs: Dataset) -> Self {
        Self { outputs: Some(outputs), ..self }
    }

    /// How long each model is timed for.
    #[must_use]
    pub fn timing(self, timing: Duration) -> Self {
        Self { timing, ..self }
    }

    /// Is added to each class label: 1 for a model whose class 0 is the background.
    #[must_use]
    pub fn label_offset(self, label_offset: i64) -> Self {
        Self { label_offset, ..self }
    }

    /// Insists that top-1 accuracy falls by at most this many points.
    #[must_use]
    pub fn max_drop(mut self, points: impl Into<Option<f64>>) -> Self {
        self.thresholds.max_drop = points.into();
        self
    }

    /// Insists that each output has at least this SQNR.
    #[must_use]
    pub fn min_sqnr(mut self, db: impl Into<Option<f64>>) -> Self {
        self.thresholds.min_sqnr = db.into();
        self
    }

    /// Insists on this median latency or better.
    #[must_use]
    pub fn max_ms(mut self, milliseconds: impl Into<Option<f64>>) -> Self {
        self.thresholds.max_ms = milliseconds.into();
        self
    }

    /// Insists that the model's file is no larger than this.
    #[must_use]
    pub fn max_bytes(mut self, bytes: impl Into<Option<u64>>) -> Self {
        self.thresholds.max_bytes = bytes.into();
        self
    }
}
