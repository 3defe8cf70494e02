//! A model as kernels and memory: what the generator makes, and what a device runs.

use std::ops::Range;

use qcc_ir::TensorType;

/// One of the two allocations on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Space {
    /// Uploaded once, and shared by all executors.
    Constants,
    /// Inputs, outputs and everything between.
    Arena,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Region {
    pub space: Space,
    pub offset: usize,
    pub bytes: usize,
}

impl Region {
    pub fn range(self) -> Range<usize> {
        self.offset..self.offset + self.bytes
    }
}

/// How a kernel is launched. Grids and blocks have one dimension.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LaunchGrid {
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

pub(crate) struct Kernel {
    /// A C++ identifier, made from the node's name.
    pub name: String,
    /// The node that does most of the work.
    pub node: String,
    pub operator: &'static str,
    pub macs: u64,
    pub source: String,
    pub grid: LaunchGrid,
    pub arguments: Vec<Region>,
}

/// An input or an output of the model.
pub(crate) struct Port {
    pub name: String,
    pub ty: TensorType,
    pub region: Region,
}

/// Something that a kernel can find wrong with its inputs, such as an index out of range.
pub(crate) struct Check {
    pub node: String,
    pub cause: String,
}

pub(crate) struct Plan {
    pub kernels: Vec<Kernel>,
    pub constants: Vec<u8>,
    pub arena_bytes: usize,
    /// The arena starts with this many bytes that must be zero before the first run.
    pub zeroed_bytes: usize,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub checks: Vec<Check>,
}

impl Plan {
    /// An `i32`: zero, or one more than the position of a check that failed.
    pub const STATUS: Region = Region { space: Space::Arena, offset: 0, bytes: 4 };
}

/// A source file that holds `kernels`.
pub(crate) fn translation_unit(kernels: &[Kernel]) -> String {
    let start = "#include \"qcc.cuh\"\n\nusing namespace qcc;\n".to_owned();
    kernels.iter().fold(start, |text, kernel| text + "\n" + &kernel.source)
}
