//! HotSpot's unified log, as `-Xlog:gc*,safepoint` writes it.
//!
//! Log viewers recognize only HotSpot's collectors, so the log uses the terms of the most similar one, CMS.
//! The log parser GCToolKit accepts a collection only if it has a `gc,start` line, a `gc` line and a `gc,cpu`
//! line. A safepoint has two lines: the JDK 17 form, which names the cause, and the JDK 11 form, which
//! viewers parse.
//!
//! `CollectionKind::Old` is a scheduled stop-the-world collection of the whole
//! heap. `CollectionKind::Full` is one that was requested, or forced by memory exhaustion.

use super::marking_cycle::MarkingCycle;
use super::{EventFormat, get_end_ns};
use std::fmt::Arguments;
use std::io::{self, Write};
use std::ops::Range;
use stillpoint::Config;
use stillpoint::events::{Collection, CollectionKind, CpuTime, Event, EventPayload, Safepoint};

/// The categories of events that are logged.
#[derive(Clone, Copy, Debug)]
pub struct LogTags {
    /// Collections, marking cycles and assists.
    pub gc: bool,
    /// Stop-the-world safepoints.
    pub safepoint: bool,
}

/// The [`EventFormat`] of a HotSpot log.
pub struct HotSpotLog {
    tags: LogTags,
    engine_description: String,
    next_gc_id: u64,
    /// The ID that the initial mark, the concurrent marking and the remark of the latest cycle share.
    cycle_gc_id: u64,
    marking_cycle: MarkingCycle,
    last_safepoint_end_ns: u64,
}

fn to_seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

fn write_line(writer: &mut dyn Write, time_ns: u64, tags: &str, message: Arguments) -> io::Result<()> {
    writeln!(writer, "[{:.3}s][info][{tags:<9}] {message}", to_seconds(time_ns))
}

/// Writes the `gc` and `gc,cpu` lines that end a pause or a concurrent marking. CPU times have six decimals,
/// since the two decimals that HotSpot writes would round nearly all of them to zero.
fn write_phase_summary(
    writer: &mut dyn Write,
    gc_id: u64,
    time: Range<u64>,
    cpu_time: CpuTime,
    description: Arguments,
) -> io::Result<()> {
    let user_s = to_seconds(cpu_time.total_ns - cpu_time.system_ns);
    let system_s = to_seconds(cpu_time.system_ns);
    let real_s = to_seconds(time.end - time.start);
    write_line(writer, time.end, "gc", format_args!("GC({gc_id}) {description} {:.3}ms", real_s * 1e3))?;
    let message = format_args!("GC({gc_id}) User={user_s:.6}s Sys={system_s:.6}s Real={real_s:.6}s");
    write_line(writer, time.end, "gc,cpu", message)
}

/// Formats the version, and the collector options of `config` as a command line.
fn format_engine_description(config: &Config) -> String {
    let version = env!("CARGO_PKG_VERSION");
    let heap = config.heap.get_effective_config();
    let mut description = format!(
        "Stillpoint {version} --gc {} --marking {} --poll {} --barrier {} --scan-heap {}",
        heap.mode, heap.marking, config.poll, heap.barrier, heap.scan_heap
    );
    if let Some(interval) = config.switch_every {
        description += &format!(" --switch-every {interval:?}");
    }
    description
}

impl HotSpotLog {
    /// Creates a log of the events that `tags` selects, for an engine with the options `config`.
    pub fn new(tags: LogTags, config: &Config) -> Self {
        Self {
            tags,
            engine_description: format_engine_description(config),
            next_gc_id: 0,
            cycle_gc_id: 0,
            marking_cycle: MarkingCycle::default(),
            last_safepoint_end_ns: 0,
        }
    }

    fn write_collection(
        &mut self,
        writer: &mut dyn Write,
        event: &Event,
        collection: &Collection,
    ) -> io::Result<()> {
        let name = match collection.kind {
            CollectionKind::Young => "Pause Young (Allocation Failure)",
            CollectionKind::InitialMark => "Pause Initial Mark",
            CollectionKind::Remark => "Pause Remark",
            CollectionKind::Old => "Pause Full (Ergonomics)",
            CollectionKind::Full => "Pause Full (Allocation Failure)",
        };
        let gc_id =
            if collection.kind == CollectionKind::Remark { self.cycle_gc_id } else { self.next_gc_id };
        self.next_gc_id = self.next_gc_id.max(gc_id + 1);
        // HotSpot rounds to megabytes, which is too coarse for a small heap.
        let [before_kib, after_kib, footprint_kib] =
            [collection.used_before, collection.used_after, collection.footprint].map(|bytes| bytes >> 10);
        let end_ns = get_end_ns(event);
        let raised_goal = collection.raised_goal_ns.map_or_else(String::new, |goal_ns| {
            format!(", pause goal raised to {}ms for throughput", goal_ns as f64 / 1e6)
        });
        let reason = collection.reason;
        write_line(
            writer,
            event.start_ns,
            "gc,ergo",
            format_args!("GC({gc_id}) Reason: {reason}{raised_goal}"),
        )?;
        write_line(writer, event.start_ns, "gc,start", format_args!("GC({gc_id}) {name}"))?;
        let description = format_args!("{name} {before_kib}K->{after_kib}K({footprint_kib}K)");
        write_phase_summary(writer, gc_id, event.start_ns..end_ns, collection.cpu, description)?;
        if collection.kind == CollectionKind::InitialMark {
            self.cycle_gc_id = gc_id;
            write_line(writer, end_ns, "gc", format_args!("GC({gc_id}) Concurrent Mark"))?;
        }
        Ok(())
    }

    fn write_marking_end(
        &self,
        writer: &mut dyn Write,
        time: Range<u64>,
        cpu_time: CpuTime,
    ) -> io::Result<()> {
        write_phase_summary(writer, self.cycle_gc_id, time, cpu_time, format_args!("Concurrent Mark"))
    }

    fn write_assist(&self, writer: &mut dyn Write, event: &Event) -> io::Result<()> {
        let duration_ms = event.duration_ns as f64 / 1e6;
        let message = format_args!("GC({}) Marking assist {duration_ms:.3}ms", self.cycle_gc_id);
        write_line(writer, get_end_ns(event), "gc,assist", message)
    }

    fn write_safepoint(
        &mut self,
        writer: &mut dyn Write,
        event: &Event,
        safepoint: &Safepoint,
    ) -> io::Result<()> {
        let end_ns = get_end_ns(event);
        let since_last_ns = event.start_ns.saturating_sub(self.last_safepoint_end_ns);
        self.last_safepoint_end_ns = end_ns;
        let time_to_safepoint_ns = safepoint.arming_ns + safepoint.waiting_ns;
        let at_safepoint_ns = safepoint.stopped_ns + safepoint.resuming_ns;
        let jdk17_message = format_args!(
            "Safepoint \"{}\", Time since last: {since_last_ns} ns, Reaching safepoint: {time_to_safepoint_ns} ns, \
             At safepoint: {at_safepoint_ns} ns, Total: {} ns",
            safepoint.cause, event.duration_ns
        );
        write_line(writer, end_ns, "safepoint", jdk17_message)?;

        let total_s = to_seconds(event.duration_ns);
        let time_to_safepoint_s = to_seconds(time_to_safepoint_ns);
        let jdk11_message = format_args!(
            "Total time for which application threads were stopped: {total_s:.7} seconds, \
             Stopping threads took: {time_to_safepoint_s:.7} seconds"
        );
        write_line(writer, end_ns, "safepoint", jdk11_message)
    }
}

impl EventFormat for HotSpotLog {
    fn write_header(&mut self, writer: &mut dyn Write) -> io::Result<()> {
        if self.tags.gc {
            write_line(writer, 0, "gc", format_args!("Using Concurrent Mark Sweep"))?;
        }
        write_line(writer, 0, "arguments", format_args!("{}", self.engine_description))
    }

    fn write_event(&mut self, writer: &mut dyn Write, event: &Event) -> io::Result<()> {
        if self.tags.gc
            && let Some(marking_time) = self.marking_cycle.on_event(event)
        {
            let cpu_time =
                if let EventPayload::Marking { cpu, .. } = event.payload { cpu } else { CpuTime::default() };
            self.write_marking_end(writer, marking_time, cpu_time)?;
        }
        match &event.payload {
            EventPayload::Safepoint(safepoint) if self.tags.safepoint => {
                self.write_safepoint(writer, event, safepoint)
            }
            EventPayload::Collection(collection) if self.tags.gc => {
                self.write_collection(writer, event, collection)
            }
            EventPayload::Switch { to: mode } if self.tags.gc => {
                write_line(writer, get_end_ns(event), "gc,mode", format_args!("Switched to {mode}"))
            }
            EventPayload::Assist if self.tags.gc => self.write_assist(writer, event),
            // A pause of exactly one safepoint or assist has already had its line.
            EventPayload::Pause { wait_count: wait_count @ (0 | 2..), .. } if self.tags.gc => {
                let duration_ms = event.duration_ns as f64 / 1e6;
                let message =
                    format_args!("Allocation Stall ({wait_count} safepoints and assists) {duration_ms:.3}ms");
                write_line(writer, get_end_ns(event), "gc,stall", message)
            }
            _ => Ok(()),
        }
    }

    /// Ends a marking cycle that is still in progress, because viewers omit a cycle's pauses until it ends.
    fn write_footer(&mut self, writer: &mut dyn Write, now_ns: u64) -> io::Result<()> {
        match self.marking_cycle.finish(now_ns) {
            Some(marking_time) => self.write_marking_end(writer, marking_time, CpuTime::default()),
            None => Ok(()),
        }
    }
}
