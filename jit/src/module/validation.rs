//! Validates a binary: first its sections in order, and then its function bodies on any number of threads.

use super::allocation_sites::{AllocationScanner, AllocationSites};
use super::operand_budget::OperandBudget;
use super::{ModuleError, limits, opcodes};
use parking_lot::Mutex;
use std::iter::Enumerate;
use std::vec;
use wasmparser::{self as wasm, Payload, ValidPayload, WasmFeatures};

pub(super) const WASM_FEATURES: WasmFeatures = WasmFeatures::WASM3;

type Result<T> = std::result::Result<T, ModuleError>;

type UnvalidatedBody<'a> = (wasm::FuncToValidate<wasm::ValidatorResources>, wasm::FunctionBody<'a>);

/// Validates one function body. `allocations` carries the validator's buffers from one call to the next.
fn validate_body(
    allocations: &mut wasm::FuncValidatorAllocations,
    (function, body): UnvalidatedBody,
    budget: Option<&OperandBudget>,
    scanner: Option<&mut AllocationScanner>,
) -> Result<()> {
    let mut validator = function.into_validator(std::mem::take(allocations));
    let result = limits::validate_within_limits(
        &mut validator,
        &body,
        budget.filter(|budget| budget.applies_to(body.as_bytes())),
        scanner.filter(|_| body.as_bytes().contains(&opcodes::GC_PREFIX)),
    );
    *allocations = validator.into_allocations();
    result
}

/// A queue of function bodies that any number of threads validate.
pub(super) struct BodyValidator<'a> {
    pending_bodies: Mutex<Enumerate<vec::IntoIter<UnvalidatedBody<'a>>>>,
    /// Limits the operands that multi-value instructions push. `None` if no signature is long enough to count.
    budget: Option<OperandBudget>,
    /// Each thread's first error, with the index of its body.
    errors: Mutex<Vec<(usize, ModuleError)>>,
    /// The module's binary, if its allocation sites are to be found.
    scanned_binary: Option<&'a [u8]>,
    allocation_sites: Mutex<AllocationSites>,
}

impl<'a> BodyValidator<'a> {
    /// Validates everything in `payloads` except the function bodies, which are queued for
    /// `validate_pending_bodies`. Passes each valid payload to `accept_payload`. `payloads` are those of `binary`.
    pub fn from_payloads(
        payloads: impl Iterator<Item = wasm::Result<Payload<'a>>>,
        binary: &'a [u8],
        should_find_allocations: bool,
        mut accept_payload: impl FnMut(Payload<'a>),
    ) -> Result<Self> {
        let mut validator = wasm::Validator::new_with_features(WASM_FEATURES);
        let mut bodies = Vec::new();
        let mut budget = None;
        for payload in payloads {
            let payload = payload?;
            match validator.payload(&payload)? {
                ValidPayload::Func(function, body) => bodies.push((function, body)),
                ValidPayload::End(types) => budget = OperandBudget::for_module(types.as_ref(), binary.len()),
                _ => {}
            }
            accept_payload(payload);
        }
        Ok(Self {
            pending_bodies: Mutex::new(bodies.into_iter().enumerate()),
            budget,
            errors: Mutex::default(),
            scanned_binary: should_find_allocations.then_some(binary),
            allocation_sites: Mutex::default(),
        })
    }

    fn take_next_body(&self) -> Option<(usize, UnvalidatedBody<'a>)> {
        self.pending_bodies.lock().next()
    }

    /// Validates bodies until none is left or one is invalid. Bodies are taken in order, so some thread is
    /// certain to reach the first invalid one.
    pub fn validate_pending_bodies(&self) {
        let mut allocations = wasm::FuncValidatorAllocations::default();
        let mut scanner = self.scanned_binary.map(AllocationScanner::new);
        while let Some((index, body)) = self.take_next_body() {
            if let Err(error) = validate_body(&mut allocations, body, self.budget.as_ref(), scanner.as_mut())
            {
                self.errors.lock().push((index, error));
                return;
            }
        }
        if let Some(scanner) = scanner {
            self.allocation_sites.lock().merge_with(scanner.sites);
        }
    }

    /// Returns the allocation sites of the bodies, or the error of the first invalid body.
    pub fn finish(self) -> Result<AllocationSites> {
        match self.errors.into_inner().into_iter().min_by_key(|&(index, _)| index) {
            Some((_, error)) => Err(error),
            None => Ok(self.allocation_sites.into_inner()),
        }
    }
}
