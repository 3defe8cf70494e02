//! Named arrays, from one file or from memory, and how they divide into a model's inputs.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use qcc_ir::{Dim, Tensor};

use super::numpy::{self, StoredArray};
use crate::Port;
use qcc_ir::diagnostic::{Error, Result, listed, quoted};

pub(super) const LABELS: &str = "labels";
pub(super) const GROUPS: &str = "groups";

pub(super) struct Table {
    path: Option<PathBuf>,
    columns: Vec<Column>,
}

pub(super) enum Column {
    Stored(StoredArray),
    Memory(String, Tensor),
}

/// How a table divides into samples for one model.
#[derive(PartialEq)]
pub(super) struct Division {
    pub samples: usize,
    /// The length of axis 0 in the first input's array, which is what labels are counted by.
    pub rows: usize,
    /// How many of those rows make a sample.
    pub batch: usize,
    cuts: Vec<Cut>,
}

#[derive(PartialEq)]
struct Cut {
    column: usize,
    /// Rows to a sample, or `None` where the whole array is the only sample.
    batch: Option<usize>,
    shape: Vec<usize>,
}

impl Column {
    fn name(&self) -> &str {
        match self {
            Self::Stored(array) => array.name(),
            Self::Memory(name, _) => name,
        }
    }

    fn shape(&self) -> Result<&[usize]> {
        match self {
            Self::Stored(array) => array.shape(),
            Self::Memory(_, tensor) => Ok(tensor.shape()),
        }
    }

    fn read(&self, rows: Option<Range<usize>>, shape: &[usize]) -> Result<Tensor> {
        match (self, rows) {
            (Self::Stored(array), rows) => array.read(rows, shape),
            (Self::Memory(_, tensor), None) => tensor.reshaped(shape).map_err(Error::data),
            (Self::Memory(_, tensor), Some(rows)) => take_rows(tensor, rows)?.reshaped(shape).map_err(Error::data),
        }
    }

    fn read_rows(&self, rows: Option<Range<usize>>) -> Result<Tensor> {
        let shape = self.shape()?;
        let shape = rows.as_ref().map_or(shape.to_vec(), |rows| [&[rows.len()], &shape[1..]].concat());
        self.read(rows, &shape)
    }

    fn described(&self) -> String {
        if self.name().is_empty() { "the array".into() } else { format!("array {}", quoted(self.name())) }
    }
}

/// A range of `tensor` along axis 0.
pub(crate) fn take_rows(tensor: &Tensor, rows: Range<usize>) -> Result<Tensor> {
    let shape = [&[rows.len()], &tensor.shape()[1..]].concat();
    let row_bytes = tensor.bytes().len() / tensor.shape()[0].max(1);
    Tensor::from_bytes(tensor.elem().clone(), &shape, &tensor.bytes()[rows.start * row_bytes..rows.end * row_bytes])
        .map_err(Error::data)
}

impl Table {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { path: Some(path.into()), columns: numpy::open(path)?.into_iter().map(Column::Stored).collect() })
    }

    pub fn new(columns: Vec<Column>) -> Self {
        Self { path: None, columns }
    }

    /// Names this table's file in `error`.
    pub fn blame(&self, error: Error) -> Error {
        self.path.iter().fold(error, Error::in_file)
    }

    pub fn read_all(&self) -> Result<Vec<(String, Tensor)>> {
        self.columns.iter().map(|column| Ok((column.name().into(), column.read_rows(None)?))).collect()
    }

    /// The table as one inference: each array in its input's own shape.
    pub fn read_whole(&self, inputs: &[Port]) -> Result<Vec<Tensor>> {
        let read = |(column, input): (usize, &Port)| {
            let column = &self.columns[column];
            if !fits(column.shape()?, &input.ty.shape) {
                return Err(misfit(column, input, false)?);
            }
            column.read_rows(None)
        };
        self.columns_for(inputs)?.into_iter().zip(inputs).map(read).collect()
    }

    fn columns_for(&self, inputs: &[Port]) -> Result<Vec<usize>> {
        let position = |input: &Port| self.columns.iter().position(|column| column.name() == input.name);
        if let Some(columns) = inputs.iter().map(position).collect() {
            return Ok(columns);
        }
        let is_extra = |name: &str| [LABELS, GROUPS].iter().any(|extra| extra.eq_ignore_ascii_case(name));
        let others: Vec<_> = (0..self.columns.len()).filter(|&index| !is_extra(self.columns[index].name())).collect();
        if inputs.len() == 1 && others.len() == 1 {
            return Ok(others);
        }
        let missing = listed(inputs.iter().filter(|input| position(input).is_none()).map(|input| &input.name));
        let present = listed(self.columns.iter().map(Column::name).filter(|name| !name.is_empty()));
        let wanted = listed(inputs.iter().map(|input| &input.name));
        Err(Error::data(format!("no array is named {missing}; the named arrays are {present}"))
            .with_help(format!("save an .npz with an array for each input ({wanted}), and optionally `labels`")))
    }

    pub fn divide(&self, inputs: &[Port]) -> Result<Division> {
        let columns = self.columns_for(inputs)?;
        let whole = self.as_one_inference(&columns, inputs)?;
        match whole {
            Some(whole) if inputs.iter().any(|input| input.is_whole) => Ok(whole),
            _ => self.divide_along_axis_0(columns, inputs).or_else(|error| whole.ok_or(error)),
        }
    }

    /// The table as one sample, if its arrays have exactly the inputs' shapes.
    fn as_one_inference(&self, columns: &[usize], inputs: &[Port]) -> Result<Option<Division>> {
        let mut cuts = Vec::new();
        let mut batches = HashMap::new();
        for (&column, input) in columns.iter().zip(inputs) {
            let shape = self.columns[column].shape()?;
            let name = input.ty.shape.first().and_then(Dim::as_symbol).filter(|_| !input.is_whole);
            let agrees = |name| *batches.entry(name).or_insert(shape[0]) == shape[0];
            if !fits(shape, &input.ty.shape) || !name.is_none_or(agrees) {
                return Ok(None);
            }
            cuts.push(Cut { column, batch: None, shape: shape.into() });
        }
        Ok((!cuts.is_empty()).then_some(Division { samples: 1, rows: 1, batch: 1, cuts }))
    }

    fn divide_along_axis_0(&self, columns: Vec<usize>, inputs: &[Port]) -> Result<Division> {
        let cuts = columns.into_iter().zip(inputs).map(|(column, input)| self.cut(column, input));
        let (cuts, rows): (Vec<Cut>, Vec<usize>) = cuts.collect::<Result<_>>()?;
        let mut counts: Vec<_> = cuts.iter().zip(&rows).map(|(cut, &rows)| (rows, cut.batch.unwrap_or(1))).collect();
        let is_repeated =
            |index: &usize| inputs[*index].repeats && cuts[*index].batch.is_none() && cuts[*index].shape.is_empty();
        if let Some(leading) = (0..cuts.len()).find(|index| !is_repeated(index)).map(|index| counts[index]) {
            (0..cuts.len()).filter(is_repeated).for_each(|index| counts[index] = leading);
        }
        let &(rows, batch) = counts.first().ok_or_else(|| Error::data("the model has no inputs to give samples to"))?;
        // A short last batch is filled up, which is sound only if every input is batched alike.
        let agrees = |&(others, by): &(usize, usize)| {
            (others, by) == (rows, batch) || others * batch == rows * by && rows % batch == 0
        };
        if let Some(odd) = counts.iter().position(|count| !agrees(count)) {
            let [first, other] = [0, odd].map(|index| {
                let (rows, batch) = counts[index];
                format!("{} holds {}", self.columns[cuts[index].column].described(), rows as f64 / batch as f64)
            });
            return Err(Error::data(format!("{first} samples, but {other}"))
                .with_help("put the same number of samples along axis 0 of each array"));
        }
        Ok(Division { samples: rows.div_ceil(batch), rows, batch, cuts })
    }

    /// How one array gives one input, and how many rows it has.
    fn cut(&self, column: usize, input: &Port) -> Result<(Cut, usize)> {
        let (shape, dims) = (self.columns[column].shape()?, &input.ty.shape[..]);
        let batch = dims.first().map(|dim| dim.fixed().unwrap_or(1)).filter(|&batch| batch > 0);
        let (batch, sample) = match (shape, batch) {
            ([_, inner @ ..], _) if fits(inner, dims) => (Some(1), inner.to_vec()),
            ([_, inner @ ..], Some(batch)) if fits(inner, &dims[1..]) => (Some(batch), [&[batch], inner].concat()),
            ([], _) if dims.is_empty() => (None, Vec::new()),
            // One sample saved without its batch axis.
            (_, Some(1)) if fits(shape, &dims[1..]) => (None, [&[1], shape].concat()),
            _ => return Err(misfit(&self.columns[column], input, true)?),
        };
        if sample.contains(&0) && shape[0] > 1 {
            return Err(Error::data(format!("the samples of {} are empty", self.columns[column].described())));
        }
        Ok((Cut { column, batch, shape: sample }, if batch.is_some() { shape[0] } else { 1 }))
    }

    pub fn read_sample(&self, division: &Division, sample: usize) -> Result<Vec<Tensor>> {
        let read = |cut: &Cut| {
            let column = &self.columns[cut.column];
            let Some(batch) = cut.batch else { return column.read(None, &cut.shape) };
            let rows = sample * batch..column.shape()?[0].min((sample + 1) * batch);
            if rows.len() == batch {
                return column.read(Some(rows), &cut.shape);
            }
            let short = column.read_rows(Some(rows))?;
            let size = cut.shape.iter().product::<usize>() * short.dtype().size();
            qcc_ir::check_memory(size)?;
            let filled: Vec<_> = short.bytes().iter().copied().cycle().take(size).collect();
            Tensor::from_bytes(short.elem().clone(), &cut.shape, &filled).map_err(Error::data)
        };
        division.cuts.iter().map(read).collect()
    }

    fn extra(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name().eq_ignore_ascii_case(name))
    }

    pub fn has_input(&self, input: &Port) -> bool {
        self.columns.iter().any(|column| column.name() == input.name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.extra(name).is_some()
    }

    pub fn read_labels(&self, division: &Division, sample: usize) -> Result<Option<Tensor>> {
        let Some(column) = self.extra(LABELS) else { return Ok(None) };
        match division.rows_in(column, sample)? {
            Some(rows) => column.read_rows(Some(rows)).map(Some),
            None => column.read(None, &[&[1], column.shape()?].concat()).map(Some),
        }
    }

    pub fn read_groups(&self, division: &Division, sample: usize, names: &[String]) -> Result<Option<Vec<String>>> {
        let Some(column) = self.extra(GROUPS) else { return Ok(None) };
        let rows = division.rows_in(column, sample)?;
        let name = |number: f64| match names.get(number as usize) {
            Some(name) if number >= 0.0 && number.fract() == 0.0 => name.clone(),
            _ => number.to_string(),
        };
        Ok(Some(match column {
            Column::Stored(array) if array.is_text() => array.read_texts(rows)?,
            _ => column.read_rows(rows)?.to_f64().into_iter().map(name).collect(),
        }))
    }
}

impl Division {
    pub fn rows_of(&self, sample: usize) -> Range<usize> {
        sample * self.batch..self.rows.min((sample + 1) * self.batch)
    }

    /// The rows of labels or groups for `sample`, or `None` if the whole array belongs to the only sample.
    fn rows_in(&self, column: &Column, sample: usize) -> Result<Option<Range<usize>>> {
        match column.shape()? {
            [rows, ..] if *rows == self.rows => Ok(Some(self.rows_of(sample))),
            _ if self.rows == 1 => Ok(None),
            shape => {
                Err(Error::data(format!("{} is {shape:?}, but there are {} samples", column.described(), self.rows)))
            }
        }
    }
}

fn fits(shape: &[usize], dims: &[Dim]) -> bool {
    shape.len() == dims.len() && shape.iter().zip(dims).all(|(size, dim)| dim.may_equal(&size.into()))
}

fn misfit(column: &Column, input: &Port, has_samples: bool) -> Result<Error> {
    let (shape, dims) = (column.shape()?, &input.ty.shape[..]);
    let help = match (shape, dims.get(1..).unwrap_or_default()) {
        (&[_, h, w, c], inner) if fits(&[c, h, w], inner) && !fits(&[h, w, c], inner) => {
            "the data is channels-last (NHWC) and the model channels-first (NCHW): save `x.transpose(0, 3, 1, 2)`"
        }
        (&[_, c, h, w], inner) if fits(&[h, w, c], inner) && !fits(&[c, h, w], inner) => {
            "the data is channels-first (NCHW) and the model channels-last (NHWC): save `x.transpose(0, 2, 3, 1)`"
        }
        _ if has_samples => "put the samples along axis 0, and give the other axes the input's sizes",
        _ => "`--input` is one inference in the input's own shape; many samples go with `--data`",
    };
    let given = qcc_ir::TensorType::new(input.ty.elem.clone(), shape).shape_text();
    let (array, name, wanted) = (column.described(), quoted(&input.name), input.ty.shape_text());
    Ok(Error::data(format!("{array} has the shape {given}, but input {name} takes {wanted}")).with_help(help))
}
