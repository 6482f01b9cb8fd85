//! The location of a `throw` or `throw_ref`, in one word that compiled code stores as a constant.

use super::SourcePosition;
use rustc_hash::FxHasher;
use serde::{Deserialize, Serialize};
use std::hash::{Hash, Hasher};

/// The instruction's bytecode offset in the upper half, and a hash of the calls through which it was
/// inlined in the lower half. An exception can outlive the frame that threw it, so the word holds no index
/// into that frame's artifact. Instead, an artifact is searched for inlined calls with that hash. The word's
/// low bit is set, unlike that of any object's address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThrowSite(usize);

impl ThrowSite {
    pub(crate) fn new(inlined_calls: &[SourcePosition], position: SourcePosition) -> Self {
        let mut hasher = FxHasher::default();
        for call in SourcePosition::walk_inlined_calls(inlined_calls, position).skip(1) {
            (call.offset, call.is_inlined_tail_call).hash(&mut hasher);
        }
        let upper_half = (position.offset as usize) << u32::BITS;
        let lower_half = hasher.finish() as u32 as usize;
        Self(upper_half | lower_half | 1)
    }

    /// Returns the site that `bits` encodes, or `None` if `bits` is even.
    #[inline]
    pub fn from_bits(bits: usize) -> Option<Self> {
        (bits & 1 == 1).then_some(Self(bits))
    }

    /// Returns a site of which only the offset is known, from the upper half of `bits`. Its low bit is clear,
    /// so `find_source_position` finds it in no artifact.
    pub fn from_offset_bits(bits: usize) -> Self {
        Self(bits & !1)
    }

    /// Returns the site's encoding.
    #[inline]
    pub fn to_bits(self) -> usize {
        self.0
    }

    /// Returns the instruction's offset in the binary.
    pub fn get_offset(self) -> u32 {
        (self.0 >> u32::BITS) as u32
    }

    /// Returns the site's source position in an artifact that has `inlined_calls`. A site that was not
    /// inlined has a position in every artifact.
    pub(crate) fn find_source_position(self, inlined_calls: &[SourcePosition]) -> Option<SourcePosition> {
        (0..=inlined_calls.len() as u32)
            .map(|inlined_at| SourcePosition { inlined_at, ..SourcePosition::from_offset(self.get_offset()) })
            .find(|&position| Self::new(inlined_calls, position) == self)
    }
}
