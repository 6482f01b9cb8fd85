//! Weak references to objects: finalizers, which run when their object dies, and *tracked* objects, which the
//! profiler lists for as long as they live.

use super::Object;

enum WeakCallback {
    Finalize(Box<dyn FnOnce() + Send>),
    /// Nothing is called. While the object is live, it is listed with this caller-defined ID.
    Track(usize),
}

type WeakEntry = (Object, WeakCallback);

/// The table references its objects weakly. Every entry starts in `young_entries`, and moves to
/// `old_entries` once a collection finds its object to be old, so that young collections can skip it.
///
/// The `process_*` methods take `get_survivor`, which returns an object's current address, or `None` if the
/// object is dead. They update the live entries, and remove the dead ones and run their finalizers.
#[derive(Default)]
pub(crate) struct FinalizerTable {
    young_entries: Vec<WeakEntry>,
    old_entries: Vec<WeakEntry>,
}

impl FinalizerTable {
    pub fn register_finalizer(&mut self, object: Object, finalizer: Box<dyn FnOnce() + Send>) {
        self.young_entries.push((object, WeakCallback::Finalize(finalizer)));
    }

    pub fn track_object(&mut self, object: Object, tracking_id: usize) {
        self.young_entries.push((object, WeakCallback::Track(tracking_id)));
    }

    /// Iterates over the tracked objects that have not been found dead, each with its ID.
    pub fn iter_tracked_objects(&self) -> impl Iterator<Item = (Object, usize)> {
        self.young_entries.iter().chain(&self.old_entries).filter_map(|(object, callback)| match callback {
            WeakCallback::Track(tracking_id) => Some((*object, *tracking_id)),
            WeakCallback::Finalize(_) => None,
        })
    }

    /// Processes the young entries, and moves those whose objects satisfy `is_old` to the old list.
    pub fn process_young_entries(
        &mut self,
        get_survivor: impl Fn(Object) -> Option<Object>,
        is_old: impl Fn(Object) -> bool,
    ) {
        Self::process_entries(&mut self.young_entries, get_survivor);
        let promoted_entries = self.young_entries.extract_if(.., |(object, _)| is_old(*object));
        self.old_entries.extend(promoted_entries);
    }

    /// Moves every young entry to the old list, after all young objects have been promoted in place.
    pub fn promote_all_entries(&mut self) {
        self.old_entries.append(&mut self.young_entries);
    }

    pub fn process_old_entries(&mut self, get_survivor: impl Fn(Object) -> Option<Object>) {
        Self::process_entries(&mut self.old_entries, get_survivor);
    }

    /// Processes every entry, in a heap that has a single generation.
    pub fn process_all_entries(&mut self, get_survivor: impl Fn(Object) -> Option<Object>) {
        self.old_entries.append(&mut self.young_entries);
        self.process_old_entries(get_survivor);
    }

    fn process_entries(entries: &mut Vec<WeakEntry>, get_survivor: impl Fn(Object) -> Option<Object>) {
        let dead_entries = entries.extract_if(.., |(object, _)| {
            let Some(survivor) = get_survivor(*object) else { return true };
            *object = survivor;
            false
        });
        for (_, callback) in dead_entries {
            if let WeakCallback::Finalize(finalizer) = callback {
                finalizer();
            }
        }
    }
}
