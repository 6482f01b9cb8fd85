//! `try_table`, `throw` and `throw_ref`.
//!
//! A handler is placed after its block's body. It has two entries: a landing pad for an exception that a call has
//! thrown, and then the dispatch, to which a throw in the same function jumps with the exception in `rax`.

use super::BaselineCompiler;
use super::assembler::{Address, CALLEE_SAVED, Condition, Label, RAX, SCRATCH};
use super::control::BlockKind;
use super::operands::Location;
use crate::abi::{Builtin, Symbol, ThreadContext, Trap};
use crate::artifact::{SourcePosition, ThrowSite};
use crate::types::{EXCEPTION_HEADER_FIELDS, HeapType, RefType, TypeDefinition, ValType};
use std::mem::offset_of;
use stillpoint_gc::WORD_BYTES;
use wasmparser::{Catch, Operator};

const EXCEPTION_TYPE: ValType = ValType::Ref(RefType::non_null(HeapType::Exn));

pub(super) struct TryBlock {
    clauses: Vec<Catch>,
    bytecode_offset: u32,
    /// Each is created by the first edge that leads to it.
    landing_pad: Option<Label>,
    dispatch: Option<Label>,
}

impl TryBlock {
    pub fn is_handler_reachable(&self) -> bool {
        self.landing_pad.is_some() || self.dispatch.is_some()
    }
}

/// Returns the address of `ThreadContext::exception`. A throw stores its `ThrowSite` there, and a landing pad
/// finds the exception there.
fn get_exception_word_address() -> Address {
    Address::in_context(offset_of!(ThreadContext, exception))
}

impl<'a> BaselineCompiler<'a> {
    pub(super) fn compile_exception_operator(&mut self, operator: &Operator) -> bool {
        match *operator {
            Operator::TryTable { ref try_table } => {
                let bytecode_offset = self.assembler.bytecode_offset;
                let try_block = TryBlock {
                    clauses: try_table.catches.clone(),
                    bytecode_offset,
                    landing_pad: None,
                    dispatch: None,
                };
                self.open_block(BlockKind::Try(Box::new(try_block)), try_table.ty);
            }
            Operator::Throw { tag_index } => {
                self.emit_exit_poll();
                let definition = self.get_exception_definition(tag_index);
                let [tag_field, site_field, ref payload_fields @ ..] = definition.fields[..] else {
                    unreachable!("an exception begins with `EXCEPTION_HEADER_FIELDS`")
                };
                self.emit_allocation(definition, 0);
                self.assembler.load_symbol(SCRATCH, Symbol::Tag(tag_index));
                self.assembler.store(Address::new(RAX, tag_field.offset as i32), SCRATCH, WORD_BYTES);
                self.store_throw_site(Address::new(RAX, site_field.offset as i32));
                self.initialize_members(payload_fields.len(), |index| payload_fields[index]);
                self.store_throw_site(get_exception_word_address());
                self.emit_throw();
            }
            Operator::ThrowRef => {
                self.emit_exit_poll();
                self.emit_null_check(Trap::NullException);
                let exception = self.pop();
                self.load_operand(RAX, exception);
                self.register_cache.clear();
                self.store_throw_site(get_exception_word_address());
                self.emit_throw();
            }
            _ => return false,
        }
        true
    }

    fn get_exception_definition(&self, tag_index: u32) -> &'a TypeDefinition {
        &self.environment.registry[self.module.tags[tag_index as usize].exception_type]
    }

    fn store_throw_site(&mut self, address: Address) {
        let site = ThrowSite::new(&[], SourcePosition::from_offset(self.assembler.bytecode_offset));
        self.assembler.store_constant(address, site.to_bits() as u64, WORD_BYTES);
    }

    /// The label that `select_label` picks in the innermost `try_table`, if there is one.
    fn get_handler_label(&mut self, select_label: fn(&mut TryBlock) -> &mut Option<Label>) -> Option<Label> {
        let try_index = self.control_stack.last()?.try_index?;
        let BlockKind::Try(try_block) = &mut self.control_stack[try_index].kind else {
            unreachable!("`try_index` is that of a `try_table`")
        };
        Some(*select_label(try_block).get_or_insert_with(|| self.assembler.create_label()))
    }

    /// Logs that the call which has just been emitted can throw. Returns its landing pad, if it has one.
    pub(super) fn add_exception_edge(&mut self) -> Option<Label> {
        let landing_pad = self.get_handler_label(|try_block| &mut try_block.landing_pad)?;
        self.access_log.log_edge(landing_pad);
        Some(landing_pad)
    }

    /// Throws the exception in `rax`.
    fn emit_throw(&mut self) {
        if let Some(dispatch) = self.get_handler_label(|try_block| &mut try_block.dispatch) {
            return self.emit_edge(dispatch);
        }
        self.assembler.store(Address::in_argument_buffer(0), RAX, WORD_BYTES);
        self.emit_safepoint_call(Symbol::Thunk(Builtin::Throw));
        emit_plain!(self.assembler, int3_zo());
        self.mark_unreachable();
    }

    /// Throws the exception in `rax`, which no clause has caught. If no `try_table` encloses this one, the code
    /// first polls as a return does, since unwinding may pass through any number of such handlers.
    fn emit_rethrow(&mut self) {
        if self.get_control_frame(0).try_index.is_none() {
            self.push_register(EXCEPTION_TYPE, RAX);
            self.emit_exit_poll();
            let exception = self.pop();
            self.load_operand(RAX, exception);
        }
        self.emit_throw();
    }

    /// Emits the handler of a block that has been popped, with the operand stack at that block's height.
    pub(super) fn emit_handler(&mut self, try_block: &TryBlock) {
        let end_offset = std::mem::replace(&mut self.assembler.bytecode_offset, try_block.bytecode_offset);
        if let Some(landing_pad) = try_block.landing_pad {
            self.bind_block_label(landing_pad);
            self.restore_callee_saved_registers();
            self.assembler.load(RAX, get_exception_word_address(), WORD_BYTES);
        }
        if let Some(dispatch) = try_block.dispatch {
            self.bind_block_label(dispatch);
        }
        for &clause in &try_block.clauses {
            if self.is_reachable {
                self.emit_catch_clause(clause);
            }
        }
        if self.is_reachable {
            self.emit_rethrow();
        }
        self.assembler.bytecode_offset = end_offset;
    }

    /// Unwinding skips the epilogues of the frames in between, so any callee-saved register may have changed.
    fn restore_callee_saved_registers(&mut self) {
        CALLEE_SAVED.into_iter().for_each(|register| self.frame.save_register(register));
        for (register, address) in self.frame.iter_saved_registers() {
            match self.get_pinned_symbol(register) {
                Some(symbol) => self.assembler.load_symbol(register, symbol),
                None => self.assembler.load(register, address, WORD_BYTES),
            }
        }
    }

    fn emit_catch_clause(&mut self, clause: Catch) {
        let (Catch::One { label, .. }
        | Catch::OneRef { label, .. }
        | Catch::All { label }
        | Catch::AllRef { label }) = clause;
        let height = self.operands.stack.len();
        self.operands.release_temporaries();
        self.reserve_register(RAX);
        let mut next_clause = None;
        if let Catch::One { tag, .. } | Catch::OneRef { tag, .. } = clause {
            let fields = &self.get_exception_definition(tag).fields;
            self.assembler.load_symbol(SCRATCH, Symbol::Tag(tag));
            emit!(self.assembler, cmpq_mr(Address::new(RAX, fields[0].offset as i32), SCRATCH));
            let mismatch = *next_clause.insert(self.assembler.create_label());
            self.emit_edge_if(Condition::NotEqual, mismatch);
            for field in &fields[EXCEPTION_HEADER_FIELDS.len()..] {
                let address = Address::new(RAX, field.offset as i32);
                self.push_loaded(field.storage.to_unpacked_type(), address, field.storage.get_size_bytes());
            }
        }
        if let Catch::OneRef { .. } | Catch::AllRef { .. } = clause {
            self.push(EXCEPTION_TYPE, Location::Register(RAX));
        }
        self.get_control_frame(label).has_conditional_branch = true;
        self.emit_branch(label);
        self.operands.truncate(height);
        self.operands.release_temporaries();
        if let Some(mismatch) = next_clause {
            self.bind_block_label(mismatch);
        }
    }
}
