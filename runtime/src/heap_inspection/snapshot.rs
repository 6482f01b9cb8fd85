//! A snapshot of the live objects, and its serialization in V8's format, which Chrome's DevTools read.
//!
//! That format is JSON with flat arrays of numbers for the nodes and the edges, and a table of strings. Each
//! node's edges are consecutive, in the order of the nodes. The first node is a synthetic one whose edges are
//! the roots.

use super::dominators::compute_retained_bytes_by_type;
use super::{NamedRoots, ObjectGraph, RetainerPaths, TypeNameResolver};
use crate::diagnostics::TypeSummary;
use rustc_hash::FxHashMap;
use serde_json::json;
use std::io::{self, BufWriter, Write};
use stillpoint_gc::{HEADER_BYTES, OBJECT_ALIGNMENT, REFERENCE_BYTES};
use stillpoint_jit::types::{TypeId, TypeKind};

const NODE_FIELDS: [&str; 6] = ["type", "name", "id", "self_size", "edge_count", "detachedness"];
/// V8's complete lists of node and edge types, since readers look up some of the names.
const NODE_TYPES: [&str; 10] =
    ["hidden", "array", "string", "object", "code", "closure", "regexp", "number", "native", "synthetic"];
const EDGE_TYPES: [&str; 7] = ["context", "element", "property", "internal", "hidden", "shortcut", "weak"];
/// Indices into [`NODE_TYPES`].
const OBJECT_NODE_TYPE: usize = 3;
const SYNTHETIC_NODE_TYPE: usize = 9;
/// Indices into [`EDGE_TYPES`].
const ELEMENT_EDGE_TYPE: usize = 1;
const PROPERTY_EDGE_TYPE: usize = 2;

/// The strings of a snapshot file: the empty name of the synthetic node, the roots' names, and then the names
/// of types and fields in order of first use.
struct StringTable<'a> {
    strings: Vec<String>,
    /// Keyed by a type and a field's offset. The type's own name is keyed by offset zero, which no field has.
    string_indices: FxHashMap<(TypeId, usize), usize>,
    name_resolver: &'a TypeNameResolver,
}

impl<'a> StringTable<'a> {
    const FIRST_ROOT_NAME_INDEX: usize = 1;

    fn new(root_names: &[String], name_resolver: &'a TypeNameResolver) -> Self {
        let mut strings = vec![String::new()];
        strings.extend_from_slice(root_names);
        Self { strings, string_indices: FxHashMap::default(), name_resolver }
    }

    fn intern_type_name(&mut self, ty: TypeId) -> usize {
        self.intern_name((ty, 0), |name_resolver| name_resolver.format_type_name(ty))
    }

    fn intern_field_name(&mut self, ty: TypeId, offset: usize) -> usize {
        self.intern_name((ty, offset), |name_resolver| name_resolver.format_field_name(ty, offset))
    }

    fn intern_name(
        &mut self,
        key: (TypeId, usize),
        format_name: impl FnOnce(&TypeNameResolver) -> String,
    ) -> usize {
        *self.string_indices.entry(key).or_insert_with(|| {
            self.strings.push(format_name(self.name_resolver));
            self.strings.len() - 1
        })
    }
}

/// Every object that was live at one moment, with its references.
pub struct HeapSnapshot {
    graph: ObjectGraph,
    retainer_paths: RetainerPaths,
    /// For each of the graph's roots, the index of its name in `root_names`.
    root_name_indices: Vec<usize>,
    root_names: Vec<String>,
    name_resolver: TypeNameResolver,
}

impl HeapSnapshot {
    pub(crate) fn new(
        mut graph: ObjectGraph,
        retainer_paths: RetainerPaths,
        roots: NamedRoots,
        name_resolver: TypeNameResolver,
    ) -> Self {
        graph.clear_address_index();
        let root_name_indices = roots.objects.into_iter().map(|(name_index, _)| name_index).collect();
        Self { graph, retainer_paths, root_name_indices, root_names: roots.names, name_resolver }
    }

    /// Returns the total size of the objects.
    pub fn bytes(&self) -> u64 {
        self.retainer_paths.get_total_bytes()
    }

    /// Returns [`Self::types`] without the retained sizes, which are slow to compute.
    pub(crate) fn get_shallow_type_counts(&self) -> impl Iterator<Item = TypeSummary> {
        let summaries = self.retainer_paths.summarize_by_type(&self.root_names, &self.name_resolver);
        summaries.into_iter().map(|(_, type_summary)| type_summary)
    }

    /// Returns the count, size, retained size and retaining path of each type's objects, in descending order of
    /// size, not of retained size. It takes time and memory in proportion to the number of objects.
    pub fn types(&self) -> Vec<TypeSummary> {
        let retained_bytes_by_type = compute_retained_bytes_by_type(&self.graph);
        let summaries = self.retainer_paths.summarize_by_type(&self.root_names, &self.name_resolver);
        summaries
            .into_iter()
            .map(|(ty, type_summary)| TypeSummary {
                retained_bytes: retained_bytes_by_type.get(&ty).copied(),
                ..type_summary
            })
            .collect()
    }

    /// Writes the snapshot to `output` in V8's format, for a file whose name ends in `.heapsnapshot`.
    pub fn write(&self, output: impl Write) -> io::Result<()> {
        let mut output = BufWriter::new(output);
        let header = json!({
            "meta": {
                "node_fields": NODE_FIELDS,
                "node_types": [NODE_TYPES, "string", "number", "number", "number", "number"],
                "edge_fields": ["type", "name_or_index", "to_node"],
                "edge_types": [EDGE_TYPES, "string_or_number", "node"],
                "trace_function_info_fields": [], "trace_node_fields": [], "sample_fields": [], "location_fields": [],
            },
            "node_count": self.graph.get_node_range().end,
            "edge_count": self.graph.root_nodes.len() + self.graph.edge_targets.len(),
            "trace_function_count": 0,
        });
        let mut string_table = StringTable::new(&self.root_names, &self.name_resolver);
        write!(output, "{{\"snapshot\":{header},\n\"nodes\":[")?;
        self.write_nodes(&mut output, &mut string_table)?;
        write!(output, "],\n\"edges\":[")?;
        self.write_edges(&mut output, &mut string_table)?;
        let empty_sections = r#""trace_function_infos":[],"trace_tree":[],"samples":[],"locations":[]"#;
        writeln!(output, "],\n{empty_sections},\n\"strings\":{}}}", json!(string_table.strings))?;
        output.flush()
    }

    /// Writes the [`NODE_FIELDS`] of each node.
    fn write_nodes(&self, output: &mut impl Write, string_table: &mut StringTable) -> io::Result<()> {
        let graph = &self.graph;
        let root_count = graph.root_nodes.len();
        // The synthetic node has the empty name, ID 1 and size 0. `detachedness` is 0 for every node.
        write!(output, "{SYNTHETIC_NODE_TYPE},0,1,0,{root_count},0")?;
        for node in graph.get_node_range().skip(1) {
            let name_index = string_table.intern_type_name(graph.node_types[node as usize]);
            // V8 gives heap objects odd IDs.
            let id = 2 * u64::from(node) + 1;
            let size_bytes = graph.get_node_bytes(node);
            let edge_count = graph.get_edge_range(node).len();
            write!(output, "\n,{OBJECT_NODE_TYPE},{name_index},{id},{size_bytes},{edge_count},0")?;
        }
        Ok(())
    }

    /// Writes the type, the name or element index, and the target of each edge.
    fn write_edges(&self, output: &mut impl Write, string_table: &mut StringTable) -> io::Result<()> {
        let graph = &self.graph;
        let mut separator = "";
        let mut write_edge = |edge_type: usize, name_or_index: usize, target_node: u32| {
            // A target is given as the position of its first field in the array of nodes.
            let target_position = target_node as usize * NODE_FIELDS.len();
            let result = write!(output, "{separator}{edge_type},{name_or_index},{target_position}");
            separator = "\n,";
            result
        };
        for (&name_index, &target_node) in self.root_name_indices.iter().zip(&graph.root_nodes) {
            write_edge(PROPERTY_EDGE_TYPE, StringTable::FIRST_ROOT_NAME_INDEX + name_index, target_node)?;
        }
        for node in graph.get_node_range().skip(1) {
            let ty = graph.node_types[node as usize];
            for edge in graph.get_edge_range(node) {
                let offset = graph.edge_offsets[edge] as usize * OBJECT_ALIGNMENT;
                let target_node = graph.edge_targets[edge];
                if ty.has_kind(TypeKind::Array) {
                    let element_index = (offset - HEADER_BYTES) / REFERENCE_BYTES;
                    write_edge(ELEMENT_EDGE_TYPE, element_index, target_node)?;
                } else {
                    write_edge(PROPERTY_EDGE_TYPE, string_table.intern_field_name(ty, offset), target_node)?;
                }
            }
        }
        Ok(())
    }
}
