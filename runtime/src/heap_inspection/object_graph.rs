//! The graph of live objects and their references. Nodes are numbered in the order in which a heap walk finds
//! them.

use super::HeapVisitor;
use rustc_hash::FxHashMap;
use std::ops::Range;
use stillpoint_gc::{OBJECT_ALIGNMENT, Object};
use stillpoint_jit::TypeRegistry;
use stillpoint_jit::types::TypeId;

/// The *address index* maps an object's address to its node ID. It divides the heap into chunks of this size,
/// and has a table of node IDs for each.
const CHUNK_BYTES: usize = 32 << 10;

/// A graph in compressed sparse row form. Node 0 is synthetic, and its successors are the roots.
pub(crate) struct ObjectGraph {
    /// The type of each node. Node 0 is no object, so its entry is a placeholder.
    pub node_types: Vec<TypeId>,
    /// The size of each node's object, in units of [`OBJECT_ALIGNMENT`].
    pub node_sizes: Vec<u32>,
    /// The index in `edge_targets` at which each node's edges end.
    edge_range_ends: Vec<usize>,
    pub edge_targets: Vec<u32>,
    /// The offset of each edge's reference within its object, in units of [`OBJECT_ALIGNMENT`].
    pub edge_offsets: Vec<u32>,
    /// The successors of node 0.
    pub root_nodes: Vec<u32>,
    /// The address index, which exists only during the walk. An object that has not been reached has ID 0.
    node_ids_by_chunk: FxHashMap<usize, Box<[u32; CHUNK_BYTES / OBJECT_ALIGNMENT]>>,
    node_count: u32,
}

/// Returns the chunk of `object` in the address index, and its slot within that chunk.
#[inline]
fn locate_in_address_index(object: Object) -> (usize, usize) {
    let address = object.to_address();
    (address / CHUNK_BYTES, address % CHUNK_BYTES / OBJECT_ALIGNMENT)
}

impl Default for ObjectGraph {
    fn default() -> Self {
        Self {
            node_types: vec![TypeRegistry::HOST_DATA],
            node_sizes: vec![0],
            edge_range_ends: vec![0],
            edge_targets: Vec::new(),
            edge_offsets: Vec::new(),
            root_nodes: Vec::new(),
            node_ids_by_chunk: FxHashMap::default(),
            node_count: 1,
        }
    }
}

impl HeapVisitor for ObjectGraph {
    const IS_MEMORY_BOUNDED: bool = false;

    #[inline]
    fn visit_reference(&mut self, offset: Option<usize>, object: Object) -> bool {
        let (chunk_index, slot_index) = locate_in_address_index(object);
        let node_ids = self.node_ids_by_chunk.entry(chunk_index).or_insert_with(|| Box::new([0; _]));
        let node_id = &mut node_ids[slot_index];
        let is_new = *node_id == 0;
        if is_new {
            *node_id = self.node_count;
            self.node_count = self.node_count.checked_add(1).expect("the heap is within `MAX_HEAP_BYTES`");
        }
        match offset {
            Some(offset) => {
                self.edge_targets.push(*node_id);
                self.edge_offsets.push((offset / OBJECT_ALIGNMENT) as u32);
            }
            None => self.root_nodes.push(*node_id),
        }
        is_new
    }

    #[inline]
    fn on_object_scanned(&mut self, ty: TypeId, bytes: usize) {
        self.node_types.push(ty);
        self.node_sizes.push((bytes / OBJECT_ALIGNMENT).try_into().unwrap_or(u32::MAX));
        self.edge_range_ends.push(self.edge_targets.len());
    }
}

impl ObjectGraph {
    /// The largest total size of objects for which 32-bit node IDs are certain to suffice.
    pub const MAX_HEAP_BYTES: usize = (u32::MAX as usize - 1) * OBJECT_ALIGNMENT;

    /// Returns whether the walk has reached `object`. The result is valid only until
    /// [`Self::clear_address_index`].
    pub fn contains(&self, object: Object) -> bool {
        let (chunk_index, slot_index) = locate_in_address_index(object);
        self.node_ids_by_chunk.get(&chunk_index).is_some_and(|node_ids| node_ids[slot_index] != 0)
    }

    pub fn clear_address_index(&mut self) {
        self.node_ids_by_chunk = FxHashMap::default();
    }

    pub fn get_node_range(&self) -> Range<u32> {
        0..self.node_count
    }

    pub fn get_node_bytes(&self, node: u32) -> u64 {
        u64::from(self.node_sizes[node as usize]) * OBJECT_ALIGNMENT as u64
    }

    /// Returns the indices of the edges of `node`, which must not be 0.
    pub fn get_edge_range(&self, node: u32) -> Range<usize> {
        debug_assert_ne!(node, 0);
        self.edge_range_ends[node as usize - 1]..self.edge_range_ends[node as usize]
    }

    pub fn get_successors(&self, node: u32) -> &[u32] {
        if node == 0 { &self.root_nodes } else { &self.edge_targets[self.get_edge_range(node)] }
    }
}
