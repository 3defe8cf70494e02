//! Sizes past which a model is refused, so that a damaged file cannot exhaust the machine.

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 12;
/// The most elements that one tensor may hold, and so the longest axis.
pub const MAX_ELEMENTS: usize = 1 << 31;
/// The most nodes that a graph may hold.
pub const MAX_NODES: usize = 2_000_000;
/// How deeply lists may nest in the text form.
pub const MAX_NESTING: usize = 16;

/// How deeply the bodies of branches and loops may nest.
pub const MAX_BODY_DEPTH: usize = 16;

/// The most steps that a loop may take. One that goes on is taken never to end.
pub const MAX_LOOP_STEPS: usize = 1_000_000;
