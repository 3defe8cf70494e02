//! qcc's C library. `include/qcc.h` is generated from this source, and starts with the rules for callers.

// Every function takes the caller's pointers. `pointers` alone follows them, and the header states what they must be.
#![allow(unsafe_code, clippy::missing_safety_doc)]

mod arrays;
mod model;
mod pointers;
mod ports;
mod status;
mod stream;
#[cfg(test)]
mod tests;

/// qcc's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn qcc_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
