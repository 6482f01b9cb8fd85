//! Linear memory. Guard pages catch single accesses, and bulk operations are checked beforehand.

use super::BaselineCompiler;
use super::assembler::{Address, Condition, MEMORY_BASE, RCX, RDI, RDX, RSI, Register, SCRATCH};
use super::calls::{Argument, INSTANCE};
use crate::abi::{Builtin, ExternalReference, Symbol, Trap, WASM_PAGE_BYTES, compute_memory_reservation};
use crate::module::get_memory_index;
use crate::types::ValType::{self, F32, F64, I32, I64};
use stillpoint_gc::WORD_BYTES;
use stillpoint_gc::elements::BULK_CHUNK_BYTES;
use wasmparser::{MemArg, Operator};

impl BaselineCompiler<'_> {
    /// Returns false, and emits nothing, if `operator` is not one of the memory operators listed here.
    #[inline]
    pub(super) fn compile_memory_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        match *operator {
            W::I32Load { memarg } => self.compile_load(memarg, I32, 4),
            W::I64Load { memarg } => self.compile_load(memarg, I64, 8),
            W::F32Load { memarg } => self.compile_load(memarg, F32, 4),
            W::F64Load { memarg } => self.compile_load(memarg, F64, 8),
            W::I32Load8U { memarg } => self.compile_load(memarg, I32, 1),
            W::I32Load16U { memarg } => self.compile_load(memarg, I32, 2),
            W::I64Load8U { memarg } => self.compile_load(memarg, I64, 1),
            W::I64Load16U { memarg } => self.compile_load(memarg, I64, 2),
            W::I64Load32U { memarg } => self.compile_load(memarg, I64, 4),
            W::I32Load8S { memarg } => self.compile_signed_load(memarg, I32, 1),
            W::I32Load16S { memarg } => self.compile_signed_load(memarg, I32, 2),
            W::I64Load8S { memarg } => self.compile_signed_load(memarg, I64, 1),
            W::I64Load16S { memarg } => self.compile_signed_load(memarg, I64, 2),
            W::I64Load32S { memarg } => self.compile_signed_load(memarg, I64, 4),
            W::I32Store8 { memarg } | W::I64Store8 { memarg } => self.compile_store(memarg, 1),
            W::I32Store16 { memarg } | W::I64Store16 { memarg } => self.compile_store(memarg, 2),
            W::I32Store { memarg } | W::I64Store32 { memarg } | W::F32Store { memarg } => {
                self.compile_store(memarg, 4)
            }
            W::I64Store { memarg } | W::F64Store { memarg } => self.compile_store(memarg, 8),
            W::MemorySize { mem } => {
                let size = self.load_symbol(Symbol::MemorySize(mem));
                self.assembler.load(size, Address::new(size, 0), WORD_BYTES);
                emit!(self.assembler, shrq_mi(size, WASM_PAGE_BYTES.ilog2() as u8));
                self.push_register(
                    if self.module.memories[mem as usize].is_64_bit { I64 } else { I32 },
                    size,
                );
            }
            W::MemoryGrow { mem } => {
                self.call_builtin(
                    Builtin::MemoryGrow,
                    &[INSTANCE, Argument::Constant(mem.into()), Argument::FromTop(0)],
                );
                let ty = self.pop().ty;
                self.push_builtin_result(ty);
            }
            W::MemoryFill { mem } => {
                self.pop_bulk_operands();
                self.emit_memory_range(mem, RDI);
                // The fourth argument of `Fill` is the element size in bytes.
                self.assembler.load_constant(RCX, 1);
                self.emit_bulk_call(ExternalReference::Fill, Builtin::MemoryFill);
            }
            W::MemoryCopy { dst_mem, src_mem } => {
                self.pop_bulk_operands();
                self.emit_memory_range(dst_mem, RDI);
                self.emit_memory_range(src_mem, RSI);
                self.emit_bulk_call(ExternalReference::CopyBytes, Builtin::MemoryCopy);
            }
            W::MemoryInit { data_index, mem } => {
                self.pop_bulk_operands();
                self.emit_memory_range(mem, RDI);
                self.store_builtin_arguments(&[INSTANCE, Argument::Constant(data_index.into())]);
                self.store_bulk_operands(2);
                self.emit_safepoint_call(Symbol::Thunk(Builtin::MemoryInit));
            }
            W::DataDrop { data_index } => {
                self.call_builtin(Builtin::DataDrop, &[INSTANCE, Argument::Constant(data_index.into())])
            }
            _ => return false,
        }
        true
    }

    fn compile_load(&mut self, memarg: MemArg, ty: ValType, size_bytes: usize) {
        let index = self.pop_register();
        let address = self.emit_effective_address(memarg, index);
        self.push_loaded_reusing(ty, index, address, size_bytes);
    }

    fn compile_signed_load(&mut self, memarg: MemArg, ty: ValType, size_bytes: usize) {
        let index = self.pop_register();
        let address = self.emit_effective_address(memarg, index);
        self.assembler.load_signed(index, address, size_bytes, ty == I64);
        self.push_register(ty, index);
    }

    fn compile_store(&mut self, memarg: MemArg, size_bytes: usize) {
        let value = self.pop();
        let index = self.pop_register();
        let address = self.emit_effective_address(memarg, index);
        self.store_operand(address, value, size_bytes);
    }

    fn get_memory_base(&mut self, memory: u32) -> Register {
        if memory == 0 { MEMORY_BASE } else { self.load_symbol(Symbol::MemoryBase(memory)) }
    }

    /// The address of an access, which is within the memory's reservation. It may overwrite `index`.
    fn emit_effective_address(&mut self, memarg: MemArg, index: Register) -> Address {
        let memory = get_memory_index(memarg);
        let max_bytes = self.environment.options.max_memory_bytes;
        let (_, needs_check) =
            compute_memory_reservation(max_bytes, self.module.memories[memory as usize].is_64_bit);
        let displacement = i32::try_from(memarg.offset).ok().filter(|_| !needs_check);
        if displacement.is_none() {
            self.assembler.load_constant(SCRATCH, memarg.offset);
            emit!(self.assembler, addq_rm(index, SCRATCH));
        }
        if needs_check {
            self.emit_trap_if(Condition::Below, Trap::MemoryOutOfBounds);
            self.assembler.load_symbol(SCRATCH, Symbol::MemoryAddressableBytes(memory));
            emit!(self.assembler, cmpq_rm(index, SCRATCH));
            self.emit_trap_if(Condition::Above, Trap::MemoryOutOfBounds);
        }
        let address = Address::new(self.get_memory_base(memory), displacement.unwrap_or(0));
        address.with_index(index, 1).with_trap(Some(Trap::MemoryOutOfBounds))
    }

    /// Pops a destination, a source or a value, and a count, into the first three argument registers.
    fn pop_bulk_operands(&mut self) {
        self.spill_registers();
        for register in [RDX, RSI, RDI] {
            self.reserve_register(register);
            let operand = self.pop();
            self.load_operand(register, operand);
        }
    }

    /// Traps if `start + count` overflows or exceeds the size that is stored at `size_address`. `size_bytes`
    /// is the width of that stored integer.
    pub(super) fn emit_range_check(
        &mut self,
        start: Register,
        count: Register,
        size_address: Address,
        size_bytes: usize,
        trap: Trap,
    ) {
        self.assembler.load(SCRATCH, size_address, size_bytes);
        emit!(self.assembler, subq_rm(SCRATCH, start));
        self.emit_trap_if(Condition::Below, trap);
        emit!(self.assembler, cmpq_rm(SCRATCH, count));
        self.emit_trap_if(Condition::Below, trap);
    }

    /// Turns `start` into an address, after checking that the count in `rdx` fits the memory from there.
    fn emit_memory_range(&mut self, memory: u32, start: Register) {
        self.assembler.load_symbol(SCRATCH, Symbol::MemorySize(memory));
        self.emit_range_check(start, RDX, Address::new(SCRATCH, 0), WORD_BYTES, Trap::MemoryOutOfBounds);
        let base = self.get_memory_base(memory);
        emit!(self.assembler, addq_rm(start, base));
    }

    fn store_bulk_operands(&mut self, first_index: usize) {
        for (index, register) in [RDI, RSI, RDX].into_iter().enumerate() {
            self.assembler.store(Address::in_argument_buffer(first_index + index), register, WORD_BYTES);
        }
    }

    /// Calls `leaf` if the count in `rdx` is at most `BULK_CHUNK_BYTES`. Otherwise calls `builtin`, which lets
    /// other threads collect meanwhile.
    fn emit_bulk_call(&mut self, leaf: ExternalReference, builtin: Builtin) {
        let [long, done] = [(); 2].map(|()| self.assembler.create_label());
        emit!(self.assembler, cmpq_mi(RDX, BULK_CHUNK_BYTES as i32));
        self.assembler.jump_if(Condition::Above, long);
        self.assembler.load_symbol(SCRATCH, Symbol::Engine(leaf));
        emit!(self.assembler, callq_m(SCRATCH));
        self.assembler.jump(done);
        self.assembler.bind(long);
        self.store_bulk_operands(0);
        self.emit_safepoint_call(Symbol::Thunk(builtin));
        self.assembler.bind(done);
    }
}
