//! Builds a profile's tables: the types that are live at the peak, the allocation sites and the hot functions.
//! The *peak* is the profiler's heap walk that found the most live bytes.

use super::ProfileReport;
use crate::table::{Table, format_cell};
use crate::units::{format_bytes, format_percent, format_seconds};
use std::collections::{BTreeMap, BTreeSet};
use stillpoint::profile::{Estimate, Stack};
use stillpoint::text::escape_and_truncate;

/// The objects of one type that one instruction has allocated under one caller.
#[derive(Default)]
struct AllocationSite {
    /// The objects allocated during the whole run.
    allocated: Estimate,
    /// Those allocated before the peak.
    allocated_by_peak: Estimate,
    /// Those that were live at the peak.
    live: Estimate,
}

/// Allocation sites, keyed by the name of the allocated type and the formatted location.
type AllocationSites<'a> = BTreeMap<(&'a str, String), AllocationSite>;

#[derive(Default)]
struct FunctionTimes {
    /// The CPU time in the function's own code, by source line. The key is `None` for code without one.
    self_seconds_by_line: BTreeMap<Option<String>, f64>,
    /// The CPU time during which the function was on the stack.
    total_seconds: f64,
}

impl FunctionTimes {
    fn get_self_seconds(&self) -> f64 {
        self.self_seconds_by_line.values().sum()
    }

    /// Returns the source line with the most self time, if the function has self time and a source map.
    fn find_hottest_line(&self) -> Option<String> {
        let (line, _) = select_largest(&self.self_seconds_by_line, 1, |&(_, &seconds)| seconds).pop()?;
        line.clone()
    }
}

/// Returns up to `max_count` of the `items` whose weight is positive, in descending order of weight.
fn select_largest<T>(
    items: impl IntoIterator<Item = T>,
    max_count: usize,
    get_weight: impl Fn(&T) -> f64,
) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().filter(|item| get_weight(item) > 0.0).collect();
    items.sort_by(|left, right| get_weight(right).total_cmp(&get_weight(left)));
    items.truncate(max_count);
    items
}

/// Builds a table of the `sites` for which `get_estimate` returns the most bytes.
fn build_site_table(
    title: &'static str,
    note: &'static str,
    sites: &AllocationSites,
    max_rows: usize,
    get_estimate: fn(&AllocationSite) -> Estimate,
) -> Table {
    let mut table = Table::new(title, "type|objects|size|share|survival", note);
    let total_bytes: f64 = sites.values().map(|site| get_estimate(site).bytes).sum();
    for ((type_name, location), site) in select_largest(sites, max_rows, |(_, site)| get_estimate(site).bytes)
    {
        let Estimate { objects, bytes } = get_estimate(site);
        let survival_rate = site.live.bytes / site.allocated_by_peak.bytes.max(1.0);
        let cells = [
            format!("{objects:.0}"),
            format_bytes(bytes),
            format_percent(bytes / total_bytes),
            format_percent(survival_rate),
        ];
        table.push_row(&[&escape_and_truncate(type_name)], cells);
        table.row_notes.push(format!("in {location}"));
    }
    table
}

impl<'a> ProfileReport<'a> {
    fn build_heap_table(&self, max_rows: usize) -> Table {
        let note = "Retained is the size that freeing all objects of the type would reclaim. The path retains the \
                    largest share of those objects.";
        let mut table =
            Table::new("What fills the heap at its peak", "type|objects|size|share|retained", note);
        let total_bytes: u64 = self.peak_types.iter().map(|type_summary| type_summary.bytes).sum();
        for type_summary in self.peak_types.iter().take(max_rows) {
            let cells = [
                type_summary.objects.to_string(),
                format_bytes(type_summary.bytes as f64),
                format_percent(type_summary.bytes as f64 / total_bytes as f64),
                format_cell(type_summary.retained_bytes, |bytes| format_bytes(bytes as f64)),
            ];
            table.push_row(&[&escape_and_truncate(&type_summary.name)], cells);
            let retainer_path: Vec<_> = type_summary.path.iter().map(escape_and_truncate).collect();
            table.row_notes.push(format!("held by {}", retainer_path.join(" > ")));
        }
        table
    }

    /// Formats the innermost frame of `stack`, and its nearest caller in another function, preferably one
    /// that has a source line.
    fn format_site_location(&self, stack: &'a Stack) -> String {
        let Some(innermost_frame) = self.resolve_frames(&stack.frames).next() else { return String::new() };
        let iter_callers =
            || self.resolve_frames(&stack.frames).filter(|frame| frame.function != innermost_frame.function);
        // Library code has no source lines, so this finds the program's call into a library, which is more
        // informative than the calls within the library.
        match iter_callers().find(|frame| frame.source.is_some()).or_else(|| iter_callers().next()) {
            Some(caller) => format!("{innermost_frame}, under {caller}"),
            None => innermost_frame.to_string(),
        }
    }

    fn collect_allocation_sites(&self) -> AllocationSites<'a> {
        let mut sites = AllocationSites::new();
        for stack in self.profile.stacks.iter().filter(|stack| stack.allocated.bytes > 0.0) {
            // Only `struct.new*` and `array.new*` record a type name. Any other site counts as a throw.
            let type_name = stack.allocated_type_name.as_deref().unwrap_or("(exception)");
            let site = sites.entry((type_name, self.format_site_location(stack))).or_default();
            site.allocated += stack.allocated;
            site.allocated_by_peak += stack.allocated_by_peak;
            site.live += stack.live;
        }
        sites
    }

    fn build_function_table(&self, max_rows: usize) -> Table {
        let mut functions = BTreeMap::<&str, FunctionTimes>::new();
        let mut profile_seconds = 0.0;
        for stack in self.profile.stacks.iter().filter(|stack| !stack.time.is_zero()) {
            let Some(innermost_frame) = self.resolve_frames(&stack.frames).next() else { continue };
            let seconds = stack.time.as_secs_f64();
            let line = innermost_frame.source.as_ref().map(ToString::to_string);
            let innermost_times = functions.entry(&innermost_frame.function).or_default();
            *innermost_times.self_seconds_by_line.entry(line).or_default() += seconds;
            // A recursive function is counted once per stack.
            let names: BTreeSet<_> =
                self.resolve_frames(&stack.frames).map(|frame| frame.function.as_str()).collect();
            for name in names {
                functions.entry(name).or_default().total_seconds += seconds;
            }
            profile_seconds += seconds;
        }

        let note =
            "Inlined code counts as its own function. Names in brackets are the engine's or the host's work.";
        let mut table =
            Table::new("Hot functions", "function|own time|share|with callees|hottest line", note);
        for (name, times) in select_largest(functions, max_rows, |(_, times)| times.get_self_seconds()) {
            let self_seconds = times.get_self_seconds();
            let cells = [
                format_seconds(self_seconds),
                format_percent(self_seconds / profile_seconds),
                format_percent(times.total_seconds / profile_seconds),
                times.find_hottest_line().unwrap_or_default(),
            ];
            table.push_row(&[&escape_and_truncate(name)], cells);
        }
        table
    }

    /// Builds the tables of the live types, the sites of the live objects, the hot functions and all allocation sites.
    pub(super) fn build_tables(&self, max_rows: usize) -> [Table; 4] {
        let sites = self.collect_allocation_sites();
        let live_site_table = build_site_table(
            "Where those objects were allocated",
            "From samples. Survival is the share of what a site had allocated by the peak that was still live.",
            &sites,
            max_rows,
            |site| site.live,
        );
        let all_site_table = build_site_table(
            "Where most is allocated",
            "From samples, over the whole run.",
            &sites,
            max_rows,
            |site| site.allocated,
        );
        // A row of the function table takes one line, and a row of any other table takes two.
        let function_table = self.build_function_table(max_rows.saturating_mul(2));
        [self.build_heap_table(max_rows), live_site_table, function_table, all_site_table]
    }
}
