//! The changes that one thread of a copying collection has made, so that the collection can abort.

use crate::memory::SegmentedStack;
use crate::object::{FieldSlot, Object, RootSlot};

/// Slots in the copies need no entries, because an abort discards the copies. The log is reused between
/// collections, so that a pause need not allocate memory for it.
#[derive(Default)]
pub(super) struct UndoLog {
    /// The forwarded roots, each with its original value.
    pub(super) root_entries: SegmentedStack<(RootSlot, usize)>,
    /// The forwarded fields of old objects, each with its original value.
    pub(super) field_entries: SegmentedStack<(FieldSlot, usize)>,
    /// The originals that this thread has copied. Each has lost only its header, which its copy has.
    pub(super) forwarded_objects: SegmentedStack<Object>,
}

impl UndoLog {
    pub(super) fn clear(&mut self) {
        self.root_entries.clear();
        self.field_entries.clear();
        self.forwarded_objects.clear();
    }

    /// Restores every logged slot and header.
    pub(super) fn roll_back(&self) {
        for &(slot, original_value) in self.root_entries.iter() {
            slot.store(original_value);
        }
        for &(slot, original_value) in self.field_entries.iter() {
            slot.store(original_value);
        }
        for original in self.forwarded_objects.iter() {
            original.undo_forwarding();
        }
    }
}
