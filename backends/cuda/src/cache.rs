//! Compiled code kept on disk, named by the hash of everything that went into it.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::error::CudaError;

/// Beyond this, the oldest entries go.
const LIMIT_BYTES: u64 = 512 << 20;
const CHECKSUM_BYTES: usize = 32;

pub(crate) struct Cache {
    folder: Option<PathBuf>,
}

impl Cache {
    /// The user's cache: `$QCC_CACHE_DIR`, or `qcc` in the usual place.
    pub fn of_user() -> Self {
        let variable = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let root = variable("QCC_CACHE_DIR").or_else(|| {
            Some(variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("qcc"))
        });
        Self { folder: root.map(|root| root.join("cuda")) }
    }

    /// The bytes stored for `ingredients`, built first if they are missing or damaged.
    pub fn get_or_build(
        &self,
        ingredients: &[&str],
        build: &dyn Fn() -> Result<Vec<u8>, CudaError>,
    ) -> Result<Vec<u8>, CudaError> {
        let Some(folder) = &self.folder else { return build() };
        let mut hash = Sha256::new();
        for ingredient in ingredients {
            hash.update(Sha256::digest(ingredient));
        }
        let path = folder.join(format!("{:x}.bin", hash.finalize()));
        if let Some(bytes) = read_checked(&path) {
            return Ok(bytes);
        }
        let bytes = build()?;
        if let Err(error) = write_checked(folder, &path, &bytes).and_then(|()| trim(folder, LIMIT_BYTES)) {
            tracing::warn!("cannot keep compiled kernels in {}: {error}", folder.display());
        }
        Ok(bytes)
    }
}

fn read_checked(path: &Path) -> Option<Vec<u8>> {
    let stored = fs::read(path).ok()?;
    let (checksum, bytes) = stored.split_at_checked(CHECKSUM_BYTES)?;
    (Sha256::digest(bytes)[..] == *checksum).then(|| bytes.to_vec())
}

fn write_checked(folder: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&Sha256::digest(bytes))?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

fn trim(folder: &Path, limit: u64) -> io::Result<()> {
    // Another process may be trimming too, so an entry that has gone is no error.
    let mut entries: Vec<_> = fs::read_dir(folder)?
        .filter_map(|entry| {
            let path = entry.ok()?.path();
            let metadata = path.metadata().ok()?;
            (path.extension()? == "bin").then_some((metadata.modified().ok()?, metadata.len(), path))
        })
        .collect();
    entries.sort();
    let mut kept = 0;
    for (_, bytes, path) in entries.iter().rev() {
        kept += bytes;
        if kept > limit {
            fs::remove_file(path).ok();
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(folder: &Path) -> Vec<PathBuf> {
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn an_entry_is_built_once_and_again_if_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: Some(folder.path().into()) };
        let get = |key: &[&str], built: u8| cache.get_or_build(key, &|| Ok(vec![built])).unwrap();
        assert_eq!(get(&["ab", "c"], 1), [1]);
        assert_eq!(get(&["ab", "c"], 2), [1]);
        fs::write(&entries(folder.path())[0], [7; 40]).unwrap();
        assert_eq!(get(&["ab", "c"], 3), [3]);
        assert_eq!(get(&["a", "bc"], 4), [4]);
        trim(folder.path(), 40).unwrap();
        assert_eq!(entries(folder.path()).len(), 1);
    }

    #[test]
    fn a_folder_that_cannot_be_written_only_costs_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache { folder: Some(file.path().join("cuda")) };
        assert_eq!(cache.get_or_build(&["key"], &|| Ok(vec![5])).unwrap(), [5]);
    }
}
