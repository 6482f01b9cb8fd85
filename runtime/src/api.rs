//! The embedding API: engines, modules, stores, linkers, instances, functions, values and errors.
//!
//! - Host code runs in a safe region. A method leaves it for the *running state*, in which pauses wait for
//!   the thread, only while it accesses objects. It returns handles, never addresses, since objects move.
//! - This layer checks the type and the owning store of every value from the host, so the lower layers
//!   trust their arguments.
//! - No handle keeps its store alive.

pub(crate) mod arrays;
pub(crate) mod config;
pub(crate) mod engine;
pub(crate) mod error;
pub(crate) mod extern_types;
pub(crate) mod externals;
pub(crate) mod func;
pub(crate) mod host_function;
pub(crate) mod instance;
mod instantiate;
pub(crate) mod interrupt;
pub(crate) mod linker;
pub(crate) mod module;
pub(crate) mod objects;
pub(crate) mod spawn;
pub(crate) mod stats;
pub(crate) mod store;
mod store_limits;
pub(crate) mod text_format;
pub(crate) mod values;
