//! Maps of the heap's memory. Each space is divided into equal *cells*, which are consecutive by address.

use crate::events::{CollectionKind, CollectionReason};
use serde::Serialize;

/// The heap before and after one collection.
#[derive(Clone, Debug, Serialize)]
pub struct MappedCollection {
    /// The number of earlier collections.
    pub index: usize,
    /// The kind of collection.
    pub kind: CollectionKind,
    /// Why the policy chose it.
    pub reason: CollectionReason,
    /// The *allocation clock*: the bytes that the program had allocated.
    pub allocated_bytes: u64,
    /// The bytes that were copied or compacted.
    pub moved_bytes: usize,
    /// The bytes that became old.
    pub promoted_bytes: usize,
    /// The heap when the world had stopped.
    pub before: HeapMap,
    /// The heap before memory was prepared for new objects.
    pub after: HeapMap,
}

/// The heap at one moment.
#[derive(Clone, Debug, Serialize)]
pub struct HeapMap {
    /// The size of all objects that had not been freed, and of the unused memory that allocators had taken.
    pub used_bytes: usize,
    /// The spaces that had any memory.
    pub spaces: Vec<SpaceMap>,
}

/// One space. Each list of percentages has one entry for each cell, which is rounded up. The other lists hold the
/// indices of cells, in ascending order.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SpaceMap {
    /// The space's name.
    pub name: &'static str,
    /// The size of the space's memory.
    pub size_bytes: usize,
    /// The size of a cell: a power of two, and at least one card.
    pub cell_bytes: usize,
    /// The memory of old objects.
    pub old_percents: Vec<u8>,
    /// The part of that which a marking cycle had marked.
    pub marked_percents: Vec<u8>,
    /// The memory of all other objects, with the unused parts of TLABs.
    pub young_percents: Vec<u8>,
    /// The free memory in blocks that hold old objects.
    pub hole_percents: Vec<u8>,
    /// The cells that have a dirty card with an old object on it.
    pub dirty_cells: Vec<usize>,
    /// The number of those cards.
    pub dirty_card_count: usize,
    /// The cells of each thread's current TLAB.
    pub tlab_cells: Vec<usize>,
    /// The cells with an object that an ambiguous root points into, or with a block that cannot be evacuated.
    pub pinned_cells: Vec<usize>,
    /// The cells with a block that is selected for evacuation.
    pub candidate_cells: Vec<usize>,
    /// The cells with a block that this collection has evacuated.
    pub evacuated_cells: Vec<usize>,
}
