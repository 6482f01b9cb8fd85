//! The checks that two options add to a pause: `--verify` checks the heap's invariants, and `--audit`
//! measures false retention and floating garbage. They are simple traces that share no state with the
//! collectors, so a collector's bug cannot hide itself.

pub(crate) mod audit;
mod retained_types;
mod tricolor_invariants;
mod verifier;

pub(crate) use tricolor_invariants::{check_marking_is_complete, check_tricolor_invariant};
pub(crate) use verifier::{check_heap, check_object_starts};

use crate::memory::{BLOCK_BYTES, OBJECT_ALIGNMENT};
use crate::mutator::NameResolver;
use crate::object::{FieldSlot, HEADER_BYTES, HeapMemory, Object, REFERENCE_BYTES};
use rustc_hash::FxHashMap;

const BITS_PER_WORD: usize = u64::BITS as usize;

/// One bit for each address in a block at which an object can start.
type BlockBitmap = [u64; BLOCK_BYTES / OBJECT_ALIGNMENT / BITS_PER_WORD];

/// A set of objects, stored as one bitmap for each 32 KiB block that has a member, keyed by block number
/// (address divided by block size).
#[derive(Default)]
pub struct ObjectSet(FxHashMap<usize, Box<BlockBitmap>>);

impl ObjectSet {
    /// Returns the block number of `object`, the index of its word in that block's bitmap, and its bit mask.
    fn locate_bit(object: Object) -> (usize, usize, u64) {
        let bit_index = object.0 % BLOCK_BYTES / OBJECT_ALIGNMENT;
        (object.0 / BLOCK_BYTES, bit_index / BITS_PER_WORD, 1 << (bit_index % BITS_PER_WORD))
    }

    /// Adds `object`, and returns whether it was absent.
    #[inline]
    pub fn insert(&mut self, object: Object) -> bool {
        let (block_number, word_index, mask) = Self::locate_bit(object);
        let bitmap = self.0.entry(block_number).or_insert_with(|| Box::new([0; _]));
        let word = &mut bitmap[word_index];
        let was_absent = *word & mask == 0;
        *word |= mask;
        was_absent
    }

    fn contains(&self, object: Object) -> bool {
        let (block_number, word_index, mask) = Self::locate_bit(object);
        self.0.get(&block_number).is_some_and(|bitmap| bitmap[word_index] & mask != 0)
    }
}

/// Returns `Type.field` for a field of a struct, and `Type[index]` for an element of an array.
fn format_field(
    heap_memory: &HeapMemory,
    names: &dyn NameResolver,
    object: Object,
    field: FieldSlot,
) -> String {
    let tag = heap_memory.shapes.get_tag(object);
    let offset = field.0 - object.0;
    if heap_memory.shapes.is_reference_array(object) {
        format!("{}[{}]", names.get_type_name(tag), (offset - HEADER_BYTES) / REFERENCE_BYTES)
    } else {
        format!("{}.{}", names.get_type_name(tag), names.get_field_name(tag, offset))
    }
}
