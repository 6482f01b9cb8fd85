//! Plain data that errors and profiles report: stack frames, source lines and live objects by type.

use crate::untrusted_text::escape_and_truncate;
use bytesize::ByteSize;
use std::fmt;

/// One Wasm function on the stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The function's name.
    pub function: String,
    /// The offset, in the module's binary, of the instruction that the function was executing.
    pub offset: u32,
    /// The source line of that instruction, if the module's source map has one.
    pub source: Option<SourceLine>,
}

/// Formats the function's name with the source line, or with the offset if there is no source line.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.source {
            Some(source) => write!(f, "{} at {source}", escape_and_truncate(&self.function)),
            None => write!(f, "{} at {:#x}", escape_and_truncate(&self.function), self.offset),
        }
    }
}

/// A line of a program's source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SourceLine {
    /// The file, as the source map names it.
    pub file: String,
    /// The line, counted from 1.
    pub line: u32,
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", escape_and_truncate(&self.file), self.line)
    }
}

/// The Wasm functions that were running, innermost first.
#[derive(Clone, Debug, Default)]
pub struct Backtrace {
    /// The innermost frames.
    pub frames: Vec<Frame>,
    /// Whether outer frames were omitted.
    pub truncated: bool,
}

impl fmt::Display for Backtrace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (depth, frame) in self.frames.iter().enumerate() {
            write!(f, "\n  {depth:>3}: {:#8x}  {}", frame.offset, escape_and_truncate(&frame.function))?;
            if let Some(source) = &frame.source {
                write!(f, " at {source}")?;
            }
        }
        f.write_str(if self.truncated { "\n  ..." } else { "" })
    }
}

/// The live objects of one type.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TypeSummary {
    /// The type's name, or else its kind and its index in its module.
    pub name: String,
    /// The number of live objects of the type.
    pub objects: u64,
    /// The total shallow size of those objects.
    pub bytes: u64,
    /// `bytes`, plus the size of all that is reachable only through one of the objects. It is set for a
    /// profile's heap snapshot, and `None` in an out-of-memory error.
    pub retained_bytes: Option<u64>,
    /// The retaining path that accounts for the most bytes of these objects: the name of a root, followed by
    /// the fields that lead from it.
    pub path: Vec<String>,
}

impl fmt::Display for TypeSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let path = Vec::from_iter(self.path.iter().map(escape_and_truncate)).join(" > ");
        write!(
            f,
            "{} in {} of {}, held by {path}",
            ByteSize(self.bytes),
            self.objects,
            escape_and_truncate(&self.name)
        )
    }
}
