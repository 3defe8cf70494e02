//! Continuing a text, a token at a time.

use fastrand::Rng;
use qcc_ir::Tensor;
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};

use super::stream::check_tokens;
use super::{Session, Stream};
use crate::Port;
use crate::inputs::{Extent, has_cache, is_implied};
use crate::model::{InputRole, logits_output};

/// A prompt is read this many tokens at a time, so that the layers' results stay small however long it is.
const PROMPT_PIECE: usize = 512;

/// How many tokens are made if the caller names no number, and the context has room for them.
const DEFAULT_TOKENS: usize = 128;

/// How [`Session::generate`] chooses tokens, and when it stops.
#[derive(Clone, Debug, Default)]
pub struct GenerateOptions {
    max_tokens: Option<usize>,
    temperature: f32,
    seed: u64,
    end_tokens: Vec<u32>,
}

impl GenerateOptions {
    /// The most tokens to make. The default is 128, or fewer if the context is full sooner.
    #[must_use]
    pub fn max_tokens(self, count: usize) -> Self {
        Self { max_tokens: Some(count), ..self }
    }

    /// Draws each token at random, from the model's scores divided by this. At 0, the default, the best one is taken.
    #[must_use]
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// The seed of those draws. The default is 0.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The tokens that end the text, and are not part of it. By default there are none.
    #[must_use]
    pub fn end_tokens(self, tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { end_tokens: tokens.into_iter().collect(), ..self }
    }
}

/// The tokens that follow a prompt, each computed when it is asked for. The first also reads the prompt.
pub struct Generation {
    stream: Stream,
    /// The tokens that the next run reads. Without a cache, that is all so far.
    unread: Vec<u32>,
    has_cache: bool,
    vocabulary: usize,
    /// The most tokens that one run takes.
    piece: usize,
    left: usize,
    options: GenerateOptions,
    rng: Rng,
}

impl Session {
    /// Continues `prompt`, with a model that gives a score for each token of its vocabulary.
    ///
    /// ```no_run
    /// use qcc::{GenerateOptions, Model, Session, Tokenizer};
    ///
    /// let (session, tokenizer) = (Session::new(&Model::load("model.qcm")?)?, Tokenizer::open("tokenizer.json")?);
    /// let options = GenerateOptions::default().max_tokens(20).end_tokens(tokenizer.end_tokens());
    /// let tokens = session.generate(&tokenizer.encode("Once upon")?, &options)?.collect::<Result<Vec<_>, _>>()?;
    /// println!("{}", tokenizer.decode(&tokens)?);
    /// # Ok::<(), qcc::Error>(())
    /// ```
    pub fn generate(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Generation> {
        if !(0.0..f32::INFINITY).contains(&options.temperature) {
            return Err(Error::options("the temperature must be a number, 0 or more"));
        }
        let unfit = |cause: String| self.model.blame(Error::new(ErrorKind::Unsupported, cause));
        let logits = logits_output(self.model.graph()).ok_or_else(|| {
            unfit("it does not take tokens and give a score for each token of its vocabulary".into())
                .with_help("export a causal language model, with its key-value cache")
        })?;
        let stream = self.stream_of(Some(logits))?;
        let has_cache = has_cache(&self.inputs);
        let (mut vocabulary, mut length) = (0, None);
        for port in stream.inputs().iter().filter(|port| !is_implied(port, true)) {
            let Some(InputRole::Tokens { vocabulary: own, .. }) = port.role else {
                return Err(unfit(format!("it needs the input {} beside the tokens", quoted(&port.name)))
                    .with_help("give it a value with `--fix`, or run the model through a stream in the library"));
            };
            (vocabulary, length) = (own, port.ty.shape.last().and_then(|dim| dim.fixed()));
        }
        let piece = match length {
            Some(1) if has_cache => 1,
            Some(length) => {
                return Err(unfit(format!("it takes exactly {length} tokens"))
                    .with_help("export it with a free length, and with its key-value cache"));
            }
            None if has_cache => PROMPT_PIECE,
            None => usize::MAX,
        };
        check_tokens(&prompt.iter().map(|&token| token.into()).collect::<Vec<_>>(), vocabulary)
            .map_err(|error| self.model.blame(error))?;
        stream.check_room(prompt.len())?;
        let left = options.max_tokens.unwrap_or(DEFAULT_TOKENS.min(stream.context() + 1 - prompt.len()));
        // The last token is never read.
        stream.check_room(prompt.len().saturating_add(left) - 1)?;
        let (options, rng) = (options.clone(), Rng::with_seed(options.seed));
        Ok(Generation { stream, unread: prompt.into(), has_cache, vocabulary, piece, left, options, rng })
    }
}

impl Generation {
    fn inputs(&self, tokens: &[u32]) -> Result<Vec<Tensor>> {
        let extent = Extent { batch: 1, past: 0, new: tokens.len() };
        let input = |port: &Port| match port.role {
            Some(InputRole::Tokens { .. }) => {
                let shape = &[1, tokens.len()][2 - port.ty.rank()..];
                Ok(Tensor::from_vec(shape, tokens.iter().map(|&token| i64::from(token)).collect()))
            }
            _ => extent.make(port),
        };
        self.stream.inputs().iter().map(input).collect()
    }

    fn next_token(&mut self) -> Result<u32> {
        let mut outputs = Vec::new();
        for piece in self.unread.chunks(self.piece) {
            let inputs = self.inputs(piece)?;
            outputs = self.stream.run(&inputs)?;
        }
        let width = outputs[0].shape()[outputs[0].rank() - 1];
        let logits = outputs[0].to_f32();
        let logits = &logits[logits.len() - width..][..width.min(self.vocabulary)];
        let token = choose(logits, self.options.temperature, &mut self.rng)?;
        if self.has_cache {
            self.unread.clear();
        }
        self.unread.push(token);
        Ok(token)
    }
}

fn choose(logits: &[f32], temperature: f32, rng: &mut Rng) -> Result<u32> {
    let (mut best, mut highest) = (0, f32::NEG_INFINITY);
    for (token, &logit) in logits.iter().enumerate() {
        if logit > highest || logit.is_nan() {
            (best, highest) = (token, logit);
        }
    }
    if !highest.is_finite() {
        return Err(Error::new(ErrorKind::Run, format!("the model gave a token the score {highest}")));
    }
    if temperature == 0.0 {
        return Ok(best as u32);
    }
    let weights: Vec<_> = logits.iter().map(|logit| f64::from(((logit - highest) / temperature).exp())).collect();
    let mut left = rng.f64() * weights.iter().sum::<f64>();
    let drawn = weights.iter().position(|weight| {
        left -= weight;
        left < 0.0
    });
    Ok(drawn.unwrap_or(best) as u32)
}

impl Iterator for Generation {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        self.left = self.left.checked_sub(1)?;
        let token = self.next_token();
        let is_end = token.as_ref().is_ok_and(|token| self.options.end_tokens.contains(token));
        if is_end || token.is_err() {
            self.left = 0;
        }
        (!is_end).then_some(token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_scores() {
        let (logits, mut rng) = ([0.0, 3f32.ln() * 2.0, f32::NEG_INFINITY], Rng::with_seed(1));
        let mut counts = [0; 3];
        (0..4000).for_each(|_| counts[choose(&logits, 2.0, &mut rng).unwrap() as usize] += 1);
        assert!(counts[2] == 0 && (2900..3100).contains(&counts[1]), "{counts:?}");
        assert!(choose(&[1.0, f32::NAN, 2.0], 0.0, &mut rng).is_err());
    }
}
