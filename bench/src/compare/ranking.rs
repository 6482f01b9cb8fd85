//! Compares the configurations with each other, always at equal heap limits.
//!
//! A *report* has the results of one program at one heap limit. A configuration *finished* a report if it has
//! measurements there. Configurations are identified by their index in [`ProgramReport::entries`].
//!
//! A heap point is a heap limit, expressed as a multiple of each program's minimum heap.

use super::breakdown::{RoundTimes, TimeBreakdown};
use super::report::{
    HeapPoint, MetricRatios, PairwiseComparison, ProgramReport, Ranking, WorkloadCharacteristics,
};
use crate::runner::configuration::Configuration;
use crate::statistics::{RatioEstimate, compute_geometric_mean};
use stillpoint::Mode;

/// With fewer programs, one of them nearly always dominates, so none is reported.
const MIN_PROGRAMS_FOR_DOMINANCE: usize = 3;
/// A program is dominant if excluding it reduces the logarithm of the overall time ratio to less than this
/// fraction of its value.
const MAX_RESIDUAL_FRACTION: f64 = 0.5;

/// A selection of reports, in which those of the same program are adjacent.
type ProgramReports<'a> = [&'a ProgramReport];

/// Splits `reports` into one slice for each program.
fn group_by_program<'a, 'b>(reports: &'a ProgramReports<'b>) -> Vec<&'a ProgramReports<'b>> {
    reports.chunk_by(|left, right| left.program == right.program).collect()
}

/// Returns the reports that have measurements for all of `configuration_indices`.
fn filter_finished<'a>(
    reports: &ProgramReports<'a>,
    configuration_indices: &[usize],
) -> Vec<&'a ProgramReport> {
    reports
        .iter()
        .copied()
        .filter(|report| configuration_indices.iter().all(|&index| report.get_measurements(index).is_some()))
        .collect()
}

/// Estimates the ratios of one configuration to a reference, over the reports that both finished.
fn compute_ratios(reports: &ProgramReports, index: usize, reference_index: usize) -> Option<MetricRatios> {
    let pairs: Vec<_> = reports
        .iter()
        .filter_map(|report| report.get_measurements(index).zip(report.get_measurements(reference_index)))
        .collect();
    MetricRatios::from_pairs(&pairs, RatioEstimate::from_paired_samples)
}

/// Returns the program that causes most of `overall_ratio`, if any, and the time ratio without it.
fn find_dominant_program(
    programs: &[&ProgramReports],
    index: usize,
    reference_index: usize,
    overall_ratio: f64,
) -> Option<(String, f64)> {
    if programs.len() < MIN_PROGRAMS_FOR_DOMINANCE {
        return None;
    }
    let exclude_program = |excluded_index: usize| {
        let mut other_programs = programs.to_vec();
        let excluded_reports = other_programs.remove(excluded_index);
        let ratios = compute_ratios(&other_programs.concat(), index, reference_index)?;
        Some((excluded_reports[0].program.clone(), ratios.time.ratio))
    };
    let compute_residual = |ratio: f64| ratio.ln() / overall_ratio.ln();
    let (name, ratio) = (0..programs.len())
        .filter_map(exclude_program)
        .min_by(|(_, left), (_, right)| compute_residual(*left).total_cmp(&compute_residual(*right)))?;
    (compute_residual(ratio) < MAX_RESIDUAL_FRACTION).then_some((name, ratio))
}

/// Compares one configuration with a reference. Returns `None` if they are the same configuration, or if
/// there is no report that both finished.
fn compare_configurations(
    characteristics: &[WorkloadCharacteristics],
    reports: &ProgramReports,
    index: usize,
    reference_index: usize,
) -> Option<PairwiseComparison> {
    if index == reference_index {
        return None;
    }
    let common_reports = filter_finished(reports, &[index, reference_index]);
    let ratios = compute_ratios(&common_reports, index, reference_index)?;
    let entries = &common_reports[0].entries;
    let programs = group_by_program(&common_reports);
    let is_included =
        |program: &&WorkloadCharacteristics| reports.iter().any(|report| report.program == program.program);
    let minimum_heap_ratios = characteristics.iter().filter(is_included).filter_map(|program| {
        let minimum_bytes = program.get_configuration_minimum(index)?;
        let reference_minimum_bytes = program.get_configuration_minimum(reference_index)?;
        Some(minimum_bytes as f64 / reference_minimum_bytes as f64)
    });
    Some(PairwiseComparison {
        configuration: entries[index].configuration.clone(),
        reference: entries[reference_index].configuration.clone(),
        program_count: programs.len(),
        ratios,
        minimum_heap_ratio: compute_geometric_mean(minimum_heap_ratios),
        dominant_program: find_dominant_program(&programs, index, reference_index, ratios.time.ratio),
    })
}

/// Decomposes the time ratio of `conservative` to the configuration at `precise_index`. Returns `None` unless
/// that is the first `precise` configuration with its options, and `precise-nonmoving` and `conservative` are
/// present with the same options.
fn compute_breakdown(
    configurations: &[Configuration],
    reports: &ProgramReports,
    precise_index: usize,
) -> Option<TimeBreakdown> {
    let precise = &configurations[precise_index];
    let find_variant =
        |mode| configurations.iter().position(|other| other.is_same_except_mode(precise, mode));
    if find_variant(Mode::Precise) != Some(precise_index) {
        return None;
    }
    let control_index = find_variant(Mode::PreciseNonmoving)?;
    let conservative_index = find_variant(Mode::Conservative)?;
    let times = reports.iter().filter_map(|report| {
        let get_times = |index| RoundTimes::from_measurements(report.get_measurements(index)?);
        Some([get_times(precise_index)?, get_times(control_index)?, get_times(conservative_index)?])
    });
    let labels =
        [precise_index, control_index, conservative_index].map(|index| configurations[index].label.clone());
    TimeBreakdown::from_times(labels, &Vec::from_iter(times))
}

fn compute_breakdowns(configurations: &[Configuration], reports: &ProgramReports) -> Vec<TimeBreakdown> {
    (0..configurations.len()).filter_map(|index| compute_breakdown(configurations, reports, index)).collect()
}

/// Returns the indices of the configurations that finished the most reports. Only these can be the winner,
/// or the baseline against which the others are compared.
fn select_candidates(reports: &ProgramReports, configuration_count: usize) -> Vec<usize> {
    let finished_counts: Vec<_> =
        (0..configuration_count).map(|index| filter_finished(reports, &[index]).len()).collect();
    let max_count = finished_counts.iter().copied().max().unwrap_or(0);
    (0..configuration_count).filter(|&index| finished_counts[index] == max_count).collect()
}

/// Compares the second fastest of `candidate_indices` with the fastest.
fn compare_fastest_two(
    characteristics: &[WorkloadCharacteristics],
    reports: &ProgramReports,
    candidate_indices: &[usize],
) -> Option<PairwiseComparison> {
    let common_reports = filter_finished(reports, candidate_indices);
    let mut relative_times = Vec::new();
    for &index in candidate_indices {
        if let Some(ratios) = compute_ratios(&common_reports, index, candidate_indices[0]) {
            relative_times.push((index, ratios.time.ratio));
        }
    }
    relative_times.sort_by(|(_, left), (_, right)| left.total_cmp(right));
    let [(fastest_index, _), (second_index, _), ..] = relative_times[..] else { return None };
    compare_configurations(characteristics, reports, second_index, fastest_index)
}

fn get_mean_wall_seconds(report: &ProgramReport, configuration_index: usize) -> Option<f64> {
    Some(report.get_measurements(configuration_index)?.wall_s.mean)
}

/// The reports of one program in each limited heap, and its best mean time in any of them.
struct HeapSweep<'a> {
    reports: &'a ProgramReports<'a>,
    best_wall_s: f64,
}

impl<'a> HeapSweep<'a> {
    /// Returns `None` if no configuration finished the program.
    fn new(reports: &'a ProgramReports<'a>, configuration_count: usize) -> Option<Self> {
        let times_s = reports.iter().flat_map(|report| {
            (0..configuration_count).filter_map(|index| get_mean_wall_seconds(report, index))
        });
        Some(Self { reports, best_wall_s: times_s.reduce(f64::min)? })
    }
}

/// Returns the geometric mean of one configuration's times in one heap, relative to each program's best.
/// Returns `None` unless the configuration finished every program.
fn compute_normalized_time(
    sweeps: &[HeapSweep],
    heap_index: usize,
    configuration_index: usize,
) -> Option<f64> {
    let mut normalized_times = Vec::new();
    for sweep in sweeps {
        let wall_s = get_mean_wall_seconds(sweep.reports[heap_index], configuration_index)?;
        normalized_times.push(wall_s / sweep.best_wall_s);
    }
    compute_geometric_mean(normalized_times)
}

/// Computes time as a function of heap size, which can outweigh every other effect. The result is empty
/// unless there are several limited heaps.
fn compute_heap_points(
    reports: &ProgramReports,
    configuration_count: usize,
    compare_with_baseline: impl Fn(&ProgramReports) -> Vec<PairwiseComparison>,
) -> Vec<HeapPoint> {
    let limited_reports: Vec<_> = reports.iter().copied().filter(|report| report.heap.is_some()).collect();
    let sweeps: Vec<_> = group_by_program(&limited_reports)
        .into_iter()
        .filter_map(|program_reports| HeapSweep::new(program_reports, configuration_count))
        .collect();
    let heap_count = sweeps.first().map_or(0, |sweep| sweep.reports.len());
    if heap_count < 2 {
        return Vec::new();
    }
    let compute_point = |heap_index: usize| {
        let heap_reports: Vec<_> = sweeps.iter().map(|sweep| sweep.reports[heap_index]).collect();
        let normalized_times = (0..configuration_count)
            .map(|index| compute_normalized_time(&sweeps, heap_index, index))
            .collect();
        let multiple = heap_reports[0].heap?.multiple;
        Some(HeapPoint { multiple, normalized_times, overall: compare_with_baseline(&heap_reports) })
    };
    (0..heap_count).filter_map(compute_point).collect()
}

/// Tests all ratios of `ranking` and `programs` for significance, with a correction for multiple comparisons.
fn mark_significant_ratios(ranking: &mut Ranking, programs: &mut [ProgramReport], was_host_busy: bool) {
    let heap_comparisons = ranking.heap_points.iter_mut().flat_map(|point| &mut point.overall);
    let comparisons = ranking.overall.iter_mut().chain(&mut ranking.fastest_two).chain(heap_comparisons);
    let mut metric_ratios: Vec<_> = comparisons.map(|comparison| &mut comparison.ratios).collect();
    let mut breakdown_ratios: Vec<_> =
        ranking.breakdowns.iter_mut().flat_map(TimeBreakdown::get_ratios_mut).collect();
    for program in programs {
        metric_ratios.extend(program.entries.iter_mut().filter_map(|entry| entry.versus_baseline.as_mut()));
        breakdown_ratios.extend(program.breakdowns.iter_mut().flat_map(TimeBreakdown::get_ratios_mut));
    }
    MetricRatios::mark_significant(metric_ratios.into_iter(), breakdown_ratios, was_host_busy);
}

/// Computes the overall ranking, fills in the ratios and breakdowns of each of `programs`, and tests all of
/// them for significance. `configurations` excludes the peers, and must not be empty.
pub fn rank_configurations(
    configurations: &[Configuration],
    characteristics: &[WorkloadCharacteristics],
    programs: &mut [ProgramReport],
    was_host_busy: bool,
) -> Ranking {
    debug_assert!(!configurations.is_empty());
    let reports: Vec<_> = programs.iter().filter(|program| !program.is_set_apart).collect();
    let candidate_indices = select_candidates(&reports, configurations.len());
    let baseline_index = candidate_indices[0];
    // Unlike `configurations`, the entries include the peers.
    let max_entry_count = reports.iter().map(|report| report.entries.len()).max().unwrap_or(0);
    let compare_with_baseline = |reports: &ProgramReports| {
        (0..max_entry_count)
            .filter_map(|index| compare_configurations(characteristics, reports, index, baseline_index))
            .collect()
    };
    let mut ranking = Ranking {
        baseline: configurations[baseline_index].label.clone(),
        overall: compare_with_baseline(&reports),
        fastest_two: compare_fastest_two(characteristics, &reports, &candidate_indices),
        breakdowns: compute_breakdowns(configurations, &reports),
        heap_points: compute_heap_points(&reports, configurations.len(), compare_with_baseline),
    };

    for program in programs.iter_mut() {
        program.breakdowns = compute_breakdowns(configurations, &[program]);
        for index in (0..program.entries.len()).filter(|&index| index != baseline_index) {
            program.entries[index].versus_baseline = compute_ratios(&[program], index, baseline_index);
        }
    }
    mark_significant_ratios(&mut ranking, programs, was_host_busy);
    ranking
}
