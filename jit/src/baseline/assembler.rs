//! A code buffer with labels, relocations and trap sites. `cranelift-assembler-x64` encodes the instructions.

use super::INITIAL_CAPACITY;
use crate::abi::{Symbol, ThreadContext, Trap, ValueBits};
use crate::artifact::{Artifact, Relocation, SourcePosition};
use cranelift_assembler_x64 as x64;
use std::mem::offset_of;
use std::num::NonZeroU8;
use std::ops::Range;

/// Emits one instruction that has register or memory operands, as in `emit!(assembler, addl_rm(RAX, RCX))`.
macro_rules! emit {
    ($assembler:expr, $name:ident($($operand:expr),*)) => {{
        type Operands = $crate::baseline::assembler::OperandTypes;
        let instruction = cranelift_assembler_x64::inst::$name::<Operands>::new($($operand),*);
        instruction.encode(&mut $assembler)
    }};
}

/// Emits one instruction that has no register or memory operand.
macro_rules! emit_plain {
    ($assembler:expr, $name:ident($($operand:expr),*)) => {
        cranelift_assembler_x64::inst::$name::new($($operand),*).encode(&mut $assembler)
    };
}

/// Emits the 32-bit or the 64-bit form of an instruction.
macro_rules! emit_sized {
    ($assembler:expr, $is_64:expr, $name32:ident | $name64:ident($($operand:expr),*)) => {
        if $is_64 { emit!($assembler, $name64($($operand),*)) } else { emit!($assembler, $name32($($operand),*)) }
    };
}

mod moves;

/// A general-purpose register's encoding, or 16 plus an XMM register's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Register(pub u8);

/// The number of general-purpose and XMM registers together.
pub(super) const REGISTER_LIMIT: usize = 32;

pub(super) const RAX: Register = Register(0);
pub(super) const RCX: Register = Register(1);
pub(super) const RDX: Register = Register(2);
pub(super) const RSP: Register = Register(4);
pub(super) const RBP: Register = Register(5);
pub(super) const RSI: Register = Register(6);
pub(super) const RDI: Register = Register(7);
/// Holds the address of the function's feedback counters.
pub(super) const COUNTERS: Register = Register(3);
/// Holds the base address of memory 0.
pub(super) const MEMORY_BASE: Register = Register(14);
/// Holds the address of the [`ThreadContext`].
pub(super) const CONTEXT: Register = Register(15);
/// The scratch registers never hold an operand.
pub(super) const SCRATCH: Register = Register(11);
pub(super) const SECOND_SCRATCH: Register = Register(10);
pub(super) const FLOAT_SCRATCH: Register = Register::from_xmm_index(15);
/// The registers that a function must preserve for its caller.
pub(super) const CALLEE_SAVED: [Register; 4] = [COUNTERS, Register(12), Register(13), MEMORY_BASE];

impl Register {
    pub const fn from_xmm_index(index: u8) -> Self {
        Self(16 + index)
    }

    pub fn is_xmm(self) -> bool {
        self.0 >= 16
    }

    pub fn to_index(self) -> usize {
        self.0.into()
    }

    pub fn to_mask(self) -> u32 {
        1 << self.0
    }
}

/// Iterates over the registers whose bits are set in `mask`.
#[inline]
pub(super) fn iter_registers(mut mask: u32) -> impl Iterator<Item = Register> {
    std::iter::from_fn(move || {
        let index = mask.lowest_one()?;
        mask &= mask - 1;
        Some(Register(index as u8))
    })
}

impl x64::AsReg for Register {
    fn new(encoding: u8) -> Self {
        Self(encoding)
    }

    #[inline]
    fn enc(&self) -> u8 {
        self.0 % 16
    }
}

/// Tells the encoder that every kind of operand is a [`Register`].
pub(super) struct OperandTypes;

impl x64::Registers for OperandTypes {
    type ReadGpr = Register;
    type ReadWriteGpr = Register;
    type WriteGpr = Register;
    type ReadXmm = Register;
    type ReadWriteXmm = Register;
    type WriteXmm = Register;
}

/// `base + (index << shift) + offset`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Address {
    base: Register,
    index_and_shift: Option<(Register, u8)>,
    offset: i32,
    /// What a fault at this address means.
    trap: Option<Trap>,
}

impl Address {
    pub fn new(base: Register, offset: i32) -> Self {
        Self { base, index_and_shift: None, offset, trap: None }
    }

    /// The field at `offset` in the thread's context.
    pub fn in_context(offset: usize) -> Self {
        Self::new(CONTEXT, offset as i32)
    }

    pub fn in_argument_buffer(index: usize) -> Self {
        Self::in_context(offset_of!(ThreadContext, argument_buffer) + index * size_of::<ValueBits>())
    }

    /// Adds `index * scale`, where `scale` is 1, 2, 4 or 8.
    pub fn with_index(self, index: Register, scale: usize) -> Self {
        Self { index_and_shift: Some((index, scale.ilog2() as u8)), ..self }
    }

    pub fn with_trap(self, trap: Option<Trap>) -> Self {
        Self { trap, ..self }
    }

    pub fn may_trap(self) -> bool {
        self.trap.is_some()
    }
}

pub(super) fn encode_trap(trap: Trap) -> x64::TrapCode {
    x64::TrapCode(NonZeroU8::new(trap as u8).expect("traps are numbered from one"))
}

impl From<Address> for x64::Amode<Register> {
    #[inline]
    fn from(Address { base, index_and_shift, offset, trap }: Address) -> Self {
        let trap = trap.map(encode_trap);
        let simm32 = offset.into();
        match index_and_shift {
            None => {
                Self::ImmReg { base, simm32: x64::AmodeOffsetPlusKnownOffset { simm32, offset: None }, trap }
            }
            Some((index, shift)) => Self::ImmRegRegShift {
                base,
                index: index.into(),
                scale: x64::Scale::new(shift),
                simm32,
                trap,
            },
        }
    }
}

impl From<Address> for x64::GprMem<Register, Register> {
    #[inline]
    fn from(address: Address) -> Self {
        Self::Mem(address.into())
    }
}

impl From<Address> for x64::XmmMem<Register, Register> {
    #[inline]
    fn from(address: Address) -> Self {
        Self::Mem(address.into())
    }
}

/// Defines the conditions in complementary pairs, each with its jump and its `setcc`.
macro_rules! define_conditions {
    ($($name:ident $jump:ident $set:ident, $negated:ident $negated_jump:ident $negated_set:ident;)*) => {
        /// A test of the processor's flags.
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(super) enum Condition {
            $($name, $negated,)*
        }

        impl Condition {
            pub fn negate(self) -> Self {
                match self {
                    $(Self::$name => Self::$negated, Self::$negated => Self::$name,)*
                }
            }
        }

        impl Assembler {
            pub fn jump_if(&mut self, condition: Condition, target: Label) {
                match condition {
                    $(
                        Condition::$name => emit_plain!(*self, $jump(0)),
                        Condition::$negated => emit_plain!(*self, $negated_jump(0)),
                    )*
                }
                self.link_displacement(target);
            }

            /// Sets `register` to 1 if `condition` holds, and otherwise to 0. It preserves the flags.
            pub fn set_from_condition(&mut self, register: Register, condition: Condition) {
                match condition {
                    $(
                        Condition::$name => emit!(*self, $set(register)),
                        Condition::$negated => emit!(*self, $negated_set(register)),
                    )*
                }
                emit!(*self, movzbl_rm(register, register));
            }
        }
    };
}

define_conditions! {
    Equal je_d32 sete_m, NotEqual jne_d32 setne_m;
    Below jb_d32 setb_m, AboveOrEqual jae_d32 setae_m;
    Above ja_d32 seta_m, BelowOrEqual jbe_d32 setbe_m;
    Less jl_d32 setl_m, GreaterOrEqual jge_d32 setge_m;
    Greater jg_d32 setg_m, LessOrEqual jle_d32 setle_m;
    Negative js_d32 sets_m, NotNegative jns_d32 setns_m;
    Unordered jp_d32 setp_m, Ordered jnp_d32 setnp_m;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Label(u32);

impl Label {
    pub fn to_index(self) -> usize {
        self.0 as usize
    }
}

/// About how much code a byte of bytecode becomes.
const CODE_BYTES_PER_BYTECODE_BYTE: usize = 6;
const DISPLACEMENT_BYTES: u32 = 4;
const UNBOUND_OFFSET: u32 = u32::MAX;

pub(super) struct Assembler {
    code: Vec<u8>,
    /// The Wasm instruction that is being compiled.
    pub bytecode_offset: u32,
    label_offsets: Vec<u32>,
    /// The offset of each displacement that leads to a label.
    label_uses: Vec<(u32, Label)>,
    relocations: Vec<Relocation>,
    trap_sites: Vec<(u32, Trap, SourcePosition)>,
}

impl x64::CodeSink for Assembler {
    #[inline]
    fn put1(&mut self, byte: u8) {
        self.code.push(byte);
    }

    #[inline]
    fn put2(&mut self, value: u16) {
        self.code.extend_from_slice(&value.to_le_bytes());
    }

    #[inline]
    fn put4(&mut self, value: u32) {
        self.code.extend_from_slice(&value.to_le_bytes());
    }

    #[inline]
    fn put8(&mut self, value: u64) {
        self.code.extend_from_slice(&value.to_le_bytes());
    }

    fn add_trap(&mut self, code: x64::TrapCode) {
        let trap = Trap::from_repr(code.0.get()).expect("the code is from `encode_trap`");
        self.trap_sites.push((self.get_offset(), trap, SourcePosition::from_offset(self.bytecode_offset)));
    }

    fn use_target(&mut self, target: x64::DeferredTarget) {
        if let x64::DeferredTarget::Label(x64::Label(index)) = target {
            self.label_uses.push((self.get_offset(), Label(index)));
        }
    }

    fn known_offset(&self, _: x64::KnownOffset) -> i32 {
        unreachable!("no `Address` has a symbolic offset")
    }
}

impl Assembler {
    pub fn new(bytecode_bytes: usize, bytecode_offset: u32) -> Self {
        Self {
            code: Vec::with_capacity(CODE_BYTES_PER_BYTECODE_BYTE * (bytecode_bytes + INITIAL_CAPACITY)),
            bytecode_offset,
            label_offsets: Vec::with_capacity(INITIAL_CAPACITY),
            label_uses: Vec::with_capacity(INITIAL_CAPACITY),
            relocations: Vec::with_capacity(INITIAL_CAPACITY),
            trap_sites: Vec::with_capacity(INITIAL_CAPACITY),
        }
    }

    #[inline]
    pub fn get_offset(&self) -> u32 {
        self.code.len() as u32
    }

    pub fn create_label(&mut self) -> Label {
        self.label_offsets.push(UNBOUND_OFFSET);
        Label(self.label_offsets.len() as u32 - 1)
    }

    pub fn get_label_count(&self) -> usize {
        self.label_offsets.len()
    }

    pub fn bind(&mut self, label: Label) {
        debug_assert_eq!(self.label_offsets[label.to_index()], UNBOUND_OFFSET);
        self.label_offsets[label.to_index()] = self.get_offset();
    }

    pub fn get_label_offset(&self, label: Label) -> u32 {
        let offset = self.label_offsets[label.to_index()];
        debug_assert_ne!(offset, UNBOUND_OFFSET);
        offset
    }

    /// Makes the displacement that has just been emitted lead to `target`.
    fn link_displacement(&mut self, target: Label) {
        self.label_uses.push((self.get_offset() - DISPLACEMENT_BYTES, target));
    }

    /// Emits a jump of five bytes.
    pub fn jump(&mut self, target: Label) {
        emit_plain!(*self, jmp_d32(0));
        self.link_displacement(target);
    }

    pub fn load_label_address(&mut self, register: Register, label: Label) {
        let target = x64::DeferredTarget::Label(x64::Label(label.0));
        emit!(*self, leaq_rm(register, x64::Amode::RipRelative { target }));
    }

    fn relocate_displacement(&mut self, symbol: Symbol) {
        let offset = self.get_offset() - DISPLACEMENT_BYTES;
        self.relocations.push(Relocation {
            offset,
            is_absolute: false,
            symbol,
            addend: -i64::from(DISPLACEMENT_BYTES),
        });
    }

    pub fn call_symbol(&mut self, symbol: Symbol) {
        emit_plain!(*self, callq_d(0));
        self.relocate_displacement(symbol);
    }

    pub fn jump_to_symbol(&mut self, symbol: Symbol) {
        emit_plain!(*self, jmp_d32(0));
        self.relocate_displacement(symbol);
    }

    pub fn load_symbol(&mut self, register: Register, symbol: Symbol) {
        emit!(*self, movabsq_oi(register, 0u64));
        let offset = self.get_offset() - size_of::<u64>() as u32;
        self.relocations.push(Relocation { offset, is_absolute: true, symbol, addend: 0 });
    }

    pub fn emit_trap(&mut self, trap: Trap) {
        emit_plain!(*self, ud2_zo(encode_trap(trap)));
    }

    /// Replaces the instructions at `offsets`, which use no label or symbol, with no-ops.
    pub fn erase(&mut self, offsets: Range<u32>) {
        crate::x64::fill_with_nops(&mut self.code[offsets.start as usize..offsets.end as usize]);
    }

    /// Moves the prologue, which was emitted last and starts at `entry_offset`, in front of the body, and
    /// resolves the labels. `move_offset` maps an offset before the move to its value afterwards.
    pub fn finish(&mut self, entry_offset: u32, move_offset: impl Fn(u32) -> u32) -> Artifact {
        let (body, prologue) = self.code.split_at(entry_offset as usize);
        let mut code = [prologue, body].concat();
        for &(offset, label) in &self.label_uses {
            let start = move_offset(offset);
            let end = start + DISPLACEMENT_BYTES;
            let displacement = move_offset(self.get_label_offset(label)).wrapping_sub(end);
            code[start as usize..end as usize].copy_from_slice(&displacement.to_le_bytes());
        }
        let relocations = self
            .relocations
            .iter()
            .map(|&relocation| Relocation { offset: move_offset(relocation.offset), ..relocation })
            .collect();
        // The prologue has no trap sites, so they stay sorted.
        let trap_sites =
            self.trap_sites.iter().map(|&(offset, trap, position)| (move_offset(offset), trap, position));
        Artifact { code, relocations, trap_sites: trap_sites.collect(), ..Artifact::default() }
    }
}
