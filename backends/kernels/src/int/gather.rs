//! Copies the input under each window into one row, in the form that a kernel wants.
//!
//! Copies move whole vectors and overshoot, from left to right. A line of a window is one copy however few channels
//! it has, which is what makes a first layer fast.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::dot::Form;
use super::order::Order;
use super::{Codes, Filter};
use crate::simd::{Simd, dispatch};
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
    /// The elements of a row that the kernel reads.
    depth: usize,
    order: Option<Order>,
}

impl Gather {
    pub fn new(isa: Isa, codes: Codes, form: Form, filter: &Filter<'_>, depth: usize, order: Option<Order>) -> Self {
        let (code_size, channels) = (codes.storage.size(), filter.inputs);
        let (flip, zero) = codes.read_as(form == Form::SignedBytes || code_size == 2);
        Self { isa, form, code_size, flip, zero, channels, group_channels: channels / filter.groups, depth, order }
    }

    pub fn reorders(&self) -> bool {
        self.order.is_some()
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
        self.is_matrix(window) && self.flip == 0 && self.form.size() == 1 && self.order.is_none()
    }

    /// The bytes between rows.
    pub fn stride(&self, window: &Window) -> usize {
        let elements = if self.is_matrix(window) { self.depth } else { self.depth.next_multiple_of(16) + SLACK };
        elements * self.form.size()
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
            return &x[pixels.start * self.depth..];
        }
        let size = [pixels.len(), self.stride(window)];
        if let Some(order) = self.order.as_ref().filter(|_| self.is_matrix(window) && self.depth.is_multiple_of(16)) {
            order.apply(self.isa, Some(&x[pixels.start * self.depth..]), self.flip as u8, buffer, size);
            return buffer;
        }
        dispatch!(self.isa, gather(self, window, x, pixels, group, &mut *buffer));
        if let Some(order) = &self.order {
            order.apply(self.isa, None, 0, buffer, size);
        }
        buffer
    }
}

#[inline(always)]
fn gather<S: Simd>(
    _: S,
    gather: &Gather,
    window: &Window,
    x: &[u8],
    pixels: Range<usize>,
    group: usize,
    out: &mut [u8],
) {
    let (flip, zero, stride) = (gather.flip, gather.zero, gather.stride(window) / gather.form.size());
    // Stores that are not aligned cost more the wider they are.
    let taps_in_a_copy = if gather.taps_adjoin(window) { window.kernel[1] } else { 1 };
    let short = taps_in_a_copy * gather.group_channels <= 16 && !gather.is_matrix(window);
    let (byte_flip, byte_zero, zero) = (flip as u8, zero as u8, zero as u16);
    match (gather.code_size, gather.form) {
        (1, Form::Words) => Copier::<u8, u16, 16> { x, out: cast_slice_mut(out), stride, flip, zero }
            .gather(gather, window, pixels, group),
        (1, _) if short => Copier::<u8, u8, 16> { x, out, stride, flip: byte_flip, zero: byte_zero }
            .gather(gather, window, pixels, group),
        (1, _) => Copier::<u8, u8, 32> { x, out, stride, flip: byte_flip, zero: byte_zero }
            .gather(gather, window, pixels, group),
        _ => Copier::<u16, u16, 16> { x: cast_slice(x), out: cast_slice_mut(out), stride, flip, zero }
            .gather(gather, window, pixels, group),
    }
}

/// Copies codes of type `A` into rows of type `B`, `N` at a time.
struct Copier<'a, A, B, const N: usize> {
    x: &'a [A],
    out: &'a mut [B],
    stride: usize,
    flip: B,
    zero: B,
}

impl<A: Pod, B: Pod + From<A> + std::ops::BitXor<Output = B>, const N: usize> Copier<'_, A, B, N> {
    #[inline(always)]
    fn gather(&mut self, gather: &Gather, window: &Window, pixels: Range<usize>, group: usize) {
        if gather.is_matrix(window) {
            return self.copy(pixels.start * gather.depth, 0, 0, pixels.len() * gather.depth, 1);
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
        let (reach, stride, flip) = (len.next_multiple_of(N), self.stride, self.flip);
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
                    Self::copy_vector(x.add(from + row * step), out.add(to + row * stride), flip);
                }
            } else {
                for row in 0..whole {
                    let (x, out, mut at) = (x.add(from + row * step), out.add(to + row * stride), 0);
                    // The compiler would unroll a counted loop, which is slow for a few vectors.
                    loop {
                        Self::copy_vector(x.add(at), out.add(at), flip);
                        at += N;
                        if at >= len {
                            break;
                        }
                    }
                }
            }
        }
        for row in whole..count {
            copy_exactly(&self.x[from + row * step..][..len], &mut self.out[to + row * stride..][..len], flip);
        }
    }

    /// Needs `N` elements at each pointer.
    #[inline(always)]
    unsafe fn copy_vector(from: *const A, to: *mut B, flip: B) {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            let (codes, mut values) = (from.cast::<[A; N]>().read(), [flip; N]);
            for (value, code) in values.iter_mut().zip(codes) {
                *value = B::from(code) ^ flip;
            }
            to.cast::<[B; N]>().write(values);
        }
    }
}

#[cold]
fn copy_exactly<A: Copy, B: Copy + From<A> + std::ops::BitXor<Output = B>>(codes: &[A], out: &mut [B], flip: B) {
    for (out, &code) in out.iter_mut().zip(codes) {
        *out = B::from(code) ^ flip;
    }
}
