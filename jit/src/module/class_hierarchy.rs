//! Class hierarchy analysis: which struct types a module allocates, and which fields it writes.
//!
//! The struct types that a module allocates are its *classes*. In a closed-world module, every struct that
//! its code reads is of one of those classes.

use super::{ConstOp, ExternEntity, ExternKind, Module, opcodes};
use crate::options::CompilerOptions;
use crate::types::{Field, TypeId, TypeKind, TypeRegistry, ValType};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use wasmparser::BinaryReader;

/// The result of the analysis. The default value has no classes, and assumes an open world.
#[derive(Default)]
pub(crate) struct ClassHierarchyAnalysis {
    pub is_closed_world: bool,
    /// For each class, the functions that may allocate it. Empty if only constant expressions do.
    allocating_functions: FxHashMap<TypeId, Vec<u32>>,
    /// For each type, the classes that are its subtypes.
    classes_by_type: FxHashMap<TypeId, Vec<TypeId>>,
    class_by_shape: FxHashMap<u32, TypeId>,
    /// The fields that the module may write, each as its declaring type and its index.
    written_fields: FxHashSet<(TypeId, u16)>,
}

/// Returns whether no reference crosses the imports and exports of `module`, or leaves it in an exception
/// whose payload the host can read. Outgoing references count too, because outside code could pass references
/// in by writing to one such object or by calling one such function.
///
/// An exception from outside may propagate through the module, but its payload cannot be read without its
/// tag.
pub(super) fn is_closed_world(module: &Module, registry: &TypeRegistry, options: &CompilerOptions) -> bool {
    let is_number = |ty: &ValType| !matches!(ty, ValType::Ref(_));
    let has_numeric_signature = |ty: TypeId| {
        let signature = &registry[ty].signature;
        signature.params.iter().chain(&signature.results).all(is_number)
    };
    let is_closed_entity = |entity: &ExternEntity| match entity.kind {
        ExternKind::Function => has_numeric_signature(module.functions[entity.index as usize].0),
        ExternKind::Global => is_number(&module.globals[entity.index as usize].0.value_type),
        ExternKind::Memory => true,
        ExternKind::Table | ExternKind::Tag => false,
    };
    let are_exceptions_closed =
        options.has_opaque_exceptions || module.tags.iter().all(|tag| has_numeric_signature(tag.signature));
    let imports = module.imports.iter().map(|(_, import)| import);
    are_exceptions_closed && imports.chain(&module.exports).all(is_closed_entity)
}

/// Finds every byte sequence in `body` that could be an instruction on a struct type, even if its LEB128
/// numbers have redundant bytes. Yields the offset, the opcode, the type and the following number, which is a field index
/// in `struct.set`. A false positive only costs precision.
fn scan_struct_instructions(
    module: &Module,
    body_range: Range<usize>,
) -> impl Iterator<Item = (u32, u32, TypeId, Option<u32>)> {
    let body = &module.bytes[body_range.clone()];
    let prefixes = body.iter().enumerate().filter(|&(_, &byte)| byte == opcodes::GC_PREFIX);
    prefixes.filter_map(move |(prefix_offset, _)| {
        let mut reader = BinaryReader::new(&body[prefix_offset + 1..], 0);
        let opcode = reader.read_var_u32().ok()?;
        let type_index = reader.read_var_u32().ok()?;
        let field_index = reader.read_var_u32().ok();
        let ty = *module.types.get(type_index as usize)?;
        let offset = (body_range.start + prefix_offset) as u32;
        ty.has_kind(TypeKind::Struct).then_some((offset, opcode, ty, field_index))
    })
}

impl ClassHierarchyAnalysis {
    pub fn new(module: &Module, registry: &TypeRegistry, options: &CompilerOptions) -> Self {
        let mut analysis =
            Self { is_closed_world: is_closed_world(module, registry, options), ..Self::default() };
        analysis.scan_functions(module, registry);
        analysis.scan_constant_expressions(module);
        analysis.index_classes(registry);
        analysis
    }

    /// Records the classes that function bodies allocate, and the fields that they write.
    fn scan_functions(&mut self, module: &Module, registry: &TypeRegistry) {
        for (function, (_, body_range)) in (0..).zip(&module.functions) {
            for instruction in scan_struct_instructions(module, body_range.clone()) {
                match instruction {
                    (offset, opcodes::STRUCT_NEW | opcodes::STRUCT_NEW_DEFAULT, ty, _)
                        if let Some(class) =
                            module.class_constants.find_allocated_type(registry, offset, ty) =>
                    {
                        let functions = self.allocating_functions.entry(class).or_default();
                        if functions.last() != Some(&function) {
                            functions.push(function);
                        }
                    }
                    (_, opcodes::STRUCT_SET, ty, Some(field_index)) => {
                        if let Some((declaring_type, field)) =
                            registry.find_field_declaration(ty, field_index)
                        {
                            self.written_fields.insert((declaring_type, field.index));
                        }
                    }
                    _ => {}
                }
            }
        }
    }

    /// Records the classes that constant expressions allocate.
    fn scan_constant_expressions(&mut self, module: &Module) {
        for &op in module.iter_constant_expressions().flatten() {
            if let ConstOp::New(class, _) = op
                && class.has_kind(TypeKind::Struct)
            {
                self.allocating_functions.entry(class).or_default();
            }
        }
    }

    /// Indexes the recorded classes by supertype and by shape.
    fn index_classes(&mut self, registry: &TypeRegistry) {
        for &class in self.allocating_functions.keys() {
            let definition = &registry[class];
            for &ancestor in &definition.ancestors {
                self.classes_by_type.entry(ancestor).or_default().push(class);
            }
            self.class_by_shape.insert(definition.shape.to_bits(), class);
        }
    }

    /// Returns the class of every object of type `ty`, if there is certainly only one such class.
    pub fn find_unique_class(&self, ty: TypeId) -> Option<TypeId> {
        match self.classes_by_type.get(&ty)?[..] {
            [class] if self.is_closed_world => Some(class),
            _ => None,
        }
    }

    /// Returns whether `field` of `declaring_type` certainly keeps its initial value, even if it is declared
    /// mutable.
    pub fn is_never_written(&self, declaring_type: TypeId, field: Field) -> bool {
        self.is_closed_world && !self.written_fields.contains(&(declaring_type, field.index))
    }

    pub fn find_class_by_shape(&self, shape: u32) -> Option<TypeId> {
        self.class_by_shape.get(&shape).copied()
    }

    /// Returns the functions that may allocate `class`, or `None` if the module allocates it nowhere.
    pub fn get_allocating_functions(&self, class: TypeId) -> Option<&[u32]> {
        self.allocating_functions.get(&class).map(Vec::as_slice)
    }
}
