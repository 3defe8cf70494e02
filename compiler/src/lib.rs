//! A quantizing compiler for neural networks.
//!
//! ```no_run
//! use qcc::{Model, Session};
//!
//! let model = Model::load("model.onnx")?;
//! let session = Session::new(&model)?;
//! let outputs = session.run(&qcc::read_inputs("x.npz", session.inputs())?)?;
//! println!("{:?}", outputs[0].to_f32());
//! # Ok::<(), qcc::Error>(())
//! ```
//!
//! A [`Compiler`] knows back ends, passes and operators by name, and does the longer jobs. [`ir`], [`passes`] and
//! [`backend`] hold what is needed to write more of those.

// A feature that is left out leaves some of the helpers that it shares unused.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

#[cfg(feature = "cli")]
pub mod cli;
mod compiler;
#[cfg(feature = "quantize")]
mod data;
#[cfg(feature = "quantize")]
mod eval;
mod inputs;
mod machine;
mod model;
mod parallel;
mod progress;
#[cfg(feature = "quantize")]
mod quantize;
#[cfg(feature = "reports")]
mod report;
mod session;
mod text;
#[cfg(feature = "tokenizers")]
mod tokenizer;
#[cfg(feature = "training")]
mod train;

pub use compiler::Compiler;
#[cfg(feature = "quantize")]
pub use data::{Dataset, Fit, ImageOptions, NpzWriter, Preset, Samples, read_inputs, read_npz, write_npz};
#[cfg(feature = "quantize")]
pub use eval::{Accuracy, EvalOptions, Evaluation, Measured, Predictions, Quality, Thresholds};
pub use machine::Machine;
pub use model::{Layout, Model, Port, PortSummary, Summary};
pub use progress::{Observer, Progress};
pub use qcc_backend as backend;
pub use qcc_cpu::Isa;
pub use qcc_formats::{Format, LoadOptions};
pub use qcc_ir as ir;
#[doc(inline)]
pub use qcc_ir::diagnostic::{Error, ErrorKind, Result};
pub use qcc_ir::{Graph, Tensor};
pub use qcc_passes as passes;
#[cfg(feature = "quantize")]
pub use quantize::{Check, Job, Mode, Profile, QuantizeOptions, Quantized, Repair, Stage, read_recipe, write_recipe};
#[cfg(feature = "reports")]
pub use report::Report;
pub use session::{Buffer, GenerateOptions, Generation, Latency, Runner, Session, SessionOptions, Step, Stream};
#[cfg(feature = "tokenizers")]
pub use tokenizer::Tokenizer;
#[cfg(feature = "training")]
pub use train::{Epoch, FakeQuantSite, Loss, Optimizer, Ranges, Schedule, TrainOptions, Trained};
