//! How well a language model predicts each next token, and how far its predictions are from another model's.

use qcc_ir::Tensor;
use serde::{Deserialize, Serialize};

/// A language model's figures, over every position of every sample.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Predictions {
    /// How many tokens were predicted.
    pub tokens: usize,
    /// The number of tokens that the model was, on average, as good as guessing among. Lower is better.
    pub perplexity: f64,
    /// The other model's.
    pub against_perplexity: Option<f64>,
    /// The mean Kullback-Leibler divergence of the model's prediction from the other's, in nats.
    pub divergence: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Sums {
    tokens: usize,
    /// The negative logarithms of the right token's chance, for the model and the other one.
    surprises: [f64; 2],
    positions: usize,
    divergence: f64,
}

impl Sums {
    /// For one sample. `mask` has a row for each of `tokens`' rows, which ends with their marks.
    pub fn of(tokens: &Tensor, mask: Option<&Tensor>, logits: &Tensor, against: Option<&Tensor>) -> Self {
        let mut sums = Self::default();
        let last = |tensor: &Tensor| tensor.shape().last().copied().unwrap_or(1);
        let (length, width) = (last(tokens), last(logits));
        if logits.len() != tokens.len() * width || logits.is_empty() {
            return sums;
        }
        let marks = mask.filter(|mask| last(mask) >= length && mask.len() / last(mask) == tokens.len() / length);
        let marks = marks.map(|mask| (mask.to_f32(), last(mask)));
        let is_text = |at: usize| {
            marks.as_ref().is_none_or(|(marks, total)| marks[(at / length + 1) * total - length + at % length] != 0.0)
        };
        let (tokens, logits) = (tokens.to_i64(), logits.to_f32());
        let against = against.filter(|against| against.len() == logits.len()).map(Tensor::to_f32);
        for at in (0..tokens.len()).filter(|&at| is_text(at)) {
            let row = at * width..(at + 1) * width;
            let own = log_chances(&logits[row.clone()]);
            let other = against.as_ref().map(|against| log_chances(&against[row]));
            if let Some(other) = &other {
                let possible = other.iter().zip(&own).filter(|(other, _)| other.is_finite());
                sums.divergence += possible.map(|(other, own)| f64::from(other.exp() * (other - own))).sum::<f64>();
                sums.positions += 1;
            }
            let has_next = (at + 1) % length != 0 && is_text(at + 1);
            if let Some(next) = has_next.then(|| tokens[at + 1] as usize).filter(|&next| next < width) {
                sums.tokens += 1;
                sums.surprises[0] -= f64::from(own[next]);
                sums.surprises[1] -= other.map_or(0.0, |other| f64::from(other[next]));
            }
        }
        sums
    }

    pub fn add(&mut self, other: Self) {
        self.tokens += other.tokens;
        self.surprises = [0, 1].map(|model| self.surprises[model] + other.surprises[model]);
        self.positions += other.positions;
        self.divergence += other.divergence;
    }

    pub fn predictions(&self) -> Option<Predictions> {
        let [perplexity, against] = self.surprises.map(|sum| (sum / self.tokens as f64).exp());
        let is_compared = self.positions > 0;
        (self.tokens > 0).then(|| Predictions {
            tokens: self.tokens,
            perplexity,
            against_perplexity: is_compared.then_some(against),
            divergence: is_compared.then(|| (self.divergence / self.positions as f64).max(0.0)),
        })
    }
}

fn log_chances(logits: &[f32]) -> Vec<f32> {
    let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum::<f64>().ln() as f32;
    logits.iter().map(|logit| logit - highest - total).collect()
}
