//! ONNX files, in and out.

mod control;
mod custom;
mod damaged;
mod drop_in;
mod dynamic;
mod export;
mod file;
mod fused;
mod import;
mod quantized;
mod runtimes;
mod scopes;
mod volumes;
