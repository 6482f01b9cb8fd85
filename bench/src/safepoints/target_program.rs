//! The programs whose safepoints are measured.

use super::MeasurementError;
use std::borrow::Cow;
use stillpoint::{Engine, ErrorKind, Module};
use stillpoint_launcher::{Invocation, Program};

/// The name and the source of each built-in program, and the round count at which it runs for a few
/// milliseconds. Each program exports `main`, whose parameter is the number of rounds of its work.
const BUILTIN_PROGRAMS: [(&str, &str, u32); 5] = [
    ("counted_loop", include_str!("../../probes/counted_loop.wat"), 3),
    ("list_walk", include_str!("../../probes/list_walk.wat"), 100),
    ("tail_calls", include_str!("../../probes/tail_calls.wat"), 50),
    ("recursion", include_str!("../../probes/recursion.wat"), 20),
    ("bulk_arrays", include_str!("../../probes/bulk_arrays.wat"), 1),
];

/// A module, and the invocations that run it.
pub struct TargetProgram {
    source: Vec<u8>,
    source_map: Option<Vec<u8>>,
    /// The invocation for sampling time to safepoint. It is repeated until sampling ends, so the longer it
    /// runs, the fewer samples fall in its initialization.
    sampled_invocation: Invocation,
    /// The invocation for measuring the cost of polls, which must terminate.
    timed_invocation: Invocation,
}

impl TargetProgram {
    /// Creates a target from `source`, a module in the binary or the text format.
    /// `invocation.thread_count` is ignored.
    pub fn new(source: Vec<u8>, source_map: Option<Vec<u8>>, invocation: Invocation) -> Self {
        Self { source, source_map, sampled_invocation: invocation.clone(), timed_invocation: invocation }
    }

    /// Returns the built-in programs, each of which has a code pattern that tends to delay safepoints.
    pub fn get_builtin_programs() -> Vec<Self> {
        let create_target = |(name, source, timed_round_count): (&str, &str, u32)| {
            let create_invocation = |round_count: u32| Invocation {
                module_path: name.into(),
                export_name: Some("main".into()),
                export_args: vec![round_count.to_string()],
                ..Invocation::default()
            };
            Self {
                source: source.into(),
                source_map: None,
                sampled_invocation: create_invocation(u32::MAX),
                timed_invocation: create_invocation(timed_round_count),
            }
        };
        BUILTIN_PROGRAMS.map(create_target).into()
    }

    pub(super) fn get_name(&self) -> Cow<'_, str> {
        self.sampled_invocation.module_path.to_string_lossy()
    }

    pub(super) fn load_for_sampling(
        &self,
        engine: &Engine,
        thread_count: usize,
    ) -> Result<Program, MeasurementError> {
        self.load_program(engine, Invocation { thread_count, ..self.sampled_invocation.clone() })
    }

    pub(super) fn load_for_timing(&self, engine: &Engine) -> Result<Program, MeasurementError> {
        self.load_program(engine, Invocation { thread_count: 1, ..self.timed_invocation.clone() })
    }

    fn load_program(&self, engine: &Engine, invocation: Invocation) -> Result<Program, MeasurementError> {
        let module = Module::new(engine, &self.source)?;
        if let Some(source_map) = &self.source_map {
            // As in `Module::from_file`, a malformed source map only leaves frames without line numbers.
            _ = module.set_source_map(source_map);
        }
        Ok(Program::new(module, invocation)?.without_streams())
    }
}

/// Runs `program` once. An exit with status 0 counts as success.
pub(super) fn run_once(program: &Program) -> stillpoint::Result<()> {
    match program.run() {
        Err(error) if !matches!(error.kind(), ErrorKind::Exit(0)) => Err(error),
        _ => Ok(()),
    }
}
