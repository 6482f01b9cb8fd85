//! A temporary working directory for the command.

use super::create_command;
use std::path::PathBuf;
use std::process::{Command, Output};
use tempfile::TempDir;

/// Commands run in its subdirectory `work`, so that `..` is temporary too.
pub struct Workspace(TempDir);

impl Workspace {
    pub fn new() -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        std::fs::create_dir(workspace.get_path("")).unwrap();
        workspace
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join("work").join(name)
    }

    /// Writes the file `name`, and creates its parent directories.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.get_path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.get_path(name)).unwrap()).into_owned()
    }

    pub fn create_symlink(&self, name: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.get_path(name)).unwrap();
    }

    /// Builds a `stillpoint` command that runs in the workspace. `arguments` are separated by spaces.
    pub fn build_command(&self, arguments: &str) -> Command {
        let mut command = create_command();
        command.args(arguments.split_whitespace()).current_dir(self.get_path(""));
        command
    }

    pub fn run(&self, arguments: &str) -> Output {
        self.build_command(arguments).output().unwrap()
    }
}
