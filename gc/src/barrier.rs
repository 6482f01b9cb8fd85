//! The write barrier, which runs before a reference is stored. This module describes the barrier's fast path
//! as data, and implements its slow path.
//!
//! A concurrent marker loses an object if a reference to it is stored in a black object, and then deleted
//! from the last gray or white object that held it. The card barrier prevents that at the store (Steele
//! 1975), the SATB barrier at the deletion (Yuasa 1990), and the hybrid barrier at both.
//!
//! The card barrier's inline test only leaves if the card is *saturated*: it has both dirty bits, as the cards of
//! young objects do. The *store filter* follows out of line, and is the inline test of the other barriers. It
//! filters out every store into a young object and, between marking cycles, every store of an old object. Under
//! reference counting, a further test finds the stores whose overwritten values must be recorded in the
//! [`FieldLog`].
//!
//! Two bitmaps give an object's state. It is old if its bit in the *live bitmap* is set, and an old object is
//! white if its bit in the *mark bitmap* is clear.

mod card_marking;
mod field_log;
mod satb;

pub use card_marking::StoreSource;
pub(crate) use field_log::{FieldLog, FieldLogReader};

use crate::config::Barrier;
use crate::memory::card::{DIRTY_FOR_ALL, DIRTY_FOR_MARKER, DIRTY_FOR_YOUNG};
use crate::memory::{AddressRange, CARD_BYTES, WORD_BYTES, is_in_range};
use crate::mutator::fast_paths::{BarrierSlowPath, StoreBarrier};
use crate::mutator::{Mutator, WorldStopped};
use crate::object::{FieldSlot, HeapMemory};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// The phase of a marking cycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MarkingPhase {
    /// Under incremental update, objects may be promoted white, so that the cycle does not retain those that
    /// die soon.
    Open,
    /// Every object is promoted black. The number of white objects can only decrease, so the cycle
    /// terminates.
    Closing,
}

/// The barrier's state. Its atomics are relaxed, because they change only while the world is stopped.
/// Compiled code reads them by address, so the barrier must not move.
pub(crate) struct WriteBarrier {
    heap_memory: Arc<HeapMemory>,
    kind: Barrier,
    has_young_generation: bool,
    pub field_log: Option<Arc<FieldLog>>,
    /// The address of the live bitmap, which identifies the old objects.
    live_bitmap_address: AtomicUsize,
    /// The address of the mark bitmap while overwritten white objects must be shaded, and otherwise 0.
    overwritten_marks_address: AtomicUsize,
    /// The address of the mark bitmap while stores of white objects must be reported to the marker, and
    /// otherwise 0.
    stored_marks_address: AtomicUsize,
    /// The dirty bits to set in a card when a reference to a young object is stored on it.
    young_dirty_mask: AtomicUsize,
    /// Whether the marking cycle has sparse blocks to evacuate. The marker must then record every field that
    /// points into them, so that the field can be updated.
    is_evacuating: AtomicBool,
}

impl WriteBarrier {
    /// If `has_young_generation`, the barrier records references from old objects to young ones.
    pub fn new(
        heap_memory: Arc<HeapMemory>,
        kind: Barrier,
        has_young_generation: bool,
        field_log: Option<FieldLog>,
    ) -> Box<Self> {
        let young_dirty_mask = if has_young_generation { DIRTY_FOR_YOUNG } else { 0 };
        Box::new(Self {
            live_bitmap_address: heap_memory.get_live_bitmap().get_table_address().into(),
            overwritten_marks_address: 0.into(),
            stored_marks_address: 0.into(),
            young_dirty_mask: usize::from(young_dirty_mask).into(),
            is_evacuating: false.into(),
            field_log: field_log.map(Arc::new),
            heap_memory,
            kind,
            has_young_generation,
        })
    }

    /// Returns the field log, unless the barrier is [`Barrier::Blind`], which logs nothing.
    #[inline]
    fn get_field_log(&self) -> Option<&FieldLog> {
        self.field_log.as_deref().filter(|_| self.kind != Barrier::Blind)
    }

    /// If there is a field log, records in it the old values of `fields` that it lacks. Returns the fields
    /// that remain because the mutator's log buffer is full.
    #[inline]
    pub fn try_log_fields(&self, mutator: &Mutator, fields: AddressRange) -> AddressRange {
        match self.get_field_log() {
            Some(field_log) if self.needs_barrier(&fields) => field_log.log_fields(mutator, fields),
            _ => 0..0,
        }
    }

    /// Gives `mutator` a new log buffer if its current one is full. Returns `true` each time that the field
    /// log has grown by about 2 MiB. The collector should then check whether a pause is needed.
    pub fn refill_log_buffer(&self, mutator: &Mutator) -> bool {
        self.get_field_log().is_some_and(|field_log| field_log.refill_buffer(mutator))
    }

    /// Describes the barrier for a compiler. Returns `None` if stores need no barrier.
    pub fn describe_fast_path(&self) -> Option<StoreBarrier> {
        let is_needed_for_marking = self.kind.uses_satb() || self.kind.uses_incremental_update();
        let is_needed_for_young = self.has_young_generation && self.kind != Barrier::None;
        if !is_needed_for_marking && !is_needed_for_young {
            return None;
        }
        Some(StoreBarrier {
            card_bias: self.heap_memory.cards.get_biased_base(),
            card_shift: CARD_BYTES.ilog2(),
            filter_base_offset: offset_of!(Mutator, store_filter.base),
            filter_bounds_offset: offset_of!(Mutator, store_filter.bounds),
            saturated_card: self.saturates_cards().then_some(DIRTY_FOR_ALL),
            saturation_countdown_offset: offset_of!(Mutator, saturation_sampler.countdown),
            // Whether or not a cycle is in progress, the store filter's bound for a card that is dirty only
            // for the marker is the *young span*: the size of the address range that holds the young objects.
            young_span_offset: offset_of!(Mutator, store_filter.bounds)
                + usize::from(DIRTY_FOR_MARKER) * WORD_BYTES,
            // Compiled code uses this mask only if there is a field log. In such a heap, only the cards of
            // young objects have this bit.
            young_card_mask: DIRTY_FOR_MARKER,
            slow_path: self.describe_slow_path(),
        })
    }

    fn describe_slow_path(&self) -> BarrierSlowPath {
        let get_address = |cell: &AtomicUsize| cell.as_ptr() as usize;
        // A slot in a block is young if its live bit is clear, and the blocks come last in the heap. With a
        // single generation, no slot counts as young.
        let young_slots_start = if self.has_young_generation {
            self.heap_memory.block_range.start
        } else {
            self.heap_memory.heap_range.end
        };
        BarrierSlowPath {
            heap_range: self.heap_memory.heap_range.clone(),
            live_bitmap_cell: get_address(&self.live_bitmap_address),
            overwritten_marks_cell: self
                .kind
                .uses_satb()
                .then(|| get_address(&self.overwritten_marks_address)),
            stored_marks_cell: get_address(&self.stored_marks_address),
            logged_bitmap_cell: self.get_field_log().map(|field_log| get_address(&field_log.bitmap_bias)),
            young_dirty_mask_cell: get_address(&self.young_dirty_mask),
            young_slots_start,
            function: Self::run_slow_path,
            barrier_address: &raw const *self as usize,
        }
    }

    /// Updates the barrier and every mutator's store filter for the collector's state at the end of a pause.
    /// `young_range` contains every object that the next young collection will trace. `phase` is `None`
    /// between marking cycles.
    pub fn update_after_pause(
        &self,
        stopped_world: &WorldStopped,
        young_range: &AddressRange,
        phase: Option<MarkingPhase>,
        is_evacuating: bool,
    ) {
        let is_marking = phase.is_some();
        let marks_address =
            if is_marking { self.heap_memory.get_mark_bitmap().get_table_address() } else { 0 };
        let reports_stored_values =
            self.kind.uses_incremental_update() || self.kind == Barrier::Hybrid || is_evacuating;

        let mut young_dirty_mask = 0;
        if !young_range.is_empty() {
            young_dirty_mask |= DIRTY_FOR_YOUNG;
        }
        // While the cycle is open, a young object may be promoted white, so the marker must know of each
        // field in which it is stored. Dirtying the card for the marker also filters out all further stores
        // to that card. With a single generation this is unnecessary, because new objects always become
        // black.
        if self.has_young_generation
            && self.kind.uses_incremental_update()
            && phase == Some(MarkingPhase::Open)
        {
            young_dirty_mask |= DIRTY_FOR_MARKER;
        }

        self.live_bitmap_address.store(self.heap_memory.get_live_bitmap().get_table_address(), Relaxed);
        self.overwritten_marks_address.store(if self.kind.uses_satb() { marks_address } else { 0 }, Relaxed);
        self.stored_marks_address.store(if reports_stored_values { marks_address } else { 0 }, Relaxed);
        self.young_dirty_mask.store(young_dirty_mask.into(), Relaxed);
        self.is_evacuating.store(is_evacuating, Relaxed);
        for mutator in stopped_world.mutators {
            mutator.store_filter.update_bounds(young_range, is_marking);
            mutator.saturation_sampler.reset_budget(stopped_world.mutators.len());
        }
        self.heap_memory.cards.set_marker_bits_unused(!is_marking);
    }

    /// Whether `reference` points to an old object that is not marked.
    #[inline]
    fn is_white(&self, reference: usize) -> bool {
        is_in_range(&self.heap_memory.mature_range, reference)
            && !self.heap_memory.get_mark_bitmap().is_set(reference)
            && self.heap_memory.get_live_bitmap().is_set(reference)
    }

    /// Whether the field at `address` belongs to an old object. Every field of a large object counts as old.
    #[inline]
    fn is_old_field(&self, address: usize) -> bool {
        is_in_range(&self.heap_memory.large_object_range, address) || self.heap_memory.is_old(address)
    }

    /// Whether stores to `fields`, which belong to one object, need the barrier.
    ///
    /// A young object needs none: it is scanned entirely if it survives, and its card may also hold old
    /// objects. With a single generation every object needs it, because another thread may concurrently be
    /// making the object old by setting its live bits.
    #[inline]
    fn needs_barrier(&self, fields: &AddressRange) -> bool {
        !fields.is_empty() && (!self.has_young_generation || self.is_old_field(fields.start))
    }

    /// Implements [`BarrierSlowPath::function`]. Returns `false` if it must be retried, because the mutator's
    /// log buffer or SATB queue is full.
    ///
    /// # Safety
    /// `barrier_address` must come from [`Self::describe_fast_path`] of a barrier that still exists,
    /// `field_address` must be a field in that barrier's heap, and `value` must be a reference.
    unsafe extern "C" fn run_slow_path(
        barrier_address: usize,
        mutator: &Mutator,
        field_address: usize,
        value: usize,
    ) -> bool {
        // SAFETY: the caller guarantees that `barrier_address` is the address of a live barrier.
        let barrier = unsafe { &*(barrier_address as *const Self) };
        debug_assert!(field_address.is_multiple_of(WORD_BYTES));
        let field_range = field_address..field_address + WORD_BYTES;
        if barrier.saturates_cards() {
            barrier.saturate_or_record_store(mutator, field_range, value);
            return true;
        }
        if !barrier.needs_barrier(&field_range) {
            return true;
        }
        if let Some(field_log) = barrier.get_field_log() {
            let unlogged_fields = field_log.log_fields(mutator, field_range);
            if !unlogged_fields.is_empty() {
                return false;
            }
        }
        barrier.heap_memory.cards.get_card(field_address).record_store(barrier.get_dirty_mask(value));
        !barrier.is_satb_active() || barrier.try_shade_for_store(mutator, FieldSlot(field_address), value)
    }

    /// Runs `store`, which writes references to `fields`, with the barrier around it. `flush_buffers` must
    /// empty the mutator's SATB queue and call [`Self::refill_log_buffer`].
    #[inline]
    pub fn store_with_barrier(
        &self,
        mutator: &Mutator,
        fields: AddressRange,
        source: StoreSource,
        store: impl FnOnce(),
        flush_buffers: impl Fn(),
    ) {
        let mut unlogged_fields = self.try_log_fields(mutator, fields.clone());
        while !unlogged_fields.is_empty() {
            flush_buffers();
            unlogged_fields = self.try_log_fields(mutator, unlogged_fields);
        }
        if self.is_satb_active() && self.needs_barrier(&fields) {
            self.store_with_satb_barrier(mutator, &fields, store, flush_buffers);
        } else {
            store();
        }
        self.record_stores(mutator, fields, source);
    }
}
