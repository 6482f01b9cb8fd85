//! Resolving an ambiguous word to the object that it points into, if there is one.
//!
//! A word counts only if it points into an object that survived the last collection or has been allocated
//! since. Any other object is dead, and its fields may dangle.

use crate::memory::{AddressRange, WORD_BYTES, find_containing_range, is_in_range};
use crate::object::{HEADER_BYTES, HeapMemory, Object, ObjectScanner, ShapeId};
use std::sync::atomic::Ordering::Relaxed;

/// Finds objects from interior addresses. Every TLAB in `young_ranges` must be retired, so that a filler
/// covers its unused part.
#[derive(Clone, Copy)]
pub(crate) struct ObjectFinder<'a> {
    pub heap_memory: &'a HeapMemory,
    /// The memory that holds young objects, in address order. Old objects may lie among them, but no free memory.
    pub young_ranges: &'a [AddressRange],
}

#[inline]
fn is_filler(object: Object) -> bool {
    object.load_header().get_shape_id() == ShapeId::FILLER
}

impl ObjectFinder<'_> {
    /// Returns the object that `word` points into.
    #[inline]
    pub fn find_object(&self, word: usize) -> Option<Object> {
        let allow_any_walk = |_walk_bytes: usize| true;
        self.find_object_bounded(word, allow_any_walk)
    }

    /// Like [`Self::find_object`], but returns `None` if `may_walk` rejects the number of bytes that would
    /// have to be walked.
    #[inline]
    pub fn find_object_bounded(&self, word: usize, may_walk: impl FnOnce(usize) -> bool) -> Option<Object> {
        let heap_memory = self.heap_memory;
        if !is_in_range(&heap_memory.heap_range, word) {
            return None;
        }
        let live_bitmap = heap_memory.get_live_bitmap();
        let Some(young_range) =
            find_containing_range(self.young_ranges, word).filter(|_| !live_bitmap.is_set(word))
        else {
            let old_object = heap_memory.find_old_object_bounded(word, may_walk)?;
            return (!self.may_have_dangling_references(old_object)).then_some(old_object);
        };
        // The allocation fast path records no object starts. So the walk begins at the start of the TLAB or the hole, or
        // at a start that an earlier walk has recorded.
        if !live_bitmap.is_set(young_range.start) {
            heap_memory.start_bitmap.set_bit(young_range.start);
        }
        let walk_start = if is_in_range(&heap_memory.large_object_range, word) {
            young_range.start
        } else {
            live_bitmap.find_previous_boundary(&heap_memory.start_bitmap, word)
        };
        debug_assert!(young_range.start <= walk_start && walk_start <= word);
        let walk_bytes = heap_memory.get_bitmap_coverage(walk_start..word).len();
        if !may_walk(walk_bytes) {
            return None;
        }
        let object = heap_memory.walk_to_object(walk_start, word);
        (!is_filler(object)).then_some(object)
    }

    /// Whether the old `object` is dead, and may refer to an object that has been evacuated.
    #[inline]
    fn may_have_dangling_references(&self, object: Object) -> bool {
        let heap_memory = self.heap_memory;
        if !heap_memory.has_evacuated.load(Relaxed) {
            return false;
        }
        // In a block that is selected for evacuation, an object's first mark bit is in the collection set
        // instead of the mark bitmap, so its last word is tested. An object of only a header refers to
        // nothing. A filler is rejected at any size, because it may be the remainder of an evacuated object.
        let object_range = heap_memory.shapes.get_object_range(object);
        let last_word = heap_memory.get_bitmap_coverage(object_range.clone()).end - WORD_BYTES;
        !heap_memory.get_mark_bitmap().is_set(last_word)
            && (is_filler(object) || object_range.len() > HEADER_BYTES)
    }
}

/// Conservative heap scanning: any word that points into an object retains it (Boehm and Weiser 1988).
/// Numbers are stored without a barrier, so the marker may miss one, which is harmless.
impl ObjectScanner for ObjectFinder<'_> {
    const SCANS_EVERY_WORD: bool = true;

    #[inline(always)]
    fn resolve_reference(self, word: usize) -> usize {
        self.find_object(word).map_or(0, |object| object.0)
    }
}
