//! What cannot be tested from C. `tests/api.c` has the rest.

use std::ffi::CStr;
use std::path::Path;

use crate::status::{QccStatus, guarded, qcc_last_error};

#[test]
fn a_panic_becomes_an_error() {
    assert_eq!(guarded(|| panic!("at {}", 7)), QccStatus::Internal);
    // SAFETY: the text lasts until this thread's next failure.
    assert!(unsafe { CStr::from_ptr(qcc_last_error()) }.to_str().unwrap().ends_with("at 7"));
}

#[test]
fn the_header_is_current() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs")).generate().unwrap();
    let (mut generated, path) = (Vec::new(), folder.join("include/qcc.h"));
    bindings.write(&mut generated);
    if std::env::var_os("QCC_WRITE_HEADER").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    let kept = std::fs::read_to_string(path).unwrap();
    assert!(kept.lines().eq(str::from_utf8(&generated).unwrap().lines()), "its first lines say how to renew it");
}
