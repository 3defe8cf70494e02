//! Writing the outputs of many samples: joined in one file where they can be, and else a file for each.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use qcc_formats::files::{check_writable, extension, resolved, write_folder_atomically};
use qcc_ir::Tensor;
use qcc_ir::diagnostic::{Error, InFile, Result, quoted};

use super::write::{Gathered, NpzWriter, write_archive};
use crate::Progress;

/// An empty file by which a later run knows that it may replace the folder.
const MARK: &str = ".qcc-outputs";

pub(crate) struct ResultWriter {
    writer: NpzWriter,
    /// The data that is being read, which must not be replaced.
    source: PathBuf,
    samples: Vec<IndexMap<String, Gathered>>,
    /// Set once it is known that each sample gets a file.
    folder: Option<PathBuf>,
    progress: Progress,
}

impl ResultWriter {
    /// A `path` that is a folder, or ends in a slash, gets a file for each sample whatever their shapes.
    pub fn create(path: &Path, source: &Path, progress: &Progress) -> Result<Self> {
        let names_a_folder = path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator);
        let folder = names_a_folder.then(|| resolved(path));
        if let Some(folder) = &folder {
            check_replaceable(folder, source)?;
        }
        let writer = NpzWriter::create(folder.as_deref().map_or(path.into(), beside))?;
        Ok(Self { writer, source: source.into(), samples: Vec::new(), folder, progress: progress.clone() })
    }

    pub fn add<'a>(&mut self, outputs: impl IntoIterator<Item = (&'a str, Tensor)>) -> Result<()> {
        let mut sample = IndexMap::new();
        for (name, tensor) in outputs {
            sample.insert(name.to_owned(), self.writer.spool(&tensor)?);
        }
        let first = self.samples.first().unwrap_or(&sample);
        let misfit = sample.iter().find(|(name, array)| !first[*name].can_join(array));
        if let Some((name, array)) = misfit.filter(|_| self.folder.is_none()) {
            let shapes = format!("{:?} for one sample and {:?} for another", first[name].shape(), array.shape());
            let cause = format!("output {} is {shapes}, which cannot be joined", quoted(name));
            let folder = self.folder_in_place_of_the_file().map_err(|error| error.within(&cause))?;
            self.progress.warn(format!("{cause}, so each sample gets a file in the folder {}", folder.display()));
            if self.writer.path().is_file() {
                self.progress
                    .warn(format!("{} is left as it was, without these outputs", self.writer.path().display()));
            }
            self.folder = Some(folder);
        }
        self.samples.push(sample);
        Ok(())
    }

    fn folder_in_place_of_the_file(&self) -> Result<PathBuf> {
        let path = self.writer.path();
        let has_ending = ["npz", "npy"].contains(&extension(path).as_str());
        let folder = if has_ending { path.with_extension("") } else { path.into() };
        check_replaceable(&folder, &self.source)?;
        Ok(folder)
    }

    pub fn finish(mut self) -> Result<()> {
        if let Some(folder) = self.folder.take() {
            check_replaceable(&folder, &self.source)?;
            return write_folder_atomically(&folder, |draft| self.write_each(draft));
        }
        let first = self.samples.first().into_iter().flatten();
        for (name, array) in first.filter(|_| self.samples.len() > 1) {
            // A last batch may be short.
            let full = &self.samples[..self.samples.len() - 1];
            let last = &self.samples[full.len()][name];
            if full.iter().any(|sample| sample[name].shape() != array.shape()) || last.shape() > array.shape() {
                self.progress.warn(format!(
                    "the samples give output {} different numbers of rows, which are joined all the same; \
                     `-o FOLDER/` writes a file for each sample",
                    quoted(name)
                ));
            }
        }
        for (name, array) in self.samples.into_iter().flatten() {
            self.writer.join(&name, array)?;
        }
        self.writer.finish()
    }

    fn write_each(&mut self, folder: &Path) -> Result<()> {
        // Names of one length sort in the samples' order.
        let digits = self.samples.len().saturating_sub(1).to_string().len().max(3);
        for (index, arrays) in self.samples.iter().enumerate() {
            let mut out = BufWriter::new(fs::File::create_new(folder.join(format!("{index:0digits$}.npz")))?);
            write_archive(arrays, self.writer.pieces(), &mut out)?;
            out.flush()?;
        }
        Ok(fs::write(folder.join(MARK), "")?)
    }
}

/// A name on the folder's own disk. No file is ever made under it.
fn beside(folder: &Path) -> PathBuf {
    folder.with_file_name(MARK)
}

/// Fails unless `folder` is new, empty, or holds only what an earlier run wrote.
fn check_replaceable(folder: &Path, source: &Path) -> Result<()> {
    let refusal = |cause: &str| Error::options(cause).in_file(folder).with_help("give -o the name of a new folder");
    if !folder.exists() {
        return check_writable(folder);
    }
    if !folder.is_dir() {
        return Err(refusal("a folder of outputs would replace this file"));
    }
    if resolved(source).starts_with(resolved(folder)) {
        return Err(refusal("this is read for --data, and --output would replace it"));
    }
    let entries: Vec<_> = fs::read_dir(folder).and_then(Iterator::collect).in_file(folder)?;
    let is_own = |entry: &fs::DirEntry| entry.file_name() == MARK || is_numbered(&entry.file_name());
    if entries.is_empty() || (folder.join(MARK).exists() && entries.iter().all(is_own)) {
        return Ok(());
    }
    Err(refusal("the outputs would replace this folder, which holds files that `qcc run` did not write"))
}

fn is_numbered(name: &OsStr) -> bool {
    name.to_str().and_then(|name| name.strip_suffix(".npz")).is_some_and(|number| number.parse::<usize>().is_ok())
}
