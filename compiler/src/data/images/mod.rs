//! Pictures as a model's input.

mod options;
#[cfg(feature = "images")]
mod picture;
#[cfg(feature = "images")]
mod pixels;

use options::Settings;
pub use options::{Fit, ImageOptions, Preset};
use qcc_ir::{DType, Dim};

use crate::{Layout, Port};
use qcc_ir::diagnostic::{Error, Result, listed, quoted};

const MAX_SIDE: u32 = 1 << 14;

/// Prepares pictures for one input.
pub(super) struct Preparer {
    settings: Settings,
    layout: Layout,
    has_batch_axis: bool,
    channels: usize,
    size: Option<[u32; 2]>,
    shorter_side: Option<u32>,
    /// An 8-bit input takes the pixels themselves, unless the user has said what values it expects.
    pixel_type: Option<DType>,
    pub batch: usize,
}

impl Preparer {
    pub fn new(inputs: &[Port], options: &ImageOptions) -> Result<Self> {
        let [input] = inputs else {
            let names = listed(inputs.iter().map(|input| &input.name));
            return Err(Error::data(format!("images feed one input, but the model's inputs are {names}"))
                .with_help("save an .npz with an array for each"));
        };
        let about = |problem: &str| format!("input {} is {}, {problem}", quoted(&input.name), input.ty.shape_text());
        let (batch, dims) = match &input.ty.shape[..] {
            [batch, dims @ ..] if dims.len() == 3 => (Some(batch.fixed().unwrap_or(1).max(1)), dims),
            dims @ [_, _, _] => (None, dims),
            _ => return Err(Error::data(about("which is not an image")).with_help("save the samples as an .npz")),
        };
        let layout = options.layout.or_else(|| guess_layout(dims)).ok_or_else(|| {
            Error::data(about("which does not show where 1 or 3 colour channels are")).with_help("give `--layout`")
        })?;
        let [channels, height, width] = match layout {
            Layout::Nchw => [0, 1, 2],
            Layout::Nhwc => [2, 0, 1],
        }
        .map(|axis| dims[axis].fixed());
        let channels = channels.unwrap_or(3);
        if ![1, 3].contains(&channels) {
            return Err(Error::data(about("but an image has 1 or 3 channels")));
        }
        let fixed = width.zip(height).map(|sides| <[usize; 2]>::from(sides).map(|side| side as u32));
        let size = options.size.or(fixed);
        let differs = |size: [u32; 2]| {
            [width, height].iter().zip(size).any(|(own, side)| own.is_some_and(|own| own != side as usize))
        };
        if size.is_some_and(differs) || (size.is_none() && width.or(height).is_some()) {
            return Err(Error::options(about("so `--image-size` must be given and agree with it, or be left out")));
        }
        check_sides(size, options.resize)?;
        let dtype = input.ty.elem.dtype();
        let pixel_type = ([DType::U8, DType::I8].contains(&dtype) && !options.states_values()).then_some(dtype);
        let (settings, shorter_side, has_batch_axis) = (options.settings()?, options.resize, batch.is_some());
        Ok(Self {
            settings,
            layout,
            has_batch_axis,
            channels,
            size,
            shorter_side,
            pixel_type,
            batch: batch.unwrap_or(1),
        })
    }

    /// What to tell a user who has left the values to a default that may not be the model's.
    pub fn warning(&self, options: &ImageOptions) -> Option<String> {
        let text = "the images are scaled to 0..1, which may not be what the model was trained on; \
                    choose with `--preset`, or `--scale`, `--mean` and `--std`";
        (!options.states_values() && self.pixel_type.is_none()).then(|| text.into())
    }

    #[cfg(not(feature = "images"))]
    pub fn read(&self, _paths: &[&std::path::Path]) -> Result<qcc_ir::Tensor> {
        Err(Error::new(crate::ErrorKind::Unsupported, "this build of qcc reads no images")
            .with_help("turn on its Cargo feature `images`, or give arrays"))
    }
}

fn guess_layout(dims: &[Dim]) -> Option<Layout> {
    match [&dims[0], &dims[2]].map(|dim| dim.is(1) || dim.is(3)) {
        [true, false] => Some(Layout::Nchw),
        [false, true] => Some(Layout::Nhwc),
        _ => None,
    }
}

fn check_sides(size: Option<[u32; 2]>, shorter_side: Option<u32>) -> Result<()> {
    if !size.into_iter().flatten().chain(shorter_side).all(|side| (1..=MAX_SIDE).contains(&side)) {
        return Err(Error::options(format!("an image's side must be 1 to {} pixels", MAX_SIDE)));
    }
    match size.zip(shorter_side) {
        Some(([width, height], side)) if side < width.min(height) => {
            Err(Error::options(format!("`--resize {side}` is smaller than the {width}x{height} crop that follows it")))
        }
        _ => Ok(()),
    }
}
