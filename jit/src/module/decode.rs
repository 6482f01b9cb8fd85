//! Decodes and validates a binary, and converts wasmparser's representation of it to a [`Module`].
//!
//! The sections are validated before they are converted. The function bodies are only validated, in parallel
//! with that conversion if the module is large.

use super::type_converter::TypeConverter;
use super::validation::{BodyValidator, WASM_FEATURES};
use super::{
    AllocationSites, ConstExpr, ConstOp, ElementSegment, ExternEntity, ExternKind, GlobalType, HeapGlobals,
    Limits, Module, ModuleError, SegmentMode, TableType, TagType, ValidatedModule, limits,
};
use crate::environment::CompilerEnvironment;
use crate::options::Optimization;
use crate::types::{HeapType, RefType, TypeId, TypeLease};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use stillpoint_gc::workers::WorkerPool;
use wasmparser::{self as wasm, BinaryReader, Payload, TypeRef};

/// The size of binary that justifies each validation thread. Less code is validated faster than a thread
/// starts.
const MIN_PARALLEL_VALIDATION_BYTES: usize = 64 << 10;

type Result<T> = std::result::Result<T, ModuleError>;

impl From<wasm::BinaryReaderError> for ModuleError {
    fn from(error: wasm::BinaryReaderError) -> Self {
        match error.message() {
            message if message.starts_with("legacy") => Self::LegacyExceptions,
            message if message.contains("stack switching") => Self::StackSwitching,
            _ => Self::Invalid(error),
        }
    }
}

fn to_usize_range(range: Range<u64>) -> Range<usize> {
    range.start as usize..range.end as usize
}

/// The parts of a binary that a [`Module`] is built from.
#[derive(Default)]
struct Sections<'a> {
    payloads: Vec<Payload<'a>>,
    /// The byte range of each defined function's body.
    body_ranges: Vec<Range<usize>>,
}

impl<'a> Sections<'a> {
    fn add(&mut self, payload: Payload<'a>) {
        match payload {
            Payload::CodeSectionEntry(body) => self.body_ranges.push(to_usize_range(body.range())),
            Payload::CustomSection(section) if !matches!(section.name(), "name" | "sourceMappingURL") => {}
            payload => self.payloads.push(payload),
        }
    }
}

/// The source of the results of validation.
enum Validation<'a> {
    /// The binary is yet to be validated, with these workers.
    Pending(&'a Arc<WorkerPool>),
    Complete(AllocationSites),
}

impl ValidatedModule {
    /// Decodes and validates the binary `bytes` for the compiler that has `environment`.
    pub fn decode(
        bytes: Vec<u8>,
        environment: &CompilerEnvironment,
        workers: &Arc<WorkerPool>,
    ) -> Result<Self> {
        Self::decode_binary(bytes, environment, Validation::Pending(workers))
    }

    /// Like [`Self::decode`], but does not validate.
    ///
    /// # Safety
    /// [`Self::decode`] must have accepted `bytes` before, with the same options, and found `allocation_sites`.
    pub unsafe fn decode_prevalidated(
        bytes: Vec<u8>,
        environment: &CompilerEnvironment,
        allocation_sites: AllocationSites,
    ) -> Result<Self> {
        Self::decode_binary(bytes, environment, Validation::Complete(allocation_sites))
    }

    fn decode_binary(
        bytes: Vec<u8>,
        environment: &CompilerEnvironment,
        validation: Validation,
    ) -> Result<Self> {
        limits::check_module_size(bytes.len() as u64)?;
        if wasm::Parser::is_component(&bytes) {
            return Err(ModuleError::Component);
        }
        let start_offset = 0;
        let mut parser = wasm::Parser::new(start_offset);
        parser.set_features(WASM_FEATURES);
        let mut payloads = parser.parse_all(&bytes);
        let mut sections = Sections::default();
        let mut type_lease = environment.registry.create_empty_lease();
        let options = &environment.options;
        let (module, allocation_sites) = match validation {
            Validation::Pending(workers) => {
                let should_find_allocations = options.is_enabled(Optimization::ConstantFields);
                let validator =
                    BodyValidator::from_payloads(payloads, &bytes, should_find_allocations, |payload| {
                        sections.add(payload)
                    })?;
                let convert_and_validate = || {
                    let module = Module::from_sections(&bytes, sections, &type_lease);
                    validator.validate_pending_bodies();
                    module
                };
                let module = if bytes.len() >= MIN_PARALLEL_VALIDATION_BYTES {
                    workers.start_threads(
                        (bytes.len() / MIN_PARALLEL_VALIDATION_BYTES).min(workers.max_thread_count() - 1),
                    );
                    let run_on_worker =
                        || workers.cpu_time.compiler.run_timed(|| validator.validate_pending_bodies());
                    workers.run_parallel(&run_on_worker, convert_and_validate)
                } else {
                    convert_and_validate()
                };
                (module, validator.finish())
            }
            Validation::Complete(allocation_sites) => {
                payloads.try_for_each(|payload| payload.map(|payload| sections.add(payload)))?;
                drop(payloads);
                (Module::from_sections(&bytes, sections, &type_lease), Ok(allocation_sites))
            }
        };

        let mut module = Module { bytes, max_memory_bytes: options.max_memory_bytes, ..module? };
        let allocation_sites = allocation_sites?;
        let min_nonmoving_length = environment.fast_paths.min_nonmoving_array_length;
        module.heap_globals = HeapGlobals::plan_layout(&module, min_nonmoving_length, &type_lease)?;
        module.specialize_classes(&allocation_sites, &mut type_lease, options)?;
        Ok(Self { module, type_lease, allocation_sites })
    }
}

/// Appends `entity` to `index_space`, and returns its index.
fn push_entity<T>(index_space: &mut Vec<T>, entity: T) -> u32 {
    index_space.push(entity);
    index_space.len() as u32 - 1
}

fn convert_extern_kind(kind: wasm::ExternalKind) -> ExternKind {
    match kind {
        wasm::ExternalKind::Func | wasm::ExternalKind::FuncExact => ExternKind::Function,
        wasm::ExternalKind::Table => ExternKind::Table,
        wasm::ExternalKind::Memory => ExternKind::Memory,
        wasm::ExternalKind::Global => ExternKind::Global,
        wasm::ExternalKind::Tag => ExternKind::Tag,
    }
}

impl Module {
    /// Converts the validated `sections` of the binary `bytes`.
    fn from_sections(bytes: &[u8], sections: Sections, type_lease: &TypeLease) -> Result<Self> {
        let mut module = Self::default();
        for payload in sections.payloads {
            module.add_section(bytes, payload, type_lease)?;
        }
        let defined_functions = &mut module.functions[module.imported_function_count as usize..];
        for ((_, function_range), body_range) in defined_functions.iter_mut().zip(sections.body_ranges) {
            *function_range = body_range;
        }
        Ok(module)
    }

    fn add_section(&mut self, bytes: &[u8], payload: Payload, type_lease: &TypeLease) -> Result<()> {
        match payload {
            Payload::TypeSection(groups) => {
                for group in groups {
                    self.add_rec_group(&group?, type_lease)?;
                }
            }
            Payload::ImportSection(imports) => {
                for import in imports.into_imports() {
                    let import = import?;
                    let (kind, index) = self.add_entity(import.ty, None, type_lease)?;
                    let entity = ExternEntity { name: import.name.to_owned(), kind, index };
                    self.imports.push((import.module.to_owned(), entity));
                }
                self.imported_function_count = self.functions.len() as u32;
            }
            Payload::FunctionSection(functions) => {
                for type_index in functions {
                    self.add_entity(TypeRef::Func(type_index?), None, type_lease)?;
                }
            }
            Payload::TableSection(tables) => {
                for table in tables {
                    self.add_table(table?, type_lease)?;
                }
            }
            Payload::MemorySection(memories) => {
                self.defined_memory_count = memories.count();
                for memory in memories {
                    self.add_entity(TypeRef::Memory(memory?), None, type_lease)?;
                }
            }
            Payload::TagSection(tags) => self.add_tags(tags, type_lease)?,
            Payload::GlobalSection(globals) => {
                // The section's own iterator would decode each initializer once more, only to find its end.
                let range = globals.range();
                let mut reader = BinaryReader::new_features(
                    &bytes[to_usize_range(range.clone())],
                    range.start,
                    WASM_FEATURES,
                );
                for _ in 0..reader.read_var_u32()? {
                    let ty = reader.read()?;
                    let initializer = self.read_constant_expression(&mut reader, type_lease)?;
                    self.add_entity(TypeRef::Global(ty), Some(initializer), type_lease)?;
                }
            }
            Payload::ExportSection(exports) => {
                for export in exports {
                    let wasm::Export { name, kind, index } = export?;
                    self.exports.push(ExternEntity {
                        name: name.to_owned(),
                        kind: convert_extern_kind(kind),
                        index,
                    });
                }
            }
            Payload::StartSection { func, .. } => self.start_function = Some(func),
            Payload::ElementSection(segments) => {
                for segment in segments {
                    self.add_element_segment(segment?, type_lease)?;
                }
            }
            Payload::DataSection(segments) => {
                for segment in segments {
                    self.add_data_segment(segment?, type_lease)?;
                }
            }
            Payload::CustomSection(section) => {
                let data_range = section.data_offset() as usize..section.range().end as usize;
                // `Sections` keeps only these two custom sections.
                if section.name() == "name" {
                    self.name_section = data_range;
                } else {
                    self.source_map_section = data_range;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn add_rec_group(&mut self, group: &wasm::RecGroup, type_lease: &TypeLease) -> Result<()> {
        let declare = |group_members: &[TypeId]| {
            let converter = TypeConverter { declared_types: &self.types, group_members };
            group.types().map(|ty| converter.convert_declaration(ty)).collect()
        };
        let member_ids = type_lease.intern_group(declare, group.types().len())?;
        self.types.extend(member_ids);
        Ok(())
    }

    fn add_table(&mut self, table: wasm::Table, type_lease: &TypeLease) -> Result<()> {
        let initializer = match table.init {
            wasm::TableInit::RefNull => [ConstOp::Push(0)].into(),
            wasm::TableInit::Expr(expression) => self.convert_constant_expression(&expression, type_lease)?,
        };
        self.add_entity(TypeRef::Table(table.ty), Some(initializer), type_lease)?;
        Ok(())
    }

    fn add_tags(&mut self, tags: wasm::TagSectionReader, type_lease: &TypeLease) -> Result<()> {
        // A tag is declared in two bytes but can have a thousand parameters, so the exception type of each
        // signature is computed only once.
        let mut tag_types_by_signature = FxHashMap::default();
        for tag in tags {
            let tag = tag?;
            match tag_types_by_signature.entry(tag.func_type_idx) {
                Entry::Occupied(entry) => self.tags.push(*entry.get()),
                Entry::Vacant(entry) => {
                    let (_, tag_index) = self.add_entity(TypeRef::Tag(tag), None, type_lease)?;
                    entry.insert(self.tags[tag_index as usize]);
                }
            }
        }
        Ok(())
    }

    /// Appends an entity of type `ty` to its index space. Returns the entity's kind and index. Only a table
    /// or a global that is not imported has an `initializer`.
    fn add_entity(
        &mut self,
        ty: TypeRef,
        initializer: Option<ConstExpr>,
        type_lease: &TypeLease,
    ) -> Result<(ExternKind, u32)> {
        Ok(match ty {
            TypeRef::Func(type_index) | TypeRef::FuncExact(type_index) => {
                let signature = self.types[type_index as usize];
                // `from_sections` sets the range of the body later, unless the function is imported.
                (ExternKind::Function, push_entity(&mut self.functions, (signature, 0..0)))
            }
            TypeRef::Table(ty) => {
                let element = self.get_type_converter().convert_ref_type(ty.element_type);
                let limits =
                    Limits { minimum: ty.initial, maximum: ty.maximum, is_64_bit: ty.table64, shared: false };
                let array_type = type_lease.intern_table_array_type(element)?;
                let table_type = TableType { element, limits, array_type };
                (ExternKind::Table, push_entity(&mut self.tables, (table_type, initializer)))
            }
            TypeRef::Memory(ty) => {
                let limits = Limits {
                    minimum: ty.initial,
                    maximum: ty.maximum,
                    is_64_bit: ty.memory64,
                    shared: ty.shared,
                };
                (ExternKind::Memory, push_entity(&mut self.memories, limits))
            }
            TypeRef::Global(ty) => {
                let value_type = self.get_type_converter().convert_value_type(ty.content_type);
                let global_type = GlobalType { value_type, mutable: ty.mutable };
                (ExternKind::Global, push_entity(&mut self.globals, (global_type, initializer)))
            }
            TypeRef::Tag(ty) => {
                let signature = self.types[ty.func_type_idx as usize];
                let exception_type =
                    type_lease.intern_exception_type(&type_lease[signature].signature.params)?;
                (ExternKind::Tag, push_entity(&mut self.tags, TagType { signature, exception_type }))
            }
        })
    }

    fn add_element_segment(&mut self, segment: wasm::Element, type_lease: &TypeLease) -> Result<()> {
        let mode = match segment.kind {
            wasm::ElementKind::Passive => SegmentMode::Passive,
            wasm::ElementKind::Declared => SegmentMode::Declared,
            wasm::ElementKind::Active { table_index, offset_expr } => {
                let offset = self.convert_constant_expression(&offset_expr, type_lease)?;
                SegmentMode::Active(table_index.unwrap_or(0), offset)
            }
        };
        let element_type = match segment.items {
            wasm::ElementItems::Functions(_) => RefType::non_null(HeapType::Func),
            wasm::ElementItems::Expressions(ty, _) => self.get_type_converter().convert_ref_type(ty),
        };
        let items: wasm::Result<_> = match segment.items {
            wasm::ElementItems::Functions(indices) => {
                indices.into_iter().map(|index| Ok([ConstOp::Function(index?)].into())).collect()
            }
            wasm::ElementItems::Expressions(_, expressions) => expressions
                .into_iter()
                .map(|expression| self.convert_constant_expression(&expression?, type_lease))
                .collect(),
        };
        let array_type = type_lease.intern_table_array_type(element_type)?;
        self.element_segments.push(ElementSegment { mode, array_type, items: items? });
        Ok(())
    }

    fn add_data_segment(&mut self, segment: wasm::Data, type_lease: &TypeLease) -> Result<()> {
        let mode = match segment.kind {
            wasm::DataKind::Passive => SegmentMode::Passive,
            wasm::DataKind::Active { memory_index, offset_expr } => {
                let offset = self.convert_constant_expression(&offset_expr, type_lease)?;
                SegmentMode::Active(memory_index, offset)
            }
        };
        // The contents are the last bytes of the segment.
        let end = segment.range.end as usize;
        self.data_segments.push((mode, end - segment.data.len()..end));
        Ok(())
    }
}
