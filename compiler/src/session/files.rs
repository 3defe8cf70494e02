//! What a session can leave on disk.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use super::Session;
use super::compile::Compiled;
use qcc_formats::files::write_all_atomically;
use qcc_ir::diagnostic::{Error, ErrorKind, InFile, Result, quoted};

impl Session {
    /// Writes the model as it is after cleaning up, so that a later session starts sooner. Meant for a `.qcm` file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut graph = self.model.graph().clone();
        graph.metadata_mut().insert("compiled_by".into(), concat!("qcc ", env!("CARGO_PKG_VERSION")).into());
        self.model.with_graph(graph).save(path)
    }

    /// Writes the source that the back end generates into `folder`, and returns the files' paths.
    ///
    /// The shapes must be fixed, except that a free batch becomes 1. With a CPU fallback, the CPU's pieces are `.qcm`
    /// files, and `pieces.json` gives the order of all the pieces and the tensors between them.
    pub fn emit(&self, folder: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let folder = folder.as_ref();
        if let Some(input) =
            self.inputs.iter().find(|input| input.ty.shape.iter().skip(1).any(|dim| dim.fixed().is_none()))
        {
            let error = Error::options(format!(
                "input {} is {}, and generated code needs fixed sizes",
                quoted(&input.name),
                input.ty.shape_text()
            ));
            return Err(self.model.blame(error.with_help("give them with `--shape`")));
        }
        let compiled = Compiled::new(self.model.graph(), &self.backend, &self.example_inputs()?, self.threads);
        let compiled = compiled.map_err(|error| self.model.blame(error))?;
        if let Some(input) = compiled.first_bound_value() {
            let cause = format!(
                "the value of input {} decides a shape, and generated code needs fixed sizes",
                quoted(&self.inputs[input].name)
            );
            return Err(self.model.blame(
                Error::new(ErrorKind::Unsupported, cause).with_help("export the model with that input as a constant"),
            ));
        }
        let (files, backend) = (compiled.program.files(), quoted(self.backend.name()));
        if files.is_empty() {
            return Err(Error::options(format!("the {backend} back end generates no source"))
                .with_help("write a .qcm file with `-o`"));
        }
        if let Some(file) = files.iter().find(|file| !stays_inside(Path::new(&file.name))) {
            return Err(Error::new(
                ErrorKind::Run,
                format!("the {backend} back end gave {}, which is not a plain file name", quoted(&file.name)),
            ));
        }
        let files: Vec<_> = files.iter().map(|file| (folder.join(&file.name), &file.contents[..])).collect();
        write_with_folders(&files)?;
        self.tell_remarks(&compiled);
        Ok(files.into_iter().map(|(path, _)| path).collect())
    }
}

fn stays_inside(name: &Path) -> bool {
    name.file_name().is_some() && name.components().all(|part| matches!(part, Component::Normal(_)))
}

/// After a failure, the folders that were made for the files are removed again.
fn write_with_folders(files: &[(PathBuf, &[u8])]) -> Result<()> {
    let folders = files.iter().flat_map(|(path, _)| path.ancestors().skip(1));
    let missing: BTreeSet<_> = folders.filter(|folder| !folder.is_dir()).collect();
    let made = missing.iter().try_for_each(|folder| fs::create_dir_all(folder).in_file(folder));
    let written = made.and_then(|()| write_all_atomically(files));
    if written.is_err() {
        missing.iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
    }
    written
}
