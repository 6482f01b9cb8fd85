//! Checks the built-in benchmarks against the checksums that V8 and Wasmtime compute. Neither can spawn
//! threads, so the checksums of `producer_consumer` come from a variant that runs its threads sequentially.

use crate::support::{iter_collecting_modes, make_stress_config};
use stillpoint::{Config, Engine, Mode, Module, Stats};
use stillpoint_bench::suite::SUITE;
use stillpoint_launcher::{Invocation, Program};

/// Each program's name, and its checksums at sizes 1 and 10.
const CHECKSUMS: [(&str, [i64; 2]); 13] = [
    ("tree_churn", [28738768, 3039043909431533008]),
    ("gcbench", [1000203, 8412017477]),
    ("splay", [-6425993275213011459, 5928059667657140203]),
    ("hash_cache", [49307246, 49592332306]),
    ("persistent_map", [6105099384496618797, -7826477586236553098]),
    ("strings", [4675027748383752775, 7122458100514413122]),
    ("closures", [4713947796357289953, -4673054125103279687]),
    ("large_arrays", [-2771217418793297592, -804780623135322032]),
    ("server", [3853402773015512615, -1085858513265958220]),
    ("numeric", [-7446308866170393072, -2684239238132147539]),
    ("false_retention", [-3256605077124823072, 6239711534261613536]),
    ("cyclic_garbage", [-6307043340770838560, -1829928597022565238]),
    ("producer_consumer", [-4901810760005588224, -1939586346085183744]),
];

/// Runs every program at `size` (1 or 10), asserts its checksum, and returns each one's statistics.
pub fn check_suite(config: &Config, size: u32) -> Vec<Stats> {
    assert_eq!(SUITE.len(), CHECKSUMS.len());
    let mut suite_stats = Vec::new();
    for (builtin, (name, checksums)) in SUITE.iter().zip(CHECKSUMS) {
        assert_eq!(builtin.name, name);
        let module = Module::new(&Engine::new(config).unwrap(), builtin.source).unwrap();
        let invocation = Invocation {
            export_name: Some("main".into()),
            export_args: vec![size.to_string()],
            ..Invocation::default()
        };
        let program = Program::new(module, invocation).unwrap();
        let results = program.run().unwrap_or_else(|error| panic!("{name} with {config:?}: {error}"));
        let expected = checksums[usize::from(size > 1)];
        assert_eq!(results[0].to_string(), expected.to_string(), "{name} with {config:?}");
        suite_stats.push(program.get_stats().engine);
    }
    suite_stats
}

#[test]
fn checksums_match_under_gc_stress() {
    for mode in iter_collecting_modes() {
        // Collects every 3 allocations, and verifies the heap each time.
        check_suite(&make_stress_config(mode, 3), 1);
    }
}

#[test]
fn only_precise_mode_moves_objects_and_none_never_collects() {
    for mode in [Mode::Precise, Mode::Conservative, Mode::None] {
        let mut config = Config::with_mode(mode);
        config.heap.nursery = Some(256 << 10);
        let stats = check_suite(&config, 10);
        assert_eq!(stats.iter().any(|stats| stats.moved_bytes > 0), mode == Mode::Precise);
        assert_eq!(stats.iter().any(|stats| stats.stack_map_bytes > 0), mode == Mode::Precise);
        assert_eq!(stats.iter().any(|stats| stats.collections.young > 0), mode != Mode::None);
    }
}
