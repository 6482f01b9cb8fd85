//! An engine's single thread pool, which validates, compiles and collects.
//!
//! The pool runs two kinds of work:
//!
//! - A *background task* runs one step at a time, whenever it is due. Tasks leave one core free, because a thread that
//!   preempts a mutator stalls it until the kernel's next tick, which may be 4 ms away.
//! - A *parallel job* runs immediately on its caller's thread, and on any workers that are free to join.
//!   It never waits for a busy worker, so a compilation cannot delay a pause.
//!
//! Threads are started on demand.

use crate::cpu_time::CpuTimeCounters;
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long the caller of a parallel job spins for the job's workers before it blocks. Most workers finish
/// at most this long after the caller has finished its own part, and blocking would cost more.
const JOIN_SPIN_TIMEOUT: Duration = Duration::from_micros(100);

/// Runs one step of a task. Returns when the next step is due, or `None` to wait until it is scheduled.
type TaskStep = Arc<dyn Fn() -> Option<Instant> + Send + Sync>;

struct TaskState {
    step: TaskStep,
    /// When the next step is due, or `None` if the task is not scheduled.
    due_time: Option<Instant>,
    /// Among due tasks, the earliest goes first. It is the end of the last step plus that step's duration, so that tasks with
    /// long and with short steps share a worker equally.
    virtual_deadline: Instant,
    /// The number of additional workers that may run the task concurrently.
    available_worker_slots: usize,
}

impl TaskState {
    /// Makes the task due at `due_time`, unless it is due earlier already.
    fn schedule_at(&mut self, due_time: Instant) {
        self.due_time = Some(self.due_time.map_or(due_time, |current| current.min(due_time)));
    }
}

struct ParallelJob {
    /// Not really `'static`: the job's caller keeps the closure alive while the job is in `parallel_jobs`.
    work: &'static (dyn Fn() + Sync),
    accepts_workers: bool,
    active_worker_count: usize,
}

struct WorkerThread {
    thread: JoinHandle<()>,
    wakeup_condition: Arc<Condvar>,
    is_idle: bool,
    /// If the worker is idle, the time at which it will next check for work, or `None` if it waits until it
    /// is notified.
    wakeup_time: Option<Instant>,
    /// The task that the worker ran last, for which its caches and its allocator are warm.
    last_task_index: Option<usize>,
}

#[derive(Default)]
struct WorkerPoolState {
    tasks: Vec<TaskState>,
    parallel_jobs: slab::Slab<ParallelJob>,
    workers: Vec<WorkerThread>,
    /// The number of additional task steps that may run concurrently.
    available_step_slots: usize,
    is_shut_down: bool,
}

/// A pool of threads.
pub struct WorkerPool {
    /// The CPU time of the workers and of the threads that they work for, by activity.
    pub cpu_time: CpuTimeCounters,
    max_thread_count: usize,
    state: Mutex<WorkerPoolState>,
    worker_left_job: Condvar,
}

/// A handle to a task in a pool.
pub struct BackgroundTask {
    pool: Arc<WorkerPool>,
    index: usize,
}

impl BackgroundTask {
    /// Makes the task due immediately.
    pub fn schedule_now(&self) {
        self.schedule_at(Instant::now());
    }

    /// Makes the task due no later than `due_time`.
    pub fn schedule_at(&self, due_time: Instant) {
        let mut state = self.pool.state.lock();
        if let Some(task) = state.tasks.get_mut(self.index) {
            task.schedule_at(due_time);
            self.pool.wake_idle_worker(&mut state);
        }
    }
}

impl WorkerPoolState {
    /// Returns how many of `core_count` cores neither a worker nor the caller is using.
    fn count_spare_cores(&self, core_count: usize) -> usize {
        let busy_worker_count = self.workers.iter().filter(|worker| !worker.is_idle).count();
        core_count.saturating_sub(1 + busy_worker_count)
    }

    /// Returns the due time and the index of the next task that can take another worker.
    fn find_next_task(&self) -> Option<(Instant, usize)> {
        let now = Instant::now();
        self.tasks
            .iter()
            .enumerate()
            .filter(|(_, task)| task.available_worker_slots > 0 && self.available_step_slots > 0)
            .filter_map(|(index, task)| Some((task.due_time?, index)))
            .min_by_key(|&(due_time, index)| (due_time.max(now), self.tasks[index].virtual_deadline))
    }
}

impl WorkerPool {
    /// Creates a pool that will start at most `max_thread_count` threads.
    pub fn new(max_thread_count: usize) -> Arc<Self> {
        Arc::new(Self {
            cpu_time: CpuTimeCounters::default(),
            max_thread_count,
            state: Mutex::new(WorkerPoolState {
                available_step_slots: max_thread_count.max(2) - 1,
                ..Default::default()
            }),
            worker_left_job: Condvar::new(),
        })
    }

    /// The maximum number of threads in the pool.
    pub fn max_thread_count(&self) -> usize {
        self.max_thread_count
    }

    /// Whether a worker could join a parallel job without competing with another thread for a core.
    pub fn has_spare_core(&self) -> bool {
        self.state.lock().count_spare_cores(self.max_thread_count) > 0
    }

    /// Adds an unscheduled task that up to `max_worker_count` workers may run concurrently. The pool keeps
    /// `step` until it is shut down.
    pub fn add_task(
        self: &Arc<Self>,
        max_worker_count: usize,
        step: impl Fn() -> Option<Instant> + Send + Sync + 'static,
    ) -> BackgroundTask {
        let mut state = self.state.lock();
        let index = state.tasks.len();
        state.tasks.push(TaskState {
            step: Arc::new(step),
            due_time: None,
            virtual_deadline: Instant::now(),
            available_worker_slots: max_worker_count,
        });
        BackgroundTask { pool: self.clone(), index }
    }

    /// Starts threads until there are `thread_count` or the pool is full, so that they are available to
    /// parallel jobs. Returns the number of threads in the pool.
    pub fn start_threads(self: &Arc<Self>, thread_count: usize) -> usize {
        let mut state = self.state.lock();
        while state.workers.len() < thread_count && self.try_spawn_worker(&mut state) {}
        state.workers.len()
    }

    /// Returns whether a worker was started. If not, the other workers or the mutators do its work.
    fn try_spawn_worker(self: &Arc<Self>, state: &mut WorkerPoolState) -> bool {
        let worker_index = state.workers.len();
        debug_assert!(worker_index <= self.max_thread_count);
        if worker_index == self.max_thread_count || state.is_shut_down {
            return false;
        }
        let pool = self.clone();
        let builder = std::thread::Builder::new().name("worker".into());
        let Ok(thread) = builder.spawn(move || pool.run_worker_loop(worker_index)) else { return false };
        state.workers.push(WorkerThread {
            thread,
            wakeup_condition: Arc::default(),
            is_idle: true,
            // A new worker checks for work as soon as it runs.
            wakeup_time: Some(Instant::now()),
            last_task_index: None,
        });
        true
    }

    /// Ensures that a worker checks for work when the next task is due, unless all of them are busy.
    fn wake_idle_worker(self: &Arc<Self>, state: &mut WorkerPoolState) {
        let Some((due_time, task_index)) = state.find_next_task() else { return };
        let wakes_in_time = |worker: &WorkerThread| {
            worker.is_idle && worker.wakeup_time.is_some_and(|wakeup_time| wakeup_time <= due_time)
        };
        if state.workers.iter().any(wakes_in_time) {
            return;
        }
        // Prefer a worker whose last task was this one.
        let idle_workers = state.workers.iter_mut().filter(|worker| worker.is_idle);
        if let Some(worker) = idle_workers.min_by_key(|worker| worker.last_task_index != Some(task_index)) {
            worker.wakeup_time = Some(due_time);
            worker.wakeup_condition.notify_one();
        } else {
            self.try_spawn_worker(state);
        }
    }

    /// The body of a worker thread. Parallel jobs take priority over tasks.
    fn run_worker_loop(self: &Arc<Self>, worker_index: usize) {
        let mut state = self.state.lock();
        while !state.is_shut_down {
            state.workers[worker_index].is_idle = false;
            if self.try_join_parallel_job(&mut state) {
                continue;
            }
            let next_task = state.find_next_task();
            if let Some((due_time, task_index)) = next_task
                && due_time <= Instant::now()
            {
                self.run_task_step(&mut state, worker_index, task_index);
            } else {
                Self::wait_for_work(&mut state, worker_index, next_task.map(|(due_time, _)| due_time));
            }
        }
    }

    /// Runs a parallel job on this worker. Returns `false` if no job accepts workers.
    fn try_join_parallel_job(&self, state: &mut MutexGuard<WorkerPoolState>) -> bool {
        let Some((job_key, job)) = state.parallel_jobs.iter_mut().find(|(_, job)| job.accepts_workers) else {
            return false;
        };
        job.active_worker_count += 1;
        let work = AssertUnwindSafe(job.work);
        MutexGuard::unlocked(state, || {
            // After a panic, the job's caller would wrongly treat the job as complete.
            catch_unwind(|| (*work)()).unwrap_or_else(|_| std::process::abort())
        });
        // `work` returns only when nothing is left to share, so no other worker needs to join.
        let job = &mut state.parallel_jobs[job_key];
        job.accepts_workers = false;
        job.active_worker_count -= 1;
        self.worker_left_job.notify_all();
        true
    }

    /// Marks the worker as idle, and blocks until it is notified or `wakeup_time` is reached.
    fn wait_for_work(
        state: &mut MutexGuard<WorkerPoolState>,
        worker_index: usize,
        wakeup_time: Option<Instant>,
    ) {
        let worker = &mut state.workers[worker_index];
        worker.is_idle = true;
        worker.wakeup_time = wakeup_time;
        let wakeup_condition = worker.wakeup_condition.clone();
        if let Some(wakeup_time) = wakeup_time {
            wakeup_condition.wait_until(state, wakeup_time);
        } else {
            wakeup_condition.wait(state);
        }
    }

    fn run_task_step(
        self: &Arc<Self>,
        state: &mut MutexGuard<WorkerPoolState>,
        worker_index: usize,
        task_index: usize,
    ) {
        state.workers[worker_index].last_task_index = Some(task_index);
        let task = &mut state.tasks[task_index];
        debug_assert!(task.due_time.is_some() && task.available_worker_slots > 0);
        task.due_time = None;
        task.available_worker_slots -= 1;
        let step = task.step.clone();
        state.available_step_slots -= 1;
        self.wake_idle_worker(state);
        let start_time = Instant::now();
        // The panic hook has already reported a step that panics, and the other tasks still need the thread.
        let next_due_time = MutexGuard::unlocked(state, move || {
            catch_unwind(AssertUnwindSafe(|| step())).unwrap_or_default()
        });
        state.available_step_slots += 1;
        // The task is gone if the pool was shut down during the step.
        if let Some(task) = state.tasks.get_mut(task_index) {
            task.available_worker_slots += 1;
            task.virtual_deadline = Instant::now() + start_time.elapsed();
            if let Some(due_time) = next_due_time {
                task.schedule_at(due_time);
            }
        }
    }

    /// Runs `caller_work` on this thread, and `shared_work` on each worker that is free or becomes free. No
    /// more workers join once any of those calls has returned. Waits for the workers that have joined, and
    /// starts no thread.
    pub fn run_parallel<R>(&self, shared_work: &(dyn Fn() + Sync), caller_work: impl FnOnce() -> R) -> R {
        self.run_parallel_with_limit(self.max_thread_count, shared_work, caller_work)
    }

    /// Like [`Self::run_parallel`], but wakes at most `thread_count - 1` workers.
    pub fn run_parallel_with_limit<R>(
        &self,
        thread_count: usize,
        shared_work: &(dyn Fn() + Sync),
        caller_work: impl FnOnce() -> R,
    ) -> R {
        // SAFETY: this function neither returns nor unwinds until every worker has left the job and the job
        // is removed from `parallel_jobs`, so the reference is not used beyond its real lifetime.
        let work =
            unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(shared_work) };
        let mut state = self.state.lock();
        let job_key =
            state.parallel_jobs.insert(ParallelJob { work, accepts_workers: true, active_worker_count: 0 });
        // The caller occupies one core.
        let max_worker_count = self.max_thread_count.min(thread_count).saturating_sub(1);
        for worker in state.workers.iter().filter(|worker| worker.is_idle).take(max_worker_count) {
            worker.wakeup_condition.notify_one();
        }
        let result = MutexGuard::unlocked(&mut state, || catch_unwind(AssertUnwindSafe(caller_work)));
        self.finish_parallel_job(&mut state, job_key);
        drop(state);
        result.unwrap_or_else(|payload| std::panic::resume_unwind(payload))
    }

    /// Closes a job to new workers, waits for its active workers, and removes it.
    fn finish_parallel_job(&self, state: &mut MutexGuard<WorkerPoolState>, job_key: usize) {
        state.parallel_jobs[job_key].accepts_workers = false;
        let spin_start = Instant::now();
        while state.parallel_jobs[job_key].active_worker_count > 0 && spin_start.elapsed() < JOIN_SPIN_TIMEOUT
        {
            MutexGuard::unlocked(state, std::thread::yield_now);
        }
        self.worker_left_job.wait_while(state, |state| state.parallel_jobs[job_key].active_worker_count > 0);
        let job = state.parallel_jobs.remove(job_key);
        debug_assert!(!job.accepts_workers && job.active_worker_count == 0);
    }

    /// Waits for the steps that are in progress, joins the threads, and drops the tasks.
    pub fn shut_down(&self) {
        let mut state = self.state.lock();
        state.is_shut_down = true;
        let workers = std::mem::take(&mut state.workers);
        // The tasks are dropped last, and outside the lock.
        let _tasks = std::mem::take(&mut state.tasks);
        drop(state);
        for worker in workers {
            // The caller may itself be a worker, which cannot join its own thread.
            if worker.thread.thread().id() != std::thread::current().id() {
                worker.wakeup_condition.notify_one();
                drop(worker.thread.join());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::sync::mpsc::channel;

    #[test]
    fn blocked_task_delays_neither_other_tasks_nor_parallel_jobs() {
        let max_thread_count = 3;
        let workers_per_task = 1;
        let pool = WorkerPool::new(max_thread_count);
        let barrier = Arc::new(Barrier::new(2));
        let task_barrier = barrier.clone();
        let blocking_task = pool.add_task(workers_per_task, move || {
            // The first wait signals that the task has started, and the second blocks its worker.
            task_barrier.wait();
            task_barrier.wait();
            None
        });
        let (tick_sender, tick_receiver) = channel();
        let periodic_task = pool.add_task(workers_per_task, move || {
            tick_sender.send(()).ok()?;
            Some(Instant::now() + Duration::from_millis(1))
        });

        blocking_task.schedule_now();
        barrier.wait();
        periodic_task.schedule_now();
        assert_eq!(tick_receiver.iter().take(3).count(), 3);

        let joined_worker_count = AtomicUsize::new(0);
        let count_worker = || {
            joined_worker_count.fetch_add(1, Relaxed);
        };
        pool.run_parallel(&count_worker, || {
            while joined_worker_count.load(Relaxed) == 0 {
                std::thread::yield_now();
            }
        });
        assert!(matches!(joined_worker_count.into_inner(), 1 | 2));

        barrier.wait();
        pool.shut_down();
        assert_eq!(Arc::strong_count(&barrier), 1, "`shut_down` must drop the tasks");
    }
}
