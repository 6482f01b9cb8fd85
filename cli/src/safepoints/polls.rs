//! The engine's `--poll` and `--strip-mine` options, as lists.
//!
//! `--poll` selects how a poll detects a stop request. `--strip-mine N` makes a counted loop poll only once
//! in N iterations. `stillpoint safepoints` measures each combination.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use stillpoint::PollKind;
use stillpoint_bench::safepoints::PollConfig;
use strum::VariantNames;

/// Every combination of the values of `--poll` and `--strip-mine`. It implements `Args` only to read those
/// two options, which `EngineOptions` declares.
pub struct PollConfigList(pub Vec<PollConfig>);

impl PollConfigList {
    /// Makes `--poll` accept a list of the kinds that can stop a thread, and default to all of them.
    pub fn allow_poll_list(poll: Arg) -> Arg {
        let names = PollKind::VARIANTS.iter().copied().filter(|name| name.parse() != Ok(PollKind::None));
        poll.help("The poll kinds to measure")
            .value_name("POLL,...")
            .action(ArgAction::Append)
            .value_delimiter(',')
            .default_values(names.clone())
            .value_parser(PossibleValuesParser::new(names).try_map(|name| name.parse::<PollKind>()))
    }

    /// Makes `--strip-mine` accept a list.
    pub fn allow_strip_mine_list(strip_mine: Arg) -> Arg {
        strip_mine.value_name("N,...").action(ArgAction::Append).value_delimiter(',')
    }
}

impl FromArgMatches for PollConfigList {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        // `None` is the default without `--strip-mine`: the compiler selects each strip's length.
        let strip_lengths = match matches.get_many("strip_mine") {
            Some(lengths) => lengths.copied().map(Some).collect(),
            None => vec![None],
        };
        let mut poll_configs = Vec::new();
        for &kind in matches.get_many("poll").into_iter().flatten() {
            for &strip_mine in &strip_lengths {
                poll_configs.push(PollConfig { kind, strip_mine });
            }
        }
        Ok(Self(poll_configs))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for PollConfigList {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
