//! Stopping running code from another thread.
//!
//! A `Flag` poll is a branch. A `Page` or `Mprotect` poll is a load that faults when a stop is requested:
//! `Page` redirects the load to a protected page, and `Mprotect` protects the page that it reads. A *probe*
//! (`probe_safepoint`) stops every thread and resumes it at once.

use crate::support::Fixture;
use stillpoint::events::{EventPayload, Safepoint};
use stillpoint::{Config, PollKind, Tier};

/// The loop makes no call and allocates nothing, and holds two young objects in registers.
/// It sets byte 0 of the memory in each iteration, and ends when the host sets byte 1.
const SPIN: &str = r#"(module
  (type $counter (struct (field (mut i64))))
  (memory (export "memory") 1 1 shared)
  (global $escaped (mut anyref) (ref.null any))
  (func (export "spin") (result i64 i64) (local $a (ref $counter)) (local $b (ref $counter)) (local $iterations i64)
    (global.set $escaped (local.tee $a (struct.new $counter (i64.const 0))))
    (global.set $escaped (local.tee $b (struct.new $counter (i64.const 0))))
    (global.set $escaped (ref.null any))
    (loop $next
      (struct.set $counter 0 (local.get $a) (i64.add (struct.get $counter 0 (local.get $a)) (i64.const 1)))
      (local.get $a) (local.set $a (local.get $b)) (local.set $b)
      (local.set $iterations (i64.add (local.get $iterations) (i64.const 1)))
      (i32.store8 (i32.const 0) (i32.const 1))
      (br_if $next (i32.eqz (i32.load8_u (i32.const 1)))))
    (local.get $iterations)
    (i64.add (struct.get $counter 0 (local.get $a)) (struct.get $counter 0 (local.get $b)))))"#;

#[test]
fn a_call_free_loop_is_stopped_and_resumes_with_moved_references() {
    for poll in [PollKind::Page, PollKind::Mprotect, PollKind::Flag] {
        // Baseline code calls the runtime periodically, and could be stopped there instead of at a poll.
        let mut config = Config { poll, tier: Tier::Optimized, ..Config::default() };
        config.heap.verify = true;
        let mut fixture = Fixture::new(&config, SPIN);
        let engine = fixture.engine.clone();
        let memory = fixture.instance.get_memory("memory").unwrap();
        let spinner = std::thread::spawn(move || fixture.call::<_, (i64, i64)>("spin", ()).unwrap());
        for _ in 0..3 {
            let mut has_iterated = [0];
            memory.write(0, &has_iterated).unwrap();
            while has_iterated == [0] {
                memory.read(0, &mut has_iterated).unwrap();
            }
            engine.collect_young().unwrap();
        }
        memory.write(1, &[1]).unwrap();
        let (iteration_count, counter_sum) = spinner.join().unwrap();
        assert_eq!(iteration_count, counter_sum);
        let stats = engine.stats();
        // Two objects of 16 bytes, copied to the survivor space and then promoted.
        assert_eq!(stats.moved_bytes, 64);
        assert_eq!(stats.poll_faults, if poll == PollKind::Flag { 0 } else { 3 }, "{poll}");
    }
}

/// Each export runs practically forever unless it polls. Each does so in only one way (a loop, tail calls or
/// recursion), so one kind of poll cannot stand in for another.
#[test]
fn every_infinite_path_has_a_poll() {
    let source = r#"(module
      (memory (export "memory") 1 1 shared)
      (func $running (i32.store8 (i32.const 0) (i32.const 1)))
      (func (export "loop") (call $running) (loop (br 0)))
      (func $ping (return_call $pong))
      (func $pong (return_call $ping))
      (func (export "tail_calls") (call $running) (return_call $ping))
      (func $split (param $n i32)
        (if (local.get $n) (then (call $split (i32.sub (local.get $n) (i32.const 1))) (call $split (i32.sub (local.get $n) (i32.const 1))))))
      (func (export "recursion") (call $running) (call $split (i32.const 100))))"#;
    for poll in [PollKind::Page, PollKind::Mprotect, PollKind::Flag] {
        let pair_with_tiers =
            |export| [Tier::Baseline, Tier::Optimized, Tier::Adaptive].map(|tier| (export, tier));
        for (export, tier) in ["loop", "tail_calls", "recursion"].into_iter().flat_map(pair_with_tiers) {
            let mut fixture = Fixture::new(&Config { poll, tier, ..Config::default() }, source);
            let engine = fixture.engine.clone();
            let interrupt = fixture.store.interrupt_handle();
            let memory = fixture.instance.get_memory("memory").unwrap();
            let runner = std::thread::spawn(move || fixture.call::<_, ()>(export, ()));
            let mut is_running = [0];
            while is_running == [0] {
                memory.read(0, &mut is_running).unwrap();
            }
            for _ in 0..20 {
                engine.probe_safepoint();
                engine.handshake();
            }
            engine.collect().unwrap();
            interrupt.interrupt();
            assert_eq!(
                runner.join().unwrap().unwrap_err().trap(),
                Some(stillpoint::Trap::Interrupt),
                "{poll} {export} {tier}"
            );
            // Each stop records one time: the 20 probes and the collection. A handshake is not a stop.
            assert_eq!(engine.stats().time_to_safepoint_us.count, 21);
        }
    }
}

/// The runtime splits a long bulk operation into chunks. `$bulk` has no poll of its own, so a thread can stop
/// there only between two chunks. Each probe comes after a new loop iteration has begun, and nearly all of an
/// iteration is spent in `$bulk`. `slowest_location` is where the last thread stopped.
#[test]
fn a_long_bulk_operation_is_stopped_midway() {
    const LENGTH: usize = 1 << 20;
    for (element, operation) in [
        (
            "i64",
            "array.copy $array $array (global.get $array) (i32.const 1) (global.get $array) (i32.const 0)",
        ),
        ("anyref", "array.fill $array (global.get $array) (i32.const 0) (global.get $array)"),
        ("i8", "array.init_data $array $bytes (global.get $array) (i32.const 0) (i32.const 0)"),
    ] {
        let source = format!(
            r#"(module
              (type $array (array (mut {element})))
              (memory (export "memory") 1 1 shared)
              (data $bytes "{}")
              (global $array (ref $array) (array.new_default $array (i32.const {})))
              (func $bulk ({operation} (i32.const {LENGTH})))
              (func (export "main")
                (loop $next
                  (i32.store8 (i32.const 0) (i32.const 1))
                  (call $bulk)
                  (br_if $next (i32.eqz (i32.load8_u (i32.const 1)))))))"#,
            "x".repeat(LENGTH),
            LENGTH + 1
        );
        let mut fixture = Fixture::new(&Config { tier: Tier::Optimized, ..Config::default() }, &source);
        let engine = fixture.engine.clone();
        let memory = fixture.instance.get_memory("memory").unwrap();
        let (sender, stopped_functions) = std::sync::mpsc::channel();
        engine.listen(move |event| {
            if let EventPayload::Safepoint(Safepoint { slowest_location: Some(location), .. }) =
                &event.payload
            {
                _ = sender.send(location.function.clone());
            }
        });
        let runner = std::thread::spawn(move || fixture.call::<_, ()>("main", ()).unwrap());
        let stops_midway = (0..1000).any(|_| {
            let mut has_iterated = [0];
            memory.write(0, &has_iterated).unwrap();
            while has_iterated == [0] {
                memory.read(0, &mut has_iterated).unwrap();
            }
            engine.probe_safepoint();
            stopped_functions.try_iter().any(|function| function == "bulk")
        });
        memory.write(1, &[1]).unwrap();
        runner.join().unwrap();
        assert!(stops_midway, "{operation}");
    }
}
