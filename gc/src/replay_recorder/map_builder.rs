//! Builds a heap map from the bitmaps and the card table, one card at a time. It reads no small object.

use super::StoppedHeap;
use crate::memory::card::{DIRTY_FOR_ALL, DIRTY_FOR_YOUNG};
use crate::memory::{
    AddressRange, BLOCK_BYTES, CARD_BYTES, OBJECT_ALIGNMENT, coalesce_ranges, find_containing_range,
    get_word_mask, subtract_ranges,
};
use crate::mutator::{FrameSelection, StackScan};
use crate::object::Object;
use crate::replay::{HeapMap, SpaceMap};
use crate::space::Space;

/// The cells of all spaces together, and the least that a space may have however small its share of the memory.
const MAX_CELL_COUNT: usize = 1536;
const MIN_SPACE_CELL_COUNT: usize = 256;

/// Address ranges that are read as a bitmap, in ascending order of address.
struct RangeCursor<'a>(&'a [AddressRange]);

impl RangeCursor<'_> {
    /// Returns one bit for each word of the card at `card_start`, which is set if a range contains the word.
    fn get_card_mask(&mut self, card_start: usize) -> u64 {
        while self.0.first().is_some_and(|range| range.end <= card_start) {
            self.0 = &self.0[1..];
        }
        let overlapping_ranges = self.0.iter().take_while(|range| range.start < card_start + CARD_BYTES);
        overlapping_ranges
            .filter(|range| !range.is_empty())
            .fold(0, |mask, range| mask | get_word_mask(card_start, range))
    }
}

/// What the bitmaps do not show. Each list is in address order.
struct MappedRanges {
    /// The bitmaps have only the first bit of a large object.
    old_large_objects: Vec<AddressRange>,
    marked_large_objects: Vec<AddressRange>,
    tlabs: Vec<AddressRange>,
    pinned: Vec<AddressRange>,
    candidates: Vec<AddressRange>,
    evacuated: Vec<AddressRange>,
}

impl MappedRanges {
    fn new(heap: &StoppedHeap, tlab_ranges: &[AddressRange], evacuated_blocks: &[AddressRange]) -> Self {
        let heap_memory = heap.heap_memory;
        let large_object_spaces =
            heap.spaces.iter().filter(|space| space.range == heap_memory.large_object_range);
        let is_live = true;
        let old_large_objects: Vec<_> = large_object_spaces
            .flat_map(|space| heap_memory.get_live_bitmap().iter_ranges(space.get_used_range(), is_live))
            .map(|first_word| heap_memory.shapes.get_object_range(Object(first_word.start)))
            .collect();
        let is_marked = |extent: &&AddressRange| heap_memory.get_mark_bitmap().is_set(extent.start);
        let candidates = heap.marking_cycle.map_or_default(|cycle| cycle.collection_set.get_candidates());
        let pinned_blocks = candidates.iter().filter(|candidate| candidate.metadata.is_pinned());
        let pinned_ranges = pinned_blocks.map(|candidate| candidate.block_range.clone());
        Self {
            marked_large_objects: old_large_objects.iter().filter(is_marked).cloned().collect(),
            tlabs: coalesce_ranges(tlab_ranges.to_vec()),
            pinned: coalesce_ranges(
                pinned_ranges.chain(list_pinned_words(heap, &old_large_objects)).collect(),
            ),
            candidates: coalesce_ranges(candidates.iter().map(|block| block.block_range.clone()).collect()),
            evacuated: coalesce_ranges(evacuated_blocks.to_vec()),
            old_large_objects,
        }
    }
}

/// Returns the words of objects that ambiguous roots point at.
fn list_pinned_words(heap: &StoppedHeap, old_large_objects: &[AddressRange]) -> Vec<AddressRange> {
    if heap.stack_scan != Some(StackScan::Ambiguous) {
        return Vec::new();
    }
    let roots = heap.stopped_world.collect_roots(StackScan::Ambiguous, Some(FrameSelection::All));
    let is_in_object = |&address: &usize| {
        heap.heap_memory.is_old(address)
            || find_containing_range(&heap.young_ranges, address).is_some()
            || find_containing_range(old_large_objects, address).is_some()
    };
    let addresses = roots.ambiguous.iter().map(|root| root.word & !(OBJECT_ALIGNMENT - 1));
    addresses.filter(is_in_object).map(|address| address..address + OBJECT_ALIGNMENT).collect()
}

/// Maps the space `name`, whose memory is `ranges`, in at most `max_cell_count` cells.
fn build_space_map(
    heap: &StoppedHeap,
    mapped_ranges: &MappedRanges,
    name: &'static str,
    ranges: &[AddressRange],
    max_cell_count: usize,
) -> SpaceMap {
    let heap_memory = heap.heap_memory;
    let size_bytes: usize = ranges.iter().map(AddressRange::len).sum();
    let cell_bytes = size_bytes.div_ceil(max_cell_count).next_power_of_two().max(CARD_BYTES);
    let mut map = SpaceMap { name, size_bytes, cell_bytes, ..SpaceMap::default() };
    let is_marking = heap.marking_cycle.is_some();
    let consumer_mask = if is_marking { DIRTY_FOR_ALL } else { DIRTY_FOR_YOUNG };
    let mut young = RangeCursor(&heap.young_ranges);
    let mut old_large_objects = RangeCursor(&mapped_ranges.old_large_objects);
    let mut marked_large_objects = RangeCursor(&mapped_ranges.marked_large_objects);
    let mut flagged_cells = [
        (RangeCursor(&mapped_ranges.tlabs), &mut map.tlab_cells),
        (RangeCursor(&mapped_ranges.pinned), &mut map.pinned_cells),
        (RangeCursor(&mapped_ranges.candidates), &mut map.candidate_cells),
        (RangeCursor(&mapped_ranges.evacuated), &mut map.evacuated_cells),
    ];
    let add_cell =
        |cells: &mut Vec<usize>, index| cells.extend((cells.last() != Some(&index)).then_some(index));

    // The old, marked, young and hole words of each cell.
    let mut word_counts = vec![[0; 4]; size_bytes.div_ceil(cell_bytes)];
    let mut block_has_old_objects = false;
    let card_starts = ranges.iter().flat_map(|range| range.clone().step_by(CARD_BYTES));
    for (card_index, card_start) in card_starts.enumerate() {
        let cell_index = card_index * CARD_BYTES / cell_bytes;
        if card_start.is_multiple_of(BLOCK_BYTES) {
            block_has_old_objects = heap_memory.block_range.contains(&card_start)
                && !heap_memory.get_live_bitmap().is_clear(&(card_start..card_start + BLOCK_BYTES));
        }
        let old_mask =
            heap_memory.get_live_bitmap().load_word(card_start) | old_large_objects.get_card_mask(card_start);
        let marked_mask = heap_memory.get_mark_bitmap().load_word(card_start)
            | marked_large_objects.get_card_mask(card_start);
        let young_mask = young.get_card_mask(card_start) & !old_mask;
        let masks = [
            old_mask,
            if is_marking { marked_mask & old_mask } else { 0 },
            young_mask,
            if block_has_old_objects { !(old_mask | young_mask) } else { 0 },
        ];
        for (word_count, mask) in word_counts[cell_index].iter_mut().zip(masks) {
            *word_count += mask.count_ones() as usize;
        }
        if old_mask != 0 && heap_memory.cards.get_card(card_start).get_dirty_mask() & consumer_mask != 0 {
            map.dirty_card_count += 1;
            add_cell(&mut map.dirty_cells, cell_index);
        }
        for (cursor, cells) in &mut flagged_cells {
            if cursor.get_card_mask(card_start) != 0 {
                add_cell(cells, cell_index);
            }
        }
    }

    let to_percent = |word_count: usize| (100 * word_count * OBJECT_ALIGNMENT).div_ceil(cell_bytes) as u8;
    [map.old_percents, map.marked_percents, map.young_percents, map.hole_percents] =
        std::array::from_fn(|index| word_counts.iter().map(|counts| to_percent(counts[index])).collect());
    map
}

pub(super) fn build_heap_map(
    heap: &StoppedHeap,
    tlab_ranges: &[AddressRange],
    evacuated_blocks: &[AddressRange],
) -> HeapMap {
    let mapped_ranges = MappedRanges::new(heap, tlab_ranges, evacuated_blocks);
    let list_ranges = |(index, space): (usize, &Space)| {
        let earlier_ranges = heap.spaces[..index].iter().map(|earlier| earlier.range.clone()).collect();
        subtract_ranges(&[space.get_used_range()], &coalesce_ranges(earlier_ranges))
    };
    let space_ranges: Vec<_> = heap.spaces.iter().enumerate().map(list_ranges).collect();
    let get_size_bytes = |ranges: &[AddressRange]| ranges.iter().map(AddressRange::len).sum::<usize>();
    let total_bytes = get_size_bytes(&space_ranges.concat());
    let nonempty_spaces =
        heap.spaces.iter().zip(&space_ranges).filter(|(_, ranges)| get_size_bytes(ranges) > 0);
    let spaces = nonempty_spaces.map(|(space, ranges)| {
        let max_cell_count =
            (MAX_CELL_COUNT * get_size_bytes(ranges) / total_bytes).max(MIN_SPACE_CELL_COUNT);
        build_space_map(heap, &mapped_ranges, space.name, ranges, max_cell_count)
    });
    HeapMap { used_bytes: heap.used_bytes, spaces: spaces.collect() }
}
