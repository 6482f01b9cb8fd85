//! Engine options as the text that the user gave, to be passed on to `stillpoint run` in a child process.
//!
//! An `OptionAxis` is an option with its alternatives (`choices`), each of which is a list of values.
//! `compare` runs every alternative, and an option that has several is said to *vary*.

use crate::engine_options::EngineOptions;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use stillpoint_bench::{Configuration, EngineSettings, OptionAxis};

/// Builds a clap command that accepts only the engine options.
pub fn build_engine_command() -> Command {
    EngineOptions::augment_args(Command::new("engine").no_binary_name(true).disable_help_flag(true))
}

/// Returns whether `compare` can treat a list of values for `arg` as alternatives. An option that itself takes
/// several values cannot vary, and is passed on whole.
pub fn can_vary(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Set) && arg.get_value_delimiter().is_none()
}

/// Returns the unparsed values of `arg`, or `None` if it is not on the command line.
fn get_given_option(matches: &ArgMatches, arg: &Arg) -> Option<OptionAxis> {
    let id = arg.get_id().as_str();
    if matches.value_source(id) != Some(ValueSource::CommandLine) {
        return None;
    }
    let raw_values = matches.get_raw(id)?;
    // A flag has the implicit value `true`, which must not be passed on.
    let mut values = Vec::new();
    if arg.get_action().takes_values() {
        values.extend(raw_values.map(|value| value.to_string_lossy().into_owned()));
    }
    let choices =
        if can_vary(arg) { values.into_iter().map(|value| vec![value]).collect() } else { vec![values] };
    Some(OptionAxis { option: arg.get_long()?.to_owned(), choices })
}

/// Returns the engine options that are on the command line, with their unparsed values.
pub fn collect_given_options(matches: &ArgMatches) -> Vec<OptionAxis> {
    build_engine_command().get_arguments().filter_map(|arg| get_given_option(matches, arg)).collect()
}

/// Like [`collect_given_options`], for a command line on which no option varies.
pub fn collect_settings(matches: &ArgMatches) -> EngineSettings {
    collect_given_options(matches).into_iter().map(|axis| (axis.option, axis.choices.concat())).collect()
}

/// The engine options, parsed for this process and unparsed for its child processes.
pub struct RawEngineArgs {
    pub parsed: EngineOptions,
    /// The same options as text.
    pub configuration: Configuration,
}

impl Args for RawEngineArgs {
    fn augment_args(command: Command) -> Command {
        EngineOptions::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for RawEngineArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let configuration = Configuration { settings: collect_settings(matches), ..Configuration::default() };
        Ok(Self { parsed: EngineOptions::from_arg_matches(matches)?, configuration })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
