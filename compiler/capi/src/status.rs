//! How a call ends, and the last error of each thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use qcc::ErrorKind;

/// How a call ended. Later releases may add kinds of failure.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QccStatus {
    Ok = 0,
    /// A pointer is null, or an option names something that does not exist.
    BadArgument = 1,
    /// A file could not be read.
    BadFile = 2,
    /// The model is damaged, inconsistent or past a limit.
    BadModel = 3,
    /// The model uses something that qcc or the back end lacks.
    Unsupported = 4,
    /// The arrays do not fit the model.
    BadData = 5,
    /// An output's buffer is too small. Every output's `size`, `rank` and `shape` are set, and no buffer is written.
    TooSmall = 6,
    /// The model failed while running.
    Failed = 7,
    /// A fault in qcc itself.
    Internal = 8,
}

pub(crate) struct Failure {
    pub status: QccStatus,
    pub message: String,
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl QccStatus {
    pub(crate) fn because(self, message: impl Into<String>) -> Failure {
        Failure { status: self, message: message.into() }
    }
}

impl From<qcc::Error> for Failure {
    fn from(error: qcc::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Options => QccStatus::BadArgument,
            ErrorKind::Io => QccStatus::BadFile,
            ErrorKind::Model => QccStatus::BadModel,
            ErrorKind::Unsupported => QccStatus::Unsupported,
            ErrorKind::Data => QccStatus::BadData,
            _ => QccStatus::Failed,
        };
        status.because(error.to_string())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Calls `work`, and lets no panic out.
pub(crate) fn guarded(work: impl FnOnce() -> Result<()>) -> QccStatus {
    let failure = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return QccStatus::Ok,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            QccStatus::Internal.because(format!("qcc met a fault of its own: {}", cause.unwrap_or("no cause is known")))
        }
    };
    // A thread that is ending has no storage left.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_text(&failure.message)));
    failure.status
}

pub(crate) fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// Why this thread's last failed call failed, in UTF-8, or "" if none has. The text lasts until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn qcc_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
