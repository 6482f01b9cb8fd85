//! Every tuning constant of the policy.

use std::time::Duration;

// Pauses

/// The pause goal, unless the user gives one.
pub const DEFAULT_PAUSE_GOAL: Duration = Duration::from_millis(1);
/// The default goal while meeting it is too expensive, or would abort a young collection. A pause takes at most
/// twice its goal.
pub const RAISED_PAUSE_GOAL: Duration = Duration::from_millis(2);
/// The default goal is raised while pauses and assists take over this fraction of the time. A larger nursery
/// removes up to 3/4 of them, so the goal would cost over a quarter of the time.
pub const MAX_COLLECTOR_TIME_FRACTION: f64 = 1.0 / 3.0;
/// The collector may exceed that fraction by this much time first, so that a short phase raises no goal.
pub const COLLECTOR_TIME_ALLOWANCE: Duration = Duration::from_millis(16);
/// A pause stops working at this multiple of its goal. Rolling back a young collection then takes a third as long.
pub const PAUSE_DEADLINE_FACTOR: f64 = 1.3;
/// The maximum work of a pause, whatever its goal. Promoting a full nursery in place is cheaper than more copying.
pub const MAX_PAUSE_WORK_BYTES: usize = 8 << 20;
/// The price of a byte of work, and of a byte that a mutator allocates, in a deterministic heap.
pub const NOMINAL_NANOSECONDS_PER_BYTE: u64 = 1;

// The young generation

/// The lower bound of an adaptive nursery, however much survives.
pub const MIN_NURSERY_BYTES: usize = 128 << 10;
/// The size that stays in the cache. A nursery has it unless there is a reason for another.
pub const CACHED_NURSERY_BYTES: usize = 4 << 20;
/// The upper bound of an adaptive nursery.
pub const MAX_NURSERY_BYTES: usize = 32 << 20;
/// The nursery grows until tracing it takes this fraction of the mutators' time. Beyond that, cache misses cost more
/// than the growth saves.
pub const TARGET_TRACING_TIME_FRACTION: f64 = 0.015;
/// The nursery shrinks until tracing it takes this fraction of a pause's limits. The rest is a margin for variance.
pub const TARGET_BUDGET_FRACTION: f64 = 0.65;
/// Aging costs a second copy, which is wasted if more than this fraction of the aged objects survive.
pub const MAX_AGED_SURVIVAL_FRACTION: f64 = 0.75;
/// A large array of numbers stays young until collections have visited this many references to it.
pub const MAX_YOUNG_ARRAY_VISITS: usize = 16;
/// Less work ends before a worker has repaid the cost of waking it.
pub const MIN_PARALLEL_WORK_BYTES: usize = 128 << 10;
/// The maximum number of collections between two trials of aging, of tracing, or of the slower number of threads.
pub const MAX_BACKOFF_COLLECTIONS: u32 = 64;

// The old generation

/// The bytes of a young collection's work that promoting one dead byte costs a tracing old generation: its share of the
/// next marking, and the use of memory that is not in the cache.
pub const TRACING_DEAD_PROMOTION_COST: f64 = 2.0;
/// That cost if the young collection moves nothing, so that the concurrent marker can take its place. Only the part
/// that delays mutators counts.
pub const IN_PLACE_DEAD_PROMOTION_COST: f64 = 0.5;
/// The constant part of the memory that the heap may take beyond its live bytes, so that a small heap is not marked
/// continuously.
pub const MIN_HEADROOM_BYTES: usize = 16 << 20;
/// The headroom for each live byte. With the holes, the side tables and the engine itself, the resident memory then stays
/// within 2.5 times the live bytes plus 64 MiB.
pub const HEADROOM_PER_LIVE_BYTE: f64 = 0.8;
/// The bytes that a mutator marks for each that it allocates while marking is behind, unless memory is short. It
/// exceeds the work that an allocated byte can create, so every cycle ends.
pub const MIN_ASSIST_RATE: usize = 4;
/// Marking takes about 1/N of the time if nothing is promoted: a cycle begins once mutators have run N times as long
/// as it will take, and it marks at least one byte for each N that they allocate.
pub const BACKGROUND_MARKING_DIVISOR: usize = 16;
/// The marking work that costs as much as finding a hole and stepping to it.
pub const WORK_BYTES_PER_HOLE: usize = 32;
/// Above this fraction of the heap limit, back-to-back cycles would free almost nothing. Marking then waits until
/// the heap is full, and takes one pause.
pub const MAX_CONCURRENT_LIVE_FRACTION: f64 = 0.8;
/// The heap is out of memory if it retains this many bytes for each byte allocated, which happens when it is about
/// 94% full...
pub const MAX_MARK_CONS_RATIO: usize = 16;
/// ...in this many consecutive collections. Fewer may be a temporary peak.
pub const MAX_CONSECUTIVE_VIOLATIONS: usize = 4;
/// A heap is idle after this long without a pause. It is then marked, and all free memory goes back to the OS.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

// `semispace` and `mark-compact`

/// Between two collections, the space grows by this multiple of a collection's work.
pub const SPACE_GROWTH_FACTOR: usize = 2;
/// That multiple if the user has set a heap limit, which declares the memory available.
pub const EXPLICIT_LIMIT_GROWTH_FACTOR: usize = 16;
