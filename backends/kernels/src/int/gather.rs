//! Copies the input under each window into one row, in the form that a kernel wants.
//!
//! Copies move whole vectors and overshoot, from left to right. A line of a window is one copy however few channels
//! it has, which is what makes a first layer fast.
#![allow(unsafe_code)]

mod taps;

use std::ops::{BitXor, Range};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

pub(super) use taps::Taps;

use super::dot::{Form, Kernel};
use super::{Codes, Filter};
use crate::pool::Carver;
use crate::simd::{CACHE_LINE, MAX_LANES, Simd, dispatch};
use crate::{Isa, Window};

/// The most elements by which a copy overshoots.
const SLACK: usize = 32;

pub(super) struct Gather {
    isa: Isa,
    form: Form,
    code_size: usize,
    flip: u16,
    /// The zero point, as it is in the rows.
    zero: i32,
    channels: usize,
    group_channels: usize,
    /// The elements of a row that are read.
    depth: usize,
    /// Whether rows start on cache lines, which matrix registers load faster.
    is_aligned: bool,
}

impl Gather {
    pub fn new(isa: Isa, codes: Codes, form: Form, filter: &Filter<'_>, depth: usize) -> Self {
        let (code_size, channels) = (codes.storage.size(), filter.inputs);
        let (flip, zero) = codes.read_as(form == Form::SignedBytes || code_size == 2);
        Self {
            isa,
            form,
            code_size,
            flip,
            zero,
            channels,
            group_channels: channels / filter.groups,
            depth,
            is_aligned: false,
        }
    }

    pub fn for_kernel(isa: Isa, codes: Codes, kernel: &Kernel, filter: &Filter<'_>, depth: usize) -> Self {
        Self { is_aligned: kernel.has_matrix_registers, ..Self::new(isa, codes, kernel.form, filter, depth) }
    }

    pub fn zero(&self) -> i32 {
        self.zero
    }

    /// Whether the input already is a matrix with rows of the right length.
    fn is_matrix(&self, window: &Window) -> bool {
        let one_to_one = window.taps() == 1 && window.pad == [0, 0] && window.input == window.output;
        one_to_one && window.stride == [1, 1] && self.channels == self.depth && self.channels == self.group_channels
    }

    /// Whether the taps of a line are one run of the input.
    fn taps_adjoin(&self, window: &Window) -> bool {
        window.dilation[1] == 1 && self.channels == self.group_channels
    }

    /// Whether [`Self::rows`] gives the input itself.
    pub fn is_free(&self, window: &Window) -> bool {
        self.is_matrix(window) && self.flip == 0 && self.form.size() == self.code_size
    }

    /// The bytes between rows.
    pub fn stride(&self, window: &Window) -> usize {
        if self.is_matrix(window) {
            return self.depth * self.form.size();
        }
        let bytes = (self.depth.next_multiple_of(16) + SLACK) * self.form.size();
        if self.is_aligned { bytes.next_multiple_of(CACHE_LINE) } else { bytes }
    }

    /// The bytes of buffer for `rows` rows.
    pub fn buffer_len(&self, window: &Window, rows: usize) -> usize {
        if self.is_free(window) { 0 } else { rows.next_multiple_of(4) * self.stride(window) + 2 * SLACK }
    }

    /// The rows of the output pixels `pixels`, for one group.
    pub fn rows<'a>(
        &self,
        window: &Window,
        x: &'a [u8],
        pixels: Range<usize>,
        group: usize,
        buffer: &'a mut [u8],
    ) -> &'a [u8] {
        if self.is_free(window) {
            return &x[pixels.start * self.depth * self.code_size..];
        }
        dispatch!(narrow self.isa, gather(self, window, Source::Pixels(x, pixels), group, &mut *buffer));
        buffer
    }

    /// The scratch that [`Self::taps`] takes.
    pub fn taps_bytes(&self, window: &Window, rows: usize) -> usize {
        Taps::bytes_for(window, self.channels, rows)
    }

    /// A list with room for `rows` windows on `x`.
    pub fn taps<'a>(&self, window: &Window, x: &'a [u8], rows: usize, room: &mut Carver<'a>) -> Taps<'a> {
        let code = self.zero as u16 ^ self.flip;
        let zero = if self.code_size == 1 { &[code as u8][..] } else { &code.to_ne_bytes() };
        Taps::new(window, x, self.channels, zero, rows, room)
    }

    /// Like [`Self::rows`], for the windows that are listed in `taps`.
    pub fn listed_rows(&self, window: &Window, taps: &Taps<'_>, group: usize, buffer: &mut [u8]) {
        dispatch!(narrow self.isa, gather(self, window, Source::Listed(taps), group, buffer));
    }
}

enum Source<'a> {
    Pixels(&'a [u8], Range<usize>),
    Listed(&'a Taps<'a>),
}

#[inline(always)]
fn gather<S: Simd>(s: S, gather: &Gather, window: &Window, source: Source<'_>, group: usize, out: &mut [u8]) {
    let (Source::Pixels(x, _) | Source::Listed(&Taps { head: x, .. })) = source;
    let (flip, zero, stride) = (gather.flip, gather.zero, gather.stride(window) / gather.form.size());
    // Stores that are not aligned cost more the wider they are.
    let taps_in_a_copy = if gather.taps_adjoin(window) { window.kernel[1] } else { 1 };
    let short = taps_in_a_copy * gather.group_channels <= 16 && !gather.is_matrix(window);
    let (byte_flip, byte_zero, zero) = (flip as u8, zero as u8, zero as u16);
    macro_rules! copy {
        ($flip:expr, $zero:expr, |$codes:ident $(: $type:ty)?| $widen:expr) => {{
            let (x, out) = (cast_slice(x), cast_slice_mut(out));
            let mut copier = Copier { x, out, stride, flip: $flip, zero: $zero, widen: std::convert::identity(#[inline(always)] |$codes $(: $type)?| $widen) };
            match source {
                Source::Pixels(_, pixels) => copier.gather(gather, window, pixels, group),
                Source::Listed(taps) => copier.gather_listed(gather, window, taps, group),
            }
        }};
    }
    let with_mirror = |byte: u8| u16::from_ne_bytes([byte, !byte]);
    match (gather.code_size, gather.form) {
        (1, Form::Words) => copy!(flip, zero, |codes| widen(s, codes)),
        (1, Form::Mirrored) => {
            copy!(with_mirror(byte_flip), with_mirror(byte_zero), |codes| s.repeat_bytes(codes))
        }
        (1, _) if short => copy!(byte_flip, byte_zero, |codes: [u8; 16]| codes),
        (1, _) => copy!(byte_flip, byte_zero, |codes: [u8; 32]| codes),
        _ => copy!(flip, zero, |codes: [u16; 16]| codes),
    }
}

#[inline(always)]
fn widen<S: Simd>(simd: S, codes: [u8; 16]) -> [u16; 16] {
    let mut bytes = [0; 2 * MAX_LANES];
    bytes[..16].copy_from_slice(&codes);
    let words = simd.load_words(&bytes);
    bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&words)[..32])
}

/// Copies codes of type `A` into rows of type `B`, a vector at a time. It widens them, then flips bits.
struct Copier<'a, A, B, F: Fn([A; N]) -> [B; N], const N: usize> {
    x: &'a [A],
    out: &'a mut [B],
    stride: usize,
    widen: F,
    flip: B,
    zero: B,
}

impl<A: Pod, B: Pod + BitXor<Output = B>, F: Copy + Fn([A; N]) -> [B; N], const N: usize> Copier<'_, A, B, F, N> {
    #[inline(always)]
    fn gather(&mut self, gather: &Gather, window: &Window, pixels: Range<usize>, group: usize) {
        if gather.is_matrix(window) {
            // The rows adjoin on both sides, so they are one long copy.
            let (from, len) = (pixels.start * gather.depth, pixels.len() * gather.depth);
            let (codes, rest) = self.x[from..][..len].as_chunks::<N>();
            for (codes, out) in codes.iter().zip(self.out.as_chunks_mut::<N>().0) {
                // SAFETY: both have `N` elements.
                unsafe { Self::copy_vector(codes.as_ptr(), out.as_mut_ptr(), (self.widen, self.flip)) };
            }
            if !rest.is_empty() {
                self.copy(from + len - rest.len(), 0, len - rest.len(), rest.len(), 1);
            }
            return;
        }
        let [height, width] = window.output;
        // The places from which the window's last tap is inside the image end here.
        let span = (window.kernel[1] - 1) * window.dilation[1];
        let inner_end = (window.input[1] + window.pad[1]).saturating_sub(span).div_ceil(window.stride[1]).min(width);
        let (mut line, mut left, mut row) = (pixels.start / width, pixels.start % width, 0);
        while row < pixels.len() {
            let (image, top) = (line / height, line % height);
            let end = width.min(left + pixels.len() - row);
            while left < end {
                let taps = window.inside(1, left);
                let count = if taps.len() == window.kernel[1] { inner_end.min(end) - left } else { 1 };
                self.run(gather, window, [image, top, left], group, taps, row..row + count);
                (left, row) = (left + count, row + count);
            }
            (line, left) = (line + 1, 0);
        }
    }

    #[inline(always)]
    fn gather_listed(&mut self, gather: &Gather, window: &Window, taps: &Taps<'_>, group: usize) {
        let (len, how, first) = (gather.group_channels, (self.widen, self.flip), group * gather.group_channels);
        let (rows, filled) = (taps.places().len() / window.taps(), window.taps() * len);
        assert!(
            first + len <= gather.channels
                && N <= SLACK
                && rows * self.stride <= self.out.len()
                && filled + N <= self.stride
        );
        let rest = cast_slice::<u8, A>(taps.rest).as_ptr().wrapping_sub(taps.head_len);
        let ([head, rest], out) = ([self.x.as_ptr(), rest].map(|base| base.wrapping_add(first)), self.out.as_mut_ptr());
        for (row, places) in taps.places().chunks_exact(window.taps()).enumerate() {
            // SAFETY: a pixel and the slack can be read at each place, and the assertion covers the rows.
            unsafe {
                let mut to = out.add(row * self.stride);
                for &place in places {
                    let from = std::hint::select_unpredictable(place < taps.head_len, head, rest).wrapping_add(place);
                    Self::copy_vector(from, to, how);
                    let mut at = N;
                    while at < len {
                        Self::copy_vector(from.add(at), to.add(at), how);
                        at += N;
                    }
                    to = to.add(len);
                }
            }
        }
        if gather.form == Form::Words {
            self.fill(filled..gather.depth, rows);
        }
    }

    /// Fills `rows` from neighbouring places that all have `taps` of each line inside the image.
    #[inline(always)]
    fn run(
        &mut self,
        gather: &Gather,
        window: &Window,
        place: [usize; 3],
        group: usize,
        taps: Range<usize>,
        rows: Range<usize>,
    ) {
        let ([image, top, left], channels, count) = (place, gather.group_channels, rows.len());
        let line_len = window.kernel[1] * channels;
        let (copies, len) =
            if gather.taps_adjoin(window) { (1, taps.len() * channels) } else { (taps.len(), channels) };
        let first = rows.start * self.stride;
        let mut done = first;
        if !taps.is_empty() {
            for line in window.inside(0, top) {
                let pixel = (image * window.input[0] + window.source(0, top, line)) * window.input[1];
                let mut from = (pixel + window.source(1, left, taps.start)) * gather.channels + group * channels;
                let start = first + line * line_len + taps.start * channels;
                self.fill(done..start, count);
                done = start;
                for _ in 0..copies {
                    self.copy(from, window.stride[1] * gather.channels, done, len, count);
                    (from, done) = (from + window.dilation[1] * gather.channels, done + len);
                }
            }
        }
        // The padding of a row meets weights of zero, so any byte will do there. Any word might overflow.
        let end = if gather.form == Form::Words { gather.depth } else { window.kernel[0] * line_len };
        self.fill(done..first + end, count);
    }

    /// Writes the zero point to `range`, and likewise in the next `count - 1` rows.
    #[inline(always)]
    fn fill(&mut self, range: Range<usize>, count: usize) {
        let mut at = range.start;
        while at < range.end {
            let rows = &mut self.out[at..][..(count - 1) * self.stride + N];
            for row in 0..count {
                // SAFETY: `rows` has `N` elements in the last row.
                unsafe { rows.as_mut_ptr().add(row * self.stride).cast::<[B; N]>().write([self.zero; N]) };
            }
            at += N;
        }
    }

    /// Copies `len` elements to each of `count` rows, from places that are `step` apart.
    #[inline(always)]
    fn copy(&mut self, from: usize, step: usize, to: usize, len: usize, count: usize) {
        let (reach, stride, how) = (len.next_multiple_of(N), self.stride, (self.widen, self.flip));
        assert!(to + (count - 1) * stride + reach <= self.out.len());
        // Near the end of the input there is nothing to overshoot into.
        let mut whole = count;
        while whole > 0 && from + (whole - 1) * step + reach > self.x.len() {
            whole -= 1;
        }
        let (x, out) = (self.x.as_ptr(), self.out.as_mut_ptr());
        // SAFETY: both the assertion and `whole` allow for `reach` elements.
        unsafe {
            if reach == N {
                for row in 0..whole {
                    Self::copy_vector(x.add(from + row * step), out.add(to + row * stride), how);
                }
            } else {
                for row in 0..whole {
                    let (x, out, mut at) = (x.add(from + row * step), out.add(to + row * stride), 0);
                    // The compiler would unroll a counted loop, which is slow for a few vectors.
                    loop {
                        Self::copy_vector(x.add(at), out.add(at), how);
                        at += N;
                        if at >= len {
                            break;
                        }
                    }
                }
            }
        }
        for row in whole..count {
            let (codes, out) = (&self.x[from + row * step..][..len], &mut self.out[to + row * stride..][..reach]);
            for (codes, out) in codes.chunks(N).zip(out.as_chunks_mut::<N>().0) {
                let mut vector = [A::zeroed(); N];
                vector[..codes.len()].copy_from_slice(codes);
                // SAFETY: both have `N` elements.
                unsafe { Self::copy_vector(vector.as_ptr(), out.as_mut_ptr(), how) };
            }
        }
    }

    /// Needs `N` elements at each pointer.
    #[inline(always)]
    unsafe fn copy_vector(from: *const A, to: *mut B, (widen, flip): (F, B)) {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            let mut values = widen(from.cast::<[A; N]>().read());
            for value in &mut values {
                *value = *value ^ flip;
            }
            to.cast::<[B; N]>().write(values);
        }
    }
}
