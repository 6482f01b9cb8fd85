//! Keeps a bounded, evenly spaced sample of a run's collections, whose number is not known in advance.
//!
//! Each kind is sampled by itself, so that frequent young collections do not displace the others.

use crate::events::CollectionKind;
use crate::replay::MappedCollection;
use std::collections::HashMap;

/// A sample of this many collections is halved.
const MAX_SAMPLE_COUNT: usize = 128;

#[derive(Default)]
struct Sample {
    collections: Vec<MappedCollection>,
    seen_count: usize,
    /// The binary logarithm of the number of collections for each sampled one.
    halving_count: u32,
}

#[derive(Default)]
pub(super) struct CollectionSampler(HashMap<CollectionKind, Sample>);

impl CollectionSampler {
    /// Counts a collection of `kind`, and returns whether it belongs in the sample.
    pub fn take_sample(&mut self, kind: CollectionKind) -> bool {
        let sample = self.0.entry(kind).or_default();
        sample.seen_count += 1;
        (sample.seen_count - 1).trailing_zeros() >= sample.halving_count
    }

    pub fn add_collection(&mut self, kind: CollectionKind, collection: MappedCollection) {
        let sample = self.0.entry(kind).or_default();
        sample.collections.push(collection);
        if sample.collections.len() == MAX_SAMPLE_COUNT {
            sample.collections = std::mem::take(&mut sample.collections).into_iter().step_by(2).collect();
            sample.halving_count += 1;
        }
    }

    pub fn list_collections(&self) -> Vec<MappedCollection> {
        let mut collections = Vec::from_iter(self.0.values().flat_map(|sample| &sample.collections).cloned());
        collections.sort_by_key(|collection| collection.index);
        collections
    }
}
