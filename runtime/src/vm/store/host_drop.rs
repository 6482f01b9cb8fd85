//! Runs the host's destructors, which may panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Drops `value`, and discards any panic, which the panic hook has already reported. The panic's payload is
/// dropped in the same way.
pub(crate) fn drop_ignoring_panic<T>(value: T) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(|| drop(value))) {
        drop_ignoring_panic(payload);
    }
}
