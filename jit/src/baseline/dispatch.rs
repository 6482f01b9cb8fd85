//! Reads a function's instructions, and passes each to the module that compiles its family.

use super::{BaselineCompiler, VALIDATED_MESSAGE};
use crate::artifact::SourcePosition;
use wasmparser::{FrameKind, FrameStack, FunctionBody, Operator, VisitOperator};

impl BaselineCompiler<'_> {
    /// Returns `None` if `body` has an instruction or a value that this compiler does not implement.
    pub(super) fn compile_body(&mut self, body: &FunctionBody) -> Option<()> {
        self.open_function_block();
        let mut reader = body.get_binary_reader_for_operators().expect(VALIDATED_MESSAGE);
        while !reader.eof() && !self.is_unsupported {
            let bytecode_offset = reader.original_position() as u32;
            self.assembler.bytecode_offset = bytecode_offset;
            if self.environment.options.record_source_positions {
                self.source_positions
                    .push((self.assembler.get_offset(), SourcePosition::from_offset(bytecode_offset)));
            }
            // Reading a valid body fails only at a SIMD instruction, for which there is no visitor.
            reader.visit_operator(self).ok()?;
            self.operands.release_temporaries();
        }
        (!self.is_unsupported).then_some(())
    }

    /// It is inlined into each method of the visitor, where `operator` is constant. So the most frequent
    /// instructions need no second dispatch.
    #[inline(always)]
    fn dispatch_operator(&mut self, operator: &Operator) {
        if !self.is_reachable {
            return self.skip_unreachable_operator(operator);
        }
        if !matches!(operator, Operator::BrIf { .. } | Operator::If { .. } | Operator::I32Eqz) {
            self.materialize_flags();
        }
        if !self.compile_variable_operator(operator) {
            self.compile_other_operator(operator);
        }
    }

    #[inline(never)]
    fn compile_other_operator(&mut self, operator: &Operator) {
        // The most frequent families come first.
        let is_implemented = self.compile_control_operator(operator)
            || self.compile_integer_operator(operator)
            || self.compile_memory_operator(operator)
            || self.compile_object_operator(operator)
            || self.compile_call_operator(operator)
            || self.compile_cast_operator(operator)
            || self.compile_array_operator(operator)
            || self.compile_float_operator(operator)
            || self.compile_exception_operator(operator)
            || self.compile_table_operator(operator);
        self.is_unsupported |= !is_implemented;
        if self.environment.options.record_steps && is_implemented {
            self.emit_step_report(operator);
        }
    }
}

macro_rules! define_visit_methods {
    ($(@$proposal:ident $operator:ident $({ $($argument:ident: $ty:ty),* })? => $method:ident ($($arity:tt)*))*) => {$(
        fn $method(&mut self $($(, $argument: $ty)*)?) {
            self.dispatch_operator(&Operator::$operator $({ $($argument),* })?);
        }
    )*};
}

impl<'a> VisitOperator<'a> for BaselineCompiler<'_> {
    type Output = ();

    wasmparser::for_each_visit_operator!(define_visit_methods);
}

/// The reader uses this only to check that an `else` belongs to an `if`, which validation has done.
impl FrameStack for BaselineCompiler<'_> {
    fn current_frame(&self) -> Option<FrameKind> {
        Some(FrameKind::If)
    }
}
