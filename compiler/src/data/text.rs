//! Plain text as samples: passages for a model that continues text, and lines for one that reads it whole.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use qcc_ir::Tensor;
use qcc_ir::diagnostic::{Error, Result, quoted};

use super::table::{Column, Table};
use super::{Dataset, Source};
use crate::inputs::has_cache;
use crate::model::InputRole;
use crate::{Port, Tokenizer};

/// The tokens of a passage, unless the model takes fewer.
const PASSAGE: usize = 256;

/// A tokenizer takes about a hundred times a text's size in memory, so it is given about this many bytes at a time.
const PIECE_BYTES: usize = 1 << 16;

pub(super) struct Text {
    pub text: String,
    pub tokenizer: Tokenizer,
    pub path: Option<PathBuf>,
}

impl Dataset {
    /// Opens a file of plain text, in UTF-8.
    ///
    /// A model that continues text gets it in passages of 256 tokens. One that reads a text whole gets a line at a time.
    pub fn open_text(path: impl AsRef<Path>, tokenizer: &Tokenizer) -> Result<Self> {
        let path = path.as_ref();
        let text =
            Text { text: qcc_formats::files::read_text(path)?, tokenizer: tokenizer.clone(), path: Some(path.into()) };
        Ok(Self::from_source(Source::Text(Arc::new(text))))
    }

    /// Text in memory, as [`open_text`](Self::open_text) would read it.
    pub fn from_text(text: impl Into<String>, tokenizer: &Tokenizer) -> Self {
        Self::from_source(Source::Text(Arc::new(Text { text: text.into(), tokenizer: tokenizer.clone(), path: None })))
    }
}

impl Text {
    /// Whether the model continues text. The tokenizer of one that reads it whole marks where it ends.
    pub fn is_continued_by(&self, inputs: &[Port]) -> Result<bool> {
        let [marked, bare] = [true, false].map(|with_special| self.tokenizer.tokens("a", with_special));
        Ok(has_cache(inputs) || marked?.last() == bare?.last())
    }

    /// A table for each sample.
    pub fn tables(&self, inputs: &[Port]) -> Result<Vec<Table>> {
        let tables = self.cut(inputs);
        tables.map_err(|error| self.path.iter().fold(error, Error::in_file))
    }

    fn cut(&self, inputs: &[Port]) -> Result<Vec<Table>> {
        let tokens = inputs.iter().find_map(|port| match port.role {
            Some(InputRole::Tokens { vocabulary, context }) => Some((port, vocabulary, context)),
            _ => None,
        });
        let (port, vocabulary, context) = tokens.ok_or_else(|| {
            Error::data("it is text, but no input of the model is looked up in a table of tokens")
                .with_help("leave out `--tokenizer`, and give arrays")
        })?;
        let fixed = port.ty.shape.last().and_then(|dim| dim.fixed());
        let is_continued = self.is_continued_by(inputs)?;
        let samples = match fixed {
            Some(length) => self.passages(length)?.into_iter().filter(|tokens| tokens.len() == length).collect(),
            None if is_continued => self.passages(context.map_or(PASSAGE, |context| context.min(PASSAGE)))?,
            None => self.lines(context)?,
        };
        if samples.is_empty() {
            return Err(Error::data(format!("it has fewer than {} tokens of text", fixed.unwrap_or(2))));
        }
        if let Some(token) = samples.iter().flatten().find(|&&token| token as usize >= vocabulary) {
            let name = quoted(&port.name);
            return Err(Error::data(format!("the tokenizer gives token {token}, but input {name} takes {vocabulary}"))
                .with_help("use the `tokenizer.json` that comes with the model"));
        }
        let table = |tokens: Vec<u32>| {
            let tensor = Tensor::from_vec(&[1, tokens.len()], tokens.into_iter().map(i64::from).collect());
            Table::new(vec![Column::Memory(port.name.clone(), tensor)])
        };
        Ok(samples.into_iter().map(table).collect())
    }

    fn passages(&self, length: usize) -> Result<Vec<Vec<u32>>> {
        let text = self.text.replace("\r\n", "\n");
        let (mut tokens, mut rest) = (Vec::new(), text.as_str());
        while !rest.is_empty() {
            // A space belongs to the word after it.
            let from = rest.ceil_char_boundary(PIECE_BYTES);
            let (piece, after) = rest.split_at(rest[from..].find([' ', '\n']).map_or(rest.len(), |at| from + at));
            tokens.extend(self.tokenizer.tokens(piece, false)?);
            rest = after;
        }
        // Many models expect every text to open with their own first token.
        let first = self.tokenizer.tokens("", true)?.into_iter().next().filter(|_| length > 1);
        let passage = |tokens: &[u32]| first.iter().chain(tokens).copied().collect::<Vec<_>>();
        let passages = tokens.chunks((length - usize::from(first.is_some())).max(1)).map(passage);
        Ok(passages.filter(|passage| passage.len() >= length.min(2)).collect())
    }

    /// A line that is too long loses its end, but not the token that closes it.
    fn lines(&self, context: Option<usize>) -> Result<Vec<Vec<u32>>> {
        let mut lines = Vec::new();
        for line in self.text.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let mut tokens = self.tokenizer.encode(line)?;
            if let Some(context) = context.filter(|&context| tokens.len() > context) {
                tokens.drain(context - 1..tokens.len() - 1);
            }
            lines.push(tokens);
        }
        Ok(lines)
    }
}
