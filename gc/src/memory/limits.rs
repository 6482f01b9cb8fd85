//! The limits on the process's memory and address space: resource limits, cgroups and physical memory.

use super::{PAGE_BYTES, is_under_valgrind};
use procfs_core::FromRead;
use procfs_core::process::StatM;
use rustix::process::{Resource, getrlimit};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// The address space to assume under Valgrind, which provides at most 64 GiB to the program that it runs.
const VALGRIND_ADDRESS_SPACE_BYTES: usize = 48 << 30;
/// The size of the user half of the x86-64 address space.
const USER_ADDRESS_SPACE_BYTES: usize = 1 << 47;
/// A reservation whose size is flexible, such as the large-object region, may bring the mapped address space up
/// to this fraction (1/N) of the total. The rest stays available for the reservations whose size is fixed.
const SPARE_ADDRESS_SPACE_DIVISOR: usize = 4;

/// Returns the size of the pages that `get_page_count` selects from `/proc/self/statm`, or 0 if that file
/// cannot be read.
fn read_used_bytes(get_page_count: fn(StatM) -> u64) -> usize {
    let page_count = StatM::from_file("/proc/self/statm").map_or(0, get_page_count);
    page_count as usize * PAGE_BYTES
}

/// Returns the unused part of the limit on `resource`. `get_page_count` selects the pages that count
/// against it.
fn get_remaining_rlimit_bytes(resource: Resource, get_page_count: fn(StatM) -> u64) -> usize {
    match getrlimit(resource).current {
        Some(limit_bytes) => (limit_bytes as usize).saturating_sub(read_used_bytes(get_page_count)),
        None => usize::MAX,
    }
}

/// Returns the bytes of address space that the process may still map under `ulimit -v`.
pub fn get_available_address_space() -> usize {
    let remaining_bytes = get_remaining_rlimit_bytes(Resource::As, |usage| usage.size);
    if is_under_valgrind() { remaining_bytes.min(VALGRIND_ADDRESS_SPACE_BYTES) } else { remaining_bytes }
}

/// Returns the bytes of address space that a reservation whose size is flexible may take.
pub(crate) fn get_spare_address_space() -> usize {
    let mapped_bytes = read_used_bytes(|usage| usage.size);
    let total_bytes =
        get_available_address_space().saturating_add(mapped_bytes).min(USER_ADDRESS_SPACE_BYTES);
    (total_bytes / SPARE_ADDRESS_SPACE_DIVISOR).saturating_sub(mapped_bytes)
}

/// Returns the bytes of memory that the process may use: the minimum of the physical memory, the cgroup
/// limit, and two thirds of what remains under `ulimit -d`.
pub(crate) fn get_memory_limit() -> usize {
    let system_info = rustix::system::sysinfo();
    let physical_bytes = system_info.totalram as usize * system_info.mem_unit as usize;
    let cgroup_bytes = read_cgroup_limit(Path::new("/proc/self")).unwrap_or(usize::MAX);
    // `ulimit -d` also counts stacks and other committed memory that is never touched.
    let data_bytes = get_remaining_rlimit_bytes(Resource::Data, |usage| usage.data) / 3 * 2;
    physical_bytes.min(cgroup_bytes).min(data_bytes)
}

/// Returns the lowest memory limit among the cgroups of the process at `proc_directory` and those of their
/// ancestors that are visible to it.
///
/// The paths in the `cgroup` and `mountinfo` files are arbitrary bytes, which `procfs_core` neither accepts
/// nor unescapes.
fn read_cgroup_limit(proc_directory: &Path) -> Option<usize> {
    let cgroup_file = std::fs::read(proc_directory.join("cgroup")).ok()?;
    let mountinfo_file = std::fs::read(proc_directory.join("mountinfo")).ok()?;
    split_bytes(&mountinfo_file, b'\n')
        .filter_map(CgroupMemoryMount::parse)
        .filter_map(|mount| split_bytes(&cgroup_file, b'\n').find_map(|line| mount.read_limit(line)))
        .min()
}

fn split_bytes(bytes: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    bytes.split(move |&byte| byte == separator)
}

fn has_memory_controller(controllers: &[u8]) -> bool {
    split_bytes(controllers, b',').any(|name| name == b"memory")
}

/// Decodes a path in `mountinfo`, where whitespace and backslashes are three-digit octal escapes.
fn unescape_path(field: &[u8]) -> Option<PathBuf> {
    const ESCAPE_DIGIT_COUNT: usize = 3;
    let mut segments = split_bytes(field, b'\\');
    let mut path = segments.next()?.to_vec();
    for segment in segments {
        let (digits, literal_bytes) = segment.split_at_checked(ESCAPE_DIGIT_COUNT)?;
        let digits = str::from_utf8(digits).ok()?;
        path.push(u8::from_str_radix(digits, 8).ok()?);
        path.extend(literal_bytes);
    }
    Some(OsString::from_vec(path).into())
}

/// A mount of a cgroup hierarchy that can limit memory.
struct CgroupMemoryMount {
    is_version_2: bool,
    /// The group that is mounted. A container mounts only its own part of the hierarchy.
    root_group: PathBuf,
    mount_point: PathBuf,
}

impl CgroupMemoryMount {
    /// Parses a line of `mountinfo`. Returns `None` for any other kind of mount.
    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = split_bytes(line, b' ').collect();
        let [_, _, _, root, mount_point, .., b"-", file_system, _, options] = fields[..] else { return None };
        let is_version_2 = match file_system {
            b"cgroup2" => true,
            b"cgroup" if has_memory_controller(options) => false,
            _ => return None,
        };
        Some(Self {
            is_version_2,
            root_group: unescape_path(root)?,
            mount_point: unescape_path(mount_point)?,
        })
    }

    /// Returns the lowest limit on a group and its ancestors. `line` is the group's line in
    /// `/proc/PID/cgroup`. Returns `None` if the group is outside this mount, or if there is no limit.
    fn read_limit(&self, line: &[u8]) -> Option<usize> {
        let fields: Vec<_> = line.splitn(3, |&byte| byte == b':').collect();
        let [hierarchy, controllers, group] = fields[..] else { return None };
        let file_name = if self.is_version_2 && hierarchy == b"0" {
            "memory.max"
        } else if !self.is_version_2 && has_memory_controller(controllers) {
            "memory.limit_in_bytes"
        } else {
            return None;
        };
        let read_group_limit = |group_path: &Path| {
            let text = std::fs::read_to_string(self.mount_point.join(group_path).join(file_name)).ok()?;
            // A group without a limit has "max", which does not parse.
            text.trim().parse::<usize>().ok()
        };
        let relative_path = Path::new(OsStr::from_bytes(group)).strip_prefix(&self.root_group).ok()?;
        relative_path.ancestors().filter_map(read_group_limit).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the limit of a mock process whose `cgroup` file is `groups`. The hierarchy's `root_group` is
    /// mounted on a directory with `files`, and `file_system` ends that mount's line in `mountinfo`.
    fn read_mock_cgroup_limit(
        groups: &str,
        root_group: &str,
        file_system: &str,
        files: &[(&str, &str)],
    ) -> Option<usize> {
        let directory = tempfile::tempdir().unwrap();
        let mount_point = directory.path();
        let mounts = format!(
            "1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 {root_group} {} rw - {file_system}\n",
            mount_point.display()
        );
        for (name, text) in [("cgroup", groups), ("mountinfo", &mounts)].iter().chain(files) {
            let path = mount_point.join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        read_cgroup_limit(mount_point)
    }

    #[test]
    fn lowest_ancestor_limit_applies_in_cgroup_v2() {
        let files = [("a/memory.max", "5000\n"), ("a/b/memory.max", "max\n"), ("a/b/c/memory.max", "9000\n")];
        assert_eq!(read_mock_cgroup_limit("0::/a/b/c\n", "/", "cgroup2 cgroup2 rw", &files), Some(5000));
        assert_eq!(read_mock_cgroup_limit("0::/other\n", "/", "cgroup2 cgroup2 rw", &files), None);
    }

    #[test]
    fn paths_are_bytes_and_mount_paths_are_unescaped() {
        let directory = tempfile::tempdir().unwrap();
        let proc_directory = directory.path();
        // The paths contain spaces, a backslash, a colon and invalid UTF-8. `mountinfo` also has a malformed
        // line and an empty source field.
        let group_directory = proc_directory.join(OsStr::from_bytes(b"mount \\point\xff/group:\xfe"));
        std::fs::create_dir_all(&group_directory).unwrap();
        std::fs::write(group_directory.join("memory.max"), "600\n").unwrap();
        std::fs::write(proc_directory.join("cgroup"), b"3:cpu:/\xfd\n0::/my root/group:\xfe\n").unwrap();
        let mounts = [
            b"1 0 8:1 / /media/\xfc rw - vfat /dev/sdb rw\nmalformed\n2 1 0:9 /my\\040root ",
            proc_directory.as_os_str().as_bytes(),
            b"/mount\\040\\134point\xff rw shared:4 - cgroup2  rw\n",
        ];
        std::fs::write(proc_directory.join("mountinfo"), mounts.concat()).unwrap();
        assert_eq!(read_cgroup_limit(proc_directory), Some(600));
    }

    #[test]
    fn container_limit_is_read_from_the_mount_root() {
        assert_eq!(
            read_mock_cgroup_limit("0::/\n", "/", "cgroup2 cgroup2 rw", &[("memory.max", "700\n")]),
            Some(700)
        );
        // In cgroup v1 the container mounts its own group, and only a mount with the memory controller
        // counts.
        let groups = "5:cpu:/\n4:memory:/docker/1\n0::/\n";
        let files = [("memory.limit_in_bytes", "800\n")];
        assert_eq!(read_mock_cgroup_limit(groups, "/docker/1", "cgroup cgroup rw,memory", &files), Some(800));
        assert_eq!(read_mock_cgroup_limit(groups, "/docker/1", "cgroup cgroup rw,cpu", &files), None);
    }
}
