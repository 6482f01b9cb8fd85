//! Finds the loads whose only use is the comparison of a branch or of a trap. Cranelift does not merge a load into such a
//! comparison, so [`crate::optimizer::backend::rewrite`] does.

use super::LoweringTables;
use cranelift_codegen::ir::{Function, Inst, InstructionData, SourceLoc, Value};
use cranelift_entity::SecondaryMap;

/// Returns the loads that only the comparison of `branch` uses, if that is a conditional branch or trap.
fn find_compared_loads(
    function: &Function,
    use_counts: &SecondaryMap<Value, u32>,
    branch: Inst,
) -> Vec<Inst> {
    let dfg = &function.dfg;
    let find_private_definition = |value: Value| {
        let definition = dfg.value_def(value).inst()?;
        (use_counts[value] == 1
            && function.layout.inst_block(definition) == function.layout.inst_block(branch))
        .then_some(definition)
    };
    if let InstructionData::Brif { arg: condition, .. } | InstructionData::CondTrap { arg: condition, .. } =
        dfg.insts[branch]
        && let Some(comparison) = find_private_definition(condition)
        && let InstructionData::IntCompare { args, .. } = dfg.insts[comparison]
    {
        let definitions = args.into_iter().filter_map(find_private_definition);
        return definitions.filter(|&inst| matches!(dfg.insts[inst], InstructionData::Load { .. })).collect();
    }
    Vec::new()
}

impl LoweringTables {
    /// Gives each such load a site with `is_compared_load` set. Cranelift's optimizer must not run on `function`
    /// afterward.
    pub fn mark_compared_loads(&mut self, function: &mut Function) {
        let mut use_counts = SecondaryMap::<Value, u32>::new();
        for inst in function.layout.blocks().flat_map(|block| function.layout.block_insts(block)) {
            for value in function.dfg.inst_values(inst) {
                use_counts[function.dfg.resolve_aliases(value)] += 1;
            }
        }
        let branches = function.layout.blocks().flat_map(|block| function.layout.block_insts(block));
        let loads: Vec<_> =
            branches.flat_map(|branch| find_compared_loads(function, &use_counts, branch)).collect();
        for load in loads {
            let Some(mut site) = self.sites.get(function.srcloc(load).bits() as usize).cloned() else {
                continue;
            };
            site.is_compared_load = true;
            function.set_srcloc(load, SourceLoc::new(self.sites.len() as u32));
            self.sites.push(site);
        }
    }
}
