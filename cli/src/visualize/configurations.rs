//! The engine options of `visualize`, in which `--gc` and `--barrier` accept lists.

use crate::engine_options::EngineOptions;
use clap::error::ErrorKind;
use clap::{ArgAction, ArgMatches, Args, Command, FromArgMatches};
use stillpoint::{Barrier, Config, Mode};

/// Each run gets an equal share of the page's size.
const MAX_RUN_COUNT: usize = 12;

/// One configuration for each combination of a collector and a barrier, with its label.
pub struct LabeledConfigs(pub Vec<(String, Config)>);

impl Args for LabeledConfigs {
    fn augment_args(command: Command) -> Command {
        let accept_list = |arg: clap::Arg| {
            let help =
                format!("{}; a list shows its values side by side", arg.get_help().unwrap_or_default());
            arg.action(ArgAction::Append).value_delimiter(',').help(help)
        };
        EngineOptions::augment_args(command)
            .mut_arg("gc", accept_list)
            .mut_arg("barrier", accept_list)
            .mut_arg("deterministic", |arg| {
                arg.help("Always in effect, so that every run gives the same page")
            })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for LabeledConfigs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut base_config = EngineOptions::from_arg_matches(matches)?.to_config();
        base_config.heap.deterministic = true;
        base_config.heap.record_replay = true;
        let mut configs = Vec::new();
        for &mode in matches.get_many::<Mode>("gc").into_iter().flatten() {
            for &barrier in matches.get_many::<Barrier>("barrier").into_iter().flatten() {
                let mut config = base_config.clone();
                config.heap.mode = mode;
                config.heap.barrier = barrier;
                config.heap.verify |= barrier == Barrier::Blind;
                let label = if barrier == Barrier::Auto {
                    mode.to_string()
                } else {
                    format!("{mode}, {barrier} barrier")
                };
                configs.push((label, config));
            }
        }
        if configs.len() > MAX_RUN_COUNT {
            let message = format!(
                "--gc and --barrier give {} runs, but a page shows at most {MAX_RUN_COUNT}\n",
                configs.len()
            );
            return Err(clap::Error::raw(ErrorKind::TooManyValues, message));
        }
        Ok(Self(configs))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
