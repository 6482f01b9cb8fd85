//! Listings: a compiled function as text, annotated with its stack maps, polls, barriers and traps.
//!
//! A *site* is the Wasm source position of a group of Cranelift instructions, and their *role*, such as a call
//! or a poll. Baseline code has no sites.

mod disassembly;

use crate::abi::Symbol;
use crate::artifact::{Artifact, SourcePosition, StackMap};
use crate::module::Module;
use crate::optimizer::backend::rewrite::MachineCode;
use crate::optimizer::lower::{CodeSite, LoweringTables, SiteRole};
use cranelift_codegen::ir::{Function, SourceLoc};
use std::fmt::Write;
use std::ops::Range;
use stillpoint_gc::WORD_BYTES;

/// A compiled function as text. Annotations follow a semicolon.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// Cranelift's IR, after Cranelift's own optimizations. It is empty for baseline code.
    pub clif: String,
    /// The machine code, with its polls in their final form, before it is linked.
    pub machine_code: String,
}

/// The column width of the code in an annotated line, which fits most instructions.
const CODE_COLUMN_WIDTH: usize = 52;

fn write_line(text: &mut String, code: &str, annotations: impl IntoIterator<Item = String>) {
    let annotations: Vec<_> = annotations.into_iter().collect();
    // Writing to a `String` cannot fail.
    let _ = if annotations.is_empty() {
        writeln!(text, "{code}")
    } else {
        writeln!(text, "{code:<CODE_COLUMN_WIDTH$} ; {}", annotations.join(", "))
    };
}

struct ListingFormatter<'a> {
    module: &'a Module,
    tables: &'a LoweringTables,
    artifact: &'a Artifact,
}

impl ListingFormatter<'_> {
    fn find_site(&self, location: SourceLoc) -> Option<&CodeSite> {
        self.tables.sites.get(location.bits() as usize)
    }

    /// Returns the annotation of an instruction of `site`. Only a call instruction shows the site's stack
    /// map.
    fn format_role(&self, site: &CodeSite, is_call: bool) -> Option<String> {
        match &site.role {
            SiteRole::Call(stack_map) if is_call => Some(self.format_stack_map(stack_map)),
            SiteRole::Call(_) | SiteRole::Plain | SiteRole::BackEdge => None,
            role => Some(role.to_string()),
        }
    }

    fn format_stack_map(&self, stack_map: &StackMap) -> String {
        let mut slots = Vec::new();
        stack_map.for_each_slot(|slot| {
            let frame_offset = self.artifact.root_area_offset - slot * WORD_BYTES;
            slots.push(format!("rbp-{frame_offset:#x}"));
        });
        format!("stack map [{}]", slots.join(" "))
    }

    fn format_symbol(&self, symbol: Symbol) -> String {
        match symbol {
            Symbol::Code(index) | Symbol::Function(index) => {
                self.module.get_function_name(index).escape_debug().to_string()
            }
            Symbol::Thunk(builtin) => format!("{builtin:?}"),
            other => format!("{other:?}"),
        }
    }

    /// Returns the names of the functions that `site` was inlined into, outermost first, and then that of its
    /// own.
    fn format_inlining_path(&self, site: &CodeSite) -> String {
        let positions =
            SourcePosition::walk_inlined_calls(&self.artifact.inlined_calls, site.source_position);
        let mut names: Vec<_> = positions
            .map(|position| self.module.find_function_at(position.offset))
            .map(|function| self.format_symbol(Symbol::Code(function)))
            .collect();
        names.reverse();
        names.join(" > ")
    }

    fn format_clif(&self, function: &Function) -> String {
        let mut text = String::new();
        for block in function.layout.blocks() {
            let params: Vec<_> = function.dfg.block_params(block).iter().map(ToString::to_string).collect();
            let cold_suffix = if function.layout.is_cold(block) { " cold" } else { "" };
            write_line(&mut text, &format!("{block}({}){cold_suffix}:", params.join(", ")), []);
            for inst in function.layout.block_insts(block) {
                let is_call = function.dfg.insts[inst].opcode().is_call();
                let site = self.find_site(function.srcloc(inst));
                let role = site.and_then(|site| self.format_role(site, is_call));
                write_line(&mut text, &format!("    {}", function.dfg.display_inst(inst)), role);
            }
        }
        text
    }

    fn format_machine_code(&self, machine_code: &MachineCode) -> String {
        let mut text = String::new();
        let mut current_inlining_path = String::new();
        for line in disassembly::disassemble_machine_code(machine_code) {
            let code = line.to_string();
            if let Some(data_kind) = line.data_kind {
                write_line(&mut text, &code, [data_kind.to_owned()]);
                continue;
            }
            let site =
                machine_code.sites.find_site_index(line.offsets.start).map(|index| &self.tables.sites[index]);
            if let Some(site) = site {
                let inlining_path = self.format_inlining_path(site);
                if inlining_path != current_inlining_path {
                    write_line(&mut text, &format!("; in {inlining_path}"), []);
                    current_inlining_path = inlining_path;
                }
            }
            write_line(&mut text, &code, self.collect_annotations(line.offsets, site));
        }
        text
    }

    /// Returns the annotations of the machine instruction that occupies `offsets` and belongs to `site`.
    fn collect_annotations(&self, offsets: Range<u32>, site: Option<&CodeSite>) -> Vec<String> {
        let artifact = self.artifact;
        let mut annotations = Vec::new();
        if let Some(relocation) =
            artifact.relocations.iter().find(|relocation| offsets.contains(&relocation.offset))
        {
            annotations.push(self.format_symbol(relocation.symbol));
        }
        match artifact.find_call_site(offsets.end) {
            Some(call_site) => annotations.push(self.format_stack_map(&call_site.stack_map)),
            None => {
                let is_call = false;
                annotations.extend(site.and_then(|site| self.format_role(site, is_call)));
            }
        }
        if let Some(slow_path_offset) = artifact.find_poll_slow_path(offsets.start) {
            annotations.push(format!("a fault resumes at {slow_path_offset:#x}"));
        }
        if let Some(trap) = artifact.find_trap(offsets.start) {
            annotations.push(format!("traps: {trap}"));
        }
        annotations
    }
}

impl Listing {
    pub(crate) fn from_baseline_code(module: &Module, artifact: &Artifact) -> Self {
        let formatter = ListingFormatter { module, tables: &LoweringTables::default(), artifact };
        let mut machine_code = String::new();
        for line in disassembly::disassemble_instructions(&artifact.code, 0..artifact.code.len() as u32) {
            let site = None;
            write_line(
                &mut machine_code,
                &line.to_string(),
                formatter.collect_annotations(line.offsets.clone(), site),
            );
        }
        Self { clif: String::new(), machine_code }
    }

    pub(crate) fn from_optimized_code(
        module: &Module,
        function: &Function,
        code: &MachineCode,
        tables: &LoweringTables,
        artifact: &Artifact,
    ) -> Self {
        let formatter = ListingFormatter { module, tables, artifact };
        Self { clif: formatter.format_clif(function), machine_code: formatter.format_machine_code(code) }
    }
}
