//! The optimizing compiler: from bytecode, through a typed SSA IR and Cranelift, to machine code.
//!
//! ```text
//! ir               a typed SSA graph, with its control-flow analyses
//! translate        one function's bytecode -> a graph
//! osr              transfers a running loop between tiers (on-stack replacement)
//! constant_fields  finds the fields that are constant for a class
//! passes           inlines calls, and eliminates checks, loads and allocations
//! lower            inserts polls, barriers and roots, and emits Cranelift's IR
//! backend          runs Cranelift, and patches the polls -> an artifact
//! pipeline         runs these steps for one compilation unit
//! ```

pub(crate) mod backend;
mod constant_fields;
mod ir;
pub(crate) mod lower;
mod osr;
mod passes;
mod pipeline;
mod translate;

pub(crate) use pipeline::{OptimizerCache, OptimizerPipeline};
