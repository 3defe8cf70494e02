//! Loading and running a model.

use std::ffi::{c_char, c_void};

use qcc::{Compiler, Model, Session, SessionOptions};

use crate::arrays::{Outputs, QccInput, QccOutput, read_inputs};
use crate::pointers::{hand_over, many, one, take_back, text};
use crate::ports::{Ports, QccPort};
use crate::status::{QccStatus, Result, guarded};

const MAX_THREADS: u32 = 1024;

/// A model that is ready to run.
pub struct QccModel {
    pub(crate) session: Session,
    inputs: Ports,
    outputs: Ports,
}

impl QccModel {
    unsafe fn new(model: &Model, backend: *const c_char, threads: u32) -> Result<Self> {
        let mut options = SessionOptions::default();
        if !backend.is_null() {
            // SAFETY: the caller vouches for the text.
            options = options.backend(unsafe { text(backend, "backend") }?);
        }
        if threads > MAX_THREADS {
            return Err(
                QccStatus::BadArgument.because(format!("`threads` is {threads}, and the most is {MAX_THREADS}"))
            );
        }
        if threads > 0 {
            options = options.threads(threads as usize);
        }
        let session = Compiler::new().session(model, &options)?;
        Ok(Self { inputs: Ports::new(session.inputs().into()), outputs: Ports::new(session.outputs()), session })
    }
}

/// Reads a .qcm, .onnx, .tflite or .qir file, whose `path` is in UTF-8. On failure, `*model` is null.
///
/// `backend` is "cpu", "cuda" or "reference", or null for "cpu". One run uses `threads` threads, or one a core for 0.
/// The file may be mapped, so do not write over it while the model lives; replacing or deleting it is safe.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_model_load(
    path: *const c_char,
    backend: *const c_char,
    threads: u32,
    model: *mut *mut QccModel,
) -> QccStatus {
    // SAFETY: the caller follows the header's rules.
    unsafe { hand_over(model, "model", || QccModel::new(&Model::load(text(path, "path")?)?, backend, threads)) }
}

/// Like `qcc_model_load`, for the contents of such a file. They are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_model_from_bytes(
    bytes: *const c_void,
    size: usize,
    backend: *const c_char,
    threads: u32,
    model: *mut *mut QccModel,
) -> QccStatus {
    let load = || {
        // SAFETY: the caller follows the header's rules.
        let bytes = unsafe { many(bytes.cast::<u8>(), size, "bytes") }?;
        qcc::ir::check_memory(size).map_err(qcc::Error::from)?;
        // SAFETY: likewise.
        unsafe { QccModel::new(&Model::from_bytes(bytes.to_vec())?, backend, threads) }
    };
    // SAFETY: likewise.
    unsafe { hand_over(model, "model", load) }
}

/// Describes the model's inputs, in the order that a run takes them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_model_inputs(
    model: *const QccModel,
    ports: *mut *const QccPort,
    count: *mut usize,
) -> QccStatus {
    // SAFETY: the caller follows the header's rules.
    guarded(|| unsafe { one(model, "model")?.inputs.show(ports, count) })
}

/// Describes the model's outputs, in the order that a run gives them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_model_outputs(
    model: *const QccModel,
    ports: *mut *const QccPort,
    count: *mut usize,
) -> QccStatus {
    // SAFETY: the caller follows the header's rules.
    guarded(|| unsafe { one(model, "model")?.outputs.show(ports, count) })
}

/// One inference, with an entry for each input and each output. An output may be written over an input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_model_run(
    model: *const QccModel,
    inputs: *const QccInput,
    input_count: usize,
    outputs: *mut QccOutput,
    output_count: usize,
) -> QccStatus {
    // SAFETY: the caller follows the header's rules.
    guarded(|| unsafe {
        let model = one(model, "model")?;
        let inputs = read_inputs(&model.inputs, inputs, input_count)?;
        Outputs::new(&model.outputs, outputs, output_count)?.write(&model.session.run(&inputs)?)
    })
}

/// Frees a model. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_model_free(model: *mut QccModel) {
    // SAFETY: the caller follows the header's rules.
    unsafe { take_back(model) }
}
