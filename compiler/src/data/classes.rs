//! Turning the labels of a folder's files into class numbers.

use std::collections::{BTreeSet, HashMap};

use qcc_ir::diagnostic::{Error, Result, quoted};

use super::label_file::{Row, canonical, number_in};

pub(super) struct Numbering {
    /// By class number; empty where the labels are numbers.
    pub class_names: Vec<String>,
    /// For each row.
    pub labels: Vec<Option<f64>>,
}

/// Numbers the labels by the `listed` classes, else by the table's own numbers, else in the order of their names.
pub(super) fn number(rows: &[Row], listed: Option<&[String]>) -> Result<Numbering> {
    let class_names = match listed {
        Some(listed) => listed.iter().map(|name| canonical(name)).collect(),
        None if rows.iter().any(|row| row.number.is_some()) => return by_own_numbers(rows),
        None => sorted_names(rows)?,
    };
    let index = Index::new(&class_names);
    let labels = rows.iter().map(|row| index.class_of(row).map_err(|error| at_line(row, error)));
    Ok(Numbering { labels: labels.collect::<Result<_>>()?, class_names })
}

fn at_line(row: &Row, error: Error) -> Error {
    if row.line > 0 { error.within(format!("line {}", row.line)) } else { error }
}

/// The numbers that the table gives beside its names. The two must tell the classes apart in the same way.
fn by_own_numbers(rows: &[Row]) -> Result<Numbering> {
    let help = "correct the row, or keep only the column that the model predicts";
    let mut by_name: HashMap<String, (f64, u64)> = HashMap::new();
    let mut labels = Vec::new();
    for row in rows {
        let number = row.number.as_deref().and_then(number_in);
        labels.push(number);
        let Some(name) = &row.label else { continue };
        let Some(number) = number else {
            return Err(at_line(row, Error::data(format!("{} has no class number", quoted(name))).with_help(help)));
        };
        let (earlier, line) = *by_name.entry(name.to_lowercase()).or_insert((number, row.line));
        if earlier != number {
            let message = format!("{} is class {number} here, and {earlier} on line {line}", quoted(name));
            return Err(at_line(row, Error::data(message).with_help(help)));
        }
    }
    let mut by_number: HashMap<u64, &String> = HashMap::new();
    for (row, number) in rows.iter().zip(&labels) {
        let (Some(name), Some(number)) = (&row.label, number) else { continue };
        let earlier = *by_number.entry(number.to_bits()).or_insert(name);
        if earlier.to_lowercase() != name.to_lowercase() {
            let message = format!("{} and {} are both class {number}", quoted(earlier), quoted(name));
            return Err(at_line(row, Error::data(message).with_help(help)));
        }
    }
    Ok(Numbering { class_names: Vec::new(), labels })
}

/// The labels in sorted order, or none if they are numbers.
fn sorted_names(rows: &[Row]) -> Result<Vec<String>> {
    let labelled: Vec<_> = rows.iter().filter_map(|row| Some((row, row.label.as_deref()?))).collect();
    let words: Vec<_> = labelled.iter().filter(|(_, label)| number_in(label).is_none()).collect();
    let Some((row, word)) = words.first() else { return Ok(Vec::new()) };
    if row.line > 0 && 2 * words.len() <= labelled.len() {
        let error = Error::data(format!("the label {} is not a number, though most are", quoted(word)));
        return Err(at_line(row, error.with_help("write a plain class number, or list the classes with `--classes`")));
    }
    let names: BTreeSet<_> = labelled.iter().map(|&(_, label)| label).collect();
    let mut spellings = HashMap::new();
    for name in &names {
        if let Some(other) = spellings.insert(name.to_lowercase(), name) {
            let message = format!("the classes {} and {} differ only in letter case", quoted(other), quoted(name));
            return Err(Error::data(message).with_help("spell them alike, or list the classes with `--classes`"));
        }
    }
    Ok(names.into_iter().map(str::to_owned).collect())
}

/// Where each name is in a list of classes. A name may be there twice, as `crane` is in ImageNet's.
struct Index<'a> {
    exact: HashMap<&'a str, Vec<u32>>,
    in_lower_case: HashMap<String, Vec<u32>>,
}

impl<'a> Index<'a> {
    fn new(names: &'a [String]) -> Self {
        let mut index = Self { exact: HashMap::new(), in_lower_case: HashMap::new() };
        for (name, class) in names.iter().zip(0..) {
            index.exact.entry(name).or_default().push(class);
            index.in_lower_case.entry(name.to_lowercase()).or_default().push(class);
        }
        index
    }

    fn class_of(&self, row: &Row) -> Result<Option<f64>> {
        let Some(label) = row.label.as_deref() else { return Ok(None) };
        let places = self.exact.get(label).or_else(|| self.in_lower_case.get(&label.to_lowercase()));
        let own_number = row.number.as_deref().and_then(number_in);
        match places.map_or(&[][..], Vec::as_slice) {
            [] => number_in(label)
                .map(Some)
                .ok_or_else(|| Error::data(format!("{} is not among the listed classes", quoted(label)))),
            &[class] => Ok(Some(class.into())),
            several if several.iter().any(|&class| own_number == Some(class.into())) => Ok(own_number),
            [first, second, ..] => {
                let message = format!("{} is listed twice, as class {first} and as class {second}", quoted(label));
                Err(Error::data(message)
                    .with_help("give the two classes different names, or label the files by number"))
            }
        }
    }
}

/// A warning if the labels are so many `names`, and their numbers do not run to the last of a model's `classes`.
pub(crate) fn class_count_warning(names: usize, classes: usize, label_offset: i64) -> Option<String> {
    (names > 0 && (names as i64).saturating_add(label_offset) != classes as i64).then(|| {
        format!(
            "the data names {names} classes and the model has {classes}, so the names may have the wrong numbers; \
                 check their spelling, and list them all with `--classes` or shift them with `--label-offset`"
        )
    })
}
