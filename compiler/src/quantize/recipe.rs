//! Recipes as TOML files.

use std::fmt::Write;
use std::path::Path;

use qcc_ir::settings::{Recipe, Selector, Settings};
use qcc_ir::{Attr, Attributes, Graph, OpError};
use toml::{Table, Value};

use qcc_formats::files::{read_text, write_atomically};
use qcc_ir::diagnostic::{Error, InFile, Result, quoted};

use super::Job;

const VERSION: i64 = 1;
const SHAPE: &str =
    "a recipe is `version = 1`, an optional [defaults] table, and a [[layer]] table for each `name`, `exact` or `op`";

/// Reads a recipe from a TOML file.
pub fn read_recipe(path: impl AsRef<Path>) -> Result<Recipe> {
    parse(&read_text(path.as_ref())?).in_file(path)
}

/// Writes a recipe as a TOML file. A comment on its first line lets `qcc quantize` know the file as its own.
pub fn write_recipe(path: impl AsRef<Path>, recipe: &Recipe) -> Result<()> {
    let body = to_toml(recipe);
    write_atomically(path.as_ref(), format!("{}\n{body}", mark(&body)).as_bytes())
}

/// Fails if writing a recipe to `path` would lose what someone else wrote there.
pub fn check_replaceable(path: &Path) -> Result<()> {
    if !path.is_file() {
        return Ok(());
    }
    let is_own = |text: String| {
        let text = text.replace("\r\n", "\n");
        let is_marked = text.split_once('\n').is_some_and(|(first, body)| first == mark(body));
        text.is_empty() || is_marked || is_from_the_first_release(&text)
    };
    if read_text(path).is_ok_and(is_own) {
        return Ok(());
    }
    Err(Error::options("the recipe would replace this file, which qcc did not write, or which was edited since")
        .in_file(path)
        .with_help("move the file, or give `--write-recipe` another name"))
}

/// That release wrote no mark. Its files are laid out exactly as qcc prints them, and end in the exact names it found.
fn is_from_the_first_release(text: &str) -> bool {
    let Ok(recipe) = parse(text) else { return false };
    to_toml(&recipe) == text && recipe.entries().last().is_none_or(|(last, _)| matches!(last, Selector::Exact(_)))
}

fn mark(body: &str) -> String {
    format!(
        "# Written by qcc, which will not replace this file once it is edited ({:08x}).",
        crc32fast::hash(body.as_bytes())
    )
}

/// Refuses an entry that `is_due` and selects no node. One whose nodes were folded away only draws a warning, since
/// another release may have kept them.
pub(super) fn check(job: &Job<'_>, graph: &Graph, is_due: impl Fn(&Selector) -> bool) -> Result<()> {
    let nodes = graph.live_order();
    for ((selector, settings), &is_in_source) in job.options.recipe.entries().iter().zip(&job.is_in_source) {
        if !is_due(selector) || nodes.iter().any(|&id| selector.matches(graph, id)) {
            continue;
        }
        if is_in_source {
            job.warn(format!("in the recipe, {selector} has no effect, since clean-up folds it into other nodes"));
        } else {
            Recipe::new().with(selector.clone(), settings.clone()).check(graph).map_err(unmatched)?;
        }
    }
    Ok(())
}

pub(super) fn unmatched(cause: OpError) -> Error {
    Error::options(format!("in the recipe, {cause}")).with_help("`qcc opt MODEL --passes cleanup` shows the names")
}

/// A key as people type it: in any letter case, with dashes or underscores.
fn normal(key: &str) -> String {
    key.trim().to_lowercase().replace(['-', ' '], "_")
}

fn parse(text: &str) -> Result<Recipe> {
    if text.trim().is_empty() {
        return Err(Error::options("the file is empty").with_help(SHAPE));
    }
    let table: Table = text.parse().map_err(|error: toml::de::Error| Error::options(error.to_string().trim_end()))?;
    let (mut defaults, mut layers) = (Recipe::new(), Recipe::new());
    for (key, value) in &table {
        match (&*normal(key), value) {
            ("version", Value::Integer(VERSION)) => {}
            ("version", Value::String(text)) if text.trim().parse() == Ok(VERSION) => {}
            ("version", _) => {
                return Err(Error::options(format!("this recipe has version {value}, but this qcc reads {VERSION}"))
                    .with_help("upgrade qcc"));
            }
            ("defaults", Value::Table(table)) => match entry(table).map_err(|error| error.within("[defaults]"))? {
                (None, settings) => defaults = defaults.with(Selector::All, settings),
                _ => return Err(Error::options("[defaults] selects no layers").with_help(SHAPE)),
            },
            ("layer" | "layers", _) => {
                for (index, item) in
                    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().enumerate()
                {
                    let entry = item
                        .as_table()
                        .ok_or_else(|| Error::options("it is not a table").with_help(SHAPE))
                        .and_then(entry);
                    let unselected = || Error::options("it has no `name`, `exact` or `op`").with_help(SHAPE);
                    let selected =
                        entry.and_then(|(selector, settings)| Ok((selector.ok_or_else(unselected)?, settings)));
                    let (selector, settings) =
                        selected.map_err(|error| error.within(format!("layer {}", index + 1)))?;
                    layers = layers.with(selector, settings);
                }
            }
            _ => {
                return Err(
                    Error::options(format!("{} does not belong at the top of a recipe", quoted(key))).with_help(SHAPE)
                );
            }
        }
    }
    Ok(defaults.then(&layers))
}

fn entry(table: &Table) -> Result<(Option<Selector>, Settings)> {
    let (mut selector, mut settings) = (None, Settings::default());
    for (key, value) in table {
        let own = match (&*normal(key), value.as_str().map(str::to_owned)) {
            ("name", Some(pattern)) => Selector::Name(pattern),
            ("exact", Some(name)) => Selector::Exact(name),
            ("op", Some(name)) => Selector::Operator(normal(&name)),
            ("name" | "exact" | "op", None) => {
                return Err(Error::options(format!("{} should be text in quotes", quoted(key))));
            }
            (key, _) => {
                let attr =
                    to_attr(value).ok_or_else(|| Error::options(format!("{} cannot be {value}", quoted(key))))?;
                settings.set_attr(key, &attr).map_err(|cause| {
                    Error::options(cause.to_string().replace("attribute", "setting")).within(quoted(key))
                })?;
                continue;
            }
        };
        if selector.replace(own).is_some() {
            return Err(Error::options("it has more than one of `name`, `exact` and `op`")
                .with_help("give each a [[layer]] of its own"));
        }
    }
    Ok((selector, settings))
}

fn to_attr(value: &Value) -> Option<Attr> {
    Some(match value {
        Value::Integer(number) => Attr::Int(*number),
        Value::Float(number) if number.fract() == 0.0 && number.abs() < 1e9 => Attr::Int(*number as i64),
        Value::Float(number) => Attr::Float(*number as f32),
        Value::Boolean(truth) => Attr::Word(truth.to_string()),
        Value::String(text) => match text.trim().parse() {
            Ok(number) => to_attr(&Value::Float(number))?,
            Err(_) => Attr::Word(normal(text).replace('_', "-").replace("minmax", "min-max")),
        },
        Value::Array(items) => Attr::List(items.iter().map(to_attr).collect::<Option<_>>()?),
        _ => return None,
    })
}

pub(super) fn to_toml(recipe: &Recipe) -> String {
    let mut text = format!("version = {VERSION}\n");
    for (selector, settings) in recipe.entries() {
        let (key, name) = match selector {
            Selector::Name(pattern) => ("name", &**pattern),
            Selector::Exact(name) => ("exact", &**name),
            Selector::Operator(name) => ("op", &**name),
            _ => ("name", "*"),
        };
        let _ = write!(text, "\n[[layer]]\n{key} = {}\n", Value::from(name));
        for (key, attr) in settings.attrs() {
            let _ = match attr {
                Attr::Word(word) if word.parse::<bool>().is_err() => writeln!(text, "{key} = {}", Value::from(word)),
                attr => writeln!(text, "{key} = {attr}"),
            };
        }
    }
    text
}
