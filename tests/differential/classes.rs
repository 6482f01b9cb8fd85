//! Generates closed-world class hierarchies whose immutable fields are constant for each class, constant for each
//! allocation site, or nearly constant. The reference configuration runs them with the declared layout.
//!
//! A nearly constant field gets, at some sites, an operand that resembles a constant to an analysis that
//! misjudges the operand stack.

use crate::test_case::{Call, TestCase};
use fastrand::Rng;
use stillpoint::Val;

const OBJECT_COUNT: usize = 16;
const STEP_COUNT: i32 = 6;
const ITERATIONS_PER_STEP: usize = 60;
/// The number of distinct constants of each storage type.
const CONSTANT_COUNT: usize = 4;
const STORAGE_TYPES: [&str; 9] =
    ["i8", "i16", "i32", "i64", "f32", "f64", "v128", "(ref null $method)", "eqref"];

#[derive(Clone, Copy, PartialEq)]
enum FieldKind {
    PerClass,
    PerSite,
    NearlyConstant,
    Mutable,
}

#[derive(Clone, Copy)]
struct Field {
    storage: &'static str,
    kind: FieldKind,
}

struct Class {
    parent: Option<usize>,
    fields: Vec<Field>,
}

impl Field {
    fn is_packed(self) -> bool {
        matches!(self.storage, "i8" | "i16")
    }

    fn get_value_type(self) -> &'static str {
        if self.is_packed() { "i32" } else { self.storage }
    }

    /// Returns the constant with the index `number`, modulo [`CONSTANT_COUNT`].
    fn format_constant(self, number: usize) -> String {
        match (self.get_value_type(), number % CONSTANT_COUNT) {
            ("eqref", 0) => "(ref.null none)".into(),
            ("eqref", 1) => "(ref.i31 (i32.const -7))".into(),
            ("eqref", index) => format!("(global.get $counter{index})"),
            ("(ref null $method)", 0) => "(ref.null $method)".into(),
            ("(ref null $method)", index) => format!("(ref.func $method{index})"),
            ("v128", index) => format!("(v128.const i64x2 5 {index})"),
            ("i32", 0) => "(global.get $number)".into(),
            (ty, index) => format!("({ty}.const -{})", index * 70_001),
        }
    }

    /// Returns an `i32` expression that depends on `value`. `$object` is the object that has the field.
    fn format_hash(self, value: &str) -> String {
        match self.get_value_type() {
            "i64" => format!("(i32.wrap_i64 (i64.rotl {value} (i64.const 20)))"),
            "f32" => format!("(i32.reinterpret_f32 {value})"),
            "f64" => format!("(i32.wrap_i64 (i64.rotl (i64.reinterpret_f64 {value}) (i64.const 32)))"),
            "v128" => format!("(i32x4.extract_lane 2 {value})"),
            "eqref" => format!("(call $hash_reference {value})"),
            "i32" => value.into(),
            _ => format!(
                "(if (result i32) (ref.is_null {value}) (then (i32.const 1)) (else (call_ref $method (local.get $object) {value})))"
            ),
        }
    }
}

struct ClassGenerator {
    rng: Rng,
    classes: Vec<Class>,
}

impl ClassGenerator {
    fn add_class(&mut self) {
        use FieldKind::{Mutable, NearlyConstant, PerClass, PerSite};
        let class_count = self.classes.len();
        let parent = match self.rng.u8(..8) {
            _ if class_count == 0 => None,
            0 => None,
            1..5 => Some(class_count - 1),
            _ => Some(self.rng.usize(..class_count)),
        };
        let mut fields = parent.map_or(Vec::new(), |parent| self.classes[parent].fields.clone());
        for _ in 0..self.rng.usize(..4) {
            let storage = self.rng.choice(STORAGE_TYPES).unwrap();
            let kind = self.rng.choice([PerClass, PerClass, PerSite, NearlyConstant, Mutable]).unwrap();
            fields.push(Field { storage, kind });
        }
        self.classes.push(Class { parent, fields });
    }

    fn format_type(&mut self, index: usize) -> String {
        let Class { parent, fields } = &self.classes[index];
        let is_leaf = self.classes.iter().all(|class| class.parent != Some(index));
        let finality = if is_leaf && self.rng.bool() { "final" } else { "" };
        let parent = parent.map_or(String::new(), |parent| format!("$class{parent}"));
        let format_field = |&Field { storage, kind }: &Field| match kind {
            FieldKind::Mutable => format!("(field (mut {storage}))"),
            _ => format!("(field {storage})"),
        };
        format!(
            "(type $class{index} (sub {finality} {parent} (struct {})))",
            fields.iter().map(format_field).collect::<String>()
        )
    }

    /// Returns code that yields `constant`, or else another value.
    fn generate_varying_operand(&mut self, field: Field, constant: &str, other: &str) -> String {
        let ty = field.get_value_type();
        let condition = "(i32.and (global.get $sum) (i32.const 4))";
        let type_index = STORAGE_TYPES.iter().position(|&storage| storage == ty).unwrap();
        match self.rng.u8(..9) {
            0 => format!("(block (result {ty}) (br_if 0 {other} {condition}) (drop) {constant})"),
            1 => format!("(if (result {ty}) {condition} (then {other}) (else {constant}))"),
            2 => format!("(select (result {ty}) {constant} {other} {condition})"),
            3 => format!("(call $swap{type_index} {constant} {other}) (drop)"),
            4 => format!("{constant} (if (param {ty}) (result {ty}) {condition} (then (drop) {other}))"),
            5 => {
                format!("{constant} (block (param {ty}) (result {ty}) (br_if 0 {other} {condition}) (drop))")
            }
            6 => format!("(global.set $variable{type_index} {other}) (global.get $variable{type_index})"),
            7 => format!("{constant} (drop) (call $identity{type_index} {other})"),
            _ => format!("{constant} (nop) (drop (i32.const 3)) (block (br 0)) (call $advance)"),
        }
    }

    /// Returns an allocation of the class at `index`, which is a constant expression if `is_initializer`.
    fn generate_allocation(&mut self, index: usize, is_initializer: bool) -> String {
        if self.rng.u8(..10) == 0 {
            return format!("(struct.new_default $class{index})");
        }
        let mut operands = String::new();
        for (field_index, field) in self.classes[index].fields.clone().into_iter().enumerate() {
            let constant = field.format_constant(index + field_index);
            let other = field.format_constant(self.rng.usize(..CONSTANT_COUNT));
            operands += &match field.kind {
                FieldKind::PerSite | FieldKind::Mutable => other,
                FieldKind::NearlyConstant if self.rng.u8(..4) == 0 => match field.storage {
                    _ if !is_initializer => self.generate_varying_operand(field, &constant, &other),
                    "eqref" => "(struct.new $counter (i32.const 9))".into(),
                    _ => other,
                },
                _ => constant,
            };
        }
        format!("{operands} (struct.new $class{index})")
    }

    /// Returns statements that hash every field of `$object` if it has the type at `index`, and change some.
    fn generate_inspection(&mut self, index: usize) -> String {
        let object = format!("(ref.cast (ref $class{index}) (local.get $object))");
        let mut statements = format!("(call $mix (i32.const {index}))");
        for (field_index, field) in self.classes[index].fields.iter().enumerate() {
            let suffix = if field.is_packed() { self.rng.choice(["_s", "_u"]).unwrap() } else { "" };
            let value = format!("(struct.get{suffix} $class{index} {field_index} {object})");
            statements += &format!("(call $mix {})", field.format_hash(&value));
            if field.kind == FieldKind::Mutable {
                let constant = field.format_constant(self.rng.usize(..CONSTANT_COUNT));
                statements += &format!("(struct.set $class{index} {field_index} {object} {constant})");
            }
        }
        format!("(if (ref.test (ref $class{index}) (local.get $object)) (then {statements}))\n")
    }

    fn generate_module(&mut self) -> String {
        let class_count = self.rng.usize(1..14);
        for _ in 0..class_count {
            self.add_class();
        }
        let types: String = (0..class_count).map(|index| self.format_type(index)).collect();
        let mut definitions = String::new();
        for (index, ty) in STORAGE_TYPES.into_iter().enumerate().skip(2) {
            let initial_value = Field { storage: ty, kind: FieldKind::Mutable }.format_constant(1);
            definitions += &format!(
                "(global $variable{index} (mut {ty}) {initial_value})
                 (func $identity{index} (param {ty}) (result {ty}) (local.get 0))
                 (func $swap{index} (param {ty} {ty}) (result {ty} {ty}) (local.get 1) (local.get 0))\n"
            );
        }
        for index in 1..CONSTANT_COUNT {
            let class = self.rng.usize(..class_count);
            definitions += &format!(
                "(func $method{index} (type $method) (i32.add (ref.test (ref $class{class}) (local.get 0)) (i32.const {index}0)))
                 (elem declare func $method{index})\n"
            );
        }
        // Each case of `$allocate` is a site, or a global that a constant expression has initialized.
        let case_count = self.rng.usize(1..2 * class_count + 2);
        let mut cases = String::new();
        for case in 0..case_count {
            let class = self.rng.usize(..class_count);
            let is_initializer = self.rng.u8(..4) == 0;
            let mut allocation = self.generate_allocation(class, is_initializer);
            if is_initializer {
                definitions += &format!("(global $object{case} eqref {allocation})\n");
                allocation = format!("(global.get $object{case})");
            }
            let unreachable_site = format!("(drop (struct.new $class{}))", self.rng.usize(..class_count));
            cases += &format!(
                "(if (i32.eq (local.get 0) (i32.const {case})) (then {allocation} (return) {unreachable_site}))\n"
            );
        }
        let inspections: String = (0..class_count).map(|index| self.generate_inspection(index)).collect();
        format!(
            r#"(module
              (type $method (func (param eqref) (result i32)))
              (type $counter (struct (field (mut i32))))
              (type $objects (array (mut eqref)))
              (rec {types})
              (global $sum (mut i32) (i32.const 0))
              (global $number i32 (i32.add (i32.const 0x1234) (i32.const 0x567800)))
              (global $counter2 (ref $counter) (struct.new $counter (i32.const 200)))
              (global $counter3 (ref $counter) (struct.new $counter (i32.const 300)))
              (global $objects (ref $objects) (array.new_default $objects (i32.const {OBJECT_COUNT})))
              {definitions}
              (func $mix (param i32) (global.set $sum (i32.add (i32.mul (global.get $sum) (i32.const 31)) (local.get 0))))
              (func $advance (call $mix (i32.const 1)))
              ;; The increment distinguishes a counter from a stale copy, and from that of another instance.
              (func $hash_reference (param eqref) (result i32) (local $counter (ref $counter))
                (if (ref.is_null (local.get 0)) (then (return (i32.const 5))))
                (if (ref.test i31ref (local.get 0)) (then (return (i31.get_s (ref.cast i31ref (local.get 0))))))
                (struct.set $counter 0 (local.tee $counter (ref.cast (ref $counter) (local.get 0)))
                  (i32.add (struct.get $counter 0 (local.get $counter)) (i32.const 1)))
                (i32.add (struct.get $counter 0 (local.get $counter)) (struct.get $counter 0 (global.get $counter2))))
              (func $allocate (param i32) (result eqref) {cases} (ref.i31 (local.get 0)))
              (func $inspect (param $object eqref) {inspections})
              ;; Later steps reach more of the sites, so that speculation fails.
              (func (export "run") (param $step i32) (result i32) (local $i i32) (local $object eqref)
                (loop $next
                  (local.set $object (call $allocate (i32.rem_u
                    (i32.rem_u (local.get $i) (i32.shl (i32.const 1) (local.get $step))) (i32.const {case_limit}))))
                  (call $inspect (local.get $object))
                  (array.set $objects (global.get $objects) (i32.rem_u (local.get $i) (i32.const {OBJECT_COUNT})) (local.get $object))
                  (call $inspect (array.get $objects (global.get $objects) (i32.rem_u (global.get $sum) (i32.const {OBJECT_COUNT}))))
                  (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.const {ITERATIONS_PER_STEP}))))
                (global.get $sum)))"#,
            case_limit = case_count + 1,
        )
    }
}

/// Returns a case with two copies of one module, whose types are therefore equal.
pub fn generate_test_case(seed: u64) -> TestCase {
    let text = ClassGenerator { rng: Rng::with_seed(seed), classes: Vec::new() }.generate_module();
    let binary = wat::parse_str(&text).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    let create_calls = |step| {
        [0, 1, 0].map(|module_index| Call {
            module_index,
            export_name: "run".into(),
            args: vec![Val::I32(step)],
        })
    };
    let calls = (0..STEP_COUNT).flat_map(create_calls).collect();
    TestCase { label: "classes", seed, module_binaries: vec![binary; 2], module_texts: vec![text; 2], calls }
}
