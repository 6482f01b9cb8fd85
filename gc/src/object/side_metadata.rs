//! The hooks through which a plan maintains its own side tables.

use crate::memory::AddressRange;
use std::io;

/// Side tables for old objects, such as reference counts. They are indexed by address, so an object's entries
/// do not follow it when a marking cycle evacuates it. An evacuated object's copy is passed to `on_promotion`
/// too.
pub(crate) trait SideMetadata: Send + Sync {
    /// Makes the entries for `range` of the heap writable.
    fn commit_range(&self, range: &AddressRange) -> io::Result<()>;

    /// Called just before `objects`, a range of whole objects, becomes old. Mutators may be running.
    fn on_promotion(&self, objects: &AddressRange);
}
