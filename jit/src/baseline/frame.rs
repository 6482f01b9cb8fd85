//! The layout of a baseline frame.
//!
//! ```text
//! rbp + 8      return address
//! rbp          the caller's rbp
//! rbp - 8 ...  reference slots, downwards
//!              padding to 16 bytes
//! ... rsp      data slots, upwards: numbers, function references, and saved registers
//! ```
//!
//! A slot is assigned at its first use, so both areas grow during the pass, and unused locals take no space. An
//! operand depth has at most one slot in each area. So a frame's size does not depend on the function's length.

use super::assembler::{Address, CALLEE_SAVED, RBP, RSP, Register};
use super::liveness::{Liveness, SafepointIndex};
use super::{INITIAL_CAPACITY, VALIDATED_MESSAGE};
use crate::artifact::{Artifact, REGISTER_COUNT, StackMap};
use crate::module::Module;
use crate::options::CompilerOptions;
use crate::types::ValType;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use stillpoint_gc::WORD_BYTES;
use wasmparser::FunctionBody;

const STACK_ALIGNMENT: usize = 16;
/// Only this many locals have an entry before their first use, since a few bytes can declare 50,000.
const DENSE_LOCAL_COUNT: u32 = 512;

/// The slot of a local or of an operand depth.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Variable(pub u32);

pub(super) struct VariableData {
    /// For an operand's slot, the type that first used it.
    pub ty: ValType,
    pub local_index: Option<u32>,
    /// Whether the slot is in the reference area.
    pub is_traced: bool,
    /// Its index in its area.
    slot_index: u32,
}

#[derive(Default)]
pub(super) struct Frame {
    /// Each run of locals of one type, with the index that follows it.
    declarations: Vec<(u32, ValType)>,
    variables: Vec<VariableData>,
    /// The variables of the locals below [`DENSE_LOCAL_COUNT`], and of the others.
    dense_locals: Vec<Option<Variable>>,
    sparse_locals: FxHashMap<u32, Variable>,
    /// By depth, and then by whether the operand is traced.
    operand_variables: Vec<[Option<Variable>; 2]>,
    reference_slot_count: u32,
    data_slot_count: u32,
    /// The callee-saved registers that the prologue saves, each with its data slot. The epilogue restores those that
    /// the function itself uses. The others are saved only for its landing pads to restore.
    saved_registers: SmallVec<(Register, u32), { CALLEE_SAVED.len() }>,
}

fn get_data_slot_address(slot_index: u32) -> Address {
    Address::new(RSP, slot_index as i32 * WORD_BYTES as i32)
}

impl Frame {
    pub fn new(module: &Module, params: &[ValType], body: &FunctionBody) -> Self {
        let mut declarations = Vec::with_capacity(INITIAL_CAPACITY);
        declarations.extend((1..).zip(params.iter().copied()));
        let mut local_count = params.len() as u32;
        for declaration in body.get_locals_reader().expect(VALIDATED_MESSAGE) {
            let (count, ty) = declaration.expect(VALIDATED_MESSAGE);
            local_count += count;
            declarations.push((local_count, module.get_type_converter().convert_value_type(ty)));
        }
        Self {
            declarations,
            dense_locals: vec![None; local_count.min(DENSE_LOCAL_COUNT) as usize],
            variables: Vec::with_capacity(INITIAL_CAPACITY),
            operand_variables: Vec::with_capacity(INITIAL_CAPACITY),
            ..Self::default()
        }
    }

    fn add_variable(&mut self, ty: ValType, local_index: Option<u32>) -> Variable {
        let is_traced = ty.is_traced();
        let slot_count = if is_traced { &mut self.reference_slot_count } else { &mut self.data_slot_count };
        self.variables.push(VariableData { ty, local_index, is_traced, slot_index: *slot_count });
        *slot_count += 1;
        Variable(self.variables.len() as u32 - 1)
    }

    /// The variable of a local, if the function has used it so far.
    #[inline]
    pub fn find_local(&self, index: u32) -> Option<Variable> {
        match self.dense_locals.get(index as usize) {
            Some(&variable) => variable,
            None => self.sparse_locals.get(&index).copied(),
        }
    }

    #[inline]
    pub fn get_local(&mut self, index: u32) -> Variable {
        self.find_local(index).unwrap_or_else(|| self.add_local(index))
    }

    fn add_local(&mut self, index: u32) -> Variable {
        let (_, ty) = self.declarations[self.declarations.partition_point(|&(end, _)| end <= index)];
        let variable = self.add_variable(ty, Some(index));
        match self.dense_locals.get_mut(index as usize) {
            Some(entry) => *entry = Some(variable),
            None => _ = self.sparse_locals.insert(index, variable),
        }
        variable
    }

    /// The variable that holds an operand of type `ty` at `depth` from the bottom of the stack.
    pub fn get_operand_variable(&mut self, depth: usize, ty: ValType) -> Variable {
        if depth >= self.operand_variables.len() {
            self.operand_variables.resize(depth + 1, [None; 2]);
        }
        let area = usize::from(ty.is_traced());
        self.operand_variables[depth][area].unwrap_or_else(|| {
            let variable = self.add_variable(ty, None);
            self.operand_variables[depth][area] = Some(variable);
            variable
        })
    }

    pub fn get_variable_count(&self) -> usize {
        self.variables.len()
    }

    #[inline]
    pub fn get_variable(&self, variable: Variable) -> &VariableData {
        &self.variables[variable.0 as usize]
    }

    #[inline]
    pub fn get_address(&self, variable: Variable) -> Address {
        let &VariableData { is_traced, slot_index, .. } = self.get_variable(variable);
        if is_traced {
            Address::new(RBP, -(slot_index as i32 + 1) * WORD_BYTES as i32)
        } else {
            get_data_slot_address(slot_index)
        }
    }

    /// Has the prologue save `register`, unless it does already.
    pub fn save_register(&mut self, register: Register) {
        if self.saved_registers.iter().all(|&(saved, _)| saved != register) {
            self.saved_registers.push((register, self.data_slot_count));
            self.data_slot_count += 1;
        }
    }

    pub fn iter_saved_registers(&self) -> impl Iterator<Item = (Register, Address)> {
        self.saved_registers
            .iter()
            .map(|&(register, slot_index)| (register, get_data_slot_address(slot_index)))
    }

    /// The address of the word between the two areas, if the alignment needs one.
    pub fn find_padding_address(&self) -> Option<Address> {
        (self.get_slot_bytes() < self.get_size_bytes()).then(|| get_data_slot_address(self.data_slot_count))
    }

    /// The distance from `rbp` down to `rsp`.
    pub fn get_size_bytes(&self) -> usize {
        self.get_slot_bytes().next_multiple_of(STACK_ALIGNMENT)
    }

    fn get_slot_bytes(&self) -> usize {
        (self.reference_slot_count + self.data_slot_count) as usize * WORD_BYTES
    }
}

/// Describes a finished frame to the collector.
pub(super) struct FrameRoots<'a> {
    frame: &'a Frame,
    /// If this is `None`, every reference slot is a root throughout the function.
    liveness: Option<&'a Liveness>,
}

impl<'a> FrameRoots<'a> {
    pub fn new(frame: &'a Frame, liveness: Option<&'a Liveness>) -> Self {
        Self { frame, liveness }
    }

    /// Fills in the parts of `artifact` that are the same at every call.
    pub fn describe_frame(&self, options: &CompilerOptions, artifact: &mut Artifact) {
        let reference_count = self.frame.reference_slot_count as usize;
        artifact.root_area_offset = reference_count * WORD_BYTES;
        if self.liveness.is_none() {
            artifact.fixed_roots = (artifact.root_area_offset, reference_count);
        }
        if options.record_liveness {
            let last_location = REGISTER_COUNT + (self.frame.get_size_bytes() / WORD_BYTES) as u32 - 1;
            for &(register, slot_index) in &self.frame.saved_registers {
                artifact.liveness.saved_registers.push((register.0.into(), last_location - slot_index));
            }
        }
    }

    /// A set with `get_bit(slot_index)` for each reference slot that is live at `safepoint`.
    fn collect_live_references(&self, safepoint: SafepointIndex, get_bit: impl Fn(u32) -> u32) -> StackMap {
        let mut bits = StackMap::default();
        let Some(liveness) = self.liveness else { return bits };
        liveness.for_each_live_variable(safepoint, |variable| {
            let data = self.frame.get_variable(variable);
            if data.is_traced {
                bits.insert(get_bit(data.slot_index));
            }
        });
        bits
    }

    pub fn build_stack_map(&self, safepoint: SafepointIndex) -> StackMap {
        // A stack map counts upwards from the lowest slot.
        self.collect_live_references(safepoint, |slot_index| self.frame.reference_slot_count - 1 - slot_index)
    }

    /// The live reference slots, numbered as in [`crate::artifact::LivenessTable`], for the retention audit.
    pub fn list_live_locations(&self, safepoint: SafepointIndex) -> StackMap {
        self.collect_live_references(safepoint, |slot_index| REGISTER_COUNT + slot_index)
    }
}
