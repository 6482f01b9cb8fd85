//! Maps each machine instruction that can trap to the Wasm instruction that it implements.
//!
//! Source locations are almost sufficient, but instruction selection may merge a load into an instruction
//! that uses it. The merged instruction keeps the user's location, or has none if Cranelift created the
//! user. Loads do stay in their order and in their block. A trap therefore belongs to the earliest preceding
//! faulting load in its block that has no trap yet or, if there is none, to the trapping instruction's site. A
//! *site* is an entry of `LoweringTables::sites`: the Wasm source position and the role of a group of Cranelift
//! instructions.

use super::{CodeSite, LoweringTables};
use crate::artifact::SourcePosition;
use cranelift_codegen::ir::{Block, Function, Inst, InstructionData, SourceLoc};

fn is_faulting_load(function: &Function, inst: Inst) -> bool {
    match function.dfg.insts[inst] {
        InstructionData::Load { flags, .. } => !function.dfg.mem_flags[flags].notrap(),
        _ => false,
    }
}

impl LoweringTables {
    /// Gives each load that may fault a separate site, and gives the instructions after it in its block sites
    /// that link back to it. Cranelift's optimizer must not run on `function` afterward.
    pub fn link_faulting_loads(&mut self, function: &mut Function) {
        for block in function.layout.blocks().collect::<Vec<_>>() {
            self.link_faulting_loads_in_block(function, block);
        }
    }

    fn link_faulting_loads_in_block(&mut self, function: &mut Function, block: Block) {
        // The site of the latest faulting load.
        let mut previous_faulting_load = None;
        // The location whose site was copied last, after that load. Consecutive instructions share the copy.
        let mut copied_location = None;
        let mut next_inst = function.layout.first_inst(block);
        while let Some(inst) = next_inst {
            next_inst = function.layout.next_inst(inst);
            let is_load = is_faulting_load(function, inst);
            if !is_load && previous_faulting_load.is_none() {
                continue;
            }
            let location = function.srcloc(inst);
            if is_load || copied_location != Some(location) {
                let site = match self.sites.get(location.bits() as usize) {
                    Some(site) => site.clone(),
                    // Cranelift created this instruction, so it takes the position of the previous load.
                    None => {
                        let fallback_site = previous_faulting_load.unwrap_or(location.bits());
                        CodeSite {
                            source_position: self.sites[fallback_site as usize].source_position,
                            ..CodeSite::default()
                        }
                    }
                };
                self.sites.push(CodeSite { previous_faulting_load, ..site });
            }
            let site_index = self.sites.len() as u32 - 1;
            function.set_srcloc(inst, SourceLoc::new(site_index));
            if is_load {
                previous_faulting_load = Some(site_index);
                copied_location = None;
            } else {
                copied_location = Some(location);
            }
        }
    }

    /// Returns a function that maps the site index of a trap to its source position. It must be called for
    /// the traps in the order of their code offsets.
    pub fn resolve_trap_positions(&self) -> impl FnMut(usize) -> SourcePosition {
        let mut has_trap = vec![false; self.sites.len()];
        move |mut site_index| {
            while let Some(load_site) = self.sites[site_index].previous_faulting_load
                && !has_trap[load_site as usize]
            {
                site_index = load_site as usize;
            }
            has_trap[site_index] = true;
            self.sites[site_index].source_position
        }
    }
}
