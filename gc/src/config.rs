//! The heap's options, as data.

mod constraints;
mod validation;

use std::time::Duration;
use strum::{Display, EnumString, VariantArray, VariantNames};

/// The heap's options.
#[derive(Clone, Debug, Default)]
pub struct HeapConfig {
    /// The collector.
    pub mode: Mode,
    /// How the old generation is traced.
    pub marking: Marking,
    /// The write barrier.
    pub barrier: Barrier,
    /// How the `refcount` collector collects cyclic garbage.
    pub cycles: Cycles,
    /// How references are found in objects.
    pub scan_heap: HeapScan,
    /// Whether the mode can be switched between precise and conservative while programs run. Compiled code
    /// then always has stack maps.
    pub switchable: bool,
    /// The maximum bytes that both generations may take. `None` selects 3/4 of the physical memory or of the
    /// cgroup's limit, whichever is less, and at most 1/2 of `ulimit -d` and 1/8 of `ulimit -v`.
    pub limit: Option<usize>,
    /// A fixed number of bytes to allocate between young collections. `None` selects an adaptive size.
    pub nursery: Option<usize>,
    /// A fixed TLAB size in bytes. With 0, each object is allocated by compare-and-swap. `None` selects an
    /// adaptive size.
    pub tlab: Option<usize>,
    /// The target for the duration of a pause. `None` selects 1 ms, and lets the collector double that while meeting it
    /// would cost over a quarter of the time.
    pub pause_goal: Option<Duration>,
    /// Makes a single-threaded program collect, and change tiers, at the same points in every run. The mutator then
    /// does all of the collector's and the compiler's work, and a pause is bounded by counted work only. WASI's
    /// `random_get` returns the same bytes in every run, so they must not be used as secrets.
    pub deterministic: bool,
    /// Forces a collection each time that a thread has made this many allocations.
    pub stress: Option<u64>,
    /// Verifies the heap before and after collections, and poisons freed memory.
    pub verify: bool,
    /// Periodically measures the garbage that conservative roots and concurrent marking retain. This
    /// lengthens the pauses in which it measures, and changes no compiled code.
    pub audit: bool,
    /// Records a [`Replay`](crate::replay::Replay) of what the collector does. This lengthens pauses.
    pub record_replay: bool,
}

/// The collector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantArray, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    /// Stack maps, and a Cheney-copied young generation.
    #[default]
    Precise,
    /// Stacks are scanned word by word, and nothing moves.
    Conservative,
    /// Bartlett's collector: stacks are scanned word by word, their referents are pinned, and the other young
    /// objects are copied.
    MostlyCopying,
    /// Stack maps, with the non-moving heap of `Conservative`. It is the control in experiments, because the
    /// two differ only in how they find stack roots.
    PreciseNonmoving,
    /// One generation, which is copied between two semispaces.
    Semispace,
    /// One generation, which is marked and compacted by sliding.
    MarkCompact,
    /// One generation, which is marked and swept.
    MarkSweep,
    /// Like `MarkSweep`, with stacks scanned word by word.
    ConservativeMarkSweep,
    /// A copied young generation, and a reference-counted old generation.
    Refcount,
    /// Never collects.
    None,
}

/// How the old generation is traced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Marking {
    /// On a worker thread, while mutators run.
    #[default]
    Concurrent,
    /// By the mutators, in short slices as they allocate. The heap uses no background thread.
    Incremental,
    /// In one pause, on every core.
    Stw,
}

/// The write barrier, which keeps the marker from missing an object whose only reference a mutator moves
/// into an already scanned object. In a generational heap, every barrier except `None` also records
/// old-to-young references in the card table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Barrier {
    /// `Satb` under reference counting, `Card` if another collector needs a barrier, and otherwise `None`.
    #[default]
    Auto,
    /// Incremental update, as in CMS: a card is dirtied when a white object is stored.
    Card,
    /// Snapshot at the beginning, as in G1: the overwritten reference is shaded.
    Satb,
    /// As in Go: both the overwritten and the stored reference are shaded.
    Hybrid,
    /// Deliberately unsound: reports no store to the marker, so that the verifier can show which objects
    /// would be lost.
    Blind,
    /// No barrier: the baseline for a barrier's cost.
    None,
}

impl Barrier {
    /// Whether every object that is reachable at the start of a cycle gets marked, so that the remark need
    /// not rescan the roots.
    #[inline]
    pub(crate) fn uses_satb(self) -> bool {
        matches!(self, Self::Satb | Self::Hybrid)
    }

    /// Whether the marker must rescan dirty cards.
    #[inline]
    pub(crate) fn uses_incremental_update(self) -> bool {
        self == Self::Card
    }
}

/// How references are found in objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum HeapScan {
    /// From each object's shape, which lists the words that hold references.
    #[default]
    Exact,
    /// Word by word, as in Boehm's collector.
    Conservative,
}

/// How the `refcount` collector finds the garbage that counting cannot free: cycles, and objects whose count
/// is stuck.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Cycles {
    /// Trial deletion, as in CPython: subtracts the references within a set of objects from their counts.
    Subtract,
    /// A backup trace: marks the old generation periodically, and then rebuilds the counts.
    #[default]
    Trace,
    /// No cycle collection: cycles and objects with a stuck count are never freed.
    None,
}
