//! Tests the on-disk code cache. Successive engines stand in for successive processes.
//!
//! An *entry* is a file with one module's compiled code, under a key that depends on the module and the
//! options. It is authenticated by a MAC, whose *secret* is the target of the symbolic link `secret` in the
//! same directory.

use crate::support::{Fixture, make_stress_config};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use stillpoint::wasi::{self, Wasi};
use stillpoint::{Config, Engine, Linker, Mode, Module, Stats, Store, Tier};

/// Returns a module whose `main(n)` returns `n * answer`. Its code embeds every kind of process-specific
/// address: the card table, shapes, directly called runtime functions, and profiling counters.
fn build_source(answer: i32) -> String {
    format!(
        r#"(module
          (type $node (sub (struct (field $next (mut anyref)) (field $value i32))))
          (type $leaf (sub $node (struct (field (mut anyref)) (field i32) (field i64))))
          (type $nodes (array (mut anyref)))
          (type $step (func (param anyref) (result i32)))
          (table funcref (elem $value))
          (func $value (type $step) (struct.get $node $value (ref.cast (ref $node) (local.get 0))))
          (func (export "main") (param $n i32) (result i32) (local $array (ref $nodes)) (local $sum i32)
            (local.set $array (array.new_default $nodes (i32.const 8)))
            (loop $next
              (array.copy $nodes $nodes (local.get $array) (i32.const 1) (local.get $array) (i32.const 0) (i32.const 7))
              (array.set $nodes (local.get $array) (i32.const 0)
                (struct.new $leaf (ref.null any) (i32.const {answer}) (i64.const 0)))
              (local.set $sum (i32.add (local.get $sum)
                (call_indirect (type $step) (array.get $nodes (local.get $array) (i32.const 0)) (i32.const 0))))
              (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 1)))))
            (local.get $sum))
          (func $other (export "other") (result i32) (struct.get $node $value (struct.new_default $node)))
          (func $fail (export "fail") (drop (call $value (ref.i31 (i32.const 0))))))"#
    )
}

/// Collects every 13 allocations. `Tier::Stress` optimizes almost at once, so both tiers' code is compiled.
fn create_cache_config(directory: &Path) -> Config {
    Config { cache: Some(directory.to_owned()), tier: Tier::Stress, ..make_stress_config(Mode::Precise, 13) }
}

/// Runs `main` in a new engine, checks its result, and returns the engine's statistics. Each `answer` gives a
/// different module, and so a different entry.
fn run_main(config: &Config, answer: i32) -> Stats {
    let mut fixture = Fixture::new(config, &build_source(answer));
    assert_eq!(fixture.call::<i32, i32>("main", 100).unwrap(), 100 * answer);
    fixture.engine.stats()
}

/// Returns the subdirectory of `directory` in which the cache stores its entries.
fn find_entry_directory(directory: &Path) -> PathBuf {
    let mut paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.is_dir()).unwrap()
}

fn list_entries(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(find_entry_directory(directory)).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| !path.ends_with("secret")).collect()
}

#[test]
fn a_later_engine_compiles_nothing() {
    for tier in [Tier::Stress, Tier::Baseline, Tier::Optimized] {
        let directory = tempfile::tempdir().unwrap();
        let config = Config { tier, ..create_cache_config(&directory.path().join("not/yet")) };
        // This engine keeps its addresses reserved, so that the following engines get different ones.
        let _live_engine = Engine::new(&config).unwrap();
        let [first, second] = [(); 2].map(|()| run_main(&config, 7));
        assert!(first.functions_compiled > 0 && first.functions_from_cache == 0, "{tier}");
        assert!(second.functions_compiled == 0 && second.functions_from_cache > 0, "{tier}");
    }
}

#[test]
fn cached_code_has_the_same_backtrace() {
    let directory = tempfile::tempdir().unwrap();
    let capture_backtrace = || {
        let mut fixture = Fixture::new(&create_cache_config(directory.path()), &build_source(1));
        let frames = fixture.call::<(), ()>("fail", ()).unwrap_err().backtrace().frames.clone();
        let locations: Vec<_> = frames.into_iter().map(|frame| (frame.function, frame.offset)).collect();
        (locations, fixture.engine.stats().functions_compiled)
    };
    let (compiled_backtrace, _) = capture_backtrace();
    let (cached_backtrace, recompiled_count) = capture_backtrace();
    assert_eq!(compiled_backtrace.len(), 2);
    assert_eq!(recompiled_count, 0);
    assert_eq!(compiled_backtrace, cached_backtrace);
}

#[test]
fn each_run_adds_newly_compiled_functions_to_the_entry() {
    let directory = tempfile::tempdir().unwrap();
    let config = create_cache_config(directory.path());
    run_main(&config, 7);
    let compiled_counts = [(); 2].map(|()| {
        let mut fixture = Fixture::new(&config, &build_source(7));
        fixture.call::<(), i32>("other", ()).unwrap();
        fixture.engine.stats().functions_compiled
    });
    assert_eq!(compiled_counts, [1, 0]);
    assert_eq!(run_main(&config, 7).functions_compiled, 0);
}

#[test]
fn different_options_and_modules_have_separate_entries() {
    let directory = tempfile::tempdir().unwrap();
    let config = create_cache_config(directory.path());
    run_main(&config, 7);
    let conservative = Config { heap: make_stress_config(Mode::Conservative, 13).heap, ..config.clone() };
    // The semispace collector emits no write barrier.
    let without_barrier = Config { heap: make_stress_config(Mode::Semispace, 13).heap, ..config.clone() };
    for (config, answer) in [(&config, 8), (&conservative, 7), (&without_barrier, 7)] {
        assert_eq!(run_main(config, answer).functions_from_cache, 0);
    }
    assert_eq!(list_entries(directory.path()).len(), 4);
}

/// An engine numbers types as modules define them, so the earlier module changes the IDs that the code embeds.
#[test]
fn cached_code_is_not_used_if_type_ids_differ() {
    let directory = tempfile::tempdir().unwrap();
    run_main(&create_cache_config(directory.path()), 7);
    let engine = Engine::new(&create_cache_config(directory.path())).unwrap();
    let _earlier_module = Module::new(&engine, "(module (type (struct (field f64))))").unwrap();
    let mut store = Store::new(&engine, ()).unwrap();
    let instance =
        Linker::new().instantiate(&mut store, &Module::new(&engine, build_source(7)).unwrap()).unwrap();
    assert_eq!(instance.get_typed_func::<i32, i32>("main").unwrap().call(&mut store, 100).unwrap(), 700);
    assert_eq!(engine.stats().functions_from_cache, 0);
}

#[test]
fn a_corrupt_or_untrusted_entry_is_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let config = create_cache_config(directory.path());
    run_main(&config, 8);
    let foreign_entry = list_entries(directory.path()).remove(0);
    run_main(&config, 7);
    let entry = list_entries(directory.path()).into_iter().find(|path| *path != foreign_entry).unwrap();
    let valid_bytes = fs::read(&entry).unwrap();
    let assert_replaced = |case: &str| {
        let cache_hits = [(); 2].map(|()| run_main(&config, 7).functions_from_cache > 0);
        assert_eq!(cache_hits, [false, true], "{case}");
    };
    for offset in (0..valid_bytes.len()).step_by(valid_bytes.len() / 12) {
        let mut flipped = valid_bytes.clone();
        flipped[offset] ^= 4;
        for corrupted in [&flipped, &valid_bytes[..offset]] {
            fs::write(&entry, corrupted).unwrap();
            assert_replaced(&format!("corruption at offset {offset}"));
        }
    }
    fs::copy(&foreign_entry, &entry).unwrap();
    assert_replaced("another module's entry");
    for mode in [0o620, 0o602] {
        fs::set_permissions(&entry, Permissions::from_mode(mode)).unwrap();
        assert_replaced("writable by others");
    }
    let link_target = directory.path().join("link_target");
    fs::rename(&entry, &link_target).unwrap();
    std::os::unix::fs::symlink(&link_target, &entry).unwrap();
    assert_replaced("a symbolic link");
}

/// The author of a forged entry knows the format and the cache key, but has to choose its own secret. The test
/// copies an entry from a second cache directory.
#[test]
fn an_entry_written_without_the_secret_is_ignored() {
    let trusted = tempfile::tempdir().unwrap();
    let forged = tempfile::tempdir().unwrap();
    run_main(&create_cache_config(trusted.path()), 7);
    run_main(&create_cache_config(forged.path()), 7);
    fs::copy(&list_entries(forged.path())[0], &list_entries(trusted.path())[0]).unwrap();
    assert_eq!(run_main(&create_cache_config(trusted.path()), 7).functions_from_cache, 0);
    assert!(run_main(&create_cache_config(trusted.path()), 7).functions_from_cache > 0);
}

#[test]
fn a_program_can_neither_read_nor_set_the_secret() {
    // WASI's number for this error.
    const EPERM: i32 = 63;
    // `read` reads the link `secret` in the preopened directory, descriptor 3. `set` replaces it with a link
    // to a well-formed secret: the required prefix and 64 zero digits.
    let program = r#"(module
      (import "wasi_snapshot_preview1" "path_readlink" (func $readlink (param i32 i32 i32 i32 i32 i32) (result i32)))
      (import "wasi_snapshot_preview1" "path_symlink" (func $symlink (param i32 i32 i32 i32 i32) (result i32)))
      (import "wasi_snapshot_preview1" "path_unlink_file" (func $unlink (param i32 i32 i32) (result i32)))
      (memory (export "memory") 1) (data (i32.const 0) "secret") (data (i32.const 16) "/stillpoint-cache-secret/")
      (func (export "read") (result i32)
        (call $readlink (i32.const 3) (i32.const 0) (i32.const 6) (i32.const 256) (i32.const 256) (i32.const 8)))
      (func (export "set") (result i32)
        (memory.fill (i32.const 41) (i32.const 48) (i32.const 64))
        (drop (call $unlink (i32.const 3) (i32.const 0) (i32.const 6)))
        (call $symlink (i32.const 16) (i32.const 89) (i32.const 3) (i32.const 0) (i32.const 6))))"#;
    let directory = tempfile::tempdir().unwrap();
    let config = create_cache_config(directory.path());
    run_main(&config, 7);
    let engine = Engine::new(&Config::default()).unwrap();
    let wasi = Wasi::new(Vec::new(), &[]).with_dir(find_entry_directory(directory.path()), "cache").unwrap();
    let mut store = Store::new(&engine, wasi).unwrap();
    let mut linker = Linker::new();
    wasi::add_to_linker(&mut linker, |wasi| wasi);
    let instance = linker.instantiate(&mut store, &Module::new(&engine, program).unwrap()).unwrap();
    for export in ["read", "set"] {
        let errno = instance.get_typed_func::<(), i32>(export).unwrap().call(&mut store, ()).unwrap();
        assert_eq!(errno, EPERM, "{export}");
    }
    // A program can leave a regular file at the secret's path, which the cache replaces.
    fs::write(find_entry_directory(directory.path()).join("secret"), "").unwrap();
    assert_eq!(run_main(&config, 7).functions_from_cache, 0);
    assert!(run_main(&config, 7).functions_from_cache > 0);
}

#[test]
fn only_entries_are_evicted() {
    let directory = tempfile::tempdir().unwrap();
    run_main(&create_cache_config(directory.path()), 1);
    let module_path = find_entry_directory(directory.path()).join("app.wat");
    fs::write(&module_path, "(module)").unwrap();
    run_main(&Config { cache_limit: 1, ..create_cache_config(directory.path()) }, 2);
    assert_eq!(list_entries(directory.path()), [module_path]);
}

#[test]
fn a_directory_writable_by_other_users_is_rejected() {
    let directory = tempfile::tempdir().unwrap();
    run_main(&create_cache_config(directory.path()), 7);
    fs::set_permissions(find_entry_directory(directory.path()), Permissions::from_mode(0o777)).unwrap();
    let error = Engine::new(&create_cache_config(directory.path())).err().unwrap().to_string();
    assert!(error.contains("another user can write"), "{error}");
}

#[test]
fn the_least_recently_used_entry_is_evicted() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("notes"), vec![0; 1 << 20]).unwrap();
    run_main(&create_cache_config(directory.path()), 1);
    let entry_bytes = fs::metadata(&list_entries(directory.path())[0]).unwrap().len() as usize;
    // The cache has room for two entries.
    let config = Config { cache_limit: 5 * entry_bytes / 2, ..create_cache_config(directory.path()) };
    run_main(&config, 2);
    for entry in list_entries(directory.path()) {
        fs::File::open(entry).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    // A hit for `answer` 1 leaves the entry for 2 as the least recently used, so the miss for 3 evicts it.
    let cache_hits = [1, 3, 1, 2].map(|answer| run_main(&config, answer).functions_from_cache > 0);
    assert_eq!(cache_hits, [true, false, true, false]);
    assert_eq!(list_entries(directory.path()).len(), 2);
    assert!(directory.path().join("notes").exists());
}

#[test]
fn engines_share_a_directory_concurrently() {
    let directory = tempfile::tempdir().unwrap();
    let config = create_cache_config(directory.path());
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for answer in 1..=8 {
                    run_main(&config, answer);
                }
            });
        }
    });
    assert!((1..=8).all(|answer| run_main(&config, answer).functions_compiled == 0));
    assert_eq!(list_entries(directory.path()).len(), 8);
}
