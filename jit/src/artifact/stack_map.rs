//! Stack maps: one bit for each slot of a frame.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// The set of slots that hold references during a call. A slot is a word index from the start of the frame's
/// *root area*, which `Artifact::root_area_offset` locates.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StackMap(pub(super) SmallVec<u32, 2>);

impl StackMap {
    #[inline]
    pub fn insert(&mut self, slot: u32) {
        let word_index = (slot / u32::BITS) as usize;
        while self.0.len() <= word_index {
            self.0.push(0);
        }
        self.0[word_index] |= 1 << (slot % u32::BITS);
    }

    /// Calls `visit` with the index of each slot in the set, in ascending order.
    #[inline]
    pub fn for_each_slot(&self, mut visit: impl FnMut(usize)) {
        for (word_index, mut word) in self.0.iter().copied().enumerate() {
            while word != 0 {
                visit(word_index * u32::BITS as usize + word.trailing_zeros() as usize);
                word &= word - 1;
            }
        }
    }
}
