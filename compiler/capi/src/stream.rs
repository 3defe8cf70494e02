//! Runs that keep a model's state.

use std::sync::{Mutex, MutexGuard, PoisonError};

use qcc::{Stream, Tensor};

use crate::arrays::{Outputs, QccInput, QccOutput, read_inputs};
use crate::model::QccModel;
use crate::pointers::{hand_over, one, take_back};
use crate::ports::{Ports, QccPort};
use crate::status::{QccStatus, guarded};

/// One run after another of a model with state, such as the frames of a sound or the tokens of a text.
pub struct QccStream {
    running: Mutex<Running>,
    inputs: Ports,
    outputs: Ports,
}

struct Running {
    stream: Stream,
    last_outputs: Option<Vec<Tensor>>,
}

impl QccStream {
    fn new(stream: Stream) -> Self {
        Self {
            inputs: Ports::new(stream.inputs().into()),
            outputs: Ports::new(stream.outputs().into()),
            running: Mutex::new(Running { stream, last_outputs: None }),
        }
    }

    fn running(&self) -> MutexGuard<'_, Running> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A new stream, which shares the model's weights. Its state starts as zeros, and a key-value cache as empty.
///
/// The state is the cache, and the pairs that `qcc quantize` or `qcc compile` was given with `--state`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_stream_new(model: *const QccModel, stream: *mut *mut QccStream) -> QccStatus {
    // SAFETY: the caller follows the header's rules.
    unsafe { hand_over(stream, "stream", || Ok(QccStream::new(one(model, "model")?.session.stream()?))) }
}

/// A stream that goes on from where `stream` is, with a copy of its state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_stream_clone(stream: *const QccStream, clone: *mut *mut QccStream) -> QccStatus {
    // SAFETY: the caller follows the header's rules.
    unsafe { hand_over(clone, "clone", || Ok(QccStream::new(one(stream, "stream")?.running().stream.try_clone()?))) }
}

/// Describes the stream's inputs, in the order that a run takes them. State is left out, as are the mask and positions of a cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_stream_inputs(
    stream: *const QccStream,
    ports: *mut *const QccPort,
    count: *mut usize,
) -> QccStatus {
    // SAFETY: the caller follows the header's rules.
    guarded(|| unsafe { one(stream, "stream")?.inputs.show(ports, count) })
}

/// Describes the stream's outputs, in the order that a run gives them. State is left out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_stream_outputs(
    stream: *const QccStream,
    ports: *mut *const QccPort,
    count: *mut usize,
) -> QccStatus {
    // SAFETY: the caller follows the header's rules.
    guarded(|| unsafe { one(stream, "stream")?.outputs.show(ports, count) })
}

/// Like `qcc_model_run`, and keeps the state for the next run.
///
/// A failure leaves the stream as it was, except for `QCC_STATUS_TOO_SMALL`: then the run has taken place, and
/// `qcc_stream_fetch` gives its outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_stream_run(
    stream: *mut QccStream,
    inputs: *const QccInput,
    input_count: usize,
    outputs: *mut QccOutput,
    output_count: usize,
) -> QccStatus {
    // SAFETY: the caller follows the header's rules.
    guarded(|| unsafe {
        let stream = one(stream, "stream")?;
        let inputs = read_inputs(&stream.inputs, inputs, input_count)?;
        let outputs = Outputs::new(&stream.outputs, outputs, output_count)?;
        let mut running = stream.running();
        let results = running.stream.run(&inputs)?;
        outputs.write(running.last_outputs.insert(results))
    })
}

/// Gives the outputs of the stream's last run again, whichever thread made it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_stream_fetch(
    stream: *const QccStream,
    outputs: *mut QccOutput,
    output_count: usize,
) -> QccStatus {
    // SAFETY: the caller follows the header's rules.
    guarded(|| unsafe {
        let stream = one(stream, "stream")?;
        match &stream.running().last_outputs {
            Some(results) => Outputs::new(&stream.outputs, outputs, output_count)?.write(results),
            None => Err(QccStatus::BadArgument.because("the stream has not run yet")),
        }
    })
}

/// Forgets all earlier runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_stream_reset(stream: *mut QccStream) -> QccStatus {
    guarded(|| {
        // SAFETY: the caller follows the header's rules.
        let mut running = unsafe { one(stream, "stream") }?.running();
        running.stream.reset();
        running.last_outputs = None;
        Ok(())
    })
}

/// Frees a stream. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qcc_stream_free(stream: *mut QccStream) {
    // SAFETY: the caller follows the header's rules.
    unsafe { take_back(stream) }
}
