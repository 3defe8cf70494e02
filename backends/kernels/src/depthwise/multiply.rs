//! The sums of one line of results, from the lines in the ring.

use super::{Depthwise, Lane, TILE};
use crate::simd::lane_dot::{Bits, FourBytes, LaneDot, OneFloat, TwoWords};
use crate::simd::{MAX_LANES, Simd, dispatch};

/// Whoever makes one vouches that the pointers cover whole half tiles over `pixels`.
pub(super) struct Job<'a> {
    pub ring: *const i32,
    /// The distance in the ring between two vectors of channels.
    pub vector_len: usize,
    pub offsets: &'a [usize],
    pub pixels: usize,
    /// The first channel, a multiple of the lanes.
    pub channel: usize,
    pub vectors: usize,
    /// A row of `vectors` vectors for each pixel.
    pub sums: *mut i32,
}

impl Depthwise<'_> {
    pub(super) unsafe fn multiply(&self, job: &Job<'_>) {
        // SAFETY: the caller vouches for the job.
        unsafe {
            match self.lane {
                Lane::Float => dispatch!(self.isa, of_floats(self, job)),
                Lane::Words => dispatch!(self.isa, of_words(self, job)),
                Lane::Bytes => self.multiply_bytes(job),
            }
        }
    }

    unsafe fn multiply_bytes(&self, job: &Job<'_>) {
        macro_rules! with {
            ($dot:expr) => {
                if let Some(dot) = $dot {
                    return dot.enter(
                        #[inline(always)]
                        || {
                            // SAFETY: the caller vouches for the job.
                            unsafe { line(dot, self, job) }
                        },
                    );
                }
            };
        }
        #[cfg(target_arch = "x86_64")]
        with!(FourBytes::<crate::simd::Avx512>::new(self.isa));
        #[cfg(target_arch = "x86_64")]
        with!(FourBytes::<crate::simd::Avx2>::new(self.isa));
        #[cfg(target_arch = "aarch64")]
        with!(FourBytes::<crate::simd::Neon>::new(self.isa));
        with!((self.isa == crate::Isa::PORTABLE).then_some(FourBytes::PORTABLE));
        unreachable!("{} has no dot product of bytes", self.isa);
    }
}

#[inline(always)]
unsafe fn of_floats<S: Simd>(simd: S, conv: &Depthwise<'_>, job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { line(OneFloat(simd), conv, job) }
}

#[inline(always)]
unsafe fn of_words<S: Simd>(simd: S, conv: &Depthwise<'_>, job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { line(TwoWords(simd), conv, job) }
}

#[inline(always)]
unsafe fn line<D: LaneDot>(dot: D, conv: &Depthwise<'_>, job: &Job<'_>) {
    // A constant stride makes each load's address a constant offset.
    let has_tiles = D::S::REGISTERS > TILE;
    // SAFETY: the caller vouches for the job.
    unsafe {
        match conv.window.stride[1] {
            1 if has_tiles => strided(dot, conv, job, 1),
            2 if has_tiles => strided(dot, conv, job, 2),
            stride => strided(dot, conv, job, stride),
        }
    }
}

#[inline(always)]
unsafe fn strided<D: LaneDot>(dot: D, conv: &Depthwise<'_>, job: &Job<'_>, stride: usize) {
    let (simd, lanes, steps) = (dot.simd(), D::S::LANES, job.offsets.len());
    for vector in 0..job.vectors {
        let channel = job.channel + vector * lanes;
        let weights = &conv.weights[channel / MAX_LANES * steps * MAX_LANES..][..steps * MAX_LANES];
        let mut tile = Tile {
            dot,
            stride,
            offsets: job.offsets,
            x: job.ring.wrapping_add(vector * job.vector_len),
            weights: weights.as_ptr().wrapping_add(channel % MAX_LANES),
            start: if conv.start.is_empty() { simd.splat_int(0) } else { simd.load_ints_part(&conv.start[channel..]) },
            end: if conv.ends.is_empty() { None } else { Some(simd.load_ints(&conv.ends[channel..])) },
            sums: job.sums.wrapping_add(vector * lanes),
            sums_stride: job.vectors * lanes,
        };
        let mut left = job.pixels.div_ceil(TILE / 2);
        // SAFETY: the job covers these half tiles.
        unsafe {
            while left >= 2 && D::S::REGISTERS > TILE {
                tile.advance::<TILE>();
                left -= 2;
            }
            for _ in 0..left {
                tile.advance::<{ TILE / 2 }>();
            }
        }
    }
}

/// The next pixels of one vector of channels.
struct Tile<'a, D: LaneDot> {
    dot: D,
    stride: usize,
    offsets: &'a [usize],
    x: *const i32,
    weights: *const i32,
    start: Bits<D>,
    end: Option<Bits<D>>,
    sums: *mut i32,
    sums_stride: usize,
}

impl<D: LaneDot> Tile<'_, D> {
    /// The pointers must cover `PIXELS` pixels.
    #[inline(always)]
    unsafe fn advance<const PIXELS: usize>(&mut self) {
        let (simd, step) = (self.dot.simd(), self.stride * D::S::LANES);
        let mut sums = [self.start; PIXELS];
        // SAFETY: the caller's promise.
        unsafe {
            for (index, &offset) in self.offsets.iter().enumerate() {
                let weights = simd.read(self.weights.add(index * MAX_LANES));
                let x = self.x.add(offset).map_addr(crate::simd::opaque);
                for (pixel, sum) in sums.iter_mut().enumerate() {
                    *sum = self.dot.add(*sum, simd.read(x.add(pixel * step)), weights);
                }
            }
            if let Some(end) = self.end {
                for sum in &mut sums {
                    *sum = simd.add_ints(*sum, end);
                }
            }
            for sum in sums {
                self.sums.cast::<Bits<D>>().write_unaligned(sum);
                self.sums = self.sums.wrapping_add(self.sums_stride);
            }
        }
        self.x = self.x.wrapping_add(PIXELS * step);
    }
}
