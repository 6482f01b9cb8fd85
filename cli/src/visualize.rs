//! `stillpoint visualize`: runs a program once for each configuration, and writes a page that replays the runs.

mod configurations;

use crate::console;
use crate::failure::CommandError;
use crate::files::{is_standard_stream_path, read_input};
use crate::launch::{LaunchOptions, LoadedProgram, OutputGuard, RunOutcome};
use crate::lessons::Lesson;
use clap::Args;
use configurations::LabeledConfigs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use stillpoint::Engine;
use stillpoint::text::escape_unprintable;
use stillpoint_report::replay::{RecordedRun, ReplayReport};

#[derive(Args)]
#[command(mut_arg("command", |file| file.required(false).required_unless_present("lesson")))]
pub struct VisualizeOptions {
    #[command(flatten)]
    launch: LaunchOptions,
    /// Write the page here
    #[arg(long, value_name = "FILE", help_heading = "Page")]
    html: PathBuf,
    /// Run this built-in program of the tutorial instead of a file
    #[arg(long, value_name = "NAME", help_heading = "Page", conflicts_with = "command")]
    #[arg(value_parser = Lesson::create_parser(false))]
    lesson: Option<Lesson>,
    #[command(flatten)]
    configs: LabeledConfigs,
}

/// The runs so far. After a signal, the page includes the one that is in progress.
#[derive(Default)]
struct RunLog {
    finished_runs: Vec<RecordedRun>,
    /// The label and the engine of the run in progress.
    current_run: Option<(String, Engine)>,
}

impl RunLog {
    /// Records the current run up to now. `failure` is the message of the error that has ended it.
    fn end_current_run(&mut self, failure: Option<&str>) -> Result<(), CommandError> {
        if let Some((label, engine)) = self.current_run.take() {
            let failure = failure.and_then(|message| message.lines().next()).map(escape_unprintable);
            self.finished_runs.push(RecordedRun { label, replay: engine.build_replay()?, failure });
        }
        Ok(())
    }
}

fn lock_log(log: &Mutex<RunLog>) -> MutexGuard<'_, RunLog> {
    log.lock().expect("recording a run does not panic")
}

impl VisualizeOptions {
    /// Loads the program for every configuration, so that no run begins if any would be rejected.
    fn load_programs(&self) -> Result<Vec<LoadedProgram>, CommandError> {
        let options = &self.launch.program;
        let (invocation, source) = match self.lesson {
            Some(lesson) => {
                let invocation = options.build_invocation(&lesson.get_file_name(), &[]);
                (invocation, Some(lesson.get_source().as_bytes().to_vec()))
            }
            None => {
                let invocation = options.to_invocation().expect("clap requires a file or a lesson");
                let path = &invocation.module_path;
                let source = is_standard_stream_path(path).then(|| read_input(path)).transpose()?;
                (invocation, source)
            }
        };
        let has_several_runs = self.configs.0.len() > 1;
        let load_program = |(_, config): &(String, _)| {
            let invocation =
                stillpoint_launcher::Invocation { has_empty_stdin: has_several_runs, ..invocation.clone() };
            self.launch.clone().load_invocation(config, invocation, source.as_deref())
        };
        self.configs.0.iter().map(load_program).collect()
    }
}

pub fn run_command(options: VisualizeOptions) -> Result<(), CommandError> {
    let mut programs = options.load_programs()?;
    let log = Arc::new(Mutex::new(RunLog::default()));
    let output_guard = OutputGuard::new(|| {
        let destination = programs[0].registry.add_output("--html", Some(&options.html))?;
        let html_file = destination.expect("the path is given").open_report()?;
        let program_name = escape_unprintable(&programs[0].module_paths[0].display().to_string());
        let source = options.lesson.map(Lesson::get_source);
        let log = log.clone();
        Ok(Box::new(move || {
            let mut log = lock_log(&log);
            log.end_current_run(Some("the run was stopped"))?;
            let report = ReplayReport { program_name, source, runs: std::mem::take(&mut log.finished_runs) };
            html_file.write_text(&report.to_html())?;
            Ok(console::stderr().write_all(report.to_summary().as_bytes())?)
        }))
    })?;

    // A failure does not prevent the later runs, which may be there to show how to avoid it.
    let mut final_outcome = RunOutcome::Completed(Ok(()));
    for (program, (label, _)) in programs.into_iter().zip(options.configs.0) {
        lock_log(&log).current_run = Some((label, program.engine.clone()));
        let outcome = program.run_until_timeout(Some(output_guard.clone()))?;
        let failure = if let RunOutcome::Failed(error) = &outcome { error.get_message() } else { None };
        lock_log(&log).end_current_run(failure)?;
        program.save_compiled_code();
        if !matches!(final_outcome, RunOutcome::Failed(_)) {
            final_outcome = outcome;
        }
    }
    final_outcome.combine_with_outputs(output_guard.finish())
}
