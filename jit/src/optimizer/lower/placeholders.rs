//! Memory operands that Cranelift cannot express: those relative to the context register or to the instruction
//! pointer. Cranelift would first copy the register, or load a 64-bit address.
//!
//! Each such address is lowered as a *placeholder*: a large negative offset from an empty stack slot, which
//! lies in no frame. Cranelift folds it into instructions like any stack address, and [`crate::optimizer::backend::rewrite`]
//! then replaces the operand. The offset encodes the real address:
//!
//! ```text
//! CONTEXT_START + offset                             a field of the thread context
//! INVALIDATABLE_POLL_WORD                            the poll word, for a poll that leaves stale code
//! DISCARDED_STORE                                    none: the store is removed
//! SYMBOLS_START + index * SYMBOL_BYTES + offset      a symbol's data
//! LOOKUP_TABLES_START + offset                       a constant table that follows the code
//! ```

use super::Lowerer;
use crate::abi::{Symbol, ThreadContext};
use cranelift_codegen::ir::{self as clif, InstBuilder, types};
use rustc_hash::FxHashMap;

/// Cranelift folds an offset into an instruction only if its magnitude is below 1 GiB.
const CONTEXT_START: i32 = -(1 << 29);
const INVALIDATABLE_POLL_WORD: i32 = CONTEXT_START + size_of::<ThreadContext>() as i32;
const DISCARDED_STORE: i32 = INVALIDATABLE_POLL_WORD + SYMBOL_BYTES;
const SYMBOLS_START: i32 = DISCARDED_STORE + SYMBOL_BYTES;
/// Leaves room for a symbol for each global and each table of the largest module.
const LOOKUP_TABLES_START: i32 = CONTEXT_START + (1 << 26);
const PLACEHOLDERS_END: i32 = CONTEXT_START / 2;
/// The size of the data of a near symbol: a global's value, or a table's record.
const SYMBOL_BYTES: i32 = 16;

/// The address that a placeholder stands for.
#[derive(Clone, Copy)]
pub(crate) enum Placeholder {
    Context {
        offset: u32,
    },
    InvalidatablePollWord,
    DiscardedStore,
    Symbol {
        symbol: Symbol,
        offset: u32,
    },
    /// An offset in [`PlaceholderTable::lookup_table_bytes`].
    LookupTable {
        offset: u32,
    },
}

#[derive(Default)]
pub(crate) struct PlaceholderTable {
    /// The empty stack slot, once there is a placeholder.
    pub slot: Option<clif::StackSlot>,
    /// The contents of all lookup tables.
    pub lookup_table_bytes: Vec<u8>,
    lookup_table_offsets: FxHashMap<u32, i32>,
    symbols: Vec<Symbol>,
    symbol_indices: FxHashMap<Symbol, i32>,
    /// The Cranelift value of each placeholder, by its offset. All are defined in the entry block.
    addresses: FxHashMap<i32, clif::Value>,
}

impl PlaceholderTable {
    /// Returns the placeholder at `offset` from the empty stack slot, or `None` for an address in the frame.
    pub fn decode_offset(&self, offset: i32) -> Option<Placeholder> {
        Some(match offset {
            ..CONTEXT_START | PLACEHOLDERS_END.. => return None,
            CONTEXT_START..INVALIDATABLE_POLL_WORD => {
                Placeholder::Context { offset: (offset - CONTEXT_START) as u32 }
            }
            INVALIDATABLE_POLL_WORD..DISCARDED_STORE => Placeholder::InvalidatablePollWord,
            DISCARDED_STORE..SYMBOLS_START => Placeholder::DiscardedStore,
            SYMBOLS_START..LOOKUP_TABLES_START => Placeholder::Symbol {
                symbol: self.symbols[((offset - SYMBOLS_START) / SYMBOL_BYTES) as usize],
                offset: ((offset - SYMBOLS_START) % SYMBOL_BYTES) as u32,
            },
            LOOKUP_TABLES_START..PLACEHOLDERS_END => {
                Placeholder::LookupTable { offset: (offset - LOOKUP_TABLES_START) as u32 }
            }
        })
    }
}

impl Lowerer<'_> {
    fn get_placeholder_address(&mut self, offset: i32) -> clif::Value {
        if let Some(&address) = self.tables.placeholders.addresses.get(&offset) {
            return address;
        }
        let slot = self.tables.placeholders.slot.unwrap_or_else(|| self.create_stack_slot(0));
        let address = self.emit_at_entry(|cursor| cursor.ins().stack_addr(types::I64, slot, offset));
        self.tables.placeholders.slot = Some(slot);
        self.tables.placeholders.addresses.insert(offset, address);
        address
    }

    /// Returns the address of the [`ThreadContext`].
    pub(super) fn get_context_address(&mut self) -> clif::Value {
        self.get_placeholder_address(CONTEXT_START)
    }

    /// Returns the address of the poll word, for a load that invalidation may redirect.
    pub(super) fn get_invalidatable_poll_word_address(&mut self) -> clif::Value {
        self.get_placeholder_address(INVALIDATABLE_POLL_WORD)
    }

    /// Returns the address for a store that is to be removed from the machine code.
    pub(super) fn get_discarded_store_address(&mut self) -> clif::Value {
        self.get_placeholder_address(DISCARDED_STORE)
    }

    /// Returns the address of `symbol`, whose data must be in a [`crate::NearBox`].
    pub(super) fn get_near_symbol_address(&mut self, symbol: Symbol) -> clif::Value {
        let PlaceholderTable { symbols, symbol_indices, .. } = &mut self.tables.placeholders;
        let index = *symbol_indices.entry(symbol).or_insert_with(|| {
            symbols.push(symbol);
            symbols.len() as i32 - 1
        });
        self.get_placeholder_address(SYMBOLS_START + index * SYMBOL_BYTES)
    }

    /// Returns the address of the graph's lookup table at `table_index`, with entries of `entry_bytes` each. The
    /// table is appended to the code when it is first used.
    pub(super) fn get_lookup_table_address(&mut self, table_index: u32, entry_bytes: usize) -> clif::Value {
        let PlaceholderTable { lookup_table_bytes: bytes, lookup_table_offsets, .. } =
            &mut self.tables.placeholders;
        let offset = *lookup_table_offsets.entry(table_index).or_insert_with(|| {
            let offset = bytes.len().next_multiple_of(entry_bytes);
            bytes.resize(offset, 0);
            for entry in &self.graph.lookup_tables[table_index as usize] {
                bytes.extend_from_slice(&entry.to_le_bytes()[..entry_bytes]);
            }
            assert!(
                bytes.len() <= (PLACEHOLDERS_END - LOOKUP_TABLES_START) as usize,
                "the graph's size bounds its tables"
            );
            offset as i32
        });
        self.get_placeholder_address(LOOKUP_TABLES_START + offset)
    }
}
