//! Finds allocation sites while function bodies are validated.
//!
//! The scanner tracks which operands are constants. It looks only at each instruction's opcode and at the height
//! of the validator's operand stack, and decodes a constant only when an allocation consumes it. A constant that
//! passes through a local or out of a block is not recognized.

use super::{AllocationSite, AllocationSites, FieldConstant, MAX_EXAMINED_FIELDS};
use crate::abi::tag_i31;
use crate::module::opcodes;
use wasmparser::{BinaryReader, FuncValidator, ValidatorResources, WasmModuleResources};

type Validator = FuncValidator<ValidatorResources>;

/// An operand that may be a constant.
struct TrackedOperand {
    /// The operand's index in the operand stack.
    stack_index: usize,
    /// The bytecode offset of the instruction that pushed it.
    offset: usize,
    /// Whether `ref.i31` has converted it since.
    is_i31: bool,
}

pub(in crate::module) struct AllocationScanner<'a> {
    /// The module's binary.
    bytes: &'a [u8],
    /// In ascending order of `stack_index`.
    tracked_operands: Vec<TrackedOperand>,
    pub sites: AllocationSites,
}

/// Returns the index of the innermost block's first operand.
fn get_block_base(validator: &Validator) -> usize {
    validator.get_control_frame(0).map_or(0, |frame| frame.height)
}

impl<'a> AllocationScanner<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, tracked_operands: Vec::new(), sites: AllocationSites::default() }
    }

    /// Returns a reader of the bytes that follow the opcode at `offset`.
    fn read_immediates(&self, offset: usize) -> BinaryReader<'a> {
        BinaryReader::new(&self.bytes[offset + 1..], 0)
    }

    /// Stops tracking the operands from `stack_index` up.
    #[inline]
    fn discard_operands(&mut self, stack_index: usize) {
        while self.tracked_operands.pop_if(|operand| operand.stack_index >= stack_index).is_some() {}
    }

    /// Must be called before the instruction at `offset` is validated.
    #[inline]
    pub fn begin_instruction(&mut self, offset: usize, validator: &Validator) {
        // A block's results may come from any branch to it.
        if !self.tracked_operands.is_empty() && matches!(self.bytes[offset], opcodes::END | opcodes::ELSE) {
            self.discard_operands(get_block_base(validator));
        }
    }

    /// Must be called after the instruction at `offset` has been validated.
    #[inline]
    pub fn end_instruction(&mut self, offset: usize, validator: &Validator) {
        use opcodes::*;
        let height = validator.operand_stack_height() as usize;
        let opcode = self.bytes[offset];
        let first_changed_index = match opcode {
            I32_CONST | I64_CONST | F32_CONST | F64_CONST | REF_NULL | REF_FUNC | GLOBAL_GET => {
                return self.tracked_operands.push(TrackedOperand {
                    stack_index: height - 1,
                    offset,
                    is_i31: false,
                });
            }
            GC_PREFIX if self.scan_gc_instruction(offset, validator).is_some() => return,
            _ if self.tracked_operands.is_empty() => return,
            NOP | END | DROP | LOCAL_SET | LOCAL_TEE | GLOBAL_SET | REF_AS_NON_NULL => height,
            BLOCK | LOOP | IF | ELSE | TRY_TABLE => get_block_base(validator),
            CALL | CALL_INDIRECT | CALL_REF => {
                height - self.count_call_results(offset, validator).expect("the call is valid")
            }
            // Any other instruction changes at most the top operand.
            _ => height.saturating_sub(1).max(get_block_base(validator)),
        };
        self.discard_operands(first_changed_index);
    }

    fn count_call_results(&self, offset: usize, validator: &Validator) -> Option<usize> {
        let resources = validator.resources();
        let index = self.read_immediates(offset).read_var_u32().ok()?;
        let is_direct = self.bytes[offset] == opcodes::CALL;
        let type_index = if is_direct { resources.type_index_of_function(index)? } else { index };
        Some(resources.sub_type_at(type_index)?.unwrap_func().results().len())
    }

    /// Handles a reachable allocation of a struct, or the `ref.i31` of a tracked operand. Returns `None` for any
    /// other instruction.
    fn scan_gc_instruction(&mut self, offset: usize, validator: &Validator) -> Option<()> {
        let mut reader = self.read_immediates(offset);
        let opcode = reader.read_var_u32().ok()?;
        let result_index = (validator.operand_stack_height() as usize).checked_sub(1)?;
        match opcode {
            opcodes::REF_I31 => {
                self.tracked_operands
                    .last_mut()
                    .filter(|operand| operand.stack_index == result_index)?
                    .is_i31 = true;
            }
            // In unreachable code, an operand's index does not tell which field it initializes.
            opcodes::STRUCT_NEW | opcodes::STRUCT_NEW_DEFAULT
                if !validator.get_control_frame(0)?.unreachable =>
            {
                let type_index = reader.read_var_u32().ok()?;
                let is_default = opcode == opcodes::STRUCT_NEW_DEFAULT;
                self.record_site(offset, type_index, is_default, validator);
                self.discard_operands(result_index);
            }
            _ => return None,
        }
        Some(())
    }

    /// Records the allocation at `offset`, whose result has just replaced its operands on the stack.
    fn record_site(&mut self, offset: usize, type_index: u32, is_default: bool, validator: &Validator) {
        let ty = validator.resources().sub_type_at(type_index).expect("the instruction is valid");
        let first_stack_index = validator.operand_stack_height() as usize - 1;
        let first_constant_index = self.sites.constants.len() as u32;
        let mut constant_fields = 0;
        for (field_index, field) in ty.unwrap_struct().fields.iter().take(MAX_EXAMINED_FIELDS).enumerate() {
            let constant = match is_default {
                _ if field.mutable => None,
                true => Some(FieldConstant::Bits(0)),
                false => self.find_constant(first_stack_index + field_index, validator),
            };
            constant_fields |= u64::from(constant.is_some()) << field_index;
            self.sites.constants.extend(constant);
        }
        let constant_range = first_constant_index..self.sites.constants.len() as u32;
        self.sites.sites.push(AllocationSite {
            offset: offset as u32,
            type_index,
            constant_fields,
            constant_range,
        });
    }

    /// Returns the value of the operand at `stack_index`, if it is a constant.
    fn find_constant(&self, stack_index: usize, validator: &Validator) -> Option<FieldConstant> {
        let position =
            self.tracked_operands.binary_search_by_key(&stack_index, |operand| operand.stack_index);
        let TrackedOperand { offset, is_i31, .. } = self.tracked_operands[position.ok()?];
        let mut reader = self.read_immediates(offset);
        Some(match self.bytes[offset] {
            opcodes::I32_CONST => {
                let value = reader.read_var_i32().ok()? as u32;
                FieldConstant::Bits(if is_i31 { tag_i31(value) as u64 } else { value.into() })
            }
            opcodes::I64_CONST => FieldConstant::Bits(reader.read_var_i64().ok()? as u64),
            opcodes::F32_CONST => FieldConstant::Bits(reader.read_f32().ok()?.bits().into()),
            opcodes::F64_CONST => FieldConstant::Bits(reader.read_f64().ok()?.bits()),
            opcodes::REF_NULL => FieldConstant::Bits(0),
            opcodes::REF_FUNC => FieldConstant::Function(reader.read_var_u32().ok()?),
            _ => {
                let global = reader.read_var_u32().ok()?;
                let is_mutable = validator.resources().global_at(global)?.mutable;
                (!is_mutable && !is_i31).then_some(FieldConstant::Global(global))?
            }
        })
    }
}
