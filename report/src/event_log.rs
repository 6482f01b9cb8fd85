//! Writes an engine's events to files while it runs.
//!
//! The callbacks of `Engine::listen` run during pauses, so this module's callback only enqueues each event,
//! and a dedicated thread formats and writes it. That thread polls the queue periodically, because waking it
//! would add a system call to the pause. If the queue is full, the pause blocks, so memory is bounded and no
//! event is lost.

mod chrome_trace;
mod hotspot;
mod marking_cycle;

pub use chrome_trace::ChromeTrace;
pub use hotspot::{HotSpotLog, LogTags};

use std::io::{self, BufWriter, Write};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};
use stillpoint::Engine;
use stillpoint::events::{Event, to_nanoseconds};

/// The number of events that can be queued before a pause blocks.
const QUEUE_CAPACITY: usize = 4096;
/// The interval at which the writer thread polls an empty queue, which bounds how far the files lag the program.
const FLUSH_INTERVAL: Duration = Duration::from_millis(50);

/// An output format for events.
pub trait EventFormat: Send {
    /// Writes the text that precedes the first event.
    fn write_header(&mut self, _writer: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }

    /// Writes one event.
    fn write_event(&mut self, writer: &mut dyn Write, event: &Event) -> io::Result<()>;

    /// Writes the text that follows the last event. `_now_ns` is the time at which the recording ends.
    fn write_footer(&mut self, _writer: &mut dyn Write, _now_ns: u64) -> io::Result<()> {
        Ok(())
    }
}

/// The format that serializes each event as one line of JSON.
pub struct JsonLines;

impl EventFormat for JsonLines {
    fn write_event(&mut self, writer: &mut dyn Write, event: &Event) -> io::Result<()> {
        serde_json::to_writer(&mut *writer, event)?;
        writeln!(writer)
    }
}

/// A format, and the destination of its output.
pub struct EventSink {
    name: String,
    format: Box<dyn EventFormat>,
    writer: BufWriter<Box<dyn Write + Send>>,
    /// The text of one *record*: an event, the header or the footer. It is written in one call, so that a
    /// program's own output cannot split a line.
    record_buffer: Vec<u8>,
}

impl EventSink {
    /// Creates a sink that writes events to `writer` in `format`. `name` identifies it in error messages.
    pub fn new(
        name: String,
        format: impl EventFormat + 'static,
        writer: impl Write + Send + 'static,
    ) -> Self {
        Self {
            name,
            format: Box::new(format),
            writer: BufWriter::new(Box::new(writer)),
            record_buffer: Vec::new(),
        }
    }

    fn write_record(
        &mut self,
        format_record: impl FnOnce(&mut dyn EventFormat, &mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        self.record_buffer.clear();
        format_record(&mut *self.format, &mut self.record_buffer)?;
        self.writer.write_all(&self.record_buffer)
    }
}

/// The state of the writer thread.
struct EventWriter<F> {
    sinks: Vec<EventSink>,
    on_error: F,
    first_error: Option<io::Error>,
}

impl<F: FnMut(&io::Error)> EventWriter<F> {
    /// Applies `operation` to each sink. A sink for which it fails is reported and removed, and the others continue.
    fn for_each_sink(&mut self, operation: impl Fn(&mut EventSink) -> io::Result<()>) {
        self.sinks.retain_mut(|sink| {
            let Err(cause) = operation(sink) else { return true };
            let error = io::Error::new(cause.kind(), format!("cannot write {}: {cause}", sink.name));
            (self.on_error)(&error);
            self.first_error.get_or_insert(error);
            false
        });
    }

    fn write_to_sinks(
        &mut self,
        format_record: impl Fn(&mut dyn EventFormat, &mut dyn Write) -> io::Result<()>,
    ) {
        self.for_each_sink(|sink| sink.write_record(&format_record));
    }

    fn flush_sinks(&mut self) {
        self.for_each_sink(|sink| sink.writer.flush());
    }

    /// Writes events until `receiver` yields `None`. Event timestamps are relative to `engine_start_time`.
    fn write_events(
        mut self,
        receiver: Receiver<Option<Event>>,
        engine_start_time: Instant,
    ) -> io::Result<()> {
        self.write_to_sinks(|format, writer| format.write_header(writer));
        loop {
            match receiver.try_recv() {
                Ok(Some(event)) => self.write_to_sinks(|format, writer| format.write_event(writer, &event)),
                Err(mpsc::TryRecvError::Empty) => {
                    self.flush_sinks();
                    std::thread::park_timeout(FLUSH_INTERVAL);
                }
                Ok(None) | Err(mpsc::TryRecvError::Disconnected) => break,
            }
        }
        // Disconnect the queue, so that a later pause cannot block on it.
        drop(receiver);
        self.write_to_sinks(|format, writer| {
            format.write_footer(writer, to_nanoseconds(engine_start_time.elapsed()))
        });
        self.flush_sinks();
        self.first_error.map_or(Ok(()), Err)
    }
}

/// The sending end of the writer thread's queue. The message `None` stops that thread.
#[derive(Clone)]
struct EventQueue {
    sender: SyncSender<Option<Event>>,
    writer_thread: Thread,
}

impl EventQueue {
    /// Enqueues `message`. If the queue is full, wakes the writer thread and blocks.
    fn push(&self, message: Option<Event>) {
        if let Err(TrySendError::Full(message)) = self.sender.try_send(message) {
            self.writer_thread.unpark();
            // The send fails only after the recording has ended.
            let _ = self.sender.send(message);
        }
    }
}

/// A recording of an engine's events that is in progress.
pub struct EventRecorder {
    queue: EventQueue,
    writer_thread: JoinHandle<io::Result<()>>,
}

impl EventRecorder {
    /// Starts writing every subsequent event of `engine` to each of `sinks`. `on_error` is called as soon as a
    /// sink fails.
    pub fn start(
        engine: &Engine,
        sinks: Vec<EventSink>,
        on_error: impl FnMut(&io::Error) + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(QUEUE_CAPACITY);
        let writer = EventWriter { sinks, on_error, first_error: None };
        let engine_start_time = engine.get_start_time();
        let writer_thread = std::thread::Builder::new()
            .name("recorder".into())
            .spawn(move || writer.write_events(receiver, engine_start_time))?;
        let queue = EventQueue { sender, writer_thread: writer_thread.thread().clone() };
        let listener_queue = queue.clone();
        engine.listen(move |event| listener_queue.push(Some(event.clone())));
        Ok(Self { queue, writer_thread })
    }

    /// Writes the queued events and the footers, and returns the first error of any sink.
    pub fn finish(self) -> io::Result<()> {
        self.queue.push(None);
        self.queue.writer_thread.unpark();
        self.writer_thread.join().expect("the writer thread does not panic")
    }
}

fn get_end_ns(event: &Event) -> u64 {
    event.start_ns + event.duration_ns
}
