//! Initialization of a new instance, in the specification's order: globals, tables, then segments.

use crate::vm::error::Result;
use crate::vm::instance::InstanceData;
use crate::vm::threads::mutator::MutatorThread;
use std::sync::atomic::Ordering::Relaxed;
use stillpoint_jit::abi::ValueBits;
use stillpoint_jit::module::SegmentMode;

/// Converts the value of a segment's offset expression, which is an `i64` if `is_64` and otherwise an `i32`.
fn decode_offset(bits: ValueBits, is_64: bool) -> u64 {
    if is_64 { bits as u64 } else { u64::from(bits as u32) }
}

impl InstanceData {
    /// Evaluates the initializers and copies the active segments. `thread` must be running.
    pub fn run_initializers(&self, thread: &MutatorThread) -> Result<()> {
        debug_assert!(thread.status.is_running());
        self.initialize_globals(thread)?;
        self.initialize_class_table(thread);
        self.initialize_tables(thread)?;
        self.evaluate_element_segments(thread)?;
        self.copy_active_element_segments(thread)?;
        self.copy_active_data_segments(thread)
    }

    fn initialize_globals(&self, thread: &MutatorThread) -> Result<()> {
        let module = &self.module.decoded;
        // A module with thousands of reference globals keeps them in a heap array instead of in roots.
        if let Some(heap_globals) = &module.heap_globals {
            self.heap_globals.allocate_array(thread, heap_globals.array_type, heap_globals.length.into())?;
        }
        for ((_, initializer), global_index) in module.globals.iter().zip(0..) {
            let Some(expression) = initializer else { continue };
            let value = self.evaluate_const_expression(thread, expression)?;
            // SAFETY: the thread is running, and validation has checked the expression's type.
            unsafe { self.write_global(thread, global_index, value) };
        }
        Ok(())
    }

    fn initialize_tables(&self, thread: &MutatorThread) -> Result<()> {
        for ((ty, initializer), table) in self.module.decoded.tables.iter().zip(&self.tables) {
            let Some(expression) = initializer else { continue };
            let value = self.evaluate_const_expression(thread, expression)?;
            // A new table is empty, so growing it creates its initial elements.
            // SAFETY: the thread is running, and validation has checked the expression's type.
            unsafe { table.grow(thread, ty.limits.minimum, value as usize)? };
        }
        Ok(())
    }

    fn evaluate_element_segments(&self, thread: &MutatorThread) -> Result<()> {
        for (segment, elements) in self.module.decoded.element_segments.iter().zip(&self.element_segments) {
            if matches!(segment.mode, SegmentMode::Declared) || segment.items.is_empty() {
                continue;
            }
            elements.allocate_array(thread, segment.array_type, segment.items.len() as u64)?;
            for (expression, item_index) in segment.items.iter().zip(0..) {
                let value = self.evaluate_const_expression(thread, expression)?;
                // The array is read after the evaluation, which may have moved it.
                let (array, index) = elements.get_checked_range(item_index, 1)?;
                // SAFETY: validation has checked the expression's type, and the array is in the heap.
                unsafe { thread.write_member(array, index, value) };
            }
        }
        Ok(())
    }

    /// Copies each active element segment to its table, and drops the segment.
    fn copy_active_element_segments(&self, thread: &MutatorThread) -> Result<()> {
        for (segment, elements) in self.module.decoded.element_segments.iter().zip(&self.element_segments) {
            let SegmentMode::Active(table_index, offset_expression) = &segment.mode else { continue };
            let table = &self.tables[*table_index as usize];
            let count = elements.get_size();
            let offset_bits = self.evaluate_const_expression(thread, offset_expression)?;
            let offset = decode_offset(offset_bits, table.get_current_type().limits.is_64_bit);
            let destination = table.elements.get_checked_range(offset, count)?;
            // An empty segment has no array.
            if let Ok(source) = elements.get_checked_range(0, count) {
                let mutator = &thread.context.mutator;
                // SAFETY: both ranges have been checked, and validation has matched the element types.
                unsafe { thread.get_heap().copy_array(thread, mutator, destination, source, count as usize) };
            }
            // A size of zero marks the segment as dropped.
            elements.0.size.store(0, Relaxed);
        }
        Ok(())
    }

    /// Copies each active data segment to its memory, and drops the segment.
    fn copy_active_data_segments(&self, thread: &MutatorThread) -> Result<()> {
        let module = &self.module.decoded;
        for (segment_index, (mode, byte_range)) in module.data_segments.iter().enumerate() {
            let SegmentMode::Active(memory_index, offset_expression) = mode else { continue };
            let memory = &self.memories[*memory_index as usize];
            let offset_bits = self.evaluate_const_expression(thread, offset_expression)?;
            let offset = decode_offset(offset_bits, memory.get_current_limits().is_64_bit);
            let _safe_region = thread.enter_safe_region();
            memory.write_bytes(offset, &module.bytes[byte_range.clone()])?;
            self.drop_data_segment(segment_index);
        }
        Ok(())
    }
}
