//! Free memory is usable for a large object, whatever was allocated before it.

use crate::support::{iter_collecting_modes, parse_env_var};
use stillpoint::{Config, Engine, Instance, Linker, Mode, Module, Store};

const HEAP_LIMIT: usize = 48 << 20;
const MAX_LIVE_BYTES: usize = HEAP_LIMIT / 100 * 85;
/// With its header, an array of this many bytes is the smallest large object.
const MIN_ARRAY_BYTES: usize = 256 << 10;
/// A *slot* is an index that identifies one live array.
const SLOT_COUNT: usize = MAX_LIVE_BYTES / MIN_ARRAY_BYTES + 1;
/// A value of `min_dropped_bytes` that every array satisfies.
const ANY_SIZE: usize = 1;

/// The `allocate_*` functions trap unless the new array is zeroed. `allocate_numbers` then writes to every
/// page, so that a later array detects memory that is reused without zeroing.
const SOURCE: &str = r#"(module
  (type $numbers (array (mut i64)))
  (type $references (array (mut anyref)))
  (type $box (struct (field i32)))
  (table $root 1 anyref)
  (func (export "allocate_numbers") (param $slot i32) (param $length i32) (local $array (ref $numbers)) (local $index i32)
    (table.set $root (i32.const 0) (local.tee $array (array.new_default $numbers (local.get $length))))
    (loop $next_page
      (if (i64.ne (array.get $numbers (local.get $array) (local.get $index)) (i64.const 0)) (then unreachable))
      (array.set $numbers (local.get $array) (local.get $index) (i64.const -2))
      (br_if $next_page (i32.lt_u (local.tee $index (i32.add (local.get $index) (i32.const 512))) (local.get $length)))))
  (func (export "allocate_references") (param $slot i32) (param $length i32) (local $array (ref $references))
    (table.set $root (i32.const 0) (local.tee $array (array.new_default $references (local.get $length))))
    (if (i32.eqz (ref.is_null (array.get $references (local.get $array) (i32.const 0)))) (then unreachable))
    (array.set $references (local.get $array) (i32.const 0) (struct.new $box (local.get $slot))))
  (func (export "drop") (param $slot i32)
    (block $numbers (result anyref)
      (array.get $references (br_on_cast_fail $numbers anyref (ref $references) (table.get $root (i32.const 0))) (i32.const 0))
      (if (i32.ne (struct.get $box 0 (ref.cast (ref $box))) (local.get $slot)) (then unreachable))
      (ref.null any))
    (drop)
    (table.set $root (i32.const 0) (ref.null any))))"#;

/// A heap of arrays, and the size of the one in each slot.
///
/// Each array is allocated by the first call into its own store, whose stack is still zero. On a used stack,
/// the unwritten words of a frame hold the references that earlier frames spilled, and conservative roots
/// would retain those arrays.
struct ArrayHeap {
    module: Module,
    /// The store and the instance that retain each slot's array.
    owners: [Option<(Store<()>, Instance)>; SLOT_COUNT],
    sizes: [usize; SLOT_COUNT],
    rng: fastrand::Rng,
    description: String,
}

impl ArrayHeap {
    fn new(mode: Mode, seed: u64) -> Self {
        let mut config = Config::with_mode(mode);
        config.heap.limit = Some(HEAP_LIMIT);
        let engine = Engine::new(&config).unwrap();
        Self {
            module: Module::new(&engine, SOURCE).unwrap(),
            owners: [const { None }; SLOT_COUNT],
            sizes: [0; SLOT_COUNT],
            rng: fastrand::Rng::with_seed(seed),
            description: format!("--gc {mode}, STILLPOINT_SEED={seed}"),
        }
    }

    fn get_live_bytes(&self) -> usize {
        self.sizes.iter().sum()
    }

    /// Allocates an array of `bytes`, after dropping random arrays until it fits. Prefers to drop those of at
    /// least `min_dropped_bytes`.
    fn allocate_array(&mut self, bytes: usize, min_dropped_bytes: usize) {
        while self.get_live_bytes() + bytes > MAX_LIVE_BYTES {
            let list_slots =
                |min_bytes| Vec::from_iter((0..SLOT_COUNT).filter(|&slot| self.sizes[slot] >= min_bytes));
            let [preferred_slots, occupied_slots] = [min_dropped_bytes, ANY_SIZE].map(list_slots);
            let slot = self.rng.choice(preferred_slots).or_else(|| self.rng.choice(occupied_slots)).unwrap();
            let (mut store, instance) = self.owners[slot].take().unwrap();
            instance.get_typed_func::<u32, ()>("drop").unwrap().call(&mut store, slot as u32).unwrap();
            self.sizes[slot] = 0;
        }
        let slot = self.sizes.iter().position(|&size| size == 0).unwrap();
        let function = if self.rng.u8(..4) == 0 { "allocate_references" } else { "allocate_numbers" };
        let mut store = Store::new(self.module.engine(), ()).unwrap();
        let instance = Linker::new().instantiate(&mut store, &self.module).unwrap();
        let allocate = instance.get_typed_func::<(u32, u32), ()>(function).unwrap();
        if let Err(error) = allocate.call(&mut store, (slot as u32, (bytes / 8) as u32)) {
            panic!("{}: {} bytes live: {error}", self.description, self.get_live_bytes());
        }
        self.owners[slot] = Some((store, instance));
        self.sizes[slot] = bytes;
    }
}

fn for_each_heap(run_workload: impl Fn(&mut ArrayHeap)) {
    let seeds = parse_env_var("STILLPOINT_SEED").map_or(0..2, |seed: u64| seed..seed + 1);
    for mode in iter_collecting_modes().filter(|mode| !matches!(mode, Mode::Semispace | Mode::MarkCompact)) {
        for seed in seeds.clone() {
            run_workload(&mut ArrayHeap::new(mode, seed));
        }
    }
}

#[test]
fn arrays_of_random_sizes_fit_while_85_percent_of_the_heap_is_live() {
    for_each_heap(|heap| {
        for _ in 0..300 {
            let max_bytes = (MIN_ARRAY_BYTES << heap.rng.u32(1..=8)).min(MAX_LIVE_BYTES);
            let bytes = heap.rng.usize(MIN_ARRAY_BYTES..=max_bytes);
            heap.allocate_array(bytes, ANY_SIZE);
        }
    });
}

#[test]
fn growing_arrays_fit_between_long_lived_ones() {
    for_each_heap(|heap| {
        let mut bytes = 2 * MIN_ARRAY_BYTES;
        while bytes < MAX_LIVE_BYTES {
            heap.allocate_array(bytes, 2 * MIN_ARRAY_BYTES);
            heap.allocate_array(MIN_ARRAY_BYTES, 2 * MIN_ARRAY_BYTES);
            bytes += heap.rng.usize(MIN_ARRAY_BYTES..4 * MIN_ARRAY_BYTES);
        }
    });
}

#[test]
fn rounding_the_smallest_large_arrays_wastes_little() {
    for_each_heap(|heap| {
        for _ in 0..3 * SLOT_COUNT {
            heap.allocate_array(MIN_ARRAY_BYTES, ANY_SIZE);
        }
    });
}

/// The *overhead limit* reports out of memory if several whole-heap collections in a row each retain far more
/// than was allocated since the previous one.
#[test]
fn allocation_by_dropped_stores_counts_toward_the_overhead_limit() {
    for_each_heap(|heap| {
        heap.allocate_array(HEAP_LIMIT / 4, ANY_SIZE);
        // Each array needs the memory of the previous one, whose store has been dropped since the last pause.
        for _ in 0..30 {
            heap.allocate_array(HEAP_LIMIT / 2, HEAP_LIMIT / 2);
        }
    });
}
