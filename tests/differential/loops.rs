//! Generates loops over arrays, in the shapes that the loop passes transform: affine indices, several exits, rare
//! calls that change invariant locations, switches, short branches and boxed values.
//!
//! Each function takes a start and a limit. Most calls stay within the arrays, and the others begin or end at a
//! boundary. Each iteration stores its sum in a global, so a trap in the wrong iteration changes the outcomes.

use crate::test_case::{Call, TestCase};
use fastrand::Rng;
use stillpoint::Val;

const FUNCTION_COUNT: usize = 4;
/// Loops over this many elements allocate, and so collect, in every iteration.
const SHORT_LENGTH: i32 = 48;
/// Loops over this many elements become hot with a high trip count.
const LONG_LENGTH: i32 = 3000;
const CALLS_PER_FUNCTION: usize = 40;

struct LoopGenerator {
    rng: Rng,
    array_length: i32,
}

impl LoopGenerator {
    fn choose<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.rng.usize(..items.len())]
    }

    /// Generates an expression that is affine in `$i`. Arrays are three times as long as the loop's range.
    fn generate_index(&mut self) -> String {
        let offset = self.rng.i32(-1..4);
        let length = self.array_length;
        let index = match self.rng.u8(..7) {
            0 => format!("(i32.add (i32.shl (local.get $i) (i32.const 1)) (i32.const {offset}))"),
            1 => format!("(i32.sub (i32.const {length}) (local.get $i))"),
            2 => "(i32.add (i32.mul (i32.const 3) (local.get $i)) (global.get $base))".into(),
            3 => "(i32.add (local.get $i) (struct.get $state $offset (global.get $state)))".into(),
            4 => "(local.get $j)".into(),
            _ => format!("(i32.add (local.get $i) (i32.const {offset}))"),
        };
        match self.rng.u8(..6) {
            0 => format!("(i31.get_s (ref.i31 {index}))"),
            1 => format!("(i32.shr_s (i32.shl {index} (i32.const 1)) (i32.const 1))"),
            _ => index,
        }
    }

    fn generate_value(&mut self) -> String {
        match self.rng.u8(..6) {
            0 => self.generate_index(),
            1 => "(local.get $sum)".into(),
            2 => format!("(array.get_u $bytes (global.get $bytes) {})", self.generate_index()),
            _ => format!(
                "(array.get $numbers (struct.get $state $numbers (global.get $state)) {})",
                self.generate_index()
            ),
        }
    }

    fn generate_comparison(&mut self) -> &'static str {
        self.choose(&["lt_s", "lt_u", "le_s", "le_u", "gt_s", "gt_u", "ge_s", "ge_u", "ne", "eq"])
    }

    /// Generates a `br_table` whose cases yield constants, or else compute their values.
    fn generate_switch(&mut self) -> String {
        let case_count = self.choose(&[2, 3, 7, 40]);
        let is_constant = self.rng.bool();
        let entries: String =
            (0..case_count + 3).map(|_| format!("$case{} ", self.rng.usize(..case_count))).collect();
        let mask = self.choose(&[3, 7, 63, -1]);
        let mut code = format!("(br_table {entries} (i32.and {} (i32.const {mask})))", self.generate_value());
        for case in 0..case_count {
            let constant = format!("(i32.const {})", self.rng.i32(..));
            let value = if is_constant { constant } else { format!("(i32.xor {constant} (local.get $i))") };
            code = format!("(block $case{case} {code}) (br $result {value})");
        }
        format!("(block $result (result i32) {code})")
    }

    fn generate_term(&mut self) -> String {
        let value = self.generate_value();
        let other_value = self.generate_value();
        let comparison = self.generate_comparison();
        match self.rng.u8(..7) {
            0 => self.generate_switch(),
            1 => format!(
                "(if (result i32) (i32.{comparison} {value} (i32.const 100))
                   (then (i32.add (local.get $i) (i32.const 5))) (else (local.get $j)))"
            ),
            2 => {
                format!("(i32.{comparison} (i31.get_s (call $compare {value} {other_value})) (i32.const 0))")
            }
            3 => format!("(call $find (global.get $ids) (i64.const {}))", self.rng.u8(..8)),
            _ => value,
        }
    }

    fn generate_statement(&mut self) -> String {
        let term = self.generate_term();
        let index = self.generate_index();
        let accumulate =
            format!("(local.set $sum (i32.add (i32.mul (local.get $sum) (i32.const 31)) {term}))");
        let kind_count = if self.array_length == SHORT_LENGTH { 12 } else { 10 };
        match self.rng.u8(..kind_count) {
            0 => format!("(array.set $numbers (struct.get $state $numbers (global.get $state)) {index} {term})"),
            1 => format!("(if (i32.eqz (i32.and (local.get $sum) (i32.const {}))) (then (call $change_state)))", self.choose(&[7, 255])),
            2 => format!("(if (i32.and {term} (i32.const 1)) (then (array.set $bytes (global.get $bytes) {index} (local.get $sum))))"),
            3 => format!("(br_if $done (i32.{} {index} (i32.const {})))", self.choose(&["eq", "gt_s", "ge_u"]), self.array_length - 5),
            4 => format!(
                "(local.set $level (f64.{} (f64.div (f64.add (local.get $level) (f64.convert_i32_s {term})) (f64.const {})) (f64.const {})))",
                self.choose(&["min", "max"]),
                self.choose(&["2", "-0.25", "3", "0x1p1023"]),
                self.choose(&["0", "-0", "1000", "-inf"]),
            ),
            5 => format!(
                "(local.set $k (i32.const {})) (loop $inner {accumulate} (local.set $sum (i32.xor (local.get $sum) (local.get $k)))
                   (br_if $inner (i32.lt_s (local.tee $k (i32.add (local.get $k) (i32.const 1))) (i32.const 2))))",
                self.rng.i32(-3..3)
            ),
            7 => "(if (struct.get $state $offset (global.get $state))
                (then (loop $drain
                  (local.set $sum (i32.rotl (local.get $sum) (i32.const 5)))
                  (struct.set $state $offset (global.get $state) (i32.shr_u (struct.get $state $offset (global.get $state)) (i32.const 1)))
                  (br_if $drain (struct.get $state $offset (global.get $state))))))".into(),
            6 => "(global.set $base (i32.and (local.get $sum) (i32.const 1)))".into(),
            10 => format!(
                "(local.set $box (if (result (ref $box)) (i32.and {term} (i32.const 2))
                   (then (struct.new $box (i32.add (struct.get $box 0 (local.get $box)) (local.get $i))))
                   (else (struct.new $box (local.get $sum)))))"
            ),
            11 => format!(
                "(array.set $boxes (global.get $boxes) {index} (local.get $box))
                 (struct.set $box 0 (local.get $box) {term})
                 (array.copy $boxes $boxes (global.get $boxes) (i32.const 70) (global.get $boxes) (i32.const {}) (i32.const 70))
                 (local.set $sum (i32.add (local.get $sum) (struct.get $box 0 (array.get $boxes (global.get $boxes) (i32.const 99)))))",
                self.rng.u8(..70)
            ),
            _ => accumulate,
        }
    }

    /// Returns the function `name`, and whether its loop counts upward.
    fn generate_function(&mut self, name: &str) -> (String, bool) {
        let step: i32 = self.choose(&[1, 1, 1, 2, 3, -1, -1, -4]);
        let usual_comparisons =
            if step > 0 { ["lt_s", "lt_u", "le_s", "ne"] } else { ["gt_s", "gt_u", "ge_s", "ne"] };
        let comparison =
            if self.rng.u8(..5) == 0 { self.generate_comparison() } else { self.choose(&usual_comparisons) };
        let condition = format!("(i32.{comparison} (local.get $i) (local.get $limit))");
        let (top_test, bottom_test) = if self.rng.bool() {
            (format!("(br_if $done (i32.eqz {condition}))"), "(br $next)".to_owned())
        } else {
            (String::new(), format!("(br_if $next {condition})"))
        };
        let body: String = (0..self.rng.usize(1..4)).map(|_| self.generate_statement()).collect();
        let max_iterations = 2 * self.array_length;
        let code = format!(
            r#"(func (export "{name}") (param $i i32) (param $limit i32) (result i32 i32 f64)
              (local $sum i32) (local $j i32) (local $k i32) (local $level f64) (local $box (ref $box))
              (local.set $box (global.get $first_box))
              (block $done (loop $next {top_test} {body}
                (global.set $last_sum (local.get $sum))
                (local.set $i (i32.add (local.get $i) (i32.const {step})))
                (br_if $done (i32.ge_u (local.tee $j (i32.add (local.get $j) (i32.const 1))) (i32.const {max_iterations})))
                {bottom_test}))
              (local.get $i) (i32.add (global.get $last_sum) (struct.get $box 0 (local.get $box))) (local.get $level))"#
        );
        (code, step > 0)
    }

    fn generate_args(&mut self, counts_upward: bool) -> Vec<Val> {
        let length = self.array_length;
        let mut bounds = [self.rng.i32(1..6), length - self.rng.i32(1..9)];
        if !counts_upward {
            bounds.reverse();
        }
        if self.rng.u8(..4) == 0 {
            let boundary = self.choose(&[0, length, 3 * length, 1 << 30, -(1 << 30), i32::MIN]);
            bounds[0] = boundary.wrapping_add(self.rng.i32(-20..20));
            if self.rng.bool() {
                bounds[1] = boundary.wrapping_add(self.rng.i32(-20..20));
            }
        }
        bounds.map(Val::I32).into()
    }
}

pub fn generate_test_case(seed: u64) -> TestCase {
    let array_length = if seed.is_multiple_of(2) { SHORT_LENGTH } else { LONG_LENGTH };
    let mut generator = LoopGenerator { rng: Rng::with_seed(seed), array_length };
    let mut functions = String::new();
    let mut calls = Vec::new();
    for index in 0..FUNCTION_COUNT {
        let name = format!("loop{index}");
        let (code, counts_upward) = generator.generate_function(&name);
        functions += &code;
        for _ in 0..CALLS_PER_FUNCTION {
            calls.push(Call {
                module_index: 0,
                export_name: name.clone(),
                args: generator.generate_args(counts_upward),
            });
            calls.push(Call { module_index: 0, export_name: "get_last_sum".into(), args: Vec::new() });
        }
    }
    let capacity = 3 * array_length;
    let text = format!(
        r#"(module
          (type $numbers (array (mut i32))) (type $bytes (array (mut i8))) (type $ids (array i64))
          (type $box (struct (field (mut i32)))) (type $boxes (array (mut (ref $box))))
          (type $state (struct (field $numbers (mut (ref $numbers))) (field $offset (mut i32))))
          (global $last_sum (mut i32) (i32.const 0))
          (global $base (mut i32) (i32.const 0))
          (global $ids (ref $ids) (array.new_fixed $ids 3 (i64.const 5) (i64.const 1) (i64.const 6)))
          (global $bytes (ref $bytes) (array.new $bytes (i32.const 77) (i32.const {capacity})))
          (global $first_box (ref $box) (struct.new $box (i32.const 1)))
          (global $boxes (ref $boxes) (array.new $boxes (global.get $first_box) (i32.const {capacity})))
          (global $spare (mut (ref $numbers)) (array.new $numbers (i32.const 9) (i32.sub (i32.const {capacity}) (i32.const 30))))
          (global $state (ref $state) (struct.new $state (array.new_default $numbers (i32.const {capacity})) (i32.const 0)))
          (func $initialize (local $i i32)
            (loop $next
              (array.set $numbers (struct.get $state $numbers (global.get $state)) (local.get $i)
                (i32.shr_s (i32.mul (local.get $i) (i32.const 0x9e3779b1)) (i32.const 23)))
              (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.const {capacity})))))
          (start $initialize)
          ;; The recursion keeps this function from being inlined entirely.
          (func $change_state
            (struct.get $state $numbers (global.get $state))
            (struct.set $state $numbers (global.get $state) (global.get $spare))
            (global.set $spare)
            (struct.set $state $offset (global.get $state) (i32.and (i32.add (struct.get $state $offset (global.get $state)) (i32.const 1)) (i32.const 3)))
            (if (i32.eq (struct.get $state $offset (global.get $state)) (i32.const 2)) (then (call $change_state))))
          (func $compare (param i32 i32) (result (ref i31))
            (ref.i31 (i32.sub (i32.gt_s (local.get 0) (local.get 1)) (i32.lt_s (local.get 0) (local.get 1)))))
          (func $find (param $ids (ref $ids)) (param $id i64) (result i32) (local $i i32)
            (loop $next
              (if (i64.eq (array.get $ids (local.get $ids) (local.get $i)) (local.get $id)) (then (return (local.get $i))))
              (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (array.len (local.get $ids)))))
            (i32.const -1))
          (func (export "get_last_sum") (result i32) (global.get $last_sum))
          {functions})"#
    );
    let binary = wat::parse_str(&text).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    TestCase { label: "loops", seed, module_binaries: vec![binary], module_texts: vec![text], calls }
}
