//! Generates modules that are each large in one dimension, in patterns that real compilers emit. Each module
//! exports `main`, which returns a checksum that the generator also computes.

/// A module in the text format, and the expected result of its `main`.
pub struct GeneratedModule {
    pub text: String,
    pub expected_checksum: i32,
}

/// A generator of modules that are large in one dimension.
pub struct ModuleShape {
    pub name: &'static str,
    /// The number of repetitions in a module of full size.
    pub full_count: u32,
    /// Generates a module with the given number of repetitions.
    pub generate: fn(u32) -> GeneratedModule,
}

pub const SHAPES: [ModuleShape; 14] = [
    ModuleShape { name: "many-functions", full_count: 10_000, generate: generate_many_functions },
    ModuleShape {
        name: "many-locals",
        full_count: 28_000,
        generate: |count| generate_many_locals(count, 1, BodyKind::StraightLine),
    },
    ModuleShape {
        name: "many-locals-hot",
        full_count: 28_000,
        generate: |count| generate_many_locals(count, HOT_CALL_COUNT, BodyKind::StraightLine),
    },
    ModuleShape {
        name: "many-locals-loop",
        full_count: 28_000,
        generate: |count| generate_many_locals(count, 20, BodyKind::Loop),
    },
    ModuleShape { name: "deep-matches", full_count: 8000, generate: generate_deep_matches },
    ModuleShape { name: "deep-operands", full_count: 20_000, generate: generate_deep_operands },
    ModuleShape { name: "guarded-operands", full_count: 8000, generate: generate_guarded_operands },
    ModuleShape { name: "branch-table", full_count: 16_000, generate: generate_branch_table },
    ModuleShape { name: "sequential-loops", full_count: 8000, generate: generate_sequential_loops },
    ModuleShape { name: "nested-loops", full_count: 4000, generate: generate_nested_loops },
    ModuleShape { name: "sequential-tries", full_count: 8000, generate: generate_sequential_tries },
    ModuleShape { name: "nested-tries", full_count: 4000, generate: generate_nested_tries },
    ModuleShape { name: "straight-line", full_count: 12_000, generate: generate_straight_line },
    ModuleShape { name: "initialiser", full_count: 14_000, generate: generate_initializer },
];

/// The definitions that all modules share. `$mix` computes [`mix_checksum`], and `$cons` builds a list of boxed
/// or unboxed numbers. `$zero` is always zero, but it is mutable and exported, so no compiler can fold it.
const PRELUDE: &str = r#"
    (type $cell (struct (field eqref) (field eqref)))
    (type $counter (struct (field (mut i32))))
    (tag $error (param i32))
    (global $zero (export "zero") (mut i32) (i32.const 0))
    (func $mix (param i32 i32) (result i32) (i32.add (i32.mul (local.get 0) (i32.const 31)) (local.get 1)))
    (func $cons (param eqref eqref) (result eqref) (struct.new $cell (local.get 0) (local.get 1)))
    (func $length (param $list eqref) (param $so_far i32) (result i32)
      (if (i32.eqz (ref.test (ref $cell) (local.get $list))) (then (return (local.get $so_far))))
      (return_call $length (struct.get $cell 1 (ref.cast (ref $cell) (local.get $list)))
        (i32.add (local.get $so_far) (i32.const 1))))
    (func $throw_if_odd (param i32)
      (if (i32.and (i32.add (local.get 0) (global.get $zero)) (i32.const 1)) (then (throw $error (local.get 0)))))"#;

/// The number of times that `main` calls `$work`, unless a shape needs another count.
const DEFAULT_CALL_COUNT: u32 = 3;
/// The number of times that `main` calls `$work` in the shape `many-locals-hot`.
const HOT_CALL_COUNT: u32 = 10_000;

/// The control flow of the function that `generate_many_locals` generates.
#[derive(PartialEq)]
enum BodyKind {
    StraightLine,
    /// The body is inside a loop that runs once.
    Loop,
}

fn mix_checksum(checksum: i32, value: u32) -> i32 {
    checksum.wrapping_mul(31).wrapping_add(value as i32)
}

fn join_lines(indices: impl Iterator<Item = u32>, format_line: impl Fn(u32) -> String) -> String {
    indices.map(|index| format_line(index) + "\n").collect()
}

/// Builds a module whose `main` returns the sum of `$work(0)` to `$work(call_count - 1)`. `fields` must
/// define `$work`, and `compute_result` must compute the same function.
fn build_module(fields: &str, call_count: u32, compute_result: impl Fn(u32) -> i32) -> GeneratedModule {
    let text = format!(
        r#"(module {PRELUDE} {fields}
        (func (export "main") (result i32) (local $call i32) (local $sum i32)
          (loop $again
            (local.set $sum (i32.add (local.get $sum) (call $work (i32.add (local.get $call) (global.get $zero)))))
            (br_if $again (i32.lt_u (local.tee $call (i32.add (local.get $call) (i32.const 1))) (i32.const {call_count}))))
          (local.get $sum)))"#
    );
    let expected_checksum = (0..call_count).map(compute_result).fold(0, i32::wrapping_add);
    GeneratedModule { text, expected_checksum }
}

/// Builds a module whose `$work` runs `body`, which updates the parameter `$sum`, and then returns `$sum`.
fn build_single_function_module(
    locals: &str,
    body: &str,
    compute_result: impl Fn(i32) -> i32,
) -> GeneratedModule {
    let function = format!("(func $work (param $sum i32) (result i32) {locals} {body} (local.get $sum))");
    build_module(&function, DEFAULT_CALL_COUNT, |call_index| compute_result(call_index as i32))
}

/// Imitates the Virgil compiler's output: many classes, preallocated objects in globals, and a dispatch table
/// for each family of methods.
fn generate_many_functions(function_count: u32) -> GeneratedModule {
    const TABLE_COUNT: u32 = 147;
    /// Each hierarchy has one base class, followed by its direct subclasses.
    const CLASSES_PER_HIERARCHY: u32 = 8;
    const STEPS_PER_FUNCTION: usize = 4;
    /// One function in this many is called.
    const CALL_PERIOD: usize = 25;

    let is_base_class = |class_index: u32| class_index.is_multiple_of(CLASSES_PER_HIERARCHY);
    let class_count = function_count * 7 / 5;
    let types = join_lines(0..class_count, |index| {
        if is_base_class(index) {
            return format!(
                "(type $c{index} (sub (struct (field i32) (field (mut i32)) (field (mut eqref)))))"
            );
        }
        let base_index = index - index % CLASSES_PER_HIERARCHY;
        format!(
            "(type $c{index} (sub $c{base_index} (struct (field i32) (field (mut i32)) (field (mut eqref)) (field i64))))"
        )
    });
    let globals = join_lines(0..function_count, |index| {
        let parent =
            if index == 0 { "ref.null eq".to_owned() } else { format!("global.get $g{}", index / 2) };
        let subclass_field = if is_base_class(index) { "" } else { "(i64.const 1)" };
        format!(
            "(global $g{index} (ref $c{index}) (struct.new $c{index} (i32.const {index}) (i32.const 0) ({parent}) {subclass_field}))"
        )
    });
    let tables = join_lines(0..TABLE_COUNT, |table_index| {
        let function_indices = (table_index..function_count).step_by(TABLE_COUNT as usize);
        let methods = join_lines(function_indices, |index| format!("$f{index}"));
        format!("(table $t{table_index} funcref (elem {methods}))")
    });
    let functions = join_lines(0..function_count, |index| {
        let step = format!(
            "(if (i32.lt_s (struct.get $c{index} 1 (local.get $this)) (i32.const 0))
               (then (struct.set $c{index} 2 (local.get $this) (call $cons (local.get $this) (ref.null eq)))))
             (local.set $sum (call $mix (local.get $sum) (struct.get $c{index} 0 (local.get $this))))"
        );
        format!(
            "(func $f{index} (type $method) (param $object eqref) (param $sum i32) (result i32) (local $this (ref $c{index}))
               (local.set $this (ref.cast (ref $c{index}) (local.get $object))) {} (local.get $sum))",
            step.repeat(STEPS_PER_FUNCTION)
        )
    });
    let iter_called_indices = || (0..function_count).step_by(CALL_PERIOD);
    let calls = join_lines(iter_called_indices(), |index| {
        let table_index = index % TABLE_COUNT;
        let slot_index = index / TABLE_COUNT;
        format!(
            "(local.set $sum (call_indirect $t{table_index} (type $method) (global.get $g{index}) (local.get $sum) (i32.const {slot_index})))"
        )
    });
    let fields = format!(
        "(rec {types}) (type $method (func (param eqref i32) (result i32))) {tables} {globals} {functions}
         (func $work (param $sum i32) (result i32) {calls} (local.get $sum))"
    );
    build_module(&fields, 1, |_| {
        iter_called_indices().flat_map(|index| [index; STEPS_PER_FUNCTION]).fold(0, mix_checksum)
    })
}

/// Imitates the CertiCoq compiler's output, in which each value has its own local. Half of the locals are live
/// across all the allocations and calls, and the function ends in a tail call.
fn generate_many_locals(local_count: u32, call_count: u32, body_kind: BodyKind) -> GeneratedModule {
    // Local 0 is the parameter, and local 1 is always null.
    let half_count = local_count / 2;
    let definitions = join_lines(2..half_count + 2, |index| match index % 4 {
        0 => format!("(local.set {index} (call $cons (local.get 1) (local.get {})))", index - 1),
        1 => format!("(local.set {index} (struct.new $cell (local.get 1) (local.get {})))", index - 1),
        _ => format!("(local.set {index} (ref.i31 (i32.const {})))", index % 64),
    });
    let uses = join_lines(half_count + 2..2 * half_count + 2, |index| {
        format!(
            "(local.set {index} (struct.new $cell (local.get {}) (local.get {})))",
            index - half_count,
            index - 1
        )
    });
    let body = if body_kind == BodyKind::Loop {
        format!("(loop {definitions} {uses} (br_if 0 (global.get $zero)))")
    } else {
        definitions + &uses
    };
    let function = format!(
        "(func $work (param i32) (result i32) (local {}) {body}
           (return_call $length (local.get {}) (call $length (local.get 5) (local.get 0))))",
        "eqref ".repeat(local_count as usize + 1),
        2 * half_count + 1
    );
    // The length of the list in a local that `definitions` sets. By `local_index % 4`, the local holds one
    // cell, two cells, or an `i31` (twice).
    let get_list_length = |local_index: u32| [1, 2, 0, 0][local_index as usize % 4];
    let last_list_length = half_count + get_list_length(half_count + 1);
    build_module(&function, call_count, |call_index| {
        (call_index + get_list_length(5) + last_list_length) as i32
    })
}

/// Imitates CertiCoq's pattern matches, each of which nests the rest of the function in one of its arms.
fn generate_deep_matches(depth: u32) -> GeneratedModule {
    let arms = join_lines(2..depth + 2, |index| {
        format!(
            "(local.set {index} (call $cons (ref.i31 (local.get 0)) (local.get {})))
             (ref.test (ref i31) (local.get {index})) if (return_call $length (local.get {}) (i32.const 0)) else",
            index - 1,
            index / 2
        )
    });
    let function = format!(
        "(func $work (param i32) (result i32) (local {}) {arms}
           (return_call $length (local.get {}) (local.get 0)) {} unreachable)",
        "eqref ".repeat(depth as usize + 1),
        depth + 1,
        "end ".repeat(depth as usize)
    );
    build_module(&function, DEFAULT_CALL_COUNT, |call_index| (call_index + depth) as i32)
}

/// Generates a list literal, whose elements stay on the operand stack while the later ones are allocated.
fn generate_deep_operands(element_count: u32) -> GeneratedModule {
    let elements = "(struct.new $counter (local.get $sum))\n".repeat(element_count as usize);
    let cons_calls = "(call $cons)\n".repeat(element_count as usize);
    let body =
        format!("{elements} (ref.null eq) {cons_calls} (local.get $sum) (call $length) (local.set $sum)");
    build_single_function_module("", &body, |sum| sum + element_count as i32)
}

/// Generates a list literal inside a `try_table`. Calls and blocks produce the elements, and `operand_count`
/// integers are on the operand stack below them.
fn generate_guarded_operands(operand_count: u32) -> GeneratedModule {
    let pair_count = operand_count / 2;
    let element_count = 2 * pair_count;
    let integers =
        join_lines(0..operand_count, |index| format!("(i32.add (local.get $sum) (i32.const {index}))"));
    let element_pair = "(call $cons (ref.null eq) (ref.null eq))
        (block (result eqref) (br_if 0 (ref.null eq) (global.get $zero)) drop (struct.new_default $counter))\n";
    let body = format!(
        "block try_table (catch_all 0) {integers} {} (ref.null eq) {} (i32.const 0) (call $length) {} (return) end end",
        element_pair.repeat(pair_count as usize),
        "(call $cons)\n".repeat(element_count as usize),
        "(call $mix)\n".repeat(operand_count as usize)
    );
    build_single_function_module("", &body, |sum| {
        let mut result = element_count as i32;
        for index in (0..operand_count).rev() {
            result = mix_checksum(sum + index as i32, result as u32);
        }
        result
    })
}

/// Generates an interpreter's dispatch loop, which executes each arm once.
fn generate_branch_table(arm_count: u32) -> GeneratedModule {
    let blocks = "block ".repeat(arm_count as usize);
    let targets = join_lines(0..arm_count, |index| index.to_string());
    let arms = join_lines(0..arm_count, |index| {
        format!("end (local.set $sum (call $mix (local.get $sum) (i32.const {index}))) br $next")
    });
    let body = format!(
        "block $done loop $next {blocks} (local.tee $pc (i32.add (local.get $pc) (i32.const 1))) br_table $done {targets} $done {arms} end end"
    );
    build_single_function_module("(local $pc i32)", &body, |sum| (0..arm_count).fold(sum, mix_checksum))
}

/// Generates consecutive loops, each of which allocates three list cells.
fn generate_sequential_loops(loop_count: u32) -> GeneratedModule {
    let single_loop = "(local.set $left (i32.const 3))
        (loop (local.set $list (struct.new $cell (ref.null eq) (local.get $list)))
          (br_if 0 (local.tee $left (i32.sub (local.get $left) (i32.const 1)))))\n";
    let body = single_loop.repeat(loop_count as usize)
        + "(local.set $sum (call $length (local.get $list) (local.get $sum)))";
    build_single_function_module("(local $left i32) (local $list eqref)", &body, |sum| {
        sum + 3 * loop_count as i32
    })
}

/// Generates nested loops, each of which runs once and allocates one list cell.
fn generate_nested_loops(depth: u32) -> GeneratedModule {
    let loop_start = "loop (local.set $list (struct.new $cell (ref.null eq) (local.get $list)))\n";
    let loop_end = "(br_if 0 (global.get $zero)) end\n";
    let body = loop_start.repeat(depth as usize)
        + &loop_end.repeat(depth as usize)
        + "(local.set $sum (call $length (local.get $list) (local.get $sum)))";
    build_single_function_module("(local $list eqref)", &body, |sum| sum + depth as i32)
}

/// Generates consecutive `try_table` blocks, of which every second one catches an exception.
fn generate_sequential_tries(try_count: u32) -> GeneratedModule {
    let body = join_lines(0..try_count, |index| {
        format!(
            "(local.set $sum (call $mix (local.get $sum) (block (result i32)
               (try_table (catch $error 0) (call $throw_if_odd (i32.const {index}))) (i32.const 0))))"
        )
    });
    build_single_function_module("", &body, |sum| {
        (0..try_count).map(|index| if index % 2 == 1 { index } else { 0 }).fold(sum, mix_checksum)
    })
}

/// Generates nested `try_table` blocks. The innermost call throws, and each handler throws to the next.
fn generate_nested_tries(depth: u32) -> GeneratedModule {
    let try_start = "block (result i32) try_table (catch $error 0) (call $throw_if_odd (i32.const 0))\n";
    let try_end = "end unreachable end (local.set $sum (call $mix (local.get $sum)))\n";
    let body = try_start.repeat(depth as usize)
        + &format!("(call $throw_if_odd (i32.const 1)) {try_end}").repeat(depth as usize);
    build_single_function_module("", &body, |sum| (0..depth).fold(sum, |sum, _| mix_checksum(1, sum as u32)))
}

/// Generates a single basic block of arithmetic, loads and stores.
fn generate_straight_line(step_count: u32) -> GeneratedModule {
    let steps = join_lines(0..step_count, |index| {
        format!(
            "(struct.set $counter 0 (local.get $box)
               (i32.add (i32.mul (struct.get $counter 0 (local.get $box)) (i32.const 31)) (i32.const {index})))"
        )
    });
    let body = format!(
        "(local.set $box (struct.new $counter (local.get $sum))) {steps}
         (local.set $sum (struct.get $counter 0 (local.get $box)))"
    );
    build_single_function_module("(local $box (ref $counter))", &body, |sum| {
        (0..step_count).fold(sum, mix_checksum)
    })
}

/// Generates a function that runs once and stores the program's initial objects in globals, one at a time.
fn generate_initializer(step_count: u32) -> GeneratedModule {
    const GLOBAL_COUNT: u32 = 1000;
    let globals =
        join_lines(0..GLOBAL_COUNT, |index| format!("(global $g{index} (mut eqref) (ref.null none))"));
    let steps = join_lines(0..step_count, |index| {
        let target_global = index % GLOBAL_COUNT;
        let referenced_global = index * 7 % GLOBAL_COUNT;
        format!(
            "(global.set $g{target_global} (struct.new $cell
               (struct.new $cell (struct.new $counter (i32.const {index})) (global.get $g{referenced_global}))
               (global.get $g{target_global})))"
        )
    });
    let fields = format!(
        "{globals} (func $work (param i32) (result i32) {steps} (call $length (global.get $g0) (i32.const 0)))"
    );
    build_module(&fields, 1, |_| step_count.div_ceil(GLOBAL_COUNT) as i32)
}
