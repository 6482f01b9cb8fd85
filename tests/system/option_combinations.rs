//! Checks the table of rejected options in `docs/design/collectors.md` against `Config::validate`.

use stillpoint::{Barrier, Config, Cycles, HeapScan, Marking, Mode, PollKind};
use strum::VariantArray;

/// Returns whether a row of the table rejects `config`. There is one term for each row, in the table's order.
fn is_documented_as_rejected(config: &Config) -> bool {
    let heap = &config.heap;
    // These collectors always trace the whole heap in one stop-the-world pause.
    let is_single_pause = matches!(heap.mode, Mode::Semispace | Mode::MarkCompact);
    let is_mark_sweep = matches!(heap.mode, Mode::MarkSweep | Mode::ConservativeMarkSweep);
    let collects = heap.mode != Mode::None;
    let has_young_generation = collects && !is_single_pause && !is_mark_sweep;
    let has_marking_cycle = is_mark_sweep && heap.marking != Marking::Stw;
    // Whether a barrier that supports marking cycles is explicitly selected. `Auto` lets the collector choose.
    let has_marker_barrier = !matches!(heap.barrier, Barrier::Auto | Barrier::None);
    let copies_young = matches!(heap.mode, Mode::Precise | Mode::MostlyCopying | Mode::Refcount);
    let moves_objects = is_single_pause || copies_young || heap.switchable;
    // `Blind` is a deliberately broken barrier, for testing the heap verifier. `cycles` selects how reference
    // counting frees cyclic garbage.
    let rows = [
        heap.barrier == Barrier::None && (has_young_generation || has_marking_cycle),
        heap.barrier == Barrier::Blind && !heap.verify,
        config.poll == PollKind::None && collects,
        is_single_pause && (heap.marking == Marking::Incremental || has_marker_barrier),
        heap.scan_heap == HeapScan::Conservative && moves_objects,
        heap.cycles != Cycles::Trace && heap.mode != Mode::Refcount,
        heap.mode == Mode::Refcount && heap.barrier == Barrier::Card,
        heap.switchable && !matches!(heap.mode, Mode::Precise | Mode::Conservative),
    ];
    rows.contains(&true)
}

/// Replaces each of `configs` with one copy for each of `values`.
fn vary_option<T: Copy>(configs: &mut Vec<Config>, values: &[T], set_option: fn(&mut Config, T)) {
    for mut config in std::mem::take(configs) {
        for &value in values {
            set_option(&mut config, value);
            configs.push(config.clone());
        }
    }
}

#[test]
fn exactly_the_documented_combinations_are_rejected() {
    let mut base = Config::default();
    base.heap.limit = Some(64 << 20);
    let mut configs = vec![base];
    let barriers =
        [Barrier::Auto, Barrier::None, Barrier::Card, Barrier::Satb, Barrier::Hybrid, Barrier::Blind];
    let markings = [Marking::Concurrent, Marking::Incremental, Marking::Stw];
    let cycles = [Cycles::Trace, Cycles::Subtract, Cycles::None];
    let scans = [HeapScan::Exact, HeapScan::Conservative];
    let polls = [PollKind::Page, PollKind::Flag, PollKind::Mprotect, PollKind::None];
    vary_option(&mut configs, Mode::VARIANTS, |config, mode| config.heap.mode = mode);
    vary_option(&mut configs, &barriers, |config, barrier| config.heap.barrier = barrier);
    vary_option(&mut configs, &markings, |config, marking| config.heap.marking = marking);
    vary_option(&mut configs, &cycles, |config, cycles| config.heap.cycles = cycles);
    vary_option(&mut configs, &scans, |config, scan| config.heap.scan_heap = scan);
    vary_option(&mut configs, &polls, |config, poll| config.poll = poll);
    vary_option(&mut configs, &[false, true], |config, verify| config.heap.verify = verify);
    vary_option(&mut configs, &[false, true], |config, switchable| config.heap.switchable = switchable);
    for config in configs {
        assert_eq!(config.validate().is_err(), is_documented_as_rejected(&config), "{config:?}");
    }
}
