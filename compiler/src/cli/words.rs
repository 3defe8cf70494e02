//! Shapes, sizes and numbers as people type them.

use std::path::Path;
use std::time::Duration;

use qcc_formats::files::read_text;
use qcc_ir::diagnostic::{Error, Result};
use qcc_ir::{Dim, Tensor};

pub fn read_classes(path: &Path) -> Result<Vec<String>> {
    let text = read_text(path)?;
    let names: Vec<_> =
        text.split(['\n', '\r']).map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect();
    if names.is_empty() {
        return Err(Error::data("it lists no class").in_file(path).with_help("write one name to a line"));
    }
    Ok(names)
}

pub fn parse_shape(text: &str) -> Result<(String, Vec<Dim>), String> {
    let (name, sizes) = text.rsplit_once('=').ok_or("write it like input=1x3x224x224")?;
    let dim = |size: &str| match size.trim() {
        "?" | "-1" => Ok(Dim::UNKNOWN),
        size => size.parse::<usize>().map(Dim::from).map_err(|_| format!("`{size}` is not a size")),
    };
    let sizes = sizes.trim_matches(['[', ']', '(', ')', ' ']).split_terminator(['x', 'X', '×', ',']);
    Ok((name.into(), sizes.map(dim).collect::<Result<_, _>>()?))
}

pub fn parse_state(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(output, input)| (output.into(), input.into()))
        .ok_or("write it like state_out=state_in".into())
}

pub fn parse_value(text: &str) -> Result<(String, Tensor), String> {
    let (name, numbers) = text.rsplit_once('=').ok_or("write it like sr=16000")?;
    let number = |word: &str| match &*word.trim().to_ascii_lowercase() {
        "true" => Ok(1.0),
        "false" => Ok(0.0),
        word => word.parse::<f64>().map_err(|_| format!("`{word}` is not a number")),
    };
    let numbers = numbers.trim_matches(['[', ']', '(', ')', ' ']).split(',').map(number);
    Ok((name.into(), Tensor::vector(numbers.collect::<Result<_, _>>()?)))
}

pub fn parse_size(text: &str) -> Result<[u32; 2], String> {
    let (width, height) = text.split_once(['x', 'X', '×', ',']).unwrap_or((text, text));
    width
        .trim()
        .parse()
        .ok()
        .zip(height.trim().parse().ok())
        .map(Into::into)
        .ok_or("write it like 640x480, or 224".into())
}

pub fn parse_fraction(text: &str) -> Result<f32, String> {
    let (above, below) = text.split_once('/').unwrap_or((text, "1"));
    let parts = above.trim().parse::<f32>().ok().zip(below.trim().parse::<f32>().ok());
    parts.map(|(above, below)| above / below).ok_or_else(|| format!("`{text}` is not a number like 0.5 or 1/255"))
}

pub fn parse_channels(text: &str) -> Result<[f32; 3], String> {
    let numbers = text.split([',', ' ', '[', ']', '(', ')']).filter(|number| !number.is_empty());
    match numbers.map(parse_fraction).collect::<Result<Vec<_>, _>>()?[..] {
        [all] => Ok([all; 3]),
        [first, second, third] => Ok([first, second, third]),
        _ => Err("give one number or three, like 0.485,0.456,0.406".into()),
    }
}

pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("give a number of seconds, 0 or more".into())
}

pub fn parse_points(text: &str) -> Result<f64, std::num::ParseFloatError> {
    text.trim_end_matches('%').parse()
}

pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let text = text.to_ascii_lowercase().replace(['_', ' '], "");
    let number = text.trim_end_matches(char::is_alphabetic);
    let units =
        [("", 1e0), ("k", 1e3), ("m", 1e6), ("g", 1e9), ("ki", 1024.0), ("mi", 1_048_576.0), ("gi", 1_073_741_824.0)];
    let unit = units.iter().find(|(name, _)| *name == text[number.len()..].trim_end_matches('b'));
    let bytes = number.parse::<f64>().ok().zip(unit).map(|(number, (_, size))| number * size);
    bytes.filter(|&bytes| bytes >= 0.0).map(|bytes| bytes as u64).ok_or("write it like 500000, 512KiB or 12MB".into())
}
