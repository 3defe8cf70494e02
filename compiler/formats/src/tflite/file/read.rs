//! Reading the first subgraph of a file, and those that it calls, into lists whose indices are all in range.

use std::ops::Range;

use bytemuck::Pod;
use indexmap::IndexMap;
use qcc_ir::limits::MAX_NODES;

use super::fields::{
    buffer, call_once, if_options, metadata, model, operator, operator_code, quantization, signature, signature_entry,
    sparse_indices, sparse_level, sparsity, subgraph, tensor, while_options,
};
use super::flatbuffer::{Field, Link, OutOfBounds, Table};
use super::sparse::{Level, Sparsity};
use super::{Builtin, IDENTIFIER, SCHEMA_VERSION, Signature};
use crate::constants::MAX_EXPANSION;
use qcc_ir::diagnostic::{Error, ErrorKind, Result};

pub struct File<'a> {
    /// Those of the first subgraph, and then of the others.
    pub tensors: Vec<TensorEntry>,
    pub operators: Vec<OperatorEntry<'a>>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    /// The subgraphs that operators call, by their numbers.
    pub subgraphs: IndexMap<i32, Subgraph<'a>>,
    pub signatures: Vec<Signature>,
    pub metadata: IndexMap<String, &'a [u8]>,
}

pub struct Subgraph<'a> {
    pub operators: Vec<OperatorEntry<'a>>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

pub struct TensorEntry {
    pub name: String,
    pub type_code: u8,
    pub shape: Vec<i32>,
    /// Like `shape`, with −1 for each free dimension; or empty.
    pub free_shape: Vec<i32>,
    /// Where the values lie in the file; empty unless this is a constant.
    pub data: Range<usize>,
    pub scales: Vec<f32>,
    pub zero_points: Vec<i64>,
    pub scale_axis: i32,
    pub is_variable: bool,
    pub sparsity: Option<Sparsity>,
    /// A way of storing the tensor that qcc cannot read.
    pub unreadable: Option<&'static str>,
}

#[derive(Clone)]
pub enum Code {
    Builtin(Builtin),
    Custom(String),
    /// The code of a builtin that is newer than qcc.
    Unknown(i32),
}

pub struct OperatorEntry<'a> {
    pub code: Code,
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<usize>,
    pub options: Table<'a>,
    pub custom_options: &'a [u8],
}

impl OperatorEntry<'_> {
    /// The numbers of the subgraphs that it calls.
    pub fn callees(&self) -> Result<Vec<i32>> {
        let fields = match self.code {
            Code::Builtin(Builtin::IF) => &[if_options::THEN, if_options::ELSE][..],
            Code::Builtin(Builtin::WHILE) => &[while_options::CONDITION, while_options::BODY],
            Code::Builtin(Builtin::CALL_ONCE) => &[call_once::SUBGRAPH],
            _ => &[],
        };
        fields.iter().map(|&field| Ok(self.options.get(field)?)).collect()
    }
}

impl From<OutOfBounds> for Error {
    fn from(_: OutOfBounds) -> Self {
        damaged("it points past its own end")
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Model, format!("the TFLite file is truncated or damaged: {cause}"))
        .with_help("download or export it again")
}

impl<'a> File<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        if bytes.get(4..8) != Some(IDENTIFIER.as_bytes()) {
            let message = format!("this is not a TFLite file: it lacks the mark {IDENTIFIER}");
            return Err(Error::new(ErrorKind::Model, message).with_help("check the file and the end of its name"));
        }
        let root = Table::root(bytes)?;
        let version = root.get(model::VERSION)?;
        if version != SCHEMA_VERSION {
            let message =
                format!("the file has TFLite schema version {version}, and qcc reads version {SCHEMA_VERSION}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut reader = Reader { file_size: bytes.len(), allowance: bytes.len().saturating_mul(MAX_EXPANSION) };
        let buffers = reader.each(root, model::BUFFERS, Reader::buffer)?;
        let codes = reader.each(root, model::OPERATOR_CODES, Reader::code)?;
        let tables = reader.each(root, model::SUBGRAPHS, |_, table| Ok(table))?;
        let main = *tables.first().ok_or_else(|| damaged("it holds no graph"))?;
        let mut tensors = Vec::new();
        let Subgraph { operators, inputs, outputs } = reader.subgraph(main, &buffers, &codes, &mut tensors)?;
        let count = tensors.len();
        let mut subgraphs = IndexMap::new();
        let mut pending = callees(&operators)?;
        while let Some(number) = pending.pop() {
            if !subgraphs.contains_key(&number) {
                let table = *pick(&tables, number as u32, "subgraph")?;
                let subgraph = reader.subgraph(table, &buffers, &codes, &mut tensors)?;
                pending.extend(callees(&subgraph.operators)?);
                subgraphs.insert(number, subgraph);
            }
        }
        let signatures = reader.each(root, model::SIGNATURES, |reader, table| reader.signature(table, count))?;
        let mut entries = IndexMap::new();
        for entry in root.tables(model::METADATA)? {
            let entry = entry?;
            let data = &bytes[pick(&buffers, entry.get(metadata::BUFFER)?, "buffer")?.clone()];
            reader.spend(data.len())?;
            entries.insert(reader.text(entry, metadata::NAME)?, data);
        }
        Ok(Self { tensors, operators, inputs, outputs, subgraphs, signatures, metadata: entries })
    }
}

fn callees(operators: &[OperatorEntry<'_>]) -> Result<Vec<i32>> {
    Ok(operators.iter().map(OperatorEntry::callees).collect::<Result<Vec<_>>>()?.concat())
}

fn pick<'a, T>(items: &'a [T], index: u32, what: &str) -> Result<&'a T> {
    items.get(index as usize).ok_or_else(|| damaged(format!("it refers to {what} {index} of {}", items.len())))
}

fn tensor_index(index: i32, count: usize) -> Result<usize> {
    let valid = usize::try_from(index).ok().filter(|&index| index < count);
    valid.ok_or_else(|| damaged(format!("it refers to tensor {index} of {count}")))
}

struct Reader {
    file_size: usize,
    allowance: usize,
}

impl Reader {
    fn spend(&mut self, bytes: usize) -> Result<()> {
        let left = self.allowance.checked_sub(bytes);
        self.allowance =
            left.ok_or_else(|| damaged(format!("it describes over {MAX_EXPANSION} times its own size")))?;
        Ok(())
    }

    fn each<'a, T>(
        &mut self,
        table: Table<'a>,
        field: Link,
        mut read: impl FnMut(&mut Self, Table<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let tables = table.tables(field)?;
        if tables.len() > MAX_NODES {
            let message = format!("a list of {} tensors or operators is past the limit of {MAX_NODES}", tables.len());
            return Err(Error::new(ErrorKind::Model, message));
        }
        tables.map(|table| read(self, table?)).collect()
    }

    fn list<T: Pod>(&mut self, table: Table<'_>, field: Link) -> Result<Vec<T>> {
        let vector = table.vector::<T>(field)?;
        self.spend(vector.bytes.len())?;
        Ok(vector.to_vec())
    }

    fn text(&mut self, table: Table<'_>, field: Link) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.list(table, field)?).into_owned())
    }

    fn tensor_indices(&mut self, table: Table<'_>, field: Link, count: usize) -> Result<Vec<usize>> {
        self.list(table, field)?.into_iter().map(|index| tensor_index(index, count)).collect()
    }

    /// Reads a subgraph, and adds its tensors to `tensors`, which its indices then refer to.
    fn subgraph<'a>(
        &mut self,
        table: Table<'a>,
        buffers: &[Range<usize>],
        codes: &[Code],
        tensors: &mut Vec<TensorEntry>,
    ) -> Result<Subgraph<'a>> {
        let own = self.each(table, subgraph::TENSORS, |reader, table| reader.tensor(table, buffers))?;
        let (first, count) = (tensors.len(), own.len());
        tensors.extend(own);
        let mut operators =
            self.each(table, subgraph::OPERATORS, |reader, table| reader.operator(table, codes, count))?;
        // Subgraphs may share their lists, which take no bytes of their own then.
        self.spend(count + operators.len())?;
        let mut inputs = self.tensor_indices(table, subgraph::INPUTS, count)?;
        let mut outputs = self.tensor_indices(table, subgraph::OUTPUTS, count)?;
        let of_operators =
            operators.iter_mut().flat_map(|entry| entry.inputs.iter_mut().flatten().chain(&mut entry.outputs));
        of_operators.chain(&mut inputs).chain(&mut outputs).for_each(|index| *index += first);
        Ok(Subgraph { operators, inputs, outputs })
    }

    fn buffer(&mut self, table: Table<'_>) -> Result<Range<usize>> {
        // A large model keeps its constants after the flatbuffer; offsets of 0 and 1 mean that it does not.
        let (offset, size) = (table.get(buffer::OFFSET)?, table.get(buffer::SIZE)?);
        if offset > 1 {
            let end = offset.checked_add(size).filter(|&end| end <= self.file_size as u64).ok_or(OutOfBounds)?;
            return Ok(offset as usize..end as usize);
        }
        let data = table.vector::<u8>(buffer::DATA)?;
        Ok(data.start..data.start + data.len())
    }

    fn code(&mut self, table: Table<'_>) -> Result<Code> {
        let code = table.get(operator_code::CODE)?.max(table.get(operator_code::SHORT_CODE)?.into());
        Ok(match Builtin::ALL.get(code as usize) {
            Some(Builtin::CUSTOM) => {
                Code::Custom(self.text(table, operator_code::CUSTOM_NAME)?.chars().take(100).collect())
            }
            Some(&builtin) => Code::Builtin(builtin),
            None => Code::Unknown(code),
        })
    }

    fn tensor(&mut self, table: Table<'_>, buffers: &[Range<usize>]) -> Result<TensorEntry> {
        let data = match table.get(tensor::BUFFER)? {
            0 => 0..0,
            index => pick(buffers, index, "buffer")?.clone(),
        };
        self.spend(data.len())?;
        let grid = table.table(tensor::QUANTIZATION)?;
        let unreadable = [
            (table.get(tensor::EXTERNAL_BUFFER)? != 0, "a tensor in another file"),
            (grid.get(quantization::DETAILS_KIND)? != 0, "blockwise or custom quantization"),
        ];
        let shape = self.list(table, tensor::SHAPE)?;
        let sparsity = table.has(tensor::SPARSITY).then(|| self.sparsity(table, &shape)).transpose()?;
        Ok(TensorEntry {
            name: self.text(table, tensor::NAME)?,
            type_code: table.get(tensor::TYPE)?,
            shape,
            free_shape: self.list(table, tensor::SHAPE_SIGNATURE)?,
            data,
            scales: self.list(grid, quantization::SCALES)?,
            zero_points: self.list(grid, quantization::ZERO_POINTS)?,
            scale_axis: grid.get(quantization::AXIS)?,
            is_variable: table.flag(tensor::IS_VARIABLE)?,
            sparsity,
            unreadable: unreadable.into_iter().find_map(|(applies, what)| applies.then_some(what)),
        })
    }

    fn sparsity(&mut self, tensor: Table<'_>, shape: &[i32]) -> Result<Sparsity> {
        self.spend(shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size.max(0) as usize)))?;
        let table = tensor.table(tensor::SPARSITY)?;
        Ok(Sparsity {
            order: self.list(table, sparsity::ORDER)?,
            blocked_axes: self.list(table, sparsity::BLOCKED_AXES)?,
            levels: self.each(table, sparsity::LEVELS, Self::sparse_level)?,
        })
    }

    fn sparse_level(&mut self, table: Table<'_>) -> Result<Level> {
        self.spend(size_of::<Level>())?;
        if !table.flag(sparse_level::IS_LISTED)? {
            return Ok(Level::Dense(table.get(sparse_level::DENSE_SIZE)?));
        }
        Ok(Level::Listed {
            starts: self.sparse_indices(table, sparse_level::STARTS_KIND, sparse_level::STARTS)?,
            places: self.sparse_indices(table, sparse_level::PLACES_KIND, sparse_level::PLACES)?,
        })
    }

    fn sparse_indices(&mut self, level: Table<'_>, kind: Field<u8>, field: Link) -> Result<Vec<i32>> {
        let table = level.table(field)?;
        match level.get(kind)? {
            1 => self.list(table, sparse_indices::VALUES),
            2 => Ok(self.list::<u16>(table, sparse_indices::VALUES)?.into_iter().map(i32::from).collect()),
            3 => Ok(self.list::<u8>(table, sparse_indices::VALUES)?.into_iter().map(i32::from).collect()),
            other => Err(damaged(format!("there are no sparse indices of kind {other}"))),
        }
    }

    /// Only the entries of the first subgraph, which has `tensor_count` tensors, are read.
    fn signature(&mut self, table: Table<'_>, tensor_count: usize) -> Result<Signature> {
        let subgraph = table.get(signature::SUBGRAPH)?;
        let entry = |reader: &mut Self, entry: Table<'_>| {
            reader.spend(size_of::<(String, usize)>())?;
            let index = tensor_index(entry.get(signature_entry::TENSOR)? as i32, tensor_count)?;
            Ok((reader.text(entry, signature_entry::NAME)?, index))
        };
        let mut entries = |field| -> Result<IndexMap<_, _>> {
            Ok(if subgraph == 0 { self.each(table, field, entry)?.into_iter().collect() } else { IndexMap::new() })
        };
        let inputs = entries(signature::INPUTS)?;
        let outputs = entries(signature::OUTPUTS)?;
        Ok(Signature { key: self.text(table, signature::KEY)?, subgraph, inputs, outputs })
    }

    fn operator<'a>(&mut self, table: Table<'a>, codes: &[Code], tensor_count: usize) -> Result<OperatorEntry<'a>> {
        let optional = |index: i32| (index != -1).then(|| tensor_index(index, tensor_count)).transpose();
        Ok(OperatorEntry {
            code: pick(codes, table.get(operator::CODE_INDEX)?, "operator code")?.clone(),
            inputs: self.list(table, operator::INPUTS)?.into_iter().map(optional).collect::<Result<_>>()?,
            outputs: self.tensor_indices(table, operator::OUTPUTS, tensor_count)?,
            options: table.table(operator::OPTIONS)?,
            custom_options: table.vector::<u8>(operator::CUSTOM_OPTIONS)?.bytes,
        })
    }
}
