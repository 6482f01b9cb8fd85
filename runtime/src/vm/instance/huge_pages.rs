//! Huge pages for the densely used parts of linear memories.
//!
//! A huge page saves page faults and TLB misses, but one store to it makes 2 MiB resident. So each memory has
//! a budget for huge pages: a fixed allowance, plus a multiple of the bytes that the program is known to use.
//! A worker measures that use in *chunks* of one huge page. It spends the budget on the most used chunks, and
//! then on the untouched ones that follow a touched one. Here, to *promote* a chunk is to spend the budget on
//! it, by requesting a huge page.
//!
//! So a memory that is filled in order takes almost no small-page faults, and a sparse one wastes only its
//! budget. A bulk write needs no budget, since it uses every byte of its range.

use parking_lot::Mutex;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};
use stillpoint_gc::memory::{HUGE_PAGE_BYTES, PAGE_BYTES, Reservation};
use stillpoint_gc::workers::{BackgroundTask, WorkerPool};

/// A smaller memory fits the TLB with small pages, and is not scanned.
const MIN_SCANNED_BYTES: usize = 2 * HUGE_PAGE_BYTES;
/// The fixed part of the budget, which is spent on the first chunks. A program that fills its memory in
/// order gets huge pages from it until the first scan.
const INITIAL_CHUNK_COUNT: usize = 8;
/// The budget grows by this many bytes for each used byte.
const BUDGET_PER_USED_BYTE: usize = 4;
const PAGES_PER_CHUNK: usize = HUGE_PAGE_BYTES / PAGE_BYTES;
/// The number of pages that are read to estimate the use of a huge page.
const SAMPLED_PAGE_COUNT: usize = 16;
/// The distance between sampled pages. It is odd, so that a power-of-two stride does not hit every sample.
const SAMPLE_STRIDE_PAGES: usize = PAGES_PER_CHUNK / SAMPLED_PAGE_COUNT + 1;
/// The bounds on the interval between two *steps* of the worker. A step reads the process's page fault count,
/// and may then scan the memories. The interval doubles while the count is unchanged.
const MIN_INTERVAL: Duration = Duration::from_micros(500);
const MAX_INTERVAL: Duration = Duration::from_millis(64);
/// The time between two scans is at least this multiple of the time that the earlier one spent counting
/// pages.
const INTERVAL_PER_SCAN_TIME: u32 = 8;

/// `MADV_COLLAPSE` ignores the system's setting, so the scanner checks it itself.
static SYSTEM_ALLOWS_HUGE_PAGES: LazyLock<bool> = LazyLock::new(|| {
    let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    setting.is_ok_and(|text| !text.contains("[never]"))
});

#[derive(Clone, Copy, Default)]
struct ChunkState {
    /// Whether the budget has been spent on the chunk.
    is_promoted: bool,
    used_page_count: usize,
}

/// Estimates how many pages the program uses in the resident huge page at `address`. The kernel does not
/// record that, so a page counts as used if it is not all zero.
fn estimate_used_pages(reservation: &Reservation, address: usize) -> usize {
    // Each chunk has different samples, so that a layout that repeats in every chunk does not bias the total.
    let first_page_index = address / HUGE_PAGE_BYTES;
    let used_sample_count = (0..SAMPLED_PAGE_COUNT)
        .map(|sample_index| (first_page_index + sample_index * SAMPLE_STRIDE_PAGES) % PAGES_PER_CHUNK)
        .filter(|page_index| !reservation.is_page_zero(address + page_index * PAGE_BYTES))
        .count();
    used_sample_count * PAGES_PER_CHUNK / SAMPLED_PAGE_COUNT
}

/// Returns the indices of the chunks to spend the remaining budget on, the most valuable first.
fn select_chunks_to_promote(chunks: &[ChunkState]) -> Vec<usize> {
    let used_page_count: usize = chunks.iter().map(|chunk| chunk.used_page_count).sum();
    let budget_chunk_count = INITIAL_CHUNK_COUNT + BUDGET_PER_USED_BYTE * used_page_count / PAGES_PER_CHUNK;
    let promoted_count = chunks.iter().filter(|chunk| chunk.is_promoted).count();
    let mut candidates = Vec::new();
    let mut last_used_index = 0;
    for (index, chunk) in chunks.iter().enumerate() {
        if chunk.used_page_count > 0 {
            last_used_index = index;
        }
        if !chunk.is_promoted {
            // The initial chunks come first, because `on_growth` has already requested their huge pages. Then
            // come the most used chunks, and then those that most closely follow a used one.
            let rank =
                (index >= INITIAL_CHUNK_COUNT, Reverse(chunk.used_page_count), index - last_used_index);
            candidates.push((rank, index));
        }
    }
    candidates.sort_unstable();
    candidates.truncate(budget_chunk_count.saturating_sub(promoted_count));
    candidates.into_iter().map(|(_, index)| index).collect()
}

/// Requests huge pages for the chunks that lie entirely within `range`, which is about to be overwritten.
///
/// # Safety
/// `range` must be within a linear memory.
#[inline]
pub(crate) unsafe fn prepare_bulk_write(range: Range<usize>) {
    let start = range.start.next_multiple_of(HUGE_PAGE_BYTES);
    let end = range.end & !(HUGE_PAGE_BYTES - 1);
    if start < end {
        // SAFETY: by the caller's contract the pages are mapped, and the advice keeps their contents. A kernel
        // without huge pages rejects it, which only costs speed.
        unsafe { libc::madvise(start as _, end - start, libc::MADV_HUGEPAGE) };
    }
}

/// The part of a memory that the scanner shares. It is locked for one chunk at a time, and dropping the
/// memory resets it, so the scanner never delays the unmapping.
#[derive(Default)]
struct ScanTarget {
    reservation: Option<Arc<Reservation>>,
    accessible_bytes: usize,
}

struct ScannedMemory {
    target: Weak<Mutex<ScanTarget>>,
    chunks: Vec<ChunkState>,
}

/// Calls `visit` with the address of chunk `index`, with `target` locked, if the whole chunk is accessible.
fn visit_chunk(target: &Mutex<ScanTarget>, index: usize, visit: impl FnOnce(&Reservation, usize)) {
    let target = target.lock();
    let Some(reservation) = &target.reservation else { return };
    let base_address = reservation.get_address_range().start;
    let chunk_address = base_address.next_multiple_of(HUGE_PAGE_BYTES) + index * HUGE_PAGE_BYTES;
    if chunk_address + HUGE_PAGE_BYTES <= base_address + target.accessible_bytes {
        visit(reservation, chunk_address);
    }
}

impl ScannedMemory {
    fn update_used_page_counts(&mut self, target: &Mutex<ScanTarget>) {
        let chunk_count = target.lock().accessible_bytes / HUGE_PAGE_BYTES;
        self.chunks.resize(chunk_count, ChunkState::default());
        // The first of the consecutive chunks, just before the current one, whose use `estimate_used_pages`
        // has sampled.
        let mut sampled_run_start = 0;
        for index in 0..chunk_count {
            if self.chunks[index].used_page_count == PAGES_PER_CHUNK {
                sampled_run_start = index + 1;
                continue;
            }
            visit_chunk(target, index, |reservation, address| {
                let chunk = &mut self.chunks[index];
                let resident_page_count = reservation.count_resident_pages(address);
                // A huge page is fully resident however little of it is used, so its use must be estimated.
                let may_be_huge_page = chunk.is_promoted || index < INITIAL_CHUNK_COUNT;
                if may_be_huge_page && resident_page_count == PAGES_PER_CHUNK {
                    chunk.used_page_count =
                        chunk.used_page_count.max(estimate_used_pages(reservation, address));
                    return;
                }
                chunk.used_page_count = resident_page_count;
                if resident_page_count == PAGES_PER_CHUNK {
                    // Sampling misses a loop that writes zeros. So if this chunk is fully used, the sampled
                    // chunks just before it count as fully used too.
                    for preceding_chunk in &mut self.chunks[sampled_run_start..index] {
                        preceding_chunk.used_page_count = PAGES_PER_CHUNK;
                    }
                }
                sampled_run_start = index + 1;
            });
        }
    }

    /// Gives huge pages to as many chunks as the budget allows.
    fn promote_chunks(&mut self, target: &Mutex<ScanTarget>) {
        let indices = select_chunks_to_promote(&self.chunks);
        // `MADV_HUGEPAGE` is much faster than `MADV_COLLAPSE`, so every chunk gets it first, before the
        // program touches more chunks.
        for &index in &indices {
            visit_chunk(target, index, |reservation, address| {
                reservation.prefer_huge_pages(address..address + HUGE_PAGE_BYTES);
                self.chunks[index].is_promoted = true;
            });
        }
        for index in indices {
            visit_chunk(target, index, |reservation, address| {
                if reservation.count_resident_pages(address) > 0 {
                    reservation.collapse_into_huge_pages(address..address + HUGE_PAGE_BYTES);
                }
            });
        }
    }
}

/// The state of one engine's scans.
struct ScannerState {
    memories: Vec<ScannedMemory>,
    /// The process's page fault count at the last step.
    step_fault_count: usize,
    /// The process's page fault count at the last scan.
    scan_fault_count: usize,
    /// The delay before the next step.
    interval: Duration,
    earliest_scan_time: Instant,
}

fn get_fault_count() -> usize {
    // SAFETY: all-zero is a valid `rusage`, and the call only fills it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_minflt as usize
    }
}

impl ScannerState {
    /// Scans the memories if a page has faulted since the last scan. Returns the time of the next step, or
    /// `None` if no memory remains.
    fn run_step(&mut self) -> Option<Instant> {
        let fault_count = get_fault_count();
        let has_faulted = std::mem::replace(&mut self.step_fault_count, fault_count) != fault_count;
        self.interval = if has_faulted { MIN_INTERVAL } else { (2 * self.interval).min(MAX_INTERVAL) };
        let now = Instant::now();
        if fault_count != self.scan_fault_count && now >= self.earliest_scan_time {
            self.scan_fault_count = fault_count;
            let counting_time = self.scan_memories();
            self.earliest_scan_time = now + INTERVAL_PER_SCAN_TIME * counting_time;
        } else if self.interval == MAX_INTERVAL {
            self.memories.retain(|memory| memory.target.strong_count() > 0);
        }
        if self.memories.is_empty() { None } else { Some(Instant::now() + self.interval) }
    }

    /// Promotes chunks of every memory. Returns the time that was spent counting pages.
    fn scan_memories(&mut self) -> Duration {
        let mut counting_time = Duration::ZERO;
        self.memories.retain_mut(|memory| {
            let Some(target) = memory.target.upgrade() else { return false };
            let start_time = Instant::now();
            memory.update_used_page_counts(&target);
            counting_time += start_time.elapsed();
            memory.promote_chunks(&target);
            true
        });
        counting_time
    }
}

/// Scans the large memories that were created in one engine.
#[derive(Clone)]
pub(crate) struct HugePageScanner {
    /// The memories that the task has not yet added to its state.
    new_memories: Arc<Mutex<Vec<Weak<Mutex<ScanTarget>>>>>,
    task: Arc<BackgroundTask>,
}

impl HugePageScanner {
    pub fn new(workers: &Arc<WorkerPool>) -> Self {
        let new_memories = Arc::<Mutex<Vec<_>>>::default();
        let task_new_memories = new_memories.clone();
        let state = Mutex::new(ScannerState {
            memories: Vec::new(),
            step_fault_count: 0,
            scan_fault_count: 0,
            interval: MIN_INTERVAL,
            earliest_scan_time: Instant::now(),
        });
        let max_worker_count = 1;
        let task = workers.add_task(max_worker_count, move || {
            let mut state = state.lock();
            for target in task_new_memories.lock().drain(..) {
                state.memories.push(ScannedMemory { target, chunks: Vec::new() });
                state.interval = MIN_INTERVAL;
            }
            state.run_step()
        });
        Self { new_memories, task: task.into() }
    }
}

/// A memory's link to the scanner of the engine that created it.
pub(super) struct HugePageState {
    target: Arc<Mutex<ScanTarget>>,
    scanner: HugePageScanner,
}

impl HugePageState {
    pub fn new(reservation: Arc<Reservation>, scanner: &HugePageScanner) -> Self {
        reservation.prevent_huge_pages();
        let target = ScanTarget { reservation: Some(reservation), accessible_bytes: 0 };
        Self { target: Arc::new(target.into()), scanner: scanner.clone() }
    }

    /// Records the memory's new size. Once that reaches [`MIN_SCANNED_BYTES`], requests huge pages for the
    /// initial chunks, and registers the memory with the scanner.
    pub fn on_growth(&self, accessible_bytes: usize) {
        let mut target = self.target.lock();
        let previous_bytes = std::mem::replace(&mut target.accessible_bytes, accessible_bytes);
        let has_become_large = previous_bytes < MIN_SCANNED_BYTES && accessible_bytes >= MIN_SCANNED_BYTES;
        if has_become_large
            && *SYSTEM_ALLOWS_HUGE_PAGES
            && let Some(reservation) = &target.reservation
        {
            let start = reservation.get_address_range().start.next_multiple_of(HUGE_PAGE_BYTES);
            reservation.prefer_huge_pages(start..start + INITIAL_CHUNK_COUNT * HUGE_PAGE_BYTES);
            drop(target);
            self.scanner.new_memories.lock().push(Arc::downgrade(&self.target));
            self.scanner.task.schedule_at(Instant::now() + MIN_INTERVAL);
        }
    }
}

impl Drop for HugePageState {
    fn drop(&mut self) {
        *self.target.lock() = ScanTarget::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the initial chunks, already promoted, followed by one chunk for each of `used_page_counts`.
    fn create_chunks(used_page_counts: impl IntoIterator<Item = usize>) -> Vec<ChunkState> {
        let initial_chunk = ChunkState { is_promoted: true, used_page_count: 0 };
        let other_chunks = used_page_counts
            .into_iter()
            .map(|used_page_count| ChunkState { is_promoted: false, used_page_count });
        std::iter::repeat_n(initial_chunk, INITIAL_CHUNK_COUNT).chain(other_chunks).collect()
    }

    #[test]
    fn the_budget_goes_to_the_most_used_chunks_and_then_to_their_successors() {
        // 512 used pages equal one chunk, which adds `BUDGET_PER_USED_BYTE` (4) chunks to the budget.
        let chunks = create_chunks([0, 0, 12, 0, 0, 500, 0, 0]);
        assert_eq!(select_chunks_to_promote(&chunks), [5, 2, 3, 6].map(|index| INITIAL_CHUNK_COUNT + index));
    }

    #[test]
    fn sparse_chunks_are_promoted_in_proportion_to_their_use() {
        // 256 chunks with 2 used pages each add as much to the budget as one fully used chunk.
        let chunks = create_chunks([2; 256]);
        assert_eq!(select_chunks_to_promote(&chunks).len(), BUDGET_PER_USED_BYTE);
    }
}
