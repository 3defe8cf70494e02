//! A call's keyword options. Values come as text, since each may be spelled as on the command line.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use pyo3::prelude::*;
use qcc::ir::diagnostic::{listed, quoted};
use qcc::{Error, Result};

/// The options that have not been read yet. One that is `True` has no values.
#[derive(FromPyObject)]
pub struct Keywords(BTreeMap<String, Vec<String>>);

impl Keywords {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn switch(&mut self, name: &str) -> Result<bool> {
        match self.0.remove(name) {
            Some(values) if !values.is_empty() => Err(Error::options(format!("`{name}` is True or False"))),
            given => Ok(given.is_some()),
        }
    }

    pub fn all<T, E: Display>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Vec<T>> {
        let Some(values) = self.0.remove(name) else { return Ok(Vec::new()) };
        if values.is_empty() {
            return Err(Error::options(format!("`{name}` needs a value, not True")));
        }
        let misread = |text: &str, cause| Error::options(format!("`{name}` cannot be {}: {cause}", quoted(text)));
        values.iter().map(|text| parse(text).map_err(|cause| misread(text, cause))).collect()
    }

    /// Like [`all`](Self::all), where a value may also hold several with commas between.
    pub fn list<T, E: Display>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Vec<T>> {
        let parts = self.all(name, |text| text.split(',').map(&parse).collect::<Result<Vec<_>, _>>())?;
        Ok(parts.into_iter().flatten().collect())
    }

    pub fn with<T, E: Display>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Option<T>> {
        let mut values = self.all(name, parse)?;
        if values.len() > 1 {
            return Err(Error::options(format!("`{name}` takes one value")));
        }
        Ok(values.pop())
    }

    pub fn get<T: FromStr<Err: Display>>(&mut self, name: &str) -> Result<Option<T>> {
        self.with(name, str::parse)
    }

    pub fn within<T: FromStr + PartialOrd + Display>(
        &mut self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>> {
        let outside = || format!("give a whole number from {} to {}", range.start(), range.end());
        self.with(name, |text| text.parse().ok().filter(|value| range.contains(value)).ok_or_else(outside))
    }

    pub fn path(&mut self, name: &str) -> Result<Option<PathBuf>> {
        self.get(name)
    }

    /// Refuses `name` together with any of `others`.
    pub fn exclude(&self, name: &str, others: &[&str]) -> Result<()> {
        match others.iter().find(|other| self.has(name) && self.has(other)) {
            Some(other) => Err(Error::options(format!("`{name}` cannot be used with `{other}`"))),
            None => Ok(()),
        }
    }

    /// Refuses any option that was not read. `command` is the one that has the same flags.
    pub fn finish(&self, command: &str) -> Result<()> {
        let Some(name) = self.0.keys().next() else { return Ok(()) };
        let flag = name.replace('_', "-");
        Err(Error::options(format!("there is no option `{name}`"))
            .with_help(format!("the options are the flags of `qcc {command}`, and --{flag} is none that applies here")))
    }
}

/// A parser for one of `values` by its name, in any letter case.
pub fn one_of<T: Copy>(values: &'static [T], name: fn(T) -> &'static str) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let found = values.iter().copied().find(|&value| name(value).eq_ignore_ascii_case(text));
        found.ok_or_else(|| format!("choose from {}", listed(values.iter().map(|&value| name(value)))))
    }
}

/// The same, for a type that the command line reads by itself.
pub fn variant<T: clap::ValueEnum>(text: &str) -> Result<T, String> {
    let values = T::value_variants().iter().filter_map(T::to_possible_value);
    T::from_str(text, true).map_err(|_| format!("choose from {}", listed(values.map(|it| it.get_name().to_owned()))))
}
