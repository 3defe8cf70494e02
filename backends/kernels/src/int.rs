//! Exact integer convolutions and matrix products.
//!
//! A [`Conv`] picks a method and packs the weights for it. Each method leaves blocks of exact sums in the first-level
//! cache, and a store turns them into results. The choice depends on the processor, the shape and the weights,
//! and only for leaving out zeros on the input. It never changes a bit of the result.

mod choose;
mod depthwise;
mod direct;
mod dot;
mod filter;
mod gather;
pub(crate) mod lanes;
mod limit;
mod lines;
mod memory;
mod panels;
mod product;
mod shuffled;
#[cfg(target_arch = "x86_64")]
mod sparse;
mod split;
mod store;
mod wide;
mod winograd;
pub(crate) mod words;

pub use filter::{Codes, Filter, centred_weights};
pub use product::Product;
pub use store::{Requantizer, ScaledRows};

use depthwise::Depthwise;
use direct::Direct;
use store::{Sink, Store};
use winograd::Winograd;

use crate::pool::Pool;
use crate::{Isa, Window};

/// The window of a matrix product with `rows` rows: a 1×1 convolution over one line of pixels.
pub fn matrix_rows(rows: usize) -> Window {
    let (size, one) = ([1, rows], [1, 1]);
    Window { batch: 1, input: size, output: size, kernel: one, stride: one, dilation: one, pad: [0, 0] }
}

/// The most output pixels of [`SizeClass::FewRows`].
const FEW_ROWS: usize = 8;

/// What the size of the input decides about a method, beyond details. Inputs of one class can share a [`Conv`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SizeClass {
    /// So few output pixels that the time goes into reading the weights.
    FewRows,
    /// Enough pixels to keep the multipliers busy.
    ManyRows,
    /// A window of 3×3 or more on enough pixels to pay for Winograd's transforms and larger weights.
    Tiled,
}

impl SizeClass {
    /// The class of a convolution from `inputs` to `outputs` channels in `groups` groups.
    pub fn of(isa: Isa, window: &Window, [inputs, outputs]: [usize; 2], groups: usize) -> Self {
        if window.output_pixels() <= FEW_ROWS {
            Self::FewRows
        } else if groups == 1 && Winograd::pays(isa, window, inputs, outputs) {
            Self::Tiled
        } else {
            Self::ManyRows
        }
    }
}

/// Packed weights, which compute `bias + Σ (x − zero) · w` exactly.
pub struct Conv {
    isa: Isa,
    method: Method,
    /// What takes the method's place for an input with enough zeros.
    #[cfg(target_arch = "x86_64")]
    sparse: Option<sparse::Sparse>,
    codes: Codes,
    inputs: usize,
    outputs: usize,
    /// The kernel, stride and dilation that the weights were packed for.
    shape: [[usize; 2]; 3],
}

enum Method {
    Direct(Direct),
    Winograd(Winograd),
    Depthwise(Depthwise),
}

impl Method {
    /// The time that one thread takes, for the methods that leaving out zeros competes with.
    #[cfg(target_arch = "x86_64")]
    fn nanos(&self, window: &Window) -> Option<f32> {
        match self {
            Self::Direct(direct) if direct.sums_fit_i32() => Some(direct.nanos(window)),
            Self::Winograd(winograd) => Some(winograd.nanos(window)),
            _ => None,
        }
    }
}

impl Conv {
    /// Packs `filter` for windows like `window`, over inputs stored as `codes`.
    ///
    /// Gives `None` for float inputs, an empty filter, and products so large that a few overflow an `i32`.
    pub fn new(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window) -> Option<Self> {
        if filter.weights.is_empty() || codes.storage.size() > 2 {
            return None;
        }
        filter.check(window);
        let class = SizeClass::of(isa, window, [filter.inputs, filter.outputs], filter.groups);
        let narrow = filter.sums_fit_i32(codes);
        let special = if !narrow {
            None
        } else if filter.groups > 1 && filter.groups == filter.inputs {
            Some(Method::Depthwise(Depthwise::new(isa, filter, codes, window)))
        } else if class == SizeClass::Tiled {
            Winograd::new(isa, filter, codes, window).map(Method::Winograd)
        } else {
            None
        };
        let method = special.or_else(|| Direct::new(isa, filter, codes, window, class, narrow).map(Method::Direct))?;
        let shape = [window.kernel, window.stride, window.dilation];
        let Filter { inputs, outputs, .. } = *filter;
        Some(Self {
            isa,
            method,
            #[cfg(target_arch = "x86_64")]
            sparse: None,
            codes,
            inputs,
            outputs,
            shape,
        })
    }

    /// Like [`Self::new`]. If the inputs are those of a relu, it may pack the weights again, for a method that leaves
    /// out zeros.
    pub fn skipping_zeros(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window) -> Option<Self> {
        let conv = Self::new(isa, filter, codes, window)?;
        #[cfg(target_arch = "x86_64")]
        if let Some(rival) = conv.method.nanos(window).filter(|_| window.output_pixels() > FEW_ROWS) {
            return Some(Self { sparse: sparse::Sparse::new(isa, filter, codes, window, rival), ..conv });
        }
        Some(conv)
    }

    /// The method and inner loop that were chosen, for profiles.
    pub fn name(&self) -> String {
        let name = match &self.method {
            Method::Direct(direct) => direct.name(),
            Method::Winograd(winograd) => winograd.name(),
            Method::Depthwise(depthwise) => depthwise.name(),
        };
        #[cfg(target_arch = "x86_64")]
        if self.sparse.is_some() {
            return name + " or sparse";
        }
        name
    }

    /// Convolves `x` into `out`. `residual` is what [`Requantizer::then_add`] adds, and is otherwise empty.
    ///
    /// `window` may differ from the one given to [`Self::new`] in its sizes and padding.
    pub fn run(
        &self,
        window: &Window,
        x: &[u8],
        requantizer: &Requantizer,
        residual: &[u8],
        out: &mut [u8],
        pool: &mut Pool,
    ) {
        self.run_into(window, x, Store::Requantized(requantizer, residual), out, pool);
    }

    /// Like [`Self::run`], for an input that has a grid for each row.
    pub fn run_scaled(&self, window: &Window, x: &[u8], scales: &ScaledRows<'_>, out: &mut [f32], pool: &mut Pool) {
        self.run_into(window, x, Store::ScaledRows(scales, self.isa), bytemuck::cast_slice_mut(out), pool);
    }

    fn run_into(&self, window: &Window, x: &[u8], store: Store<'_>, out: &mut [u8], pool: &mut Pool) {
        assert_eq!([window.kernel, window.stride, window.dilation], self.shape, "packed for another window");
        assert_eq!(x.len(), window.input_pixels() * self.inputs * self.codes.storage.size());
        if window.output_pixels() == 0 {
            return;
        }
        let sink = Sink::new(store, [window.output_pixels(), self.outputs], out);
        #[cfg(target_arch = "x86_64")]
        if let Some(sparse) = &self.sparse
            && let Some(rival) = self.method.nanos(window)
            && let Some(nanos) = sparse.nanos_below(window, x, rival)
        {
            return sparse.run(window, x, nanos, sink, pool);
        }
        match &self.method {
            Method::Direct(direct) => direct.run(window, x, sink, pool),
            Method::Winograd(winograd) => winograd.run(window, x, sink, pool),
            Method::Depthwise(depthwise) => depthwise.run(window, x, sink, pool),
        }
    }
}

impl std::fmt::Debug for Conv {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Conv({}, {} to {} channels)", self.name(), self.inputs, self.outputs)
    }
}
