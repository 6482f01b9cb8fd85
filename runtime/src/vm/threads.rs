//! Mutator threads, and the thread group of each store: interrupts, deadlines, joins and atomic waits.

pub(crate) mod atomic_wait;
pub(crate) mod deadline_timer;
pub(crate) mod interrupt;
pub(crate) mod mutator;
pub(crate) mod thread_group;
