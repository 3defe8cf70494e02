//! What a TFLite file holds beside its graph. It travels in the graph's metadata, so that the file which is written
//! can stand in for the one that was read.

use base64::prelude::{BASE64_STANDARD, Engine};
use indexmap::IndexMap;
use qcc_ir::Graph;
use qcc_ir::diagnostic::{Error, ErrorKind, Result, listed, quoted};
use serde::{Deserialize, Serialize};

use super::file::{Draft, Signature};
pub(super) use crate::TFLITE_SOURCE_KEY as SOURCE_KEY;
use crate::Warn;

/// The entry that describes each input and output, by position, to the Task libraries.
const TASK_METADATA: &str = "TFLITE_METADATA";
const RUNTIME_VERSION: &str = "min_runtime_version";
/// The oldest runtime that written files are tested in. Converters pad the entry to 16 bytes.
const OLDEST_RUNTIME: &[u8; 16] = b"2.14.0\0\0\0\0\0\0\0\0\0\0";

/// Entries that number the source's tensors or operators, or say how it is stored. They would be wrong in a new file.
const STALE_ENTRIES: [&str; 6] = [
    "OfflineMemoryAllocation",
    "COMPRESSION_METADATA",
    "model_control_dependencies",
    "reduced_precision_support",
    "debug_metadata",
    "buffer_location",
];

const DEFAULT_SIGNATURE: &str = "serving_default";

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    /// Those of the first subgraph.
    pub signatures: Vec<NamedSignature>,
    /// The keys of those of other subgraphs, which are not read.
    pub other_signatures: Vec<String>,
    /// Each entry's name, and its bytes in Base64.
    pub metadata: Vec<(String, String)>,
    /// A zip archive, in Base64.
    pub packed_files: Option<String>,
    /// The inputs and then the outputs, if there is metadata that describes them.
    pub ports: Vec<Port>,
    /// Whether the file computes sizes while it runs, so that its users' runtimes can do that.
    pub computes_sizes: bool,
    /// Whether the file's batch is free, but could only be read at its stored size.
    pub has_lost_batch: bool,
}

/// A signature whose entries give, for each name that callers use, a tensor's name.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NamedSignature {
    pub key: String,
    pub inputs: Vec<(String, String)>,
    pub outputs: Vec<(String, String)>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub type_code: u8,
    /// Its sizes after the batch, if it is an image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sizes: Option<[usize; 3]>,
}

impl NamedSignature {
    /// Whether it is the one that a model with no signature is given.
    pub fn is_default(&self) -> bool {
        self.key == DEFAULT_SIGNATURE && self.inputs.iter().chain(&self.outputs).all(|(name, tensor)| name == tensor)
    }
}

impl Source {
    pub fn of(graph: &Graph) -> Result<Self> {
        graph.metadata().get(SOURCE_KEY).map_or(Ok(Self::default()), |json| serde_json::from_str(json).map_err(damaged))
    }

    pub fn store_in(&self, graph: &mut Graph) {
        if *self != Self::default() {
            let json = serde_json::to_string(self).expect("all its keys are strings");
            graph.metadata_mut().insert(SOURCE_KEY.into(), json);
        }
    }

    pub fn add_entry(&mut self, name: &str, bytes: &[u8]) {
        if !STALE_ENTRIES.contains(&name) {
            self.metadata.push((name.into(), BASE64_STANDARD.encode(bytes)));
        }
    }

    pub fn set_archive(&mut self, archive: &[u8]) {
        self.packed_files = Some(BASE64_STANDARD.encode(archive));
    }

    pub fn archive(&self) -> Result<Option<Vec<u8>>> {
        self.packed_files.as_ref().map(|text| BASE64_STANDARD.decode(text).map_err(damaged)).transpose()
    }

    pub fn describes_ports(&self) -> bool {
        self.metadata.iter().any(|(name, _)| name == TASK_METADATA)
    }

    /// Gives `draft` the signatures and the metadata, and warns of what it cannot have.
    pub fn restore(&self, draft: &mut Draft, warn: Warn<'_>) -> Result<()> {
        if !self.other_signatures.is_empty() {
            let keys = listed(&self.other_signatures);
            warn(format!("these signatures of the source are left out, as qcc reads only its first subgraph: {keys}"));
        }
        if self.has_lost_batch {
            warn("the source's batch is free, but one of its operators could only be read with a fixed batch".into());
        }
        let default = [NamedSignature { key: DEFAULT_SIGNATURE.into(), ..NamedSignature::default() }];
        for signature in if self.signatures.is_empty() { &default[..] } else { &self.signatures } {
            let inputs = entries(draft, &draft.inputs, &signature.inputs);
            let mut outputs = entries(draft, &draft.outputs, &signature.outputs);
            // A signature may show only some of the outputs. It gets others only in place of those that were cut off.
            let named: Vec<_> = signature.outputs.iter().map(|(name, _)| name).collect();
            if !named.is_empty() && named.iter().all(|name| outputs.contains_key(*name)) {
                outputs.retain(|name, _| named.contains(&name));
            }
            draft.signatures.push(Signature { key: signature.key.clone(), subgraph: 0, inputs, outputs });
        }
        for (name, text) in &self.metadata {
            let bytes = match name.as_str() {
                TASK_METADATA if !self.check_ports(draft, warn) => continue,
                RUNTIME_VERSION if draft.operators.iter().any(|op| draft.needs_newer_runtime(op)) => continue,
                RUNTIME_VERSION => OLDEST_RUNTIME.to_vec(),
                _ => BASE64_STANDARD.decode(text).map_err(damaged)?,
            };
            draft.metadata.push((name.clone(), bytes));
        }
        Ok(())
    }

    /// Whether `draft` has the inputs and outputs that the task metadata describes.
    fn check_ports(&self, draft: &Draft, warn: Warn<'_>) -> bool {
        let ports: Vec<_> = draft.inputs.iter().chain(&draft.outputs).map(|&index| &draft.tensors[index]).collect();
        if !ports.iter().map(|port| &port.name).eq(self.ports.iter().map(|port| &port.name)) {
            warn(format!("the source's {TASK_METADATA} is left out, because it describes other inputs or outputs"));
            return false;
        }
        for (new, old) in ports.iter().zip(&self.ports) {
            let name = quoted(&new.name);
            let is_reshaped = old.sizes.as_ref().is_some_and(|sizes| !sizes.iter().eq(new.shape.iter().skip(1)));
            let changes = [(new.type_code != old.type_code, "type"), (is_reshaped, "shape or layout")];
            for (_, what) in changes.into_iter().filter(|(has_changed, _)| *has_changed) {
                warn(format!(
                    "{name} has another {what} than in the source; check what its {TASK_METADATA} says of it"
                ));
            }
        }
        true
    }
}

/// The signatures of the graph's TFLite source that qcc did not read, and that a file written from it would lack.
pub fn unread_signatures(graph: &Graph) -> Result<Vec<String>> {
    Ok(Source::of(graph)?.other_signatures)
}

/// The entries of `named` that lead to one of `ports`. A port that none leads to goes by its own name.
fn entries(draft: &Draft, ports: &[usize], named: &[(String, String)]) -> IndexMap<String, usize> {
    let mut unnamed: IndexMap<_, _> = ports.iter().map(|&index| (draft.tensors[index].name.clone(), index)).collect();
    let found = named.iter().filter_map(|(name, tensor)| Some((name.clone(), *unnamed.get(tensor)?)));
    let mut entries: IndexMap<_, _> = found.collect();
    unnamed.retain(|_, index| !entries.values().any(|named| named == index));
    for (name, index) in unnamed {
        entries.entry(name).or_insert(index);
    }
    entries
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Model, format!("the model's metadata entry `{SOURCE_KEY}` is damaged: {cause}"))
        .with_help("convert the TFLite source again")
}
