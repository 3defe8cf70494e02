//! Sizes past which a model is refused, so that a damaged file cannot exhaust the machine.

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 12;
/// The most elements that one tensor may hold, and so the longest axis.
pub const MAX_ELEMENTS: usize = 1 << 31;
/// The most nodes that a graph may hold.
pub const MAX_NODES: usize = 2_000_000;
/// How deeply lists may nest in the text form.
pub const MAX_NESTING: usize = 16;
