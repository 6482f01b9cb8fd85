//! Global variables. A global's value is in its [`GlobalData`], or else in its instance's array of heap
//! globals; see [`stillpoint_jit::module::HeapGlobals`].
//!
//! *Heap globals* are the reference globals that a module neither imports nor exports, if it has thousands of
//! those. Keeping them in a heap array saves each pause from scanning them as roots.

use crate::sys::relaxed_atomics;
use crate::vm::error::Result;
use crate::vm::instance::InstanceData;
use crate::vm::store::SharedStore;
use crate::vm::threads::mutator::MutatorThread;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use stillpoint_gc::{HEADER_BYTES, Object, REFERENCE_BYTES, RootSlot};
use stillpoint_jit::NearBox;
use stillpoint_jit::abi::ValueBits;
use stillpoint_jit::module::GlobalType;

/// A global's value, in two atomic words. Only a `v128` needs the second, so a reference is never torn. The
/// accesses are relaxed, like those of compiled code.
pub(crate) struct GlobalData {
    words: NearBox<[AtomicU64; 2]>,
    pub ty: GlobalType,
}

impl GlobalData {
    pub fn new(ty: GlobalType, store: &SharedStore) -> Result<Self> {
        Ok(Self { words: store.create_near_box(Default::default())?, ty })
    }

    pub fn get_address(&self) -> usize {
        self.words.as_ptr() as usize
    }

    /// Returns the global as a root, if it holds a reference that the collector must trace.
    pub fn get_root_slot(&self) -> Option<RootSlot> {
        if !self.ty.value_type.is_traced() {
            return None;
        }
        // SAFETY: the first word holds a reference, and the global's instance or store keeps it alive.
        Some(unsafe { RootSlot::from_address(self.get_address()) })
    }

    pub fn get(&self) -> ValueBits {
        let low_bits = ValueBits::from(self.words[0].load(Relaxed));
        let high_bits = ValueBits::from(self.words[1].load(Relaxed));
        low_bits | high_bits << 64
    }

    pub fn set(&self, bits: ValueBits) {
        self.words[0].store(bits as u64, Relaxed);
        self.words[1].store((bits >> 64) as u64, Relaxed);
    }
}

impl InstanceData {
    /// Returns the array and the element index that hold global `index`, if it is a heap global.
    fn get_global_element(&self, index: u32) -> Option<(Object, usize)> {
        let element_index = self.module.decoded.find_heap_global_index(index)?;
        let array = self.heap_globals.get_array().expect("initialization allocates the heap globals first");
        Some((array, element_index as usize))
    }

    pub fn get_global_address(&self, index: u32) -> usize {
        match self.get_global_element(index) {
            Some((array, element_index)) => {
                array.to_address() + HEADER_BYTES + element_index * REFERENCE_BYTES
            }
            None => self.globals[index as usize].get_address(),
        }
    }

    /// Returns the value of global `index`, which is zero until it is initialized. No object may move during
    /// the call, so the caller must be a running thread or have stopped the world.
    pub fn read_global(&self, index: u32) -> ValueBits {
        match self.module.decoded.find_heap_global_index(index) {
            Some(_) if self.heap_globals.get_size() == 0 => 0,
            // SAFETY: the address is that of an element of the heap globals.
            Some(_) => unsafe { relaxed_atomics::load(self.get_global_address(index), REFERENCE_BYTES) },
            None => self.globals[index as usize].get(),
        }
    }

    /// # Safety
    /// `thread` must be running, and `value` must be of the global's type.
    pub unsafe fn write_global(&self, thread: &MutatorThread, index: u32, value: ValueBits) {
        debug_assert!(thread.status.is_running());
        match self.get_global_element(index) {
            // SAFETY: by the caller's contract `value` is a reference, and the collector treats all
            // references alike.
            Some((array, element_index)) => unsafe { thread.write_member(array, element_index, value) },
            None => self.globals[index as usize].set(value),
        }
    }
}
