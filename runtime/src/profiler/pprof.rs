//! Writes a profile in pprof's format. The messages declare only the fields of `profile.proto` that are used.
//! A name is stored as an `i64` index into the string table.

use super::{Profile, Stack};
use crate::diagnostics::Frame;
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;
use std::io::{self, Write};

/// The name and the unit of each value in a sample, as in Go's profiles. CPU time is last, which makes it the default.
const SAMPLE_TYPES: [(&str, &str); 5] = [
    ("alloc_objects", "count"),
    ("alloc_space", "bytes"),
    ("inuse_objects", "count"),
    ("inuse_space", "bytes"),
    ("cpu", "nanoseconds"),
];

#[derive(Message)]
struct ProfileMessage {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueTypeMessage>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<SampleMessage>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<LocationMessage>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<FunctionMessage>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
}

#[derive(Message)]
struct ValueTypeMessage {
    #[prost(int64, tag = "1")]
    name: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct SampleMessage {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<LabelMessage>,
}

#[derive(Message)]
struct LabelMessage {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    text: i64,
}

#[derive(Message)]
struct LocationMessage {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<LineMessage>,
}

#[derive(Message)]
struct LineMessage {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct FunctionMessage {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}

/// Builds a [`ProfileMessage`], and deduplicates its strings and functions.
#[derive(Default)]
struct ProfileBuilder {
    message: ProfileMessage,
    string_indices: FxHashMap<String, i64>,
    /// Keyed by the string indices of a function's name and file.
    function_ids: FxHashMap<(i64, i64), u64>,
}

/// Converts an index to a pprof ID, of which 0 is reserved.
fn to_id(index: usize) -> u64 {
    index as u64 + 1
}

impl ProfileBuilder {
    fn new() -> Self {
        let mut builder = Self::default();
        // The format requires the first string to be empty.
        builder.intern_string("");
        for (name, unit) in SAMPLE_TYPES {
            let name = builder.intern_string(name);
            let unit = builder.intern_string(unit);
            builder.message.sample_types.push(ValueTypeMessage { name, unit });
        }
        builder
    }

    fn intern_string(&mut self, text: &str) -> i64 {
        *self.string_indices.entry(text.to_owned()).or_insert_with(|| {
            self.message.strings.push(text.to_owned());
            self.message.strings.len() as i64 - 1
        })
    }

    fn intern_function(&mut self, name: &str, file: &str) -> u64 {
        let name = self.intern_string(name);
        let file = self.intern_string(file);
        *self.function_ids.entry((name, file)).or_insert_with(|| {
            let id = to_id(self.message.functions.len());
            self.message.functions.push(FunctionMessage { id, name, file });
            id
        })
    }

    fn add_location(&mut self, frame_index: usize, frame: &Frame) {
        let (file, line) = match &frame.source {
            Some(source) => (source.file.as_str(), source.line.into()),
            None => ("", 0),
        };
        let function = self.intern_function(&frame.function, file);
        self.message.locations.push(LocationMessage {
            id: to_id(frame_index),
            address: frame.offset.into(),
            lines: vec![LineMessage { function, line }],
        });
    }

    fn add_sample(&mut self, stack: &Stack) {
        let locations = stack.frames.iter().copied().map(to_id).collect();
        // In the order of `SAMPLE_TYPES`.
        let values = vec![
            stack.allocated.objects.round() as i64,
            stack.allocated.bytes.round() as i64,
            stack.live.objects.round() as i64,
            stack.live.bytes.round() as i64,
            stack.time.as_nanos() as i64,
        ];
        let mut labels = Vec::new();
        if let Some(type_name) = &stack.allocated_type_name {
            labels
                .push(LabelMessage { key: self.intern_string("type"), text: self.intern_string(type_name) });
        }
        self.message.samples.push(SampleMessage { locations, values, labels });
    }
}

impl Profile {
    /// Writes the profile to `writer` in pprof's gzip-compressed format, with CPU time, allocation, and the
    /// objects that were live at the peak (the heap walk that found the most live bytes). The label `type`
    /// names the allocated type.
    pub fn write_pprof(&self, writer: impl Write) -> io::Result<()> {
        let mut builder = ProfileBuilder::new();
        for (frame_index, frame) in self.frames.iter().enumerate() {
            builder.add_location(frame_index, frame);
        }
        for stack in &self.stacks {
            builder.add_sample(stack);
        }
        let mut encoder = GzEncoder::new(writer, Compression::default());
        encoder.write_all(&builder.message.encode_to_vec())?;
        encoder.finish()?.flush()
    }
}
