//! Parsing types, tensors and attributes.

use super::compact::codes_of;
use super::lex::{Cursor, Parsed};
use crate::limits::MAX_NESTING;
use crate::{Attr, Attributes, DType, Dim, ElemType, Granularity, Grid, Storage, Tensor, TensorType};

pub(super) type Load<'a> = dyn FnMut(&str, usize, &TensorType) -> Result<Tensor, String> + 'a;

/// Parses values, fetching those that stand apart from the text.
pub(super) struct ValueParser<'a, 'b> {
    pub load: &'a mut Load<'b>,
    /// The name on the `constants` line.
    pub file: String,
}

impl ValueParser<'_, '_> {
    pub fn ty(&mut self, at: &mut Cursor<'_>) -> Parsed<TensorType> {
        let start = *at;
        let elem = if at.eat_word("q") {
            ElemType::Quantized(self.grid(at)?)
        } else {
            DType::from_name(at.word("a type")?).ok_or_else(|| start.error("expected a type such as f32[1,3]"))?.into()
        };
        let ty = TensorType::new(elem, at.list(['[', ']'], dim)?);
        start.blame(ty.check())?;
        Ok(ty)
    }

    fn grid(&mut self, at: &mut Cursor<'_>) -> Parsed<Grid> {
        let start = *at;
        at.expect('<')?;
        let storage: Storage = at.number("a storage range such as u8, i4 or i8n")?;
        at.expect(',')?;
        let granularity = match (setting(at, "axis")?, setting(at, "block")?) {
            (None, None) => Granularity::Tensor,
            (Some(axis), None) => Granularity::Axis(axis),
            (Some(axis), Some(size)) => Granularity::Block { axis, size },
            (None, Some(_)) => return Err(start.error("a grid with blocks needs an axis")),
        };
        let scales = self.parameters(at, DType::F32, storage)?.to_f32().into_owned();
        at.expect(',')?;
        let zero_points =
            self.parameters(at, DType::I32, storage)?.to_i64().into_iter().map(|point| point as i32).collect();
        at.expect('>')?;
        start.blame(Grid::new(storage, granularity, scales, zero_points))
    }

    /// One number, a list, or `#index[length]`. Before the length, scales may say `f16`, and zero points their `storage`.
    fn parameters(&mut self, at: &mut Cursor<'_>, dtype: DType, storage: Storage) -> Parsed<Tensor> {
        let start = *at;
        if at.eat('#') {
            let index = at.number("the number of a stored constant")?;
            let narrow = match dtype {
                DType::F32 => at.eat_word("f16").then(|| DType::F16.into()),
                _ => codes_of(storage).filter(|_| at.eat_word(&storage.to_string())),
            };
            let ty = TensorType::new(
                narrow.unwrap_or(dtype.into()),
                at.list(['[', ']'], |at| at.number::<usize>("a length"))?,
            );
            return self.external(start, index, &ty);
        }
        let bytes = numbers(at, dtype)?;
        start.blame(Tensor::from_bytes(dtype, &[bytes.len() / dtype.size()], &bytes))
    }

    fn external(&mut self, at: Cursor<'_>, index: usize, ty: &TensorType) -> Parsed<Tensor> {
        at.blame(ty.check())?;
        let tensor = at.blame((self.load)(&self.file, index, ty))?;
        if tensor.ty() != *ty {
            return Err(at.error(format!("the stored constant is {}, not {}", tensor.ty().summary(), ty.summary())));
        }
        Ok(tensor)
    }

    /// A list of all the elements, `#index`, or `seeded(n)` for test data.
    pub fn tensor(&mut self, at: &mut Cursor<'_>, ty: &TensorType) -> Parsed<Tensor> {
        const MAX_SEEDED: usize = 1 << 16;
        let start = *at;
        let shape = ty.fixed_shape().ok_or_else(|| at.error("a constant needs a fixed shape"))?;
        if at.eat('#') {
            return self.external(start, at.number("the number of a stored constant")?, ty);
        }
        if at.eat_word("seeded") {
            return match at.list(['(', ')'], |at| at.number("a seed"))?[..] {
                [seed] if ty.element_count() <= Some(MAX_SEEDED) => {
                    start.blame(Tensor::seeded(ty.elem.clone(), &shape, seed))
                }
                _ => Err(start.error(format!("`seeded` takes one seed, and makes at most {MAX_SEEDED} elements"))),
            };
        }
        let bytes = numbers(at, ty.elem.dtype())?;
        let count = bytes.len() / ty.elem.dtype().size();
        if Some(count) != ty.element_count() {
            return Err(start.error(format!("{count} values do not fill the shape {}", ty.shape_text())));
        }
        start.blame(Tensor::from_bytes(ty.elem.clone(), &shape, &bytes))
    }

    /// Sets the attributes in braces, if there are any.
    pub fn attrs(&mut self, at: &mut Cursor<'_>, target: &mut dyn Attributes) -> Parsed<()> {
        if at.peek() != Some('{') {
            return Ok(());
        }
        let attribute = |at: &mut Cursor<'_>| {
            let (start, name) = (*at, at.word("an attribute's name")?.to_owned());
            at.expect('=')?;
            let result = target.set_attr(&name, &self.attr(at, 0)?);
            result.map_err(|error| start.error(format!("`{name}`: {error}")))
        };
        at.list(['{', '}'], attribute).map(drop)
    }

    pub fn attr(&mut self, at: &mut Cursor<'_>, depth: usize) -> Parsed<Attr> {
        match at.peek() {
            Some('[') if depth >= MAX_NESTING => Err(at.error(format!("lists nest at most {MAX_NESTING} deep"))),
            Some('[') => at.list(['[', ']'], |at| self.attr(at, depth + 1)).map(Attr::List),
            Some('"') => at.name().map(Attr::Word),
            _ => Ok(match at.word("a value")? {
                "q" if at.peek() == Some('<') => Attr::Grid(self.grid(at)?),
                word => (word.parse().map(Attr::Int))
                    .or_else(|_| word.parse().map(Attr::Float))
                    .unwrap_or_else(|_| Attr::Word(word.to_owned())),
            }),
        }
    }
}

fn setting(at: &mut Cursor<'_>, name: &str) -> Parsed<Option<usize>> {
    if !at.eat_word(name) {
        return Ok(None);
    }
    at.expect('=')?;
    let value = at.number("a whole number")?;
    at.expect(',')?;
    Ok(Some(value))
}

fn dim(at: &mut Cursor<'_>) -> Parsed<Dim> {
    if at.eat('?') {
        return Ok(Dim::UNKNOWN);
    }
    let mut product = Dim::from(1usize);
    loop {
        let is_number = at.peek().is_some_and(|c| c.is_ascii_digit() || c == '-');
        product =
            product.times(&if is_number { at.number::<usize>("a size")?.into() } else { Dim::symbol(&at.name()?) });
        if !at.eat('*') {
            return Ok(product);
        }
    }
}

/// The bytes of one number, or of a list of them.
fn numbers(at: &mut Cursor<'_>, dtype: DType) -> Parsed<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut number = |at: &mut Cursor<'_>| {
        let start = *at;
        let pushed = Tensor::push_stored(dtype, at.word("a number")?, &mut bytes);
        pushed.ok_or_else(|| start.error(format!("expected a number of type {dtype}")))
    };
    if at.peek() == Some('[') { at.list(['[', ']'], number).map(drop) } else { number(at) }?;
    Ok(bytes)
}
