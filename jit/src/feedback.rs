//! The feedback that baseline code collects about a function: the execution counts of its blocks, and the
//! targets of its indirect calls. Both are keyed by bytecode offset, so they depend on neither compiler.
//!
//! All instances and threads update the same counters, without locking. A count is only a hint, so accesses
//! are relaxed and a lost update is harmless.

mod layout;

pub(crate) use layout::FeedbackLayout;

use crate::artifact::Artifact;
use serde::{Deserialize, Serialize};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The table index that is recorded for a call through a function reference instead of a table.
pub(crate) const NO_TABLE_INDEX: u32 = u32::MAX;

/// The index of one word among a function's counters.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct FeedbackCounter(u32);

impl FeedbackCounter {
    /// The tiering budget of the function's entry.
    pub const ENTRY_BUDGET: Self = Self(0);
    pub const GENERATION: Self = Self(1);
    pub const INVOCATIONS: Self = Self(2);

    /// Returns the counter's offset from [`crate::abi::Symbol::Counters`].
    pub fn get_byte_offset(self) -> i32 {
        self.0 as i32 * size_of::<u32>() as i32
    }
}

/// A function's entry or a loop header: a point at which baseline code reports that it is hot, and at which
/// control can transfer to other code. A transfer at a loop passes the operand stack, and then the values of
/// `live_locals`, as arguments.
#[derive(Serialize, Deserialize)]
pub(crate) struct OsrEntry {
    /// The offset of the `loop` instruction, or zero for the function's entry.
    pub bytecode_offset: u32,
    /// The indices of the locals that may be read after the loop's header.
    pub live_locals: Vec<u32>,
    pub budget_counter: FeedbackCounter,
    pub execution_counter: FeedbackCounter,
    /// For a loop, the OSR entry of the enclosing loop, or that of the function if there is no such loop.
    pub outer_entry_index: Option<u32>,
}

/// Counters with the bytecode offsets that they belong to, in ascending order.
#[derive(Default, Serialize, Deserialize)]
struct CounterMap(Vec<(u32, FeedbackCounter)>);

impl CounterMap {
    fn insert(&mut self, bytecode_offset: u32, counter: FeedbackCounter) {
        debug_assert!(self.0.last().is_none_or(|&(last_offset, _)| last_offset < bytecode_offset));
        self.0.push((bytecode_offset, counter));
    }

    fn get(&self, bytecode_offset: u32) -> Option<FeedbackCounter> {
        let index = self.0.binary_search_by_key(&bytecode_offset, |&(offset, _)| offset).ok()?;
        Some(self.0[index].1)
    }
}

/// One slot in an indirect call's hash table of targets.
#[repr(C)]
pub(crate) struct CallTargetSlot {
    pub function: u32,
    /// The low 32 bits of the receiver's header, or of the function record's if there is no receiver. The
    /// *receiver* is the call's first argument, if that has a struct type and is not null.
    pub receiver_shape: u32,
    pub table_index: u32,
    /// The number of calls to this target, and to other targets that hash to the same slot.
    pub call_count: u32,
}

/// The number of slots in each indirect call's hash table. A power of two, since the top bits of a target's
/// hash select its slot.
pub(crate) const CALL_TARGET_SLOT_COUNT: usize = 32;
const CALL_TARGET_SLOT_WORDS: usize = size_of::<CallTargetSlot>() / size_of::<u32>();
const CALL_TARGET_TABLE_WORDS: usize = CALL_TARGET_SLOT_COUNT * CALL_TARGET_SLOT_WORDS;

/// A snapshot of a [`CallTargetSlot`].
pub(crate) struct CallTargetFeedback {
    pub function: u32,
    pub receiver_shape: u32,
    pub table_index: u32,
    /// The slot's fraction of all the calls from its call site.
    pub call_fraction: f32,
}

/// The feedback of one function.
#[derive(Serialize, Deserialize)]
pub struct FunctionFeedback {
    function: u32,
    counters: Box<[AtomicU32]>,
    /// The function's entry, and then its loops in the order of the bytecode.
    pub(crate) osr_entries: Vec<OsrEntry>,
    /// Each counts how often control has reached the end of the instruction at its offset.
    block_counters: CounterMap,
    /// The first word of each indirect call's table of targets.
    call_target_tables: CounterMap,
    /// The initial tiering budget of each OSR entry.
    tiering_budget: i32,
}

impl FunctionFeedback {
    /// Returns the address of the function's [`crate::abi::Symbol::Counters`].
    pub fn get_counters_address(&self) -> usize {
        self.counters.as_ptr() as usize
    }

    fn get_word(&self, counter: FeedbackCounter) -> &AtomicU32 {
        &self.counters[counter.0 as usize]
    }

    /// Returns the number of times that the function's optimized code has been invalidated.
    pub fn get_generation(&self) -> u32 {
        self.get_word(FeedbackCounter::GENERATION).load(Relaxed)
    }

    /// Makes the function's optimized code stale, and resets the tiering budget of each OSR entry.
    pub(crate) fn advance_generation(&self) {
        self.get_word(FeedbackCounter::GENERATION).fetch_add(1, Relaxed);
        self.reset_tiering_budgets();
    }

    pub(crate) fn get_invocation_count(&self) -> u32 {
        self.get_word(FeedbackCounter::INVOCATIONS).load(Relaxed)
    }

    /// Returns the execution count of the block that follows the instruction at `bytecode_offset`, if baseline
    /// code counts that block.
    pub(crate) fn find_block_count(&self, bytecode_offset: u32) -> Option<u32> {
        Some(self.get_word(self.block_counters.get(bytecode_offset)?).load(Relaxed))
    }

    /// Returns the recorded targets of the indirect call at `bytecode_offset`.
    pub(crate) fn read_call_targets(&self, bytecode_offset: u32) -> Vec<CallTargetFeedback> {
        let Some(FeedbackCounter(table_start)) = self.call_target_tables.get(bytecode_offset) else {
            return Vec::new();
        };
        let table = &self.counters[table_start as usize..][..CALL_TARGET_TABLE_WORDS];
        let (slots, _) = table.as_chunks::<CALL_TARGET_SLOT_WORDS>();
        let mut targets = Vec::new();
        for slot in slots {
            let [function, receiver_shape, table_index, call_count] =
                slot.each_ref().map(|word| word.load(Relaxed));
            if call_count > 0 {
                // `call_fraction` holds the count until the total is known.
                targets.push(CallTargetFeedback {
                    function,
                    receiver_shape,
                    table_index,
                    call_fraction: call_count as f32,
                });
            }
        }
        let total_call_count: f32 = targets.iter().map(|target| target.call_fraction).sum();
        for target in &mut targets {
            target.call_fraction /= total_call_count;
        }
        targets
    }

    /// Iterates over the OSR entries that enclose the one at `entry_index`, innermost first. Yields the index
    /// and the execution count of each.
    pub fn iter_enclosing_entries(&self, entry_index: u32) -> impl Iterator<Item = (u32, u32)> {
        let get_outer_entry = |&index: &u32| self.osr_entries[index as usize].outer_entry_index;
        std::iter::successors(get_outer_entry(&entry_index), get_outer_entry).map(|index| {
            let counter = self.osr_entries[index as usize].execution_counter;
            (index, self.get_word(counter).load(Relaxed))
        })
    }

    fn set_tiering_budget(&self, entry_index: u32, budget: i32) {
        self.get_word(self.osr_entries[entry_index as usize].budget_counter).store(budget as u32, Relaxed);
    }

    fn reset_tiering_budgets(&self) {
        for entry_index in 0..self.osr_entries.len() as u32 {
            self.reset_tiering_budget(entry_index);
        }
    }

    /// Restores the full tiering budget of the OSR entry at `entry_index`, which postpones its next tier-up
    /// call.
    pub fn reset_tiering_budget(&self, entry_index: u32) {
        self.set_tiering_budget(entry_index, self.tiering_budget);
    }

    /// Makes baseline code call the runtime the next time that it reaches the OSR entry at `entry_index`.
    pub fn request_tier_up(&self, entry_index: u32) {
        self.set_tiering_budget(entry_index, 0);
    }
}

/// The feedback of each function of a module.
pub(crate) struct ModuleFeedback {
    /// By function index.
    functions: Box<[OnceLock<Box<FunctionFeedback>>]>,
}

impl ModuleFeedback {
    /// Creates an empty table. No function has feedback until it is compiled.
    pub fn new(function_count: usize) -> Self {
        Self { functions: (0..function_count).map(|_| OnceLock::new()).collect() }
    }

    /// Returns the feedback of `function`, if it has any.
    pub fn get(&self, function: u32) -> Option<&FunctionFeedback> {
        self.functions[function as usize].get().map(Box::as_ref)
    }

    /// Iterates over the feedback of every function that has any.
    pub fn iter(&self) -> impl Iterator<Item = &FunctionFeedback> {
        self.functions.iter().filter_map(|entry| entry.get().map(Box::as_ref))
    }

    /// Installs a function's `feedback` that another process collected.
    ///
    /// # Safety
    /// Compiled code updates `feedback` without bounds checks, so it must have been collected for this module
    /// by this build of Stillpoint.
    pub unsafe fn restore_feedback(&mut self, feedback: FunctionFeedback) {
        let function = feedback.function as usize;
        self.functions[function] = OnceLock::from(Box::new(feedback));
    }

    /// Returns whether `artifact` was optimized with an earlier generation of feedback, and must no longer be
    /// entered.
    pub fn is_stale(&self, artifact: &Artifact) -> bool {
        let Some(compiled_generation) = artifact.feedback_generation else {
            return false;
        };
        let current_generation = self.get(artifact.unit.function).map(FunctionFeedback::get_generation);
        current_generation != Some(compiled_generation)
    }

    /// Creates a function's feedback from `layout`, unless an earlier compilation of the function has done so.
    pub fn initialize(&self, layout: FeedbackLayout) {
        self.functions[layout.function as usize].get_or_init(|| Box::new(layout.into_feedback()));
    }
}
