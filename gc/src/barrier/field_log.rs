//! The part of the barrier that logs the first store to each old field in an *epoch* (Levanoni and Petrank
//! 2001). However often a field changes, its entry records the value that it held when the epoch began. The
//! reference counting collector computes its count updates from the log, and ends an epoch in a pause.
//!
//! 1. A thread reads the field, and then the field's *logged* bit.
//! 2. If the bit is clear, the thread appends the value that it read to the log, and sets the bit.
//! 3. Only then does it store to the field.
//!
//! So if a thread reads a field and then finds its bit clear, it has read the field's value at the start of
//! the epoch. Racing threads may each log the field, but all with that same value. And a thread that sees a
//! bit set also finds the entry.

use crate::memory::{AddressRange, CARD_BYTES, HeapBitmap, WORD_BYTES};
use crate::mutator::{LogBuffer, Mutator};
use crate::object::FieldSlot;
use parking_lot::Mutex;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicUsize, fence};

/// [`FieldLog::refill_buffer`] returns `true` after this many buffers (about 2 MiB), so that the collector can check
/// whether the log needs a pause.
const BUFFERS_PER_SIZE_CHECK: usize = 256;

/// The atomics are relaxed: `buffer_count` is a hint, and the others change only while the world is stopped.
pub(crate) struct FieldLog {
    /// The logged bits of the current epoch, at `current_bitmap_index`, and those of the previous epoch.
    logged_bitmaps: [HeapBitmap; 2],
    current_bitmap_index: AtomicUsize,
    /// The value that compiled code adds to a field's address divided by 64, to get the address of the byte
    /// that holds the field's logged bit.
    pub(super) bitmap_bias: AtomicUsize,
    heap_base: usize,
    /// A buffer is added here before it is filled, so that the log can be read while mutators run.
    buffers: Mutex<Vec<Arc<LogBuffer>>>,
    buffer_count: AtomicUsize,
}

impl FieldLog {
    pub fn new(heap_range: &AddressRange) -> io::Result<Self> {
        let field_log = Self {
            logged_bitmaps: [HeapBitmap::new(heap_range)?, HeapBitmap::new(heap_range)?],
            current_bitmap_index: 0.into(),
            bitmap_bias: 0.into(),
            heap_base: heap_range.start,
            buffers: Mutex::default(),
            buffer_count: 0.into(),
        };
        // This initializes `bitmap_bias`. There are no mutators yet.
        field_log.end_epoch(&[]);
        Ok(field_log)
    }

    /// Makes the logged bits for `range` of the heap writable.
    pub fn commit_range(&self, range: &AddressRange) -> io::Result<()> {
        self.logged_bitmaps.iter().try_for_each(|bitmap| bitmap.commit_range(range))
    }

    /// Returns the bitmap of the fields that need no further entry in the current epoch.
    #[inline]
    pub fn get_logged_bitmap(&self) -> &HeapBitmap {
        &self.logged_bitmaps[self.current_bitmap_index.load(Relaxed) & 1]
    }

    /// Returns the logged bitmap of the previous epoch. The reader of that epoch's entries must clear it
    /// before the current epoch ends.
    #[inline]
    pub fn get_previous_logged_bitmap(&self) -> &HeapBitmap {
        &self.logged_bitmaps[!self.current_bitmap_index.load(Relaxed) & 1]
    }

    /// Returns the value of `field` at the start of the epoch, or `None` if its bit in `logged_bitmap` is
    /// set.
    #[inline(always)]
    pub fn load_if_unlogged(logged_bitmap: &HeapBitmap, field: FieldSlot) -> Option<usize> {
        let value = field.load();
        // Pairs with the last fence in `log_fields`, and with x86's store order in compiled code.
        fence(Acquire);
        (!logged_bitmap.is_set(field.0)).then_some(value)
    }

    /// Logs `fields` in address order, until the mutator's buffer is full. Returns the fields that remain.
    #[inline]
    pub(super) fn log_fields(&self, mutator: &Mutator, fields: AddressRange) -> AddressRange {
        let logged_bitmap = self.get_logged_bitmap();
        // The first field whose logged bit is clear.
        let start = logged_bitmap.find_next_bit(fields.clone(), false);
        if start == fields.end {
            return 0..0;
        }
        // SAFETY: the pointer is null, or `buffers` keeps its target alive until `end_epoch`, which resets
        // the pointer of every attached mutator.
        let buffer = unsafe { mutator.log_buffer.load(Relaxed).as_ref() };
        let mut end = fields.end;
        for field in FieldSlot::iter_range(start..fields.end) {
            let Some(old_value) = Self::load_if_unlogged(logged_bitmap, field) else { continue };
            let is_logged = buffer.is_some_and(|buffer| buffer.push(field, old_value));
            if !is_logged {
                end = field.0;
                break;
            }
        }
        // Pairs with the fence in `FieldLogReader::begin_pass`: the entries are visible before their bits.
        fence(Release);
        logged_bitmap.set_range(&(start..end));
        // Pairs with the fence in `load_if_unlogged`: the bits are visible before the stores to the fields.
        fence(Release);
        end..fields.end
    }

    /// Gives `mutator` an empty buffer, unless its current one has free entries. Returns whether that has
    /// made the log's buffer count a multiple of [`BUFFERS_PER_SIZE_CHECK`].
    pub(super) fn refill_buffer(&self, mutator: &Mutator) -> bool {
        // SAFETY: the pointer is null, or `buffers` keeps its target alive until `end_epoch`, which resets
        // the pointer of every attached mutator.
        let current_buffer = unsafe { mutator.log_buffer.load(Relaxed).as_ref() };
        if current_buffer.is_some_and(|buffer| !buffer.is_full()) {
            return false;
        }
        let buffer = Arc::new(LogBuffer::default());
        mutator.log_buffer.store(Arc::as_ptr(&buffer).cast_mut(), Relaxed);
        self.buffers.lock().push(buffer);
        (self.buffer_count.fetch_add(1, Relaxed) + 1).is_multiple_of(BUFFERS_PER_SIZE_CHECK)
    }

    /// Returns the size of the current epoch's buffers.
    pub fn get_size_bytes(&self) -> usize {
        self.buffer_count.load(Relaxed) * size_of::<LogBuffer>()
    }

    /// Starts a new epoch, and returns a reader for the entries of the one that ends. `mutators` must be all
    /// of the heap's mutators, and must be stopped.
    pub fn end_epoch(&self, mutators: &[&Mutator]) -> FieldLogReader {
        for mutator in mutators {
            mutator.log_buffer.store(std::ptr::null_mut(), Relaxed);
        }
        self.current_bitmap_index.fetch_xor(1, Relaxed);
        // One bitmap word covers one card. This is the offset that the heap's first word would have in a
        // bitmap that began at address 0.
        let heap_base_offset = self.heap_base / CARD_BYTES * WORD_BYTES;
        let bitmap_bias = self.get_logged_bitmap().get_table_address().wrapping_sub(heap_base_offset);
        self.bitmap_bias.store(bitmap_bias, Relaxed);
        self.buffer_count.store(0, Relaxed);
        let completed_buffers = std::mem::take(&mut *self.buffers.lock());
        FieldLogReader { completed_buffers, ..FieldLogReader::default() }
    }
}

/// A buffer, and the index of its first unread entry.
type BufferPosition = (Arc<LogBuffer>, usize);

/// Reads each entry of one epoch exactly once, a buffer at a time. An epoch that is still in progress is read
/// in repeated *passes*, each of which reads the entries that have been added since the previous one.
#[derive(Default)]
pub(crate) struct FieldLogReader {
    /// The unread buffers, if the epoch has ended.
    completed_buffers: Vec<Arc<LogBuffer>>,
    /// If the epoch is in progress, the indices into the log's `buffers` that this pass has yet to read.
    unread_buffer_indices: Range<usize>,
    /// The buffers that were not full in an earlier pass, and that this pass has yet to revisit.
    partial_buffers: Vec<BufferPosition>,
    /// The buffers that were not full in this pass.
    next_pass_partial_buffers: Vec<BufferPosition>,
}

impl FieldLogReader {
    /// Begins a pass over the epoch in progress. The pass reaches the entry of every field whose logged bit
    /// the caller has seen set, unless an earlier pass has read it.
    pub fn begin_pass(&mut self, field_log: &FieldLog) {
        // Pairs with the first fence in `FieldLog::log_fields`.
        fence(Acquire);
        self.unread_buffer_indices.end = field_log.buffers.lock().len();
        self.partial_buffers.append(&mut self.next_pass_partial_buffers);
    }

    /// Visits the unread entries of one buffer, each as a field and its old value. Returns `false` if the
    /// pass has no buffer left.
    #[inline]
    pub fn read_next_buffer(&mut self, field_log: &FieldLog, visit: impl FnMut(FieldSlot, usize)) -> bool {
        let Some((buffer, start_index)) = self.take_next_buffer(field_log) else { return false };
        if let Some(resume_index) = buffer.visit_entries_from(start_index, visit) {
            self.next_pass_partial_buffers.push((buffer, resume_index));
        }
        true
    }

    #[inline]
    fn take_next_buffer(&mut self, field_log: &FieldLog) -> Option<BufferPosition> {
        if let Some(buffer) = self.completed_buffers.pop() {
            return Some((buffer, 0));
        }
        if let Some(index) = self.unread_buffer_indices.next() {
            let buffer = field_log.buffers.lock()[index].clone();
            return Some((buffer, 0));
        }
        self.partial_buffers.pop()
    }
}
