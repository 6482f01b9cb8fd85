//! Validates the values and combinations of the heap's options, and resolves their defaults.
//!
//! Error messages name each option as the user writes it: `gc` is the field `mode`, and `heap` is `limit`.

use super::{Barrier, Cycles, HeapConfig, HeapScan, Marking, Mode};
use crate::error::ConfigError;
use crate::memory::{PAGE_BYTES, limits};
use crate::mutator::StackScan;
use std::time::Duration;

const MIN_LIMIT_BYTES: usize = 1 << 20;
const MAX_LIMIT_BYTES: usize = 1 << 40;
const MIN_FIXED_NURSERY_BYTES: usize = 4 << 10;
const MAX_FIXED_TLAB_BYTES: usize = 1 << 30;

/// The default limit is at most the available address space divided by this. A plan reserves several times
/// its limit, and linear memories and code need addresses too.
const ADDRESS_SPACE_DIVISOR: usize = 8;
/// A longer pause goal is clamped to this, so that the deadline of a pause does not overflow an `Instant`.
const MAX_PAUSE_GOAL: Duration = Duration::from_secs(1 << 32);

impl Mode {
    /// Returns whether this collector ever collects, and so needs to stop threads.
    pub fn collects(self) -> bool {
        self.get_constraints().stack_scan.is_some()
    }

    /// Returns the mode that a switchable heap changes to from this one, if there is any.
    pub fn get_switch_target(self) -> Option<Self> {
        match self {
            Self::Precise => Some(Self::Conservative),
            Self::Conservative => Some(Self::Precise),
            _ => None,
        }
    }
}

fn compute_default_limit_bytes() -> usize {
    let memory_bound = limits::get_memory_limit() / 4 * 3;
    let address_space_bound = limits::get_available_address_space() / ADDRESS_SPACE_DIVISOR;
    memory_bound.min(address_space_bound).min(MAX_LIMIT_BYTES)
}

impl HeapConfig {
    /// Returns `limit` or its default, rounded down to whole pages.
    pub(crate) fn resolve_limit_bytes(&self) -> usize {
        self.limit.unwrap_or_else(compute_default_limit_bytes) & !(PAGE_BYTES - 1)
    }

    /// Returns whether the heap will ever request [`StackScan::Exact`].
    pub fn needs_stack_maps(&self) -> bool {
        self.mode.get_constraints().stack_scan == Some(StackScan::Exact) || self.switchable
    }

    /// Returns whether the heap will ever request [`StackScan::LiveWords`]: only the stack words that the
    /// code may still read. `audit` and `record_replay` compare those with all the ambiguous roots.
    pub fn needs_liveness(&self) -> bool {
        (self.audit || self.record_replay) && self.has_ambiguous_roots()
    }

    /// Returns whether the heap will ever request [`StackScan::Ambiguous`].
    pub(crate) fn has_ambiguous_roots(&self) -> bool {
        self.mode.get_constraints().stack_scan == Some(StackScan::Ambiguous) || self.switchable
    }

    /// Returns whether workers may do anything for a heap that collects, except a marking in one pause.
    pub(crate) fn allows_background_work(&self) -> bool {
        self.marking != Marking::Incremental && !self.deterministic
    }

    /// Returns these options with `marking`, `barrier` and `pause_goal` resolved to the values that the
    /// collector uses.
    pub fn get_effective_config(&self) -> Self {
        let constraints = self.mode.get_constraints();
        let marking = match self.marking {
            _ if !constraints.supports_concurrent_marking => Marking::Stw,
            Marking::Concurrent if self.deterministic => Marking::Incremental,
            marking => marking,
        };
        let barrier = if !constraints.has_young_generation && marking == Marking::Stw {
            Barrier::None
        } else if self.barrier == Barrier::Auto {
            // Reference counting works on a snapshot of the heap.
            if constraints.needs_field_log { Barrier::Satb } else { Barrier::Card }
        } else {
            self.barrier
        };
        Self {
            marking,
            barrier,
            pause_goal: self.pause_goal.map(|goal| goal.min(MAX_PAUSE_GOAL)),
            ..self.clone()
        }
    }

    /// Returns an error for the first option that is out of range, or that conflicts with another.
    pub fn validate(&self) -> Result<(), ConfigError> {
        self.validate_with_limit(self.resolve_limit_bytes())
    }

    pub(crate) fn validate_with_limit(&self, limit_bytes: usize) -> Result<(), ConfigError> {
        self.validate_ranges(limit_bytes)?;
        self.validate_marking_and_barrier()?;
        self.validate_mode_specific_options()?;
        ConfigError::reject_if(
            self.pause_goal == Some(Duration::ZERO),
            format_args!("`pause-goal 0` is invalid: the pause goal must be above zero"),
        )?;
        ConfigError::reject_if(
            self.stress == Some(0),
            format_args!("`stress 0` is invalid: stress needs at least one allocation between collections"),
        )
    }

    fn validate_ranges(&self, limit_bytes: usize) -> Result<(), ConfigError> {
        // `limit_bytes` is rounded down to whole pages, but the message must quote the requested value.
        let limit_range = MIN_LIMIT_BYTES..=MAX_LIMIT_BYTES;
        if !limit_range.contains(&limit_bytes) {
            ConfigError::check_size(
                "heap",
                self.limit.unwrap_or(limit_bytes),
                "the heap limit",
                limit_range,
            )?;
        }
        if let Some(nursery_bytes) = self.nursery {
            let subject = "the nursery size, which is at most half of `heap`,";
            ConfigError::check_size(
                "nursery",
                nursery_bytes,
                subject,
                MIN_FIXED_NURSERY_BYTES..=limit_bytes / 2,
            )?;
        }
        if let Some(tlab_bytes) = self.tlab {
            ConfigError::check_size("tlab", tlab_bytes, "the TLAB size", 0..=MAX_FIXED_TLAB_BYTES)?;
        }
        Ok(())
    }

    fn validate_marking_and_barrier(&self) -> Result<(), ConfigError> {
        let Self { mode, barrier, .. } = *self;
        let constraints = mode.get_constraints();
        let needs_barrier = mode.collects()
            && (constraints.has_young_generation || self.get_effective_config().marking != Marking::Stw);
        ConfigError::reject_if(
            barrier == Barrier::None && needs_barrier,
            format_args!(
                "`gc {mode}` would lose objects without a write barrier: `barrier none` needs `gc none`, or a \
                 collector with one generation and `marking stw`"
            ),
        )?;
        ConfigError::reject_if(
            // `Blind` deliberately reports no store to the marker, so that the verifier can show the lost
            // objects.
            barrier == Barrier::Blind && !self.verify,
            format_args!(
                "`barrier blind` loses objects, so it needs `verify`, which stops before they are freed"
            ),
        )?;
        if !constraints.supports_concurrent_marking {
            ConfigError::reject_if(
                self.marking == Marking::Incremental,
                format_args!(
                    "`gc {mode}` has no marking cycle, so it does not support `marking incremental`"
                ),
            )?;
            ConfigError::reject_if(
                !matches!(barrier, Barrier::Auto | Barrier::None),
                format_args!(
                    "`gc {mode}` emits no write barrier, so it does not support `barrier {barrier}`: use `auto` \
                     or `none`"
                ),
            )?;
        }
        ConfigError::reject_if(
            // The field log holds overwritten values for reference counting.
            constraints.needs_field_log && barrier == Barrier::Card,
            format_args!("`gc {mode}` works on a snapshot of the heap, which `barrier card` does not keep"),
        )
    }

    fn validate_mode_specific_options(&self) -> Result<(), ConfigError> {
        let Self { mode, cycles, .. } = *self;
        ConfigError::reject_if(
            mode != Mode::Refcount && matches!(cycles, Cycles::Subtract | Cycles::None),
            format_args!("`gc {mode}` counts no references: `cycles {cycles}` is for `gc refcount`"),
        )?;
        if self.scan_heap == HeapScan::Conservative {
            let conflict = "moves objects, and cannot update a word that may be a number: \
                            `scan-heap conservative` needs a collector that never moves";
            ConfigError::reject_if(
                mode.get_constraints().moves_objects,
                format_args!("`gc {mode}` {conflict}"),
            )?;
            ConfigError::reject_if(self.switchable, format_args!("a `switchable` heap {conflict}"))?;
        }
        ConfigError::reject_if(
            self.switchable && mode.get_switch_target().is_none(),
            format_args!(
                "`gc {mode}` is not `switchable`: switching is between `gc precise` and `gc conservative`, so \
                 the heap must start in one of them"
            ),
        )
    }
}
