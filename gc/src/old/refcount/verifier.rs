//! The verifier of reference counts, which counts every reference in the snapshot again.
//!
//! The *snapshot* is the old objects as they were when the last epoch ended. The barrier has saved each value
//! that was overwritten since then in the field log.

use super::count_table::STUCK_COUNT;
use super::snapshot::{EpochSnapshot, SnapshotWalker, VISIT_FIELDS};
use crate::barrier::FieldLogReader;
use crate::error::HeapError;
use crate::object::Object;
use rustc_hash::FxHashMap;

/// Checks the counts of `snapshot`, in a pause at which `RefCountProcessor` has no work left.
pub(super) fn check_counts(snapshot: EpochSnapshot) -> Result<(), HeapError> {
    let metadata = snapshot.metadata;
    let (objects, mut expected_counts) = count_references(snapshot);
    for object in objects {
        let count = metadata.counts.get(object);
        let expected_count = expected_counts.remove(&object).unwrap_or(0);
        // A count that has reached its maximum no longer changes.
        if count == STUCK_COUNT {
            continue;
        }
        if usize::from(count) != expected_count {
            let problem = format!(
                "has a count of {count}, but old objects refer to it {expected_count} times: a write barrier \
                 is missing"
            );
            return Err(create_corruption_error(object, &problem));
        }
        // The flag means that a root held the object when the epoch ended.
        if count == 0 && !metadata.flag_bitmap.is_set(object.0) {
            return Err(create_corruption_error(object, "has neither a count nor a root, but was not freed"));
        }
    }
    // The remaining referents are not in the snapshot.
    if let Some(object) = expected_counts.into_keys().min() {
        let problem =
            "has no count, but a field that was not logged refers to it: a write barrier is missing";
        return Err(create_corruption_error(object, problem));
    }
    Ok(())
}

/// Returns the objects of `snapshot`, and the number of references from them to each referent.
fn count_references(snapshot: EpochSnapshot) -> (Vec<Object>, FxHashMap<Object, usize>) {
    let metadata = snapshot.metadata;
    let mut reference_counts = FxHashMap::default();
    let mut count_reference = |reference| {
        if let Some(referent) = snapshot.resolve_reference(reference) {
            *reference_counts.entry(referent).or_default() += 1;
        }
    };

    // The fields that have not been overwritten.
    let mut objects = Vec::new();
    let mut visit_object = |object| {
        objects.push(object);
        VISIT_FIELDS
    };
    let mut visit_field = |field| {
        if let Some(reference) = snapshot.load_field(field) {
            count_reference(reference);
        }
    };
    let mut walker = SnapshotWalker::new(&metadata.committed_ranges.lock());
    while walker.visit_next_batch(snapshot, &mut visit_object, &mut visit_field) {}

    // The others are in the log. The map removes duplicates, because racing threads may log a field twice.
    let mut overwritten_values = FxHashMap::default();
    let mut log_reader = FieldLogReader::default();
    log_reader.begin_pass(&metadata.field_log);
    while log_reader.read_next_buffer(&metadata.field_log, |field, value| {
        overwritten_values.insert(field.0, value);
    }) {}
    overwritten_values.into_values().for_each(count_reference);

    (objects, reference_counts)
}

fn create_corruption_error(object: Object, problem: &str) -> HeapError {
    HeapError::Corrupt(format!("the object at {:#x} {problem}", object.0))
}
