//! Reading what a file holds beside its graph.

use indexmap::IndexMap;

use super::tensors;
use crate::tflite::file::{Builtin, Code, File, NOTES_KEY, archive};
use crate::tflite::source::{NamedSignature, Port, Source};
use qcc_ir::diagnostic::Result;

/// The graph's own metadata, which a file that qcc wrote holds as JSON.
pub(in super::super) fn notes(file: &File<'_>) -> IndexMap<String, String> {
    let json = file.metadata.get(NOTES_KEY).and_then(|json| serde_json::from_slice::<serde_json::Map<_, _>>(json).ok());
    json.into_iter().flatten().filter_map(|(key, value)| Some((key, value.as_str()?.to_owned()))).collect()
}

pub(super) fn source(file: &File<'_>, bytes: &[u8]) -> Result<Source> {
    let mut source = Source::default();
    let by_name = |entries: &IndexMap<String, usize>| {
        entries.iter().map(|(name, &index)| (name.clone(), tensors::name(file, index))).collect()
    };
    for signature in &file.signatures {
        let key = signature.key.clone();
        if signature.subgraph == 0 {
            let inputs = by_name(&signature.inputs);
            source.signatures.push(NamedSignature { key, inputs, outputs: by_name(&signature.outputs) });
        } else {
            source.other_signatures.push(key);
        }
    }
    if matches!(&source.signatures[..], [only] if only.is_default()) {
        source.signatures.clear();
    }
    for (name, bytes) in file.metadata.iter().filter(|(name, _)| *name != NOTES_KEY) {
        source.add_entry(name, bytes);
    }
    if source.describes_ports() {
        let port = |&index: &usize| Port {
            name: tensors::name(file, index),
            type_code: file.tensors[index].type_code,
            sizes: match file.tensors[index].shape[..] {
                [_, a, b, c] => Some([a, b, c].map(|size| size as usize)),
                _ => None,
            },
        };
        source.ports = file.inputs.iter().chain(&file.outputs).map(port).collect();
    }
    if let Some(archive) = archive::detached(bytes)? {
        source.set_archive(&archive);
    }
    source.computes_sizes = file.operators.iter().any(|entry| matches!(entry.code, Code::Builtin(Builtin::SHAPE)));
    Ok(source)
}
