//! The engine options of `compare`, each of which accepts a list of values to compare. An option with its
//! list is an *axis* of the experiment.

use crate::raw_engine_args::{build_engine_command, can_vary, collect_given_options};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use stillpoint::Mode;
use stillpoint_bench::OptionAxis;

/// The default values of `--gc`. `Precise` uses stack maps and moves objects, and `Conservative` does
/// neither. `PreciseNonmoving` is the experimental control: it separates the cost of not moving objects from
/// the cost of conservative root finding.
pub const DEFAULT_MODES: [Mode; 3] = [Mode::Precise, Mode::Conservative, Mode::PreciseNonmoving];

const HELP_HEADING: &str = "Engine (a list such as --marking concurrent,stw compares its values)";

/// The engine options on the command line, each with its list of values.
pub struct EngineOptionAxes(pub Vec<OptionAxis>);

/// Returns a copy of `engine_arg` that accepts a comma-separated list, unless the option is a flag or already
/// takes several values.
fn create_axis_arg(engine_arg: &Arg) -> Arg {
    let arg =
        engine_arg.clone().help_heading(HELP_HEADING).display_order(usize::MAX).conflicts_with("experiment");
    if can_vary(engine_arg) { arg.action(ArgAction::Append).value_delimiter(',') } else { arg }
}

impl Args for EngineOptionAxes {
    fn augment_args(command: Command) -> Command {
        let engine_command = build_engine_command();
        // `compare` has its own `--audit`, the measurement of false retention and floating garbage. It sets
        // the engine's option of that name only in extra runs that are not timed.
        let engine_args = engine_command.get_arguments().filter(|arg| arg.get_id() != "audit");
        let default_modes = DEFAULT_MODES.map(|mode| mode.to_string()).join(",");
        let gc_help = format!("The collector [default: {default_modes}, if nothing else varies]");
        command
            .args(engine_args.map(create_axis_arg))
            .mut_arg("gc", |arg| arg.hide_default_value(true).help(gc_help))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for EngineOptionAxes {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut axes = collect_given_options(matches);
        axes.retain(|axis| axis.option != "audit");
        Ok(Self(axes))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
