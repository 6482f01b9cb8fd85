//! Stack watermarks: a pause scans only the frames that have run since the previous scan.
//!
//! Under `Marking::Incremental` no background thread marks, so the tests advance the marker with
//! `mark_one_step`, which scans one gray object. `collections.old` counts the completed marking cycles.

use crate::support::{Fixture, record_collections};
use std::time::Duration;
use stillpoint::{Barrier, Caller, Config, Linker, Marking, Mode, Trap};

/// Each frame of `descend` holds the only reference to a box with its depth, and checks it on the way back. The
/// import `bottom` decides whether the innermost frame returns, throws or traps. The frame at depth `$catch_at`
/// catches the exception, and none does if that is 0. Every 2048th frame calls the import `step` as it returns.
/// The results are the number of frames that returned, and half of that number.
const DEEP_RECURSION: &str = r#"(module
  (import "host" "bottom" (func $bottom (result i32)))
  (import "host" "step" (func $step))
  ;; Its field is written, so that the compiler cannot eliminate the box.
  (type $box (struct (field (mut i64))))
  (func (export "clear") (param (ref $box)) (struct.set $box 0 (local.get 0) (i64.const 0)))
  (tag $leave)
  (global $escaped (mut anyref) (ref.null any))
  (func $box (param $depth i32) (result (ref $box)) (local $box (ref $box))
    (global.set $escaped (local.tee $box (struct.new $box (i64.extend_i32_u (local.get $depth)))))
    (global.set $escaped (ref.null any))
    (local.get $box))
  (func $pass (param $depth i32) (param $catch_at i32) (result i32 f64)
    (return_call $descend (local.get $depth) (local.get $catch_at)))
  (func $descend (export "descend") (param $depth i32) (param $catch_at i32) (result i32 f64)
    (local $box (ref $box)) (local $sum i32) (local $half f64)
    (if (i32.eqz (local.get $depth))
      (then
        (block $go (block $trap (block $throw (br_table $go $throw $trap (call $bottom))) (throw $leave)) (unreachable))
        (return (i32.const 0) (f64.const 0))))
    (local.set $box (call $box (local.get $depth)))
    (block $done
      (if (i32.eq (local.get $depth) (local.get $catch_at))
        (then
          (try_table (catch $leave $done) (call $pass (i32.sub (local.get $depth) (i32.const 1)) (i32.const 0)) (drop) (drop))
          (unreachable)))
      (call $pass (i32.sub (local.get $depth) (i32.const 1)) (local.get $catch_at))
      (local.set $half) (local.set $sum))
    (if (i32.eqz (i32.and (local.get $depth) (i32.const 2047))) (then (call $step)))
    (if (i64.ne (struct.get $box 0 (local.get $box)) (i64.extend_i32_u (local.get $depth))) (then (unreachable)))
    (i32.add (local.get $sum) (i32.const 1))
    (f64.add (local.get $half) (f64.const 0.5))))"#;

const RETURN: i32 = 0;
const THROW: i32 = 1;
const TRAP: i32 = 2;
/// Far more frames than a pause may scan.
const DEPTH: i32 = 60_000;

fn iter_configs() -> impl Iterator<Item = Config> {
    let pair_with_barriers = |mode| [Barrier::Satb, Barrier::Card].map(|barrier| (mode, barrier));
    let tracing =
        [Mode::Precise, Mode::Conservative, Mode::MarkSweep].into_iter().flat_map(pair_with_barriers);
    tracing.chain([(Mode::Refcount, Barrier::Satb)]).map(|(mode, barrier)| {
        let mut config = Config::with_mode(mode);
        config.heap.barrier = barrier;
        config.heap.marking = Marking::Incremental;
        config.heap.verify = true;
        config
    })
}

/// Returns a linker whose imports start a marking cycle in the innermost frame, and advance it
/// incrementally as the stack unwinds. `bottom` returns `RETURN`, `THROW` or `TRAP`.
fn make_linker(bottom: impl Fn(&mut Caller<()>) -> i32 + Send + Sync + 'static) -> Linker<()> {
    let mut linker = Linker::new();
    linker.func_wrap("host", "bottom", move |mut caller: Caller<()>| {
        caller.engine().begin_marking().map(|()| bottom(&mut caller))
    });
    linker.func_wrap("host", "step", |caller: Caller<()>| {
        for _ in 0..10_000 {
            _ = caller.engine().mark_one_step();
        }
        caller.engine().collect_young()
    });
    linker
}

#[test]
fn returns_and_exceptions_pass_the_watermark_while_the_marker_scans_the_stack() {
    for config in iter_configs() {
        for (action, catch_at, frames) in [(RETURN, 0, DEPTH), (THROW, 40_000, DEPTH - 39_999)] {
            let mut fixture = Fixture::with_linker(&config, DEEP_RECURSION, &make_linker(move |_| action));
            let results = fixture.call::<_, (i32, f64)>("descend", (DEPTH, catch_at)).unwrap();
            assert_eq!(results, (frames, f64::from(frames) / 2.0), "{config:?}");
            assert!(fixture.engine.stats().collections.old > 0, "{config:?}");
        }
    }
}

/// The stack is shallow, so the initial mark scans all of it for the marker. Under `Mode::Refcount` that pause
/// must also count the references in those frames, or their objects would be freed by counting.
#[test]
fn objects_of_unwound_frames_are_not_freed_during_marking() {
    for mut config in iter_configs() {
        // The initial mark must read all 200 frames. A pause is always granted a fixed fraction of its work
        // budget, even past its deadline, and with this goal the frames fit in that fraction.
        config.heap.pause_goal = Some(Duration::from_secs(1));
        let mut fixture = Fixture::with_linker(&config, DEEP_RECURSION, &make_linker(|_| TRAP));
        let error = fixture.call::<_, (i32, f64)>("descend", (200, 0)).unwrap_err();
        assert_eq!(error.trap(), Some(Trap::Unreachable));
        while fixture.engine.mark_one_step() {}
        fixture.engine.collect_young().unwrap();
        let stats = fixture.engine.stats();
        let freed = stats.counters.0.get("bytes_freed_by_counting").copied().unwrap_or(0);
        assert_eq!((stats.collections.old, freed), (1, 0), "{config:?}");
        // The 200 boxes of 16 bytes were promoted, except under `MarkSweep`, which has one generation.
        assert!(config.heap.mode == Mode::MarkSweep || stats.promoted_bytes >= 200 * 16, "{config:?}");
    }
}

#[test]
fn a_trap_in_a_nested_call_passes_the_watermark_and_has_its_backtrace() {
    for config in iter_configs() {
        let bottom_call_count = std::sync::atomic::AtomicU32::new(0);
        let call_nested = move |caller: &mut Caller<()>| {
            if bottom_call_count.fetch_add(1, std::sync::atomic::Ordering::Relaxed) > 0 {
                return TRAP;
            }
            let descend = crate::embedding::get_exported_func(caller, "descend")
                .typed::<(i32, i32), (i32, f64)>()
                .unwrap();
            let error = descend.call(caller, (500, 0)).unwrap_err();
            assert_eq!(error.trap(), Some(Trap::Unreachable));
            let frames = &error.backtrace().frames;
            // A backtrace is truncated to 64 frames.
            assert!(frames.len() == 64 && frames.iter().all(|frame| frame.function == "descend"), "{error}");
            RETURN
        };
        let mut fixture = Fixture::with_linker(&config, DEEP_RECURSION, &make_linker(call_nested));
        assert_eq!(fixture.call::<_, (i32, f64)>("descend", (DEPTH, 0)).unwrap().0, DEPTH, "{config:?}");
    }
}

/// An object stays young through at most one pause. After two young collections, the unchanged frames therefore
/// refer only to old objects, and later ones skip them.
#[test]
fn frames_that_have_not_run_are_scanned_only_twice() {
    for mode in [Mode::Precise, Mode::Conservative] {
        let mut config = Config::with_mode(mode);
        // A nursery of a fixed size is traced regardless of the pause budget.
        config.heap.nursery = Some(32 << 20);
        let mut linker = make_linker(|_| RETURN);
        linker.func_wrap("host", "bottom", |caller: Caller<()>| {
            let take_collections = record_collections(caller.engine());
            for _ in 0..4 {
                caller.engine().collect_young().unwrap();
            }
            let scanned_bytes: Vec<_> =
                take_collections().iter().map(|collection| collection.work.stack_bytes).collect();
            assert!(
                scanned_bytes[0] > 16 * DEPTH as usize && scanned_bytes[2..] == [0, 0],
                "{scanned_bytes:?}"
            );
            RETURN
        });
        let mut fixture = Fixture::with_linker(&config, DEEP_RECURSION, &linker);
        assert_eq!(fixture.call::<_, (i32, f64)>("descend", (DEPTH, 0)).unwrap().0, DEPTH);
    }
}

/// Under incremental update (`Barrier::Card`), a remark must rescan the frames that have run since the last
/// pause. Here those are always more than one pause may scan.
#[test]
fn a_cycle_ends_although_a_deep_stack_is_rebuilt_before_every_pause() {
    let mut config = Config::default();
    config.heap.barrier = Barrier::Card;
    config.heap.marking = Marking::Incremental;
    let mut linker = Linker::new();
    linker.func_wrap("host", "step", || ()).func_wrap("host", "bottom", |caller: Caller<()>| {
        while caller.engine().mark_one_step() {}
        caller.engine().collect_young().map(|()| RETURN)
    });
    let mut fixture = Fixture::with_linker(&config, DEEP_RECURSION, &linker);
    fixture.engine.begin_marking().unwrap();
    for _ in 0..8 {
        _ = fixture.call::<_, (i32, f64)>("descend", (DEPTH, 0)).unwrap();
    }
    let collections = fixture.engine.stats().collections;
    assert!(collections.old > 0 && collections.full == 0, "{collections:?}");
}

/// Another thread collects while the unwinder searches a deep stack for the handler.
#[test]
fn an_exception_and_its_handler_survive_collections_during_the_search() {
    const THROWER: &str = r#"(module
      (type $box (struct (field i32)))
      (tag $boxed (param (ref $box)))
      (global $held (mut (ref null $box)) (ref.null $box))
      (func $descend (param $depth i32) (result i32)
        (if (i32.eqz (local.get $depth)) (then (throw $boxed (struct.new $box (i32.const 40)))))
        (i32.add (call $descend (i32.sub (local.get $depth) (i32.const 1))) (local.get $depth)))
      (func (export "run") (param $depth i32) (result i32) (local $local_box (ref $box))
        (global.set $held (local.tee $local_box (struct.new $box (i32.const 2))))
        (global.set $held (ref.null $box))
        (block $caught (result (ref $box))
          (try_table (catch $boxed $caught) (drop (call $descend (local.get $depth))))
          (unreachable))
        (i32.add (struct.get $box 0) (struct.get $box 0 (local.get $local_box)))))"#;
    for mode in [Mode::Precise, Mode::Conservative, Mode::Semispace] {
        let mut config = Config::with_mode(mode);
        config.heap.pause_goal = Some(Duration::from_secs(60));
        config.heap.verify = true;
        let mut fixture = Fixture::new(&config, THROWER);
        let engine = fixture.engine.clone();
        std::thread::scope(|scope| {
            let throwing_thread =
                scope.spawn(|| (0..100).all(|_| fixture.call::<_, i32>("run", DEPTH).unwrap() == 42));
            while !throwing_thread.is_finished() {
                engine.collect_young().unwrap();
                std::thread::sleep(Duration::from_micros(100));
            }
            assert!(throwing_thread.join().unwrap(), "{mode}");
        });
    }
}
