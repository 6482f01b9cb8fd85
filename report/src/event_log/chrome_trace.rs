//! Chrome's JSON trace format, which Perfetto opens. A *track* is a row of the timeline, and a *slice* is a
//! named time range on one. An entry's `ph` is its kind: `X` for a slice, `C` for a counter, and `M` for
//! metadata.

use super::marking_cycle::MarkingCycle;
use super::{EventFormat, get_end_ns};
use serde_json::{Value, json};
use std::collections::HashSet;
use std::io::{self, Write};
use std::ops::Range;
use stillpoint::events::{Collection, Event, EventPayload, Safepoint};

/// The trace contains a single process.
const PROCESS_ID: u32 = 1;

// The track IDs, which the format calls thread IDs.
const PAUSE_TRACK: usize = 1;
const MARKING_TRACK: usize = 2;
const FIRST_THREAD_TRACK: usize = 3;

/// The [`EventFormat`] of a Chrome trace.
pub struct ChromeTrace {
    process_name: String,
    marking_cycle: MarkingCycle,
    /// The numbers of the threads whose tracks have been named.
    known_threads: HashSet<usize>,
}

fn to_microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

fn write_entry(writer: &mut dyn Write, mut entry: Value) -> io::Result<()> {
    entry["pid"] = PROCESS_ID.into();
    write!(writer, ",\n{entry}")
}

fn write_track_name(writer: &mut dyn Write, track: usize, name: &str) -> io::Result<()> {
    write_entry(writer, json!({ "ph": "M", "name": "thread_name", "tid": track, "args": { "name": name } }))
}

fn write_slice(
    writer: &mut dyn Write,
    track: usize,
    name: &str,
    time: Range<u64>,
    args: Value,
) -> io::Result<()> {
    let start_us = to_microseconds(time.start);
    let duration_us = to_microseconds(time.end - time.start);
    let entry =
        json!({ "ph": "X", "name": name, "tid": track, "ts": start_us, "dur": duration_us, "args": args });
    write_entry(writer, entry)
}

fn write_counter(writer: &mut dyn Write, time_ns: u64, name: &str, bytes: usize) -> io::Result<()> {
    let time_us = to_microseconds(time_ns);
    write_entry(writer, json!({ "ph": "C", "name": name, "ts": time_us, "args": { "bytes": bytes } }))
}

/// Writes a slice for `safepoint`, with a nested slice for each of its phases. `running` is the number of
/// mutators that had to stop, and `reaching` lasts from arming their polls until the last one has stopped.
fn write_safepoint(writer: &mut dyn Write, time: Range<u64>, safepoint: &Safepoint) -> io::Result<()> {
    let mut phase_start_ns = time.start;
    let args = json!({ "cause": safepoint.cause, "running": safepoint.running });
    write_slice(writer, PAUSE_TRACK, "safepoint", time, args)?;
    let phases = [
        ("arming", safepoint.arming_ns),
        ("reaching", safepoint.waiting_ns),
        ("stopped", safepoint.stopped_ns),
        ("resuming", safepoint.resuming_ns),
    ];
    for (name, duration_ns) in phases {
        let phase_end_ns = phase_start_ns + duration_ns;
        write_slice(writer, PAUSE_TRACK, name, phase_start_ns..phase_end_ns, json!({}))?;
        phase_start_ns = phase_end_ns;
    }
    Ok(())
}

fn write_collection(writer: &mut dyn Write, time: Range<u64>, collection: &Collection) -> io::Result<()> {
    write_counter(writer, time.start, "heap used", collection.used_before)?;
    write_counter(writer, time.end, "heap used", collection.used_after)?;
    write_counter(writer, time.start, "heap footprint", collection.footprint)?;
    write_slice(writer, PAUSE_TRACK, &collection.kind.to_string(), time, json!(collection))
}

/// Writes a slice for a marking cycle. `traced_bytes` is `None` if the cycle did not complete.
fn write_marking(writer: &mut dyn Write, time: Range<u64>, traced_bytes: Option<usize>) -> io::Result<()> {
    let args = json!({ "completed": traced_bytes.is_some(), "traced": traced_bytes });
    write_slice(writer, MARKING_TRACK, "concurrent marking", time, args)
}

impl ChromeTrace {
    /// Creates a trace whose process is labeled `process_name`.
    pub fn new(process_name: String) -> Self {
        Self { process_name, marking_cycle: MarkingCycle::default(), known_threads: HashSet::new() }
    }

    /// Writes a slice on the track of `thread`, if the event has come from one that runs Wasm code.
    fn write_thread_slice(
        &mut self,
        writer: &mut dyn Write,
        thread: Option<usize>,
        name: &str,
        time: Range<u64>,
        args: Value,
    ) -> io::Result<()> {
        let Some(thread) = thread else { return Ok(()) };
        if self.known_threads.insert(thread) {
            write_track_name(writer, FIRST_THREAD_TRACK + thread, &format!("Thread {thread}"))?;
        }
        write_slice(writer, FIRST_THREAD_TRACK + thread, name, time, args)
    }

    /// Writes the time that the requester of `safepoint` spent on it, and the time for which it held each other thread.
    fn write_stopped_threads(
        &mut self,
        writer: &mut dyn Write,
        event: &Event,
        safepoint: &Safepoint,
    ) -> io::Result<()> {
        let time = event.start_ns..get_end_ns(event);
        let operation_end_ns = time.end.saturating_sub(safepoint.resuming_ns);
        for arrival in &safepoint.arrivals {
            let arrival_ns = (time.start + arrival.after_ns).min(operation_end_ns);
            let args = json!({ "time_to_safepoint_us": to_microseconds(arrival.after_ns) });
            self.write_thread_slice(
                writer,
                Some(arrival.thread),
                "at a poll",
                arrival_ns..operation_end_ns,
                args,
            )?;
        }
        self.write_thread_slice(
            writer,
            event.thread,
            "stops the world",
            time,
            json!({ "cause": safepoint.cause }),
        )
    }
}

impl EventFormat for ChromeTrace {
    fn write_header(&mut self, writer: &mut dyn Write) -> io::Result<()> {
        let args = json!({ "name": self.process_name });
        let process_entry = json!({ "ph": "M", "name": "process_name", "pid": PROCESS_ID, "args": args });
        write!(writer, "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{process_entry}")?;
        write_track_name(writer, PAUSE_TRACK, "Pauses")?;
        write_track_name(writer, MARKING_TRACK, "Marking")
    }

    fn write_event(&mut self, writer: &mut dyn Write, event: &Event) -> io::Result<()> {
        if let Some(marking_time) = self.marking_cycle.on_event(event) {
            let traced_bytes =
                if let EventPayload::Marking { traced, .. } = event.payload { Some(traced) } else { None };
            write_marking(writer, marking_time, traced_bytes)?;
        }
        let time = event.start_ns..get_end_ns(event);
        match &event.payload {
            EventPayload::Safepoint(safepoint) => {
                write_safepoint(writer, time, safepoint)?;
                self.write_stopped_threads(writer, event, safepoint)
            }
            EventPayload::Collection(collection) => write_collection(writer, time, collection),
            EventPayload::Assist => self.write_thread_slice(writer, event.thread, "assist", time, json!({})),
            EventPayload::Retention(_) | EventPayload::FloatingGarbage { .. } => {
                write_slice(writer, PAUSE_TRACK, "audit", time, json!(event.payload))
            }
            // A switchable heap changed its collector.
            EventPayload::Switch { .. } => {
                write_slice(writer, PAUSE_TRACK, "switch", time, json!(event.payload))
            }
            EventPayload::Pause { wait_count: 0 | 2.., .. } => {
                self.write_thread_slice(writer, event.thread, "stall", time, json!({}))
            }
            // The slice of the cycle, or of the pause's only safepoint or assist, has been written.
            EventPayload::Marking { .. } | EventPayload::Pause { .. } => Ok(()),
        }
    }

    fn write_footer(&mut self, writer: &mut dyn Write, now_ns: u64) -> io::Result<()> {
        if let Some(marking_time) = self.marking_cycle.finish(now_ns) {
            // The cycle did not complete, so it has no `traced_bytes`.
            write_marking(writer, marking_time, None)?;
        }
        writeln!(writer, "\n]}}")
    }
}
