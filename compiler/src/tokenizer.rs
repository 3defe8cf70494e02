//! Text to tokens and back.

use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use qcc_formats::files::read_text;
use qcc_ir::diagnostic::{Error, Result};

/// The letters in the names of tokens that end a text or a turn. A `tokenizer.json` says only that they are special.
const END_NAMES: [&str; 12] = [
    "/s",
    "end",
    "endofsentence",
    "endoftext",
    "endofturn",
    "endofturntoken",
    "eomid",
    "eos",
    "eot",
    "eotid",
    "imend",
    "return",
];

/// A tokenizer, as Hugging Face's `tokenizer.json` describes one. Cloning is cheap.
#[derive(Clone)]
pub struct Tokenizer(Arc<AssertUnwindSafe<tokenizers::Tokenizer>>);

impl Tokenizer {
    /// Reads a `tokenizer.json`. Any padding and truncation that it asks for are left out.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unusable = |cause| {
            Error::data(format!("it is not a tokenizer: {cause}"))
                .with_help("give the `tokenizer.json` that comes with the model")
                .in_file(path)
        };
        let mut tokenizer: tokenizers::Tokenizer = read_text(path)?.parse().map_err(unusable)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(unusable)?;
        Ok(Self(Arc::new(AssertUnwindSafe(tokenizer))))
    }

    /// The tokens of `text`, with any that the tokenizer puts around a text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(text, true)
    }

    pub(crate) fn tokens(&self, text: &str, with_special: bool) -> Result<Vec<u32>> {
        let encoding = self.0.encode_fast(text, with_special);
        Ok(encoding.map_err(|cause| Error::data(format!("the text cannot be tokenized: {cause}")))?.get_ids().into())
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.decode(tokens, true).map_err(undecodable)
    }

    /// The special tokens that end a text or a turn, such as `<|endoftext|>` and `</s>`.
    pub fn end_tokens(&self) -> Vec<u32> {
        let mut tokens = Vec::new();
        for (token, added) in self.0.get_added_tokens_decoder() {
            let name = added.content.to_lowercase().replace(|c: char| !c.is_ascii_alphabetic() && c != '/', "");
            if added.special && END_NAMES.contains(&name.as_str()) {
                tokens.push(token);
            }
        }
        tokens.sort_unstable();
        tokens
    }

    /// A function that takes one token after another, and gives the text that each completes.
    pub(crate) fn decoder(&self) -> impl FnMut(u32) -> Result<String> + '_ {
        let mut stream = self.0.decode_stream(true);
        move |token| Ok(stream.step(token).map_err(undecodable)?.unwrap_or_default())
    }
}

fn undecodable(cause: tokenizers::Error) -> Error {
    Error::data(format!("the tokens cannot be turned into text: {cause}"))
}
