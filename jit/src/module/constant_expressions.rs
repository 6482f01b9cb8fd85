//! Converts validated constant expressions to [`ConstOp`]s.

use super::{ConstExpr, ConstOp, Module};
use crate::abi::{ValueBits, tag_i31};
use crate::types::{StorageType, TypeId, TypeLease};
use wasmparser::{self as wasm, BinaryReader, Operator, OperatorsReader};

impl Module {
    pub(super) fn convert_constant_expression(
        &mut self,
        expression: &wasm::ConstExpr,
        type_lease: &TypeLease,
    ) -> wasm::Result<ConstExpr> {
        self.read_constant_expression(&mut expression.get_binary_reader(), type_lease)
    }

    /// Converts the expression at the position of `reader`, and advances `reader` past its end.
    pub(super) fn read_constant_expression(
        &mut self,
        reader: &mut BinaryReader,
        type_lease: &TypeLease,
    ) -> wasm::Result<ConstExpr> {
        let mut operators = OperatorsReader::new(reader.clone());
        let mut ops = ConstExpr::new();
        loop {
            let get_type_id = |type_index: u32| self.types[type_index as usize];
            let op = match operators.read()? {
                Operator::I32Const { value } => ConstOp::Push((value as u32).into()),
                Operator::I64Const { value } => ConstOp::Push((value as u64).into()),
                Operator::F32Const { value } => ConstOp::Push(value.bits().into()),
                Operator::F64Const { value } => ConstOp::Push(value.bits().into()),
                Operator::V128Const { value } => ConstOp::Push(u128::from_le_bytes(*value.bytes())),
                Operator::RefNull { .. } => ConstOp::Push(0),
                Operator::RefFunc { function_index } => ConstOp::Function(function_index),
                Operator::GlobalGet { global_index } => ConstOp::Global(global_index),
                Operator::I32Add => ConstOp::Arithmetic(u64::wrapping_add, 32),
                Operator::I32Sub => ConstOp::Arithmetic(u64::wrapping_sub, 32),
                Operator::I32Mul => ConstOp::Arithmetic(u64::wrapping_mul, 32),
                Operator::I64Add => ConstOp::Arithmetic(u64::wrapping_add, 64),
                Operator::I64Sub => ConstOp::Arithmetic(u64::wrapping_sub, 64),
                Operator::I64Mul => ConstOp::Arithmetic(u64::wrapping_mul, 64),
                // The `i31ref` of a literal is folded to a literal.
                Operator::RefI31 => match ops.pop_if(|last_op| matches!(last_op, ConstOp::Push(_))) {
                    Some(ConstOp::Push(value)) => ConstOp::Push(tag_i31(value as u32) as ValueBits),
                    _ => ConstOp::I31,
                },
                Operator::StructNew { struct_type_index } => {
                    let id = get_type_id(struct_type_index);
                    ConstOp::New(id, type_lease[id].fields.len() as u32)
                }
                Operator::StructNewDefault { struct_type_index } => {
                    let operand_count = 0;
                    ConstOp::New(get_type_id(struct_type_index), operand_count)
                }
                Operator::ArrayNewFixed { array_type_index, array_size } => {
                    let id = get_type_id(array_type_index);
                    self.fold_byte_array(&mut ops, id, array_size, type_lease)
                        .unwrap_or(ConstOp::New(id, array_size))
                }
                Operator::ArrayNew { array_type_index } => {
                    let has_initial_value = true;
                    ConstOp::NewArray(get_type_id(array_type_index), has_initial_value)
                }
                Operator::ArrayNewDefault { array_type_index } => {
                    let has_initial_value = false;
                    ConstOp::NewArray(get_type_id(array_type_index), has_initial_value)
                }
                Operator::AnyConvertExtern | Operator::ExternConvertAny => continue,
                Operator::End => break,
                other => unreachable!("validation accepted {other:?} in a constant expression"),
            };
            ops.push(op);
        }
        *reader = operators.get_binary_reader();
        ops.shrink_to_fit();
        Ok(ops)
    }

    /// If the last `length` of `ops` are the literal elements of a byte array of `array_type`, moves them to
    /// [`Module::byte_literals`], and returns the operation that allocates the array. Compilers encode strings
    /// this way, and a large program has hundreds of thousands of such elements.
    fn fold_byte_array(
        &mut self,
        ops: &mut ConstExpr,
        array_type: TypeId,
        length: u32,
        type_lease: &TypeLease,
    ) -> Option<ConstOp> {
        let first_op_index = ops.len() - length as usize;
        let get_byte = |op: &ConstOp| if let ConstOp::Push(bits) = *op { Some(bits as u8) } else { None };
        let elements = ops[first_op_index..].iter().map(get_byte);
        if type_lease[array_type].fields[0].storage != StorageType::I8
            || elements.clone().any(|byte| byte.is_none())
        {
            return None;
        }
        let start = self.byte_literals.len() as u32;
        self.byte_literals.extend(elements.flatten());
        ops.truncate(first_op_index);
        Some(ConstOp::NewBytes { array_type, start, length })
    }
}
