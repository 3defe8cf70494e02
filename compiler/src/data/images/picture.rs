//! Decoding a picture and bringing it to size.

use std::path::Path;

use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb, RgbImage};
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::options::{Fit, Settings};
use qcc_ir::diagnostic::{Error, Result};

/// The margin that YOLO's family trains with.
const LETTERBOX_GREY: u8 = 114;

/// The picture upright and in RGB. The content decides the format, since many a `.jpg` is a PNG.
pub(super) fn decode(path: &Path) -> Result<RgbImage> {
    let reader = ImageReader::open(path)?.with_guessed_format()?;
    let is_jpeg = reader.format() == Some(ImageFormat::Jpeg);
    let mut decoder = reader.into_decoder().map_err(unreadable)?;
    Limits::default().reserve(decoder.total_bytes()).map_err(unreadable)?;
    let orientation = decoder.orientation().map_err(unreadable)?;
    let mut picture = match is_jpeg {
        true => whole_jpeg(&std::fs::read(path)?, decoder.dimensions())?.into(),
        false => DynamicImage::from_decoder(decoder).map_err(unreadable)?,
    };
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb8())
}

/// `image` would fill in what a damaged JPEG lacks with grey, and has no setting against that. Its decoder has.
fn whole_jpeg(bytes: &[u8], (width, height): (u32, u32)) -> Result<RgbImage> {
    let options = DecoderOptions::default().set_strict_mode(false).jpeg_set_out_colorspace(ColorSpace::RGB);
    let options = options.set_max_width(width as usize).set_max_height(height as usize);
    let damaged = |cause| unreadable(format_args!("the JPEG is cut short or damaged ({cause})"));
    let mut decoder = zune_jpeg::JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    // Some cameras leave stray bytes between headers, and no pixel is lost by that.
    decoder.decode_headers().map_err(damaged)?;
    decoder.set_options(options.set_strict_mode(true));
    let pixels = decoder.decode().map_err(damaged)?;
    RgbImage::from_raw(width, height, pixels).ok_or_else(|| unreadable("its pixels do not fill its size"))
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::data(format!("cannot read this image: {}", cause.to_string().trim()))
        .with_help("take it out of the folder, or save it again as a JPEG or PNG of under 512 MiB of pixels")
}

/// Brings `picture` to `size`, a width and a height. `shorter_side` is its size before a crop.
pub(super) fn fit(picture: RgbImage, size: [u32; 2], shorter_side: Option<u32>, settings: &Settings) -> RgbImage {
    let own = [picture.width(), picture.height()].map(f64::from);
    let [across, down] = [0, 1].map(|axis| f64::from(size[axis]) / own[axis]);
    match settings.fit {
        Fit::Stretch => resize(picture, size),
        Fit::Letterbox => {
            let scaled = own.map(|side| ((side * across.min(down)).round() as u32).max(1));
            let mut canvas = RgbImage::from_pixel(size[0], size[1], Rgb([LETTERBOX_GREY; 3]));
            let [left, top] = [0, 1].map(|axis| i64::from((size[axis] - scaled[axis]) / 2));
            image::imageops::replace(&mut canvas, &resize(picture, scaled), left, top);
            canvas
        }
        Fit::Crop => {
            let covering = across.max(down);
            let factor =
                shorter_side.map_or(covering / settings.crop_share, |side| f64::from(side) / own[0].min(own[1]));
            crop(picture, size, factor.max(covering))
        }
    }
}

fn crop(picture: RgbImage, size: [u32; 2], factor: f64) -> RgbImage {
    // A sliver would scale to something enormous, so what lies far outside the crop goes first.
    let kept = size.map(|side| (4.0 * f64::from(side) / factor).ceil() as u32);
    let picture = middle(picture, kept);
    let own = [picture.width(), picture.height()];
    let scaled = [0, 1].map(|axis| ((f64::from(own[axis]) * factor + 1e-6) as u32).max(size[axis]));
    middle(resize(picture, scaled), size)
}

fn middle(picture: RgbImage, [width, height]: [u32; 2]) -> RgbImage {
    let [left, top] = [picture.width().saturating_sub(width), picture.height().saturating_sub(height)]
        .map(|spare| (f64::from(spare) / 2.0).round_ties_even() as u32);
    DynamicImage::from(picture).crop_imm(left, top, width, height).into_rgb8()
}

pub(super) fn resize(picture: RgbImage, [width, height]: [u32; 2]) -> RgbImage {
    if picture.dimensions() == (width, height) {
        return picture;
    }
    DynamicImage::from(picture).resize_exact(width, height, FilterType::Triangle).into_rgb8()
}
