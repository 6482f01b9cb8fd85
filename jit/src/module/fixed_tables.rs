//! Finds the fixed tables.
//!
//! A table is fixed if it is initially null, has 32-bit indices, is not exported, is not the destination of
//! any instruction, and has only active segments whose offsets and elements are literal.

use super::{ConstExpr, ConstOp, ExternKind, Module, SegmentMode, TableType, opcodes};
use rustc_hash::FxHashMap;
use wasmparser::{FunctionBody, Operator};

/// Maps an element's index to its function's index. The other elements are null.
pub(crate) type FixedTable = FxHashMap<u32, u32>;

/// Returns whether any two bytes of `body` could begin a `table.set`, or one of the instructions from
/// `table.init` to `table.fill`. It is a conservative filter that avoids decoding most bodies.
fn may_write_tables(body: &[u8], table_count: usize) -> bool {
    body.array_windows().any(|&[first_byte, second_byte]| {
        // The second byte begins a LEB128 number, which may have redundant bytes, so ignore its
        // continuation bit.
        let number = second_byte & 0x7f;
        match first_byte {
            opcodes::TABLE_SET => usize::from(number) < table_count,
            opcodes::MISC_PREFIX => (opcodes::TABLE_INIT..=opcodes::TABLE_FILL).contains(&number),
            _ => false,
        }
    })
}

/// Copies the `items` of an active segment into `table` at `offset`. Returns `None` if the offset or an item
/// is not a literal, or if an index overflows. The item `Push(0)` is a null reference.
fn apply_segment(mut table: FixedTable, offset: &[ConstOp], items: &[ConstExpr]) -> Option<FixedTable> {
    let &[ConstOp::Push(offset)] = offset else { return None };
    for (item, index) in items.iter().zip(offset..) {
        let index = u32::try_from(index).ok()?;
        match item[..] {
            [ConstOp::Function(function)] => table.insert(index, function),
            [ConstOp::Push(0)] => table.remove(&index),
            _ => return None,
        };
    }
    Some(table)
}

impl Module {
    /// Returns the contents of `table`, if it is fixed. The first call analyzes the whole module.
    pub(crate) fn get_fixed_table(&self, table: u32) -> Option<&FixedTable> {
        self.fixed_tables.get_or_init(|| self.find_fixed_tables())[table as usize].as_ref()
    }

    fn find_fixed_tables(&self) -> Vec<Option<FixedTable>> {
        // Instantiation may put the module's functions in an imported table, and then fail before it fills the
        // other tables. Those functions can still be called, so if any table is imported, none is fixed. Only
        // an imported table has no initializer.
        let has_imported_table = self.tables.iter().any(|(_, initializer)| initializer.is_none());
        let create_candidate = |(ty, initializer): &(TableType, Option<ConstExpr>)| {
            let is_initially_null = matches!(initializer.as_deref(), Some([ConstOp::Push(0)]));
            (!has_imported_table && !ty.limits.is_64_bit && is_initially_null).then(FixedTable::default)
        };
        let mut tables: Vec<_> = self.tables.iter().map(create_candidate).collect();
        for table_index in self.list_exported_tables().chain(self.list_written_tables()) {
            tables[table_index as usize] = None;
        }
        for segment in &self.element_segments {
            if let SegmentMode::Active(table_index, offset) = &segment.mode
                && let Some(table) = tables[*table_index as usize].take()
            {
                tables[*table_index as usize] = apply_segment(table, offset, &segment.items);
            }
        }
        tables
    }

    /// Returns the table index of each `table.grow` in the module.
    pub fn find_grown_tables(&self) -> impl Iterator<Item = u32> {
        self.scan_for_table_writes().filter_map(|operator| match operator {
            Operator::TableGrow { table } => Some(table),
            _ => None,
        })
    }

    fn list_exported_tables(&self) -> impl Iterator<Item = u32> {
        self.exports.iter().filter(|export| export.kind == ExternKind::Table).map(|export| export.index)
    }

    /// Returns the instructions of every function that may write to a table.
    fn scan_for_table_writes(&self) -> impl Iterator<Item = Operator<'_>> {
        let bodies = self.functions.iter().map(|(_, range)| range.clone());
        let candidates =
            bodies.filter(|range| may_write_tables(&self.bytes[range.clone()], self.tables.len()));
        let read_operators = |range| FunctionBody::new(self.create_reader(range)).get_operators_reader();
        candidates.flat_map(read_operators).flatten().map(|operator| operator.expect("the module is valid"))
    }

    fn list_written_tables(&self) -> impl Iterator<Item = u32> {
        self.scan_for_table_writes().filter_map(|operator| match operator {
            Operator::TableSet { table }
            | Operator::TableGrow { table }
            | Operator::TableFill { table }
            | Operator::TableInit { table, .. }
            | Operator::TableCopy { dst_table: table, .. } => Some(table),
            _ => None,
        })
    }
}
