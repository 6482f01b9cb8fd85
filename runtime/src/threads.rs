//! Threads within one store, which share its objects, globals, tables and memories as Java threads do.
//!
//! ```text
//! (import "stillpoint" "spawn" (func (param funcref anyref) (result i32)))
//! (import "stillpoint" "join" (func (param i32)))
//! ```
//!
//! `spawn` calls the function with the reference on a new thread, and returns a thread handle. `join` waits
//! for that thread and, if it is imported with results, returns the function's results. A thread's results
//! are retained until it is joined. They are dropped immediately if they contain an object and no module of
//! the store imports `join` with results. For this purpose, a module belongs to the store once it is
//! instantiated or passed to [`declare_module`].
//!
//! # Thread termination
//!
//! - A trap, an error, a panic or an exit on any thread terminates all threads, and fails the host's call.
//!   Only the first failure is reported.
//! - A call that returns, or exits with status 0, does not join its threads. It waits only until each thread
//!   has reached its next poll or is blocked, and fails if one traps before that.
//! - After the call returns, the threads keep running. If one fails between calls, the next call reports it.
//! - Dropping the store terminates the threads and waits for them. A failure that they have not reached by
//!   then is never reported.
//!
//! Code that is compiled without polls (`PollKind::None`) cannot be stopped. For such code, each of the waits
//! above times out once a thread has run for another 10 ms or been blocked for 5 s. The store is then freed
//! when that thread exits.

pub use crate::api::spawn::{add_to_linker, declare_module};
