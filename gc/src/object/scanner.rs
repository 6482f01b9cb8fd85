//! The two ways to find the references in an object: exactly or conservatively. A tracer is monomorphized
//! for each, and selects one when it starts.

pub(crate) trait ObjectScanner: Copy {
    /// Whether every word after the header is read, and not only the shape's reference slots.
    const SCANS_EVERY_WORD: bool;

    /// Returns the reference that `word`, the value of a scanned slot, represents. A conservative scanner
    /// maps an interior pointer to the start of its object.
    fn resolve_reference(self, word: usize) -> usize;
}

/// Reads only the reference slots that an object's shape lists.
#[derive(Clone, Copy)]
pub(crate) struct ExactScanner;

impl ObjectScanner for ExactScanner {
    const SCANS_EVERY_WORD: bool = false;

    #[inline(always)]
    fn resolve_reference(self, word: usize) -> usize {
        word
    }
}
