//! The header of an `.npy` file.
//!
//! Its three entries are picked out here. A general parser of Python's literals takes longer than a small model's run.

use std::io::{self, Read, Write};

use qcc_ir::DType;

use super::element::{Element, kind_letter};
use qcc_ir::diagnostic::{Error, Result};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own default limit is 10,000.
const MAX_HEADER_BYTES: usize = 10_000;
const MAX_RANK: usize = 32;
const MAX_ELEMENTS: u64 = 1 << 40;

#[derive(Clone, Debug)]
pub(super) struct Header {
    pub element: Element,
    pub big_endian: bool,
    pub fortran_order: bool,
    pub shape: Vec<usize>,
    pub header_bytes: u64,
    pub data_bytes: u64,
}

impl Header {
    pub fn read(source: &mut dyn Read) -> Result<Self> {
        let (text, header_bytes) = read_text(source)?;
        let descriptor = entry(&text, "descr")?;
        if descriptor.starts_with('[') || descriptor.starts_with("'|O") {
            return Err(unreadable("Python objects or records"));
        }
        let descriptor = between(descriptor, '\'', '\'')?;
        let element = element(descriptor).ok_or_else(|| unreadable(&format!("'{descriptor}'")))?;
        let shape = shape(entry(&text, "shape")?)?;
        let order = entry(&text, "fortran_order")?;
        if !order.starts_with("True") && !order.starts_with("False") {
            return Err(damaged());
        }
        Ok(Self {
            element,
            big_endian: descriptor.starts_with('>'),
            fortran_order: order.starts_with("True") && shape.len() > 1,
            header_bytes,
            data_bytes: shape.iter().fold(element.size() as u64, |bytes, &size| bytes * size as u64),
            shape,
        })
    }
}

/// The header's dictionary, with single quotes, and the bytes that come before the data.
fn read_text(source: &mut dyn Read) -> Result<(String, u64)> {
    let mut bytes = vec![0; 12];
    source
        .read_exact(&mut bytes)
        .ok()
        .filter(|()| bytes.starts_with(MAGIC))
        .ok_or_else(|| Error::data("this is not a NumPy array").with_help("write it with `np.save` or `np.savez`"))?;
    let (start, length) = match bytes[MAGIC.len()] {
        1 => (10, u16::from_le_bytes([bytes[8], bytes[9]]) as usize),
        2 | 3 => (12, u32::from_le_bytes([bytes[8], bytes[9], bytes[10], bytes[11]]) as usize),
        _ => return Err(damaged()),
    };
    if !(2..=MAX_HEADER_BYTES).contains(&length) {
        return Err(damaged());
    }
    bytes.resize(start + length, 0);
    source.read_exact(&mut bytes[12..]).map_err(|_| damaged())?;
    let text = String::from_utf8_lossy(&bytes[start..]).replace('"', "'");
    // With a wrong length, the data would be read from the wrong place.
    if !text.trim_start().starts_with('{') || !text.trim_end().ends_with('}') {
        return Err(damaged());
    }
    Ok((text, bytes.len() as u64))
}

/// The text from the value of `key` on.
fn entry<'a>(text: &'a str, key: &str) -> Result<&'a str> {
    let (_, rest) = text.split_once(key).ok_or_else(damaged)?;
    let value = rest.strip_prefix('\'').and_then(|rest| rest.trim_start().strip_prefix(':'));
    Ok(value.ok_or_else(damaged)?.trim_start())
}

fn between(text: &str, open: char, close: char) -> Result<&str> {
    Ok(text.strip_prefix(open).and_then(|rest| rest.split_once(close)).ok_or_else(damaged)?.0)
}

/// For a descriptor such as `<f4`.
fn element(descriptor: &str) -> Option<Element> {
    let (letter, size) = descriptor.strip_prefix(['<', '>', '|'])?.split_at_checked(1)?;
    Element::parse(letter, size.parse().ok()?)
}

fn shape(text: &str) -> Result<Vec<usize>> {
    let sizes = between(text, '(', ')')?.trim_end().split_terminator(',');
    let sizes: Vec<usize> = sizes.map(|size| size.trim().parse()).collect::<Result<_, _>>().map_err(|_| damaged())?;
    let count = sizes.iter().try_fold(1u64, |count, &size| count.checked_mul(size.max(1) as u64));
    if sizes.len() > MAX_RANK || count.is_none_or(|count| count > MAX_ELEMENTS) {
        return Err(too_large());
    }
    Ok(sizes)
}

fn unreadable(elements: &str) -> Error {
    Error::data(format!("its elements are {elements}, not plain numbers")).with_help(
        "save an array such as `x.astype(np.float32)`; samples of different lengths go in a folder, a file each",
    )
}

fn damaged() -> Error {
    Error::data("the array's header is damaged").with_help("write the file again")
}

fn too_large() -> Error {
    Error::data(format!("the array is past the limit of {MAX_RANK} axes and 2^40 elements"))
}

/// Writes the header of a little-endian array in row-major order.
pub(super) fn write(out: &mut dyn Write, dtype: DType, shape: &[usize]) -> io::Result<()> {
    const ALIGNMENT: usize = 64;
    let sizes: String = shape.iter().map(|size| format!("{size},")).collect();
    let descriptor = format!("{}{}{}", if dtype.size() == 1 { '|' } else { '<' }, kind_letter(dtype), dtype.size());
    let text = format!("{{'descr': '{descriptor}', 'fortran_order': False, 'shape': ({sizes}), }}");
    let length = (text.len() + 11).next_multiple_of(ALIGNMENT) - 10;
    out.write_all(MAGIC)?;
    out.write_all(&[1, 0])?;
    out.write_all(&(length as u16).to_le_bytes())?;
    writeln!(out, "{text:width$}", width = length - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Header> {
        Header::read(&mut &[MAGIC, &[1, 0], &(text.len() as u16).to_le_bytes(), text.as_bytes()].concat()[..])
    }

    #[test]
    fn other_writers_spell_the_same_header_in_other_ways() {
        for text in [
            "{'descr': '>i2', 'fortran_order': True, 'shape': (3, 5), }    \n",
            "{\"shape\":(3,5,),\"fortran_order\":True,\"descr\":\">i2\"}",
            "{ 'fortran_order' : True , 'descr' : '>i2' , 'shape' : ( 3 , 5 , ) }\n",
        ] {
            let Header { element, big_endian, fortran_order, shape, data_bytes, .. } = read(text).unwrap();
            assert_eq!((element, shape, data_bytes), (Element::Number(DType::I16), vec![3, 5], 30), "{text}");
            assert!(big_endian && fortran_order, "{text}");
        }
    }

    #[test]
    fn a_damaged_header_is_never_guessed_at() {
        let sound = "{'descr': '<f4', 'fortran_order': False, 'shape': (3, 5), }";
        for (from, to) in
            [("3, 5", "3,,5"), ("3, 5", "-3, 5"), ("False", "Fal"), ("'shape'", "'shap'"), ("}", "}\0\x01")]
        {
            assert!(read(&sound.replace(from, to)).unwrap_err().message().contains("damaged"), "{to}");
        }
    }
}
