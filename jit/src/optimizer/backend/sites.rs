//! Maps machine instructions to their [sites](crate::optimizer::lower::CodeSite). Lowering uses a site's index
//! as Cranelift's source location, which Cranelift preserves through code generation.

use cranelift_codegen::CompiledCode;
use std::ops::Range;

/// Disjoint ranges of code offsets in ascending order, each with the index of its site.
pub(crate) struct SiteMap(Vec<(Range<u32>, usize)>);

impl SiteMap {
    pub fn from_compiled_code(compiled: &CompiledCode) -> Self {
        let ranges =
            compiled.buffer.get_srclocs_sorted().iter().filter(|range| !range.loc.as_abs().is_default());
        ranges.map(|range| (range.start..range.end, range.loc.as_abs().bits() as usize)).collect()
    }

    /// Returns the index of the site that generated the machine instruction at `offset`.
    pub fn find_site_index(&self, offset: u32) -> Option<usize> {
        let (offsets, site_index) =
            self.0.get(self.0.partition_point(|(offsets, _)| offsets.end <= offset))?;
        offsets.contains(&offset).then_some(*site_index)
    }

    /// Iterates over the start offset and the site index of each range.
    pub fn iter_starts(&self) -> impl Iterator<Item = (u32, usize)> {
        self.0.iter().map(|(offsets, site_index)| (offsets.start, *site_index))
    }
}

impl FromIterator<(Range<u32>, usize)> for SiteMap {
    fn from_iter<T: IntoIterator<Item = (Range<u32>, usize)>>(ranges: T) -> Self {
        Self(ranges.into_iter().collect())
    }
}
