//! From files to an input's values.

use std::path::Path;

use image::RgbImage;
use qcc_ir::diagnostic::{Error, InFile, Result};
use qcc_ir::{DType, Tensor};

use super::options::Settings;
use super::{MAX_SIDE, Preparer, picture};
use crate::Layout;

impl Preparer {
    /// One input from up to a batch of files. A short batch is filled by repeating them.
    pub fn read(&self, paths: &[&Path]) -> Result<Tensor> {
        let pictures = paths.iter().map(|path| picture::decode(path).map(|picture| self.sized(picture)).in_file(path));
        let pictures: Vec<_> = pictures.collect::<Result<_>>()?;
        let (width, height) = pictures[0].dimensions();
        if pictures.iter().any(|picture| picture.dimensions() != (width, height)) {
            return Err(Error::data("the images of one batch differ in size").with_help("give `--image-size`"));
        }
        let (width, height) = (width as usize, height as usize);
        let shape = match self.layout {
            Layout::Nchw => [self.batch, self.channels, height, width],
            Layout::Nhwc => [self.batch, height, width, self.channels],
        };
        let shape = &shape[usize::from(!self.has_batch_axis)..];
        let count: usize = shape.iter().product();
        qcc_ir::check_memory(count.saturating_mul(size_of::<u8>() + size_of::<f32>()))?;
        let mut pixels = Vec::with_capacity(count);
        pictures.iter().cycle().take(self.batch).for_each(|picture| self.arrange(picture, &mut pixels));
        Ok(match self.pixel_type {
            Some(DType::U8) => Tensor::from_vec(shape, pixels),
            Some(_) => Tensor::from_vec(shape, pixels.into_iter().map(|pixel| (pixel ^ 0x80) as i8).collect()),
            None => Tensor::from_vec(shape, self.normalized(&pixels, width * height)),
        })
    }

    fn sized(&self, picture: RgbImage) -> RgbImage {
        match (self.size, self.shorter_side) {
            (Some(size), side) => picture::fit(picture, size, side, &self.settings),
            (None, Some(side)) => {
                let own = [picture.width(), picture.height()].map(u64::from);
                let scaled = own.map(|own_side| (own_side * u64::from(side) / own[0].min(own[1])).min(MAX_SIDE.into()));
                picture::resize(picture, scaled.map(|side| side as u32))
            }
            (None, None) => picture,
        }
    }

    fn arrange(&self, picture: &RgbImage, out: &mut Vec<u8>) {
        let pixels = picture.as_raw().as_chunks::<3>().0.iter();
        let order = if self.settings.bgr { [2, 1, 0] } else { [0, 1, 2] };
        match (self.channels, self.layout) {
            (1, _) => out.extend(pixels.map(|&pixel| grey(pixel))),
            (_, Layout::Nhwc) => out.extend(pixels.flat_map(|pixel| order.map(|channel| pixel[channel]))),
            (_, Layout::Nchw) => {
                order.iter().for_each(|&channel| out.extend(pixels.clone().map(|pixel| pixel[channel])))
            }
        }
    }

    fn normalized(&self, pixels: &[u8], area: usize) -> Vec<f32> {
        let Settings { scale, mean, std, .. } = self.settings;
        let run = if self.layout == Layout::Nchw { area } else { 1 };
        let mut values = Vec::with_capacity(pixels.len());
        for (pixels, channel) in pixels.chunks(run).zip((0..self.channels).cycle()) {
            values.extend(pixels.iter().map(|&pixel| (f32::from(pixel) * scale - mean[channel]) / std[channel]));
        }
        values
    }
}

/// BT.601 luma, as Pillow and OpenCV take it.
fn grey(pixel: [u8; 3]) -> u8 {
    let [red, green, blue] = pixel.map(u32::from);
    ((299 * red + 587 * green + 114 * blue + 500) / 1000) as u8
}
