//! An instance's class table, which holds the fields that are stored once for each specialized class.
//!
//! A class's row is at the offset of its shape ID from that of the module's first specialized class.

use crate::vm::instance::InstanceData;
use crate::vm::threads::mutator::MutatorThread;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use stillpoint_gc::{MIN_SHAPE_BYTES, Object, RootSlot, WORD_BYTES};
use stillpoint_jit::abi::ValueBits;
use stillpoint_jit::module::{FieldConstant, ValidatedModule};
use stillpoint_jit::types::{Field, TypeDefinition, ValType};

/// The words are zero until the instance's globals are initialized. Relaxed: they are written before any of its
/// code runs, and afterward only in pauses.
pub(crate) struct ClassTable {
    first_shape_offset: usize,
    words: Box<[AtomicU64]>,
}

fn get_shape_offset(class: &TypeDefinition) -> usize {
    class.shape.to_bits() as usize
}

impl ClassTable {
    pub fn new(module: &ValidatedModule) -> Self {
        let iter_offsets = || module.iter_specialized_classes().map(|(_, class)| get_shape_offset(class));
        let first_shape_offset = iter_offsets().next().unwrap_or(0);
        let end_offset = iter_offsets().next_back().map_or(0, |offset| offset + MIN_SHAPE_BYTES);
        let word_count = (end_offset - first_shape_offset) / WORD_BYTES;
        Self { first_shape_offset, words: (0..word_count).map(|_| AtomicU64::new(0)).collect() }
    }

    /// Returns the value that compiled code adds to a shape ID to get the address of its row.
    pub fn get_biased_address(&self) -> usize {
        self.words.as_ptr().addr().wrapping_sub(self.first_shape_offset)
    }

    fn get_word(&self, class: &TypeDefinition, field: Field) -> &AtomicU64 {
        debug_assert!(field.is_class_constant);
        &self.words[(get_shape_offset(class) - self.first_shape_offset + field.offset as usize) / WORD_BYTES]
    }

    /// Returns the value of the class constant `field` of `class`, which must be a class of the table's module.
    pub fn read_field(&self, class: &TypeDefinition, field: Field) -> u64 {
        let unused_bit_count = u8::BITS as usize * (WORD_BYTES - field.storage.get_size_bytes());
        self.get_word(class, field).load(Relaxed) & u64::MAX >> unused_bit_count
    }

    /// Iterates over the class constants of `module`, each with its word and its type.
    fn iter_entries<'a>(
        &'a self,
        module: &'a ValidatedModule,
    ) -> impl Iterator<Item = (&'a AtomicU64, ValType, FieldConstant)> {
        module.iter_specialized_classes().flat_map(move |(class, definition)| {
            let fields = definition.fields.iter().filter(|field| field.is_class_constant);
            fields.map(move |&field| {
                (
                    self.get_word(definition, field),
                    field.storage.to_unpacked_type(),
                    class.get_constant(field),
                )
            })
        })
    }

    /// Iterates over the words that may refer to heap objects.
    pub fn iter_root_slots<'a>(&'a self, module: &'a ValidatedModule) -> impl Iterator<Item = RootSlot> {
        let entries = self.iter_entries(module);
        let roots = entries
            .filter(|&(_, ty, constant)| ty.is_traced() && matches!(constant, FieldConstant::Global(_)));
        // SAFETY: the word holds a reference, and the instance that reports the root owns the table.
        roots.map(|(word, ..)| unsafe { RootSlot::from_address(word.as_ptr().addr()) })
    }
}

impl InstanceData {
    /// Fills the class table. `thread` must be running, and the globals must be initialized.
    pub(super) fn initialize_class_table(&self, thread: &MutatorThread) {
        debug_assert!(thread.status.is_running());
        for (word, _, constant) in self.class_table.iter_entries(&self.module.decoded) {
            let bits = match constant {
                FieldConstant::Bits(bits) => bits,
                FieldConstant::Function(index) => self.function_addresses[index as usize] as u64,
                FieldConstant::Global(index) => self.read_global(index) as u64,
            };
            word.store(bits, Relaxed);
        }
    }

    /// Like [`MutatorThread::read_member`], but also reads class constants. If `object` is of a specialized
    /// class, this instance must have allocated it.
    pub fn read_member(&self, thread: &MutatorThread, object: Object, index: usize) -> (ValType, ValueBits) {
        let definition = thread.get_type_definition(object);
        match definition.fields.get(index) {
            Some(&field) if field.is_class_constant => {
                (field.storage.to_unpacked_type(), self.class_table.read_field(definition, field).into())
            }
            _ => thread.read_member(object, index),
        }
    }
}
