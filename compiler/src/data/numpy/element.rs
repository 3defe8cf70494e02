//! NumPy's element types: a model's, and text.

use qcc_ir::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Element {
    Number(DType),
    /// This many bytes of text.
    Bytes(usize),
    /// This many characters of four bytes.
    Unicode(usize),
}

/// NumPy's letter for the kind of `dtype`.
pub(super) fn kind_letter(dtype: DType) -> &'static str {
    &dtype.name()[..1]
}

impl Element {
    /// The type that NumPy writes as a letter and a size, such as `f4`.
    pub fn parse(letter: &str, size: usize) -> Option<Self> {
        match (letter, size) {
            ("b", 1) => Some(Self::Number(DType::Bool)),
            ("S", 1..=4096) => Some(Self::Bytes(size)),
            ("U", 1..=4096) => Some(Self::Unicode(size)),
            (_, ..=8) => DType::from_name(&format!("{letter}{}", 8 * size)).map(Self::Number),
            _ => None,
        }
    }

    pub fn size(self) -> usize {
        match self {
            Self::Number(dtype) => dtype.size(),
            Self::Bytes(size) => size,
            Self::Unicode(characters) => 4 * characters,
        }
    }

    /// The unit that byte order applies to.
    pub fn word_size(self) -> usize {
        match self {
            Self::Number(dtype) => dtype.size(),
            Self::Bytes(_) => 1,
            Self::Unicode(_) => 4,
        }
    }

    /// One little-endian element of a text type.
    pub fn text(self, bytes: &[u8]) -> String {
        let padded: String = match self {
            Self::Unicode(_) => {
                bytes.as_chunks().0.iter().filter_map(|&code| char::from_u32(u32::from_le_bytes(code))).collect()
            }
            _ => String::from_utf8_lossy(bytes).into(),
        };
        padded.trim_end_matches('\0').into()
    }
}
