//! Object layout: assigns an offset to each field.
//!
//! Each field of a struct takes the first padding gap that it fits in, or else goes at the end. Its offset
//! therefore depends only on the fields before it, so a subtype's layout agrees with its supertype's. The
//! second half of the 8-byte object header holds an array's length. A struct has no length, so its fields
//! start there.
//!
//! A class constant takes no space in the object. It takes the next word of its class's row in the class table.

use crate::types::{Field, TypeKind};
use std::ops::Range;
use stillpoint_gc::{
    HEADER_BYTES, MIN_SHAPE_BYTES, OBJECT_ALIGNMENT, ObjectHeader, ObjectLayout, WORD_BYTES,
};

/// The number of words in a row of the class table. A row's offset in that table is its class's shape ID, so it
/// must end before the next ID.
pub(crate) const MAX_CLASS_CONSTANTS: usize = MIN_SHAPE_BYTES / WORD_BYTES;

/// Assigns the indices and offsets of `fields`. Returns the object's size in bytes without any array elements, and the
/// layout as the collector describes it.
pub(crate) fn compute_layout(kind: TypeKind, fields: &mut [Field]) -> (usize, ObjectLayout) {
    match (kind, fields) {
        (TypeKind::Array, [element]) => (HEADER_BYTES, compute_array_layout(element)),
        (_, fields) => compute_struct_layout(fields),
    }
}

fn is_traced(field: &Field) -> bool {
    field.storage.to_unpacked_type().is_traced()
}

fn compute_array_layout(element: &mut Field) -> ObjectLayout {
    element.offset = HEADER_BYTES as u32;
    if is_traced(element) {
        ObjectLayout::ReferenceArray
    } else {
        ObjectLayout::Array { element_bytes: element.storage.get_size_bytes() }
    }
}

fn compute_struct_layout(fields: &mut [Field]) -> (usize, ObjectLayout) {
    let mut end_offset = ObjectHeader::LENGTH_OFFSET;
    let mut gaps: Vec<Range<usize>> = Vec::new();
    let mut row_offsets = (0..MAX_CLASS_CONSTANTS).map(|word_index| (word_index * WORD_BYTES) as u32);
    for (field, index) in fields.iter_mut().zip(0..) {
        field.index = index;
        if field.is_class_constant {
            field.offset = row_offsets.next().expect("the class constants fit in a row");
            continue;
        }
        let field_bytes = field.storage.get_size_bytes();
        let align_up = |offset: usize| offset.next_multiple_of(field_bytes.min(OBJECT_ALIGNMENT));
        let offset = match gaps.iter_mut().find(|gap| align_up(gap.start) + field_bytes <= gap.end) {
            Some(gap) => {
                let offset = align_up(gap.start);
                gap.start = offset + field_bytes;
                offset
            }
            None => {
                let offset = align_up(end_offset);
                gaps.retain(|gap| !gap.is_empty());
                gaps.push(end_offset..offset);
                end_offset = offset + field_bytes;
                offset
            }
        };
        field.offset = offset as u32;
    }
    let size_bytes = end_offset.next_multiple_of(OBJECT_ALIGNMENT);
    let object_fields = fields.iter().filter(|field| !field.is_class_constant);
    let reference_offsets =
        object_fields.filter(|field| is_traced(field)).map(|field| field.offset as usize).collect();
    (size_bytes, ObjectLayout::Struct { size_bytes, reference_offsets })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{StorageType, ValType};

    /// Returns the field offsets and the size of a struct with fields of `storage_types`.
    fn compute_offsets(storage_types: &[StorageType]) -> (Vec<u32>, usize) {
        let mut fields: Vec<_> = storage_types.iter().map(|&storage| Field::new(storage, true)).collect();
        let (size_bytes, _) = compute_layout(TypeKind::Struct, &mut fields);
        (fields.iter().map(|field| field.offset).collect(), size_bytes)
    }

    #[test]
    fn struct_of_two_references_takes_24_bytes() {
        assert_eq!(compute_offsets(&[StorageType::Val(ValType::ANYREF); 2]), (vec![8, 16], 24));
    }

    #[test]
    fn small_fields_fill_header_and_padding_gaps() {
        const I32: StorageType = StorageType::Val(ValType::I32);
        const I64: StorageType = StorageType::Val(ValType::I64);
        let (offsets, size_bytes) = compute_offsets(&[I64, I32, StorageType::I8, I64, StorageType::I16, I32]);
        assert_eq!(offsets, [8, 4, 16, 24, 18, 20]);
        assert_eq!(size_bytes, 32);
    }
}
