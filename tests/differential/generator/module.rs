//! Chooses a module's parameters, and generates everything in it except the bodies of its functions.
//!
//! The `Schema` has the types that a program's modules share. A *class* is a struct with a header: a vtable, an
//! itable (an array that holds a second method table), and a field with which the checksum marks visited
//! objects. A *family* is a group of functions with one type, and each of them is a *variant*: `$fN.V` is
//! variant V of family N. A *constructor* is a `struct.new` in a function body.

use super::body::FunctionGenerator;
use super::numbers::generate_constant;
use super::schema::{Dispatch, Schema, VARIANT_COUNT, choose_type};
use super::types::{ARRAY_ELEMENTS, HeapType, ROOT_CLASS, Type};
use super::{checksum, choose_item, draw_bool, join_formatted};
use fastrand::Rng;

/// The name suffix of a class's second vtable and itable, which constructors rarely use.
pub const ALTERNATE_TABLE_SUFFIX: &str = ".alternate";

/// The kind of the one export through which a client accesses an open module.
#[derive(Clone, Copy, PartialEq)]
pub enum SharedExport {
    Global,
    Table,
    Function,
}

/// How a module is connected to the other module of its program, if there is one.
#[derive(Clone, Copy, PartialEq)]
pub enum Linkage {
    /// The only module. No reference enters it through an import or an export.
    ClosedWorld,
    /// The first of two modules, which exports one item as `shared_item`.
    Open(SharedExport),
    /// The second module, which imports that item and passes its own objects or functions through it.
    Client(SharedExport),
}

/// How a module initializes one field of one struct.
pub struct FieldInitPattern {
    /// The field's value in the prototype, which is the struct's instance in an immutable global.
    pub prototype_value: String,
    /// Whether constructors store that value too.
    pub is_constant: bool,
}

pub struct ModuleGenerator<'a> {
    pub schema: &'a Schema,
    pub linkage: Linkage,
    /// How many of the schema's structs the module defines.
    pub struct_count: usize,
    /// Indexed by struct, and then by field.
    pub init_patterns: Vec<Vec<FieldInitPattern>>,
    /// The types of the mutable globals. The first holds an instance of the root class.
    pub global_types: Vec<Type>,
    /// How often a constructor stores another value in a field that `is_constant`, or uses the alternate vtable
    /// and itable. This breaks the optimizer's assumption that the field is constant.
    pub deviation_percent: u32,
    /// How often an operation omits its check, and so may trap.
    pub trap_percent: u32,
    /// The field at this index, in any struct, is never written after construction.
    pub unwritten_field_index: usize,
    pub writes_table: bool,
}

impl<'a> ModuleGenerator<'a> {
    pub fn new(schema: &'a Schema, linkage: Linkage, rng: &mut Rng) -> Self {
        let is_client = matches!(linkage, Linkage::Client(_));
        // Only a client defines the schema's last struct.
        let struct_count = if is_client { schema.structs.len() } else { schema.structs.len() - 1 };
        let mut init_patterns = Vec::new();
        for struct_type in &schema.structs {
            let field_patterns = struct_type.fields.iter().map(|field| FieldInitPattern {
                prototype_value: generate_constant_expression(rng, field.ty),
                is_constant: draw_bool(rng, 35),
            });
            init_patterns.push(field_patterns.collect());
        }
        let mut global_types = vec![Type::Ref(ROOT_CLASS), Type::Nullable(HeapType::Eq), Type::I32];
        global_types.extend((0..5).map(|_| choose_type(rng, struct_count)));
        Self {
            schema,
            linkage,
            struct_count,
            init_patterns,
            global_types,
            deviation_percent: *choose_item(rng, &[0, 0, 4, 15]),
            trap_percent: *choose_item(rng, &[0, 2, 6]),
            unwritten_field_index: rng.usize(1..7),
            writes_table: is_client || draw_bool(rng, 30),
        }
    }

    pub fn generate_module(&self, rng: &mut Rng) -> String {
        let mut functions = String::new();
        let mut function_names = Vec::new();
        for (family_index, family) in self.schema.families.iter().enumerate() {
            let is_indirect = matches!(family.dispatch, Dispatch::Method | Dispatch::Table);
            let variant_count = if is_indirect { VARIANT_COUNT } else { 1 };
            for variant in 0..variant_count {
                functions +=
                    &FunctionGenerator::new(self, rng, family_index).generate_family_function(variant);
                function_names.push(format!("$f{family_index}.{variant}"));
            }
        }
        let sections = [
            self.schema.format_definitions(self.struct_count),
            self.format_linkage_and_table(),
            format!("(elem declare func {})", function_names.join(" ")),
            "(tag $number (param i32)) (tag $object (param (ref null $s0) i64))".to_owned(),
            // `$hash` accumulates results, `$step` holds the argument of `run`, and `$condition_count` counts
            // the evaluations of conditions that are meant to be rarely true.
            "(global $hash (mut i64) (i64.const 0))".to_owned(),
            "(global $step (mut i32) (i32.const 0)) (global $condition_count (mut i32) (i32.const 0))"
                .to_owned(),
            self.generate_immutable_globals(rng),
            self.generate_mutable_globals(rng),
            functions,
            // The export `run`, which may call every family.
            FunctionGenerator::new(self, rng, self.schema.families.len()).generate_entry_point(),
            checksum::format_checksum_functions(self),
        ];
        format!("(module\n{})\n", sections.join("\n"))
    }

    /// Formats the shared import or export, and the table, in which each family has [`VARIANT_COUNT`] slots.
    fn format_linkage_and_table(&self) -> String {
        const EXPORT: &str = "(export \"shared_item\")";
        const IMPORT: &str = "(import \"first\" \"shared_item\")";
        const SWAP_SIGNATURE: &str = "(param (ref $s0)) (result (ref $s0))";
        const SWAP_BODY: &str = "(global.get $g0) (global.set $g0 (local.get 0))";
        let table_size = self.schema.families.len() * VARIANT_COUNT;
        let format_table = |linkage_clause| format!("(table $table {linkage_clause} {table_size} funcref)");
        let private_table = format_table("");
        let definitions = match self.linkage {
            // The open module has already initialized the table.
            Linkage::Client(SharedExport::Table) => return format_table(IMPORT),
            Linkage::Open(SharedExport::Table) => format_table(EXPORT),
            Linkage::Client(SharedExport::Global) => {
                format!("(global $g0 {IMPORT} (mut (ref $s0))) {private_table}")
            }
            Linkage::Open(SharedExport::Global) => {
                format!("(export \"shared_item\" (global $g0)) {private_table}")
            }
            Linkage::Client(SharedExport::Function) => {
                format!("(func $swap_global {IMPORT} {SWAP_SIGNATURE}) {private_table}")
            }
            Linkage::Open(SharedExport::Function) => {
                format!("(func {EXPORT} {SWAP_SIGNATURE} {SWAP_BODY}) {private_table}")
            }
            Linkage::ClosedWorld => private_table,
        };
        let element_segments =
            join_formatted(self.schema.get_family_indices(Dispatch::Table), |family_index| {
                let first_slot = family_index * VARIANT_COUNT;
                let functions =
                    join_formatted(0..VARIANT_COUNT, |variant| format!("$f{family_index}.{variant}"));
                format!("\n(elem (table $table) (i32.const {first_slot}) func {functions})")
            });
        definitions + &element_segments
    }

    /// Generates a prototype of each array and struct type, and two pairs of a vtable and an itable for each
    /// class.
    fn generate_immutable_globals(&self, rng: &mut Rng) -> String {
        let mut globals = join_formatted(ARRAY_ELEMENTS.iter().enumerate(), |(index, element)| {
            let length = rng.usize(1..12);
            let elements = join_formatted(0..length, |_| generate_constant_expression(rng, element.ty));
            format!("\n(global $a{index} (ref $a{index}) (array.new_fixed $a{index} {length} {elements}))")
        });
        for class in self.schema.get_class_indices(self.struct_count) {
            for suffix in ["", ALTERNATE_TABLE_SUFFIX] {
                let virtual_methods = self.generate_method_references(rng);
                let interface_methods = self.generate_method_references(rng);
                globals += &format!(
                    "\n(global $v{class}{suffix} (ref $v{class}) (struct.new $v{class} {virtual_methods}))\
                     \n(global $i{class}{suffix} (ref $itable) \
                     (array.new_fixed $itable 2 (ref.null none) (struct.new $interface {interface_methods})))"
                );
            }
        }
        let struct_prototypes = join_formatted(0..self.struct_count, |index| {
            let header = self.format_header_operands(index, "");
            let fields =
                join_formatted(&self.init_patterns[index], |pattern| pattern.prototype_value.clone());
            format!("\n(global $s{index} (ref $s{index}) (struct.new $s{index} {header} {fields}))")
        });
        globals + &struct_prototypes
    }

    /// Generates a reference to a random variant of each method.
    fn generate_method_references(&self, rng: &mut Rng) -> String {
        join_formatted(self.schema.get_family_indices(Dispatch::Method), |family_index| {
            let variant = rng.usize(..VARIANT_COUNT);
            format!("(ref.func $f{family_index}.{variant})")
        })
    }

    /// Formats the operands of `struct.new` that initialize a class's header. A plain struct has none.
    /// `table_suffix` is empty or [`ALTERNATE_TABLE_SUFFIX`].
    pub fn format_header_operands(&self, struct_index: usize, table_suffix: &str) -> String {
        if !self.schema.structs[struct_index].is_class {
            return String::new();
        }
        format!(
            "(global.get $v{struct_index}{table_suffix}) (global.get $i{struct_index}{table_suffix}) (i32.const 0)"
        )
    }

    fn generate_mutable_globals(&self, rng: &mut Rng) -> String {
        // Such a client imports `$g0` instead of defining it.
        let imported_count = usize::from(self.linkage == Linkage::Client(SharedExport::Global));
        join_formatted(self.global_types.iter().enumerate().skip(imported_count), |(index, &ty)| {
            format!("\n(global $g{index} (mut {ty}) {})", generate_constant_expression(rng, ty))
        })
    }
}

pub fn generate_constant_expression(rng: &mut Rng, ty: Type) -> String {
    match ty {
        Type::Nullable(heap_type) => format!("(ref.null {heap_type})"),
        Type::Ref(HeapType::Eq | HeapType::I31) => format!("(ref.i31 {})", generate_constant(rng, Type::I32)),
        // The global that holds a type's prototype has the same name as the type.
        Type::Ref(heap_type) => format!("(global.get {heap_type})"),
        numeric_type => generate_constant(rng, numeric_type),
    }
}
