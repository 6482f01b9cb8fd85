//! Strip mining, which makes a counted loop poll once in each *strip* of `strip_length` iterations. With a
//! length of 0 the loop never polls, and `None` selects a length of about a microsecond.

use crate::support::Fixture;
use stillpoint::{Config, Tier};

fn make_strip_config(strip_length: Option<u32>) -> Config {
    Config { tier: Tier::Optimized, strip_mine: strip_length, ..Config::default() }
}

/// Returns the WAT of a function whose loop hashes the values of its induction variable. A second exit
/// ends a loop that would wrap around.
fn format_counted_loop(comparison: &str, step: i32, is_top_tested: bool) -> String {
    let condition = format!("(i32.{comparison} (local.get $index) (local.get $limit))");
    let (top_branch, bottom_branch) = if is_top_tested {
        (format!("(br_if $done (i32.eqz {condition}))"), "(br $next)".to_owned())
    } else {
        (String::new(), format!("(br_if $next {condition})"))
    };
    format!(
        r#"(func (export "{comparison} {step} {is_top_tested}") (param $index i32) (param $limit i32) (result i64)
          (local $hash i64) (local $iterations i64)
          (block $done (loop $next {top_branch}
            (local.set $hash (i64.add (i64.mul (local.get $hash) (i64.const 31)) (i64.extend_i32_u (local.get $index))))
            (local.set $index (i32.add (local.get $index) (i32.const {step})))
            (br_if $done (i64.eq (local.tee $iterations (i64.add (local.get $iterations) (i64.const 1))) (i64.const 100)))
            {bottom_branch}))
          (i64.add (local.get $hash) (local.get $iterations)))"#
    )
}

#[test]
fn strip_mining_does_not_change_results() {
    let comparisons = ["lt_s", "lt_u", "le_s", "le_u", "gt_s", "gt_u", "ge_s", "ge_u", "ne", "eq"];
    let loop_variants =
        comparisons.iter().flat_map(|&comparison| [1, -1, 3, -8].map(|step| (comparison, step)));
    let loop_variants: Vec<_> = loop_variants
        .flat_map(|(comparison, step)| [(comparison, step, false), (comparison, step, true)])
        .collect();
    let functions: String = loop_variants
        .iter()
        .map(|&(comparison, step, is_top_tested)| format_counted_loop(comparison, step, is_top_tested))
        .collect();
    let source = format!("(module {functions})");
    let bounds = [0, 1, 7, 24, -1, -20, i32::MAX, i32::MAX - 9, i32::MIN, i32::MIN + 9];
    let run_loops = |config: &Config| {
        let mut fixture = Fixture::new(config, &source);
        let mut results = Vec::new();
        for (comparison, step, is_top_tested) in &loop_variants {
            let name = format!("{comparison} {step} {is_top_tested}");
            for start in bounds {
                for limit in bounds {
                    let hash = fixture.call::<_, i64>(&name, (start, limit)).unwrap();
                    results.push((hash, name.clone(), (start, limit)));
                }
            }
        }
        results
    };
    let expected_results = run_loops(&Config { tier: Tier::Baseline, ..Config::default() });
    for strip_length in [None, Some(0), Some(1), Some(5), Some(u32::MAX)] {
        let actual_results = run_loops(&make_strip_config(strip_length));
        for (actual, expected) in actual_results.iter().zip(&expected_results) {
            assert_eq!(actual, expected, "{strip_length:?}");
        }
    }
}

/// Interrupts a loop that counts up to `limit`, and returns its counter at the next poll.
fn measure_count_at_interrupt(strip_length: u32, limit: u32) -> u32 {
    let source = r#"(module (memory (export "memory") 1 1 shared)
      (func (export "count") (param $limit i32) (local $index i32)
        (loop $next
          (i32.atomic.store (i32.const 0) (local.tee $index (i32.add (local.get $index) (i32.const 1))))
          (br_if $next (i32.lt_u (local.get $index) (local.get $limit))))))"#;
    let mut fixture = Fixture::new(&make_strip_config(Some(strip_length)), source);
    let memory = fixture.instance.get_memory("memory").unwrap();
    let interrupt = fixture.store.interrupt_handle();
    let read_count = || {
        let mut bytes = [0; 4];
        memory.read(0, &mut bytes).unwrap();
        u32::from_le_bytes(bytes)
    };
    std::thread::scope(|scope| {
        scope.spawn(|| fixture.call::<_, ()>("count", limit.cast_signed()).is_ok());
        while read_count() == 0 {}
        interrupt.interrupt();
    });
    read_count()
}

#[test]
fn a_counted_loop_polls_at_the_end_of_each_strip_or_never() {
    assert_eq!(measure_count_at_interrupt(100_001, u32::MAX) % 100_001, 0);
    // The next poll precedes the last iteration, which is the first not to pass the exit test.
    assert!(measure_count_at_interrupt(0, 20_000_000) >= 20_000_000 - 1);
}
