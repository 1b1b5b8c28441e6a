//! Memory of one limiter's own, in anonymous mappings. An offset is an address.

use std::{
    ptr::{self, NonNull},
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use memmap2::MmapMut;

use super::memory::Memory;
use crate::{Error, Policy, Result};

pub(crate) struct Private {
    seed: [u64; 8],
    epoch: u64,
    max_memory: u64,
    /// The newest mapping. `Relaxed`, since only `drop` follows it, with exclusive access.
    mappings: AtomicPtr<Footer>,
}

/// Ends each mapping and owns it, so that growing never calls the allocator, which has locks.
struct Footer {
    _mapping: MmapMut,
    older: *mut Footer,
}

/// A fresh secret for hashing keys.
pub(crate) fn random_seed() -> Result<[u64; 8]> {
    let mut seed = [0; 8];
    getrandom::fill(bytemuck::cast_slice_mut(&mut seed))
        .map_err(|cause| Error::Store(format!("cannot get a random seed: {cause}")))?;
    Ok(seed)
}

impl Private {
    pub(crate) fn new(max_memory: u64, epoch: u64) -> Result<Self> {
        Ok(Self { seed: random_seed()?, epoch, max_memory, mappings: AtomicPtr::default() })
    }
}

// SAFETY: only this process writes the offsets, so each is the address of a live mapping.
unsafe impl Memory for Private {
    fn seed(&self) -> [u64; 8] {
        self.seed
    }

    fn epoch(&self) -> u64 {
        self.epoch
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn block(&self, _: &str, _: &[Policy], bytes: u64) -> Result<u64> {
        self.allocate(bytes).ok_or_else(|| Error::Store("out of memory for a new limiter".into()))
    }

    fn budget(&self, _: u64) -> u64 {
        self.max_memory
    }

    fn allocate(&self, bytes: u64) -> Option<u64> {
        let bytes = usize::try_from(bytes).ok()?.next_multiple_of(align_of::<Footer>());
        let mut mapping = MmapMut::map_anon(bytes + size_of::<Footer>()).ok()?;
        // Keys land all over a level, so large pages cost no memory and save most TLB misses.
        #[cfg(target_os = "linux")]
        if bytes >= 2 << 20 {
            let _ = mapping.advise(memmap2::Advice::HugePage);
        }
        let start = mapping.as_mut_ptr();
        let offset = Some(start.expose_provenance() as u64).filter(|address| address >> 48 == 0)?;
        // SAFETY: the mapping has aligned room for the footer at `bytes`, which nobody else uses.
        unsafe {
            let footer = start.add(bytes).cast::<Footer>();
            footer.write(Footer { _mapping: mapping, older: ptr::null_mut() });
            (*footer).older = self.mappings.swap(footer, Relaxed);
        }
        Some(offset)
    }

    /// Pages that were never touched take no memory.
    fn release(&self, _: u64, _: u64) {}

    fn resolve(&self, offset: u64, _: u64) -> Option<NonNull<u8>> {
        NonNull::new(ptr::with_exposed_provenance_mut(offset as usize))
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        let mut next = *self.mappings.get_mut();
        while !next.is_null() {
            // SAFETY: each footer is in the list once, and is moved out before its mapping goes.
            next = unsafe { next.read() }.older;
        }
    }
}
