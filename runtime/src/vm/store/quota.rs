//! A limit on the total size of a store's memories, or of its tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A limit, and the amount that is reserved against it: bytes for memories, and elements for tables. The
/// atomics are relaxed: they guard no other memory.
pub(crate) struct ResourceQuota {
    pub limit: AtomicU64,
    used: AtomicU64,
}

impl Default for ResourceQuota {
    fn default() -> Self {
        Self { limit: u64::MAX.into(), used: 0.into() }
    }
}

/// The part of a quota that one memory or table has reserved. Dropping it releases that amount.
pub(crate) struct QuotaReservation {
    quota: Arc<ResourceQuota>,
    amount: AtomicU64,
}

impl QuotaReservation {
    pub fn new(quota: &Arc<ResourceQuota>) -> Self {
        Self { quota: quota.clone(), amount: 0.into() }
    }

    /// Raises the reservation to at least `amount`, or returns the limit that this would exceed. Only one
    /// thread may call it at a time.
    pub fn try_grow_to(&self, amount: u64) -> Result<(), u64> {
        let increase = amount.saturating_sub(self.amount.load(Relaxed));
        let limit = self.quota.limit.load(Relaxed);
        // An increase of zero succeeds even if the limit has been lowered below the amount in use.
        let try_add = |used: u64| used.checked_add(increase).filter(|&total| total <= limit || increase == 0);
        self.quota.used.try_update(Relaxed, Relaxed, try_add).map_err(|_| limit)?;
        self.amount.fetch_add(increase, Relaxed);
        Ok(())
    }

    /// Lowers the reservation to at most `amount`.
    pub fn shrink_to(&self, amount: u64) {
        let previous_amount = self.amount.fetch_min(amount, Relaxed);
        self.quota.used.fetch_sub(previous_amount.saturating_sub(amount), Relaxed);
    }
}

impl Drop for QuotaReservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
