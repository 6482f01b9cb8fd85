//! Emits a workload as a module in the text format: the template, followed by the phase table that drives it.
//!
//! The template is the code that all workloads share. The table is the array `$phases`, not a Wasm table. Each
//! row has the parameters of one phase of the program, which `phase.rs` describes.

use super::generator::ThreadParameters;
use super::phase::{self, ContainerShape, ItemKind, ItemParameters, Phase, Stage, StorePattern};
use super::{MIB, Workload};
use std::fmt::Debug;
use stillpoint::Config;
use strum::VariantArray;

const TEMPLATE: &str = include_str!("template.wat");

fn format_i32_const(value: impl Into<u64>) -> String {
    format!("(i32.const {})", value.into())
}

fn format_variant_reference(variant: impl Debug) -> String {
    format!("(global.get ${variant:?})")
}

fn format_global(name: &str, value: u64) -> String {
    format!("  (global ${name} i32 {})\n", format_i32_const(value))
}

/// Defines a global for each variant of `T`. The template and the table refer to it by the variant's name.
fn format_variant_globals<T: VariantArray + Debug>() -> String {
    T::VARIANTS
        .iter()
        .zip(0..)
        .map(|(variant, value)| format_global(&format!("{variant:?}"), value))
        .collect()
}

// In the next three functions, the operands are in the field order of the template's struct types.

fn format_item(item: ItemParameters) -> String {
    format!(
        "(struct.new $item {} {} {})",
        format_variant_reference(item.kind),
        format_i32_const(item.length),
        format_i32_const(item.length_growth)
    )
}

fn format_stage(stage: Stage) -> String {
    let lines = [
        format!(
            "(struct.new $stage {} {}",
            format_i32_const(stage.step_count),
            format_i32_const(stage.survivor_count)
        ),
        format_item(stage.survivor),
        format_item(stage.garbage),
        format!(
            "{} {} {})",
            format_variant_reference(stage.store_pattern),
            format_i32_const(stage.stores_per_step),
            format_i32_const(stage.bulk_store_length)
        ),
    ];
    lines.join("\n        ")
}

fn format_phase_row(phase: &Phase) -> String {
    let stack = phase.stack;
    let trailing_operands =
        [stack.depth, stack.is_gradual.into(), stack.exits_by_exception.into(), phase.retention_period];
    let lines = [
        format!(
            "(struct.new $phase {} {} {}",
            format_variant_reference(phase.shape),
            format_i32_const(phase.get_capacity()),
            format_i32_const(phase.store_array_length)
        ),
        format_stage(phase.fill_stage),
        format_stage(phase.work_stage),
        trailing_operands.map(format_i32_const).join(" "),
    ];
    format!("\n    ;; {phase}\n    {})", lines.join("\n      "))
}

impl Workload {
    /// Formats the leading comment, which describes the workload and gives the command that runs it.
    fn format_header_comment(&self) -> String {
        let stack_size = self.get_required_stack_size();
        let stack_option = if stack_size > Config::default().stack_size {
            format!(" --stack {}M", stack_size as u64 / MIB)
        } else {
            String::new()
        };
        [
            format!(";; Seed {} at scale {}: {}\n", self.seed, self.scale, self.describe()),
            format!(";;\n;;     stillpoint run{stack_option} --invoke main {}.wat\n;;\n", self.get_name()),
            format!(
                ";; prints the checksum, {}, and the longest gap in nanoseconds.\n",
                self.compute_checksum()
            ),
        ]
        .concat()
    }

    /// Returns the module in the text format. Its export `main` returns the checksum, and the longest gap
    /// between two consecutive clock reads in nanoseconds.
    pub fn to_wat(&self) -> String {
        let ThreadParameters { busy_count, blocked_count, blocked_stack_depth } = self.threads;
        let rows: Vec<_> = self.iter_all_phases().map(|phase| format_phase_row(&phase)).collect();
        [
            self.format_header_comment(),
            format!("(module\n{TEMPLATE}\n  ;; ---- The table\n\n"),
            format_variant_globals::<ItemKind>(),
            format_variant_globals::<ContainerShape>(),
            format_variant_globals::<StorePattern>(),
            format!("  (global $seed i64 (i64.const {}))\n", self.seed),
            format_global("busy_threads", busy_count),
            format_global("blocked_threads", blocked_count),
            format_global("blocked_depth", blocked_stack_depth),
            format_global("warm_up_count", phase::create_warm_up_phases().len() as u64),
            format!(
                "  (global $phases (ref $phases) (array.new_fixed $phases {}{})))\n",
                rows.len(),
                rows.concat()
            ),
        ]
        .concat()
    }
}
