//! The recording options of `stillpoint run`: `--stats`, `--events`, `--log` and `--trace`.
//!
//! They write totals as JSON, one JSON line for each event, a log in HotSpot's format, and a trace in Chrome's
//! format. The totals always have the key `run_s`, the run time, by which tests recognize them. Exit status 134
//! is a trap, and 141 is a write to a closed pipe.

mod support;

use rustix::process::Signal;
use serde_json::Value;
use std::fs::{File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use stillpoint::events::{CollectionKind, Event, EventPayload};
use support::{
    assert_failure, assert_success, create_command, create_temp_file, run_module, send_signal,
    set_signal_ignored, wait_for_output,
};

/// A module whose exports allocate enough to cause collections, and then behave as their names say.
const PROGRAM_PATH: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/allocates_then_terminates.wat");
const SMALL_NURSERY: &str = "--nursery 64K";

/// A directory for the outputs of one run.
struct OutputDirectory(tempfile::TempDir);

impl OutputDirectory {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn build_command(&self, options: &str, export: &str) -> Command {
        let mut command = create_command();
        command.current_dir(&self.0).arg("run").args(options.split_whitespace()).args([
            "--invoke",
            export,
            PROGRAM_PATH,
        ]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn build_recording_command(&self, options: &str, export: &str) -> Command {
        let output_options = "--stats stats --events events --trace trace --log gc,safepoint --log-file log";
        self.build_command(&format!("{output_options} {options}"), export)
    }

    fn read_text(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn read_json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read_text(name)).unwrap()
    }

    fn read_events(&self) -> Vec<Event> {
        self.read_text("events").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Returns the trace's complete events, which have a duration.
    fn read_trace_slices(&self) -> Vec<Value> {
        self.read_json("trace")["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["ph"] == "X")
            .cloned()
            .collect()
    }

    /// Asserts that every output file parses and contains every safepoint. The statistics are read before the
    /// other outputs are finished, so they may count fewer safepoints.
    #[track_caller]
    fn assert_complete(&self) {
        let safepoint_count = self
            .read_events()
            .iter()
            .filter(|event| matches!(event.payload, EventPayload::Safepoint(_)))
            .count();
        let stats_count = self.read_json("stats")["time_to_safepoint_us"]["count"].as_u64().unwrap();
        assert!((2..=safepoint_count as u64).contains(&stats_count), "{stats_count} of {safepoint_count}");
        for prefix in ["[safepoint] Safepoint", "[safepoint] Total time"] {
            assert_eq!(self.read_text("log").matches(prefix).count(), safepoint_count);
        }
        assert_eq!(
            self.read_trace_slices().iter().filter(|slice| slice["name"] == "safepoint").count(),
            safepoint_count
        );
    }
}

#[test]
fn files_are_complete_however_the_program_ends() {
    for (export, status) in [("returns", 0), ("traps", 134), ("exits", 3)] {
        let directory = OutputDirectory::new();
        assert_eq!(
            directory.build_recording_command(SMALL_NURSERY, export).output().unwrap().status.code(),
            Some(status)
        );
        directory.assert_complete();
    }
}

#[test]
fn a_signal_terminates_the_process_and_finalizes_the_files() {
    for (export, signal) in [
        ("blocks_on_stdin", Signal::INT),
        ("blocks_on_stdin", Signal::TERM),
        ("blocks_on_stdin", Signal::HUP),
        ("works_forever", Signal::INT),
    ] {
        let directory = OutputDirectory::new();
        let mut child =
            set_signal_ignored(&mut directory.build_recording_command(SMALL_NURSERY, export), signal, false)
                .spawn()
                .unwrap();
        // Held open, so that a read stays blocked.
        let _stdin = child.stdin.take();
        wait_for_output(&mut child);
        send_signal(&child, signal);
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.signal(), &output.stderr[..]), (Some(signal.as_raw()), &[][..]));
        directory.assert_complete();
    }
}

#[test]
fn a_closed_pipe_terminates_an_infinite_loop_silently() {
    let directory = OutputDirectory::new();
    let mut child = directory.build_recording_command(SMALL_NURSERY, "prints_forever").spawn().unwrap();
    drop(child.stdout.take());
    assert_eq!(assert_failure(child.wait_with_output().unwrap(), 141, ""), "");
    directory.assert_complete();

    let mut child = directory.build_command("--log gc --trace trace", "works_forever").spawn().unwrap();
    drop(child.stderr.take());
    assert_eq!(child.wait().unwrap().code(), Some(141));
    assert!(directory.read_json("trace")["traceEvents"].is_array());
}

/// The program is the only thread that requests safepoints, so it cannot read the clock during a pause.
/// Scheduling noise only widens the gaps between its readings.
#[test]
fn every_pause_falls_between_the_programs_clock_readings() {
    let directory = OutputDirectory::new();
    let output =
        directory.build_recording_command("--marking stw --nursery 512K", "samples_clock").output().unwrap();
    let readings: Vec<_> =
        output.stdout.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect();
    let pauses: Vec<_> = directory
        .read_events()
        .into_iter()
        .filter(|event| matches!(event.payload, EventPayload::Pause { .. }))
        .collect();
    assert!(pauses.len() >= 10 && readings.len() == 20_000);

    // The event clock and the program's clock differ by an unknown offset, `shift`. If any offset puts every
    // pause between two consecutive readings, so does one that aligns some pause's start with a reading. So
    // only those offsets are tried.
    let is_between_readings = |pause: &Event, shift: i64| {
        let start = pause.start_ns as i64 + shift;
        let next_index = readings.partition_point(|&reading| reading <= start);
        next_index > 0
            && readings.get(next_index).is_some_and(|&reading| reading >= start + pause.duration_ns as i64)
    };
    let mut shifts =
        pauses.iter().flat_map(|pause| readings.iter().map(|reading| reading - pause.start_ns as i64));
    assert!(shifts.any(|shift| pauses.iter().all(|pause| is_between_readings(pause, shift))));

    let stats = directory.read_json("stats");
    let durations_ns = pauses.iter().map(|pause| pause.duration_ns);
    assert_eq!(stats["pause_us"]["count"], pauses.len());
    assert_eq!((stats["paused_s"].as_f64().unwrap() * 1e9).round() as u64, durations_ns.clone().sum::<u64>());
    let ratio = stats["pause_us"]["max"].as_f64().unwrap() * 1e3 / durations_ns.max().unwrap() as f64;
    assert!((ratio - 1.0).abs() < 0.002, "the histogram should keep three significant digits: {ratio}");
}

/// Records a run under `--stress 100`, which collects every 100 allocations and uses every kind of collection.
fn record_stress_run() -> OutputDirectory {
    let directory = OutputDirectory::new();
    assert_success(directory.build_recording_command("--stress 100", "returns").output().unwrap());
    directory
}

#[test]
fn the_logged_cpu_times_are_part_of_the_collector_cpu_time() {
    let directory = record_stress_run();
    let parse_seconds = |line: &str, key| {
        let (_, value) = line.split_once(key)?;
        let (seconds, _) = value.split_once('s')?;
        seconds.parse::<f64>().ok()
    };
    let parse_cpu_seconds = |line: &str| Some(parse_seconds(line, "User=")? + parse_seconds(line, "Sys=")?);
    let logged_cpu_s: f64 = directory.read_text("log").lines().filter_map(parse_cpu_seconds).sum();
    let stats = directory.read_json("stats");
    let collector_cpu_s = stats["collector_cpu_s"].as_f64().unwrap();
    // The remainder goes to preparing allocation space and to sweeping, which are not logged.
    assert!(0.0 < logged_cpu_s && logged_cpu_s < collector_cpu_s, "{logged_cpu_s} {stats}");
}

#[test]
fn the_log_has_hotspots_lines_in_the_order_that_log_viewers_require() {
    let directory = record_stress_run();
    let log = directory.read_text("log");
    // Each run of digits is replaced with one `0`.
    let mut pattern: Vec<_> =
        log.chars().map(|character| if character.is_ascii_digit() { '0' } else { character }).collect();
    pattern.dedup_by(|current, previous| *current == '0' && *previous == '0');
    let pattern = String::from_iter(pattern).replace("[0.0s][info]", "");
    assert!(pattern.starts_with("[gc       ] Using Concurrent Mark Sweep\n"), "{log}");
    let cpu_line = "[gc,cpu   ] GC(0) User=0.0s Sys=0.0s Real=0.0s\n";
    let events = directory.read_events();
    // Each kind is paired with HotSpot's name for it. `Old` and `Full` both trace the whole heap in one
    // pause: `Old` when the collector's policy schedules it, and `Full` on request or when memory is
    // exhausted.
    for (kind, name) in [
        (CollectionKind::Young, "Young (Allocation Failure)"),
        (CollectionKind::InitialMark, "Initial Mark"),
        (CollectionKind::Remark, "Remark"),
        (CollectionKind::Old, "Full (Ergonomics)"),
        (CollectionKind::Full, "Full (Allocation Failure)"),
    ] {
        let expected_lines = format!(
            "[gc,start ] GC(0) Pause {name}\n[gc       ] GC(0) Pause {name} 0K->0K(0K) 0.0ms\n{cpu_line}"
        );
        let count = events
            .iter()
            .filter(|event| matches!(&event.payload, EventPayload::Collection(collection) if collection.kind == kind))
            .count();
        assert!(count > 0 && pattern.matches(&expected_lines).count() == count, "{count} of {name}: {log}");
    }
    let cycle_count = pattern.matches("Pause Initial Mark\n").count();
    assert_eq!(pattern.matches("GC(0) Concurrent Mark\n").count(), cycle_count);
    assert_eq!(pattern.matches(&format!("GC(0) Concurrent Mark 0.0ms\n{cpu_line}")).count(), cycle_count);
    assert!(pattern.contains(
        "[safepoint] Safepoint \"collection\", Time since last: 0 ns, Reaching safepoint: 0 ns, At safepoint: 0 ns, Total: 0 ns\n"
    ));
    let timestamps =
        log.lines().filter(|line| !line.contains("assist")).map(|line| &line[1..line.find('s').unwrap()]);
    assert!(timestamps.map(|time| time.parse::<f64>().unwrap()).is_sorted(), "{log}");
}

#[test]
fn the_log_goes_to_standard_error_with_only_the_selected_tags() {
    for (tag, other_tag) in [("gc", "safepoint"), ("safepoint", "gc")] {
        let output = OutputDirectory::new()
            .build_command(&format!("--log {tag} {SMALL_NURSERY}"), "returns")
            .output()
            .unwrap();
        assert!(!assert_failure(output, 0, &format!("[{tag}")).contains(&format!("[{other_tag}")));
    }
}

#[test]
fn trace_slices_are_properly_nested() {
    let directory = record_stress_run();
    let slices = directory.read_trace_slices();
    let to_nanoseconds = |microseconds: &Value| (microseconds.as_f64().unwrap() * 1e3).round() as i64;
    let get_span = |slice: &Value| {
        let start_ns = to_nanoseconds(&slice["ts"]);
        (slice["tid"].as_u64(), start_ns..start_ns + to_nanoseconds(&slice["dur"]))
    };
    let spans: Vec<_> = slices.iter().map(get_span).collect();
    for (outer_thread, outer) in &spans {
        for (inner_thread, inner) in &spans {
            let starts_inside =
                outer_thread == inner_thread && outer.start < inner.start && inner.start < outer.end;
            assert!(!starts_inside || inner.end <= outer.end, "{inner:?} partially overlaps {outer:?}");
        }
    }
    // The first four are the phases of a safepoint: arming the polls, waiting for the threads, the work while
    // they are stopped, and resuming them.
    for name in
        ["arming", "reaching", "stopped", "resuming", "young collection", "remark", "concurrent marking"]
    {
        assert!(slices.iter().any(|slice| slice["name"] == name), "{name}");
    }
    // `heap used` is the counter track of the bytes in objects.
    assert!(directory.read_text("trace").contains(r#""name":"heap used""#));
}

#[test]
fn an_unwritable_output_is_an_error() {
    let directory = OutputDirectory::new();
    let run_export = |options: &str, export| directory.build_command(options, export).output().unwrap();
    assert_failure(run_export("--trace missing/trace", "returns"), 2, "cannot write missing/trace");
    assert_failure(run_export("--stats same --events ./same", "returns"), 2, "named twice");
    for path in ["missing/stats", "missing/", "."] {
        assert_failure(run_export(&format!("--stats {path}"), "returns"), 2, &format!("cannot write {path}"));
    }
    assert_failure(run_export("--log heap", "returns"), 2, "possible values");
    assert_failure(run_export("--log-file log", "returns"), 2, "--log");
    assert_failure(run_export("--stats /dev/full", "returns"), 1, "/dev/full: No space left");
    assert_failure(run_export("--trace /dev/full --stats stats", "returns"), 1, "cannot write /dev/full");
    // The statistics are still written. `returns` allocates 30,000 objects of 16 bytes.
    assert_eq!(directory.read_json("stats")["allocated_bytes"], 30_000 * 16);
    assert!(
        assert_failure(run_export("--trace /dev/full", "traps"), 134, "unreachable").contains("/dev/full")
    );
    assert_success(run_module(
        &["--stats", "/dev/null", "--trace", "/dev/null"],
        r#"(module (func (export "_start")))"#,
        &[],
    ));
}

#[test]
fn the_log_gives_each_safepoint_duration_in_seconds() {
    let directory = record_stress_run();
    let log = directory.read_text("log");
    let mut lines = log.lines().filter_map(|line| {
        line.split_once("[safepoint] Total time for which application threads were stopped: ")
    });
    for event in directory.read_events() {
        if let EventPayload::Safepoint(safepoint) = event.payload {
            let total_s = event.duration_ns as f64 / 1e9;
            let synchronization_s = (safepoint.arming_ns + safepoint.waiting_ns) as f64 / 1e9;
            let (_, logged_times) = lines.next().unwrap();
            assert_eq!(
                logged_times,
                format!("{total_s:.7} seconds, Stopping threads took: {synchronization_s:.7} seconds")
            );
        }
    }
}

/// The statistics file is replaced atomically, so a handle to the old file still reads the old contents.
#[test]
fn a_report_replaces_the_target_of_a_symlink() {
    let directory = OutputDirectory::new();
    let get_path = |name| directory.0.path().join(name);
    std::fs::write(get_path("old"), "earlier").unwrap();
    std::fs::set_permissions(get_path("old"), Permissions::from_mode(0o640)).unwrap();
    let original_file = File::open(get_path("old")).unwrap();
    for target in ["old", "new"] {
        symlink(target, get_path("link")).unwrap();
        assert_success(directory.build_command("--stats link", "returns").output().unwrap());
        assert!(get_path("link").is_symlink() && directory.read_json(target)["run_s"].is_f64());
        std::fs::remove_file(get_path("link")).unwrap();
    }
    assert_eq!(std::io::read_to_string(original_file).unwrap(), "earlier");
    assert_eq!(get_path("old").metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(directory.0.path().read_dir().unwrap().count(), 2);
}

#[test]
fn a_report_is_appended_to_an_open_descriptor() {
    let directory = OutputDirectory::new();
    let stdout_file = create_temp_file("earlier\n");
    assert!(
        assert_success(directory.build_command("--stats /dev/stdout", "returns").output().unwrap())
            .contains("run_s")
    );
    let append_handle = File::options().append(true).open(&stdout_file).unwrap();
    assert_success(
        directory.build_command("--stats /dev/stdout", "returns").stdout(append_handle).output().unwrap(),
    );
    assert!(std::io::read_to_string(stdout_file).unwrap().starts_with("earlier\n{"));
}

/// The function's name has one character, which the map must extend to at least three.
#[test]
fn perf_map_symbols_are_long_enough_for_perf() {
    let module = create_temp_file(r#"(module (func (export "f")))"#);
    let mut child = create_command()
        .args(["run", "--perf-map", "--tier=optimized", "--invoke=f"])
        .arg(module.path())
        .spawn()
        .unwrap();
    assert!(child.wait().unwrap().success());
    let path = tempfile::TempPath::try_from_path(format!("/tmp/perf-{}.map", child.id())).unwrap();
    let map = std::fs::read_to_string(&path).unwrap();
    // A line is `ADDRESS SIZE NAME`. The name of baseline code would end in `(baseline)`.
    let name = map.lines().last().unwrap().splitn(3, ' ').nth(2).unwrap();
    assert!(name.starts_with('f') && name.len() >= 3 && !name.contains("baseline"), "{map}");
}

/// The spawned thread only spins, so each collection that the main thread requests finds it at a poll.
#[test]
fn the_trace_has_a_track_for_each_thread() {
    let source = r#"(module
      (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
      (import "stillpoint" "collect" (func $collect))
      (memory 1 1 shared)
      (elem declare func $spin)
      (func $spin (param anyref) (i32.atomic.store (i32.const 0) (i32.const 1)) (loop (br 0)))
      (func (export "_start")
        (drop (call $spawn (ref.func $spin) (ref.null any)))
        (loop (br_if 0 (i32.eqz (i32.atomic.load (i32.const 0)))))
        (call $collect)))"#;
    let directory = OutputDirectory::new();
    let trace_path = directory.0.path().join("trace");
    assert_success(run_module(&["--tier=optimized", "--trace", trace_path.to_str().unwrap()], source, &[]));
    let trace = directory.read_json("trace");
    let events = trace["traceEvents"].as_array().unwrap();
    for (track_name, slice_name) in [("Thread 0", "stops the world"), ("Thread 1", "at a poll")] {
        let track = events.iter().find(|event| event["args"]["name"] == track_name).expect(track_name);
        assert!(
            events.iter().any(|event| event["tid"] == track["tid"] && event["name"] == slice_name),
            "{trace}"
        );
    }
}
