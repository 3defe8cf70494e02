//! A reference's outputs for each sample. A language model's are as large as its weights, so most wait on disk.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex, PoisonError};

use qcc_ir::diagnostic::{Error, Result};
use qcc_ir::{DType, Tensor};

/// Outputs that would take more memory than this go to a temporary file.
const MOST_BYTES: usize = 40 << 20;

pub(super) struct Kept {
    /// The first samples' outputs.
    in_memory: Vec<Vec<Tensor>>,
    room: usize,
    on_disk: Vec<Vec<Stored>>,
    file: Option<Mutex<File>>,
}

enum Stored {
    Plain {
        dtype: DType,
        shape: Vec<usize>,
        offset: u64,
        len: usize,
    },
    /// Codes are small, and their grid would have to stay in memory anyway.
    Quantized(Tensor),
}

impl Default for Kept {
    fn default() -> Self {
        Self { in_memory: Vec::new(), room: MOST_BYTES, on_disk: Vec::new(), file: None }
    }
}

impl Kept {
    pub fn len(&self) -> usize {
        self.in_memory.len() + self.on_disk.len()
    }

    pub fn push(&mut self, outputs: Vec<Tensor>) -> Result<()> {
        let bytes: usize = outputs.iter().map(|output| output.bytes().len()).sum();
        if bytes <= self.room && self.on_disk.is_empty() {
            self.room -= bytes;
            self.in_memory.push(outputs);
            return Ok(());
        }
        let stored = outputs.into_iter().map(|output| self.store(output)).collect::<std::io::Result<_>>();
        self.on_disk.push(stored.map_err(disk_failed)?);
        Ok(())
    }

    fn store(&mut self, output: Tensor) -> std::io::Result<Stored> {
        if output.elem().is_quantized() {
            return Ok(Stored::Quantized(output));
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(Mutex::new(tempfile::tempfile()?)),
        };
        let file = file.get_mut().unwrap_or_else(PoisonError::into_inner);
        let offset = file.seek(SeekFrom::End(0))?;
        file.write_all(output.bytes())?;
        Ok(Stored::Plain { dtype: output.dtype(), shape: output.shape().into(), offset, len: output.bytes().len() })
    }

    pub fn get(&self, position: usize) -> Result<Vec<Tensor>> {
        match position.checked_sub(self.in_memory.len()) {
            None => Ok(self.in_memory[position].clone()),
            Some(position) => self.on_disk[position].iter().map(|stored| self.load(stored)).collect(),
        }
    }

    fn load(&self, stored: &Stored) -> Result<Tensor> {
        let (dtype, shape, offset, len) = match stored {
            Stored::Plain { dtype, shape, offset, len } => (*dtype, shape, *offset, *len),
            Stored::Quantized(codes) => return Ok(codes.clone()),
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
        let mut kept = Kept { room: 60, ..Kept::default() };
        let lens = [3, 2, 100, 0, 1];
        lens.into_iter().for_each(|len| kept.push(sample(len)).unwrap());
        assert_eq!(kept.in_memory.len(), 2);
        for (position, len) in lens.into_iter().enumerate().rev() {
            assert_eq!(kept.get(position).unwrap(), sample(len));
        }
    }
}
