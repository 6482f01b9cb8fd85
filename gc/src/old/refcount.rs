//! Coalescing deferred reference counting for old objects, concurrent with the mutators.
//!
//! A count covers only the references from old objects (Blackburn and McKinley 2003). Stacks, globals and the
//! embedder's handles are not counted, but read once in each epoch. The write barrier logs the first store to
//! each old field in an epoch.
//!
//! A pause empties the young generation and ends the epoch. One thread at a time then updates the counts
//! to their values at that moment, and frees the objects that had neither a count nor a root. No mutator
//! ever touches a count, so no update is an atomic read-modify-write.
//!
//! `generation.rs` decides when that happens, and `processor.rs` does the work.

mod count_table;
mod decrement_processor;
mod epoch;
mod generation;
mod metadata;
mod processor;
mod snapshot;
mod trial_deletion;
mod verifier;

pub(crate) use generation::RefCountOldGeneration;
