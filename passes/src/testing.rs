//! Snapshot tests of passes. Needs the `testing` feature.

use std::fmt::Write;
use std::path::Path;

pub use qcc_ir::testing::{Tolerance, compare, seeded_inputs};
use qcc_ir::{Graph, Registry, interpret, text};

use crate::{Context, Pipeline};

const SEEDS: [u64; 3] = [1, 2, 3];

/// Runs a pipeline over a folder of `.qir` files. For each it checks the numbers, then an `insta` snapshot.
///
/// The snapshot of `NAME.qir` is `NAME.snap` beside it, and holds the graph and the remarks. Write it with
/// `INSTA_UPDATE=always cargo test`, and read it before you commit it.
#[derive(Clone, Debug)]
pub struct Snapshots {
    pipeline: Pipeline,
    registry: Registry,
    tolerance: Tolerance,
}

impl Snapshots {
    /// Tests of `pipeline`, which must not change any result.
    pub fn new(pipeline: Pipeline) -> Self {
        Self { pipeline, registry: Registry::default(), tolerance: Tolerance::Exact }
    }

    /// Lets floats move by this share of an output's largest magnitude.
    pub fn with_tolerance(self, share: f64) -> Self {
        Self { tolerance: Tolerance::Relative(share), ..self }
    }

    /// Parses with these operators.
    pub fn with_registry(self, registry: Registry) -> Self {
        Self { registry, ..self }
    }

    /// Tests every `.qir` file in `folder`. In a test, a relative path starts at the crate's root.
    ///
    /// # Panics
    /// If there is no such file, or one fails.
    #[track_caller]
    pub fn check(&self, folder: impl AsRef<Path>) {
        let folder = folder.as_ref();
        let listed =
            folder.canonicalize().and_then(|folder| folder.read_dir()?.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<_> = listed.unwrap_or_else(|error| panic!("cannot read {}: {error}", folder.display()));
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "qir"));
        paths.sort();
        assert!(!paths.is_empty(), "{} holds no .qir file", folder.display());
        for path in paths {
            let snapshot = match self.snapshot(&path) {
                Ok(snapshot) => snapshot,
                Err(error) => panic!("{}: {error}", path.display()),
            };
            let mut settings = insta::Settings::clone_current();
            settings.set_snapshot_path(path.parent().unwrap_or(folder));
            settings.set_prepend_module_to_snapshot(false);
            settings.set_omit_expression(true);
            let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            settings.bind(|| insta::assert_snapshot!(name, snapshot));
        }
    }

    fn snapshot(&self, path: &Path) -> Result<String, Box<dyn std::error::Error>> {
        let before = text::parse(&std::fs::read_to_string(path)?, &self.registry)?;
        let (mut after, mut context) = (before.clone(), Context::new());
        self.pipeline.run(&mut after, &mut context)?;
        // Long constants stand as `#0`, `#1`: the check of the numbers covers them.
        let mut snapshot = text::split(&after).text(None);
        context.remarks().iter().try_for_each(|remark| writeln!(snapshot, "; {remark}"))?;
        self.check_numbers(&before, &after).map_err(|error| format!("{error}, in this result:\n{snapshot}"))?;
        Ok(snapshot)
    }

    fn check_numbers(&self, before: &Graph, after: &Graph) -> Result<(), Box<dyn std::error::Error>> {
        let after = text::parse(&after.to_string(), &self.registry)?;
        for seed in SEEDS {
            let inputs = seeded_inputs(before, seed);
            compare(before, &interpret(before, &inputs)?, &interpret(&after, &inputs)?, self.tolerance)?;
        }
        Ok(())
    }
}
