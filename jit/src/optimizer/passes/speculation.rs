//! Guarded devirtualization: replaces an indirect call with a guard and a direct call for each frequent
//! target. The original call remains as the fallback.
//!
//! A guard can always compare the function reference itself. Often, though, an earlier value determines the
//! target: the class of the receiver, which is the first argument or the closure that holds the target, or the index into a fixed table. Partial
//! evaluation of the lookup proves that. The guard then tests the earlier value, and the instructions that
//! look up the target move to the fallback path.
//!
//! A *class* is a struct type that the module allocates. A *site* is a call in the graph, and its feedback is
//! the targets that baseline code recorded there.

mod guard;

pub(super) use guard::insert_call_guards;

use super::CompilationContext;
use super::inlinee_cache::InlineeCache;
use super::inlining::IrCallSite;
use super::partial_evaluation::{FieldAssumption, KnownValue, KnownValues, PartialEvaluator};
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{Callee, Graph, Op, Value, ValueList, internalize_type};
use crate::types::{RefType, TypeId, ValType};
use cranelift_entity::SecondaryMap;

/// The maximum length of the chain of instructions that is evaluated from a guarded value to a call target.
const MAX_LOOKUP_DEPTH: usize = 8;

/// The value that a guard expects.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum GuardKey {
    /// The exact type of the receiver.
    Class(TypeId),
    /// The index into a fixed table.
    TableIndex(u32),
    /// The function that is called.
    Function(u32),
}

/// One guard, and the function that is called if it passes.
#[derive(Clone)]
pub(super) struct SpeculatedTarget {
    /// The value that the guard compares with `key`.
    guarded_value: Value,
    pub key: GuardKey,
    /// The fields of the receiver that the guard must also compare with their expected constants, since code
    /// outside the module may have allocated the receiver with other values.
    assumptions: Vec<FieldAssumption>,
    pub function: u32,
    /// The fraction of the site's calls that pass the guard.
    pub call_fraction: f32,
    /// The number of instructions immediately before the call that are dead if the guard passes.
    lookup_inst_count: usize,
}

/// The definition and the number of uses of each value.
pub(super) struct DefUseInfo {
    definitions: SecondaryMap<Value, Option<(Op, ValueList)>>,
    use_counts: SecondaryMap<Value, usize>,
}

/// A guarded value, and what is known about it once its guard has passed.
type Binding<'a> = (Value, KnownValue<'a>);

/// Sums the call fractions of equal keys, and returns the keys in the order of their first occurrence.
fn sum_fractions_by_key(fractions: impl Iterator<Item = (GuardKey, f32)>) -> Vec<(GuardKey, f32)> {
    let mut totals = Vec::<(GuardKey, f32)>::new();
    for (key, fraction) in fractions {
        match totals.iter_mut().find(|(existing_key, _)| *existing_key == key) {
            Some((_, total)) => *total += fraction,
            None => totals.push((key, fraction)),
        }
    }
    totals
}

impl DefUseInfo {
    pub fn new(graph: &Graph, cfg: &Cfg) -> Self {
        let mut definitions = SecondaryMap::new();
        let mut use_counts = SecondaryMap::<Value, usize>::new();
        for &block in &cfg.reverse_postorder {
            let block_data = &graph.blocks[block];
            for value in block_data.iter_uses() {
                use_counts[value] += 1;
            }
            for inst in &block_data.insts {
                if let [result] = inst.results[..] {
                    definitions[result] = Some((inst.op, inst.args.clone()));
                }
            }
        }
        Self { definitions, use_counts }
    }

    /// Evaluates `values` from their definitions, given `binding`. Follows at most `max_depth` definitions in
    /// a row.
    fn evaluate_values<'a>(
        &self,
        evaluator: &mut PartialEvaluator<'a, '_>,
        binding: Binding<'a>,
        values: &[Value],
        max_depth: usize,
    ) -> Option<KnownValues<'a>> {
        let (guarded_value, known_value) = binding;
        let evaluate_value = |&value: &Value| {
            if value == guarded_value {
                return Some(known_value);
            }
            let (op, args) = self.definitions[value].as_ref()?;
            let args = self.evaluate_values(evaluator, binding, args, max_depth.checked_sub(1)?)?;
            evaluator.evaluate_op(*op, &args)?.pop()
        };
        values.iter().map(evaluate_value).collect()
    }

    /// Returns the guard that compares `guarded_value` with `key`, if that determines the target of `site`.
    fn resolve_target<'a>(
        &self,
        mut evaluator: PartialEvaluator<'a, '_>,
        graph: &Graph,
        site: &IrCallSite,
        guarded_value: Value,
        (key, call_fraction): (GuardKey, f32),
    ) -> Option<SpeculatedTarget> {
        let known_value = match key {
            GuardKey::Class(class) => KnownValue::Instance(class),
            GuardKey::TableIndex(index) => KnownValue::Bits(index.into()),
            GuardKey::Function(function) => KnownValue::Function(function),
        };
        let binding = (guarded_value, known_value);
        let function_reference = *site.get_args(graph).last()?;
        let target =
            self.evaluate_values(&mut evaluator, binding, &[function_reference], MAX_LOOKUP_DEPTH)?.pop()?;
        let KnownValue::Function(function) = target else { return None };
        let lookup_inst_count =
            self.count_lookup_insts(&mut evaluator, graph, site, binding, function_reference);
        Some(SpeculatedTarget {
            guarded_value,
            key,
            assumptions: evaluator.assumptions,
            function,
            call_fraction,
            lookup_inst_count,
        })
    }

    /// Counts the instructions immediately before `site` that serve only to compute `function_reference`, and
    /// that can be evaluated at compile time given `binding`.
    fn count_lookup_insts<'a>(
        &self,
        evaluator: &mut PartialEvaluator<'a, '_>,
        graph: &Graph,
        site: &IrCallSite,
        binding: Binding<'a>,
        function_reference: Value,
    ) -> usize {
        let (guarded_value, known_value) = binding;
        let is_class_guard = matches!(known_value, KnownValue::Instance(_));
        let insts = &graph.blocks[site.block].insts;
        let preceding_insts = &insts[..site.inst_index.unwrap_or(insts.len())];
        // One entry for each use of a value by the call's target operand or by a lookup instruction.
        let mut lookup_uses = vec![function_reference];
        let mut lookup_inst_count = 0;
        for inst in preceding_insts.iter().rev() {
            let is_used_only_by_lookup = inst.results.iter().all(|&result| {
                let lookup_use_count = lookup_uses.iter().filter(|&&value| value == result).count();
                result != guarded_value && lookup_use_count == self.use_counts[result]
            });
            // The receiver's null check does not move to the fallback path. Before a class guard it is free,
            // because the guard's load of the object header faults on null.
            let is_receiver_null_check =
                is_class_guard && matches!(inst.op, Op::NullCheck(_)) && inst.args[0] == guarded_value;
            if !is_used_only_by_lookup || is_receiver_null_check {
                break;
            }
            let args = self.evaluate_values(evaluator, binding, &inst.args, MAX_LOOKUP_DEPTH);
            if args.and_then(|args| evaluator.evaluate_op(inst.op, &args)).is_none() {
                break;
            }
            lookup_uses.extend_from_slice(&inst.args);
            lookup_inst_count += 1;
        }
        lookup_inst_count
    }

    /// Returns three alternative lists of guards for the indirect call at `site`: on the receiver's class, on
    /// the table index, and on the function reference. Each list is in descending order of call fraction.
    pub fn find_speculated_targets<'a>(
        &self,
        context: CompilationContext<'a>,
        inlinee_cache: &mut InlineeCache<'a>,
        graph: &Graph,
        site: &IrCallSite,
    ) -> [Vec<SpeculatedTarget>; 3] {
        debug_assert_eq!(site.callee, Callee::Reference, "only an indirect call has target feedback");
        let call_offset = site.source_position.offset;
        let observed_targets = match context.feedback.get(context.module.find_function_at(call_offset)) {
            Some(feedback) => feedback.read_call_targets(call_offset),
            None => Vec::new(),
        };
        let hierarchy = &context.constant_fields.hierarchy;
        let args = site.get_args(graph);
        let function_reference = args[args.len() - 1];
        let table_index = match &self.definitions[function_reference] {
            Some((Op::FixedTableGet(_), args)) => Some(args[0]),
            _ => None,
        };

        let (class_guarded_value, class_keys) = match &self.definitions[function_reference] {
            // The target is a class constant, as in a closure, so the target's feedback identifies the class.
            Some((Op::StructGet(declaring_type, field), args)) if field.is_class_constant => {
                let keys = observed_targets.iter().filter_map(|target| {
                    let class = context.constant_fields.find_class_by_function(
                        context.module,
                        context.registry,
                        (*declaring_type, *field),
                        target.function,
                    )?;
                    Some((GuardKey::Class(class), target.call_fraction))
                });
                (Some(args[0]), sum_fractions_by_key(keys))
            }
            _ => {
                let (receiver, receiver_type) = graph.find_receiver(args).unzip();
                let keys = match receiver_type.and_then(|ty| hierarchy.find_unique_class(ty)) {
                    Some(class) => vec![(GuardKey::Class(class), 1.0)],
                    None => sum_fractions_by_key(observed_targets.iter().filter_map(|target| {
                        let class = hierarchy.find_class_by_shape(target.receiver_shape)?;
                        Some((GuardKey::Class(class), target.call_fraction))
                    })),
                };
                (receiver, keys)
            }
        };
        let index_keys = sum_fractions_by_key(
            observed_targets
                .iter()
                .map(|target| (GuardKey::TableIndex(target.table_index), target.call_fraction)),
        );
        // Feedback may contain the indices of another module's functions.
        let function_keys = sum_fractions_by_key(
            observed_targets
                .iter()
                .filter(|target| (target.function as usize) < context.module.functions.len())
                .map(|target| (GuardKey::Function(target.function), target.call_fraction)),
        );

        let mut resolve_targets = |guarded_value: Option<Value>, keys: Vec<(GuardKey, f32)>| {
            let mut targets = Vec::new();
            let Some(guarded_value) = guarded_value else { return targets };
            for key in keys {
                let evaluator = PartialEvaluator::new(context, inlinee_cache);
                if let Some(target) = self.resolve_target(evaluator, graph, site, guarded_value, key)
                    && has_compatible_signature(context, graph, site, target.function)
                {
                    targets.push(target);
                }
            }
            targets.sort_by(|left, right| right.call_fraction.total_cmp(&left.call_fraction));
            targets
        };
        [
            resolve_targets(class_guarded_value, class_keys),
            resolve_targets(table_index, index_keys),
            resolve_targets(Some(function_reference), function_keys),
        ]
    }
}

/// Returns whether the arguments and the results at `site` have the representations that `function` expects.
fn has_compatible_signature(
    context: CompilationContext,
    graph: &Graph,
    site: &IrCallSite,
    function: u32,
) -> bool {
    let to_top_type = |&ty: &ValType| match internalize_type(ty) {
        ValType::Ref(ty) => ValType::Ref(RefType::nullable(ty.heap.top())),
        number_type => number_type,
    };
    let get_types =
        |values: &[Value]| values.iter().map(|&value| graph.value_types[value]).collect::<Vec<_>>();
    let args = site.get_args(graph);
    let argument_types = get_types(&args[..args.len() - 1]);
    let result_types = match site.inst_index {
        Some(index) => get_types(&graph.blocks[site.block].insts[index].results),
        // The site is a tail call.
        None => graph.result_types.clone(),
    };
    let function_type = context.module.functions[function as usize].0;
    let signature = &context.registry[function_type].signature;
    argument_types.iter().map(to_top_type).eq(signature.params.iter().map(to_top_type))
        && result_types.iter().map(to_top_type).eq(signature.results.iter().map(to_top_type))
}
