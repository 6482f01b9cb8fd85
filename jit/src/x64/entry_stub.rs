//! The entry stub of a function, which calls go through while the function's code can still change.
//!
//! ```text
//! offset 0   dispatch entry  jumps to the code address in the function record, until patched to a direct jump
//! offset 16  runtime entry   asks the runtime to run the function
//! ```
//!
//! The entries use only `rax`, which carries no argument.

use super::INT3;
use crate::abi::FuncRecord;
use std::mem::offset_of;

pub const STUB_BYTES: usize = 32;
/// The offset of the runtime entry, which passes the address of the function record to the runtime in `rax`.
pub const RUNTIME_ENTRY_OFFSET: usize = 16;

/// The length of `mov rax, imm64`.
const LOAD_RAX_BYTES: usize = 10;
/// The length of `jmp rel32`.
const JUMP_BYTES: usize = 5;

/// Encodes `mov rax, value`.
fn encode_load_rax(value: usize) -> impl Iterator<Item = u8> {
    [0x48, 0xb8].into_iter().chain(value.to_le_bytes())
}

/// Encodes `jmp target` at `address`.
fn encode_jump(address: usize, target: usize) -> impl Iterator<Item = u8> {
    let displacement = target.wrapping_sub(address + JUMP_BYTES) as u32;
    [0xe9].into_iter().chain(displacement.to_le_bytes())
}

/// Encodes `mov rax, record; jmp thunk` at `address`.
fn encode_thunk_entry(address: usize, record: usize, thunk: usize) -> impl Iterator<Item = u8> {
    encode_load_rax(record).chain(encode_jump(address + LOAD_RAX_BYTES, thunk))
}

/// Encodes the dispatch and runtime entries of the stub at `stub_address`, for the function whose
/// [`FuncRecord`] is at `record`. `enter_thunk` is the address of the thunk that asks the runtime to run a
/// function.
pub fn encode_initial_entries(
    stub_address: usize,
    record: usize,
    enter_thunk: usize,
) -> impl Iterator<Item = u8> {
    // jmp [rax + code_address]
    let indirect_jump = [0xff, 0x60, offset_of!(FuncRecord, code_address) as u8];
    let dispatch_entry = encode_load_rax(record).chain(indirect_jump).chain([INT3; 3]);
    let runtime_entry = encode_thunk_entry(stub_address + RUNTIME_ENTRY_OFFSET, record, enter_thunk);
    dispatch_entry.chain(runtime_entry)
}

/// Like [`encode_initial_entries`], for a host function: both entries jump directly to `thunk`.
pub fn encode_host_entries(stub_address: usize, record: usize, thunk: usize) -> impl Iterator<Item = u8> {
    [stub_address, stub_address + RUNTIME_ENTRY_OFFSET]
        .into_iter()
        .flat_map(move |entry_address| encode_thunk_entry(entry_address, record, thunk).chain([INT3]))
}

/// Returns 8 bytes that encode a direct jump to `target`. The caller stores them atomically over the start of
/// the dispatch entry at `stub_address`.
pub fn encode_direct_jump(stub_address: usize, target: usize) -> u64 {
    let mut word = [0; size_of::<u64>()];
    for (index, byte) in encode_jump(stub_address, target).enumerate() {
        word[index] = byte;
    }
    u64::from_le_bytes(word)
}
