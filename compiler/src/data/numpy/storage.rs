//! Bytes that any thread can read at any position, without holding them all in memory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

/// Scratch data up to this size stays in memory.
const SMALL_BYTES: usize = 1 << 20;

/// A file up to this size is read at once, which takes one call to the system where an archive's parts take dozens.
const TINY_BYTES: u64 = 1 << 16;

trait Medium: Read + Seek + Send {}
impl<T: Read + Seek + Send> Medium for T {}

/// Files are read, not mapped, since mapped pages count as the process's memory.
#[derive(Clone)]
pub(super) struct Storage {
    medium: Arc<Mutex<dyn Medium>>,
    len: u64,
    position: u64,
}

impl Storage {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Self::scratch(|scratch| io::copy(&mut file, scratch).map(drop));
        }
        if metadata.len() > TINY_BYTES {
            return Self::new(file);
        }
        let mut bytes = vec![0; metadata.len() as usize];
        file.read_exact(&mut bytes)?;
        Self::new(io::Cursor::new(bytes))
    }

    /// What `fill` writes, in a nameless temporary file if it is large.
    pub fn scratch(fill: impl FnOnce(&mut tempfile::SpooledTempFile) -> io::Result<()>) -> io::Result<Self> {
        let mut scratch = tempfile::spooled_tempfile(SMALL_BYTES);
        fill(&mut scratch)?;
        Self::new(scratch)
    }

    fn new(mut medium: impl Medium + 'static) -> io::Result<Self> {
        Ok(Self { len: medium.seek(SeekFrom::End(0))?, medium: Arc::new(Mutex::new(medium)), position: 0 })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let mut medium = self.medium.lock().unwrap_or_else(PoisonError::into_inner);
        medium.seek(SeekFrom::Start(offset))?;
        medium.read_exact(bytes)
    }

    /// Turns the `columns` by `rows` matrix at `offset` into a `rows` by `columns` one, a tile at a time.
    pub fn transposed(&self, offset: u64, [rows, columns]: [usize; 2], size: usize) -> io::Result<Self> {
        const TILE: usize = 512;
        Self::scratch(|out| {
            let (mut tile, mut line) = (Vec::new(), Vec::new());
            for top in (0..rows).step_by(TILE) {
                let height = TILE.min(rows - top);
                for left in (0..columns).step_by(TILE) {
                    tile.resize(TILE.min(columns - left) * height * size, 0);
                    for (column, bytes) in (left..).zip(tile.chunks_exact_mut(height * size)) {
                        self.read_at(offset + ((column * rows + top) * size) as u64, bytes)?;
                    }
                    for row in 0..height {
                        line.clear();
                        line.extend(tile.chunks_exact(size).skip(row).step_by(height).flatten());
                        out.seek(SeekFrom::Start((((top + row) * columns + left) * size) as u64))?;
                        out.write_all(&line)?;
                    }
                }
            }
            Ok(())
        })
    }
}

impl Read for Storage {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.len.saturating_sub(self.position).min(bytes.len() as u64);
        self.read_at(self.position, &mut bytes[..count as usize])?;
        self.position += count;
        Ok(count as usize)
    }
}

impl Seek for Storage {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(distance) => self.len.checked_add_signed(distance),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
