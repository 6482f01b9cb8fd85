//! Which variables are live at each safepoint. A *variable* is the frame slot of a local or an operand depth.
//!
//! As it emits code, the compiler logs each read and write of a variable and each control-flow edge. A backward
//! scan of the log is then an ordinary liveness analysis. One scan is exact for code without loops; the scan is
//! repeated until no loop header's set changes.

use super::assembler::Label;
use super::frame::Variable;
use std::ops::Range;

/// The base of two budgets, in `u64` words of bit sets: one for the words stored, and one for those scanned. A
/// function that exceeds either gets no analysis.
const BASE_WORD_BUDGET: usize = 1 << 20;
/// The additional words that the sets may occupy, for each event.
const STORED_WORDS_PER_EVENT: usize = 4;
/// The additional words that all scans together may process, for each event. Each scan carries liveness across one
/// more level of nested loops.
const SCANNED_WORDS_PER_EVENT: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct SafepointIndex(u32);

#[derive(Clone, Copy)]
enum Event {
    Read(Variable),
    Write(Variable),
    Safepoint(SafepointIndex),
    /// The index of an [`ErasableStore`].
    ErasableStore(u32),
    /// Control may go to the label.
    Edge(Label),
    /// Control does not reach the next event from here.
    Exit,
    Label(Label),
    /// A loop header, which back edges may target.
    LoopLabel(Label),
}

/// A store to a reference slot that the compiler may erase, once it knows whether the variable is live after it.
pub(super) struct ErasableStore {
    pub variable: Variable,
    pub code_offsets: Range<u32>,
    /// Whether it zeroes the slot, and is kept only if the variable is dead. Otherwise it assigns the variable, and
    /// is kept only if that is live.
    pub is_clearing: bool,
}

pub(super) struct AccessLog {
    events: Vec<Event>,
    /// The number of events that concern only one variable.
    access_count: usize,
    safepoint_count: u32,
    pub erasable_stores: Vec<ErasableStore>,
}

impl AccessLog {
    pub fn with_capacity(event_count: usize) -> Self {
        Self {
            events: Vec::with_capacity(event_count),
            access_count: 0,
            safepoint_count: 0,
            erasable_stores: Vec::new(),
        }
    }

    #[inline]
    pub fn log_read(&mut self, variable: Variable) {
        self.access_count += 1;
        self.events.push(Event::Read(variable));
    }

    #[inline]
    pub fn log_write(&mut self, variable: Variable) {
        self.access_count += 1;
        self.events.push(Event::Write(variable));
    }

    pub fn log_safepoint(&mut self) -> SafepointIndex {
        let index = SafepointIndex(self.safepoint_count);
        self.safepoint_count += 1;
        self.events.push(Event::Safepoint(index));
        index
    }

    pub fn log_erasable_store(&mut self, store: ErasableStore) {
        self.access_count += 1;
        self.events.push(Event::ErasableStore(self.erasable_stores.len() as u32));
        self.erasable_stores.push(store);
    }

    pub fn log_edge(&mut self, target: Label) {
        self.events.push(Event::Edge(target));
    }

    pub fn log_exit(&mut self) {
        self.events.push(Event::Exit);
    }

    pub fn log_label(&mut self, label: Label) {
        self.events.push(Event::Label(label));
    }

    pub fn log_loop_label(&mut self, label: Label) {
        self.events.push(Event::LoopLabel(label));
    }
}

/// Sets of variables of equal size, in one allocation.
struct VariableSets {
    words: Vec<u64>,
    words_per_set: usize,
}

impl VariableSets {
    fn new(set_count: usize, words_per_set: usize) -> Self {
        Self { words: vec![0; set_count * words_per_set], words_per_set }
    }

    fn get(&self, index: usize) -> &[u64] {
        &self.words[index * self.words_per_set..][..self.words_per_set]
    }

    /// Adds `source` to a set, and returns whether that changed it.
    #[inline(always)]
    fn merge(&mut self, index: usize, source: &[u64]) -> bool {
        merge_words(&mut self.words[index * source.len()..][..source.len()], source)
    }
}

#[inline]
fn merge_words(destination: &mut [u64], source: &[u64]) -> bool {
    let mut new_bits = 0;
    for (word, &bits) in destination.iter_mut().zip(source) {
        new_bits |= bits & !*word;
        *word |= bits;
    }
    new_bits != 0
}

/// The index of a variable's word in a set, and its bit there.
fn locate_bit(variable: Variable) -> (usize, u64) {
    ((variable.0 / u64::BITS) as usize, 1 << (variable.0 % u64::BITS))
}

pub(super) struct Liveness {
    at_safepoints: VariableSets,
    /// For each [`ErasableStore`], whether its variable is live.
    is_live_at_store: Vec<bool>,
}

impl Liveness {
    /// Returns `None` if the analysis would take time or memory out of proportion to the log's length.
    pub fn compute(log: &AccessLog, variable_count: usize, label_count: usize) -> Option<Self> {
        let words_per_set = variable_count.div_ceil(u64::BITS as usize).max(1);
        let set_count = label_count + log.safepoint_count as usize;
        if set_count * words_per_set > BASE_WORD_BUDGET + STORED_WORDS_PER_EVENT * log.events.len() {
            return None;
        }
        // A read or a write takes one word, and any other event at most a set.
        let words_per_scan = log.access_count + (log.events.len() - log.access_count) * words_per_set;
        let max_scan_count = (BASE_WORD_BUDGET + SCANNED_WORDS_PER_EVENT * log.events.len()) / words_per_scan;
        let mut at_labels = VariableSets::new(label_count, words_per_set);
        let mut liveness = Self {
            at_safepoints: VariableSets::new(log.safepoint_count as usize, words_per_set),
            is_live_at_store: vec![false; log.erasable_stores.len()],
        };
        let has_converged = (0..max_scan_count).any(|_| match words_per_set {
            // Nearly every function has at most 64 variables. This copy of the scan keeps their set in a register.
            1 => !liveness.scan_backwards(log, &mut at_labels, &mut [0]),
            _ => !liveness.scan_backwards(log, &mut at_labels, &mut vec![0; words_per_set]),
        });
        has_converged.then_some(liveness)
    }

    /// Returns whether the set of some loop header has changed. `live` is an empty set to work in.
    #[inline(always)]
    fn scan_backwards(&mut self, log: &AccessLog, at_labels: &mut VariableSets, live: &mut [u64]) -> bool {
        let mut has_changed = false;
        for &event in log.events.iter().rev() {
            match event {
                Event::Read(variable) => {
                    let (word, bit) = locate_bit(variable);
                    live[word] |= bit;
                }
                Event::Write(variable) => {
                    let (word, bit) = locate_bit(variable);
                    live[word] &= !bit;
                }
                Event::ErasableStore(index) => {
                    let (word, bit) = locate_bit(log.erasable_stores[index as usize].variable);
                    self.is_live_at_store[index as usize] = live[word] & bit != 0;
                }
                Event::Safepoint(index) => _ = self.at_safepoints.merge(index.0 as usize, live),
                Event::Edge(label) => _ = merge_words(live, at_labels.get(label.to_index())),
                Event::Exit => live.fill(0),
                Event::Label(label) => _ = at_labels.merge(label.to_index(), live),
                Event::LoopLabel(label) => has_changed |= at_labels.merge(label.to_index(), live),
            }
        }
        has_changed
    }

    #[inline]
    pub fn for_each_live_variable(&self, safepoint: SafepointIndex, mut visit: impl FnMut(Variable)) {
        for (mut word, word_index) in self.at_safepoints.get(safepoint.0 as usize).iter().copied().zip(0..) {
            while let Some(bit_index) = word.lowest_one() {
                visit(Variable(word_index * u64::BITS + bit_index));
                word &= word - 1;
            }
        }
    }

    pub fn is_live(&self, safepoint: SafepointIndex, variable: Variable) -> bool {
        let (word, bit) = locate_bit(variable);
        self.at_safepoints.get(safepoint.0 as usize)[word] & bit != 0
    }

    pub fn is_live_at_store(&self, index: usize) -> bool {
        self.is_live_at_store[index]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::baseline::assembler::Assembler;

    #[test]
    fn a_variable_is_live_around_a_loop_until_its_last_read() {
        let header = Assembler::new(0, 0).create_label();
        let [loop_invariant, temporary, read_after_loop] = [0, 1, 70].map(Variable);
        let mut log = AccessLog::with_capacity(0);
        log.log_loop_label(header);
        log.log_read(loop_invariant);
        log.log_write(temporary);
        let before_read = log.log_safepoint();
        log.log_read(temporary);
        let after_read = log.log_safepoint();
        log.log_edge(header);
        let after_loop = log.log_safepoint();
        log.log_read(read_after_loop);
        log.log_exit();

        let liveness = Liveness::compute(&log, 71, 1).unwrap();
        let list_live = |safepoint| {
            let mut indices = Vec::new();
            liveness.for_each_live_variable(safepoint, |variable| indices.push(variable.0));
            indices
        };
        assert_eq!(list_live(before_read), [0, 1, 70]);
        assert_eq!(list_live(after_read), [0, 70]);
        assert_eq!(list_live(after_loop), [70]);
    }
}
