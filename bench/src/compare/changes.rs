//! Compares one experiment's results with earlier ones. The runs of the two were not interleaved, so their
//! samples are unpaired.

use super::measurements::Measurements;
use super::report::{ComparisonReport, MetricRatios, ProgramReport, ResultChanges, WorkloadCharacteristics};
use crate::results::{BuildInfo, ConfigurationInfo};
use crate::statistics::RatioEstimate;
use stillpoint_report::units::{format_bytes, format_count};

/// Returns the report in `earlier` that has the same program and heap size as `program`.
fn find_counterpart<'a>(earlier: &'a ComparisonReport, program: &ProgramReport) -> Option<&'a ProgramReport> {
    earlier.programs.iter().find(|candidate| {
        candidate.program == program.program && candidate.get_heap_bytes() == program.get_heap_bytes()
    })
}

fn find_measurements<'a>(program: &'a ProgramReport, label: &str) -> Option<&'a Measurements> {
    program.find_entry(label)?.get_measurements()
}

fn compute_unpaired_ratios(pairs: &[(&Measurements, &Measurements)]) -> Option<MetricRatios> {
    MetricRatios::from_pairs(pairs, RatioEstimate::from_unpaired_samples)
}

fn format_build(build: &BuildInfo) -> String {
    format!("{} ({:.8})", build.version, build.executable_sha256)
}

fn format_host(build: &BuildInfo) -> String {
    let host = &build.host;
    format!("{} of {} on Linux {}", format_count(host.core_count, "core"), host.processor, host.kernel)
}

fn format_command_line(configuration: &ConfigurationInfo) -> String {
    format!("`{} {}`", configuration.engine, configuration.options.join(" "))
}

fn format_minimum_heap(characteristics: &WorkloadCharacteristics) -> String {
    characteristics.minimum_heap_bytes.map_or("unknown".to_owned(), |bytes| format_bytes(bytes as f64))
}

/// Returns one sentence for each difference in build, host, options, module, invocation or heap.
fn describe_setup_differences(current: &ComparisonReport, earlier: &ComparisonReport) -> Vec<String> {
    let mut sentences = Vec::new();
    let mut compare_values = |subject: &str, [current_value, earlier_value]: [String; 2]| {
        if current_value != earlier_value {
            sentences.push(format!("{subject} is {current_value}, and was {earlier_value}."));
        }
    };
    let reports = [current, earlier];
    let builds = reports.map(|report| report.builds.last());
    compare_values("The build", builds.map(|build| build.map_or_default(format_build)));
    compare_values("The machine", builds.map(|build| build.map_or_default(format_host)));
    compare_values("The number of iterations", reports.map(|report| report.iteration_count.to_string()));

    for configuration in &current.configurations {
        let label = &configuration.label;
        for earlier_configuration in
            earlier.configurations.iter().filter(|candidate| candidate.label == *label)
        {
            compare_values(label, [configuration, earlier_configuration].map(format_command_line));
        }
    }
    for program in &current.characteristics {
        let name = &program.program;
        for earlier_program in earlier.characteristics.iter().filter(|candidate| candidate.program == *name) {
            let versions = [program, earlier_program];
            let hashes = versions.map(|version| format!("{:.8}", version.module_sha256));
            let invocations = versions.map(|version| format!("`{}`", version.description));
            compare_values(&format!("The module of {name}"), hashes);
            compare_values(&format!("The call of {name}"), invocations);
            compare_values(&format!("The minimum heap of {name}"), versions.map(format_minimum_heap));
        }
    }
    sentences.extend(describe_unmatched_programs(current, earlier));
    if earlier.was_host_busy() {
        sentences.push("The machine was busy during the other results' runs, so no change in time counts as significant.".to_owned());
    }
    sentences
}

fn describe_unmatched_programs(current: &ComparisonReport, earlier: &ComparisonReport) -> Option<String> {
    let unmatched = current.programs.iter().filter(|program| find_counterpart(earlier, program).is_none());
    let names = unmatched.map(|program| program.display_name.as_str()).collect::<Vec<_>>().join(", ");
    if names.is_empty() {
        return None;
    }
    Some(format!(
        "The other results have no run of {names} at the same heap size. Run `compare --against` to reuse their heap sizes."
    ))
}

impl ComparisonReport {
    /// Adds the changes relative to `earlier`, which the report refers to as `earlier_name`.
    pub fn with_changes_since(mut self, earlier: &Self, earlier_name: &str) -> Self {
        let mut overall = Vec::new();
        for ConfigurationInfo { label, .. } in &self.configurations {
            let pairs = self.iter_averaged_programs().filter_map(|program| {
                let counterpart = find_counterpart(earlier, program)?;
                Some((find_measurements(program, label)?, find_measurements(counterpart, label)?))
            });
            if let Some(ratios) = compute_unpaired_ratios(&Vec::from_iter(pairs)) {
                overall.push((label.clone(), ratios));
            }
        }
        for program in &mut self.programs {
            let Some(counterpart) = find_counterpart(earlier, program) else { continue };
            for entry in &mut program.entries {
                let pair = entry.get_measurements().zip(find_measurements(counterpart, &entry.configuration));
                entry.change = compute_unpaired_ratios(pair.as_slice());
            }
        }

        let was_host_busy = self.was_host_busy() || earlier.was_host_busy();
        let overall_ratios = overall.iter_mut().map(|(_, ratios)| ratios);
        let entries = self.programs.iter_mut().flat_map(|program| &mut program.entries);
        let entry_ratios = entries.filter_map(|entry| entry.change.as_mut());
        let additional_time_ratios = Vec::new();
        MetricRatios::mark_significant(
            overall_ratios.chain(entry_ratios),
            additional_time_ratios,
            was_host_busy,
        );

        let setup_differences = describe_setup_differences(&self, earlier);
        self.changes =
            Some(ResultChanges { earlier_name: earlier_name.to_owned(), setup_differences, overall });
        self
    }
}
