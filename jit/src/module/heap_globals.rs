//! Keeps a module's reference globals in a heap array, if the module has very many.
//!
//! Every pause scans every root. The elements of an array are covered by cards instead, and are marked
//! concurrently. The array never moves, so compiled code addresses an element like any other global.

use super::{ExternKind, Module, ModuleError};
use crate::types::{HeapType, RefType, TypeId, TypeLease};

/// Up to this many reference globals remain roots. They cost a pause a few microseconds, and their stores
/// need no barrier.
const MAX_ROOT_GLOBALS: usize = 2048;

/// The layout of the array that holds some of a module's globals.
pub struct HeapGlobals {
    /// The array's type.
    pub array_type: TypeId,
    /// The array's length, which is large enough that the array never moves.
    pub length: u32,
    /// For each global, the index of its element, if it is in the array.
    element_indices: Vec<Option<u32>>,
}

impl HeapGlobals {
    /// Assigns an element to each eligible global of `module`. Returns `None` if there are few of them, or if
    /// the heap has no `min_nonmoving_length` because any array may move.
    ///
    /// Imported and exported globals are not eligible, since another module's code could not know that a
    /// store needs a barrier.
    pub(super) fn plan_layout(
        module: &Module,
        min_nonmoving_length: Option<u32>,
        type_lease: &TypeLease,
    ) -> Result<Option<Self>, ModuleError> {
        let Some(min_nonmoving_length) = min_nonmoving_length else { return Ok(None) };
        // Only an imported global has no initializer.
        let mut is_eligible: Vec<_> = module
            .globals
            .iter()
            .map(|(ty, initializer)| initializer.is_some() && ty.value_type.is_traced())
            .collect();
        for export in module.exports.iter().filter(|export| export.kind == ExternKind::Global) {
            is_eligible[export.index as usize] = false;
        }
        let eligible_count = is_eligible.iter().filter(|&&is_eligible| is_eligible).count();
        if eligible_count <= MAX_ROOT_GLOBALS {
            return Ok(None);
        }
        let mut free_indices = 0..;
        let element_indices = is_eligible
            .into_iter()
            .map(|is_eligible| if is_eligible { free_indices.next() } else { None })
            .collect();
        let array_type = type_lease.intern_table_array_type(RefType::nullable(HeapType::Any))?;
        let length = min_nonmoving_length.max(eligible_count as u32);
        Ok(Some(Self { array_type, length, element_indices }))
    }
}

impl Module {
    /// Returns the index of the element of [`Module::heap_globals`] that holds `global`, if any.
    pub fn find_heap_global_index(&self, global: u32) -> Option<u32> {
        self.heap_globals.as_ref()?.element_indices[global as usize]
    }
}
