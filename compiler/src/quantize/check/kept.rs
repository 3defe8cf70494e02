//! A reference's outputs for each sample. A language model's are as large as its weights, so most wait on disk.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex, PoisonError};

use qcc_ir::diagnostic::{Error, Result};
use qcc_ir::{DType, Tensor};

/// Outputs that would take more memory than this go to a temporary file.
const MOST_BYTES: usize = 40 << 20;

pub(super) struct Kept {
    samples: Vec<Vec<Stored>>,
    /// The bytes that memory may still take, until a sample does not fit.
    room: Option<usize>,
    file: Option<Mutex<File>>,
}

enum Stored {
    InMemory(Tensor),
    OnDisk { dtype: DType, shape: Vec<usize>, offset: u64, len: usize },
}

impl Default for Kept {
    fn default() -> Self {
        Self { samples: Vec::new(), room: Some(MOST_BYTES), file: None }
    }
}

impl Kept {
    pub fn len(&self) -> usize {
        self.samples.len()
    }

    pub fn push(&mut self, outputs: Vec<Tensor>) -> Result<()> {
        let bytes = outputs.iter().map(|output| output.bytes().len()).sum();
        self.room = self.room.and_then(|room| room.checked_sub(bytes));
        let stored = outputs.into_iter().map(|output| self.store(output)).collect::<std::io::Result<_>>();
        self.samples.push(stored.map_err(disk_failed)?);
        Ok(())
    }

    fn store(&mut self, output: Tensor) -> std::io::Result<Stored> {
        // Codes are small, and their grid would have to stay in memory anyway.
        if self.room.is_some() || output.elem().is_quantized() {
            return Ok(Stored::InMemory(output));
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(Mutex::new(tempfile::tempfile()?)),
        };
        let file = file.get_mut().unwrap_or_else(PoisonError::into_inner);
        let offset = file.seek(SeekFrom::End(0))?;
        file.write_all(output.bytes())?;
        Ok(Stored::OnDisk { dtype: output.dtype(), shape: output.shape().into(), offset, len: output.bytes().len() })
    }

    pub fn get(&self, position: usize) -> Result<Vec<Tensor>> {
        self.samples[position].iter().map(|stored| self.load(stored)).collect()
    }

    fn load(&self, stored: &Stored) -> Result<Tensor> {
        let (dtype, shape, offset, len) = match stored {
            Stored::OnDisk { dtype, shape, offset, len } => (*dtype, shape, *offset, *len),
            Stored::InMemory(output) => return Ok(output.clone()),
        };
        let mut bytes = vec![0; len];
        let mut file = self.file.as_ref().expect("storing made it").lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes)).map_err(disk_failed)?;
        Tensor::from_shared(dtype, shape, Arc::new(bytes), 0..len).map_err(Error::data)
    }
}

fn disk_failed(error: std::io::Error) -> Error {
    Error::from(error)
        .within("cannot keep the float model's outputs in a temporary file")
        .with_help("set TMPDIR to a folder with room, or give --no-check")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_come_back_the_same_from_memory_and_from_disk() {
        let sample = |len: usize| vec![Tensor::vector(vec![len as f32; len]), Tensor::vector(vec![len as i64])];
        let mut kept = Kept { room: Some(60), ..Kept::default() };
        let lens = [3, 2, 100, 0, 1];
        lens.into_iter().for_each(|len| kept.push(sample(len)).unwrap());
        let in_memory = kept.samples.iter().filter(|sample| matches!(sample[0], Stored::InMemory(_)));
        assert_eq!(in_memory.count(), 2);
        for (position, len) in lens.into_iter().enumerate().rev() {
            assert_eq!(kept.get(position).unwrap(), sample(len));
        }
    }
}
