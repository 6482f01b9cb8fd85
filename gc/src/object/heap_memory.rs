//! The heap's address range and its side tables: all the heap state that can be read without a lock.
//!
//! ```text
//! | contiguous spaces | large objects | blocks |
//! ```
//!
//! The first region holds two semispaces, or one space that is compacted by sliding. The other two regions
//! are the mature space. A young generation also lies in the mature space, where an object is *old* once its
//! live bits are set.
//!
//! The *live* bitmap holds the old objects that have not been found dead, and the *mark* bitmap those that
//! the current marking has reached. Both cover all of an object, not only its start. Free memory is therefore
//! a range of clear bits, and sweeping never touches an object. A large object has only its first bit set, so
//! that marking it takes constant time.

use super::{CollectorObserver, ShapeTable, SideMetadata};
use crate::memory::{
    AddressRange, BLOCK_BYTES, CARD_BYTES, CardTable, HUGE_PAGE_BYTES, HeapBitmap, OBJECT_ALIGNMENT,
    Reservation, ReservationPurpose, WORD_BYTES, is_in_range, is_subrange, iter_block_parts,
};
use crate::stats::{SharedCounter, WorkTotals};
use std::hint::select_unpredictable;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// A bitmap gets huge pages only for its part that covers the block region beyond this offset, so that small
/// heaps stay small.
const BITMAP_HUGE_PAGE_THRESHOLD_BYTES: usize = 64 << 20;

/// The address space that a plan needs for each region.
#[derive(Default)]
pub(crate) struct RegionSizes {
    pub contiguous_bytes: usize,
    pub block_bytes: usize,
    pub large_object_bytes: usize,
}

pub(crate) struct HeapMemory {
    /// It is dropped before `reservation`, so that a later heap at that address finds its table's address free.
    pub cards: CardTable,
    pub reservation: Reservation,
    /// The heap limit: the maximum total size of the objects and the holes between them.
    pub limit_bytes: usize,
    pub heap_range: AddressRange,
    pub contiguous_range: AddressRange,
    pub block_range: AddressRange,
    pub large_object_range: AddressRange,
    /// The union of `large_object_range` and `block_range`.
    pub mature_range: AddressRange,
    pub shapes: ShapeTable,
    /// The starts of some objects, at least one for each TLAB. The other starts are found by walking forward
    /// from these. Bits in free memory are meaningless.
    pub start_bitmap: HeapBitmap,
    /// The young objects that have survived one collection without being moved or promoted.
    pub aged_bitmap: HeapBitmap,
    live_and_mark_bitmaps: [HeapBitmap; 2],
    /// The index of the live bitmap in `live_and_mark_bitmaps`. Relaxed: it changes only while the world is
    /// stopped.
    live_bitmap_index: AtomicUsize,
    /// Whether the current cycle has finished marking and has begun to evacuate objects. White objects are
    /// then dead, and the references in them may dangle. Relaxed: it changes only while the world is stopped.
    pub has_evacuated: AtomicBool,
    /// For each block-sized (32 KiB) range, the address of a *spanning object*: one that is longer than a
    /// block and covers the range's first word. An entry is never cleared, so it may be stale.
    pub(super) spanning_object_table: Reservation,
    /// A plan's own side tables, such as reference counts. The plan sets this before any memory is committed.
    pub side_metadata: OnceLock<Arc<dyn SideMetadata>>,
    pub work: WorkTotals<SharedCounter>,
    /// Set at startup if a replay is recorded.
    pub observer: OnceLock<Arc<dyn CollectorObserver>>,
}

impl HeapMemory {
    /// If `is_deterministic`, the low halves of the heap's addresses are the same in every run. A stack word may consist
    /// of a 32-bit number and the high half of a stale reference.
    pub fn new(region_sizes: RegionSizes, limit_bytes: usize, is_deterministic: bool) -> io::Result<Self> {
        let contiguous_bytes = region_sizes.contiguous_bytes.next_multiple_of(HUGE_PAGE_BYTES);
        let large_object_bytes = region_sizes.large_object_bytes.next_multiple_of(HUGE_PAGE_BYTES);
        let block_bytes = region_sizes.block_bytes.next_multiple_of(HUGE_PAGE_BYTES);
        let total_bytes = contiguous_bytes + large_object_bytes + block_bytes;
        let alignment = if is_deterministic { 1 << u32::BITS } else { HUGE_PAGE_BYTES };
        let (reservation, heap_base) =
            Reservation::new_above_4_gib(total_bytes, alignment, ReservationPurpose::HEAP)?;

        let contiguous_range = heap_base..heap_base + contiguous_bytes;
        let large_object_range = contiguous_range.end..contiguous_range.end + large_object_bytes;
        let block_range = large_object_range.end..large_object_range.end + block_bytes;
        let heap_range = heap_base..block_range.end;
        reservation.prefer_huge_pages(heap_range.clone());

        let create_dense_bitmap = || -> io::Result<HeapBitmap> {
            let bitmap = HeapBitmap::new(&heap_range)?;
            let huge_page_start = block_range.end.min(block_range.start + BITMAP_HUGE_PAGE_THRESHOLD_BYTES);
            bitmap.prefer_huge_pages(&(huge_page_start..block_range.end));
            Ok(bitmap)
        };
        let spanning_table_bytes = (heap_range.len() / BLOCK_BYTES + 1) * WORD_BYTES;
        Ok(Self {
            shapes: ShapeTable::new()?,
            cards: CardTable::new(&heap_range)?,
            start_bitmap: create_dense_bitmap()?,
            aged_bitmap: HeapBitmap::new(&heap_range)?,
            live_and_mark_bitmaps: [create_dense_bitmap()?, create_dense_bitmap()?],
            live_bitmap_index: AtomicUsize::new(0),
            has_evacuated: AtomicBool::new(false),
            spanning_object_table: Reservation::new_readable(spanning_table_bytes, ReservationPurpose::HEAP)?,
            side_metadata: OnceLock::new(),
            observer: OnceLock::new(),
            work: WorkTotals::default(),
            mature_range: large_object_range.start..block_range.end,
            limit_bytes,
            reservation,
            heap_range,
            contiguous_range,
            block_range,
            large_object_range,
        })
    }

    /// Returns the bitmap of the objects that are old and have not been found dead.
    #[inline]
    pub fn get_live_bitmap(&self) -> &HeapBitmap {
        &self.live_and_mark_bitmaps[self.live_bitmap_index.load(Relaxed) & 1]
    }

    /// Returns the bitmap that the marker writes.
    #[inline]
    pub fn get_mark_bitmap(&self) -> &HeapBitmap {
        &self.live_and_mark_bitmaps[!self.live_bitmap_index.load(Relaxed) & 1]
    }

    /// Makes the marked objects the live ones. The world must be stopped. Sweeping then clears the new mark
    /// bitmap.
    pub fn swap_live_and_mark_bitmaps(&self) {
        self.live_bitmap_index.fetch_xor(1, Relaxed);
    }

    /// Returns the part of `object_range` that the live and mark bitmaps cover.
    #[inline(always)]
    pub fn get_bitmap_coverage(&self, object_range: AddressRange) -> AddressRange {
        if is_in_range(&self.large_object_range, object_range.start) {
            object_range.start..object_range.start + OBJECT_ALIGNMENT
        } else {
            object_range
        }
    }

    /// Whether `address` is the start of an old object, or lies inside a small old object.
    #[inline]
    pub fn is_old(&self, address: usize) -> bool {
        is_in_range(&self.mature_range, address) && self.get_live_bitmap().is_set(address)
    }

    /// Cleans the cards that lie entirely within `range` and hold no old object. They are kept dirty while their objects are
    /// young, so that the barrier skips them. The world must be stopped.
    pub fn clean_young_cards(&self, range: &AddressRange) {
        let clean_state = 0;
        let live_bitmap = self.get_live_bitmap();
        for (block, part) in iter_block_parts(range) {
            if live_bitmap.is_clear(&block) {
                self.cards.set_young_cards(&part, clean_state);
            } else if part.len() >= CARD_BYTES {
                let cards = part.start.next_multiple_of(CARD_BYTES)..part.end & !(CARD_BYTES - 1);
                for (card, word) in self.cards.get_entries(&cards).iter().zip(live_bitmap.get_words(&cards)) {
                    card.store(
                        select_unpredictable(word.load(Relaxed) == 0, clean_state, card.load(Relaxed)),
                        Relaxed,
                    );
                }
            }
        }
    }

    /// Notifies the side metadata that `objects`, a range of whole objects, is about to become old.
    #[inline]
    pub fn notify_promotion(&self, objects: &AddressRange) {
        debug_assert!(is_subrange(&self.heap_range, objects));
        if let Some(side_metadata) = self.side_metadata.get()
            && !objects.is_empty()
        {
            side_metadata.on_promotion(objects);
        }
    }

    /// Returns the *dense* bitmaps: those that are written throughout the heap, so are worth huge pages and
    /// prefaulting.
    fn get_dense_bitmaps(&self) -> [&HeapBitmap; 3] {
        [&self.start_bitmap, &self.live_and_mark_bitmaps[0], &self.live_and_mark_bitmaps[1]]
    }

    /// Makes `range` of the heap writable, together with its part of each side table.
    pub fn commit_range(&self, range: AddressRange) -> io::Result<()> {
        debug_assert!(is_subrange(&self.heap_range, &range));
        for bitmap in self.get_dense_bitmaps() {
            bitmap.commit_range(&range)?;
        }
        self.aged_bitmap.commit_range(&range)?;
        self.cards.commit_range(&range)?;
        if let Some(side_metadata) = self.side_metadata.get() {
            side_metadata.commit_range(&range)?;
        }
        let table_start = self.spanning_object_table.get_address_range().start;
        let get_entry_address =
            |address| table_start + (address - self.heap_range.start) / BLOCK_BYTES * WORD_BYTES;
        self.spanning_object_table
            .commit_range(get_entry_address(range.start)..get_entry_address(range.end))?;
        self.reservation.commit_range(range)
    }

    /// Faults in the pages of `range`, and those of its part of the dense bitmaps.
    pub(super) fn prefault_range(&self, range: AddressRange) {
        debug_assert!(is_subrange(&self.heap_range, &range));
        for bitmap in self.get_dense_bitmaps() {
            bitmap.prefault_range(&range);
        }
        self.reservation.prefault_range(range);
    }
}
