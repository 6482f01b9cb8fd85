//! The WASI calls for arguments, environment variables, clocks, random numbers and scheduling.
//!
//! Each `pub(super)` method other than `read_clock` implements the WASI function of that name. A `*_pointer`
//! is an address in the program's memory.

use super::WasiCall;
use super::abi::WasiResult;
use rustix::io::Errno;
use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

/// The OS clocks, indexed by WASI's `clockid`.
const CLOCKS: [ClockId; 4] =
    [ClockId::Realtime, ClockId::Monotonic, ClockId::ProcessCPUTime, ClockId::ThreadCPUTime];

fn decode_clock_id(clock_id: u32) -> WasiResult<ClockId> {
    Ok(*CLOCKS.get(clock_id as usize).ok_or(Errno::INVAL)?)
}

/// A negative `time` becomes zero.
fn to_duration(time: Timespec) -> Duration {
    time.try_into().unwrap_or_default()
}

impl WasiCall<'_> {
    /// Writes the number of `strings`, and their total size including a NUL terminator for each.
    fn write_string_sizes(&self, strings: &[OsString], count_pointer: u32, size_pointer: u32) -> WasiResult {
        self.write_size(count_pointer, strings.len())?;
        self.write_size(size_pointer, strings.iter().map(|string| string.len() + 1).sum())
    }

    /// Writes the NUL-terminated `strings` at `buffer_pointer`, and a pointer to each at `array_pointer`.
    fn write_strings(
        &self,
        strings: &[OsString],
        mut array_pointer: u32,
        mut buffer_pointer: u32,
    ) -> WasiResult {
        for string in strings {
            let terminated_string = [string.as_bytes(), &[0]].concat();
            self.write_bytes(array_pointer, &buffer_pointer.to_le_bytes())?;
            self.write_bytes(buffer_pointer, &terminated_string)?;
            array_pointer = array_pointer.wrapping_add(size_of::<u32>() as u32);
            buffer_pointer = buffer_pointer.wrapping_add(terminated_string.len() as u32);
        }
        Ok(())
    }

    /// Writes `time` as a `u64` of nanoseconds.
    fn write_timestamp(&self, pointer: u32, time: Duration) -> WasiResult {
        self.write_bytes(pointer, &(time.as_nanos() as u64).to_le_bytes())
    }

    pub(super) fn args_sizes_get(&self, count_pointer: u32, size_pointer: u32) -> WasiResult {
        self.write_string_sizes(&self.wasi.args, count_pointer, size_pointer)
    }

    pub(super) fn args_get(&self, array_pointer: u32, buffer_pointer: u32) -> WasiResult {
        self.write_strings(&self.wasi.args, array_pointer, buffer_pointer)
    }

    pub(super) fn environ_sizes_get(&self, count_pointer: u32, size_pointer: u32) -> WasiResult {
        self.write_string_sizes(&self.wasi.env, count_pointer, size_pointer)
    }

    pub(super) fn environ_get(&self, array_pointer: u32, buffer_pointer: u32) -> WasiResult {
        self.write_strings(&self.wasi.env, array_pointer, buffer_pointer)
    }

    /// Returns the time of a WASI clock. The monotonic clock counts from the creation of the WASI context.
    pub(super) fn read_clock(&self, clock_id: u32) -> WasiResult<Duration> {
        Ok(match decode_clock_id(clock_id)? {
            ClockId::Monotonic => self.wasi.start_time.elapsed(),
            clock => to_duration(clock_gettime(clock)),
        })
    }

    pub(super) fn clock_time_get(&self, clock_id: u32, _precision: u64, result_pointer: u32) -> WasiResult {
        self.write_timestamp(result_pointer, self.read_clock(clock_id)?)
    }

    pub(super) fn clock_res_get(&self, clock_id: u32, result_pointer: u32) -> WasiResult {
        let resolution = to_duration(clock_getres(decode_clock_id(clock_id)?));
        self.write_timestamp(result_pointer, resolution)
    }

    pub(super) fn random_get(&self, buffer_pointer: u32, buffer_length: u32) -> WasiResult {
        let mut bytes = self.allocate_checked_buffer(buffer_pointer, buffer_length as usize)?;
        if self.is_deterministic {
            self.wasi.seeded_random.lock().fill(&mut bytes);
        } else {
            getrandom::fill(&mut bytes).map_err(|_| Errno::IO)?;
        }
        self.write_bytes(buffer_pointer, &bytes)
    }

    pub(super) fn sched_yield(&self) -> WasiResult {
        std::thread::yield_now();
        Ok(())
    }

    pub(super) fn proc_raise(&self, _signal: u32) -> WasiResult {
        Err(Errno::NOTSUP.into())
    }
}
