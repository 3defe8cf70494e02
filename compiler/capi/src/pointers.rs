//! The caller's pointers as references. Each function needs its pointer to be null, or valid for as long as it is used.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use crate::status::{QccStatus, Result, guarded};

/// Refuses what can be seen to be no array of `count` values.
fn check<T>(pointer: *const T, count: usize, name: &str) -> Result<()> {
    let problem = if pointer.is_null() {
        "is null"
    } else if !pointer.is_aligned() {
        "is not aligned"
    } else if count > isize::MAX as usize / size_of::<T>().max(1) {
        "has an impossible size"
    } else {
        return Ok(());
    };
    Err(QccStatus::BadArgument.because(format!("`{name}` {problem}")))
}

pub(crate) unsafe fn one<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    check(pointer, 1, name)?;
    // SAFETY: it is aligned and not null, and the caller vouches for the rest.
    Ok(unsafe { &*pointer })
}

/// A place for a result, which may hold anything so far.
pub(crate) unsafe fn place<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    check(pointer, 1, name)?;
    // SAFETY: as in `one`.
    Ok(unsafe { &mut *pointer.cast() })
}

/// An empty array may be null.
pub(crate) unsafe fn many<'a, T>(pointer: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check(pointer, count, name)?;
    // SAFETY: as in `one`, and the size fits an allocation.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

pub(crate) unsafe fn many_mut<'a, T>(pointer: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    if count == 0 {
        return Ok(&mut []);
    }
    check(pointer, count, name)?;
    // SAFETY: as in `many`.
    Ok(unsafe { std::slice::from_raw_parts_mut(pointer, count) })
}

pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    check(pointer, 1, name)?;
    // SAFETY: it is not null, and the caller vouches that it ends in a zero.
    let text = unsafe { CStr::from_ptr(pointer) }.to_str();
    text.map_err(|_| QccStatus::BadArgument.because(format!("`{name}` is not UTF-8")))
}

/// Gives the caller what `make` makes, or null if that fails.
pub(crate) unsafe fn hand_over<T>(pointer: *mut *mut T, name: &str, make: impl FnOnce() -> Result<T>) -> QccStatus {
    guarded(|| {
        // SAFETY: the caller vouches for the pointer.
        let handle = unsafe { place(pointer, name) }?.write(std::ptr::null_mut());
        *handle = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

/// Frees what [`hand_over`] gave, unless it is null.
pub(crate) unsafe fn take_back<T>(handle: *mut T) {
    if !handle.is_null() {
        guarded(|| {
            // SAFETY: it came from `Box::into_raw`, and the caller frees it only once.
            drop(unsafe { Box::from_raw(handle) });
            Ok(())
        });
    }
}
