//! Memory for packed weights.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Line([u8; 64]);

/// Zeroed bytes that start on a cache line.
pub(super) enum Memory {
    Heap(Vec<Line>),
    /// In huge pages where the system has them: weights that stream from memory otherwise wait on the page tables.
    Mapped {
        map: MmapMut,
        start: usize,
        len: usize,
    },
}

impl Memory {
    pub fn new(len: usize) -> Self {
        Self::mapped(len).unwrap_or_else(|| Self::Heap(bytemuck::zeroed_vec(len.div_ceil(size_of::<Line>()))))
    }

    fn mapped(len: usize) -> Option<Self> {
        if len < HUGE_PAGE || !cfg!(target_os = "linux") {
            return None;
        }
        // Pages that are never touched take no memory, so aligning is free.
        let map = MmapMut::map_anon(len + HUGE_PAGE).ok()?;
        let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        #[cfg(target_os = "linux")]
        map.advise_range(memmap2::Advice::HugePage, start, len / HUGE_PAGE * HUGE_PAGE).ok()?;
        Some(Self::Mapped { map, start, len })
    }
}

impl Deref for Memory {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(lines) => cast_slice(lines),
            Self::Mapped { map, start, len } => &map[*start..][..*len],
        }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(lines) => cast_slice_mut(lines),
            Self::Mapped { map, start, len } => &mut map[*start..][..*len],
        }
    }
}
