//! A breadth-first heap walk that groups the live objects by type and by retaining path.
//!
//! Objects are in one *group* if they have the same type, and were first reached through the same field from
//! objects of one group. So the groups form a small tree, whatever the size of the heap.
//!
//! A *memory-bounded* walk reports the live types in an out-of-memory error. It scans arrays in chunks, turns
//! depth-first when its queue is long, and aborts if the queue still grows.

use super::declared_layout::DeclaredLayouts;
use super::{NamedRoots, TypeNameResolver};
use crate::diagnostics::TypeSummary;
use crate::vm::instance::InstanceData;
use crate::vm::threads::mutator::MutatorThread;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use stillpoint_gc::{HeapInspector, Object, ObjectSet};
use stillpoint_jit::types::{TypeId, TypeKind};

/// Past this depth, an object joins the first group of its type, if there is one. A recursive structure of
/// several types could otherwise create paths of unbounded length.
const MAX_PATH_LENGTH: u32 = 16;
/// Once there are this many groups, an object that would start a new one joins the first group of its type.
const MAX_GROUPS: usize = 1 << 16;
/// A memory-bounded walk scans this many bytes of an array at a time.
const ARRAY_CHUNK_BYTES: usize = 32 << 10;
/// A memory-bounded walk is depth-first while its queue is at least this long.
const DEPTH_FIRST_QUEUE_LENGTH: usize = 1 << 19;
/// A memory-bounded walk aborts when its queue is this long.
const MAX_QUEUE_LENGTH: usize = 2 * DEPTH_FIRST_QUEUE_LENGTH;

/// Records the objects that a heap walk has reached.
pub(crate) trait HeapVisitor {
    /// Whether the walk must bound its memory use. Otherwise it scans whole objects, in order of discovery.
    const IS_MEMORY_BOUNDED: bool;

    /// Records a reference to `object`, and returns whether it is the first reference to that object.
    /// `offset` is that of the reference in the object that is being scanned, or `None` for a root.
    fn visit_reference(&mut self, offset: Option<usize>, object: Object) -> bool;

    /// Called after the last reference of an object has been visited.
    fn on_object_scanned(&mut self, _ty: TypeId, _bytes: usize) {}
}

impl HeapVisitor for ObjectSet {
    const IS_MEMORY_BOUNDED: bool = true;

    #[inline]
    fn visit_reference(&mut self, _offset: Option<usize>, object: Object) -> bool {
        self.insert(object)
    }
}

/// The source of the reference through which an object was first reached.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Retainer {
    /// The index of a root's name.
    Root(u32),
    /// The index of the referring object's group, and the byte offset of the reference in that object. The
    /// offset is zero for every element of an array.
    Group(u32, u32),
}

struct ObjectGroup {
    retainer: Retainer,
    ty: TypeId,
    /// The number of groups between this one and its root.
    depth: u32,
    object_count: u64,
    bytes: u64,
}

/// An object that is waiting to be scanned from `start_offset` on.
struct PendingScan<'a> {
    object: Object,
    /// The instance whose class constants apply to the object.
    owner: Option<&'a InstanceData>,
    retainer: Retainer,
    start_offset: usize,
}

/// The sums over all groups of one type.
struct TypeTotals<'a> {
    object_count: u64,
    bytes: u64,
    largest_group: &'a ObjectGroup,
}

/// The tree of groups that a heap walk has built.
#[derive(Default)]
pub(crate) struct RetainerPaths {
    groups: Vec<ObjectGroup>,
    group_indices: FxHashMap<(Retainer, TypeId), u32>,
    first_group_by_type: FxHashMap<TypeId, u32>,
}

impl RetainerPaths {
    /// Walks from `roots`, which must be those of `heap`. Returns `None` if a memory-bounded walk aborts.
    pub fn walk_heap<V: HeapVisitor>(
        heap: &HeapInspector,
        roots: &NamedRoots,
        visitor: &mut V,
    ) -> Option<Self> {
        let mut paths = Self::default();
        let layouts = DeclaredLayouts::new(heap, &roots.instances);
        let mut queue = VecDeque::new();
        let pop_next = |queue: &mut VecDeque<_>| {
            let is_depth_first = V::IS_MEMORY_BOUNDED && queue.len() >= DEPTH_FIRST_QUEUE_LENGTH;
            if is_depth_first { queue.pop_back() } else { queue.pop_front() }
        };
        for &(name_index, root) in &roots.objects {
            if visitor.visit_reference(None, root) {
                let retainer = Retainer::Root(name_index as u32);
                let owner = roots.find_owner(name_index);
                queue.push_back(PendingScan { object: root, owner, retainer, start_offset: 0 });
            }
            while let Some(pending_scan) = pop_next(&mut queue) {
                paths.scan_object(&layouts, pending_scan, visitor, &mut queue);
                if V::IS_MEMORY_BOUNDED && queue.len() >= MAX_QUEUE_LENGTH {
                    return None;
                }
            }
        }
        Some(paths)
    }

    /// Scans an object or one chunk of an array, and enqueues the referents that had not been reached before.
    #[inline]
    fn scan_object<'a, V: HeapVisitor>(
        &mut self,
        layouts: &'a DeclaredLayouts,
        PendingScan { object, owner, retainer, start_offset }: PendingScan<'a>,
        visitor: &mut V,
        queue: &mut VecDeque<PendingScan<'a>>,
    ) {
        // SAFETY: `object` is a root of the heap, or was found by its inspector.
        let view = unsafe { layouts.view_object(object, owner) };
        let ty = view.declared_type;
        let group_index = self.get_or_insert_group(retainer, ty);
        let is_array = ty.has_kind(TypeKind::Array);
        let end_offset =
            if V::IS_MEMORY_BOUNDED && is_array { start_offset + ARRAY_CHUNK_BYTES } else { usize::MAX };
        let initial_queue_length = queue.len();
        let visit_reference = |offset, target| {
            if visitor.visit_reference(Some(offset), target) {
                let retainer = Retainer::Group(group_index, if is_array { 0 } else { offset as u32 });
                queue.push_back(PendingScan { object: target, owner: view.owner, retainer, start_offset: 0 });
            }
        };
        let object_bytes = view.scan_references(start_offset..end_offset, visit_reference);
        if end_offset < object_bytes {
            // Inserts the array's next chunk so that it is popped after the objects that this chunk has
            // found, whether the walk pops from the back (depth-first) or from the front.
            let is_depth_first = initial_queue_length >= DEPTH_FIRST_QUEUE_LENGTH;
            let queue_index = if is_depth_first { initial_queue_length } else { queue.len() };
            queue.insert(queue_index, PendingScan { object, owner, retainer, start_offset: end_offset });
        } else {
            visitor.on_object_scanned(ty, object_bytes);
            let group = &mut self.groups[group_index as usize];
            group.object_count += 1;
            group.bytes += object_bytes as u64;
        }
    }

    /// Returns the index of the group for an object of type `ty` that `retainer` holds.
    #[inline]
    fn get_or_insert_group(&mut self, retainer: Retainer, ty: TypeId) -> u32 {
        let depth = match retainer {
            Retainer::Root(_) => 0,
            Retainer::Group(parent_index, _) => {
                let parent = &self.groups[parent_index as usize];
                if parent.ty == ty {
                    // A list or a tree is one group.
                    return parent_index;
                }
                parent.depth + 1
            }
        };
        if let Some(&group_index) = self.group_indices.get(&(retainer, ty)) {
            return group_index;
        }
        let is_past_limit = depth > MAX_PATH_LENGTH || self.groups.len() >= MAX_GROUPS;
        if is_past_limit && let Some(&group_index) = self.first_group_by_type.get(&ty) {
            return group_index;
        }
        let group_index = self.groups.len() as u32;
        self.groups.push(ObjectGroup { retainer, ty, depth, object_count: 0, bytes: 0 });
        self.group_indices.insert((retainer, ty), group_index);
        self.first_group_by_type.entry(ty).or_insert(group_index);
        group_index
    }

    pub fn get_total_bytes(&self) -> u64 {
        self.groups.iter().map(|group| group.bytes).sum()
    }

    /// Returns the name of the root that retains `group`, followed by the fields that lead from it.
    fn format_path(
        &self,
        group: &ObjectGroup,
        root_names: &[String],
        name_resolver: &TypeNameResolver,
    ) -> Vec<String> {
        let mut path = Vec::new();
        let mut retainer = group.retainer;
        loop {
            match retainer {
                Retainer::Group(parent_index, offset) => {
                    let parent = &self.groups[parent_index as usize];
                    let type_name = name_resolver.format_type_name(parent.ty);
                    if parent.ty.has_kind(TypeKind::Array) {
                        path.push(format!("{type_name}[]"));
                    } else {
                        let field_name = name_resolver.format_field_name(parent.ty, offset as usize);
                        path.push(format!("{type_name}.{field_name}"));
                    }
                    retainer = parent.retainer;
                }
                Retainer::Root(name_index) => {
                    path.push(root_names[name_index as usize].clone());
                    path.reverse();
                    return path;
                }
            }
        }
    }

    /// Returns the totals of every type, in descending order of size and then by name.
    pub fn summarize_by_type(
        &self,
        root_names: &[String],
        name_resolver: &TypeNameResolver,
    ) -> Vec<(TypeId, TypeSummary)> {
        let mut totals_by_type = FxHashMap::<TypeId, TypeTotals>::default();
        for group in &self.groups {
            let totals = totals_by_type.entry(group.ty).or_insert(TypeTotals {
                object_count: 0,
                bytes: 0,
                largest_group: group,
            });
            totals.object_count += group.object_count;
            totals.bytes += group.bytes;
            if group.bytes > totals.largest_group.bytes {
                totals.largest_group = group;
            }
        }
        let mut summaries = Vec::with_capacity(totals_by_type.len());
        for (ty, totals) in totals_by_type {
            let type_summary = TypeSummary {
                name: name_resolver.format_type_name(ty),
                objects: totals.object_count,
                bytes: totals.bytes,
                retained_bytes: None,
                path: self.format_path(totals.largest_group, root_names, name_resolver),
            };
            summaries.push((ty, type_summary));
        }
        summaries.sort_by(|(_, left), (_, right)| {
            right.bytes.cmp(&left.bytes).then_with(|| left.name.cmp(&right.name))
        });
        summaries
    }
}

/// Stops the world, and returns the live types of the store of `thread`, which must be a running thread at a
/// safepoint.
///
/// The heap is full, and the process may be short of memory too. So the walk uses only one bit per word of
/// the heap, and a few dozen MiB. If that is not enough, the result is empty.
pub(crate) fn summarize_live_types(thread: &MutatorThread) -> Vec<TypeSummary> {
    debug_assert!(thread.status.is_running());
    let store = &thread.store;
    let mut summaries = Vec::new();
    thread.get_runtime().inspect_heap_at_safepoint(Some(thread), |registry, heap| {
        let store_threads = registry.threads.iter().filter(|other| Arc::ptr_eq(&other.store, store));
        // SAFETY: the store and its threads belong to the engine of `heap`.
        let roots = unsafe { NamedRoots::from_stopped_world(heap, [&store.roots], store_threads) };
        let paths = RetainerPaths::walk_heap(heap, &roots, &mut ObjectSet::default()).unwrap_or_default();
        summaries = paths.summarize_by_type(&roots.names, &TypeNameResolver::from_stores([&store.roots]));
    });
    summaries.into_iter().map(|(_, type_summary)| type_summary).collect()
}
