//! Changes to one token or line of the IR's text form.

use std::ops::Range;

use fastrand::Rng;

use super::{float, integer};

/// Where a `.qcm` header gives the start and the size of the text.
const TEXT_SPAN: Range<usize> = 32..48;

#[derive(PartialEq)]
enum Kind {
    Number,
    Value,
    Operator,
    Word,
}

fn tokens(text: &[u8]) -> Vec<(Kind, Range<usize>)> {
    let is_inner = |byte: &u8| byte.is_ascii_alphanumeric() || b"%_.-".contains(byte);
    let (mut tokens, mut end) = (Vec::new(), 0);
    for run in text.chunk_by(|a, b| is_inner(a) == is_inner(b)) {
        end += run.len();
        let kind = match run[0] {
            b'0'..=b'9' | b'-' => Kind::Number,
            b'%' => Kind::Value,
            first if !is_inner(&first) => continue,
            _ if text.get(end) == Some(&b'(') => Kind::Operator,
            _ => Kind::Word,
        };
        tokens.push((kind, end - run.len()..end));
    }
    tokens
}

pub fn text(own: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let all = tokens(own);
    let (kind, place) = rng.choice(&all)?;
    let (before, token, after) = (&own[..place.start], &own[place.clone()], &own[place.end..]);
    let source = if *kind == Kind::Value { own } else { donor };
    let alike = rng.choice(tokens(source).into_iter().filter(|(other, _)| other == kind).collect::<Vec<_>>());
    Some(match (rng.u8(..10), kind) {
        (0, _) => [before, after.strip_prefix(b",").unwrap_or(after)].concat(),
        (1, _) => [before, token, b",", token, after].concat(),
        // The rest of the line, such as a type or the attributes, comes from the donor.
        (2, _) => {
            let line_end = |text: &[u8]| text.iter().position(|&byte| byte == b'\n').unwrap_or(text.len());
            let rest = &source[alike?.1.start..];
            [before, &rest[..line_end(rest)], &after[line_end(after)..]].concat()
        }
        (3, Kind::Number) => [before, format!("{:?}", float(rng)).to_lowercase().as_bytes(), after].concat(),
        (4, Kind::Number) => [before, [&b"?"[..], b"n", b"2*n"][rng.usize(..3)], after].concat(),
        (_, Kind::Number) => [before, integer(rng).to_string().as_bytes(), after].concat(),
        _ => [before, &source[alike?.1], after].concat(),
    })
}

/// Changes the text of a `.qcm` file, and puts it at the end so that the constants keep their places.
pub fn qcm(own: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let span = |file: &[u8]| {
        let [start, size] =
            [0, 1].map(|index| Some(u64::from_le_bytes(file.get(TEXT_SPAN)?.as_chunks().0[index]) as usize));
        Some(start?..start?.checked_add(size?)?).filter(|span| TEXT_SPAN.end <= span.start && span.end <= file.len())
    };
    let old = span(own)?;
    let changed = text(&own[old.clone()], &donor[span(donor)?], rng)?;
    let mut file = own[..if old.end == own.len() { old.start } else { own.len() }].to_vec();
    let new = [file.len(), changed.len()].map(|number| (number as u64).to_le_bytes());
    file[TEXT_SPAN].copy_from_slice(new.as_flattened());
    file.extend(changed);
    Some(file)
}
