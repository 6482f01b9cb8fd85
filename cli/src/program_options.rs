//! The options that name a module, its entry point, its arguments and its WASI environment.

use crate::value_parsers::create_enum_parser;
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use stillpoint_launcher::value_parsers::{parse_directory_mapping, parse_variable};
use stillpoint_launcher::{Invocation, UnknownImports};

/// Which module to run, and how to call it.
#[derive(Args, Clone)]
pub struct ProgramOptions {
    /// Call this export with ARGS
    #[arg(long, value_name = "NAME", requires = "command")]
    invoke: Option<String>,
    /// Set an environment variable for the program; without a value, it is inherited
    #[arg(long, value_name = "NAME[=VALUE]", requires = "command")]
    env: Vec<OsString>,
    /// Let the program read and write within a directory
    #[arg(long, value_name = "HOST[::GUEST]", requires = "command")]
    #[arg(value_parser = OsStringValueParser::new().try_map(parse_directory_mapping))]
    dir: Vec<(PathBuf, String)>,
    /// Give each run of the program this file as its standard input
    #[arg(long, value_name = "FILE", requires = "command")]
    pub stdin: Option<PathBuf>,
    /// Whether to reject a module that imports an undefined function, or to trap if that is called
    #[arg(long, default_value_t, value_name = "ACTION", value_parser = create_enum_parser::<UnknownImports>())]
    unknown_imports: UnknownImports,
    /// The module (binary or text; `-` for standard input), and then the program's arguments
    #[arg(value_name = "FILE [ARGS]", trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl ProgramOptions {
    /// Returns the single-threaded invocation of the module on the command line, if there is one. The program's
    /// name is the module's path.
    pub fn to_invocation(&self) -> Option<Invocation> {
        let (module_path, arguments) = self.command.split_first()?;
        Some(self.build_invocation(module_path, arguments))
    }

    /// Builds a single-threaded invocation of `module_path` with `arguments`, under these options.
    pub fn build_invocation(&self, module_path: &OsStr, arguments: &[OsString]) -> Invocation {
        let invocation = Invocation {
            module_path: module_path.into(),
            export_name: self.invoke.clone(),
            variables: self.env.iter().map(|variable| parse_variable(variable)).collect(),
            directories: self.dir.clone(),
            stdin_path: self.stdin.clone(),
            unknown_imports: self.unknown_imports,
            thread_count: 1,
            ..Invocation::default()
        };
        invocation.with_arguments(arguments.to_vec())
    }
}
