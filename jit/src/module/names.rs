//! The names that a module gives its types, fields, globals and tables. They are decoded on first use.

use super::{ExternKind, Module, ValidatedModule, opcodes};
use crate::types::{TypeDefinition, TypeId};
use rustc_hash::FxHashMap;
use wasmparser::{Name, NameMap, NameSectionReader};

/// Structurally equal types share one [`TypeId`], which can therefore have many names. A type's displayed
/// name lists at most this many, to stay readable.
const MAX_DISPLAYED_ALIASES: usize = 3;

#[derive(Default)]
pub(super) struct NameTables {
    /// For each type, the module's type indices that define it.
    type_indices: FxHashMap<TypeId, Vec<u32>>,
    types: FxHashMap<u32, String>,
    /// By type index and field index.
    fields: FxHashMap<(u32, u32), String>,
    globals: FxHashMap<u32, String>,
    tables: FxHashMap<u32, String>,
}

pub(super) fn read_name_map(map: NameMap<'_>) -> impl Iterator<Item = (u32, String)> {
    map.into_iter().map_while(Result::ok).map(|naming| (naming.index, naming.name.to_owned()))
}

impl Module {
    /// Reads the name section up to its first error. A malformed name section does not make a module invalid.
    pub(super) fn read_name_subsections(&self) -> impl Iterator<Item = Name<'_>> {
        NameSectionReader::new(self.create_reader(self.name_section.clone())).map_while(Result::ok)
    }

    pub(super) fn collect_export_names(&self, kind: ExternKind) -> FxHashMap<u32, String> {
        let exports = self.exports.iter().filter(|export| export.kind == kind);
        exports.map(|export| (export.index, export.name.clone())).collect()
    }

    fn get_name_tables(&self) -> &NameTables {
        self.name_tables.get_or_init(|| self.build_name_tables())
    }

    /// Collects the names of exports, and then those in the name section, which take precedence.
    fn build_name_tables(&self) -> NameTables {
        let mut names = NameTables {
            globals: self.collect_export_names(ExternKind::Global),
            tables: self.collect_export_names(ExternKind::Table),
            ..NameTables::default()
        };
        for (&id, type_index) in self.types.iter().zip(0..) {
            names.type_indices.entry(id).or_default().push(type_index);
        }
        for subsection in self.read_name_subsections() {
            match subsection {
                Name::Type(map) => names.types.extend(read_name_map(map)),
                Name::Global(map) => names.globals.extend(read_name_map(map)),
                Name::Table(map) => names.tables.extend(read_name_map(map)),
                Name::Field(types) => {
                    for ty in types.into_iter().map_while(Result::ok) {
                        for (field_index, name) in read_name_map(ty.names) {
                            names.fields.insert((ty.index, field_index), name);
                        }
                    }
                }
                _ => {}
            }
        }
        names
    }

    /// Returns the first type index at which the module defines `id`.
    pub fn find_type_index(&self, id: TypeId) -> Option<u32> {
        self.get_name_tables().type_indices.get(&id).map(|indices| indices[0])
    }

    /// Returns the distinct names of the type `id`, joined with "or", if it has any.
    pub fn get_type_name(&self, id: TypeId) -> Option<String> {
        let names = self.get_name_tables();
        let mut aliases = Vec::new();
        for name in names.type_indices.get(&id)?.iter().filter_map(|index| names.types.get(index)) {
            if aliases.contains(&name.as_str()) {
                continue;
            }
            if aliases.len() == MAX_DISPLAYED_ALIASES {
                aliases.push("others");
                break;
            }
            aliases.push(name);
        }
        (!aliases.is_empty()).then(|| aliases.join(" or "))
    }

    /// Returns the name of the field at `field_index` in the struct type `id`, if it has one.
    pub fn get_field_name(&self, id: TypeId, field_index: usize) -> Option<&str> {
        let names = self.get_name_tables();
        let type_indices = names.type_indices.get(&id)?;
        let name = type_indices
            .iter()
            .find_map(|&type_index| names.fields.get(&(type_index, field_index as u32)))?;
        Some(name)
    }

    /// Returns the name of the global at `index`, or else the index itself.
    pub fn get_global_name(&self, index: u32) -> String {
        self.get_name_tables().globals.get(&index).cloned().unwrap_or_else(|| index.to_string())
    }

    /// Returns the name of the table at `index`, or else the index itself.
    pub fn get_table_name(&self, index: u32) -> String {
        self.get_name_tables().tables.get(&index).cloned().unwrap_or_else(|| index.to_string())
    }

    /// Returns the URL in the module's `sourceMappingURL` section, if it has one.
    pub fn get_source_map_url(&self) -> Option<&str> {
        self.create_reader(self.source_map_section.clone()).read_string().ok()
    }

    /// Returns the tag index of the instruction at the bytecode `offset`, if that is a `throw`.
    pub fn find_tag_thrown_at(&self, offset: u32) -> Option<u32> {
        let start = (offset as usize).min(self.bytes.len());
        let mut reader = self.create_reader(start..self.bytes.len());
        if reader.read_u8().ok()? != opcodes::THROW {
            return None;
        }
        reader.read_var_u32().ok()
    }

    /// Returns the type that the instruction at the bytecode `offset` allocates, if it is an allocation.
    pub fn find_type_allocated_at(&self, offset: u32) -> Option<TypeId> {
        let mut reader = self.create_reader(offset as usize..self.bytes.len());
        let prefix = reader.read_u8().ok()?;
        let opcode = reader.read_var_u32().ok()?;
        let is_allocation = matches!(
            opcode,
            opcodes::STRUCT_NEW | opcodes::STRUCT_NEW_DEFAULT | opcodes::ARRAY_NEW..=opcodes::ARRAY_NEW_ELEM
        );
        if prefix != opcodes::GC_PREFIX || !is_allocation {
            return None;
        }
        // The first immediate of each of these instructions is its type index.
        let type_index = reader.read_var_u32().ok()?;
        self.types.get(type_index as usize).copied()
    }
}

impl ValidatedModule {
    /// Returns the definition of `id`, if the module defines that type.
    pub fn find_type_definition(&self, id: TypeId) -> Option<&TypeDefinition> {
        self.find_type_index(id).map(|_| &self.type_lease[id])
    }
}
