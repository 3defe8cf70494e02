//! Changes to one field of a protobuf message, which need no schema.

use fastrand::Rng;

use super::{float, integer, words};

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const SIZED: u64 = 2;
const FIXED_32: u64 = 5;

#[derive(Clone)]
struct Field {
    key: u64,
    body: Vec<u8>,
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let number = bytes.split_off(..=bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?)?;
    Some(number.iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f)))
}

fn varint(number: u64) -> Vec<u8> {
    let last = number.max(1).ilog2() / 7;
    (0..=last).map(|index| (number >> (7 * index)) as u8 & 0x7f | u8::from(index < last) << 7).collect()
}

fn parse(mut bytes: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = take_varint(&mut bytes).filter(|key| (1..32).contains(&(key >> 3)))?;
        let size = match key & 7 {
            VARINT => bytes.iter().position(|byte| byte & 0x80 == 0)? + 1,
            FIXED_64 => 8,
            SIZED => take_varint(&mut bytes)? as usize,
            FIXED_32 => 4,
            _ => return None,
        };
        fields.push(Field { key, body: bytes.split_off(..size)?.into() });
    }
    Some(fields)
}

fn encode(Field { key, body }: &Field) -> Vec<u8> {
    let size = if key & 7 == SIZED { varint(body.len() as u64) } else { Vec::new() };
    [&varint(*key)[..], &size, body].concat()
}

/// Walks down both messages by the same field numbers, so that what the donor gives fits its place.
pub fn protobuf(own: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let (mut fields, donors) = (parse(own)?, parse(donor).unwrap_or_default());
    // Large fields hold more to change.
    let index = [rng.choice(0..fields.len())?, rng.usize(..fields.len()), rng.usize(..fields.len())];
    let index = index.into_iter().take(rng.usize(1..=3)).max_by_key(|&index| fields[index].body.len())?;
    let Field { key, body } = fields[index].clone();
    let alike = rng.choice(donors.iter().filter(|field| field.key == key).collect::<Vec<_>>());
    match (rng.u8(..20), key & 7) {
        (0, _) => drop(fields.remove(index)),
        (1, _) => fields.insert(index, Field { key, body }),
        (2, _) => fields.push(rng.choice(&donors)?.clone()),
        (3, _) => fields[index] = alike?.clone(),
        (_, VARINT) => fields[index].body = varint(integer(rng) as u64),
        (_, FIXED_32) => fields[index].body = float(rng).to_le_bytes().into(),
        (_, SIZED) if body.iter().all(u8::is_ascii_graphic) => fields[index] = alike?.clone(),
        (_, SIZED) if parse(&body).is_some() => {
            fields[index].body = protobuf(&body, alike.map_or(&body, |field| &field.body), rng)?;
        }
        _ => fields[index].body = words(&body, &[], rng)?,
    }
    Some(fields.iter().flat_map(encode).collect())
}
