//! ONNX files, in and out.

mod damaged;
mod export;
mod file;
mod import;
mod quantized;
