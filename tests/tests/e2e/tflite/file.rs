//! TFLite files built table by table, as other converters write them.

use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset};
use qcc::Tensor;
use qcc::ir::DType;

#[derive(Clone)]
pub enum Item {
    Byte(u8),
    Int(i32),
    Bytes(Vec<u8>),
    Ints(Vec<i32>),
    Longs(Vec<i64>),
    Floats(Vec<f32>),
    Text(String),
    /// Each field's position in the schema, and its value.
    Table(Vec<(u16, Item)>),
    Tables(Vec<Item>),
}

use Item::*;

/// Writes what does not fit into its table.
fn outside(builder: &mut FlatBufferBuilder<'_>, item: &Item) -> Option<WIPOffset<UnionWIPOffset>> {
    Some(match item {
        Byte(_) | Int(_) => return None,
        Bytes(values) => builder.create_vector(values).as_union_value(),
        Ints(values) => builder.create_vector(values).as_union_value(),
        Longs(values) => builder.create_vector(values).as_union_value(),
        Floats(values) => builder.create_vector(values).as_union_value(),
        Text(text) => builder.create_string(text).as_union_value(),
        Tables(tables) => {
            let tables: Vec<_> = tables.iter().filter_map(|table| outside(builder, table)).collect();
            builder.create_vector(&tables).as_union_value()
        }
        Table(fields) => {
            let offsets: Vec<_> = fields.iter().map(|field| outside(builder, &field.1)).collect();
            let start = builder.start_table();
            for ((slot, field), offset) in fields.iter().zip(offsets) {
                match field {
                    Byte(value) => builder.push_slot_always(4 + 2 * slot, *value),
                    Int(value) => builder.push_slot_always(4 + 2 * slot, *value),
                    _ => builder.push_slot_always(4 + 2 * slot, offset?),
                }
            }
            builder.end_table(start).as_union_value()
        }
    })
}

pub const FULLY_CONNECTED: i32 = 9;
pub const RELU: i32 = 19;
pub const GATHER: i32 = 36;
pub const STRIDED_SLICE: i32 = 45;
pub const TRANSPOSE_CONV: i32 = 67;
pub const SHAPE: i32 = 77;
pub const SLICE: i32 = 65;
pub const CONCATENATION: i32 = 2;
pub const RESIZE_NEAREST_NEIGHBOR: i32 = 97;
pub const QUANTIZE: i32 = 114;
pub const SCATTER_ND: i32 = 122;
pub const DENSIFY: i32 = 124;
pub const UNSORTED_SEGMENT_MAX: i32 = 154;
const CUSTOM: i32 = 32;

#[derive(Default)]
pub struct File {
    tensors: Vec<Vec<(u16, Item)>>,
    buffers: Vec<Item>,
    codes: Vec<Item>,
    operators: Vec<Item>,
    inputs: Vec<i32>,
    outputs: Vec<i32>,
    /// The subgraphs after the first.
    others: Vec<Item>,
    signatures: Vec<Item>,
    metadata: Vec<Item>,
}

impl File {
    /// A size of −1 is free, and stored as 1.
    pub fn tensor(&mut self, name: &str, dtype: DType, shape: &[i32]) -> i32 {
        let codes = [
            (DType::F32, 0),
            (DType::I32, 2),
            (DType::U8, 3),
            (DType::I64, 4),
            (DType::Bool, 6),
            (DType::I16, 7),
            (DType::I8, 9),
        ];
        let code = codes.iter().find(|entry| entry.0 == dtype).unwrap().1;
        let stored = shape.iter().map(|size| size.abs()).collect();
        self.tensors.push(vec![(0, Ints(stored)), (1, Byte(code)), (3, Text(name.into())), (7, Ints(shape.into()))]);
        self.tensors.len() as i32 - 1
    }

    pub fn input(&mut self, name: &str, dtype: DType, shape: &[i32]) -> i32 {
        let index = self.tensor(name, dtype, shape);
        self.inputs.push(index);
        index
    }

    pub fn output(&mut self, name: &str, dtype: DType) -> i32 {
        let index = self.tensor(name, dtype, &[]);
        self.outputs.push(index);
        index
    }

    fn buffer(&mut self, bytes: &[u8]) -> Item {
        self.buffers.push(Table(vec![(0, Bytes(bytes.into()))]));
        Int(self.buffers.len() as i32)
    }

    pub fn constant(&mut self, values: Tensor) -> i32 {
        let shape: Vec<_> = values.shape().iter().map(|&size| size as i32).collect();
        let index = self.tensor("", values.dtype(), &shape);
        let buffer = self.buffer(values.bytes());
        self.set(index, 2, buffer)
    }

    pub fn ints(&mut self, values: &[i32]) -> i32 {
        self.constant(Tensor::vector(values.to_vec()))
    }

    /// Sets a field of a tensor.
    pub fn set(&mut self, index: i32, slot: u16, value: Item) -> i32 {
        self.tensors[index as usize].retain(|field| field.0 != slot);
        self.tensors[index as usize].push((slot, value));
        index
    }

    pub fn scaled(&mut self, index: i32, scale: f32) -> i32 {
        self.set(index, 4, Table(vec![(2, Floats(vec![scale])), (3, Longs(vec![0]))]))
    }

    fn add(&mut self, code: Vec<(u16, Item)>, inputs: &[i32], outputs: &[i32], options: (u16, Item)) {
        let index = Int(self.codes.len() as i32);
        self.codes.push(Table(code));
        self.operators.push(Table(vec![(0, index), (1, Ints(inputs.into())), (2, Ints(outputs.into())), options]));
    }

    pub fn operator(&mut self, code: i32, inputs: &[i32], output: i32, options: Vec<(u16, Item)>) {
        self.operator_with(code, inputs, &[output], options);
    }

    pub fn operator_with(&mut self, code: i32, inputs: &[i32], outputs: &[i32], options: Vec<(u16, Item)>) {
        self.add(vec![(3, Int(code))], inputs, outputs, (4, Table(options)));
    }

    /// Makes an input the next output too.
    pub fn hand_on(&mut self, input: i32) {
        self.outputs.push(input);
    }

    fn take_subgraph(&mut self) -> Item {
        let tensors = Tables(self.tensors.drain(..).map(Table).collect());
        let [inputs, outputs] = [&mut self.inputs, &mut self.outputs].map(|list| Ints(std::mem::take(list)));
        Table(vec![(0, tensors), (1, inputs), (2, outputs), (3, Tables(std::mem::take(&mut self.operators)))])
    }

    /// Makes what has been added a subgraph that operators can call, and returns its number.
    pub fn end_subgraph(&mut self) -> i32 {
        let subgraph = self.take_subgraph();
        self.others.push(subgraph);
        self.others.len() as i32
    }

    pub fn custom(&mut self, name: &str, inputs: &[i32], outputs: &[i32], options: &[i32]) {
        self.custom_with(name, inputs, outputs, options.iter().flat_map(|word| word.to_le_bytes()).collect());
    }

    pub fn custom_with(&mut self, name: &str, inputs: &[i32], outputs: &[i32], bytes: Vec<u8>) {
        self.add(vec![(1, Text(name.into())), (3, Int(CUSTOM))], inputs, outputs, (5, Bytes(bytes)));
    }

    pub fn signature(&mut self, key: &str, subgraph: i32, input: (&str, i32), output: (&str, i32)) {
        let entry = |(name, index): (&str, i32)| Tables(vec![Table(vec![(0, Text(name.into())), (1, Int(index))])]);
        self.signatures.push(Table(vec![
            (0, entry(input)),
            (1, entry(output)),
            (2, Text(key.into())),
            (4, Int(subgraph)),
        ]));
    }

    pub fn metadata(&mut self, name: &str, bytes: &[u8]) {
        let buffer = self.buffer(bytes);
        self.metadata.push(Table(vec![(0, Text(name.into())), (1, buffer)]));
    }

    pub fn bytes(mut self) -> Vec<u8> {
        let graph = self.take_subgraph();
        let model = Table(vec![
            (0, Int(3)),
            (1, Tables(self.codes)),
            (2, Tables([vec![graph], self.others].concat())),
            (4, Tables([vec![Table(Vec::new())], self.buffers].concat())),
            (6, Tables(self.metadata)),
            (7, Tables(self.signatures)),
        ]);
        let mut builder = FlatBufferBuilder::new();
        let root = outside(&mut builder, &model).unwrap();
        builder.finish(root, Some("TFL3"));
        builder.finished_data().to_vec()
    }
}
