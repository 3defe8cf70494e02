//! What every fuzz target does with its bytes.

pub mod mutate;

use std::sync::LazyLock;

use qcc::ir::text;
use qcc::{Compiler, LoadOptions};

static SCRATCH: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().expect("a scratch folder"));
static COMPILER: LazyLock<Compiler> = LazyLock::new(Compiler::default);

/// Loads `bytes` as a file that ends in `extension`. What loads must be well formed, and must print as text that
/// parses and prints the same again.
pub fn load(extension: &str, bytes: &[u8]) {
    let path = SCRATCH.path().join("model").with_extension(extension);
    std::fs::write(&path, bytes).expect("room for one file");
    let Ok(model) = COMPILER.load(&path, &LoadOptions::default()) else { return };
    model.graph().verify().expect("a loaded graph is well formed");
    model.summary();

    let printed = text::split(model.graph());
    let constant = |_: &str, index: usize, _: &_| Ok(printed.tensors()[index].clone());
    let parsed = text::parse_split(&printed.text(None), COMPILER.operators(), constant).expect("printed text parses");
    assert_eq!(text::split(&parsed).text(None), printed.text(None));
}
