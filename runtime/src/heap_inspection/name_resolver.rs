//! Gives the collector the program's names for types, fields and roots.

use super::{NamedRoots, TypeNameResolver};
use crate::untrusted_text::escape_and_truncate;
use crate::vm::safepoint::ThreadRegistry;
use std::cell::OnceCell;
use std::ops::Range;
use stillpoint_gc::{NameResolver, NamedRoot, StackScan};
use stillpoint_jit::types::{TypeDefinition, TypeId};

struct ProgramNames<'a> {
    registry: &'a ThreadRegistry,
    /// Most pauses need no name.
    type_names: OnceCell<TypeNameResolver>,
}

/// # Safety
/// Every thread in `registry` must stay stopped while the result lives.
pub(crate) unsafe fn create_name_resolver(registry: &ThreadRegistry) -> Box<dyn NameResolver + '_> {
    Box::new(ProgramNames { registry, type_names: OnceCell::new() })
}

impl ProgramNames<'_> {
    /// Returns the names of the types, and the specialized class of `tag` if it is one.
    fn resolve_tag(&self, tag: u32) -> (&TypeNameResolver, Option<&TypeDefinition>) {
        let names = self.type_names.get_or_init(|| TypeNameResolver::from_stores(&self.registry.stores));
        (names, names.find_specialized_class(TypeId::from_tag(tag)))
    }
}

impl NameResolver for ProgramNames<'_> {
    fn get_type_name(&self, tag: u32) -> String {
        let (names, class) = self.resolve_tag(tag);
        escape_and_truncate(
            names.format_type_name(class.map_or(TypeId::from_tag(tag), |class| class.declared_id)),
        )
    }

    fn get_field_name(&self, tag: u32, offset: usize) -> String {
        escape_and_truncate(match self.resolve_tag(tag) {
            (names, Some(class)) => names.format_stored_field_name(class, offset),
            (names, None) => names.format_field_name(TypeId::from_tag(tag), offset),
        })
    }

    fn list_named_roots(&self, stack_scan: Option<StackScan>, heap_range: &Range<usize>) -> Vec<NamedRoot> {
        let mut roots = NamedRoots::new();
        let filter_word = |word, is_ambiguous| heap_range.contains(&word).then_some((word, is_ambiguous));
        let filter_exact_word = |word| filter_word(word, false);
        let filter_ambiguous_word = |word| filter_word(word, true);
        roots.add_store_roots(&self.registry.stores, filter_exact_word);
        let store_root_count = roots.objects.len();
        if let Some(scan) = stack_scan {
            for thread in &self.registry.threads {
                // SAFETY: `thread` is stopped, by the contract of `create_name_resolver`.
                unsafe { roots.add_thread_roots(thread, scan, filter_exact_word, filter_ambiguous_word) };
            }
        }
        let to_named_root = |(index, &(name_index, (word, is_ambiguous))): (usize, &(usize, _))| NamedRoot {
            name: escape_and_truncate(&roots.names[name_index]),
            word,
            is_ambiguous,
            is_on_stack: index >= store_root_count,
        };
        roots.objects.iter().enumerate().map(to_named_root).collect()
    }
}
