//! `relu` and `clip`.

use crate::arithmetic::Store;
use crate::{
    Attr, AttrValue, Attributes, Attrs, Backward, Call, Clamp, Error, Gradients, OpError, Operator, Role, Signature,
    Tensors, Types, ensure,
};

/// Keeps values within bounds. It is called `relu` when they are 0 and above. The integer form also requantizes.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Clip {
    /// The bounds.
    pub clamp: Clamp,
}

impl Clip {
    /// `max(x, 0)`.
    pub const RELU: Self = Self::new(Clamp::RELU);

    /// A clip to these bounds.
    pub const fn new(clamp: Clamp) -> Self {
        Self { clamp }
    }
}

impl Attributes for Clip {
    fn attrs(&self) -> Attrs {
        if *self == Self::RELU { Attrs::new() } else { vec![("clamp", self.clamp.to_attr())] }
    }

    fn set_attr(&mut self, name: &str, value: &Attr) -> Result<(), OpError> {
        ensure!(name == "clamp", "there is no attribute `{name}`; try clamp");
        self.clamp = Clamp::from_attr(value)?;
        Ok(())
    }
}

impl Operator for Clip {
    fn name(&self) -> &'static str {
        if *self == Self::RELU { "relu" } else { "clip" }
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        Ok(vec![x.with_elem(signature.computed_elem(&[0])?)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let Some(grid) = x.elem().grid() else {
            return call.result(&x.to_f64().into_iter().map(|x| self.clamp.apply_f64(x)).collect::<Vec<_>>());
        };
        let store = Store::new(&[grid.scale().into()], 1, call.elem(), self.clamp, call.rounding())?;
        Ok(vec![store.finish(x.shape(), &x.centered())?])
    }

    fn role(&self) -> Role {
        Role::Arithmetic
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        b.summed([b.unclamped(b.gradient(), b.result(), self.clamp)?])
    }

    fn keeps_channel_scales(&self, _: usize) -> bool {
        self.clamp == Clamp::RELU
    }
}
