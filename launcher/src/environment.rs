//! An environment variable that is passed to a program.

use std::ffi::OsString;

/// The argument of `--env`. An inherited value may be a secret that must not appear in a file or on a command
/// line, so it is never stored here.
#[derive(Clone, Debug)]
pub struct EnvironmentVariable {
    /// The variable's name.
    pub name: OsString,
    /// The value after `=`. Without one, the variable is inherited from this process's environment.
    pub literal_value: Option<OsString>,
}

impl EnvironmentVariable {
    /// Returns the variable's value, or `None` for an inherited variable that is not set.
    pub fn get_value(&self) -> Option<OsString> {
        self.literal_value.clone().or_else(|| std::env::var_os(&self.name))
    }

    /// Formats the variable as `NAME=VALUE`, or as `NAME` if it is inherited.
    pub fn to_argument(&self) -> OsString {
        match &self.literal_value {
            Some(value) => [&*self.name, value].join("=".as_ref()),
            None => self.name.clone(),
        }
    }
}
