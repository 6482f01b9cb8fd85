//! Reference counting: what it frees, what it leaves to each cycle collector, and its counters.
//!
//! `Cycles::Subtract` frees cyclic garbage by trial deletion, `Cycles::Trace` by a backup trace, and
//! `Cycles::None` leaks it. The program has two roots, a list and an array, and these exports:
//! - `set_list(length, is_cyclic)` and `set_array(length)` replace a root.
//! - `set_list_with_shared_target(length, shared_length)` makes every node refer to one second list.
//! - `attach_cycle(length)` stores a new cyclic list, a *ring*, in the second field of the list's head.
//! - `store_each()` stores each node of the list in that field in turn.
//! - `truncate_list()` keeps only the list's head.
//! - `replace_elements(count, length, is_cyclic)` stores `count` new lists in the array.
//! - `fill(start, count)` sets elements of the array to null, and `copy(to, from, count)` copies elements.

use crate::support::{Fixture, record_collections};
use std::sync::mpsc::channel;
use stillpoint::events::{CollectionKind, CollectionReason, EventPayload};
use stillpoint::{Barrier, Config, Cycles, Marking, Mode, Tier, WasmList};

const MIB: usize = 1 << 20;
const NODE_BYTES: i64 = 24;
const CYCLE_COLLECTORS: [Cycles; 2] = [Cycles::Subtract, Cycles::Trace];

fn make_config(cycles: Cycles) -> Config {
    let mut config = Config::with_mode(Mode::Refcount);
    config.heap.cycles = cycles;
    config.heap.verify = true;
    config
}

struct Program(Fixture);

impl Program {
    fn new(config: &Config) -> Self {
        Self(Fixture::new(config, include_str!("../programs/refcount.wat")))
    }

    fn run(&mut self, name: &str, args: impl WasmList) -> &mut Self {
        self.0.call::<_, ()>(name, args).unwrap();
        self
    }

    /// Runs a full collection, and returns the bytes in use after it.
    fn collect(&mut self) -> i64 {
        let take_collections = record_collections(&self.0.engine);
        self.0.engine.collect().unwrap();
        take_collections().pop().unwrap().used_after as i64
    }

    fn get_counter(&self, name: &str) -> i64 {
        self.0.engine.stats().counters.0[name]
    }

    /// Returns the numbers of increments and of decrements.
    fn get_count_updates(&self) -> [i64; 2] {
        ["increments", "decrements"].map(|name| self.get_counter(name))
    }

    /// Returns the bytes freed by counting and by the cycle collector.
    fn get_freed_bytes(&self) -> [i64; 2] {
        ["bytes_freed_by_counting", "bytes_freed_by_cycle_collector"].map(|name| self.get_counter(name))
    }

    /// Allocates objects that die young until `is_done` holds. Meanwhile a background worker or an assist
    /// updates the reference counts.
    fn allocate_garbage_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self.run("allocate_garbage", 100_000)) {
            assert!(
                self.0.engine.stats().allocated_bytes < 50 << 30,
                "`is_done` is still false after 50 GiB of allocation"
            );
        }
    }
}

#[test]
fn each_reference_is_counted_once_and_objects_that_die_young_never() {
    let mut program = Program::new(&make_config(Cycles::None));
    program.0.engine.collect().unwrap();
    assert_eq!(
        program.run("set_list", (1000, 0)).run("allocate_garbage", 50_000).collect(),
        1000 * NODE_BYTES
    );
    assert_eq!((program.get_count_updates(), program.get_freed_bytes()), ([999, 0], [0, 0]));
    assert_eq!(program.run("clear_roots", ()).collect(), 0);
    assert_eq!(
        (program.get_count_updates(), program.get_freed_bytes()),
        ([999, 999], [1000 * NODE_BYTES, 0])
    );
}

#[test]
fn the_stores_to_one_field_are_coalesced() {
    for tier in [Tier::Baseline, Tier::Optimized] {
        let mut program = Program::new(&Config { tier, ..make_config(Cycles::None) });
        program.run("set_list", (1000, 0)).collect();
        program.run("store_each", ()).collect();
        assert_eq!(program.get_count_updates(), [1000, 0]);
        // The field's final value equals its initial value.
        program.run("store_each", ()).collect();
        assert_eq!(program.get_count_updates(), [1000, 0]);
    }
}

#[test]
fn fills_and_copies_are_counted() {
    // The second array is a large object, and a fill or copy of it is split into many chunks.
    for length in [40, 200_000] {
        let mut program = Program::new(&make_config(Cycles::None));
        let quarter = length / 4;
        let initial_bytes =
            program.run("set_array", length).run("replace_elements", (length, 1, 0)).collect();
        assert_eq!(
            initial_bytes - program.run("fill", (0, quarter)).collect(),
            NODE_BYTES * i64::from(quarter)
        );
        // The second quarter's nodes replace the third's, and the third's the fourth's.
        let remaining_bytes = program.run("copy", (2 * quarter, quarter, 2 * quarter)).collect();
        assert_eq!(initial_bytes - remaining_bytes, 2 * NODE_BYTES * i64::from(quarter));
        assert_eq!(program.run("clear_roots", ()).collect(), 0);
    }
}

#[test]
fn a_reference_cycle_leaks_unless_cycles_are_collected() {
    for (cycles, remaining_bytes) in
        [(Cycles::None, 500 * NODE_BYTES), (Cycles::Subtract, 0), (Cycles::Trace, 0)]
    {
        let mut program = Program::new(&make_config(cycles));
        assert_eq!(program.run("set_list", (500, 1)).collect(), 500 * NODE_BYTES);
        assert_eq!(program.run("clear_roots", ()).collect(), remaining_bytes, "{cycles}");
        assert_eq!(program.get_freed_bytes(), [0, 500 * NODE_BYTES - remaining_bytes], "{cycles}");
    }
}

#[test]
fn a_count_sticks_at_fifteen_and_is_reported() {
    for (cycles, referrer_count, leaked_nodes) in
        [(Cycles::None, 14, 0), (Cycles::None, 15, 1), (Cycles::Subtract, 15, 0)]
    {
        let mut program = Program::new(&make_config(cycles));
        program.run("set_list_with_shared_target", (referrer_count, 1)).collect();
        assert_eq!(program.get_counter("stuck_counts"), i64::from(referrer_count >= 15));
        assert_eq!(
            (program.run("clear_roots", ()).collect(), program.get_counter("stuck_counts")),
            (leaked_nodes * NODE_BYTES, leaked_nodes)
        );
    }
}

#[test]
fn a_trace_repairs_a_stuck_count() {
    let mut config = make_config(Cycles::Trace);
    // With incremental marking, only this thread starts a marking cycle.
    config.heap.marking = Marking::Incremental;
    let mut program = Program::new(&config);
    program.run("set_list_with_shared_target", (20, 1000)).collect();
    program.allocate_garbage_until(|program| program.get_counter("stuck_counts") == 1);
    assert_eq!(program.run("truncate_list", ()).collect(), 1001 * NODE_BYTES);
    let take_collections = record_collections(&program.0.engine);
    program.run("allocate_garbage", 1_000_000).run("clear_roots", ());
    program.allocate_garbage_until(|_| {
        take_collections().iter().any(|collection| (collection.used_after as i64) < 1000 * NODE_BYTES)
    });
    // The objects are freed in batches, so the one with the stuck count may be in a later batch.
    program.allocate_garbage_until(|program| program.get_counter("stuck_counts") == 0);
    assert_eq!(program.0.engine.stats().collections.old, 0);
}

/// Trial deletion of the recently promoted objects sees a reference from an older node only as a count that
/// remains after the subtraction.
#[test]
fn subtraction_keeps_a_ring_that_an_older_object_refers_to() {
    const DEAD_RING_LENGTH: i32 = 100_000;
    const LIVE_RING_LENGTH: i32 = 50_000;
    const CHAIN_LENGTH: i32 = 50_000;
    // In the small nursery, several epochs end while each ring is built.
    for nursery_bytes in [MIB / 4, 16 * MIB] {
        let mut config = make_config(Cycles::Subtract);
        config.heap.marking = Marking::Incremental;
        config.heap.nursery = Some(nursery_bytes);
        let mut program = Program::new(&config);
        // The older objects are so many that the later ones do not trigger a trial deletion of all objects.
        let older_bytes = program.run("set_array", 1).run("set_list", (1_500_000, 0)).collect();
        // The two rings stay below the 4 MiB that trigger a trial deletion. One that began while the first
        // ring was reachable would retain it, and later ones would not take it as a candidate.
        for length in [DEAD_RING_LENGTH, LIVE_RING_LENGTH] {
            program.run("attach_cycle", length).0.engine.collect_young().unwrap();
        }
        program.run("replace_elements", (1, CHAIN_LENGTH, 0));
        // The ring is freed in batches, and a pause between two of them reports only a part of it.
        let dead_ring_bytes = i64::from(DEAD_RING_LENGTH) * NODE_BYTES;
        program.allocate_garbage_until(|program| program.get_freed_bytes()[1] >= dead_ring_bytes);
        assert_eq!(program.get_freed_bytes()[1], dead_ring_bytes);
        assert_eq!(program.collect(), older_bytes + i64::from(LIVE_RING_LENGTH + CHAIN_LENGTH) * NODE_BYTES);
        assert_eq!(program.get_freed_bytes()[1], dead_ring_bytes);
    }
}

#[test]
fn cyclic_garbage_of_a_hundred_times_the_heap_needs_a_cycle_collector() {
    let churn = |cycles, is_cyclic| {
        let mut config = make_config(cycles);
        config.heap.limit = Some(8 * MIB);
        config.heap.verify = false;
        let mut program = Program::new(&config);
        // A ring is 24,000 bytes, and outlives two nurseries.
        program
            .run("set_array", 100)
            .0
            .call::<_, ()>("replace_elements", (36_000, 1000, is_cyclic))
            .map(|()| program.get_freed_bytes())
    };
    for cycles in CYCLE_COLLECTORS {
        let [_, by_cycle_collector] = churn(cycles, 1).unwrap();
        assert!(by_cycle_collector > 100 * 8 * MIB as i64, "{cycles}: {by_cycle_collector}");
    }
    assert!(churn(Cycles::None, 1).unwrap_err().to_string().contains("out of memory"));
    let [by_counting, by_cycle_collector] = churn(Cycles::None, 0).unwrap();
    assert!(
        by_counting > 100 * 8 * MIB as i64 && by_cycle_collector == 0,
        "{by_counting}, {by_cycle_collector}"
    );
}

/// Without a worker, all work outside pauses is done in assists, which have a deadline.
#[test]
fn no_pause_frees_a_long_chain() {
    const LENGTH: i64 = 5_000_000;
    let mut config = make_config(Cycles::None);
    config.heap.marking = Marking::Incremental;
    config.heap.verify = false;
    let mut program = Program::new(&config);
    program.run("set_list", (LENGTH as i32, 0)).collect();
    let [freed_before, _] = program.get_freed_bytes();
    program.run("clear_roots", ());
    let take_collections = record_collections(&program.0.engine);
    for _ in 0..3 {
        program.0.engine.collect_young().unwrap();
    }
    assert_eq!(program.get_freed_bytes()[0], freed_before);
    program
        .allocate_garbage_until(|program| program.get_freed_bytes()[0] >= freed_before + LENGTH * NODE_BYTES);
    assert!(take_collections().iter().all(|collection| collection.kind == CollectionKind::Young));
}

#[test]
fn the_verifier_reports_a_wrong_count_caused_by_the_blind_barrier() {
    let mut config = make_config(Cycles::None);
    config.heap.barrier = Barrier::Blind;
    let mut program = Program::new(&config);
    program.run("set_list", (3, 0)).collect();
    let error = program.run("store_each", ()).0.engine.collect_young().unwrap_err().to_string();
    assert!(error.contains("the object at 0x"), "{error}");
    assert!(error.contains("has a count of 1, but old objects refer to it 2 times"), "{error}");
}

#[test]
fn incompatible_options_are_rejected() {
    let mut tracing = make_config(Cycles::None);
    tracing.heap.mode = Mode::Precise;
    let mut cards = make_config(Cycles::Trace);
    cards.heap.barrier = Barrier::Card;
    for (config, reason) in [(tracing, "is for `gc refcount`"), (cards, "`barrier card` does not keep")] {
        assert!(config.validate().unwrap_err().to_string().contains(reason));
    }
}

/// The log of 16 MiB exceeds half of the runway. Without its pause, the first would be that of an idle heap.
#[test]
fn a_long_field_log_ends_its_epoch_without_any_allocation() {
    let mut program = Program::new(&make_config(Cycles::None));
    program.run("set_array", 2 << 20).collect();
    let (sender, receiver) = channel();
    program.0.engine.listen(move |event| {
        if let EventPayload::Collection(collection) = &event.payload {
            let _ = sender.send((collection.reason, collection.field_log));
        }
    });
    program.run("fill", (0, 1 << 20));
    let (reason, log_bytes) = receiver.recv().unwrap();
    assert_eq!(reason, CollectionReason::Timeout);
    // Half of the runway is over 12 MiB, and all the entries take 16 MiB, plus the buffers' headers.
    assert!((12 << 20..17 << 20).contains(&log_bytes), "{log_bytes}");
}
