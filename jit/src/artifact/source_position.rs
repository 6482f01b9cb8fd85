//! Positions in the bytecode, with the inlined calls that lead to them.

use serde::{Deserialize, Serialize};

/// The Wasm instruction that a piece of code was compiled from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SourcePosition {
    /// The instruction's offset in the binary.
    pub offset: u32,
    /// One plus the index, in [`super::Artifact::inlined_calls`], of the call that the instruction was
    /// inlined at. Zero if it was not inlined.
    pub inlined_at: u32,
    /// Whether the instruction is a tail call that inlining has turned into an ordinary call. Without
    /// inlining, its frame would no longer exist.
    pub is_inlined_tail_call: bool,
}

impl SourcePosition {
    /// A placeholder in an IR graph that is built only to be inlined. Inlining replaces it with the position
    /// of the call.
    pub const CALLER: Self = Self::from_offset(u32::MAX);

    /// Returns the position of an instruction that was not inlined.
    pub const fn from_offset(offset: u32) -> Self {
        Self { offset, inlined_at: 0, is_inlined_tail_call: false }
    }

    /// Yields `position`, and then the calls in `inlined_calls` that enclose it, innermost first.
    pub fn walk_inlined_calls(
        inlined_calls: &[SourcePosition],
        position: SourcePosition,
    ) -> impl Iterator<Item = SourcePosition> {
        std::iter::successors(Some(position), |position| {
            let call_index = position.inlined_at.checked_sub(1)?;
            Some(inlined_calls[call_index as usize])
        })
    }
}
