//! Assigns a function's counters while the baseline compiler emits the code that updates them.

use super::{CALL_TARGET_TABLE_WORDS, CounterMap, FeedbackCounter, FunctionFeedback, OsrEntry};
use std::sync::atomic::AtomicU32;

/// The layout of a [`FunctionFeedback`]. Bytecode offsets must be added in ascending order.
pub(crate) struct FeedbackLayout {
    pub(super) function: u32,
    word_count: u32,
    osr_entries: Vec<OsrEntry>,
    block_counters: CounterMap,
    call_target_tables: CounterMap,
    tiering_budget: i32,
}

impl FeedbackLayout {
    pub fn new(function: u32, tiering_budget: i32) -> Self {
        // Entry 0 stands for the function's start, so the entries of loops begin at index 1.
        let function_entry = OsrEntry {
            bytecode_offset: 0,
            live_locals: Vec::new(),
            budget_counter: FeedbackCounter::ENTRY_BUDGET,
            execution_counter: FeedbackCounter::INVOCATIONS,
            outer_entry_index: None,
        };
        Self {
            function,
            word_count: FeedbackCounter::INVOCATIONS.0 + 1,
            osr_entries: vec![function_entry],
            block_counters: CounterMap::default(),
            call_target_tables: CounterMap::default(),
            tiering_budget,
        }
    }

    fn allocate_words(&mut self, word_count: usize) -> FeedbackCounter {
        let first_word = FeedbackCounter(self.word_count);
        self.word_count += word_count as u32;
        first_word
    }

    /// Adds the counter of the block that follows the instruction at `bytecode_offset`.
    pub fn add_block_counter(&mut self, bytecode_offset: u32) -> FeedbackCounter {
        let counter = self.allocate_words(1);
        self.block_counters.insert(bytecode_offset, counter);
        counter
    }

    /// Adds a counter for a loop's tiering budget. It starts at `tiering_budget` if the loop is later passed
    /// to `add_osr_entry`, and otherwise at zero.
    pub fn add_budget_counter(&mut self) -> FeedbackCounter {
        self.allocate_words(1)
    }

    /// Adds the table of targets for the indirect call at `bytecode_offset`, and returns its first word.
    pub fn add_call_target_table(&mut self, bytecode_offset: u32) -> FeedbackCounter {
        let first_word = self.allocate_words(CALL_TARGET_TABLE_WORDS);
        self.call_target_tables.insert(bytecode_offset, first_word);
        first_word
    }

    /// Adds a loop's OSR entry, and returns its index.
    pub fn add_osr_entry(&mut self, entry: OsrEntry) -> u32 {
        self.osr_entries.push(entry);
        self.osr_entries.len() as u32 - 1
    }

    pub(super) fn into_feedback(self) -> FunctionFeedback {
        let Self { function, word_count, osr_entries, block_counters, call_target_tables, tiering_budget } =
            self;
        let counters = (0..word_count).map(|_| AtomicU32::new(0)).collect();
        let feedback = FunctionFeedback {
            function,
            counters,
            osr_entries,
            block_counters,
            call_target_tables,
            tiering_budget,
        };
        feedback.reset_tiering_budgets();
        feedback
    }
}
