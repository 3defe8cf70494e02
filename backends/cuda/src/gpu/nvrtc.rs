//! Turns generated source into cubins. This needs NVRTC, but no GPU.

use std::ffi::{CStr, CString, c_char};

use cudarc::nvrtc::{result, sys};
use rayon::prelude::*;

use crate::cache::Cache;
use crate::error::CudaError;
use crate::headers::{HEADERS, with_headers};
use crate::plan::{Kernel, translation_unit};

/// Kernels are compiled in batches of this many, side by side.
pub(crate) const KERNELS_PER_CUBIN: usize = 8;
const OLDEST_MAJOR_VERSION: i32 = 12;

/// Proof that the library is there: `cudarc` panics on a call without it.
pub(crate) struct Nvrtc {
    pub major: i32,
    minor: i32,
}

impl Nvrtc {
    pub fn load() -> Result<Self, CudaError> {
        // SAFETY: this only opens NVIDIA's library, whose initializers we trust.
        if !unsafe { sys::is_culib_present() } {
            return Err(CudaError::NoNvrtc);
        }
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is present, and both pointers are to live integers.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result()?;
        if major < OLDEST_MAJOR_VERSION {
            return Err(CudaError::OldNvrtc { major, minor });
        }
        Ok(Self { major, minor })
    }

    /// One cubin for each [`KERNELS_PER_CUBIN`] kernels, for an architecture such as 90.
    pub fn cubins(&self, kernels: &[Kernel], architecture: i32) -> Result<Vec<Vec<u8>>, CudaError> {
        let _span = tracing::info_span!("nvrtc").entered();
        let cache = Cache::of_user();
        let version = format!("nvrtc {}.{}", self.major, self.minor);
        let target = format!("--gpu-architecture=sm_{architecture}");
        let options = [target.as_str(), "--std=c++20", "--device-as-default-execution-space"];
        let build = |batch: &[Kernel]| {
            let source = translation_unit(batch);
            cache.get_or_build(&with_headers(&[&version, &options.join(" "), &source]), &|| compile(&source, &options))
        };
        kernels.par_chunks(KERNELS_PER_CUBIN).map(build).collect()
    }
}

struct Compilation(sys::nvrtcProgram);

impl Drop for Compilation {
    fn drop(&mut self) {
        // SAFETY: the program was created, and only this destroys it.
        let _ = unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

fn compile(source: &str, options: &[&str]) -> Result<Vec<u8>, CudaError> {
    let c_string = |text: &str| CString::new(text).expect("generated source escapes NUL");
    let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<*const c_char>>();
    let source = c_string(source);
    let (names, texts) = (HEADERS.map(|(name, _)| c_string(name)), HEADERS.map(|(_, text)| c_string(text)));
    let (name_pointers, text_pointers) = (pointers(&names), pointers(&texts));

    let mut program = std::ptr::null_mut();
    // SAFETY: both arrays hold `HEADERS.len()` strings, and every string outlives `compilation`.
    unsafe {
        let (count, file) = (HEADERS.len() as i32, c"model.cu".as_ptr());
        sys::nvrtcCreateProgram(
            &mut program,
            source.as_ptr(),
            file,
            count,
            text_pointers.as_ptr(),
            name_pointers.as_ptr(),
        )
    }
    .result()?;
    let compilation = Compilation(program);

    // SAFETY: the program lives until `compilation` is dropped.
    if let Err(error) = unsafe { result::compile_program(compilation.0, options) } {
        // SAFETY: as above.
        let log = unsafe { result::get_program_log(compilation.0) }?;
        let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default().to_string_lossy();
        return Err(CudaError::Compile { compiler: "NVRTC".into(), log: format!("{:?}\n{log}", error.0) });
    }
    let mut size = 0;
    // SAFETY: the program has been compiled.
    unsafe { sys::nvrtcGetCUBINSize(compilation.0, &mut size) }.result()?;
    let mut cubin = vec![0u8; size];
    // SAFETY: `cubin` has the size that NVRTC asked for.
    unsafe { sys::nvrtcGetCUBIN(compilation.0, cubin.as_mut_ptr().cast()) }.result()?;
    Ok(cubin)
}
