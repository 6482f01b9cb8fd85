//! Generates seeded programs that exercise the optimizer. Every program is valid and terminates.
//!
//! A program is either one closed-world module, or an *open* module and a *client* module that imports from it.
//! The client shares the open module's types and can access its objects or its table, so it invalidates any
//! conclusion that the optimizer drew from the open module alone.
//!
//! `schema` chooses the types, `module` generates everything outside function bodies, and `body` with its sibling
//! modules generates each function as text, by recursive descent with a depth limit and a cost budget.
//!
//! The program for a seed depends on the order of the random draws, so reordering calls changes it.

mod body;
mod calls;
mod checksum;
mod control;
mod module;
mod numbers;
mod objects;
mod references;
mod schema;
mod statements;
mod types;

use fastrand::Rng;
use module::{Linkage, ModuleGenerator, SharedExport};
use schema::Schema;

/// Returns the text of each module. Each exports `run(step)`, where `step` counts the test's calls, and
/// `checksum()`. A client imports from the open module under the module name `first`.
pub fn generate_program(seed: u64) -> Vec<String> {
    let mut rng = Rng::with_seed(seed);
    let schema = Schema::new(&mut rng);
    let export = *choose_item(&mut rng, &[SharedExport::Global, SharedExport::Table, SharedExport::Function]);
    let linkages = if rng.bool() {
        vec![Linkage::ClosedWorld]
    } else {
        vec![Linkage::Open(export), Linkage::Client(export)]
    };
    let mut module_texts = Vec::new();
    for linkage in linkages {
        let generator = ModuleGenerator::new(&schema, linkage, &mut rng);
        module_texts.push(generator.generate_module(&mut rng));
    }
    module_texts
}

/// Returns a uniformly chosen element of `items`, which must not be empty.
fn choose_item<'a, T>(rng: &mut Rng, items: &'a [T]) -> &'a T {
    &items[rng.usize(..items.len())]
}

/// Returns true with a probability of `percent` in 100.
fn draw_bool(rng: &mut Rng, percent: u32) -> bool {
    debug_assert!(percent <= 100);
    rng.u32(..100) < percent
}

/// Formats each of `items` in order, and joins the results with spaces.
fn join_formatted<T>(items: impl IntoIterator<Item = T>, format_item: impl FnMut(T) -> String) -> String {
    items.into_iter().map(format_item).collect::<Vec<_>>().join(" ")
}
