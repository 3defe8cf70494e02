//! Tests of the IR through its public API.

mod arithmetic;
mod control;
mod dims;
mod graph;
mod recurrent;
mod selection;
mod text;
mod upsampling;
