//! Emits the chain of guards and direct calls in front of an indirect call.
//!
//! A guard compares a value with a target's *key*: the exact type of the *receiver* (the first argument), a
//! table index or a function reference. A target's *call fraction* is the fraction of the calls that are
//! expected to pass its guard. The *lookup instructions* compute the function reference for the indirect call.

use super::{GuardKey, SpeculatedTarget};
use crate::abi::Symbol;
use crate::artifact::SourcePosition;
use crate::optimizer::constant_fields::TypedConstant;
use crate::optimizer::ir::{
    Block, Callee, Edge, Graph, Inst, Op, Terminator, TerminatorKind, TypeTest, Value, ValueList,
    to_machine_type,
};
use crate::optimizer::passes::inlining::{IrCallSite, MIN_TARGET_FRACTION, add_call_results};
use crate::optimizer::passes::{CompilationContext, invalidation};
use crate::types::{HeapType, RefType, ValType};
use cranelift_codegen::ir::condcodes::IntCC;

/// A remaining call fraction up to this value is the rounding error of the subtractions, and counts as zero.
const FRACTION_TOLERANCE: f32 = f32::EPSILON * 8.0;

/// Appends to `block` a comparison of `value` with a constant, and returns its result.
fn emit_equality_test(
    graph: &mut Graph,
    block: Block,
    value: Value,
    (constant_op, ty): TypedConstant,
    source_position: SourcePosition,
) -> Value {
    let expected = graph.append_inst(block, constant_op, &[], &[ty], source_position)[0];
    let comparison = Op::Icmp(IntCC::Equal, to_machine_type(ty));
    graph.append_inst(block, comparison, &[value, expected], &[ValType::I32], source_position)[0]
}

/// Appends to `block` the comparison of the guarded value of `target` with its key, and returns its result.
fn emit_key_test(
    context: CompilationContext,
    graph: &mut Graph,
    block: Block,
    target: &SpeculatedTarget,
    source_position: SourcePosition,
) -> Value {
    let value = target.guarded_value;
    match target.key {
        GuardKey::Class(class) => {
            let test = TypeTest {
                target_type: RefType::non_null(HeapType::Concrete(class)),
                known_type: graph.get_ref_type(value),
                is_exact: true,
            };
            graph.append_inst(block, Op::TypeTest(test), &[value], &[ValType::I32], source_position)[0]
        }
        GuardKey::TableIndex(index) => {
            let expected = (Op::Const(index.into()), ValType::I32);
            emit_equality_test(graph, block, value, expected, source_position)
        }
        GuardKey::Function(function) => {
            let (function_type, _) = context.module.functions[function as usize];
            let ty = ValType::object(function_type);
            let expected = (Op::SymbolAddress(Symbol::Function(function)), ty);
            emit_equality_test(graph, block, value, expected, source_position)
        }
    }
}

/// Ends `block` with the tests of the key and the assumptions (expected values of the receiver's fields) of
/// `target`, each of which branches to `failure_block` if it fails. Returns the block in which they have all
/// passed.
fn emit_target_guard(
    context: CompilationContext,
    graph: &mut Graph,
    block: Block,
    target: &SpeculatedTarget,
    failure_block: Block,
    source_position: SourcePosition,
) -> Block {
    let success_frequency = (graph.blocks[block].frequency - graph.blocks[failure_block].frequency).max(0.0);
    let branch_on = |graph: &mut Graph, test_block: Block, condition: Value| {
        let placeholder = Terminator::new_jump(failure_block, &[], source_position);
        let success_block = graph.add_empty_block(success_frequency, placeholder);
        let edges = [success_block, failure_block].map(Edge::without_args);
        graph.blocks[test_block].terminator =
            Terminator::new(TerminatorKind::Branch, &[condition], edges, source_position);
        success_block
    };
    let key_matches = emit_key_test(context, graph, block, target, source_position);
    let mut success_block = branch_on(graph, block, key_matches);
    for &(declaring_type, field, expected) in &target.assumptions {
        let load = Op::StructGet(declaring_type, field);
        let field_type = field.storage.to_unpacked_type();
        let actual =
            graph.append_inst(success_block, load, &[target.guarded_value], &[field_type], source_position)
                [0];
        let field_matches = emit_equality_test(graph, success_block, actual, expected, source_position);
        success_block = branch_on(graph, success_block, field_matches);
    }
    success_block
}

/// Replaces the indirect call at `site` with a guard and a direct call for each of `targets`, in order,
/// followed by the original call as the fallback. All `targets` must guard the same value.
pub(in crate::optimizer::passes) fn insert_call_guards(
    context: CompilationContext,
    graph: &mut Graph,
    site: &IrCallSite,
    targets: &[SpeculatedTarget],
) {
    debug_assert!(
        targets.iter().all(|target| target.guarded_value == targets[0].guarded_value),
        "`targets` must guard the same value"
    );
    let source_position = site.source_position;
    let site_frequency = graph.blocks[site.block].frequency;
    let args = ValueList::from(site.get_args(graph));
    let direct_args = &args[..args.len() - 1];
    // The blocks that receive the call's results and exceptions. A tail call has none.
    let successors = match site.inst_index {
        Some(index) => {
            let (_, continuation, handler) = graph.extract_call(site.block, index);
            Some((continuation, handler))
        }
        None => None,
    };
    let emit_call = |graph: &mut Graph, block: Block, callee: Callee, args: &[Value]| {
        if let Some((continuation, handler)) = successors {
            let results = add_call_results(graph, continuation);
            let call = Inst::new(Op::Call(callee), args, &results, source_position);
            graph.end_with_call(block, call, continuation, handler);
        } else {
            graph.blocks[block].terminator =
                Terminator::new(TerminatorKind::TailCall(callee), args, [], source_position);
        }
    };

    // The lookup instructions that no direct call needs move to the fallback path.
    let lookup_inst_count = targets.iter().map(|target| target.lookup_inst_count).min().unwrap_or(0);
    let insts = &mut graph.blocks[site.block].insts;
    let lookup_insts = insts.split_off(insts.len() - lookup_inst_count);

    // A `placeholder` terminator, here and in `emit_target_guard`, is replaced by the next test or call.
    let mut block = site.block;
    let mut remaining_fraction = 1.0;
    for target in targets {
        remaining_fraction -= target.call_fraction;
        let failure_frequency =
            if remaining_fraction > FRACTION_TOLERANCE { site_frequency * remaining_fraction } else { 0.0 };
        let placeholder = Terminator::new_jump(block, &[], source_position);
        let failure_block = graph.add_empty_block(failure_frequency, placeholder);
        let success_block = emit_target_guard(context, graph, block, target, failure_block, source_position);
        emit_call(graph, success_block, Callee::Function(target.function), direct_args);
        block = failure_block;
    }
    graph.blocks[block].insts = lookup_insts;
    emit_call(graph, block, Callee::Reference, &args);
    // The fallback counts as a speculation failure only if it is predicted to be rarer than any target that
    // would be worth a guard. After many such failures, the runtime invalidates this code and optimizes the
    // function again.
    if remaining_fraction < MIN_TARGET_FRACTION {
        invalidation::insert_failure_counter(context, graph, block, source_position);
    }
}
