#![doc = include_str!("../README.md")]

// The crate documentation is for embedders, so the layers are listed here. Each uses only those before it.
//
//     sys                     signals, stacks, page protection and clocks
//     tiering                 a module's compiled code, the tiering policy, and the on-disk code cache
//     untrusted_text          decoding, escaping and truncation of text
//     diagnostics             backtraces and type statistics, as plain data
//     vm                      threads, safepoints, stacks, stores and instances
//     heap_inspection         heap walks, retainer paths, snapshots and exception payloads
//     profiler                CPU samples, allocation samples and periodic heap walks
//     api                     engines, modules, stores, linkers, functions, values and errors
//     profile, text, threads  public modules that only re-export
//     wasi, script            WASI preview 1, and the runner of specification scripts

mod sys;

mod tiering;

mod untrusted_text;

mod diagnostics;

mod vm;

mod heap_inspection;

mod profiler;

mod api;

pub mod profile;

pub mod text;

pub mod threads;

pub mod wasi;

pub mod script;

pub use api::arrays::Number;
pub use api::config::Config;
pub use api::engine::Engine;
pub use api::error::{Error, ErrorKind, Result};
pub use api::extern_types::{ExternType, GlobalType, Import, TableType};
pub use api::externals::{Extern, Global, Memory, Table, Tag};
pub use api::func::{Func, TypedFunc};
pub use api::host_function::{HostReturn, IntoFunc};
pub use api::instance::Instance;
pub use api::interrupt::InterruptHandle;
pub use api::linker::Linker;
pub use api::module::Module;
pub use api::objects::{ObjectKind, ObjectType, Ref};
pub use api::stats::Stats;
pub use api::store::{AsContextMut, Caller, Store};
pub use api::values::{Val, WasmList, WasmTy};
pub use diagnostics::{Backtrace, Frame, SourceLine, TypeSummary};
pub use heap_inspection::HeapSnapshot;
pub use stillpoint_gc::policy::constants::{DEFAULT_PAUSE_GOAL, RAISED_PAUSE_GOAL};
pub use stillpoint_gc::stats::{CollectionCounts, Latencies, Percentiles, WorkTotals};
pub use stillpoint_gc::{Barrier, Cycles, HeapConfig, HeapError, HeapScan, Marking, Mode, events, replay};
pub use stillpoint_jit::abi::Trap;
pub use stillpoint_jit::module::Limits;
pub use stillpoint_jit::types::{FuncType, HeapType, RefType, ValType};
pub use stillpoint_jit::{Listing, Optimization, PollKind, Tier};
