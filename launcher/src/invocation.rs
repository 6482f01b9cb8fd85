//! The inputs of a run: the export to call, its arguments, environment variables and directories.

use crate::environment::EnvironmentVariable;
use crate::error::UsageError;
use crate::files::WritableDirectories;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::{Path, PathBuf};
use stillpoint::wasi::Wasi;

/// The policy for a function import that has no definition.
#[derive(Clone, Copy, Debug, Default, PartialEq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum UnknownImports {
    /// Instantiation fails.
    #[default]
    Refuse,
    /// Instantiation succeeds, and a call to the import traps.
    Trap,
}

/// The options with which a module is run.
#[derive(Clone, Debug, Default)]
pub struct Invocation {
    /// The module's path, which the program receives as its name.
    pub module_path: PathBuf,
    /// The export to call. The default is `_start`.
    pub export_name: Option<String>,
    /// The arguments of the export [`Self::export_name`].
    pub export_args: Vec<String>,
    /// The arguments that the program receives through WASI, after its name.
    pub wasi_args: Vec<OsString>,
    /// The program's environment variables.
    pub variables: Vec<EnvironmentVariable>,
    /// The host path and the guest path of each directory that the program may access.
    pub directories: Vec<(PathBuf, String)>,
    /// The file that each instance reads as its standard input. The default is this process's standard input.
    pub stdin_path: Option<PathBuf>,
    /// Whether the default for `stdin_path` is an empty input instead.
    pub has_empty_stdin: bool,
    /// The policy for function imports that have no definition.
    pub unknown_imports: UnknownImports,
    /// The number of instances to run concurrently, each on its own thread. At least one is run.
    pub thread_count: usize,
    /// A directory in which each instance writes its standard output to a separate file.
    pub stdout_directory: Option<PathBuf>,
}

/// Returns the path of the file that the instance `instance_index` writes in `directory`, which is
/// [`Invocation::stdout_directory`].
pub fn get_stdout_path(directory: &Path, instance_index: usize) -> PathBuf {
    directory.join(format!("{instance_index}.out"))
}

impl Invocation {
    /// Passes `arguments` to the export if [`Self::export_name`] is set, and otherwise through WASI.
    pub fn with_arguments(self, arguments: Vec<OsString>) -> Self {
        if self.export_name.is_some() {
            let export_args = arguments.iter().map(|argument| argument.display().to_string()).collect();
            Self { export_args, ..self }
        } else {
            Self { wasi_args: arguments, ..self }
        }
    }

    /// Returns the arguments that follow the module's path on a command line.
    pub fn iter_arguments(&self) -> impl Iterator<Item = &OsStr> {
        self.export_args.iter().map(OsStr::new).chain(self.wasi_args.iter().map(OsString::as_os_str))
    }

    /// Returns the variables whose values come from this process's environment.
    pub fn get_inherited_variables(&self) -> impl Iterator<Item = &EnvironmentVariable> {
        self.variables.iter().filter(|variable| variable.literal_value.is_none())
    }

    /// Returns whether an undefined import traps when it is called, instead of failing instantiation.
    pub fn traps_unknown_imports(&self) -> bool {
        self.unknown_imports == UnknownImports::Trap
    }

    /// Returns the `stillpoint run` options for the export, variables, directories, import policy and standard input.
    pub fn to_run_options(&self) -> impl Iterator<Item = OsString> {
        let import_policy = self.traps_unknown_imports().then(|| "--unknown-imports=trap".into());
        let stdin = self
            .stdin_path
            .as_ref()
            .map(|path| OsString::from_iter([OsStr::new("--stdin="), path.as_os_str()]));
        self.to_wasmtime_compatible_options().chain(import_policy).chain(stdin)
    }

    /// Returns the `--invoke`, `--env` and `--dir` options, which have the same syntax in Wasmtime.
    pub fn to_wasmtime_compatible_options(&self) -> impl Iterator<Item = OsString> {
        let mut options = Vec::new();
        if let Some(name) = &self.export_name {
            options.push(OsString::from(format!("--invoke={name}")));
        }
        for variable in &self.variables {
            let mut option = OsString::from("--env=");
            option.push(variable.to_argument());
            options.push(option);
        }
        for (host_path, guest_path) in &self.directories {
            let mut option = OsString::from("--dir=");
            option.push(host_path);
            option.push("::");
            option.push(guest_path);
            options.push(option);
        }
        options.into_iter()
    }

    /// Returns the host path of each of [`Self::directories`].
    pub fn get_host_directories(&self) -> impl Iterator<Item = &Path> {
        self.directories.iter().map(|(host_path, _)| host_path.as_path())
    }

    /// Checks that each host path in `directories` is a directory that no program could have redirected with a
    /// symbolic link. Each run must repeat this, since the previous run may have created links.
    pub fn open_directories(&self) -> Result<WritableDirectories, UsageError> {
        WritableDirectories::open(self.get_host_directories()).map_err(|error| UsageError(error.to_string()))
    }

    /// Creates the file of the instance `instance_index` in `stdout_directory`, if that is set.
    pub(crate) fn create_stdout_file(
        &self,
        instance_index: usize,
        writable_directories: &WritableDirectories,
    ) -> Result<Option<File>, UsageError> {
        let Some(directory) = &self.stdout_directory else { return Ok(None) };
        let path = get_stdout_path(directory, instance_index);
        match writable_directories.resolve_path(&path).and_then(|location| location.create()) {
            Ok(file) => Ok(Some(file)),
            Err(error) => Err(UsageError(format!("cannot write {}: {error}", path.display()))),
        }
    }

    /// Like [`Self::open_stdin_file`], for a caller that has not opened the program's directories.
    pub fn open_own_stdin_file(&self) -> Result<Option<File>, UsageError> {
        if self.stdin_path.is_none() { Ok(None) } else { self.open_stdin_file(&self.open_directories()?) }
    }

    /// Opens `stdin_path`, if that is set. It must be a regular file, so that every run reads the same bytes.
    pub fn open_stdin_file(
        &self,
        writable_directories: &WritableDirectories,
    ) -> Result<Option<File>, UsageError> {
        let Some(path) = &self.stdin_path else { return Ok(None) };
        let open_file = || {
            let location = writable_directories.resolve_path(path)?;
            if location.get_metadata().is_some_and(|metadata| !metadata.is_file()) {
                return Err(std::io::Error::other(
                    "`--stdin` needs a regular file, which each run can read again",
                ));
            }
            location.open_to_read()
        };
        open_file().map(Some).map_err(|error| UsageError(format!("cannot read {}: {error}", path.display())))
    }

    /// Creates the WASI context of one instance. `stdout_file` replaces the process's standard output.
    pub(crate) fn create_wasi(&self, stdout_file: Option<File>) -> Result<Wasi, UsageError> {
        let mut args = vec![self.module_path.clone().into_os_string()];
        args.extend_from_slice(&self.wasi_args);
        let mut env = Vec::new();
        for variable in &self.variables {
            if let Some(value) = variable.get_value() {
                env.push((variable.name.clone(), value));
            }
        }
        let mut wasi = Wasi::from_os_strings(args, &env);
        if !self.has_empty_stdin {
            wasi = wasi.with_inherited_stdin();
        }
        if let Some(file) = stdout_file {
            wasi = wasi.with_stdout(file);
        }
        for (host_path, guest_path) in &self.directories {
            wasi = wasi.with_dir(host_path, guest_path).map_err(|error| {
                UsageError(format!("cannot open the directory {}: {error}", host_path.display()))
            })?;
        }
        Ok(wasi)
    }
}
