//! The virtual machine: threads, safepoints, stacks, stores and instances. They are one layer, because a
//! thread keeps its store alive and a stop enumerates both threads and stores.
//!
//! - A thread is either running or in a safe region, which it also enters to stop at a poll. It accesses
//!   objects only while running. It blocks, compiles and runs the host's destructors only in a safe region.
//! - Objects move only while every thread is in a safe region, with each reference that it holds in a root.
//! - No thread or store is added or removed while the thread registry is locked.
//! - Nothing whose address is in compiled code moves, or is freed before the store's last thread exits.
//! - Every reference that a store holds is a root, which [`store::StoreRoots`] reports. References never
//!   leave their store.
//! - The layers above, such as the API and the profiler, are called only through [`hooks`] and host functions.
//!
//! A function that requires its calling thread to be running, or in a safe region, asserts that in debug
//! builds. No such assertion is possible for a function that accesses another, stopped thread; see
//! [`safepoint::SafepointStatus::is_running`].

pub(crate) mod calls;
pub(crate) mod engine;
pub(crate) mod error;
pub(crate) mod hooks;
pub(crate) mod instance;
pub(crate) mod module;
mod object_access;
pub(crate) mod safepoint;
pub(crate) mod stack;
pub(crate) mod store;
pub(crate) mod threads;
