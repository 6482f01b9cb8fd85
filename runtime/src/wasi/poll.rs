//! `poll_oneoff`, and interruptible waits for clocks and descriptors.
//!
//! Here, to *poll* is to call `poll(2)`, not to check for a safepoint. An *interrupt* is a request to abort
//! the Wasm call, such as from the host or at a deadline.

use super::WasiCall;
use super::abi::{self, WasiError, WasiResult};
use super::descriptors::DescriptorHandle;
use super::streams::InputStream;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, ioctl_fionread};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The interval at which a blocked call checks for an interrupt. It must be less than one second, since only
/// its nanoseconds are passed to `poll`.
const INTERRUPT_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// The size of a `subscription` record, in 8-byte words.
const SUBSCRIPTION_WORDS: usize = 6;
/// Bounds the host memory that one call allocates.
const MAX_SUBSCRIPTIONS: u32 = 1 << 16;
const CLOCK_FLAG_ABSOLUTE: u64 = 1;

const EVENT_TYPE_CLOCK: u8 = 0;
const EVENT_TYPE_FD_READ: u8 = 1;
const EVENT_TYPE_FD_WRITE: u8 = 2;

/// The condition that one subscription waits for.
enum Subscription {
    /// This duration has elapsed since the start of the call.
    Timeout(Duration),
    /// A handle that has an OS descriptor is ready.
    Readiness(Arc<DescriptorHandle>, PollFlags),
    /// The event is known without waiting.
    Immediate(PollEvent),
}

#[derive(Clone, Copy, Default)]
struct PollEvent {
    error: Option<Errno>,
    /// The number of bytes that can be read or written. It is 1 if a descriptor is ready and the number is
    /// unknown, which it always is for a write.
    byte_count: u64,
    has_hung_up: bool,
}

impl PollEvent {
    fn from_error(errno: Errno) -> Self {
        Self { error: Some(errno), ..Self::default() }
    }

    /// Returns the event for `poll_fd`, which was polled for `flags`, if it is ready.
    fn from_poll(poll_fd: &PollFd, flags: PollFlags) -> Option<Self> {
        let ready_flags = poll_fd.revents();
        if ready_flags.is_empty() {
            return None;
        }
        if ready_flags.contains(PollFlags::NVAL) {
            return Some(Self::from_error(Errno::BADF));
        }
        let byte_count = if flags == PollFlags::IN { ioctl_fionread(poll_fd).unwrap_or(1) } else { 1 };
        Some(Self { error: None, byte_count, has_hung_up: ready_flags.contains(PollFlags::HUP) })
    }

    /// Encodes the event as an `event` record.
    fn encode_record(self, user_data: u64, event_type: u8) -> Vec<u8> {
        let errno = self.error.map_or(0, abi::encode_errno);
        let errno_and_type = u64::from(errno) | u64::from(event_type) << u16::BITS;
        abi::encode_record(&[user_data, errno_and_type, self.byte_count, self.has_hung_up.into()])
    }
}

impl WasiCall<'_> {
    /// Waits until one of `poll_fds` is ready, or `timeout` has elapsed since `start_time`. Fails if the thread is
    /// interrupted.
    fn poll_descriptors(
        &self,
        poll_fds: &mut [PollFd],
        start_time: Instant,
        timeout: Duration,
    ) -> WasiResult {
        loop {
            let remaining_time = timeout.saturating_sub(start_time.elapsed());
            let poll_time = remaining_time.min(INTERRUPT_CHECK_INTERVAL);
            let poll_timeout = Timespec { tv_sec: 0, tv_nsec: poll_time.subsec_nanos().into() };
            match rustix::event::poll(poll_fds, Some(&poll_timeout)) {
                Ok(0) if remaining_time <= INTERRUPT_CHECK_INTERVAL => return Ok(()),
                Ok(0) | Err(Errno::INTR) => self.thread.check_interrupt()?,
                Ok(_) => return Ok(()),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Waits up to `timeout` for input on `fd`, and returns whether a read would complete without blocking.
    pub(super) fn wait_for_input(&self, fd: BorrowedFd, timeout: Duration) -> WasiResult<bool> {
        let mut poll_fds = [PollFd::new(&fd, PollFlags::IN)];
        self.poll_descriptors(&mut poll_fds, Instant::now(), timeout)?;
        Ok(!poll_fds[0].revents().is_empty())
    }

    fn create_clock_subscription(
        &self,
        clock_id: u32,
        time: Duration,
        flags: u64,
    ) -> WasiResult<Subscription> {
        let now = self.read_clock(clock_id)?;
        let is_absolute = flags & CLOCK_FLAG_ABSOLUTE != 0;
        let timeout = if is_absolute { time.saturating_sub(now) } else { time };
        Ok(Subscription::Timeout(timeout))
    }

    fn create_fd_subscription(&self, fd: u32, flags: PollFlags) -> WasiResult<Subscription> {
        let handle = self.wasi.descriptors.get(fd)?;
        Ok(match &*handle {
            DescriptorHandle::Input(_) if flags == PollFlags::OUT => return Err(Errno::BADF.into()),
            DescriptorHandle::Output(_) if flags == PollFlags::IN => return Err(Errno::BADF.into()),
            DescriptorHandle::Input(InputStream::Empty) => {
                Subscription::Immediate(PollEvent { has_hung_up: true, ..PollEvent::default() })
            }
            _ if handle.get_fd().is_some() => Subscription::Readiness(handle, flags),
            // A `Read` or `Write` that the embedder has supplied cannot be polled, so it is always reported
            // as ready.
            _ => Subscription::Immediate(PollEvent { byte_count: 1, ..PollEvent::default() }),
        })
    }

    /// Decodes a `subscription` record. An invalid descriptor or clock is reported in the subscription's event. Only
    /// an unknown event type fails the call.
    fn decode_subscription(&self, record: &[u64; SUBSCRIPTION_WORDS]) -> WasiResult<Subscription> {
        let &[_user_data, event_type, clock_id_or_fd, time_ns, _precision, clock_flags] = record;
        let id = clock_id_or_fd as u32;
        let subscription = match event_type as u8 {
            EVENT_TYPE_CLOCK => {
                self.create_clock_subscription(id, Duration::from_nanos(time_ns), clock_flags)
            }
            EVENT_TYPE_FD_READ => self.create_fd_subscription(id, PollFlags::IN),
            EVENT_TYPE_FD_WRITE => self.create_fd_subscription(id, PollFlags::OUT),
            _ => return Err(Errno::INVAL.into()),
        };
        match subscription {
            Err(WasiError::Errno(errno)) => Ok(Subscription::Immediate(PollEvent::from_error(errno))),
            subscription => subscription,
        }
    }

    /// Waits until at least one of `subscriptions` has an event, and returns the event of each, if it has one.
    fn wait_for_events(&self, subscriptions: &[Subscription]) -> WasiResult<Vec<Option<PollEvent>>> {
        let start_time = Instant::now();
        let mut min_timeout = Duration::MAX;
        let mut poll_fds = Vec::new();
        for subscription in subscriptions {
            match subscription {
                Subscription::Timeout(timeout) => min_timeout = min_timeout.min(*timeout),
                Subscription::Readiness(handle, flags) => {
                    poll_fds.push(PollFd::from_borrowed_fd(handle.require_fd()?, *flags));
                }
                Subscription::Immediate(_) => min_timeout = Duration::ZERO,
            }
        }
        self.poll_descriptors(&mut poll_fds, start_time, min_timeout)?;

        let elapsed = start_time.elapsed();
        let mut poll_fds = poll_fds.iter();
        let get_event = |subscription: &Subscription| match subscription {
            Subscription::Timeout(timeout) => (*timeout <= elapsed).then(PollEvent::default),
            Subscription::Readiness(_, flags) => PollEvent::from_poll(poll_fds.next()?, *flags),
            Subscription::Immediate(event) => Some(*event),
        };
        Ok(subscriptions.iter().map(get_event).collect())
    }

    pub(super) fn poll_oneoff(
        &self,
        subscriptions_pointer: u32,
        events_pointer: u32,
        subscription_count: u32,
        result_pointer: u32,
    ) -> WasiResult {
        if !(1..=MAX_SUBSCRIPTIONS).contains(&subscription_count) {
            return Err(Errno::INVAL.into());
        }
        let words =
            self.read_words(subscriptions_pointer, SUBSCRIPTION_WORDS * subscription_count as usize)?;
        let (subscription_records, _) = words.as_chunks::<SUBSCRIPTION_WORDS>();
        let mut subscriptions = Vec::new();
        for record in subscription_records {
            subscriptions.push(self.decode_subscription(record)?);
        }
        let events = self.wait_for_events(&subscriptions)?;

        let mut event_records = Vec::new();
        for (&[user_data, event_type, ..], event) in subscription_records.iter().zip(events) {
            if let Some(event) = event {
                event_records.push(event.encode_record(user_data, event_type as u8));
            }
        }
        self.write_bytes(events_pointer, &event_records.concat())?;
        self.write_size(result_pointer, event_records.len())
    }
}
