//! The allocations of structs in a module, each with the constants that it stores in immutable fields.

mod scanner;

pub(super) use scanner::AllocationScanner;

use super::ConstOp;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// Only this many of a struct's first fields are examined, so that a set of fields fits in a `u64`.
pub(super) const MAX_EXAMINED_FIELDS: usize = u64::BITS as usize;

/// A value that never changes during the life of an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FieldConstant {
    /// A number, a null or an `i31ref`.
    Bits(u64),
    /// A reference to the function with this index.
    Function(u32),
    /// The value of the immutable global with this index.
    Global(u32),
}

impl FieldConstant {
    /// Returns the constant that `op` pushes, if it takes no operand and allocates nothing. A vector is
    /// truncated.
    pub(super) fn from_const_op(op: ConstOp) -> Option<Self> {
        match op {
            ConstOp::Push(bits) => Some(Self::Bits(bits as u64)),
            ConstOp::Function(index) => Some(Self::Function(index)),
            ConstOp::Global(index) => Some(Self::Global(index)),
            _ => None,
        }
    }

    /// Returns the operation that pushes the constant.
    pub fn to_const_op(self) -> ConstOp {
        match self {
            Self::Bits(bits) => ConstOp::Push(bits.into()),
            Self::Function(index) => ConstOp::Function(index),
            Self::Global(index) => ConstOp::Global(index),
        }
    }
}

/// A `struct.new` or a `struct.new_default` in a function.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct AllocationSite {
    /// The instruction's bytecode offset.
    pub offset: u32,
    pub type_index: u32,
    /// A bit for each field that the instruction initializes with a constant.
    pub constant_fields: u64,
    /// The positions of those constants in [`AllocationSites::constants`], in the order of their fields.
    pub constant_range: Range<u32>,
}

/// The allocation sites in the reachable code of a module's functions. Validation finds them, and the code cache
/// stores them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AllocationSites {
    /// In ascending order of offset.
    pub(super) sites: Vec<AllocationSite>,
    constants: Vec<FieldConstant>,
}

impl AllocationSites {
    /// Adds the sites that another thread has found.
    pub(super) fn merge_with(&mut self, other: Self) {
        let first_index = self.constants.len() as u32;
        self.constants.extend(other.constants);
        self.sites.extend(other.sites.into_iter().map(|site| {
            let Range { start, end } = site.constant_range;
            AllocationSite { constant_range: first_index + start..first_index + end, ..site }
        }));
        // This sort merges the two sorted runs in linear time.
        self.sites.sort_by_key(|site| site.offset);
    }

    pub(super) fn get_constants(&self, site: &AllocationSite) -> &[FieldConstant] {
        &self.constants[site.constant_range.start as usize..site.constant_range.end as usize]
    }
}
