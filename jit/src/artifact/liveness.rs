//! The registers and stack words that are live after each call, for the retention audit.

use super::StackMap;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use stillpoint_gc::WORD_BYTES;

/// The number of general-purpose registers. A *location* below this is a register's number. The locations
/// from this on are the words of the frame, downward from the frame pointer.
pub(crate) const REGISTER_COUNT: u32 = 16;

/// The live locations of one function.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LivenessTable {
    /// The locations that are live after each call, by return offset. Each `StackMap` is used as a set of
    /// locations.
    pub live_locations: FxHashMap<u32, StackMap>,
    /// The number of each register that the prologue saves, and the location of its saved value.
    pub saved_registers: Vec<(usize, u32)>,
}

impl LivenessTable {
    /// See [`super::Artifact::visit_live_words`].
    pub fn visit_live_words(
        &self,
        return_offset: u32,
        registers: &mut [usize; REGISTER_COUNT as usize],
        read_frame_word: impl Fn(usize) -> usize,
        mut visit: impl FnMut(usize),
    ) {
        let read_frame_location =
            |location: usize| read_frame_word((location - REGISTER_COUNT as usize + 1) * WORD_BYTES);
        if let Some(locations) = self.live_locations.get(&return_offset) {
            locations.for_each_slot(|location| match registers.get(location) {
                Some(&word) => visit(word),
                None => visit(read_frame_location(location)),
            });
        }
        for &(register, location) in &self.saved_registers {
            registers[register] = read_frame_location(location as usize);
        }
    }
}
