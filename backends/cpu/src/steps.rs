//! The steps, one file for each kind of layer.

pub(crate) mod activation;
pub(crate) mod chain;
pub(crate) mod control;
pub(crate) mod elementwise;
pub(crate) mod fake_quant;
pub(crate) mod float;
pub(crate) mod gather;
pub(crate) mod half;
pub(crate) mod integer;
pub(crate) mod movement;
pub(crate) mod numbers;
pub(crate) mod one_hot;
pub(crate) mod per_tensor;
pub(crate) mod plain;
pub(crate) mod planar;
pub(crate) mod pool;
pub(crate) mod product;
pub(crate) mod recurrent;
pub(crate) mod reduce;
pub(crate) mod reference;
pub(crate) mod resize;
pub(crate) mod selection;
pub(crate) mod table;
pub(crate) mod transformer;
pub(crate) mod whole_reduce;
