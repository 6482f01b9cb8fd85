//! The handles of a store's spawned threads, with their results and the threads that are joining them.
//!
//! A *handle* is the integer with which a Wasm program identifies a thread that it has spawned.

use super::ResultValue;
use crate::vm::threads::mutator::MutatorThread;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// The state of each thread handle that has not been joined.
#[derive(Default)]
pub(super) struct JoinTable {
    last_handle: i32,
    /// For each thread that has not finished, the threads that are waiting to join it.
    joiners: FxHashMap<i32, Vec<Arc<MutatorThread>>>,
    /// The threads that have returned successfully.
    finished_handles: FxHashSet<i32>,
    /// The results of those threads. An empty list is not stored.
    results: FxHashMap<i32, Vec<ResultValue>>,
}

impl JoinTable {
    /// Returns the handle of a new thread, which is never negative.
    pub fn add_thread(&mut self) -> i32 {
        self.last_handle = self.last_handle.wrapping_add(1) & i32::MAX;
        self.joiners.insert(self.last_handle, Vec::new());
        self.last_handle
    }

    pub fn is_unfinished(&self, handle: i32) -> bool {
        self.joiners.contains_key(&handle)
    }

    /// Registers `joiner` to be woken when thread `handle` finishes. Does nothing if that thread has finished.
    pub fn add_joiner(&mut self, handle: i32, joiner: Arc<MutatorThread>) {
        if let Some(joiners) = self.joiners.get_mut(&handle) {
            joiners.push(joiner);
        }
    }

    pub fn remove_joiner(&mut self, handle: i32, joiner: &MutatorThread) {
        if let Some(joiners) = self.joiners.get_mut(&handle) {
            joiners.retain(|thread| !std::ptr::eq(&**thread, joiner));
        }
    }

    /// Records that thread `handle` has finished. `results` is `None` if it failed. Returns the threads to
    /// wake.
    pub fn finish_thread(
        &mut self,
        handle: i32,
        results: Option<Vec<ResultValue>>,
    ) -> Vec<Arc<MutatorThread>> {
        if let Some(results) = results {
            self.finished_handles.insert(handle);
            if !results.is_empty() {
                self.results.insert(handle, results);
            }
        }
        self.joiners.remove(&handle).unwrap_or_default()
    }

    /// Removes and returns the results of thread `handle`, if it has returned and has not been joined.
    pub fn take_results(&mut self, handle: i32) -> Option<Vec<ResultValue>> {
        if !self.finished_handles.remove(&handle) {
            return None;
        }
        Some(self.results.remove(&handle).unwrap_or_default())
    }
}
