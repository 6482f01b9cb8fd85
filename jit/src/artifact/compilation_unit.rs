//! The identity of a piece of compiled code: a function and an entry point.

use serde::{Deserialize, Serialize};

/// Identifies a compilation unit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CompilationUnit {
    /// The function's index.
    pub function: u32,
    /// The entry at which the unit begins. Zero is the function's start, and the others are its loops' OSR
    /// entries.
    pub entry_index: u32,
}

impl CompilationUnit {
    /// Returns the unit that begins at the entry of `function`.
    pub fn from_function(function: u32) -> Self {
        Self { function, entry_index: 0 }
    }
}
