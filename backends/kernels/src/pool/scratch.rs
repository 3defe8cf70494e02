//! Working memory that is aligned to cache lines and kept between jobs.

use bytemuck::{Pod, Zeroable};

use super::Pool;

const LINE: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

/// A buffer that only grows. It holds whatever its last user left there.
#[derive(Default)]
pub struct Scratch {
    lines: Vec<Line>,
    worker: Option<Box<Worker>>,
}

/// What a task needs to run whole kernels on its own thread.
#[derive(Debug)]
pub struct Worker {
    /// It has no other threads.
    pub pool: Pool,
    /// Working memory beside the pool's.
    pub workspace: Scratch,
}

impl Scratch {
    /// The bytes that [`Carver::take`] uses up for `len` elements of `T`.
    pub const fn bytes_for<T>(len: usize) -> usize {
        (len * size_of::<T>()).next_multiple_of(LINE)
    }

    /// Grows to at least `bytes`, which loses the contents.
    pub fn reserve(&mut self, bytes: usize) {
        if self.lines.len() * LINE < bytes {
            self.lines = bytemuck::zeroed_vec(bytes.div_ceil(LINE));
        }
    }

    /// A buffer of `bytes` zeros, or `None` if there is no memory for it.
    pub fn try_new(bytes: usize) -> Option<Self> {
        bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(LINE)).ok().map(|lines| Self { lines, worker: None })
    }

    /// The first `len` elements, growing if need be.
    pub fn slice<T: Pod>(&mut self, len: usize) -> &mut [T] {
        self.carve(Self::bytes_for::<T>(len)).take(len)
    }

    /// The first `len` elements, as [`Self::slice`] left them.
    pub fn view<T: Pod>(&self, len: usize) -> &[T] {
        &bytemuck::cast_slice(&self.lines)[..len]
    }

    /// Room for several slices, of `bytes` in all (see [`Self::bytes_for`]), growing if need be.
    pub fn carve(&mut self, bytes: usize) -> Carver<'_> {
        self.reserve(bytes);
        Carver::new(bytemuck::cast_slice_mut(&mut self.lines))
    }

    /// [`Self::carve`], and a worker whose memory is kept as this is.
    pub fn carve_beside_worker(&mut self, bytes: usize) -> (Carver<'_>, &mut Worker) {
        self.reserve(bytes);
        let worker =
            self.worker.get_or_insert_with(|| Box::new(Worker { pool: Pool::new(1), workspace: Self::default() }));
        (Carver::new(bytemuck::cast_slice_mut(&mut self.lines)), worker)
    }
}

impl std::fmt::Debug for Scratch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Scratch({} bytes)", self.lines.len() * LINE)
    }
}

/// Cuts typed slices off the front of a buffer, each starting a whole number of cache lines from its start.
#[derive(Debug)]
pub struct Carver<'a>(&'a mut [u8]);

impl<'a> Carver<'a> {
    /// `bytes` must be aligned for every type that will be taken.
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self(bytes)
    }

    /// The next `len` elements. Panics if too few bytes are left.
    pub fn take<T: Pod>(&mut self, len: usize) -> &'a mut [T] {
        if len == 0 {
            return &mut [];
        }
        let bytes = std::mem::take(&mut self.0);
        let (taken, rest) = bytes.split_at_mut(Scratch::bytes_for::<T>(len).min(bytes.len()));
        self.0 = rest;
        bytemuck::cast_slice_mut(&mut taken[..len * size_of::<T>()])
    }
}
