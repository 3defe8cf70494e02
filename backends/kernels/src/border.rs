//! Images with their zero padding written out, so that the product kernel needs no tests at the edges.

use crate::Window;
use crate::pool::Pool;

/// How images are moved into a frame of zeros, and cut off at its far edges.
#[derive(Clone, Copy, Debug)]
pub struct Border {
    batch: usize,
    channels: usize,
    image: [usize; 2],
    before: [usize; 2],
    frame: [usize; 2],
}

impl Border {
    /// A frame that starts `before` the images and is at least `reach` in size.
    pub(crate) fn new(batch: usize, image: [usize; 2], channels: usize, before: [usize; 2], reach: [usize; 2]) -> Self {
        let fits = before == [0, 0] && reach[0] <= image[0] && reach[1] <= image[1];
        Self { batch, channels, image, before, frame: if fits { image } else { reach } }
    }

    /// The frame that `window` slides over.
    pub fn around(window: &Window, channels: usize) -> Self {
        Self::new(window.batch, window.input, channels, window.pad, [window.reach(0), window.reach(1)])
    }

    /// The distances between images, rows and pixels of what [`Self::apply`] returns.
    pub(crate) fn strides(&self) -> [usize; 3] {
        [self.frame[0] * self.frame[1] * self.channels, self.frame[1] * self.channels, self.channels]
    }

    /// The elements that [`Self::apply`] needs.
    pub fn workspace_len(&self) -> usize {
        if self.before == [0, 0] && self.frame == self.image { 0 } else { self.batch * self.strides()[0] }
    }

    /// `window`, which the frame is [around](Self::around), over what [`Self::apply`] returns.
    pub fn within(&self, window: Window) -> Window {
        Window { input: self.frame, pad: [0, 0], ..window }
    }

    /// The images in their frame of `zero`, which are in `workspace` unless they need none.
    pub fn apply<'a, T: Copy + Send + Sync>(
        &self,
        images: &'a [T],
        zero: T,
        workspace: &'a mut [T],
        pool: &mut Pool,
    ) -> &'a [T] {
        let framed = &mut workspace[..self.workspace_len()];
        if framed.is_empty() {
            return images;
        }
        let (row_len, nanos) = (self.strides()[1], self.workspace_len() / 4);
        pool.rows(framed, row_len, nanos, |first, band, _| self.write_rows(images, zero, first, band));
        framed
    }

    /// Fills `band` with the framed images' rows from `first` on.
    pub(crate) fn write_rows<T: Copy>(&self, images: &[T], zero: T, first: usize, band: &mut [T]) {
        let (row_len, source_len) = (self.strides()[1], self.image[1] * self.channels);
        let left = row_len.min(self.before[1] * self.channels);
        let width = source_len.min(row_len - left);
        for (row, index) in band.chunks_exact_mut(row_len).zip(first..) {
            let (image, y) = (index / self.frame[0], (index % self.frame[0]).wrapping_sub(self.before[0]));
            if y < self.image[0] {
                row[..left].fill(zero);
                row[left..][..width].copy_from_slice(&images[(image * self.image[0] + y) * source_len..][..width]);
                row[left + width..].fill(zero);
            } else {
                row.fill(zero);
            }
        }
    }
}
