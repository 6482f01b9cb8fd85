//! Finds the fields that hold the same constant in every object of a class.
//!
//! The types that a module allocates are its *classes*. If every allocation of a class initializes a field
//! with the same constant, such as a vtable, and the field is never written, then the class determines the
//! field's value.
//!
//! That is a proof in a closed-world module. Otherwise it is a speculation, and the code that relies on it
//! checks the field.

use crate::module::{ClassHierarchyAnalysis, ConstOp, FieldConstant, Module};
use crate::optimizer::ir::{Op, Value};
use crate::optimizer::translate::{Translation, translate_function};
use crate::options::CompilerOptions;
use crate::types::{Field, StorageType, TypeId, TypeKind, TypeRegistry, ValType};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::OnceLock;

/// A constant operation, and its type.
pub(crate) type TypedConstant = (Op, ValType);

#[derive(Default)]
pub(crate) struct ConstantFieldAnalysis {
    pub hierarchy: ClassHierarchyAnalysis,
    field_constants: Mutex<FieldConstants>,
    /// For each function, the specialized classes that have it as a class constant. It is built on first use.
    classes_by_function: OnceLock<FxHashMap<u32, Vec<TypeId>>>,
}

/// The results so far. A function is scanned only when a class that it allocates is queried, because most
/// classes of a large program never are.
#[derive(Default)]
struct FieldConstants {
    scanned_functions: FxHashSet<u32>,
    /// For each class and field, the constant that every scanned allocation stores there.
    constants_by_class: FxHashMap<TypeId, Vec<Option<TypedConstant>>>,
}

impl FieldConstants {
    /// Records the allocations in the body of `function`.
    fn scan_function(&mut self, module: &Module, registry: &TypeRegistry, function: u32) {
        let feedback = None;
        let Translation { graph, cfg, .. } = translate_function(module, registry, function, feedback);
        let mut constants = FxHashMap::<Value, TypedConstant>::default();
        for inst in cfg.reverse_postorder.iter().flat_map(|&block| &graph.blocks[block].insts) {
            match inst.op {
                op if op.is_constant() => {
                    let result = inst.results[0];
                    constants.insert(result, (op, graph.value_types[result]));
                }
                Op::New(class) => {
                    let get_constant = |field_index: usize| constants.get(&inst.args[field_index]).copied();
                    self.record_allocation(registry, class, get_constant);
                }
                // No field of such an object is treated as constant.
                Op::NewZeroed(class) => self.record_allocation(registry, class, |_| None),
                _ => {}
            }
        }
    }

    /// Records the allocations in a constant expression.
    fn scan_expression(&mut self, module: &Module, registry: &TypeRegistry, expression: &[ConstOp]) {
        // Each operand is represented by the operation that pushed it.
        let mut operand_stack = Vec::new();
        for &op in expression {
            let first_operand_index = operand_stack.len() - op.get_operand_count();
            if let ConstOp::New(class, _) = op {
                self.record_allocation(registry, class, |field_index| {
                    let operand = *operand_stack.get(first_operand_index + field_index)?;
                    let field_type = registry[class].fields[field_index].storage.to_unpacked_type();
                    Op::from_const_op(module, operand, field_type)
                });
            }
            operand_stack.truncate(first_operand_index);
            operand_stack.push(op);
        }
    }

    /// Merges one allocation of `class` into the results. `get_constant` maps a field's index to its initial
    /// value, if that is a constant.
    fn record_allocation(
        &mut self,
        registry: &TypeRegistry,
        class: TypeId,
        get_constant: impl Fn(usize) -> Option<TypedConstant>,
    ) {
        if !class.has_kind(TypeKind::Struct) {
            return;
        }
        let constants = self.constants_by_class.entry(class).or_insert_with(|| {
            // A packed field truncates its initial value, so it is never treated as constant.
            let fields = registry[class].fields.iter().enumerate();
            fields
                .map(|(field_index, field)| match field.storage {
                    StorageType::Val(_) => get_constant(field_index),
                    StorageType::I8 | StorageType::I16 => None,
                })
                .collect()
        });
        for (field_index, constant) in constants.iter_mut().enumerate() {
            if let Some((expected_op, _)) = *constant
                && get_constant(field_index).is_none_or(|(op, _)| op != expected_op)
            {
                *constant = None;
            }
        }
    }
}

impl ConstantFieldAnalysis {
    pub fn new(module: &Module, registry: &TypeRegistry, options: &CompilerOptions) -> Self {
        let mut field_constants = FieldConstants::default();
        for expression in module.iter_constant_expressions() {
            field_constants.scan_expression(module, registry, expression);
        }
        Self {
            hierarchy: ClassHierarchyAnalysis::new(module, registry, options),
            field_constants: Mutex::new(field_constants),
            classes_by_function: OnceLock::new(),
        }
    }

    /// Returns the subclass of `declaring_type` whose class constant `field` is `function`, if there is exactly one.
    pub fn find_class_by_function(
        &self,
        module: &Module,
        registry: &TypeRegistry,
        (declaring_type, field): (TypeId, Field),
        function: u32,
    ) -> Option<TypeId> {
        let classes_by_function = self.classes_by_function.get_or_init(|| {
            let mut classes_by_function = FxHashMap::<u32, Vec<TypeId>>::default();
            for class in module.class_constants.get_classes() {
                for &constant in &class.constants {
                    if let FieldConstant::Function(function) = constant {
                        classes_by_function.entry(function).or_default().push(class.id);
                    }
                }
            }
            classes_by_function
        });
        let mut classes = classes_by_function.get(&function)?.iter().copied().filter(|&class| {
            registry[class].ancestors.contains(&declaring_type)
                && module.class_constants.find_constant(registry, class, field.index.into())
                    == Some(FieldConstant::Function(function))
        });
        let class = classes.next()?;
        classes.all(|other| other == class).then_some(class)
    }

    /// Returns the constant with which every allocation of `class` in `module` initializes the field at
    /// `field_index`.
    pub fn find_field_constant(
        &self,
        module: &Module,
        registry: &TypeRegistry,
        class: TypeId,
        field_index: usize,
    ) -> Option<TypedConstant> {
        if let StorageType::Val(field_type) = registry[class].fields[field_index].storage
            && let Some(constant) = module.class_constants.find_constant(registry, class, field_index)
        {
            return Op::from_const_op(module, constant.to_const_op(), field_type);
        }
        let mut field_constants = self.field_constants.lock();
        for &function in self.hierarchy.get_allocating_functions(class)? {
            // Once the field is known to vary, the remaining functions need not be scanned.
            let constants = field_constants.constants_by_class.get(&class);
            if constants.is_some_and(|constants| constants[field_index].is_none()) {
                return None;
            }
            if field_constants.scanned_functions.insert(function) {
                field_constants.scan_function(module, registry, function);
            }
        }
        field_constants.constants_by_class.get(&class)?[field_index]
    }
}
