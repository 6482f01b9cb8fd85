//! Runs programs in a range of small heaps, where eden shrinks, moves and is promoted in place.

use crate::support::{Fixture, make_deterministic_config};
use stillpoint::{Mode, Trap};
use stillpoint_bench::suite::SUITE;

/// Returns the checksum of a built-in program, or `None` if it runs out of memory in a heap of `limit_bytes`.
fn run_in_heap(mode: Mode, name: &str, size: i32, limit_bytes: usize) -> Option<i64> {
    let mut config = make_deterministic_config(mode);
    config.heap.limit = Some(limit_bytes);
    let program = SUITE.iter().find(|program| program.name == name).unwrap();
    let mut linker = stillpoint::Linker::new();
    for import_name in ["request_start", "request_end"] {
        linker.func_wrap("stillpoint", import_name, || {});
    }
    let result = Fixture::with_linker(&config, program.source, &linker).call("main", size);
    result.inspect_err(|error| assert_eq!(error.trap(), Some(Trap::OutOfMemory), "{error}")).ok()
}

#[test]
fn a_program_that_fits_in_one_heap_gives_the_same_result_in_every_larger_one() {
    for mode in [Mode::Precise, Mode::Conservative, Mode::MostlyCopying] {
        let limits = (3500..10_000).step_by(600).map(|limit_kib| limit_kib << 10);
        let results = Vec::from_iter(limits.map(|limit_bytes| run_in_heap(mode, "server", 200, limit_bytes)));
        let failure_count = results.iter().take_while(|result| result.is_none()).count();
        assert!((1..5).contains(&failure_count), "{mode}: {results:?}");
        assert!(
            results[failure_count..].iter().all(|&result| result == Some(-6131829070596831250)),
            "{mode}: {results:?}"
        );
    }
}
