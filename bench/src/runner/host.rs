//! Describes the host machine, and reads its CPU load.

use procfs_core::{ExplicitSystemInfo, FromReadSI, KernelStats};
use rustix::param::{clock_ticks_per_second, page_size};
use rustix::thread::sched_getaffinity;
use serde::{Deserialize, Serialize};

/// The properties of the host that affect measurements.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostInfo {
    pub processor: String,
    #[serde(rename = "cores")]
    pub core_count: usize,
    pub kernel: String,
    /// Whether Stillpoint was built with debug assertions, which slow the collector.
    #[serde(rename = "debug_build")]
    pub is_debug_build: bool,
}

impl HostInfo {
    pub fn detect() -> Self {
        let cpu_info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model_field = cpu_info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        Self {
            processor: model_field.map_or("an unknown processor", |(_, name)| name.trim()).to_owned(),
            core_count: std::thread::available_parallelism().map_or(1, usize::from),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            is_debug_build: cfg!(debug_assertions),
        }
    }
}

/// Returns the mean busy time since boot of the cores in this process's affinity mask, and the number of
/// those cores. Time stolen by a hypervisor counts as busy.
pub fn read_busy_seconds() -> Option<(f64, usize)> {
    let ticks_per_second = clock_ticks_per_second();
    let system_info = ExplicitSystemInfo {
        boot_time_secs: 0,
        ticks_per_second,
        page_size: page_size() as u64,
        is_little_endian: true,
    };
    let kernel_stats = KernelStats::from_file("/proc/stat", &system_info).ok()?;
    let affinity_mask = sched_getaffinity(None).ok()?;
    let mut busy_ticks = 0;
    for (core_index, ticks) in kernel_stats.cpu_time.iter().enumerate() {
        if affinity_mask.is_set(core_index) {
            busy_ticks += ticks.user + ticks.nice + ticks.system + ticks.steal.unwrap_or(0);
        }
    }
    let core_count = affinity_mask.count() as usize;
    Some((busy_ticks as f64 / ticks_per_second as f64 / core_count as f64, core_count))
}
