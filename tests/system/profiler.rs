//! Profiles of programs whose heap contents and time distribution are known by construction.
//!
//! A *heap walk* (`sample_heap`) counts the live objects exactly. The *peak* is the snapshot from the walk that
//! found the most live bytes. Allocation is sampled, so its totals for each call stack (allocation *site*) are
//! `Estimate`s: `allocated` covers all objects, and `live` those that were live at the peak.

use crate::support::{Fixture, iter_collecting_modes, list_configs};
use serde_json::Value;
use stillpoint::profile::{Estimate, Profile, Stack};
use stillpoint::{Config, ErrorKind, Marking, Mode, Module, Optimization, Ref, Tier, TypeSummary};

/// `listen(n)` adds `n` listeners to a list in the global `bus`, three in four of them through
/// `subscribe_often`. `churn(n)` allocates garbage at four sites.
const LISTENERS: &str = include_str!("../programs/listeners.wat");

fn create_profiled_fixture(config: Config, source: &str) -> Fixture {
    Fixture::new(&Config { profile: true, ..config }, source)
}

fn sample_profile(fixture: &Fixture) -> Profile {
    fixture.engine.sample_heap();
    fixture.engine.profile().unwrap()
}

/// Returns each type's name, object count, bytes, retained bytes, and main retaining path from a root.
fn summarize_types(types: &[TypeSummary]) -> Vec<(&str, u64, u64, Option<u64>, String)> {
    types
        .iter()
        .map(|usage| {
            (&usage.name[..], usage.objects, usage.bytes, usage.retained_bytes, usage.path.join(" > "))
        })
        .collect()
}

/// Returns the stacks whose innermost frame is in `function`.
fn find_stacks<'a>(profile: &'a Profile, function: &'a str) -> impl Iterator<Item = &'a Stack> {
    profile.stacks.iter().filter(move |stack| {
        stack.frames.first().is_some_and(|&index| profile.frames[index].function == function)
    })
}

fn sum_estimates(
    profile: &Profile,
    function: &str,
    type_name: &str,
    get_estimate: fn(&Stack) -> Estimate,
) -> Estimate {
    let mut total = Estimate::default();
    for stack in find_stacks(profile, function) {
        if stack.allocated_type_name.as_deref() == Some(type_name) {
            total += get_estimate(stack);
        }
    }
    total
}

/// Asserts that `estimate` is within 5% of `objects` objects with a mean of `size` bytes.
#[track_caller]
fn assert_near(estimate: Estimate, objects: u32, size: f64) {
    let ratios = [estimate.objects / f64::from(objects), estimate.bytes / (f64::from(objects) * size)];
    assert!(
        ratios.iter().all(|ratio| (0.95..1.05).contains(ratio)),
        "{estimate:?} for {objects} of {size} bytes"
    );
}

#[test]
fn a_heap_walk_counts_every_object_and_names_its_retainers() {
    for config in list_configs().into_iter().chain([Config::with_mode(Mode::None)]) {
        let mut fixture = create_profiled_fixture(config.clone(), LISTENERS);
        let count = 50_000;
        fixture.call::<u32, ()>("listen", count as u32).unwrap();
        let types = sample_profile(&fixture).peak.unwrap().types();
        let path = |rest: &str| format!("global bus{rest}");
        let expected = [
            (
                "Bytes",
                count,
                48 * count,
                Some(48 * count),
                path(" > Bus.listeners > Node.item > Listener.buffer"),
            ),
            ("Listener", count, 24 * count, Some(72 * count), path(" > Bus.listeners > Node.item")),
            ("Node", count, 24 * count, Some(96 * count), path(" > Bus.listeners")),
            ("Bus", 1, 16, Some(96 * count + 16), path("")),
        ];
        assert_eq!(summarize_types(&types)[..4], expected, "{config:?}");
    }
}

#[test]
fn an_object_shared_by_two_types_is_retained_by_neither() {
    let source = r#"(module (type $Shared (array i8))
        (type $Left (struct (field (ref $Shared)))) (type $Right (struct (field (ref $Shared)) (field i64)))
        (global $left (export "left") (mut anyref) (ref.null any)) (global $right (export "right") (mut anyref) (ref.null any))
        (func (export "share") (local $value (ref $Shared))
          (global.set $left (struct.new $Left (local.tee $value (array.new_default $Shared (i32.const 1000)))))
          (global.set $right (struct.new $Right (local.get $value) (i64.const 0)))))"#;
    let mut fixture = create_profiled_fixture(Config::default(), source);
    fixture.call::<(), ()>("share", ()).unwrap();
    let types = sample_profile(&fixture).peak.unwrap().types();
    let retained =
        |name: &str| types.iter().find(|usage| usage.name == name).unwrap().retained_bytes.unwrap();
    assert_eq!(["Shared", "Left", "Right"].map(retained), [1008, 16, 24]);
}

#[test]
fn an_object_retained_only_by_a_local_stays_in_the_peak_snapshot() {
    let source = r#"(module (import "" "walk" (func $walk)) (type $Bytes (array (mut i8)))
        (func $work (export "work") (param i32) (result i32) (local $value (ref $Bytes))
          (local.set $value (array.new_default $Bytes (i32.const 4000)))
          (call $walk)
          (array.get_u $Bytes (local.get $value) (local.get 0))))"#;
    let mut linker = stillpoint::Linker::new();
    linker.func_wrap("", "walk", |caller: stillpoint::Caller<()>| caller.engine().sample_heap());
    for mode in iter_collecting_modes() {
        let mut fixture =
            Fixture::with_linker(&Config { profile: true, ..Config::with_mode(mode) }, source, &linker);
        fixture.call::<u32, u32>("work", 0).unwrap();
        let profile = sample_profile(&fixture);
        let types = profile.peak.unwrap().types();
        assert_eq!(
            summarize_types(&types),
            [("Bytes", 1, 4008, Some(4008), "a local of work".to_owned())],
            "{mode}"
        );
        // The last heap walk ran after the call, and found no live bytes.
        assert_eq!(profile.live_bytes.last().unwrap().1, 0, "{mode}");
    }
}

/// The least sampled site has about 8000 samples in total, so the tolerance of 5% is over four standard errors.
#[test]
fn samples_of_allocation_add_up_to_what_each_site_allocates() {
    let rounds = 32;
    let count = 1 << 20;
    for mode in iter_collecting_modes() {
        let mut sums = [Estimate::default(); 4];
        // A thread's sampling rate falls as it allocates, so each round uses a new fixture.
        for _ in 0..rounds {
            let mut fixture = create_profiled_fixture(Config::with_mode(mode), LISTENERS);
            fixture.call::<u32, ()>("churn", count).unwrap();
            let profile = fixture.engine.profile().unwrap();
            let sites =
                [("small", "Small"), ("pair", "Pair"), ("short_words", "Words"), ("long_words", "Words")];
            for (sum, (function, type_name)) in sums.iter_mut().zip(sites) {
                *sum += sum_estimates(&profile, function, type_name, |stack| stack.allocated);
            }
        }
        // Each site's object count in one round, and its mean object size in bytes.
        for (sum, (objects, size)) in
            sums.into_iter().zip([(count, 16.0), (count, 32.0), (count, 36.0), (count / 8192, 262_144.0)])
        {
            assert_near(sum, rounds * objects, size);
        }
    }
}

#[test]
fn live_samples_divide_among_sites_and_garbage_has_none() {
    let rounds = 12;
    let count = 1 << 21;
    let [mut often, mut seldom] = [Estimate::default(); 2];
    for (_, mode) in (0..rounds).zip(iter_collecting_modes().cycle()) {
        let mut fixture = create_profiled_fixture(Config::with_mode(mode), LISTENERS);
        fixture.call::<u32, ()>("listen", count).unwrap();
        fixture.engine.sample_heap();
        let profile = fixture.engine.profile().unwrap();
        often += sum_estimates(&profile, "subscribe_often", "Bytes", |stack| stack.live);
        seldom += sum_estimates(&profile, "subscribe_seldom", "Bytes", |stack| stack.live);
        // One site allocates every `Node`, so its estimate equals the heap walk's exact count.
        assert_eq!(
            sum_estimates(&profile, "add", "Node", |stack| stack.live).objects.round(),
            f64::from(count),
            "{mode}"
        );
    }
    assert_near(often, rounds * count / 4 * 3, 48.0);
    assert_near(seldom, rounds * count / 4, 48.0);

    let mut fixture = create_profiled_fixture(Config::default(), LISTENERS);
    fixture.call::<u32, ()>("churn", count).unwrap();
    fixture.call::<u32, ()>("listen", count / 8).unwrap();
    let profile = sample_profile(&fixture);
    assert!(sum_estimates(&profile, "pair", "Pair", |stack| stack.allocated).bytes > 0.0);
    assert_eq!(sum_estimates(&profile, "pair", "Pair", |stack| stack.live).bytes, 0.0);
}

#[test]
fn host_objects_are_not_attributed_to_a_site() {
    let mut fixture = create_profiled_fixture(Config::default(), LISTENERS);
    let count = 1 << 17;
    fixture.call::<u32, ()>("listen", count).unwrap();
    // Type 0 is `$Bytes`.
    let bytes_type = Module::new(&fixture.engine, LISTENERS).unwrap().object_type(0).unwrap();
    let _host_array = Ref::from_slice(&mut fixture.store, &bytes_type, &vec![0u8; 64 << 20]).unwrap();
    let live = sum_estimates(&sample_profile(&fixture), "subscribe_often", "Bytes", |stack| stack.live);
    assert!((1.0..f64::from(2 * 48 * count)).contains(&live.bytes), "{live:?}");
}

/// Neither `$often` nor `$seldom` has a poll, so a profiler that sampled at safepoints would miss them. With
/// 1500 samples, the tolerance of five percentage points is over four standard errors.
#[test]
fn time_is_charged_to_the_function_that_spends_it_even_if_that_is_inlined() {
    let chain = "(i64.div_u (local.get 1)) (i64.or (i64.const 0x7000000000000000)) ".repeat(6);
    let source = format!(
        r#"(module
          (func $often (param i64 i64) (result i64) (local.get 0) {chain})
          (func $seldom (param i64 i64) (result i64) (local.get 0) {chain})
          (func $work (export "work") (param $count i32) (param $divisor i64) (result i64) (local $value i64)
            (loop $next
              (local.get $value)
              (call $often (local.get $divisor)) (call $often (local.get $divisor)) (call $often (local.get $divisor))
              (local.set $value (call $seldom (local.get $divisor)))
              (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))
            (local.get $value)))"#
    );
    for disabled in [vec![], vec![Optimization::Inlining]] {
        let config = Config { tier: Tier::Optimized, disabled, ..Config::default() };
        // If its four calls are inlined, the code of `$work` has 24 divisions.
        let is_hot = true;
        let listing = Module::new(&stillpoint::Engine::new(&config).unwrap(), &source)
            .unwrap()
            .listing(2, is_hot)
            .unwrap();
        assert_eq!(listing.machine_code.matches("div ").count() >= 24, config.disabled.is_empty());
        let mut fixture = create_profiled_fixture(config, &source);
        while fixture.engine.profile().unwrap().cpu_sample_count < 1500 {
            fixture.call::<(u32, u64), u64>("work", (1 << 20, 3)).unwrap();
        }
        let profile = fixture.engine.profile().unwrap();
        let total_seconds: f64 = profile.stacks.iter().map(|stack| stack.time.as_secs_f64()).sum();
        for (function, expected) in [("often", 0.75), ("seldom", 0.25)] {
            let in_work = |stack: &&Stack| {
                stack.frames.len() == 2 && profile.frames[stack.frames[1]].function == "work"
            };
            let time: f64 =
                find_stacks(&profile, function).filter(in_work).map(|stack| stack.time.as_secs_f64()).sum();
            assert!(
                (time / total_seconds - expected).abs() < 0.05,
                "{function} has {time} of {total_seconds} seconds"
            );
        }
    }
}

#[test]
fn profiling_changes_no_machine_code() {
    let [plain, profiled] = [false, true].map(|profile| {
        let engine = stillpoint::Engine::new(&Config { profile, ..Config::default() }).unwrap();
        let module = Module::new(&engine, LISTENERS).unwrap();
        assert_eq!(engine.profile().is_ok(), profile);
        let is_hot = true;
        Vec::from_iter(
            module.functions().map(|(index, _)| module.listing(index, is_hot).unwrap().machine_code),
        )
    });
    assert_eq!(plain, profiled);
}

/// The file has V8's heap snapshot format. A node is six numbers, with its name at index 1, its size at 3 and
/// its edge count at 4. An edge is three: its kind (2 for a named field), its name, and its target's offset in
/// `nodes`.
#[test]
fn a_snapshot_has_each_object_and_names_each_reference() {
    let mut fixture = create_profiled_fixture(Config::default(), LISTENERS);
    let mut text = Vec::new();
    fixture.call::<u32, ()>("listen", 2).unwrap();
    sample_profile(&fixture).peak.unwrap().write(&mut text).unwrap();
    let file: Value = serde_json::from_slice(&text).unwrap();
    let get_numbers = |key: &str| {
        Vec::from_iter(file[key].as_array().unwrap().iter().map(|value| value.as_u64().unwrap() as usize))
    };
    let nodes = get_numbers("nodes");
    let edges = get_numbers("edges");
    let get_string = |index: usize| file["strings"][index].as_str().unwrap();
    assert_eq!(file["snapshot"]["node_count"], nodes.len() / 6);
    assert_eq!(file["snapshot"]["edge_count"], edges.len() / 3);
    let sources = nodes.chunks(6).flat_map(|node| std::iter::repeat_n(node[1], node[4]));
    let describe = |(from, edge): (usize, &[usize])| {
        format!(
            "{}.{} = {} of {}",
            get_string(from),
            get_string(edge[1]),
            get_string(nodes[edge[2] + 1]),
            nodes[edge[2] + 3]
        )
    };
    let mut found =
        Vec::from_iter(sources.zip(edges.chunks(3)).filter(|(_, edge)| edge[0] == 2).map(describe));
    // `(table)` is the type name of the engine's internal arrays.
    found.retain(|description| !description.contains("(table)"));
    found.sort();
    let buffer = "Listener.buffer = Bytes of 48";
    let item = "Node.item = Listener of 24";
    let lists = ["Bus.listeners = Node of 24", "Node.next = Node of 24"];
    // The first edge is from a root node, whose name is empty.
    assert_eq!(found, [".global bus = Bus of 16", lists[0], buffer, buffer, item, item, lists[1]]);
}

#[test]
fn a_full_heap_names_its_largest_types_and_their_retainers() {
    for mode in iter_collecting_modes() {
        let mut config = Config::with_mode(mode);
        config.heap.limit = Some(16 << 20);
        let error = Fixture::new(&config, LISTENERS).call::<u32, ()>("listen", 1 << 30).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Heap(_)), "{error}");
        let largest = &error.live_types()[0];
        assert!(largest.bytes > 3 << 20 && largest.bytes == 48 * largest.objects, "{error}");
        let line = "of Bytes, held by global bus > Bus.listeners > Node.item > Listener.buffer\n";
        assert!(error.to_string().contains(line), "{error}");
    }
}

/// The tree and the array are each wider than the worklist limit of the out-of-memory report's heap walk.
#[test]
fn a_full_heap_is_counted_completely_even_if_it_is_wide() {
    let source = r#"(module
        (type $Tree (struct (field (ref null $Tree)) (field (ref null $Tree)))) (type $Box (struct (field anyref)))
        (type $Boxes (array (mut (ref null $Box)))) (type $Bytes (array i8))
        (global $tree (export "tree") (mut (ref null $Tree)) (ref.null $Tree))
        (global $boxes (export "boxes") (ref $Boxes) (array.new_default $Boxes (i32.const 1500000)))
        (func $grow (param $depth i32) (result (ref null $Tree))
          (if (i32.eqz (local.get $depth)) (then (return (ref.null $Tree))))
          (struct.new $Tree (call $grow (local.tee $depth (i32.sub (local.get $depth) (i32.const 1)))) (call $grow (local.get $depth))))
        (func (export "fill") (local $count i32)
          (global.set $tree (call $grow (i32.const 22)))
          (loop (array.set $Boxes (global.get $boxes) (local.get $count) (struct.new_default $Box))
            (br_if 0 (i32.ne (local.tee $count (i32.add (local.get $count) (i32.const 1))) (i32.const 1500000))))
          (global.set $last (array.new_default $Bytes (i32.const 1000000000))))
        (global $last (export "last") (mut anyref) (ref.null any)))"#;
    let mut config = Config::default();
    config.heap.limit = Some(256 << 20);
    let error = Fixture::new(&config, source).call::<(), ()>("fill", ()).unwrap_err();
    let counts =
        Vec::from_iter(error.live_types().iter().take(3).map(|usage| (&usage.name[..], usage.objects)));
    assert_eq!(counts, [("Tree", (1 << 22) - 1), ("Box", 1_500_000), ("Boxes", 1)]);
}

/// `leak` fills a table that only a local holds. `stream` consumes a queue as fast as it produces it.
const LOCAL_ROOTS: &str = r#"(module
  (type $Session (array i64)) (type $Table (array (mut (ref null $Session))))
  (type $Link (struct (field $next (mut (ref null $Link))) (field i64)))
  (func $create (result (ref $Session)) (array.new_default $Session (i32.const 30)))
  (func $leak (export "leak") (param $count i32) (local $table (ref $Table))
    (local.set $table (array.new_default $Table (local.get $count)))
    (loop $next
      (local.set $count (i32.sub (local.get $count) (i32.const 1)))
      (array.set $Table (local.get $table) (local.get $count) (call $create))
      (br_if $next (local.get $count))))
  (func $stream (export "stream") (param $count i32) (local $tail (ref $Link))
    (local.set $tail (struct.new_default $Link))
    (loop $next
      (struct.set $Link $next (local.get $tail) (local.tee $tail (struct.new_default $Link)))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))))"#;

#[test]
fn a_leak_retained_only_by_a_local_is_counted_exactly() {
    const SESSION_COUNT: u32 = 200_000;
    for mode in iter_collecting_modes() {
        for tier in [Tier::Baseline, Tier::Optimized] {
            let mut config = Config { tier, ..Config::with_mode(mode) };
            // The walk finds the dead table through a copy of the roots of `leak`, which is valid only until
            // the next pause. With concurrent marking, a worker could request a pause before the walk.
            if !matches!(mode, Mode::Semispace | Mode::MarkCompact) {
                config.heap.marking = Marking::Incremental;
            }
            let mut fixture = create_profiled_fixture(config, LOCAL_ROOTS);
            fixture.call::<u32, ()>("leak", SESSION_COUNT).unwrap();
            let profile = sample_profile(&fixture);
            let types = profile.peak.as_ref().unwrap().types();
            assert_eq!(types[0].objects, u64::from(SESSION_COUNT), "{mode}, {tier}");
            assert_eq!(types[0].path, ["a local of leak", "Table[]"], "{mode}, {tier}");
            let live = sum_estimates(&profile, "create", "Session", |stack| stack.live);
            let allocated = sum_estimates(&profile, "create", "Session", |stack| stack.allocated);
            assert_eq!(live.objects.round(), allocated.objects.round(), "{mode}, {tier}");
        }
    }
}

/// Each dead link still transitively references every later one, but no more than two are ever reachable.
#[test]
fn garbage_reachable_from_a_former_root_is_not_a_peak() {
    let mut config = Config { tier: Tier::Baseline, ..Config::default() };
    config.heap.nursery = Some(64 << 20);
    let mut fixture = create_profiled_fixture(config, LOCAL_ROOTS);
    fixture.call::<u32, ()>("stream", 1 << 20).unwrap();
    let peak_bytes = sample_profile(&fixture).peak.unwrap().bytes();
    assert!(peak_bytes <= 2 * 24, "{peak_bytes}");
}
