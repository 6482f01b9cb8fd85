//! `stillpoint workloads`: runs generated programs, and checks their pauses and memory use against bounds.
//!
//! A *workload* is a program that is generated from a seed. The *bounds* are the limits on its metrics that
//! the default collectors are expected to meet. Each run is a child process.

use crate::console;
use crate::failure::{CommandError, EXIT_FAILURE};
use crate::files::{self, FileRegistry, OutputDestination, create_directory};
use crate::raw_engine_args::RawEngineArgs;
use crate::signals;
use anyhow::Context;
use clap::{Args, value_parser};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;
use stillpoint_bench::bounds_check::BoundsCheckPlan;
use stillpoint_bench::workload::Workload;

#[derive(Args)]
pub struct WorkloadsOptions {
    /// The workloads to run: one seed, or those from FROM up to but not including TO
    #[arg(long, value_name = "FROM..TO", default_value = "0..30", value_parser = parse_seed_range)]
    seeds: Range<u64>,
    /// Multiply live data, stack depth, array length and work by this
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = parse_scale)]
    scale: f64,
    /// Runs of each workload; each metric is the median over them
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    runs: u16,
    /// Abort a workload when one run takes this long
    #[arg(long, value_name = "TIME", default_value = "5min", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Write every workload's metrics as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write each program to DIR, for `stillpoint run --invoke main DIR/workload-SEED.wat`
    #[arg(long, value_name = "DIR", value_parser = files::create_directory_parser())]
    emit: Option<PathBuf>,
    #[command(flatten)]
    engine: RawEngineArgs,
}

fn parse_seed(text: &str) -> anyhow::Result<u64> {
    text.parse().ok().with_context(|| format!("`{text}` is not a seed"))
}

/// Parses a single seed, or the half-open range `FROM..TO`.
fn parse_seed_range(text: &str) -> anyhow::Result<Range<u64>> {
    let Some((start_text, end_text)) = text.split_once("..") else {
        let seed = parse_seed(text)?;
        let end = seed.checked_add(1).context("the seed is too large")?;
        return Ok(seed..end);
    };
    let range = parse_seed(start_text)?..parse_seed(end_text)?;
    anyhow::ensure!(!range.is_empty(), "the range is empty, since it stops before TO");
    Ok(range)
}

fn parse_scale(text: &str) -> anyhow::Result<f64> {
    let scale = text.parse()?;
    let range = Workload::SCALE_RANGE;
    anyhow::ensure!(range.contains(&scale), "the scale must be from {} to {}", range.start(), range.end());
    Ok(scale)
}

fn write_workload_files(
    plan: &BoundsCheckPlan,
    output_directory: &Path,
    registry: &mut FileRegistry,
) -> Result<(), CommandError> {
    for workload in plan.generate_workloads() {
        let path = output_directory.join(workload.get_name()).with_extension("wat");
        let file = registry.add_derived_output(&path)?.open_report()?;
        file.write_text(&workload.to_wat())?;
    }
    Ok(())
}

pub fn run_command(options: WorkloadsOptions) -> Result<(), CommandError> {
    let config = options.engine.parsed.to_config();
    config.validate()?;
    let plan = BoundsCheckPlan {
        executable: std::env::current_exe()?,
        seeds: options.seeds,
        scale: options.scale,
        configuration: options.engine.configuration,
        pause_goal: config.heap.pause_goal,
        run_count: options.runs.into(),
        timeout: options.timeout,
    };
    // The directory is created first, since the path of `--json` may be inside it.
    if let Some(output_directory) = &options.emit {
        create_directory(output_directory)?;
    }
    let mut registry = FileRegistry::default();
    let json_destination = registry.add_output("--json", options.json.as_deref())?;
    let json_file = json_destination.map(OutputDestination::open_report).transpose()?;
    if let Some(output_directory) = &options.emit {
        write_workload_files(&plan, output_directory, &mut registry)?;
    }

    let report = signals::run_with_deferred_signals(|cancel_flag| plan.run_workloads(cancel_flag))??;
    // The file is written first, so that a closed standard output does not lose it.
    let json_result = json_file.map_or(Ok(()), |file| file.write_text(&report.to_json()));
    console::stdout().write_all(report.to_string().as_bytes())?;
    json_result?;
    match report.describe_failure() {
        Some(message) => Err(CommandError::new(EXIT_FAILURE, message)),
        None => Ok(()),
    }
}
