//! How a picture becomes a model's input.

use qcc_ir::diagnostic::{Error, Result};

use crate::Layout;

/// The preparation that a well-known family of models was trained with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Preset {
    /// torchvision and timm: the middle 87.5%, 0..1, then ImageNet's mean and deviation
    Imagenet,
    /// Keras MobileNet and Inception: the middle 87.5%, -1..1
    Inception,
    /// Caffe and Keras ResNet: the middle 87.5%, BGR, 0..255 less ImageNet's mean
    Caffe,
    /// CLIP: 0..1, then its own mean and deviation
    Clip,
    /// YOLO: letterboxed, 0..1
    Yolo,
    /// 0..1
    Unit,
    /// -1..1
    Signed,
    /// 0..255
    Raw,
}

/// What to do with a picture whose proportions are not the input's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Fit {
    /// Cover the input, and keep the middle
    #[default]
    Crop,
    /// Scale each side by itself
    Stretch,
    /// Keep it all, and fill the margins with grey
    Letterbox,
}

/// How to read a folder of images. A value is `(pixel * scale - mean) / std`.
///
/// Whatever is set here overrides the preset. The size and the layout come from the model's input.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImageOptions {
    preset: Option<Preset>,
    fit: Option<Fit>,
    pub(super) resize: Option<u32>,
    pub(super) size: Option<[u32; 2]>,
    pub(super) layout: Option<Layout>,
    bgr: Option<bool>,
    scale: Option<f32>,
    mean: Option<[f32; 3]>,
    std: Option<[f32; 3]>,
    pub(in crate::data) classes: Option<Vec<String>>,
}

/// The options once the preset has filled their gaps.
pub(super) struct Settings {
    pub fit: Fit,
    /// The share of the shorter side that a crop keeps.
    pub crop_share: f64,
    pub bgr: bool,
    pub scale: f32,
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

impl ImageOptions {
    /// Starts from a family's preparation.
    #[must_use]
    pub fn preset(self, preset: Preset) -> Self {
        Self { preset: Some(preset), ..self }
    }

    /// Chooses between cropping, stretching and letterboxing.
    #[must_use]
    pub fn fit(self, fit: Fit) -> Self {
        Self { fit: Some(fit), ..self }
    }

    /// Scales the shorter side to `pixels` before the middle is cropped.
    #[must_use]
    pub fn resize(self, pixels: u32) -> Self {
        Self { resize: Some(pixels), ..self }
    }

    /// The size to feed a model that leaves it free. Otherwise such a model gets each picture at its own size.
    #[must_use]
    pub fn size(self, width: u32, height: u32) -> Self {
        Self { size: Some([width, height]), ..self }
    }

    /// Settles the layout where the input's shape does not.
    #[must_use]
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout: Some(layout), ..self }
    }

    /// Puts blue first.
    #[must_use]
    pub fn bgr(self, bgr: bool) -> Self {
        Self { bgr: Some(bgr), ..self }
    }

    /// Multiplies each pixel, 0 to 255. The default is 1/255.
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Is subtracted after scaling; in the model's channel order.
    #[must_use]
    pub fn mean(self, mean: [f32; 3]) -> Self {
        Self { mean: Some(mean), ..self }
    }

    /// Divides last; in the model's channel order.
    #[must_use]
    pub fn std(self, std: [f32; 3]) -> Self {
        Self { std: Some(std), ..self }
    }

    /// The classes' names in the model's order. Otherwise names are numbered alphabetically.
    #[must_use]
    pub fn classes(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { classes: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Whether the user has said what values the model expects.
    pub(super) fn states_values(&self) -> bool {
        self.preset.is_some() || self.scale.is_some() || self.mean.is_some() || self.std.is_some()
    }

    pub(super) fn settings(&self) -> Result<Settings> {
        let preset = self.preset.unwrap_or(Preset::Unit).settings();
        let settings = Settings {
            fit: self.fit.unwrap_or(preset.fit),
            bgr: self.bgr.unwrap_or(preset.bgr),
            scale: self.scale.unwrap_or(preset.scale),
            mean: self.mean.unwrap_or(preset.mean),
            std: self.std.unwrap_or(preset.std),
            ..preset
        };
        let mut factors = settings.std.into_iter().chain([settings.scale]);
        if !factors.all(|factor| factor.is_normal()) || !settings.mean.iter().all(|mean| mean.is_finite()) {
            return Err(Error::options(
                "an image's scale, mean and std must be finite, and its scale and std not zero",
            ));
        }
        if self.scale.is_none() && settings.mean.iter().any(|&mean| mean > 255.5 * settings.scale) {
            return Err(Error::options("the mean is larger than any pixel, which is scaled to 0..1 first")
                .with_help("add `--scale 1` if the mean and std are for pixels of 0..255"));
        }
        if self.resize.is_some() && settings.fit != Fit::Crop {
            return Err(Error::options("`--resize` sets the size before a crop, so it goes with `--fit crop` only"));
        }
        Ok(settings)
    }
}

impl Preset {
    fn settings(self) -> Settings {
        let unit =
            Settings { fit: Fit::Crop, crop_share: 1.0, bgr: false, scale: 1.0 / 255.0, mean: [0.0; 3], std: [1.0; 3] };
        let crop_share = 0.875;
        match self {
            Self::Imagenet => Settings { crop_share, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225], ..unit },
            Self::Inception => Settings { crop_share, mean: [0.5; 3], std: [0.5; 3], ..unit },
            Self::Caffe => Settings { crop_share, bgr: true, scale: 1.0, mean: [103.939, 116.779, 123.68], ..unit },
            Self::Clip => Settings {
                mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
                std: [0.268_629_54, 0.261_302_6, 0.275_777_1],
                ..unit
            },
            Self::Yolo => Settings { fit: Fit::Letterbox, ..unit },
            Self::Unit => unit,
            Self::Signed => Settings { mean: [0.5; 3], std: [0.5; 3], ..unit },
            Self::Raw => Settings { scale: 1.0, ..unit },
        }
    }
}
