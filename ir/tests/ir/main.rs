//! Tests of the IR through its public API.

mod arithmetic;
mod graph;
mod recurrent;
mod text;
mod upsampling;
