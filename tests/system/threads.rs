//! Several threads on one heap.
//!
//! `spawn(function, argument)` starts a thread and returns its handle, counting from 1. `join(handle)` waits
//! for it. The *first thread* is the one on which the host calls an export.

use crate::support::{Fixture, iter_collecting_modes, make_stress_config};
use std::sync::{Arc, Barrier, Mutex, RwLock, mpsc};
use stillpoint::{
    Config, Engine, Error, ErrorKind, Linker, Mode, Module, PollKind, Result, Store, Trap, Val,
};
use stillpoint_bench::suite::SUITE;
use stillpoint_launcher::{Invocation, Program};

const THREADS: &str = r#"(module
  (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
  (import "stillpoint" "join" (func $join (param i32) (result anyref)))
  (type $box (struct (field i32)))
  (global $shared (mut anyref) (ref.null any))
  (table $table 0 anyref)
  (elem declare func $count $forever $trap $publish $grow)

  ;; Counts the leaves of a binary tree of threads.
  (func $count (export "count") (param $depth anyref) (result anyref) (local $child_depth anyref) (local $left i32)
    (if (ref.eq (ref.cast eqref (local.get $depth)) (ref.i31 (i32.const 0))) (then (return (struct.new $box (i32.const 1)))))
    (local.set $child_depth (ref.i31 (i32.sub (i31.get_u (ref.cast i31ref (local.get $depth))) (i32.const 1))))
    (local.set $left (call $spawn (ref.func $count) (local.get $child_depth)))
    (struct.new $box (i32.add
      (struct.get $box 0 (ref.cast (ref $box) (call $count (local.get $child_depth))))
      (struct.get $box 0 (ref.cast (ref $box) (call $join (local.get $left)))))))

  (func $forever (param anyref) (loop (global.set $shared (struct.new $box (i32.const 0))) (br 0)))
  (func $trap (param anyref) (global.set $shared (struct.new $box (i32.const 0))) (unreachable))
  (func (export "leave_running") (drop (call $spawn (ref.func $forever) (ref.null any))))
  (func (export "trap_elsewhere") (local $looping_thread i32)
    (local.set $looping_thread (call $spawn (ref.func $forever) (ref.null any)))
    (drop (call $spawn (ref.func $trap) (ref.null any)))
    (drop (call $join (local.get $looping_thread))))
  (func (export "trap_here") (drop (call $spawn (ref.func $forever) (ref.null any))) (unreachable))
  (func (export "join") (param i32) (drop (call $join (local.get 0))))

  (func $grow (param anyref) (result anyref)
    (loop $double (br_if $double (i32.lt_u (table.grow $table (ref.null any) (table.size $table)) (i32.const 500000))))
    (global.set $shared (ref.i31 (i32.const 1)))
    (ref.null any))
  (func (export "count_lost_writes") (result i32) (local $written i32) (local $lost i32)
    (drop (table.grow $table (ref.i31 (i32.const 0)) (i32.const 1)))
    (drop (call $spawn (ref.func $grow) (ref.null any)))
    (loop $next
      (local.set $lost (i32.add (local.get $lost)
        (i32.ne (local.get $written) (i31.get_u (ref.cast i31ref (table.get $table (i32.const 0)))))))
      (local.set $written (i32.and (i32.add (local.get $written) (i32.const 1)) (i32.const 0xffffff)))
      (table.set $table (i32.const 0) (ref.i31 (local.get $written)))
      (br_if $next (ref.is_null (global.get $shared))))
    (local.get $lost))

  (func $publish (param $element anyref) (result anyref) (drop (table.grow $table (local.get $element) (i32.const 100))) (ref.null any))
  (func (export "spin_on_a_table") (result i32)
    (drop (call $spawn (ref.func $publish) (struct.new $box (i32.const 9))))
    (loop $wait (br_if $wait (i32.eqz (table.size $table))))
    (struct.get $box 0 (ref.cast (ref $box) (table.get $table (i32.const 99))))))"#;

/// The first thread never joins the one that it spawns. The spawned thread traps or exits while the first
/// sleeps (`early`, `exit`), traps just as the first finishes (`race`, `race_to_exit`), or sleeps forever
/// before its trap (`late`). `leave_spinning` leaves it looping until the word at address 12 is set.
const UNJOINED: &str = r#"(module
  (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
  (memory (export "memory") 1 1 shared)
  (elem declare func $trap_immediately $trap_after_sleep $quit $set_flag_and_trap $spin)
  (func $sleep (drop (memory.atomic.wait32 (i32.const 0) (i32.const 0) (i64.const -1))))
  (func $set_flag (i32.atomic.store (i32.const 8) (i32.const 1)))
  (func $wait_for_flag (loop (br_if 0 (i32.eqz (i32.atomic.rmw.xchg (i32.const 8) (i32.const 0))))))
  (func $start (param funcref)
    (i32.atomic.store (i32.const 8) (i32.const 0))
    (drop (call $spawn (local.get 0) (ref.null any))))
  (func $trap_immediately (param anyref) unreachable)
  (func $trap_after_sleep (param anyref) (call $sleep) unreachable)
  (func $quit (param anyref) (call $exit (i32.const 7)))
  (func $set_flag_and_trap (param anyref) (i32.atomic.store (i32.const 8) (i32.const 1)) unreachable)
  (func $spin (param anyref) (call $set_flag) (loop (br_if 0 (i32.eqz (i32.atomic.load (i32.const 12))))))
  (func (export "early") (call $start (ref.func $trap_immediately)) (call $sleep))
  (func (export "late") (call $start (ref.func $trap_after_sleep)))
  (func (export "exit") (call $start (ref.func $quit)) (call $sleep))
  (func (export "race") (call $start (ref.func $set_flag_and_trap)) (call $wait_for_flag))
  (func (export "race_to_exit") (call $start (ref.func $set_flag_and_trap)) (call $wait_for_flag) (call $exit (i32.const 0)))
  (func (export "leave_spinning") (call $start (ref.func $spin)) (call $wait_for_flag)))"#;

/// `leave` spawns a thread, and waits in `wait_at_barrier` until that thread has entered the host function
/// `work`. It then returns, and leaves the spawned thread blocked in the host.
const HOST_CALLING_MODULE: &str = r#"(module
  (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
  (import "stillpoint" "join" (func $join (param i32)))
  (import "host" "work" (func $work))
  (import "host" "wait_at_barrier" (func $wait_at_barrier))
  (elem declare func $worker)
  (func $worker (param anyref) (call $work))
  (func $leave (export "leave") (drop (call $spawn (ref.func $worker) (ref.null any))) (call $wait_at_barrier))
  (func (export "trap") (call $leave) unreachable)
  (func (export "join") (call $wait_at_barrier) (call $join (i32.const 1)))
  (func (export "no_op")))"#;

/// Instantiates `HOST_CALLING_MODULE`. Its import `host.work` waits at the returned barrier twice, first to
/// meet `leave` and then to be released, and then calls the closure `work`.
fn make_hosted_fixture(work: impl Fn() -> Result<()> + Send + Sync + 'static) -> (Fixture, Arc<Barrier>) {
    let mut linker = Linker::new();
    let barrier = Arc::new(Barrier::new(2));
    stillpoint::threads::add_to_linker(&mut linker);
    let worker_barrier = barrier.clone();
    let caller_barrier = barrier.clone();
    linker.func_wrap("host", "wait_at_barrier", move || _ = caller_barrier.wait());
    linker.func_wrap("host", "work", move || {
        for _ in 0..2 {
            _ = worker_barrier.wait();
        }
        work()
    });
    (Fixture::with_linker(&Config::default(), HOST_CALLING_MODULE, &linker), barrier)
}

/// Returns configurations with a faulting poll (the default), a branching poll, and no polls.
fn list_poll_configs() -> [Config; 3] {
    let unpolled = Config { poll: PollKind::None, ..Config::with_mode(Mode::None) };
    [Config::default(), Config { poll: PollKind::Flag, ..Config::default() }, unpolled]
}

fn make_unjoined_fixture(config: &Config) -> Fixture {
    let mut linker = Linker::new();
    stillpoint::threads::add_to_linker(&mut linker);
    let exit = |status: i32| -> Result<()> { Err(ErrorKind::Exit(status).into()) };
    Fixture::with_linker(config, UNJOINED, linker.func_wrap("wasi_snapshot_preview1", "proc_exit", exit))
}

/// Instantiates `THREADS` under each collector, with a collection at every allocation.
fn iter_fixtures() -> impl Iterator<Item = Fixture> {
    let mut linker = Linker::new();
    stillpoint::threads::add_to_linker(&mut linker);
    iter_collecting_modes()
        .map(move |mode| Fixture::with_linker(&make_stress_config(mode, 1), THREADS, &linker))
}

#[test]
fn threads_start_and_end_during_safepoints() {
    for mut fixture in iter_fixtures() {
        let leaves: stillpoint::Ref = fixture.call("count", Val::I31(7)).unwrap();
        assert_eq!(leaves.get(&mut fixture.store, 0).unwrap().to_string(), "128");
    }
}

#[test]
fn threads_share_tables() {
    for mut fixture in iter_fixtures() {
        assert_eq!(fixture.call::<_, i32>("spin_on_a_table", ()).unwrap(), 9);
    }
}

#[test]
fn a_table_that_grows_keeps_other_threads_writes() {
    for mut fixture in iter_fixtures() {
        assert_eq!(fixture.call::<_, i32>("count_lost_writes", ()).unwrap(), 0);
    }
}

#[test]
fn a_trap_on_the_first_thread_ends_the_others() {
    for mut fixture in iter_fixtures() {
        assert_eq!(fixture.call::<_, ()>("trap_here", ()).unwrap_err().trap(), Some(Trap::Unreachable));
        assert!(fixture.call::<_, ()>("join", 1).unwrap_err().to_string().contains("1 is not the handle"));
    }
}

#[test]
fn a_trap_on_one_thread_ends_them_all() {
    for mut fixture in iter_fixtures() {
        let error = fixture.call::<_, ()>("trap_elsewhere", ()).unwrap_err();
        assert_eq!(
            (error.trap(), &error.backtrace().frames[0].function[..]),
            (Some(Trap::Unreachable), "trap")
        );
        assert!(fixture.call::<_, ()>("join", 77).unwrap_err().to_string().contains("77 is not the handle"));
    }
}

#[test]
fn a_call_reports_the_failure_of_a_thread_that_it_does_not_join() {
    let trapped = Err(Error::from(Trap::Unreachable).to_string());
    let cases = [
        ("early", trapped.clone()),
        ("exit", Err("exit with status 7".into())),
        ("race", trapped.clone()),
        ("race_to_exit", trapped),
        ("late", Ok(())),
    ];
    let format_error_kind = |error: Error| error.kind().to_string();
    for config in list_poll_configs() {
        let mut fixture = make_unjoined_fixture(&config);
        let module = Module::new(&fixture.engine, UNJOINED).unwrap();
        for (name, expected) in cases.iter().cycle().take(40 * cases.len()) {
            assert_eq!(
                &fixture.call::<_, ()>(name, ()).map_err(format_error_kind),
                expected,
                "{name} {}",
                config.poll
            );
            let invocation = Invocation { export_name: Some(name.to_string()), ..Invocation::default() };
            let outcome = Program::new(module.clone(), invocation).unwrap().run();
            assert_eq!(&outcome.map(drop).map_err(format_error_kind), expected, "{name} {}", config.poll);
        }
    }
}

#[test]
fn a_spinning_thread_blocks_neither_a_return_nor_dropping_the_store() {
    for config in list_poll_configs() {
        let mut fixture = make_unjoined_fixture(&config);
        let memory = fixture.instance.get_memory("memory").unwrap();
        fixture.call::<_, ()>("leave_spinning", ()).unwrap();
        drop(fixture);
        memory.write(12, &[1]).unwrap();
    }
}

#[test]
fn a_failure_between_calls_fails_the_next_one_only() {
    let (mut fixture, barrier) = make_hosted_fixture(|| Err(Error::host("late")));
    fixture.call::<_, ()>("leave", ()).unwrap();
    barrier.wait();
    let error = std::iter::repeat_with(|| fixture.call::<_, ()>("no_op", ())).find_map(Result::err).unwrap();
    assert_eq!(error.kind().to_string(), "late");
    fixture.call::<_, ()>("no_op", ()).unwrap();
}

#[test]
fn the_threads_of_a_failed_call_fail_no_later_one() {
    let (mut fixture, _) = make_hosted_fixture(|| Err(Error::host("late")));
    assert_eq!(fixture.call::<_, ()>("trap", ()).unwrap_err().trap(), Some(Trap::Unreachable));
    let error = fixture.call::<_, ()>("join", ()).unwrap_err();
    assert_eq!(error.kind().to_string(), "1 is not the handle of a thread that can be joined");
    fixture.call::<_, ()>("no_op", ()).unwrap();
}

#[test]
fn the_threads_of_a_failed_call_do_not_count_toward_the_thread_limit() {
    let source = r#"(module
      (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
      (import "host" "wait_at_barrier" (func $wait_at_barrier))
      (import "host" "block" (func $block (param anyref)))
      (elem declare func $block)
      (func $spawn_one (export "spawn_one") (drop (call $spawn (ref.func $block) (ref.null any))) (call $wait_at_barrier))
      (func (export "spawn_all") (loop (call $spawn_one) (br 0))))"#;
    let mut linker = Linker::new();
    // Spawned threads block on this lock until the test releases its write guard.
    let lock = Arc::new(RwLock::new(()));
    let barrier = Arc::new(Barrier::new(2));
    let worker_lock = lock.clone();
    let worker_barrier = barrier.clone();
    stillpoint::threads::add_to_linker(&mut linker);
    linker.func_wrap("host", "wait_at_barrier", move || _ = barrier.wait());
    linker.func_wrap("host", "block", move |_: Val| {
        worker_barrier.wait();
        drop(worker_lock.read());
    });
    let mut fixture =
        Fixture::with_linker(&Config { stack_size: 64 << 10, ..Config::default() }, source, &linker);
    let _write_guard = lock.write();
    assert!(matches!(fixture.call::<_, ()>("spawn_all", ()).unwrap_err().kind(), ErrorKind::Limit(_)));
    fixture.call::<_, ()>("spawn_one", ()).unwrap();
}

#[test]
fn a_spawned_thread_may_drop_its_store() {
    let store_slot = Arc::new(Mutex::new(None::<Store<()>>));
    let (sender, drop_notifications) = mpsc::channel();
    let worker_store_slot = store_slot.clone();
    let (mut fixture, barrier) = make_hosted_fixture(move || {
        drop(worker_store_slot.lock().unwrap().take());
        sender.send(()).map_err(Error::host)
    });
    fixture.call::<_, ()>("leave", ()).unwrap();
    *store_slot.lock().unwrap() = Some(fixture.store);
    barrier.wait();
    // The channel closes when the host function is freed.
    assert_eq!(drop_notifications.iter().count(), 1);
}

#[test]
fn dropping_a_store_ends_its_threads() {
    for mut fixture in iter_fixtures() {
        fixture.call::<_, ()>("leave_running", ()).unwrap();
        let Fixture { engine, store, .. } = fixture;
        drop(store);
        let allocated_bytes = engine.stats().allocated_bytes;
        engine.collect().unwrap();
        assert_eq!(engine.stats().allocated_bytes, allocated_bytes);
    }
}

#[test]
fn sixty_four_instances_share_a_heap() {
    for mode in iter_collecting_modes() {
        let splay = SUITE.iter().find(|builtin| builtin.name == "splay").unwrap();
        let module = Module::new(&Engine::new(&Config::with_mode(mode)).unwrap(), splay.source).unwrap();
        let invocation = Invocation {
            export_name: Some("main".into()),
            export_args: vec!["10".into()],
            thread_count: 64,
            ..Invocation::default()
        };
        let results = Program::new(module, invocation).unwrap().run().unwrap();
        // Each instance returns the benchmark's checksum at size 10.
        assert_eq!(results.iter().map(Val::to_string).collect::<Vec<_>>(), ["5928059667657140203"; 64]);
    }
}

#[test]
fn a_table_grows_concurrently_with_a_thread_that_has_no_polls() {
    let mut linker = Linker::new();
    stillpoint::threads::add_to_linker(&mut linker);
    let config = Config { poll: PollKind::None, ..Config::with_mode(Mode::None) };
    let mut fixture = Fixture::with_linker(&config, THREADS, &linker);
    assert_eq!(fixture.call::<_, i32>("count_lost_writes", ()).unwrap(), 0);
}

#[test]
fn results_that_no_join_can_return_are_not_roots() {
    let source = r#"(module
      (import "stillpoint" "spawn" (func $spawn (param funcref externref) (result i32)))
      (elem declare func $identity)
      (func $identity (param externref) (result externref) (local.get 0))
      (func (export "detach") (param externref) (drop (call $spawn (ref.func $identity) (local.get 0)))))"#;
    /// Sends a message when it is dropped.
    #[derive(Clone)]
    struct DropNotifier(mpsc::Sender<()>);
    impl Drop for DropNotifier {
        fn drop(&mut self) {
            let _ = self.0.send(());
        }
    }
    let engine = Engine::new(&Config::default()).unwrap();
    let (sender, thread_exits) = mpsc::channel();
    let mut store = Store::new(&engine, DropNotifier(sender)).unwrap();
    let mut linker = Linker::new();
    stillpoint::threads::add_to_linker(&mut linker);
    let instance = linker.instantiate(&mut store, &Module::new(&engine, source).unwrap()).unwrap();
    let data = Arc::new(());
    let argument = stillpoint::Ref::new_extern(&mut store, data.clone()).unwrap();
    instance.get_func("detach").unwrap().call(&mut store, &[Val::Ref(argument)]).unwrap();
    // The spawned thread drops its clone of the store's data after its results.
    thread_exits.recv().unwrap();
    engine.collect().unwrap();
    assert_eq!(Arc::strong_count(&data), 1);
}

#[test]
fn a_program_joins_a_thread_that_a_preloaded_module_spawned() {
    // `_initialize` waits 200 ms, so the thread returns before the program is instantiated.
    let library_source = r#"(module
      (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
      (type $box (struct (field i32)))
      (memory 1 1 shared)
      (global $handle (export "handle") (mut i32) (i32.const 0))
      (elem declare func $create_box)
      (func $create_box (param anyref) (result anyref) (struct.new $box (i32.const 42)))
      (func (export "_initialize")
        (global.set $handle (call $spawn (ref.func $create_box) (ref.null any)))
        (drop (memory.atomic.wait32 (i32.const 0) (i32.const 0) (i64.const 200_000_000)))))"#;
    let program_source = r#"(module
      (import "stillpoint" "join" (func $join (param i32) (result anyref)))
      (import "library" "handle" (global $handle (mut i32)))
      (type $box (struct (field i32)))
      (func (export "main") (result i32) (struct.get $box 0 (ref.cast (ref $box) (call $join (global.get $handle))))))"#;
    let engine = Engine::new(&Config::default()).unwrap();
    let invocation = Invocation { export_name: Some("main".into()), ..Invocation::default() };
    let mut program = Program::new(Module::new(&engine, program_source).unwrap(), invocation).unwrap();
    program.preload_module("library".into(), Module::new(&engine, library_source).unwrap());
    assert_eq!(program.run().unwrap()[0].to_string(), "42");
}
