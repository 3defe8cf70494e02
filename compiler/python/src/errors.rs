//! qcc's errors as the exceptions that `errors.py` defines.

use pyo3::{PyErr, import_exception};
use qcc::ErrorKind;

import_exception!(qcc.errors, Error);
import_exception!(qcc.errors, FileError);
import_exception!(qcc.errors, ModelError);
import_exception!(qcc.errors, UnsupportedError);
import_exception!(qcc.errors, DataError);
import_exception!(qcc.errors, OptionError);
import_exception!(qcc.errors, ThresholdError);

pub fn exception(error: qcc::Error) -> PyErr {
    let raise: fn(String) -> PyErr = match error.kind() {
        ErrorKind::Io => FileError::new_err,
        ErrorKind::Model => ModelError::new_err,
        ErrorKind::Unsupported => UnsupportedError::new_err,
        ErrorKind::Data => DataError::new_err,
        ErrorKind::Options => OptionError::new_err,
        ErrorKind::Threshold => ThresholdError::new_err,
        _ => Error::new_err,
    };
    raise(error.to_string())
}
