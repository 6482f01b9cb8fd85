//! The phases of a generated program, and a model of the bytes that each keeps live. Each phase is a row of the
//! table that drives the *template*, the Wasm code that all such programs share.
//!
//! A *phase* fills a container with *items*, and then works on it. Each of these two *stages* is a sequence
//! of *steps*, and each step allocates one item: either a *survivor*, which goes into the container, or
//! garbage. The variant names of the enums are also the names of globals in the template.

use strum::VariantArray;

/// The size of an object header, a reference and an array element, and the object alignment.
pub const WORD_BYTES: u64 = 8;
/// The size of a cell, which has two 4-byte fields of which one is stored in the header. Every recursive
/// frame references one cell.
pub const CELL_BYTES: u64 = 2 * WORD_BYTES;
/// The size of a record: a header that includes the item's sequence number, and seven `i64` fields.
const RECORD_BYTES: u64 = 8 * WORD_BYTES;
/// The size of a list node: a header, an item and a successor.
const LIST_NODE_BYTES: u64 = 3 * WORD_BYTES;
/// The size of a tree node: a header, an item and two children.
const TREE_NODE_BYTES: u64 = 4 * WORD_BYTES;
/// The stack depth of a warm-up phase, which must trigger the compilation of every function. A recursive
/// function can be inlined into itself, so a shallow recursion would never call the out-of-line function.
const WARM_UP_STACK_DEPTH: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, VariantArray)]
pub enum ItemKind {
    /// A struct of [`CELL_BYTES`].
    Cell,
    /// A struct of [`RECORD_BYTES`].
    Record,
    /// An array of `i64`.
    Numbers,
    /// An array of references, which all point to one cell that belongs to the array.
    References,
}

/// The type and the size of the item that a step allocates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ItemParameters {
    pub kind: ItemKind,
    /// The array length at the start of a stage. It has no effect on a struct.
    pub length: u64,
    /// The amount by which the array length grows, linearly, until the end of the stage.
    pub length_growth: u64,
}

impl ItemParameters {
    pub const fn with_fixed_length(kind: ItemKind, length: u64) -> Self {
        Self { kind, length, length_growth: 0 }
    }

    /// Returns the item's size at `step` in a stage of `step_count` steps.
    fn get_bytes_at_step(self, step: u64, step_count: u64) -> u64 {
        debug_assert!(step <= step_count);
        let length = self.length + self.length_growth * step / step_count;
        let array_bytes = WORD_BYTES + WORD_BYTES * length;
        match self.kind {
            ItemKind::Cell => CELL_BYTES,
            ItemKind::Record => RECORD_BYTES,
            ItemKind::Numbers => array_bytes,
            ItemKind::References => array_bytes + CELL_BYTES,
        }
    }

    /// Returns the item's size at the start of a stage.
    pub fn get_min_bytes(self) -> u64 {
        self.get_bytes_at_step(0, 1)
    }

    /// Returns the item's size halfway through a stage.
    pub fn get_mean_bytes(self) -> u64 {
        self.get_bytes_at_step(1, 2)
    }

    /// Returns the item's size at the end of a stage.
    pub fn get_max_bytes(self) -> u64 {
        self.get_bytes_at_step(1, 1)
    }

    fn apply_scale(self, scale: f64) -> Self {
        Self {
            kind: self.kind,
            length: scale_count(self.length, scale),
            length_growth: scale_count(self.length_growth, scale),
        }
    }
}

/// The data structure that holds the survivors, and its replacement policy.
#[derive(Clone, Copy, Debug, PartialEq, VariantArray)]
pub enum ContainerShape {
    /// An array in which a new item replaces a random one.
    Table,
    /// An array in which a new item replaces the oldest.
    Ring,
    /// A linked list of permanent nodes, whose items are replaced in order.
    List,
    /// A linked list whose nodes are added at one end and removed at the other.
    Queue,
    /// A balanced binary tree in which a new item replaces that of a random node.
    Tree,
}

impl ContainerShape {
    /// Returns the container's overhead for each item.
    pub fn get_bytes_per_item(self) -> u64 {
        match self {
            Self::Table | Self::Ring => WORD_BYTES,
            Self::List | Self::Queue => LIST_NODE_BYTES,
            Self::Tree => TREE_NODE_BYTES,
        }
    }

    /// Returns whether the container holds exactly the newest items, whose sizes are then known even if
    /// they grow during the stage.
    pub fn is_fifo(self) -> bool {
        matches!(self, Self::Ring | Self::List | Self::Queue)
    }
}

/// A pattern of reference stores. All require a [`ContainerShape::Table`], and all except `Swap` write to
/// the phase's store array.
#[derive(Clone, Copy, Debug, PartialEq, VariantArray)]
pub enum StorePattern {
    /// Swaps two items of the table.
    Swap,
    /// Stores a random item of the table.
    Old,
    /// Stores the newest item.
    Young,
    /// Executes `array.fill` with the newest item.
    Fill,
    /// Executes `array.copy` from the table.
    Copy,
}

/// A sequence of steps. Each allocates one item, and then stores references.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stage {
    pub step_count: u64,
    /// The number of steps that allocate a survivor. The other steps allocate garbage.
    pub survivor_count: u64,
    pub survivor: ItemParameters,
    pub garbage: ItemParameters,
    pub store_pattern: StorePattern,
    pub stores_per_step: u64,
    /// The number of elements that each `array.fill` or `array.copy` writes.
    pub bulk_store_length: u64,
}

/// Multiplies `count` by `factor` and rounds, but never reduces a nonzero count to zero.
fn scale_count(count: u64, factor: f64) -> u64 {
    let scaled_count = (count as f64 * factor).round() as u64;
    scaled_count.max(count.min(1))
}

/// Returns the factor for a number of objects that multiplies their total size by `scale`, given that longer
/// arrays have already changed the size from `original_bytes` to `lengthened_bytes`.
fn compute_count_factor(scale: f64, original_bytes: u64, lengthened_bytes: u64) -> f64 {
    scale * original_bytes as f64 / lengthened_bytes as f64
}

impl Stage {
    fn count_garbage_steps(&self) -> u64 {
        self.step_count - self.survivor_count
    }

    /// Returns the survivors' fraction of the bytes that the stage allocates.
    pub fn compute_survival_rate(&self) -> f64 {
        let survivor_bytes = (self.survivor_count * self.survivor.get_mean_bytes()) as f64;
        let garbage_bytes = (self.count_garbage_steps() * self.garbage.get_mean_bytes()) as f64;
        survivor_bytes / (survivor_bytes + garbage_bytes)
    }

    /// Multiplies the array lengths by `scale`, and leaves all counts unchanged.
    fn scale_items(self, scale: f64) -> Self {
        Self { survivor: self.survivor.apply_scale(scale), garbage: self.garbage.apply_scale(scale), ..self }
    }

    /// Multiplies the array lengths, the garbage bytes and the total number of stores by `scale`, and the
    /// number of survivors by `survivor_factor`.
    fn apply_scale(self, scale: f64, survivor_factor: f64) -> Self {
        let lengthened = self.scale_items(scale);
        let garbage_factor =
            compute_count_factor(scale, self.garbage.get_mean_bytes(), lengthened.garbage.get_mean_bytes());
        let survivor_count = scale_count(self.survivor_count, survivor_factor);
        let step_count = survivor_count + scale_count(self.count_garbage_steps(), garbage_factor);
        let store_factor = scale * self.step_count as f64 / step_count as f64;
        let stores_per_step = scale_count(self.stores_per_step, store_factor);
        Self { step_count, survivor_count, stores_per_step, ..lengthened }
    }
}

/// The recursion in which a phase runs its work stage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StackParameters {
    /// The number of frames.
    pub depth: u64,
    /// Whether the work is distributed over all frames. Otherwise, the deepest frame does all of it.
    pub is_gradual: bool,
    /// Whether the deepest frame throws an exception instead of returning.
    pub exits_by_exception: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Phase {
    pub shape: ContainerShape,
    /// The length of the store array, a second array of references to the container's items. It is zero if
    /// the phase has none.
    pub store_array_length: u64,
    /// The stage that fills the container. Its arrays have a fixed length.
    pub fill_stage: Stage,
    pub work_stage: Stage,
    pub stack: StackParameters,
    /// One item in this many stays live until the program ends. With 0, none does, and with 1, the whole
    /// container does.
    pub retention_period: u64,
}

impl Phase {
    /// Returns the final number of items in the container. A store array would keep replaced items live, so
    /// in a phase that has one, the work stage adds its survivors instead of replacing items.
    pub fn get_capacity(&self) -> u64 {
        let added_count = if self.store_array_length > 0 { self.work_stage.survivor_count } else { 0 };
        self.fill_stage.survivor_count + added_count
    }

    /// Returns the size of the container and its items at the end of the work stage.
    fn compute_container_bytes(&self) -> u64 {
        let Stage { step_count, survivor_count, survivor, .. } = self.work_stage;
        debug_assert!(survivor.length_growth == 0 || self.shape.is_fifo());
        let capacity = self.get_capacity();
        // The container holds the newest survivors, which are evenly spaced over the steps.
        let grown_count = if survivor.length_growth == 0 { 0 } else { survivor_count.min(capacity) };
        let grown_bytes: u64 = (survivor_count - grown_count + 1..=survivor_count)
            .map(|survivor_number| (survivor_number * step_count).div_ceil(survivor_count))
            .map(|step| survivor.get_bytes_at_step(step, step_count))
            .sum();
        let initial_size_bytes = (capacity - grown_count) * survivor.get_min_bytes();
        capacity * self.shape.get_bytes_per_item() + initial_size_bytes + grown_bytes
    }

    /// Returns the number of items that outlive the phase if it retains only some. They move to a separate
    /// array when the container is released.
    fn count_sparse_survivors(&self) -> u64 {
        if self.retention_period > 1 { self.get_capacity().div_ceil(self.retention_period) } else { 0 }
    }

    /// Returns the live bytes at the phase's peak, excluding those that earlier phases retained.
    pub fn compute_peak_bytes(&self) -> u64 {
        let array_bytes = WORD_BYTES * (self.store_array_length + self.count_sparse_survivors());
        let frame_cell_bytes = CELL_BYTES * self.stack.depth;
        // The thread also references its latest survivor and its latest garbage item.
        let temporary_bytes =
            self.work_stage.survivor.get_max_bytes() + self.work_stage.garbage.get_max_bytes();
        self.compute_container_bytes() + array_bytes + frame_cell_bytes + temporary_bytes
    }

    /// Returns the bytes that stay live after the phase.
    pub fn compute_retained_bytes(&self) -> u64 {
        if self.retention_period == 1 {
            self.compute_container_bytes()
        } else {
            self.count_sparse_survivors() * (WORD_BYTES + self.work_stage.survivor.get_min_bytes())
        }
    }

    /// Multiplies the live data, the stack depth, the array lengths and the amount of work by `scale`.
    pub fn apply_scale(self, scale: f64) -> Self {
        let lengthened = Self { work_stage: self.work_stage.scale_items(scale), ..self };
        let survivor_factor =
            compute_count_factor(scale, self.compute_container_bytes(), lengthened.compute_container_bytes());
        let store_array_length = if self.store_array_length > 0 {
            // A bulk store must still fit in the array.
            scale_count(self.store_array_length, scale).max(self.work_stage.bulk_store_length + 1)
        } else {
            0
        };
        Self {
            store_array_length,
            fill_stage: self.fill_stage.apply_scale(scale, survivor_factor),
            work_stage: self.work_stage.apply_scale(scale, survivor_factor),
            stack: StackParameters { depth: scale_count(self.stack.depth, scale), ..self.stack },
            ..self
        }
    }
}

fn create_warm_up_phase(
    shape: ContainerShape,
    survivor_kind: ItemKind,
    garbage_kind: ItemKind,
    stores_per_step: u64,
) -> Phase {
    let fill_stage = Stage {
        step_count: 4,
        survivor_count: 2,
        survivor: ItemParameters::with_fixed_length(survivor_kind, 1),
        garbage: ItemParameters::with_fixed_length(garbage_kind, 1),
        store_pattern: StorePattern::Swap,
        stores_per_step: 0,
        bulk_store_length: 0,
    };
    Phase {
        shape,
        store_array_length: 0,
        fill_stage,
        work_stage: Stage { stores_per_step, ..fill_stage },
        stack: StackParameters { depth: WARM_UP_STACK_DEPTH, is_gradual: true, exits_by_exception: false },
        retention_period: 2,
    }
}

/// Returns minimal phases that together call every function that runs while the program measures the gaps
/// between its clock reads, so that no gap includes the first compilation of a function.
pub fn create_warm_up_phases() -> [Phase; 2] {
    [
        create_warm_up_phase(ContainerShape::Table, ItemKind::Numbers, ItemKind::Cell, 1),
        create_warm_up_phase(ContainerShape::Tree, ItemKind::References, ItemKind::Record, 0),
    ]
}
