//! Stillpoint's own implementation limits. wasmparser enforces those on types, locals, function size and so
//! on.

use super::ModuleError;
use super::allocation_sites::AllocationScanner;
use super::operand_budget::OperandBudget;
use wasmparser::{FuncValidator, FunctionBody, OperatorsReader, ValidatorResources};

/// The maximum size of a module's binary. With it, every bytecode offset fits in 32 bits.
pub const MAX_MODULE_BYTES: u64 = 1 << 30;
/// The maximum number of blocks, loops, `if`s and `try_table`s that are open at once.
const MAX_NESTING_DEPTH: u32 = 100_000;
/// The maximum number of operands on the stack. A call of two bytes can push a thousand values, so a
/// function's size is a poor bound on that number.
const MAX_OPERAND_STACK_HEIGHT: u32 = 100_000;

/// Returns an error if `size_bytes` exceeds [`MAX_MODULE_BYTES`].
pub fn check_module_size(size_bytes: u64) -> Result<(), ModuleError> {
    if size_bytes > MAX_MODULE_BYTES { Err(ModuleError::TooLarge) } else { Ok(()) }
}

/// Validates `body`, and fails as soon as it exceeds a limit or `budget`, the module's bound on multi-value
/// operands. `budget` is `None` if no instruction of `body` can count against it. `scanner` observes each instruction.
pub(super) fn validate_within_limits(
    validator: &mut FuncValidator<ValidatorResources>,
    body: &FunctionBody,
    budget: Option<&OperandBudget>,
    mut scanner: Option<&mut AllocationScanner>,
) -> Result<(), ModuleError> {
    let function = validator.index();
    let mut reader = body.get_binary_reader();
    validator.read_locals(&mut reader)?;
    // A second reader decodes the operators for `budget`. It stays in step with `reader`, through which the
    // validator reports any malformed operator.
    let mut budget_and_operators = budget.map(|budget| (budget, OperatorsReader::new(reader.clone())));
    while !reader.eof() {
        if let Some((budget, operators)) = &mut budget_and_operators
            && let Ok(operator) = operators.read()
        {
            budget.charge_operator(&operator, &validator.visitor(reader.original_position()))?;
        }
        let offset = reader.original_position();
        if let Some(scanner) = &mut scanner {
            scanner.begin_instruction(offset as usize, validator);
        }
        reader.visit_operator(&mut validator.visitor(offset))??;
        if let Some(scanner) = &mut scanner {
            scanner.end_instruction(offset as usize, validator);
        }
        // The function itself is the outermost block.
        if validator.control_stack_height() > MAX_NESTING_DEPTH + 1 {
            return Err(ModuleError::FunctionLimit {
                function,
                limit: MAX_NESTING_DEPTH,
                of: "nested blocks",
            });
        }
        if validator.operand_stack_height() > MAX_OPERAND_STACK_HEIGHT {
            return Err(ModuleError::FunctionLimit {
                function,
                limit: MAX_OPERAND_STACK_HEIGHT,
                of: "pending operands",
            });
        }
    }
    Ok(reader.finish_expression(&validator.visitor(reader.original_position()))?)
}
