//! The CPU back end against the reference, on every instruction set and several thread counts.

mod attention;
mod blocks;
mod caches;
mod control;
mod elementwise;
mod executor;
mod fused;
mod harness;
mod integer;
mod layers;
mod movement;
mod plain;
mod recurrent;
mod sizes;
mod transformer;
