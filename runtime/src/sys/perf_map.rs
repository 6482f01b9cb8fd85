//! `/tmp/perf-PID.map`, which names compiled code for Linux's `perf`.

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

/// `perf` reads one map for each process, so all engines of the process share it.
static PROCESS_MAP: Mutex<Option<Arc<PerfMap>>> = Mutex::new(None);

pub(crate) struct PerfMap {
    /// A forked child inherits [`PROCESS_MAP`], and must create a map of its own.
    process_id: u32,
    /// `None` after a failed write, which may have left part of a line.
    file: Mutex<Option<File>>,
}

/// Creates a file at `path`, after removing the map of an earlier process with this ID, or a symbolic link
/// that another user has placed there.
fn replace_file(path: &str) -> io::Result<File> {
    if let Err(error) = std::fs::remove_file(path)
        && error.kind() != io::ErrorKind::NotFound
    {
        return Err(error);
    }
    // `create_new` follows no link. The file is private, since its addresses would help to defeat ASLR.
    File::options().append(true).create_new(true).mode(0o600).open(path)
}

/// Appends `line` to `file`. Fails instead of writing past `ulimit -f`, which would raise `SIGXFSZ`.
fn append_line(file: &mut File, line: &str) -> io::Result<()> {
    if let Some(size_limit) = getrlimit(Resource::Fsize).current
        && file.metadata()?.len() + line.len() as u64 > size_limit
    {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    file.write_all(line.as_bytes())
}

impl PerfMap {
    /// Returns this process's map, which the first call creates.
    pub fn open() -> io::Result<Arc<Self>> {
        let process_id = std::process::id();
        let mut process_map = PROCESS_MAP.lock();
        if let Some(map) = &*process_map
            && map.process_id == process_id
        {
            return Ok(map.clone());
        }
        let path = format!("/tmp/perf-{process_id}.map");
        let file = replace_file(&path)
            .map_err(|cause| io::Error::new(cause.kind(), format!("cannot create {path}: {cause}")))?;
        let map = Arc::new(Self { process_id, file: Mutex::new(Some(file)) });
        *process_map = Some(map.clone());
        Ok(map)
    }

    /// Names `size` bytes of code at `address`. A failed write closes the map, and does not affect the
    /// program.
    pub fn add_symbol(&self, address: usize, size: usize, name: &str) {
        let line = format!("{address:x} {size:x} {}\n", name.escape_debug());
        let mut open_file = self.file.lock();
        if let Some(file) = &mut *open_file
            && append_line(file, &line).is_err()
        {
            *open_file = None;
        }
    }
}
