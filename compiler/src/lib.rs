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

pub mod cli;
mod compiler;
mod data;
mod eval;
mod machine;
mod model;
mod parallel;
mod progress;
mod quantize;
mod report;
mod session;
mod text;
mod train;

pub use compiler::Compiler;
pub use data::{
    Dataset, Fit, ImageOptions, Layout, NpzWriter, Preset, Samples, Tokenizer, read_inputs, read_npz, write_npz,
};
pub use eval::{Accuracy, EvalOptions, Evaluation, Measured, Predictions, Quality, Thresholds};
pub use machine::Machine;
pub use model::{Model, Port, PortSummary, Summary};
pub use progress::{Observer, Progress};
pub use qcc_backend as backend;
pub use qcc_cpu::Isa;
pub use qcc_formats::LoadOptions;
pub use qcc_ir as ir;
#[doc(inline)]
pub use qcc_ir::diagnostic::{Error, ErrorKind, Result};
pub use qcc_ir::{Graph, Tensor};
pub use qcc_passes as passes;
pub use quantize::{Check, Job, Mode, Profile, QuantizeOptions, Quantized, Repair, Stage, read_recipe, write_recipe};
pub use report::Report;
pub use session::{GenerateOptions, Generation, Latency, Runner, Session, SessionOptions, Step, Stream};
pub use train::{Epoch, FakeQuantSite, Loss, Optimizer, Ranges, Schedule, TrainOptions, Trained};
