//! A module's compiled code, and the tiering policy: which code is hot, and what the workers compile next.
//!
//! A *unit* is the code of a function that is reachable from one entry. Entry 0 is the function's own. The
//! others, its *OSR entries*, are its loops. A unit's *initial code*
//! is the code that it first runs, normally baseline code, which records *feedback*: execution
//! counts and call targets. Each entry has a *tiering budget*, a number of executions between two calls to
//! the runtime. A *speculation failure* is a call in optimized code that the feedback predicted to be rare.
//!
//! This layer accesses no object and knows no instance. Each unit is compiled at most once in each tier, by a
//! worker or by a mutator in a safe region, so that compilation delays no safepoint.
//!
//! - **Ticks.** Baseline code *ticks* whenever a function entry or an OSR entry exhausts its tiering budget.
//!   The tick is credited to that unit, or to the outermost enclosing entry that has run repeatedly and
//!   recently.
//! - **Hotness.** A tick adds one to the unit's hotness, which decays exponentially. The workers optimize the
//!   hottest unit first. The decay means that a function whose callers have meanwhile inlined it is never
//!   optimized on its own.
//! - **Invalidation.** Optimized code ticks when it exhausts the thread's budget of speculation failures.
//!   After enough such ticks, the function returns to baseline code to collect new feedback.
//!
//! In a deterministic engine, the clock advances only with ticks, and the ticking thread does the compiling.
//!
//! A compilation cannot be cancelled, and dropping an engine waits for its workers. So a huge function is
//! compiled only by a thread that executes it.

pub(crate) mod cache_directory;
pub(crate) mod code_cache;
pub(crate) mod compiler_service;

use crate::tiering::compiler_service::CompilerService;
use code_cache::CodeCache;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};
use stillpoint_gc::workers::{BackgroundTask, WorkerPool};
use stillpoint_jit::{CompilationUnit, FunctionFeedback, Tier};

/// OSR into a loop is skipped if an enclosing loop or the function was entered within this interval.
/// Execution will soon reach that outer entry again, and its optimized code includes the loop.
const OSR_OUTER_LOOP_WINDOW: Duration = Duration::from_millis(3);
/// A [`LoopProgress`] that has not changed for this long is discarded, which bounds their number. It is far
/// longer than [`OSR_OUTER_LOOP_WINDOW`], because an entry without a record counts as just executed.
const PROGRESS_EXPIRY: Duration = Duration::from_secs(3);
/// A candidate's hotness halves in this time.
const HOTNESS_HALF_LIFE: Duration = Duration::from_millis(4);
/// The ticks before a unit is optimized. Programs that run for 0.1 s take the same time with 3 to 64, but 20%
/// less CPU time with 64 than with 8. With 64, the OCaml compiler takes 7% longer than with 8.
const MIN_TICKS_TO_OPTIMIZE: u64 = 24;
/// The *failure ticks* (ticks of optimized code) before that code is invalidated. A speculation failure is
/// cheap: the failures of this many ticks cost about as much as returning to baseline code and reoptimizing.
const MIN_FAILURE_TICKS_TO_INVALIDATE: u64 = 1024;
/// An invalidated function stays in baseline code for one extra tick per this many failure ticks.
const FAILURE_TICKS_PER_BASELINE_TICK: u64 = 16;
/// A candidate whose hotness has decayed to this value is not optimized.
const MIN_HOTNESS: f32 = 0.1;
/// The maximum number of workers that compile at once. More would seldom all find work.
const MAX_COMPILER_THREADS: usize = 7;
/// A function whose body is larger than this is huge, and is never compiled by a worker.
const HUGE_FUNCTION_BYTES: usize = 100_000;
/// The estimated cost of optimizing a huge function. It is optimized once it has been ticking for that long.
const COMPILE_TIME_PER_BYTE: Duration = Duration::from_micros(5);

/// The time that a tick stands for in a deterministic engine.
const NOMINAL_TICK_DURATION: Duration = Duration::from_micros(10);

/// A unit that has ticked, and whose optimization has not started.
struct TierUpCandidate {
    code_cache: Weak<CodeCache>,
    /// The number of ticks before it may be optimized.
    remaining_ticks: u64,
    /// The hotness at `last_tick_time`.
    hotness: f32,
    last_tick_time: Instant,
    /// For a huge function, the time from which it is worth blocking the program to optimize it.
    earliest_compile_time: Option<Instant>,
}

impl TierUpCandidate {
    fn new(code_cache: &Arc<CodeCache>, function_index: u32, now: Instant) -> Self {
        let function_bytes = get_function_bytes(code_cache, function_index);
        let is_huge = function_bytes > HUGE_FUNCTION_BYTES;
        // Many speculation failures mean that the previous feedback covered too short a time to be typical.
        let failure_ticks = code_cache.failure_ticks.lock().get(&function_index).copied().unwrap_or(0);
        Self {
            code_cache: Arc::downgrade(code_cache),
            remaining_ticks: MIN_TICKS_TO_OPTIMIZE + failure_ticks / FAILURE_TICKS_PER_BASELINE_TICK,
            hotness: 0.0,
            last_tick_time: now,
            earliest_compile_time: is_huge.then(|| now + COMPILE_TIME_PER_BYTE * function_bytes as u32),
        }
    }

    fn get_hotness_at(&self, now: Instant) -> f32 {
        let half_lives = (now - self.last_tick_time).div_duration_f32(HOTNESS_HALF_LIFE);
        self.hotness * (-half_lives).exp2()
    }

    fn record_tick(&mut self, now: Instant) {
        self.hotness = self.get_hotness_at(now) + 1.0;
        self.last_tick_time = now;
        self.remaining_ticks = self.remaining_ticks.saturating_sub(1);
    }
}

/// The address of a module's [`CodeCache`], and a unit of that module.
type UnitKey = (usize, CompilationUnit);

/// The last observed change in the execution count of a function entry or an OSR entry.
struct LoopProgress {
    execution_count: u32,
    change_time: Instant,
}

fn get_function_bytes(code_cache: &CodeCache, function_index: u32) -> usize {
    let (_, body) = &code_cache.module.functions[function_index as usize];
    body.len()
}

#[derive(Default)]
struct TieringState {
    candidates: FxHashMap<UnitKey, TierUpCandidate>,
    loop_progress: FxHashMap<UnitKey, LoopProgress>,
    /// The time of the last tick in a deterministic engine.
    nominal_time: Option<Instant>,
}

/// Decides which units of an engine's modules are compiled in the background, and in which order.
#[derive(Default)]
pub(crate) struct TieringPolicy {
    state: Mutex<TieringState>,
    task: OnceLock<BackgroundTask>,
}

impl TieringState {
    fn advance_nominal_time(&mut self) -> Instant {
        let now = self.nominal_time.unwrap_or_else(Instant::now) + NOMINAL_TICK_DURATION;
        *self.nominal_time.insert(now)
    }

    /// Returns the unit to credit with a tick at `ticked_unit`: the outermost enclosing entry that has been
    /// executed repeatedly and within [`OSR_OUTER_LOOP_WINDOW`], or else `ticked_unit` itself.
    fn select_tier_up_unit(
        &mut self,
        (cache_address, ticked_unit): UnitKey,
        feedback: &FunctionFeedback,
        now: Instant,
    ) -> CompilationUnit {
        let mut selected_unit = ticked_unit;
        for (entry_index, execution_count) in feedback.iter_enclosing_entries(ticked_unit.entry_index) {
            let outer_unit = CompilationUnit { entry_index, ..ticked_unit };
            let progress = self
                .loop_progress
                .entry((cache_address, outer_unit))
                .or_insert(LoopProgress { execution_count, change_time: now });
            if progress.execution_count != execution_count {
                *progress = LoopProgress { execution_count, change_time: now };
            }
            if execution_count > 1 && now - progress.change_time < OSR_OUTER_LOOP_WINDOW {
                selected_unit = outer_unit;
            }
        }
        selected_unit
    }

    /// Removes and returns the hottest candidate that a worker may optimize now.
    fn take_hottest_candidate(&mut self) -> Option<(Weak<CodeCache>, CompilationUnit)> {
        let now = Instant::now();
        self.candidates.retain(|_, candidate| candidate.code_cache.strong_count() > 0);
        self.loop_progress.retain(|_, progress| now - progress.change_time < PROGRESS_EXPIRY);

        let eligible_candidates = self.candidates.iter().filter(|(_, candidate)| {
            candidate.earliest_compile_time.is_none()
                && candidate.remaining_ticks == 0
                && candidate.get_hotness_at(now) > MIN_HOTNESS
        });
        let (&hottest_key, _) = eligible_candidates
            .max_by(|(_, left), (_, right)| left.get_hotness_at(now).total_cmp(&right.get_hotness_at(now)))?;
        let candidate = self.candidates.remove(&hottest_key)?;
        let (_, unit) = hottest_key;
        Some((candidate.code_cache, unit))
    }
}

/// Optimizes `unit`, and makes its baseline code call the runtime to switch to the result.
fn optimize_unit(service: &CompilerService, code_cache: &CodeCache, unit: CompilationUnit) {
    if code_cache.get_or_compile(service, unit, true).is_ok()
        && let Some(feedback) = code_cache.compilation_state.get_feedback(unit.function)
    {
        feedback.request_tier_up(unit.entry_index);
    }
}

impl TieringPolicy {
    /// Records a tick of baseline code at `ticked_unit`. Once a candidate has enough ticks, this wakes a
    /// worker, or for a huge function whose `earliest_compile_time` has passed, optimizes it on the calling
    /// thread.
    pub fn record_tick(
        &self,
        service: &CompilerService,
        code_cache: &Arc<CodeCache>,
        feedback: &FunctionFeedback,
        ticked_unit: CompilationUnit,
    ) {
        let mut state = self.state.lock();
        let cache_address = Arc::as_ptr(code_cache) as usize;
        let now = if service.is_deterministic { state.advance_nominal_time() } else { Instant::now() };
        let unit = if service.is_osr_enabled {
            state.select_tier_up_unit((cache_address, ticked_unit), feedback, now)
        } else {
            CompilationUnit::from_function(ticked_unit.function)
        };
        if code_cache.has_optimization_started(service, unit) {
            return;
        }
        let key = (cache_address, unit);
        let candidate = state
            .candidates
            .entry(key)
            .or_insert_with(|| TierUpCandidate::new(code_cache, unit.function, now));
        candidate.record_tick(now);
        if candidate.remaining_ticks > 0 {
            return;
        }
        match candidate.earliest_compile_time {
            None if !service.is_deterministic => self.wake_worker(),
            Some(earliest_compile_time) if now < earliest_compile_time => {}
            _ => {
                state.candidates.remove(&key);
                drop(state);
                optimize_unit(service, code_cache, unit);
            }
        }
    }

    /// Records a tick of speculation failures in a function, and returns whether to invalidate its optimized
    /// code. That happens each time the count doubles, so failures that new feedback does not prevent cause
    /// few recompilations.
    pub fn record_failure_tick(
        service: &CompilerService,
        code_cache: &CodeCache,
        function_index: u32,
    ) -> bool {
        let mut failure_ticks = code_cache.failure_ticks.lock();
        let tick_count = failure_ticks.entry(function_index).or_default();
        *tick_count += 1;
        tick_count.is_power_of_two()
            && (*tick_count >= MIN_FAILURE_TICKS_TO_INVALIDATE || service.tier == Tier::Stress)
    }

    /// Registers background compilation with `workers`. `run_step` must call [`Self::compile_next_unit`] and
    /// return its result. One worker is always left for the collector.
    pub fn start_background_task(
        &self,
        workers: &Arc<WorkerPool>,
        run_step: impl Fn() -> bool + Send + Sync + 'static,
    ) {
        let thread_count = (workers.max_thread_count() - 1).min(MAX_COMPILER_THREADS);
        self.task.get_or_init(|| workers.add_task(thread_count, move || run_step().then(Instant::now)));
    }

    fn wake_worker(&self) {
        if let Some(task) = self.task.get() {
            task.schedule_now();
        }
    }

    /// Optimizes the hottest candidate, and returns whether there was one.
    pub fn compile_next_unit(&self, service: &CompilerService) -> bool {
        let hottest_candidate = self.state.lock().take_hottest_candidate();
        let Some((code_cache, unit)) = hottest_candidate else { return false };
        if let Some(code_cache) = code_cache.upgrade() {
            optimize_unit(service, &code_cache, unit);
        }
        true
    }
}
