//! `qcc generate`.

use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;

use super::flags::{BackendFlags, ModelFlags};
use super::print;
use crate::text::significant;
use crate::{Compiler, GenerateOptions, Machine, Tokenizer};
use qcc_ir::diagnostic::Result;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("start").args(["prompt", "tokens"]).required(true))]
pub(super) struct Generate {
    #[command(flatten)]
    model: ModelFlags,
    /// The text to continue
    #[arg(long, value_name = "TEXT", requires = "tokenizer", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The tokens to continue, as in 1,2,3
    #[arg(long, value_name = "N,N", value_parser = parse_tokens)]
    tokens: Option<Tokens>,
    /// The model's tokenizer.json. Without it, numbers are printed, and no token ends the text
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// The most tokens to make [default: 128]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// The tokens that end the text [default: the tokenizer's, such as <|endoftext|>]
    #[arg(long, value_name = "N,N", value_parser = parse_tokens)]
    end_tokens: Option<Tokens>,
    /// Draw each token at random, more freely the higher this is [default: take the best]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// The seed of those draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print JSON at the end, in place of the text as it comes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    backend: BackendFlags,
}

#[derive(Clone)]
struct Tokens(Vec<u32>);

fn parse_tokens(text: &str) -> Result<Tokens, String> {
    let words = text.split([',', ' ', '\n', '[', ']']).filter(|word| !word.is_empty());
    let token = |word: &str| word.parse().map_err(|_| format!("`{word}` is not the number of a token"));
    words.map(token).collect::<Result<_, _>>().map(Tokens)
}

#[derive(Serialize)]
struct Generated {
    /// The new ones.
    tokens: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    prompt_tokens: usize,
    /// The time until the first new token.
    prompt_ms: f64,
    /// The mean time of each later one, or 0 if there is none.
    ms_per_token: f64,
    machine: Machine,
}

impl Generate {
    pub fn run(self, compiler: Compiler) -> Result<()> {
        let (compiler, session_options) = self.backend.apply(compiler)?;
        let tokenizer = self.tokenizer.as_ref().map(Tokenizer::open).transpose()?;
        let prompt = match tokenizer.as_ref().zip(self.prompt.as_ref()) {
            Some((tokenizer, text)) => tokenizer.encode(text)?,
            None => self.tokens.clone().map_or(Vec::new(), |tokens| tokens.0),
        };
        let session = compiler.session(&self.model.load(&compiler)?, &session_options)?;
        let mut generation = session.generate(&prompt, &self.options(tokenizer.as_ref()))?;
        // The first run of all packs the weights, which is no part of reading a prompt.
        session.generate(&prompt[..1], &GenerateOptions::default().max_tokens(1))?.next().transpose()?;

        let mut decode = tokenizer.as_ref().map(Tokenizer::decoder);
        // Whether a word starts with a space may depend on the token before it.
        decode.iter_mut().try_for_each(|decode| prompt.iter().try_for_each(|&token| decode(token).map(drop)))?;
        let (mut tokens, mut text, mut times) = (Vec::new(), String::new(), Vec::new());
        loop {
            let start = Instant::now();
            let token = generation.next().transpose()?;
            if token.is_some() || times.is_empty() {
                times.push(start.elapsed().as_secs_f64() * 1e3);
            }
            let Some(token) = token else { break };
            let piece = match &mut decode {
                Some(decode) => decode(token)?,
                None => format!("{}{token}", if tokens.is_empty() { "" } else { "," }),
            };
            if !self.json {
                print::result(&piece)?;
            }
            tokens.push(token);
            text += &piece;
        }
        let generated = Generated {
            tokens,
            text: tokenizer.is_some().then_some(text),
            prompt_tokens: prompt.len(),
            prompt_ms: times[0],
            ms_per_token: times[1..].iter().fold(0.0, |sum, ms| sum + ms) / (times.len() - 1).max(1) as f64,
            machine: session.machine(),
        };
        if self.json {
            return print::json(&generated);
        }
        print::result("\n")?;
        print::remark(generated.timing());
        Ok(())
    }

    fn options(&self, tokenizer: Option<&Tokenizer>) -> GenerateOptions {
        let named = self.end_tokens.clone().map(|tokens| tokens.0);
        let options = GenerateOptions::default()
            .temperature(self.temperature.unwrap_or(0.0))
            .seed(self.seed)
            .end_tokens(named.or_else(|| tokenizer.map(Tokenizer::end_tokens)).unwrap_or_default());
        match self.max_tokens {
            Some(count) => options.max_tokens(count),
            None => options,
        }
    }
}

impl Generated {
    fn timing(&self) -> String {
        let prompt = format!("{} ms for a prompt of {}", significant(self.prompt_ms), self.prompt_tokens);
        match self.tokens.len() {
            0 | 1 => prompt,
            count => format!("{prompt}, then {} ms a token for {} more", significant(self.ms_per_token), count - 1),
        }
    }
}
