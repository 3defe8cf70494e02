//! The text form, which round-trips bit for bit and can be written by hand.
//!
//! ```text
//! qir 1
//! %x = input : f32[batch,2]
//! %w = const : q<i8n, axis=1, [0.5, 0.25], 0>[2,2] = [1, -2, 3, 4]
//! %real = dequantize(%w) : f32[2,2]
//! %y = matmul(%x, %real) {clamp=[0.0, inf]} : f32[batch,2] @"dense/MatMul"
//! output y = %y
//! ```
//!
//! `Graph` implements `Display` and `FromStr` with every constant inline. [`split`] and [`parse_split`] keep the
//! large ones apart.

mod compact;
mod dot;
mod lex;
mod parse;
mod print;
mod values;

pub use dot::dot;
pub use lex::ParseError;
pub use parse::{parse, parse_split};
pub(crate) use print::Name;
pub use print::{Split, split};

/// The newest version that this release reads and writes.
pub const VERSION: u32 = BODIES_VERSION;

/// The version that brought bodies, and compact weights in blocks. A graph with neither is written as version 1, which every release reads.
const BODIES_VERSION: u32 = 2;

/// The version that `graph` is written in.
pub fn version_for(graph: &crate::Graph) -> u32 {
    if graph.has_bodies() || compact::has_blocks(graph) { BODIES_VERSION } else { 1 }
}
