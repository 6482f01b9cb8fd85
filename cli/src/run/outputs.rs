//! The outputs that record a run: statistics, events, the log and the trace.
//!
//! An *event* is a record from the engine, such as a collection or a safepoint. The log and the trace are
//! other formats of the same events. A *sink* formats events and writes them to one file or stream.

use crate::console;
use crate::failure::CommandError;
use crate::files::{OutputDestination, OutputStream};
use crate::launch::{LoadedProgram, OutputFinalizer};
use clap::{Args, ValueEnum};
use std::io;
use std::path::PathBuf;
use stillpoint_report::event_log::{
    ChromeTrace, EventFormat, EventRecorder, EventSink, HotSpotLog, JsonLines, LogTags,
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogTag {
    Gc,
    Safepoint,
}

#[derive(Args)]
#[command(next_help_heading = "Recording")]
pub struct RunOutputOptions {
    /// Write statistics as JSON
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// Write each event as a line of JSON
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Log to standard error in HotSpot's unified format
    #[arg(long, value_name = "TAGS", value_delimiter = ',')]
    log: Vec<LogTag>,
    /// Write the log to a file instead
    #[arg(long, value_name = "FILE", requires = "log")]
    log_file: Option<PathBuf>,
    /// Write a trace for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

/// Opens `destination` as a sink for events in `format`, and adds its stream to `streams`.
fn open_file_sink(
    destination: OutputDestination,
    format: impl EventFormat + 'static,
    streams: &mut Vec<OutputStream>,
) -> Result<EventSink, CommandError> {
    let stream = destination.open_stream()?;
    let sink = EventSink::new(stream.get_path().display().to_string(), format, stream.create_writer()?);
    streams.push(stream);
    Ok(sink)
}

impl RunOutputOptions {
    fn iter_paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.stats, &self.events, &self.log_file, &self.trace].into_iter().flatten()
    }

    pub fn has_outputs(&self) -> bool {
        !self.log.is_empty() || self.iter_paths().next().is_some()
    }

    fn get_log_tags(&self) -> LogTags {
        LogTags { gc: self.log.contains(&LogTag::Gc), safepoint: self.log.contains(&LogTag::Safepoint) }
    }

    /// Opens the output files, starts recording, and returns the closure that completes the files when the
    /// run ends or a termination signal arrives.
    pub fn open_outputs(&self, loaded_program: &mut LoadedProgram) -> Result<OutputFinalizer, CommandError> {
        let LoadedProgram { engine, program, module_paths, registry, .. } = loaded_program;
        let stats_destination = registry.add_output("--stats", self.stats.as_deref())?;
        let events_destination = registry.add_output("--events", self.events.as_deref())?;
        let trace_destination = registry.add_output("--trace", self.trace.as_deref())?;
        let log_destination = registry.add_output("--log-file", self.log_file.as_deref())?;

        let stats_file = stats_destination.map(OutputDestination::open_report).transpose()?;
        if stats_file.is_some() {
            // The statistics include the latency of the requests that the program delimits with its
            // `stillpoint.request_start` and `request_end` imports.
            program.enable_request_timing();
        }
        let mut sinks = Vec::new();
        let mut streams = Vec::new();
        if let Some(destination) = events_destination {
            sinks.push(open_file_sink(destination, JsonLines, &mut streams)?);
        }
        if let Some(destination) = trace_destination {
            let trace = ChromeTrace::new(module_paths[0].display().to_string());
            sinks.push(open_file_sink(destination, trace, &mut streams)?);
        }
        if !self.log.is_empty() {
            let log = HotSpotLog::new(self.get_log_tags(), engine.config());
            sinks.push(match log_destination {
                Some(destination) => open_file_sink(destination, log, &mut streams)?,
                None => EventSink::new("the log".into(), log, console::stderr()),
            });
        }

        let running_program = program.clone();
        let interrupt_on_broken_pipe = move |error: &io::Error| {
            if error.kind() == io::ErrorKind::BrokenPipe {
                running_program.interrupt();
            }
        };
        let recorder = if sinks.is_empty() {
            None
        } else {
            Some(EventRecorder::start(engine, sinks, interrupt_on_broken_pipe)?)
        };
        let program = program.clone();
        Ok(Box::new(move || {
            // The statistics are taken first, so that every event that they count is in the other files.
            let stats_result = match stats_file {
                Some(file) => file.write_text(&format!("{:#}\n", serde_json::json!(program.get_stats()))),
                None => Ok(()),
            };
            let recorder_result = recorder.map_or(Ok(()), EventRecorder::finish);
            // Every step runs even after an error, and the first error is returned.
            let mut result = stats_result.and(recorder_result.map_err(CommandError::from));
            for stream in streams {
                result = result.and(stream.finish());
            }
            result
        }))
    }
}
