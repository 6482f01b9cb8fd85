//! Generated workloads match their computed peak live bytes, checksum and stack size.
//!
//! `Workload::new(seed, scale)` generates a program whose sizes and work are proportional to `scale`. It runs a
//! sequence of *phases*, each of which fills and mutates a data structure. The expected values are computed
//! from the program's table of phases, without running it.

use crate::support::iter_collecting_modes;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use stillpoint::events::{CollectionKind, EventPayload};
use stillpoint::{Config, Engine, Mode, Tier};
use stillpoint_bench::workload::Workload;

/// An upper bound on what the computed peak omits: the table of phases and the threads' state.
const UNCOUNTED_BYTES: u64 = 4 << 10;

#[test]
fn computed_peak_live_bytes_match_a_full_collection() {
    for workload in (0..40).map(|seed| Workload::new(seed, 0.02)) {
        // Semispace leaves no holes between objects, so `used_after` is exact.
        let engine = Engine::new(&Config::with_mode(Mode::Semispace)).unwrap();
        let peak_bytes = Arc::new(AtomicU64::new(0));
        let listener_peak_bytes = peak_bytes.clone();
        engine.listen(move |event| {
            // Both kinds trace the whole heap: `Old` when the policy schedules it, and `Full` on request.
            if let EventPayload::Collection(collection) = &event.payload
                && matches!(collection.kind, CollectionKind::Old | CollectionKind::Full)
            {
                listener_peak_bytes.fetch_max(collection.used_after as u64, Relaxed);
            }
        });
        assert_eq!(workload.run_collecting_at_peaks(&engine).unwrap().checksum, workload.compute_checksum());
        let actual_bytes = peak_bytes.load(Relaxed);
        let expected_bytes = workload.compute_peak_live_bytes();
        assert!(
            (expected_bytes..expected_bytes + UNCOUNTED_BYTES).contains(&actual_bytes),
            "seed {}: {actual_bytes} bytes, not {expected_bytes}: {}",
            workload.seed(),
            workload.describe()
        );
    }
}

#[test]
fn the_checksum_does_not_depend_on_the_collector() {
    for workload in (0..6).map(|seed| Workload::new(seed, 0.02)) {
        for mode in iter_collecting_modes() {
            let mut config = Config::with_mode(mode);
            config.heap.verify = true;
            let results = workload.run(&Engine::new(&config).unwrap()).unwrap();
            assert_eq!(
                results.checksum,
                workload.compute_checksum(),
                "seed {} under {mode}",
                workload.seed()
            );
        }
    }
}

#[test]
fn the_required_stack_size_suffices_in_every_tier() {
    // The stack must be large relative to 1 MiB, to which its size is rounded.
    let is_deep = |workload: &Workload| workload.get_required_stack_size() > 4 << 20;
    let workload = (0..).map(|seed| Workload::new(seed, 0.2)).find(is_deep).unwrap();
    for tier in [Tier::Baseline, Tier::Adaptive, Tier::Optimized] {
        let config = Config { tier, stack_size: workload.get_required_stack_size(), ..Config::default() };
        assert_eq!(
            workload.run(&Engine::new(&config).unwrap()).unwrap().checksum,
            workload.compute_checksum()
        );
    }
}

/// The workload recurses deeply, through an optimized function that saves values around infrequent calls. If those
/// slots kept what earlier frames had left in them, a conservative scan would retain 150 MiB of dead arrays.
#[test]
fn unwritten_save_slots_of_a_deep_recursion_retain_no_garbage() {
    let mut config = Config::with_mode(Mode::Conservative);
    config.heap.deterministic = true;
    let engine = Engine::new(&config).unwrap();
    Workload::new(5060, 1.0).run(&engine).unwrap();
    assert!(engine.stats().peak_heap_bytes < 48 << 20, "{:?}", engine.stats());
}
