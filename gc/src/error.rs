//! The error types of the heap and of its configuration.

use bytesize::ByteSize;
use std::fmt;
use std::ops::RangeInclusive;

/// The reason that a heap operation failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum HeapError {
    /// The allocation does not fit even after a full collection, or repeated collections of the whole heap free
    /// so little that the GC overhead limit is exceeded.
    #[error("out of memory: no room for {requested} more bytes in a heap limited to {limit} bytes, of which {live} are live and {free} are free", free = limit.saturating_sub(*live))]
    OutOfMemory {
        /// The size of the allocation, in bytes.
        requested: usize,
        /// The bytes in use, which include any garbage that has not been collected.
        live: usize,
        /// The heap limit, in bytes.
        limit: usize,
    },
    /// The requested array length exceeds the maximum that a header can hold.
    #[error("out of memory: an array of {0} elements is past the limit of {max}", max = i32::MAX)]
    TooLong(u32),
    /// A request to switch collectors at run time was rejected for the given reason. The collector is
    /// unchanged.
    #[error("cannot switch the collector: {0}")]
    CannotSwitch(&'static str),
    /// The verifier found a violated invariant.
    #[error("heap verification failed: {0}")]
    Corrupt(String),
}

/// Options that contradict each other or are out of range. The message names each option and its value.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

impl ConfigError {
    /// Returns an error with `message` if `is_invalid`. The message is formatted only in that case.
    pub fn reject_if(is_invalid: bool, message: fmt::Arguments) -> Result<(), Self> {
        if is_invalid { Err(Self(message.to_string())) } else { Ok(()) }
    }

    /// Returns an error if `bytes`, the value of `option`, is outside `range`. `subject` is what the message
    /// calls that value, such as "the heap limit".
    pub fn check_size(
        option: &str,
        bytes: usize,
        subject: &str,
        range: RangeInclusive<usize>,
    ) -> Result<(), Self> {
        let min_size = ByteSize(*range.start() as u64);
        let max_size = ByteSize(*range.end() as u64);
        Self::reject_if(
            !range.contains(&bytes),
            format_args!(
                "`{option} {bytes}` is out of range: {subject} must be from {min_size} to {max_size}"
            ),
        )
    }
}
