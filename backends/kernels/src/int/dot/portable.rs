//! The step in plain Rust, in a shape that compilers vectorize.

use std::marker::PhantomData;

use super::{Dot, Form, Job, Kernel, panel};

const LANES: usize = 16;
const ROWS: usize = 1;

const WORDS: Kernel = Kernel {
    name: "portable",
    form: Form::Words,
    weight_size: 2,
    lanes: LANES,
    group: 1,
    step: 1,
    rows: ROWS,
    rate: 12.0,
    limit: None,
    crossing: None,
    has_matrix_registers: false,
    run: run::<i16>,
};

pub(super) static KERNELS: [Kernel; 2] = [Kernel { weight_size: 1, run: run::<i8>, ..WORDS }, WORDS];

unsafe fn run<W: Copy + Into<i32>>(job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { panel::<Plain<W>, ROWS>(job) }
}

struct Plain<W>(PhantomData<W>);

impl<W: Copy + Into<i32>> Dot for Plain<W> {
    type Sums = [i32; LANES];
    const LANES: usize = LANES;
    const X_BYTES: usize = 2;
    const WEIGHT_BYTES: usize = LANES * size_of::<W>();

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[Self::Sums; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has this many weights.
        let weights = unsafe { w.cast::<[[W; LANES]; V]>().read_unaligned() };
        for (sums, x) in sums.iter_mut().zip(x) {
            // SAFETY: a step has one word in each row.
            let x = i32::from(unsafe { x.cast::<i16>().read_unaligned() });
            for (sum, &weight) in sums.as_flattened_mut().iter_mut().zip(weights.as_flattened()) {
                *sum = sum.wrapping_add(x * weight.into());
            }
        }
    }
}
