//! Tests optimized code under data races. Two threads may call any module's code, whatever it imports.
//!
//! `Tier::Stress` optimizes a function almost at once, with feedback from its first calls.

use crate::support::Fixture;
use stillpoint::{Config, Linker, Mode, Module, PollKind, Tier};

/// Runs the exports `first` and `second` of `library` concurrently. If it exports `warm_up`, that runs before
/// the module that spawns threads is loaded.
fn run_race(config: &Config, library: &str) {
    let main_source = r#"(module
      (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
      (import "stillpoint" "join" (func $join (param i32)))
      (import "library" "first" (func $first))
      (import "library" "second" (func $second))
      (func $other (export "other") (param anyref) (call $second))
      (func (export "main") (call $spawn (ref.func $other) (ref.null any)) (call $first) (call $join)))"#;
    let mut fixture = Fixture::new(config, library);
    let mut linker = Linker::new();
    if fixture.instance.get_func("warm_up").is_some() {
        fixture.call::<_, ()>("warm_up", ()).unwrap();
    }
    stillpoint::threads::add_to_linker(&mut linker);
    linker.instance("library", &fixture.instance);
    let main_module = Module::new(&fixture.engine, main_source).unwrap();
    fixture.instance = linker.instantiate(&mut fixture.store, &main_module).unwrap();
    fixture.call::<_, ()>("main", ()).unwrap();
}

/// Returns a module in which `first` spins until `condition` holds, and `second` executes `write` after
/// observing many iterations of that loop. A loop that never observes the write traps, so that the test
/// fails instead of hanging. The word at address 0 becomes 1 after the write.
fn build_spin_wait_source(condition: &str, write: &str) -> String {
    format!(
        r#"(module
      (type $cell (struct (field (mut i32))))
      (type $cells (array (mut i32)))
      (type $link (struct (field (mut (ref null $cell)))))
      (memory 1 1 shared)
      (global $flag (mut i32) (i32.const 0))
      (global $copy (mut i32) (i32.const 0))
      (global $cell (ref $cell) (struct.new_default $cell))
      (global $cells (ref $cells) (array.new_default $cells (i32.const 1)))
      (global $link (ref $link) (struct.new_default $link))
      (global $iterations (mut i32) (i32.const 0))
      (func (export "first") (local $iterations i32) (local $iterations_after_write i32) (local $previous_flag i32)
        (if {condition} (then (return)))
        (loop $spin
          (if {condition} (then (return)))
          (global.set $iterations (local.tee $iterations (i32.add (local.get $iterations) (i32.const 1))))
          (local.set $iterations_after_write (i32.add (local.get $iterations_after_write) (i32.load (i32.const 0))))
          (br_if $spin (i32.lt_u (local.get $iterations_after_write) (i32.const 1000))))
        (unreachable))
      (func (export "second")
        (loop $wait (atomic.fence) (br_if $wait (i32.lt_u (global.get $iterations) (i32.const 100_000))))
        {write}
        (i32.atomic.store (i32.const 0) (i32.const 1))))"#
    )
}

#[test]
fn a_spin_loop_observes_a_write_by_another_thread() {
    let set_flag = "(global.set $flag (i32.const 1))";
    for (condition, write) in [
        ("(global.get $flag)", set_flag),
        ("(struct.get $cell 0 (global.get $cell))", "(struct.set $cell 0 (global.get $cell) (i32.const 1))"),
        (
            "(array.get $cells (global.get $cells) (i32.const 0))",
            "(array.set $cells (global.get $cells) (i32.const 0) (i32.const 1))",
        ),
        (
            "(ref.test (ref $cell) (struct.get $link 0 (global.get $link)))",
            "(struct.set $link 0 (global.get $link) (global.get $cell))",
        ),
        ("(i32.load (i32.const 4))", "(i32.store (i32.const 4) (i32.const 1))"),
        // The loaded value reaches the exit condition in the next iteration, through a local or a global.
        ("(local.get $previous_flag) (local.set $previous_flag (global.get $flag))", set_flag),
        ("(global.get $copy) (global.set $copy (global.get $flag))", set_flag),
    ] {
        for tier in [Tier::Baseline, Tier::Optimized, Tier::Stress] {
            println!("{tier}: {condition}");
            run_race(&Config { tier, ..Config::default() }, &build_spin_wait_source(condition, write));
        }
    }
}

/// Cranelift reuses a load unless a store or a poll comes between, so this loop has neither.
#[test]
fn a_spin_loop_without_polls_reloads_its_condition() {
    let config = Config { poll: PollKind::None, tier: Tier::Optimized, ..Config::with_mode(Mode::None) };
    let source = r#"(module (memory 1 1 shared)
      (func (param $address i32)
        (if (i32.load (local.get $address)) (then (return)))
        (loop $spin (br_if $spin (i32.eqz (i32.load (local.get $address)))))))"#;
    let module = Module::new(&stillpoint::Engine::new(&config).unwrap(), source).unwrap();
    let is_hot = true;
    let clif = module.listing(0, is_hot).unwrap().clif;
    // The Cranelift IR must have one load before the loop, and one within it.
    assert!(clif.matches("load.i32").count() >= 2, "{clif}");
}

/// Outlining omits the path that throws from `$check`'s inlined copy, which calls the real function instead.
/// That function reads the flag again, and may find it clear and return normally. The loop ends once 20,000
/// exceptions have been thrown.
#[test]
fn an_outlined_path_tolerates_its_condition_changing() {
    let library = r#"(module
      (global $flag (mut i32) (i32.const 0))
      (global $remaining (mut i32) (i32.const 20_000))
      (tag $error (param i32 i32 i32 i32 i32 i32 i32 i32))
      (func $check (result i32)
        (if (global.get $flag) (then (throw $error
          (global.get $remaining) (global.get $remaining) (global.get $remaining) (global.get $remaining)
          (global.get $remaining) (global.get $remaining) (global.get $remaining) (global.get $remaining))))
        (i32.const 1))
      (func $once
        (block $caught
          (try_table (catch_all $caught) (drop (call $check)))
          (return))
        (global.set $remaining (i32.sub (global.get $remaining) (i32.const 1))))
      (func (export "warm_up") (local $iterations i32)
        (loop $next
          (call $once)
          (br_if $next (i32.lt_u (local.tee $iterations (i32.add (local.get $iterations) (i32.const 1))) (i32.const 1000)))))
      (func (export "first") (loop $next (call $once) (br_if $next (global.get $remaining))))
      (func (export "second")
        (loop $next
          (global.set $flag (i32.const 1)) (atomic.fence)
          (global.set $flag (i32.const 0)) (atomic.fence)
          (br_if $next (global.get $remaining)))))"#;
    let config = Config { tier: Tier::Stress, ..Config::default() };
    // On one core the failing interleaving may never occur, so the machine code is checked too.
    let mut fixture = Fixture::new(&config, "(module)");
    let module = Module::new(&fixture.engine, library).unwrap();
    fixture.instance = Linker::new().instantiate(&mut fixture.store, &module).unwrap();
    fixture.call::<_, ()>("warm_up", ()).unwrap();
    // The optimized code of `$once`. `in once > check` marks inlined code, and `check` alone marks a real call.
    let is_hot = true;
    let code = module.listing(1, is_hot).unwrap().machine_code;
    assert!(
        code.contains("; in once > check") && code.contains("; check"),
        "the throwing path must be outlined: {code}"
    );
    assert!(!code.contains("traps: unreachable"), "{code}");
    run_race(&config, library);
}
