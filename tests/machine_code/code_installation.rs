//! Tests installing code while the program runs. The engine links code with the `cranelift-jit` crate, which
//! was not designed for that.

use crate::listing::load_module;
use std::thread;
use stillpoint::{Config, Linker, Mode, Module, Optimization, Store, Tier};

fn call_main(module: &Module, argument: i64) -> i64 {
    let mut store = Store::new(module.engine(), ()).unwrap();
    let instance = Linker::new().instantiate(&mut store, module).unwrap();
    instance.get_typed_func("main").unwrap().call(&mut store, argument).unwrap()
}

/// `Tier::Stress` optimizes `$sum` after a few calls, so during the recursion. It is compiled once in each
/// tier.
#[test]
fn a_function_is_replaced_while_its_old_code_is_on_the_stack() {
    let definitions = "(func $sum (export \"main\") (param i64) (result i64)
        (if (i64.eqz (local.get 0)) (then (return (i64.const 0))))
        (i64.add (call $sum (i64.sub (local.get 0) (i64.const 1))) (local.get 0)))";
    let module = load_module(&Config { tier: Tier::Stress, ..Config::default() }, definitions);
    assert_eq!(call_main(&module, 100), 5050);
    let stats = module.engine().stats();
    assert_eq!(stats.functions_compiled, 2);
    assert_eq!(stats.functions_optimized, 1);
}

/// Each call goes to a function that is not compiled yet. Its arguments are the only references to new objects, and
/// do not all fit in registers. The collecting thread cannot choose where it stops the caller, but the caller spends
/// nearly all of its time compiling.
#[test]
fn arguments_survive_collections_during_lazy_compilation() {
    const FUNCTION_COUNT: i64 = 60;
    const ARGUMENT_COUNT: i64 = 9;
    let params = "(ref $box) ".repeat(ARGUMENT_COUNT as usize);
    let sum: String = (0..ARGUMENT_COUNT)
        .map(|index| format!("(i64.add (struct.get $box 0 (local.get {index})))"))
        .collect();
    let boxes = "(struct.new $box (local.get 0))".repeat(ARGUMENT_COUNT as usize);
    let mut callees = String::new();
    let mut calls = String::new();
    for index in 0..FUNCTION_COUNT {
        callees += &format!("(func $f{index} (param {params}) (result i64) (i64.const 0) {sum})");
        calls += &format!("(i64.add (call $f{index} {boxes}))");
    }
    let definitions = format!(
        "(type $box (struct (field i64))) {callees}
         (func (export \"main\") (param i64) (result i64) (i64.const 0) {calls})"
    );
    for mode in [Mode::Precise, Mode::Conservative] {
        let mut config = Config { tier: Tier::Optimized, ..Config::with_mode(mode) };
        config.disabled.push(Optimization::Inlining);
        config.heap.verify = true;
        let module = load_module(&config, &definitions);
        thread::scope(|scope| {
            let caller = scope.spawn(|| call_main(&module, 7));
            while !caller.is_finished() {
                module.engine().collect_young().unwrap();
            }
            assert_eq!(caller.join().unwrap(), 7 * ARGUMENT_COUNT * FUNCTION_COUNT, "{mode}");
        });
    }
}
