//! Reading text, and writing files so that a failure leaves no new file, and an older one untouched.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::NamedTempFile;

use qcc_ir::diagnostic::{Error, ErrorKind, InFile, Result};

static DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn drafts() -> MutexGuard<'static, Vec<PathBuf>> {
    DRAFTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Replaces `path` with `bytes`, or fails and leaves it as it was.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    write_atomically_with(path, |out| Ok(out.write_all(bytes)?))
}

/// Replaces `path` with what `write` writes, or fails and leaves it as it was.
pub fn write_atomically_with(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    let mut draft = Draft::create(path).in_file(path)?;
    write(&mut draft.out).in_file(path)?;
    draft.publish().in_file(path)
}

/// Writes several files, none of which is replaced until all have been written.
pub fn write_all_atomically(files: &[(PathBuf, &[u8])]) -> Result<()> {
    let drafts: Vec<_> = files.iter().map(|(path, bytes)| Draft::holding(path, bytes)).collect::<Result<_>>()?;
    drafts.into_iter().zip(files).try_for_each(|(draft, (path, _))| draft.publish().in_file(path))
}

/// Replaces the folder `path`, and all in it, with what `fill` writes into a new one; or fails and leaves it as it was.
pub fn write_folder_atomically(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let target = resolved(path);
    let mut drafts = drafts();
    let holder = tempfile::Builder::new().prefix(".qcc-draft-").tempdir_in(folder_of(&target)).in_file(path)?;
    drafts.push(holder.path().into());
    drop(drafts);
    let _listed = Listed(holder.path().into());
    let [new, older] = ["new", "older"].map(|name| holder.path().join(name));
    fs::create_dir(&new).in_file(path)?;
    fill(&new).in_file(path)?;
    let _no_signal_in_between = self::drafts();
    if target.exists() {
        fs::rename(&target, &older).in_file(path)?;
    }
    fs::rename(&new, &target).inspect_err(|_| drop(fs::rename(&older, &target))).in_file(path)
}

/// Fails now if `path` could not be written later, so that long work is not lost at its end.
pub fn check_writable(path: &Path) -> Result<()> {
    Draft::create(path).map(drop).in_file(path)
}

/// Removes the half-written files. No other is begun while the result lives.
#[cfg(unix)]
pub fn abandon_drafts() -> impl Sized {
    let drafts = drafts();
    for path in drafts.iter() {
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    }
    drafts
}

/// The text of a file that a person wrote, without any byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let not_text = |_| Error::data("this is not UTF-8 text").with_help("save it again, with UTF-8 as its encoding");
    let text = String::from_utf8(fs::read(path).in_file(path)?).map_err(not_text).in_file(path)?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The file that `path` leads to, through any links, whether or not it exists yet.
pub fn resolved(path: &Path) -> PathBuf {
    /// As many as Linux follows.
    const MAX_LINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        if let Ok(real) = fs::canonicalize(&path) {
            return real;
        }
        let Ok(target) = fs::read_link(&path) else { break };
        path = folder_of(&path).join(target);
    }
    match (fs::canonicalize(folder_of(&path)), path.file_name()) {
        (Ok(folder), Some(name)) => folder.join(name),
        _ => path,
    }
}

/// Where the file is that the model at `path` calls `name`: beside `path` or else, if that is a link, beside its target.
///
/// Download caches link both files into one folder, and people link the model alone.
pub(crate) fn companion(path: &Path, name: &str) -> PathBuf {
    let near = folder_of(path).join(name);
    if near.exists() || !path.is_symlink() { near } else { folder_of(&resolved(path)).join(name) }
}

/// The end of a file's name, in lower case and without the dot.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

/// A file that is being written, under another name until it is published.
pub(crate) struct Draft {
    out: BufWriter<File>,
    target: PathBuf,
    /// Absent where the target is a device or a pipe, which must be written to, not replaced.
    beside_target: Option<(tempfile::TempPath, Listed)>,
}

/// Keeps a path among the drafts for as long as it lives.
struct Listed(PathBuf);

impl Drop for Listed {
    fn drop(&mut self) {
        drafts().retain(|path| *path != self.0);
    }
}

impl Draft {
    fn create(path: &Path) -> Result<Self> {
        let older = fs::metadata(path).ok();
        if older.as_ref().is_some_and(|older| older.is_dir()) {
            return Err(Error::new(ErrorKind::Io, "this is a folder").with_help("give the name of a file to write"));
        }
        if older.as_ref().is_some_and(|older| !older.is_file()) {
            return Ok(Self { out: BufWriter::new(tempfile::tempfile()?), target: path.into(), beside_target: None });
        }
        // A link stays a link: the file behind it is replaced.
        let target = resolved(path);
        let mut drafts = drafts();
        let (file, draft) = create_beside(&target)?.into_parts();
        if let Some(older) = older {
            file.set_permissions(older.permissions())?;
        }
        drafts.push(draft.to_path_buf());
        let listed = Listed(draft.to_path_buf());
        Ok(Self { out: BufWriter::new(file), target, beside_target: Some((draft, listed)) })
    }

    /// A draft of `path` that holds `bytes` on disk, so that publishing it is quick.
    pub fn holding(path: &Path, bytes: &[u8]) -> Result<Self> {
        let mut draft = Self::create(path).in_file(path)?;
        draft.out.write_all(bytes).in_file(path)?;
        draft.out.flush().in_file(path)?;
        draft.out.get_ref().sync_data().in_file(path)?;
        Ok(draft)
    }

    pub fn publish(self) -> io::Result<()> {
        let mut file = self.out.into_inner().map_err(io::IntoInnerError::into_error)?;
        match self.beside_target {
            Some((draft, _listed)) => {
                // Some file systems report a full disk only here.
                file.sync_data()?;
                draft.persist(&self.target).map_err(|failure| failure.error)
            }
            None => {
                file.rewind()?;
                io::copy(&mut file, &mut File::options().write(true).open(&self.target)?).map(drop)
            }
        }
    }
}

fn create_beside(target: &Path) -> Result<NamedTempFile> {
    let folder = folder_of(target);
    // Opened as any new file is, so that it gets the usual permissions and not a temporary file's.
    tempfile::Builder::new().prefix(".qcc-draft-").make_in(folder, |path| File::create_new(path)).map_err(|error| {
        Error::new(ErrorKind::Io, format!("cannot write in the folder {}: {}", folder.display(), error.kind()))
            .with_help("create the folder, or choose another")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_older_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.qir");
        write_atomically(&path, b"older").unwrap();
        let failure = write_atomically_with(&path, |out| {
            out.write_all(&[0; 100_000])?;
            Err(io::Error::from(io::ErrorKind::StorageFull).into())
        });
        assert_eq!(failure.unwrap_err().file(), Some(path.as_path()));
        assert_eq!(fs::read(&path).unwrap(), b"older");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[cfg(unix)]
    #[test]
    fn a_link_is_written_through() {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        fs::write(&file, "older").unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        write_atomically(&link, b"newer").unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), b"newer");

        fs::remove_file(&file).unwrap();
        write_atomically(&link, b"first").unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"first");
    }
}
