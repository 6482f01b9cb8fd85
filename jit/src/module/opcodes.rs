//! The opcodes that are recognized in a binary without decoding it with wasmparser.

pub const NOP: u8 = 0x01;
pub const BLOCK: u8 = 0x02;
pub const LOOP: u8 = 0x03;
pub const IF: u8 = 0x04;
pub const ELSE: u8 = 0x05;
pub const THROW: u8 = 0x08;
pub const END: u8 = 0x0b;
pub const CALL: u8 = 0x10;
pub const CALL_INDIRECT: u8 = 0x11;
pub const CALL_REF: u8 = 0x14;
pub const DROP: u8 = 0x1a;
pub const TRY_TABLE: u8 = 0x1f;
pub const LOCAL_SET: u8 = 0x21;
pub const LOCAL_TEE: u8 = 0x22;
pub const GLOBAL_GET: u8 = 0x23;
pub const GLOBAL_SET: u8 = 0x24;
pub const TABLE_SET: u8 = 0x26;
pub const I32_CONST: u8 = 0x41;
pub const I64_CONST: u8 = 0x42;
pub const F32_CONST: u8 = 0x43;
pub const F64_CONST: u8 = 0x44;
pub const REF_NULL: u8 = 0xd0;
pub const REF_FUNC: u8 = 0xd2;
pub const REF_AS_NON_NULL: u8 = 0xd4;

/// Precedes the opcode of a GC instruction, which is a LEB128 number.
pub const GC_PREFIX: u8 = 0xfb;
pub const STRUCT_NEW: u32 = 0;
pub const STRUCT_NEW_DEFAULT: u32 = 1;
pub const STRUCT_SET: u32 = 5;
/// The first of the five consecutive forms of `array.new`.
pub const ARRAY_NEW: u32 = 6;
/// The last of those forms.
pub const ARRAY_NEW_ELEM: u32 = 10;
pub const REF_I31: u32 = 28;

/// Precedes the opcode of a bulk memory or table instruction, which is a LEB128 number.
pub const MISC_PREFIX: u8 = 0xfc;
pub const TABLE_INIT: u8 = 12;
pub const TABLE_FILL: u8 = 17;
