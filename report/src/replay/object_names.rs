//! The names by which the page refers to objects and their fields.

use stillpoint::replay::{ObjectId, ObjectInfo};

const LETTER_COUNT: usize = 26;

/// Returns the name of the object `id`, as a spreadsheet names its columns: A to Z, then AA, AB and so on.
pub(super) fn format_object(id: ObjectId) -> String {
    let mut name = (id / LETTER_COUNT).checked_sub(1).map_or_default(format_object);
    name.push(char::from(b'A' + (id % LETTER_COUNT) as u8));
    name
}

/// Returns the suffix that selects a field of an object: `.next` or `[3]`.
pub(super) fn format_field_suffix(info: &ObjectInfo, field_index: usize) -> String {
    match &info.field_names {
        Some(names) => format!(".{}", names[field_index]),
        None => format!("[{field_index}]"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn objects_are_named_like_spreadsheet_columns() {
        assert_eq!([0, 25, 26, 27, 52].map(super::format_object), ["A", "Z", "AA", "AB", "BA"]);
    }
}
