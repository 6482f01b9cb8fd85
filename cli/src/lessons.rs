//! The programs of the tutorial.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::ffi::OsString;
use strum::VariantArray;

#[derive(Clone, Copy, strum::IntoStaticStr, strum::EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Lesson {
    Cheney,
    CardTable,
    Tricolor,
    LostObject,
    FloatingGarbage,
    StaleWord,
    Cycle,
    SlowLoop,
}

impl Lesson {
    /// Returns a parser of the lessons that `safepoints` runs if `is_for_safepoints`, and otherwise of those that
    /// `visualize` runs.
    pub fn create_parser(is_for_safepoints: bool) -> impl TypedValueParser<Value = Self> {
        let lessons =
            Self::VARIANTS.iter().filter(|lesson| matches!(lesson, Self::SlowLoop) == is_for_safepoints);
        PossibleValuesParser::new(lessons.map(<&str>::from)).try_map(|name| name.parse::<Self>())
    }

    pub fn get_file_name(self) -> OsString {
        format!("{}.wat", <&str>::from(self)).into()
    }

    pub fn get_source(self) -> &'static str {
        match self {
            Self::Cheney => include_str!("../lessons/cheney.wat"),
            Self::CardTable => include_str!("../lessons/card-table.wat"),
            Self::Tricolor => include_str!("../lessons/tricolor.wat"),
            Self::LostObject => include_str!("../lessons/lost-object.wat"),
            Self::FloatingGarbage => include_str!("../lessons/floating-garbage.wat"),
            Self::StaleWord => include_str!("../lessons/stale-word.wat"),
            Self::Cycle => include_str!("../lessons/cycle.wat"),
            Self::SlowLoop => include_str!("../lessons/slow-loop.wat"),
        }
    }
}
