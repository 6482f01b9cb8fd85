//! Tests that back-to-back explicit collections leave other threads time to run.

use crate::support::Fixture;
use stillpoint::{Caller, Config, Linker, Tier};

/// `count_stalls` returns how often a spinning thread made no iteration during two collections in a row.
const SOURCE: &str = r#"(module
  (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
  (import "host" "collect" (func $collect))
  (global $iteration_count (mut i64) (i64.const 0))
  (elem declare func $count_forever)
  (func $count_forever (param anyref)
    (loop $again (global.set $iteration_count (i64.add (global.get $iteration_count) (i64.const 1))) (br $again)))
  (func (export "count_stalls") (param $round_count i32) (result i32) (local $before i64) (local $stall_count i32)
    (drop (call $spawn (ref.func $count_forever) (ref.null any)))
    (loop $wait (br_if $wait (i64.eqz (global.get $iteration_count))))
    (loop $next_round
      (local.set $before (global.get $iteration_count))
      (call $collect)
      (call $collect)
      (local.set $stall_count (i32.add (local.get $stall_count) (i64.eq (global.get $iteration_count) (local.get $before))))
      (br_if $next_round (local.tee $round_count (i32.sub (local.get $round_count) (i32.const 1)))))
    (local.get $stall_count)))"#;

#[test]
fn a_blocked_thread_runs_between_two_collections() {
    let mut linker = Linker::new();
    stillpoint::threads::add_to_linker(&mut linker);
    linker.func_wrap("host", "collect", |caller: Caller<()>| caller.engine().collect());
    let config = Config { tier: Tier::Optimized, ..Config::default() };
    let mut fixture = Fixture::with_linker(&config, SOURCE, &linker);
    // A stopped thread spins briefly before it sleeps. Listeners run during the pause, so this one makes the
    // pause long enough for that thread to sleep. It then needs time to wake before the next collection stops
    // it.
    fixture.engine.listen(|_| std::thread::sleep(std::time::Duration::from_micros(300)));
    assert_eq!(fixture.call::<_, i32>("count_stalls", 50).unwrap(), 0);
}
