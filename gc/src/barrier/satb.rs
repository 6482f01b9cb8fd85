//! The part of the barrier that preserves the snapshot at the beginning (SATB).
//!
//! When the last path from a gray object to a white one is deleted, a black object or a stack may still refer
//! to the white object. So the barrier shades the overwritten reference, and the hybrid barrier also shades
//! the stored one. A thread shades an object by appending it to the thread's own queue, which is later
//! flushed to the marker. A young object is newer than the snapshot, so its overwritten references do not
//! matter.

use super::WriteBarrier;
use crate::memory::AddressRange;
use crate::mutator::{Mutator, SatbEntry};
use crate::object::{FieldSlot, Object};
use std::sync::atomic::Ordering::Relaxed;

impl WriteBarrier {
    /// Whether a marking cycle that uses SATB is in progress.
    #[inline]
    pub(super) fn is_satb_active(&self) -> bool {
        self.overwritten_marks_address.load(Relaxed) != 0
    }

    /// Queues the references that a store of `value` to `field` shades. Returns `false`, and queues nothing,
    /// if the mutator's queue is full.
    #[inline]
    pub(super) fn try_shade_for_store(&self, mutator: &Mutator, field: FieldSlot, value: usize) -> bool {
        debug_assert!(self.kind.uses_satb());
        if mutator.satb_queue.is_full() {
            return false;
        }
        self.shade_overwritten_value(mutator, field);
        self.shade_stored_value(mutator, field, value);
        true
    }

    #[inline]
    fn shade_overwritten_value(&self, mutator: &Mutator, field: FieldSlot) {
        let old_value = field.load();
        if self.is_white(old_value) {
            mutator.satb_queue.push(SatbEntry::Object(Object(old_value)));
        }
    }

    /// Shades `value` if it is white and the marker needs stored values too: under the hybrid barrier, or
    /// while the cycle has blocks to evacuate.
    #[inline]
    fn shade_stored_value(&self, mutator: &Mutator, field: FieldSlot, value: usize) {
        if self.stored_marks_address.load(Relaxed) == 0 || !self.is_white(value) {
            return;
        }
        let entry = if self.is_evacuating.load(Relaxed) && self.is_old_field(field.0) {
            // The marker shades the field's value, and records the field if it points into the collection set
            // (the blocks to be evacuated), so that it can be updated after the move.
            SatbEntry::Field(field)
        } else {
            SatbEntry::Object(Object(value))
        };
        mutator.satb_queue.push(entry);
    }

    /// Shades the old values of `fields`, runs `store`, and then shades the new values if necessary.
    /// `flush_buffers` must empty the mutator's queue.
    pub(super) fn store_with_satb_barrier(
        &self,
        mutator: &Mutator,
        fields: &AddressRange,
        store: impl FnOnce(),
        flush_buffers: impl Fn(),
    ) {
        debug_assert!(self.kind.uses_satb());
        let shade_each_field = |shade: &dyn Fn(FieldSlot)| {
            for field in FieldSlot::iter_range(fields.clone()) {
                if mutator.satb_queue.is_full() {
                    flush_buffers();
                    debug_assert!(!mutator.satb_queue.is_full());
                }
                shade(field);
            }
        };
        shade_each_field(&|field| self.shade_overwritten_value(mutator, field));
        store();
        if self.stored_marks_address.load(Relaxed) != 0 {
            shade_each_field(&|field| self.shade_stored_value(mutator, field, field.load()));
        }
    }
}
