//! The worklist of gray objects, which the tracing threads share by work stealing.
//!
//! Each such thread, a *tracer*, works on a private *packet* of items. If another tracer is idle, the busy one
//! pushes half of its packet onto its own deque, from which the idle one steals. The items that pauses and
//! barriers shade go on a queue that all tracers share. Tracing is complete when the number of packets,
//! including the private ones, is zero.

use crate::memory::AddressRange;
use crate::mutator::SatbEntry;
use crate::object::{Object, PendingWork, REFERENCE_BYTES};
use crossbeam_deque::{Injector, Steal, Stealer, Worker};
use parking_lot::{Mutex, MutexGuard};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// A longer packet is split, because a pause may have to wait while one is reallocated.
const MAX_PACKET_LENGTH: usize = 16 << 10;
/// The newest items of such a packet, which are processed after the rest of it.
const DEFERRED_ITEM_COUNT: usize = 64;

/// A unit of work that the marker has yet to scan.
#[derive(Clone, Copy, Debug)]
pub(crate) enum GrayItem {
    /// An object that was unmarked when it was found. It may be listed more than once.
    Object(Object),
    /// An ambiguous root that has yet to be resolved to an object.
    AmbiguousWord(usize),
    /// Consecutive slots, such as the rest of a long array, which are scanned a chunk at a time.
    Slots { start: usize, slot_count: u32 },
    /// Dirty cards, or objects that became black without being scanned. The black objects in this range must
    /// be scanned.
    Cards { start: usize, size_bytes: u32 },
}

impl GrayItem {
    pub fn from_card_range(range: AddressRange) -> Self {
        debug_assert!(u32::try_from(range.len()).is_ok());
        Self::Cards { start: range.start, size_bytes: range.len() as u32 }
    }

    pub fn from_slot_range(range: AddressRange) -> Self {
        let slot_count = range.len() / REFERENCE_BYTES;
        debug_assert!(u32::try_from(slot_count).is_ok());
        Self::Slots { start: range.start, slot_count: slot_count as u32 }
    }
}

impl From<SatbEntry> for GrayItem {
    fn from(entry: SatbEntry) -> Self {
        match entry {
            SatbEntry::Object(object) => Self::Object(object),
            SatbEntry::Field(field) => Self::Slots { start: field.0, slot_count: 1 },
        }
    }
}

impl From<GrayItem> for PendingWork {
    fn from(item: GrayItem) -> Self {
        match item {
            GrayItem::Object(Object(address))
            | GrayItem::AmbiguousWord(address)
            | GrayItem::Slots { start: address, .. } => Self::Object(address),
            GrayItem::Cards { start, .. } => Self::Cards(start),
        }
    }
}

type WorkPacket<T> = Vec<T>;

/// One tracer's work-stealing deque.
struct PacketDeque<T> {
    /// The end that the tracer pushes and pops. A thread becomes the deque's tracer by holding this lock.
    worker: Mutex<Worker<WorkPacket<T>>>,
    /// The end that other tracers steal from.
    stealer: Stealer<WorkPacket<T>>,
}

impl<T> PacketDeque<T> {
    fn new() -> Self {
        let worker = Worker::new_lifo();
        let stealer = worker.stealer();
        Self { worker: Mutex::new(worker), stealer }
    }
}

pub(crate) struct Worklist<T = GrayItem> {
    shared_queue: Injector<WorkPacket<T>>,
    deques: Box<[PacketDeque<T>]>,
    /// The number of packets, including those that tracers are working on. Each update is `AcqRel` and pairs
    /// with the load in [`Self::packet_count`], so a thread that sees zero also sees every mark.
    packet_count: AtomicUsize,
    /// A hint that some tracer found no packet to take.
    has_idle_tracer: AtomicBool,
    /// The size of the objects that tracers have blackened. Relaxed: it is only a statistic until the world is
    /// stopped.
    marked_bytes: AtomicUsize,
    /// The concurrent work that has ever been done, by which assists are measured. Relaxed: it is only a statistic.
    work_bytes: AtomicUsize,
}

/// One tracer's handle to the worklist, which gives it exclusive use of a deque.
pub(crate) struct LocalWorklist<'a, T> {
    global_worklist: &'a Worklist<T>,
    deque: MutexGuard<'a, Worker<WorkPacket<T>>>,
}

impl<T: Clone> Worklist<T> {
    pub fn new(max_tracer_count: usize) -> Self {
        Self {
            shared_queue: Injector::new(),
            deques: (0..max_tracer_count).map(|_| PacketDeque::new()).collect(),
            packet_count: AtomicUsize::new(0),
            has_idle_tracer: AtomicBool::new(false),
            marked_bytes: AtomicUsize::new(0),
            work_bytes: AtomicUsize::new(0),
        }
    }

    /// Adds `packet` to the shared queue, unless it is empty.
    pub fn push_packet(&self, packet: WorkPacket<T>) {
        if !packet.is_empty() {
            self.packet_count.fetch_add(1, AcqRel);
            self.shared_queue.push(packet);
        }
    }

    /// Registers the caller as a tracer. Returns `None` if every deque already has a tracer.
    pub fn try_acquire_local(&self) -> Option<LocalWorklist<'_, T>> {
        let deque = self.deques.iter().find_map(|deque| deque.worker.try_lock())?;
        Some(LocalWorklist { global_worklist: self, deque })
    }

    /// Takes a packet from the shared queue, or else from any deque.
    fn steal_packet(&self) -> Option<WorkPacket<T>> {
        let steal_from_deques = || self.deques.iter().map(|deque| deque.stealer.steal()).collect();
        loop {
            match self.shared_queue.steal().or_else(steal_from_deques) {
                Steal::Success(packet) => return Some(packet),
                Steal::Empty => return None,
                Steal::Retry => {}
            }
        }
    }

    pub fn marked_bytes(&self) -> usize {
        self.marked_bytes.load(Relaxed)
    }

    pub(super) fn record_marked_bytes(&self, marked_bytes: usize) {
        self.marked_bytes.fetch_add(marked_bytes, Relaxed);
    }

    pub fn get_work_bytes(&self) -> usize {
        self.work_bytes.load(Relaxed)
    }

    pub fn record_work(&self, work_bytes: usize) {
        self.work_bytes.fetch_add(work_bytes, Relaxed);
    }

    /// Returns a copy of the gray items, in the order in which one tracer would take them. The packets that a
    /// tracer holds are omitted, even if it is the caller.
    pub fn copy_items(&self) -> Vec<T> {
        let mut items = Vec::new();
        for deque in self.deques.iter().filter_map(|deque| deque.worker.try_lock()) {
            let packets = Vec::from_iter(std::iter::from_fn(|| deque.pop()));
            items.extend(packets.iter().flat_map(|packet| packet.iter().rev()).cloned());
            packets.into_iter().rev().for_each(|packet| deque.push(packet));
        }
        for _ in 0..self.shared_queue.len() {
            let Some(packet) = self.shared_queue.steal().success() else { continue };
            items.extend(packet.iter().rev().cloned());
            self.shared_queue.push(packet);
        }
        items
    }

    /// Discards every packet, and resets and returns the marked bytes.
    pub fn clear(&mut self) -> usize {
        while self.steal_packet().is_some() {}
        *self.packet_count.get_mut() = 0;
        self.marked_bytes.swap(0, Relaxed)
    }

    /// Whether there is no gray item, either in the queues or in a tracer's packet.
    pub fn is_drained(&self) -> bool {
        self.packet_count() == 0
    }

    pub fn packet_count(&self) -> usize {
        // Acquire: pairs with each update of the count.
        self.packet_count.load(Acquire)
    }
}

impl<T: Clone> LocalWorklist<'_, T> {
    /// Takes a packet, which the caller must later pass to [`Self::return_packet`].
    pub fn take_packet(&self) -> Option<WorkPacket<T>> {
        let packet = self.deque.pop().or_else(|| self.global_worklist.steal_packet());
        self.global_worklist.has_idle_tracer.store(packet.is_none(), Relaxed);
        packet
    }

    /// Returns the unprocessed items of a packet to the worklist, or retires the packet if it is empty.
    pub fn return_packet(&self, packet: WorkPacket<T>) {
        if packet.is_empty() {
            let previous_count = self.global_worklist.packet_count.fetch_sub(1, AcqRel);
            debug_assert!(previous_count > 0, "the packet was not taken from this worklist");
        } else {
            self.deque.push(packet);
        }
    }

    /// Makes the older half of `packet` available for stealing, if another tracer is idle or the packet is long.
    pub fn share_work(&self, packet: &mut WorkPacket<T>) {
        let has_idle_tracer = &self.global_worklist.has_idle_tracer;
        let is_requested = || has_idle_tracer.load(Relaxed) && has_idle_tracer.swap(false, Relaxed);
        if packet.len() > MAX_PACKET_LENGTH {
            // A trace that follows a list leaves an item behind at each node. The next node is among the newest
            // items, so those wait for all the others. Otherwise the worklist would grow with the list.
            self.push_packet(packet.split_off(packet.len() - DEFERRED_ITEM_COUNT));
        } else if packet.len() < 2 || !is_requested() {
            return;
        }
        self.push_packet(packet.drain(..packet.len() / 2).collect());
    }

    fn push_packet(&self, packet: WorkPacket<T>) {
        self.global_worklist.packet_count.fetch_add(1, AcqRel);
        self.deque.push(packet);
    }
}

impl<T> Drop for LocalWorklist<'_, T> {
    /// Aborts if the tracer is panicking: its packet is lost, and the other tracers would wait for it
    /// forever.
    fn drop(&mut self) {
        if std::thread::panicking() {
            std::process::abort();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone)]
    enum Item {
        Node { successor_count: usize },
        Leaf,
    }

    #[test]
    fn the_items_that_lists_leave_behind_do_not_accumulate() {
        for (list_count, successor_count) in [(1, 20 * MAX_PACKET_LENGTH), (50, MAX_PACKET_LENGTH + 1000)] {
            let worklist = Worklist::new(1);
            worklist.push_packet(vec![Item::Node { successor_count }; list_count]);
            let local_worklist = worklist.try_acquire_local().unwrap();
            let (mut pushed_count, mut popped_count, mut max_leaf_count) = (0, 0, 0);
            while let Some(mut packet) = local_worklist.take_packet() {
                while let Some(item) = packet.pop() {
                    match item {
                        Item::Leaf => popped_count += 1,
                        Item::Node { successor_count: 0 } => {}
                        Item::Node { successor_count } => {
                            packet.extend([Item::Leaf, Item::Node { successor_count: successor_count - 1 }]);
                            pushed_count += 1;
                        }
                    }
                    local_worklist.share_work(&mut packet);
                    max_leaf_count = max_leaf_count.max(pushed_count - popped_count);
                }
                local_worklist.return_packet(packet);
            }
            drop(local_worklist);
            assert!(max_leaf_count <= 2 * MAX_PACKET_LENGTH, "{max_leaf_count}");
            assert_eq!(popped_count, list_count * successor_count);
            assert!(worklist.is_drained());
        }
    }
}
