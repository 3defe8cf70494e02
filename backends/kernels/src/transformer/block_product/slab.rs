//! Memory for packed weights, cut from large mappings that they share.
//!
//! Most matrices are smaller than a huge page. Side by side they fill such pages, so streaming them does not wait on the
//! page tables, and what is fetched ahead at the end of one layer is the start of the next.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use memmap2::{MmapMut, MmapRaw};

use crate::simd::CACHE_LINE;

/// Pages that are never touched take no memory. A slab is freed with the last of its pieces.
const SLAB_BYTES: usize = 32 << 20;

/// The slab that is being filled, and how much of it is taken.
static OPEN: Mutex<(Weak<MmapRaw>, usize)> = Mutex::new((Weak::new(), 0));

/// Zeroed bytes that start on a cache line.
#[derive(Debug)]
pub(super) struct Piece {
    slab: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

impl Piece {
    /// `None` if the system has no memory for it.
    pub fn new(len: usize) -> Option<Self> {
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let start = open.1;
        let piece = match open.0.upgrade().filter(|slab| start + len <= slab.len()) {
            Some(slab) => Self { slab, start, len },
            None => Self { slab: Arc::new(new_slab(len.next_multiple_of(SLAB_BYTES))?), start: 0, len },
        };
        *open = (Arc::downgrade(&piece.slab), (piece.start + len).next_multiple_of(CACHE_LINE));
        Some(piece)
    }
}

fn new_slab(len: usize) -> Option<MmapRaw> {
    let slab = MmapMut::map_anon(len).ok()?;
    // Small pages are only slower.
    #[cfg(target_os = "linux")]
    let _ = slab.advise(memmap2::Advice::HugePage);
    Some(slab.into())
}

impl Deref for Piece {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies within the slab, which this piece keeps mapped, and no other piece overlaps it.
        unsafe { std::slice::from_raw_parts(self.slab.as_ptr().add(self.start), self.len) }
    }
}

impl DerefMut for Piece {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the piece is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.slab.as_mut_ptr().add(self.start), self.len) }
    }
}
