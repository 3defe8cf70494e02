//! Tests of the IR through its public API.

mod arithmetic;
mod dims;
mod graph;
mod recurrent;
mod text;
mod upsampling;
