//! The calls with which a program reports its allocations and its stores of references, while a replay is recorded.

use super::BaselineCompiler;
use super::calls::Argument;
use crate::abi::Builtin;
use wasmparser::Operator;

impl BaselineCompiler<'_> {
    /// Emits the report of `operator`, which has just been compiled, if it can change the object graph.
    #[cold]
    pub(super) fn emit_step_report(&mut self, operator: &Operator) {
        use Operator as W;
        let holds_reference = |type_index: u32, field_index: u32| {
            let field = self.get_type_definition(type_index).fields[field_index as usize];
            field.storage.to_unpacked_type().is_traced()
        };
        let is_reference_store = match *operator {
            W::StructNew { .. }
            | W::StructNewDefault { .. }
            | W::ArrayNew { .. }
            | W::ArrayNewDefault { .. }
            | W::ArrayNewFixed { .. }
            | W::ArrayNewData { .. }
            | W::ArrayNewElem { .. } => {
                self.operands.release_temporaries();
                return self.call_builtin(Builtin::RecordStep, &[Argument::FromTop(0)]);
            }
            W::StructSet { struct_type_index, field_index } => {
                holds_reference(struct_type_index, field_index)
            }
            W::ArraySet { array_type_index }
            | W::ArrayFill { array_type_index }
            | W::ArrayInitElem { array_type_index, .. }
            | W::ArrayCopy { array_type_index_dst: array_type_index, .. } => {
                holds_reference(array_type_index, 0)
            }
            W::GlobalSet { global_index } => {
                self.module.globals[global_index as usize].0.value_type.is_traced()
            }
            W::TableSet { .. } | W::TableFill { .. } | W::TableCopy { .. } | W::TableInit { .. } => true,
            _ => false,
        };
        if is_reference_store {
            self.operands.release_temporaries();
            self.call_builtin(Builtin::RecordStep, &[Argument::Constant(0)]);
        }
    }
}
