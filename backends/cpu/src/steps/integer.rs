//! Integer convolutions and matrix products, with any residual add and activation fused.

use std::sync::{Arc, OnceLock};

use qcc_ir::arithmetic::{Adder, Store};
use qcc_ir::fixed_point::has_own_formula;
use qcc_ir::ops::{Conv, MatMul, Quantize, Unary, UnaryKind};
use qcc_ir::{Clamp, Dim, ElemType, Grid, NodeId, Tensor, Value};
use qcc_kernels::int::{self, Codes, Filter, Product, Requantizer, SizeClass};
use qcc_kernels::{Encoder, Scaling, Window};

use super::product::Residual;
use super::{elementwise, float, numbers, table};
use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Planned};
use crate::weights::Layout;

/// The operands of an integer product, and what becomes of its sums.
struct Layer {
    data: Value,
    weights: Value,
    bias: Option<Value>,
    requantizer: Arc<Requantizer>,
    addend: Option<Value>,
}

/// What a layer's store does after the layer's own work.
pub(super) enum Fused {
    Nothing,
    Add(Residual),
    /// The slope of a leaky relu, and how its result is quantized.
    Leak(f32, Encoder),
    /// With the code of each channel's slope, less their zero point.
    Prelu {
        prelu: NodeId,
        slopes: Vec<f32>,
    },
    /// A function from bytes to bytes, after any add.
    Table {
        function: NodeId,
        residual: Option<Residual>,
    },
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId, residual: Option<Residual>) -> Option<Planned> {
    layer(cx, id, residual.map_or(Fused::Nothing, Fused::Add))
}

/// Training tools treat a layer and its leaky relu as one, so their files have floats between the two, and a quantize
/// after them. Made integer-only, such a file has 16-bit codes there.
pub(crate) fn plan_leaky(cx: &Context<'_>, last: NodeId) -> Option<Planned> {
    let only_source = |id: NodeId| cx.graph[id].operand(0).filter(|&x| cx.graph.only_use(x).is_some()).map(Value::node);
    let relu = if cx.graph[last].is::<Quantize>() { only_source(last)? } else { last };
    let elem = &cx.graph[last].ty().elem;
    let slope = cx.graph[relu].op_as::<Unary>().filter(|op| op.kind == UnaryKind::LeakyRelu)?.alpha;
    let codes = numbers::encoder(elem, Scaling::Over(elem.per_tensor_grid().ok()?.scale()), Clamp::NONE)?;
    let product =
        only_source(relu).filter(|&product| cx.has_no_empty_tensor(product) && !has_own_formula(cx.graph, product))?;
    // From bytes to bytes, a table in the store is faster.
    (!table::is_of_bytes(cx, relu, product.value())).then_some(())?;
    Some(layer(cx, product, Fused::Leak(slope, codes))?.followed_by(" + leaky relu").shown_as(product))
}

pub(super) fn layer(cx: &Context<'_>, id: NodeId, fused: Fused) -> Option<Planned> {
    let node = &cx.graph[id];
    let clamp = node.op_as::<Conv>().map(|op| op.clamp).or(node.op_as::<MatMul>().map(|op| op.clamp))?;
    let own = requantizer(cx, id, clamp)?;
    let (requantizer, addend) = match fused {
        Fused::Nothing => (own, None),
        Fused::Add(residual) => (with_add(cx, own, id.value(), residual)?, Some(residual.addend)),
        Fused::Leak(slope, codes) => (own.then_leak(node.ty().elem.grid().map(Grid::scale), slope, codes)?, None),
        Fused::Prelu { prelu, slopes } => {
            let (factors, codes) = elementwise::prelu_on_codes(cx, prelu)?;
            (own.then_prelu(&slopes, factors, codes)?, None)
        }
        Fused::Table { function, residual } => {
            let before = if let Some(residual) = residual { with_add(cx, own, id.value(), residual)? } else { own };
            (before.then_look_up(cx.isa, table::of_bytes(cx, function)?)?, residual.map(|residual| residual.addend))
        }
    };
    let requantizer = Arc::new(requantizer);
    let layer = Layer { data: node.operand(0)?, weights: node.operand(1)?, bias: node.operand(2), requantizer, addend };
    match node.op_as::<MatMul>() {
        Some(op) => layer.matmul(cx, id, op),
        None => layer.conv(cx, id),
    }
}

fn requantizer(cx: &Context<'_>, id: NodeId, clamp: Clamp) -> Option<Requantizer> {
    let (node, columns) = (&cx.graph[id], cx.row_len(id.value())?);
    let [data, weights] = [0, 1].map(|index| cx.graph.ty(node.operand(index)?).elem.grid());
    let result = &node.ty().elem;
    let store = Store::for_products(data?, weights?, result, clamp, cx.graph.rounding()).ok()?;
    let factors: Option<Vec<_>> = (0..columns).map(|column| store.multiplier(column).as_f32()).collect();
    if let Some((factors, encoder)) = factors.zip(numbers::encoder(result, Scaling::Times(1.0), clamp)) {
        let Encoder { storage, zero, clamp, .. } = encoder;
        return Some(Requantizer::new(cx.isa, &factors, storage, zero, clamp));
    }
    let (bounds, multipliers): (_, Vec<_>) =
        (store.bounds?, (0..columns).map(|column| store.multiplier(column)).collect());
    Some(Requantizer::custom(columns, result.dtype().size(), move |column, sum| {
        bounds.place(multipliers[column].apply(sum))
    }))
}

fn with_add(cx: &Context<'_>, requantizer: Requantizer, product: Value, residual: Residual) -> Option<Requantizer> {
    let [own, other, result] = [product, residual.addend, residual.add.value()].map(|value| &cx.graph.ty(value).elem);
    let adder = Adder::new(own.grid()?, other.grid()?, result.grid()?, cx.graph.rounding()).ok()?;
    let Adder::Float { factors } = adder else { return None };
    let total = numbers::encoder(result, Scaling::Times(1.0), residual.clamp)?;
    requantizer.then_add(factors[0], numbers::decoder(other, factors[1])?, total)
}

fn codes(elem: &ElemType) -> Option<Codes> {
    Some(Codes { storage: numbers::storage(elem)?, zero: elem.per_tensor_grid().ok()?.zero_point() })
}

/// A layer's weights, packed for the sizes that it meets.
pub(crate) struct Packing<T> {
    /// Whether more than the batch varies. The first size then stands for all, so that none waits for packing.
    is_settled_once: bool,
    first: OnceLock<Option<Arc<T>>>,
}

impl<T> Packing<T> {
    /// A length that varies is seldom short for long, so it is never packed for fewer rows than this.
    const LEAST_PIXELS: usize = 16;

    pub fn new(cx: &Context<'_>, data: Value) -> Self {
        let is_batch = |axis: usize, dim: &Dim| axis == 0 && dim.as_symbol().is_some();
        let mut dims = cx.graph.ty(data).shape.iter().enumerate();
        let is_settled_once = dims.any(|(axis, dim)| dim.fixed().is_none() && !is_batch(axis, dim));
        Self { is_settled_once, first: OnceLock::new() }
    }

    /// What `pack` gives for the window that stands for `window`.
    pub fn for_window(&self, window: Window, pack: impl FnOnce(Window) -> Option<Arc<T>>) -> Option<Arc<T>> {
        if !self.is_settled_once {
            return pack(window);
        }
        let batch = window.batch * Self::LEAST_PIXELS.div_ceil(window.output_pixels());
        self.first.get_or_init(|| pack(Window { batch, ..window })).clone()
    }
}

/// How constant weights are laid out.
#[derive(Clone, Copy)]
struct Filters {
    /// The inputs and the outputs.
    channels: [usize; 2],
    groups: usize,
    /// Whether they are `[inputs, outputs]`.
    outputs_last: bool,
}

impl Layer {
    fn conv(self, cx: &Context<'_>, id: NodeId) -> Option<Planned> {
        let (op, weights) = (cx.graph[id].op_as::<Conv>()?.clone(), cx.fixed_shape(self.weights)?);
        let channels = [weights[weights.len() - 1] * op.groups, weights[0]];
        let (filters, data) = (Filters { channels, groups: op.groups, outputs_last: false }, self.data);
        self.packed(cx, id, filters, move |sizes| numbers::window(&op.geometry(&sizes.shape(data), &weights).ok()?))
    }

    fn matmul(self, cx: &Context<'_>, id: NodeId, op: &MatMul) -> Option<Planned> {
        if let Some(b) = cx.fixed_shape(self.weights).filter(|_| cx.is_constant(self.weights)) {
            let channels @ [depth, columns] = op.b_axes(b.len()).map(|axis| b[axis]);
            if cx.fixed_len(self.weights) == Some(depth * columns) {
                let (filters, data) = (Filters { channels, groups: 1, outputs_last: !op.transpose_b }, self.data);
                return self.packed(cx, id, filters, move |sizes| Some(int::matrix_rows(sizes.len(data) / depth)));
            }
        }
        let [a_codes, b_codes] = [self.data, self.weights].map(|value| codes(&cx.graph.ty(value).elem));
        let [a_codes, b_codes] = [a_codes?, b_codes?];
        let bias = self.bias.map_or(Some(Vec::new()), |bias| Some(cx.constant(bias)?.to_i64()))?;
        cx.planned(id, [self.data, self.weights].into_iter().chain(self.addend), move |sizes| {
            let (size @ [_, depth, _], [a, b]) = float::matrices(sizes, id, sizes.graph[id].op_as()?)?;
            let product = Product::new(sizes.isa, size, [(a, a_codes), (b, b_codes)], &bias)?;
            let requantizer = self.requantizer.clone();
            let bound = Bound::from_fn(product.name(), move |io| {
                let residual = io.inputs.get(2).copied().unwrap_or_default();
                product.run([io.inputs[0], io.inputs[1]], &requantizer, residual, io.outputs[0], io.pool);
            });
            Some(bound.macs(sizes.len(id.value()) * depth))
        })
    }

    /// The step for constant weights.
    fn packed(
        self,
        cx: &Context<'_>,
        id: NodeId,
        Filters { channels, groups, outputs_last }: Filters,
        window: impl Fn(&Sizes<'_>) -> Option<Window> + Send + Sync + 'static,
    ) -> Option<Planned> {
        let ([inputs, outputs], codes) = (channels, codes(&cx.graph.ty(self.data).elem)?);
        let constants: Vec<_> = [self.weights].into_iter().chain(self.bias).collect();
        if !constants.iter().all(|&value| cx.is_constant(value)) {
            return None;
        }
        let packing = Packing::new(cx, self.data);
        let addend_pixel = self.addend.map_or(0, |addend| outputs * cx.graph.ty(addend).elem.dtype().size());
        let planned = cx.planned(id, [self.data].into_iter().chain(self.addend), move |sizes| {
            let window = window(sizes)?;
            let conv = packing.for_window(window, |typical @ Window { stride, dilation, .. }| {
                let class = SizeClass::of(sizes.isa, &typical, channels, groups);
                let layout = Layout::Integer { class, codes, groups, outputs_last, stride, dilation };
                sizes.packed(&constants, layout, |constants| {
                    let weights = centred_weights(&constants[0], outputs, outputs_last)?;
                    let bias = constants.get(1).map(Tensor::to_i64).unwrap_or_default();
                    let filter = Filter { weights: &weights, bias: &bias, inputs, outputs, groups };
                    int::Conv::skipping_zeros(sizes.isa, &filter, codes, &typical)
                })
            })?;
            let requantizer = self.requantizer.clone();
            let bound = Bound::windowed(Option::as_ref(&conv)?.name(), window, move |window, first_pixel, io| {
                let (conv, addend) = (Option::as_ref(&conv).expect("it has a name"), io.inputs.get(1).copied());
                let addend =
                    &addend.unwrap_or_default()[first_pixel * addend_pixel..][..window.output_pixels() * addend_pixel];
                conv.run(window, io.inputs[0], &requantizer, addend, io.outputs[0], io.pool);
            });
            Some(bound.macs(window.output_pixels() * sizes.len(self.weights)))
        });
        planned.map(Planned::taking_bands)
    }
}

/// Each output channel's weights less its zero point, channel after channel, if all fit an `i16`.
pub(crate) fn centred_weights(weights: &Tensor, outputs: usize, outputs_last: bool) -> Option<Vec<i16>> {
    let zeros: Vec<_> = weights.elem().grid()?.zero_points().iter().copied().cycle().take(outputs).collect();
    int::centred_weights(weights.bytes(), numbers::storage(weights.elem())?, &zeros, outputs_last)
}
