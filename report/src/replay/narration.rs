//! Describes each step in one sentence. The action gives its subject, and the changes in the heap its verbs.

use super::object_names::{format_field_suffix, format_object};
use std::collections::{BTreeMap, BTreeSet};
use stillpoint::events::{CollectionKind, CollectionReason};
use stillpoint::replay::{
    Action, BarrierAction, Card, Color, Generation, ObjectId, ObjectInfo, ObjectState, Root, RootKind,
    Snapshot, Step,
};

/// A longer list ends with the number of its other items.
const MAX_LISTED_ITEMS: usize = 6;

/// Returns `a`, `a and b`, or `a, b and c`.
fn format_list(items: impl IntoIterator<Item = String>) -> String {
    let mut items = Vec::from_iter(items);
    if items.len() > MAX_LISTED_ITEMS {
        let omitted_count = items.drain(MAX_LISTED_ITEMS - 1..).count();
        items.push(format!("{omitted_count} more"));
    }
    match &items[..] {
        [others @ .., last] if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => items.concat(),
    }
}

fn format_objects(ids: impl IntoIterator<Item = ObjectId>) -> String {
    format_list(ids.into_iter().map(format_object))
}

/// Returns a clause that begins with "because".
pub(super) fn format_reason(reason: CollectionReason) -> String {
    let cause = match reason {
        CollectionReason::SpaceFull => "the space for new objects is full",
        CollectionReason::LargeAllocation => "a large object needs a pause",
        CollectionReason::OldGenerationGrowth => "the old objects have grown to the pacer's trigger",
        CollectionReason::Fragmentation => "the heap is fragmented",
        CollectionReason::Periodic => "old objects may have died since the last marking",
        CollectionReason::MarkingComplete => "the marker has no work left",
        CollectionReason::Timeout => "concurrent work has waited too long for a pause",
        CollectionReason::MemoryExhausted => "an allocation does not fit in the heap limit",
        CollectionReason::Idle => "the program has stopped allocating",
        CollectionReason::Requested => "the program has requested it",
        CollectionReason::ModeSwitch => "the heap is switching collectors",
        CollectionReason::Stress => "--stress forces it",
    };
    format!("because {cause}")
}

fn is_dirty(card: &Card) -> bool {
    card.is_dirty_for_young || card.is_dirty_for_marker
}

/// One step, with the heap before and after it.
pub(super) struct Transition<'a> {
    pub infos: &'a [ObjectInfo],
    pub before: &'a Snapshot,
    pub step: &'a Step,
    pub after: &'a Snapshot,
}

impl Transition<'_> {
    pub fn to_sentence(&self) -> String {
        let subjects = format_objects(self.step.subjects.iter().copied());
        let agent = match &self.step.action {
            Action::Allocate => return self.describe_allocation(),
            Action::Store => return self.describe_store(),
            Action::BeginCollection(kind, reason) => return self.describe_pause(*kind, *reason),
            Action::FailVerification(message) => {
                let first_sentence = message.split_once(". ").map_or(message.as_str(), |(first, _)| first);
                return format!("The verifier stops the program, because {first_sentence}.");
            }
            Action::Pin => {
                let pinned = self.describe_matches("{}", |_, after| after.color == Some(Color::Black));
                return format!("Ambiguous roots pin {}.", pinned.as_deref().unwrap_or("no young object"));
            }
            Action::TakeYoungCards => "Listing the dirty cards".to_owned(),
            Action::ScanRoots => "Scanning the roots".to_owned(),
            Action::ScanCards => "Scanning the dirty cards".to_owned(),
            Action::ScanObjects => format!("Scanning {subjects}"),
            Action::EndYoungCollection => "The end of the young collection".to_owned(),
            Action::PromoteInPlace => "Skipping the trace of the young generation".to_owned(),
            Action::ShadeRoots => "The marker's scan of the roots".to_owned(),
            Action::Mark => format!("Taking {subjects} from the work list"),
            Action::TakeDirtyCards => "Adding the dirty cards to the work list".to_owned(),
            Action::RescanCards => "Rescanning the black objects on a card".to_owned(),
            Action::Evacuate => "Evacuating a sparse block".to_owned(),
            Action::UpdateCounts => "Counting the references of the last epoch".to_owned(),
            Action::FreeUncounted => "Reference counting".to_owned(),
            Action::CopyCounts => "The start of trial deletion".to_owned(),
            Action::SubtractInternalReferences => {
                "Subtracting the references among the candidates".to_owned()
            }
            Action::RetainReachable => "Tracing from the roots and the positive trial counts".to_owned(),
            Action::ClearGarbageFields => "Unlinking the remaining candidates".to_owned(),
            Action::FreeCycles => "Trial deletion".to_owned(),
            Action::ClearCounts => "Discarding the counts after a marking".to_owned(),
            Action::EndCollection(kind) => format!("The end of the {kind}"),
        };
        let effects =
            [self.list_trace_effects(), self.list_count_effects(), self.list_memory_effects()].concat();
        let effects = Vec::from_iter(effects.into_iter().flatten());
        let is_end = matches!(self.step.action, Action::EndYoungCollection | Action::EndCollection(_));
        match &effects[..] {
            [] if is_end => format!("{agent} frees nothing."),
            [] => format!("{agent} finds nothing new."),
            [effect] => format!("{agent} {effect}."),
            [others @ .., last] => format!("{agent} {}, and {last}.", others.join(", ")),
        }
    }

    fn describe_pause(&self, kind: CollectionKind, reason: CollectionReason) -> String {
        let stale_roots = self.after.roots.iter().filter(|root| root.kind == RootKind::Stale);
        let stale_targets = format_objects(BTreeSet::from_iter(stale_roots.map(|root| root.target)));
        let stale_clause = if stale_targets.is_empty() {
            String::new()
        } else {
            format!(", while the stack has stale words for {stale_targets}")
        };
        let article =
            if matches!(kind, CollectionKind::InitialMark | CollectionKind::Old) { "an" } else { "a" };
        format!("The world stops for {article} {kind}, {}{stale_clause}.", format_reason(reason))
    }

    fn describe_allocation(&self) -> String {
        let describe_object = |&id: &ObjectId| {
            let space = self.after.objects[&id].address.space;
            format!("{} ({}) in {}", format_object(id), self.infos[id].type_name, format_space(space))
        };
        format!("The program allocates {}.", format_list(self.step.subjects.iter().map(describe_object)))
    }

    fn describe_store(&self) -> String {
        let to_assignment = |destination: String, target: Option<ObjectId>| {
            format!("{destination} to {}", target.map_or("null".to_owned(), format_object))
        };
        let mut assignments = Vec::new();
        for &id in &self.step.subjects {
            let list_targets = |snapshot: &Snapshot| {
                BTreeMap::from_iter(
                    snapshot.objects[&id].edges.iter().map(|edge| (edge.field_index, edge.target)),
                )
            };
            let changes = list_changed_entries(list_targets(self.before), list_targets(self.after));
            assignments
                .extend(changes.map(|(index, target)| to_assignment(self.format_field(id, index), target)));
        }
        let list_targets = |roots: &[Root]| {
            BTreeMap::from_iter(
                roots.iter().filter(|root| !root.is_on_stack).map(|root| (root.name.clone(), root.target)),
            )
        };
        let root_changes =
            list_changed_entries(list_targets(&self.before.roots), list_targets(&self.after.roots));
        assignments.extend(root_changes.map(|(name, target)| to_assignment(name, target)));
        if assignments.is_empty() {
            return "The program stores a reference that changes no field.".to_owned();
        }

        let describe_barrier_action = |action: &BarrierAction| match action {
            BarrierAction::DirtyCard(number) => format!("dirties card {number}"),
            BarrierAction::Shade(id) => format!("shades {} gray", format_object(*id)),
            BarrierAction::LogField => "logs the previous value".to_owned(),
        };
        let is_collected_concurrently = |id| {
            let state = &self.after.objects[id];
            state.generation == Some(Generation::Old) || state.color.is_some()
        };
        let barrier_clause = if !self.step.barrier_actions.is_empty() {
            format!(
                ", and the barrier {}",
                format_list(self.step.barrier_actions.iter().map(describe_barrier_action))
            )
        } else if self.step.subjects.iter().any(is_collected_concurrently) {
            ", and the barrier records nothing".to_owned()
        } else {
            String::new()
        };
        format!("The program sets {}{barrier_clause}.", format_list(assignments))
    }

    fn format_field(&self, id: ObjectId, field_index: usize) -> String {
        format_object(id) + &format_field_suffix(&self.infos[id], field_index)
    }

    /// Iterates over the objects that have changed and still exist, with their states before and after the step.
    fn iter_changes(&self) -> impl Iterator<Item = (ObjectId, &ObjectState, &ObjectState)> {
        self.step
            .objects
            .iter()
            .filter_map(|(id, after)| Some((*id, self.before.objects.get(id)?, after.as_ref()?)))
    }

    /// Returns `template` with its `{}` replaced by the objects that satisfy `is_match`, if there are any.
    fn describe_matches(
        &self,
        template: &str,
        is_match: impl Fn(&ObjectState, &ObjectState) -> bool,
    ) -> Option<String> {
        let matches = self.iter_changes().filter(|(_, before, after)| is_match(before, after));
        fill_template(template, format_objects(matches.map(|(id, ..)| id)))
    }

    fn list_trace_effects(&self) -> Vec<Option<String>> {
        let is_newly_copied =
            |before: &ObjectState, after: &ObjectState| after.copy_address != before.copy_address;
        let mut copies_by_space = BTreeMap::<_, Vec<_>>::new();
        let mut updated_fields = Vec::new();
        for (id, before, after) in self.iter_changes() {
            if let Some(address) = after.copy_address.filter(|_| is_newly_copied(before, after)) {
                copies_by_space.entry(address.space).or_default().push((address.offset, id));
            }
            let updated_edges = before
                .edges
                .iter()
                .zip(&after.edges)
                .filter(|(old, new)| old.is_outdated && !new.is_outdated);
            updated_fields.extend(updated_edges.map(|(edge, _)| self.format_field(id, edge.field_index)));
        }
        let describe_copies = |(space, mut copies): (&str, Vec<(usize, ObjectId)>)| {
            copies.sort_unstable();
            Some(format!(
                "copies {} to {}",
                format_objects(copies.into_iter().map(|(_, id)| id)),
                format_space(space)
            ))
        };
        let has_become = |color| {
            move |before: &ObjectState, after: &ObjectState| {
                after.color == Some(color) && before.color != after.color
            }
        };
        let mut effects = vec![self.describe_matches("makes {} black", has_become(Color::Black))];
        effects.extend(copies_by_space.into_iter().map(describe_copies));
        effects.push(fill_template("updates {} from a forwarding address", format_list(updated_fields)));
        effects.push(self.describe_matches("shades {} gray", |before, after| {
            has_become(Color::Gray)(before, after) && !is_newly_copied(before, after)
        }));
        effects
    }

    fn list_count_effects(&self) -> Vec<Option<String>> {
        let describe_counts =
            |template, get_count: fn(&ObjectState) -> Option<u8>, is_new_count_a_change: bool| {
                let changes = self.iter_changes().filter_map(|(id, before, after)| {
                    let is_change = get_count(before)
                        .map_or(is_new_count_a_change, |count| Some(count) != get_count(after));
                    Some(format!("{} to {}", format_object(id), get_count(after).filter(|_| is_change)?))
                });
                fill_template(template, format_list(changes))
            };
        vec![
            describe_counts("sets the count of {}", |state| state.reference_count, false),
            describe_counts("sets the trial count of {}", |state| state.trial_count, true),
            self.describe_matches("retains {}", |before, after| {
                before.trial_count.is_some() && after.trial_count.is_none()
            }),
            self.describe_matches("clears the fields of {}", |before, after| {
                self.step.action == Action::ClearGarbageFields && after.edges.len() < before.edges.len()
            }),
        ]
    }

    fn list_memory_effects(&self) -> Vec<Option<String>> {
        let freed_ids = self.step.objects.iter().filter(|(_, state)| state.is_none()).map(|(&id, _)| id);
        let list_cards = |has_become_dirty: bool| {
            let has_changed = |card: &&Card| {
                let earlier_card = self.before.cards.iter().find(|earlier| earlier.number == card.number);
                is_dirty(card) == has_become_dirty && earlier_card.is_some_and(is_dirty) != has_become_dirty
            };
            format_list(
                self.after.cards.iter().filter(has_changed).map(|card| format!("card {}", card.number)),
            )
        };
        vec![
            fill_template("frees {}", format_objects(freed_ids)),
            self.describe_matches("promotes {}", |before, after| before.generation != after.generation),
            // An object that is promoted in place changes its space without moving.
            self.describe_matches("moves {}", |before, after| {
                before.copy_address.is_none()
                    && before.generation == after.generation
                    && before.address != after.address
            }),
            fill_template("cleans {}", list_cards(false)),
            fill_template("dirties {}", list_cards(true)),
        ]
    }
}

/// Returns the name of `space` as it stands in a sentence.
fn format_space(space: &str) -> String {
    match space {
        "blocks" => "a block".to_owned(),
        "large objects" => "the large object space".to_owned(),
        "heap" => "the heap".to_owned(),
        _ => space.to_owned(),
    }
}

fn fill_template(template: &str, list: String) -> Option<String> {
    (!list.is_empty()).then(|| template.replace("{}", &list))
}

/// Returns the keys whose values differ between the two maps, each with its value in `after`.
fn list_changed_entries<K: Ord + Clone>(
    before: BTreeMap<K, ObjectId>,
    after: BTreeMap<K, ObjectId>,
) -> impl Iterator<Item = (K, Option<ObjectId>)> {
    let keys = BTreeSet::from_iter(before.keys().chain(after.keys()).cloned());
    keys.into_iter().filter_map(move |key| {
        let value = after.get(&key).copied();
        (before.get(&key).copied() != value).then_some((key, value))
    })
}
