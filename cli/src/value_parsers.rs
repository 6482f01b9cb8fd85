//! Parsers of option values that several commands share.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::fmt::Debug;
use std::str::FromStr;
use std::time::Duration;
use strum::VariantNames;

/// The maximum value of `--threads`.
const MAX_THREAD_COUNT: u64 = 1024;

/// Creates a parser for the variant names of `T`, which clap lists as the possible values.
pub fn create_enum_parser<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err: Debug> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS)
        .map(|name| name.parse().expect("clap accepts only the variant names"))
}

/// Parses a duration, and rejects zero.
pub fn parse_positive_duration(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    anyhow::ensure!(!duration.is_zero(), "the duration must be above zero");
    Ok(duration)
}

/// Creates a parser for `--threads`, the number of instances of the module to run concurrently.
pub fn create_thread_count_parser() -> clap::builder::RangedU64ValueParser<usize> {
    (1..=MAX_THREAD_COUNT).into()
}
