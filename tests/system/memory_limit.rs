//! Linear memories that reserve too little address space for guard pages to catch every access.
//!
//! A memory reserves address space for `Config::memory_limit` bytes. If that is below 8 GiB, compiled code has
//! explicit bounds checks.

use crate::support::Fixture;
use stillpoint::{Config, Linker, Tier, Trap};

const PAGE_BYTES: u32 = 1 << 16;
const SOURCE: &str = r#"(module
  (memory 1)
  (func (export "grow") (param i32) (result i32) (memory.grow (local.get 0)))
  (func (export "load") (param i32) (result i64) (i64.load (local.get 0)))
  (func (export "far") (param i32) (i32.store offset=0xf0000000 (local.get 0) (i32.const 1))))"#;

#[test]
fn a_memory_grows_to_the_limit_and_every_access_past_it_traps() {
    for tier in [Tier::Baseline, Tier::Optimized] {
        let config = Config { memory_limit: 3 * PAGE_BYTES as usize, tier, ..Config::default() };
        let mut fixture = Fixture::new(&config, SOURCE);
        assert_eq!([3, 2, 1].map(|pages| fixture.call::<i32, i32>("grow", pages).unwrap()), [-1, 1, -1]);
        assert_eq!(fixture.call::<u32, i64>("load", 3 * PAGE_BYTES - 8).unwrap(), 0);
        // Without bounds checks, some of these indices would address an adjacent mapping, such as the heap.
        for index in [3 * PAGE_BYTES - 7, 3 * PAGE_BYTES].into_iter().chain((1..4096).map(|step| step << 20))
        {
            assert_eq!(
                fixture.call::<u32, i64>("load", index).unwrap_err().trap(),
                Some(Trap::MemoryOutOfBounds)
            );
            assert_eq!(
                fixture.call::<u32, ()>("far", index).unwrap_err().trap(),
                Some(Trap::MemoryOutOfBounds)
            );
        }
    }
}

#[test]
fn all_of_a_memory_from_an_engine_with_a_higher_limit_is_accessible() {
    let exporter_config = Config { memory_limit: 8 * PAGE_BYTES as usize, ..Config::default() };
    let exporter = Fixture::new(&exporter_config, r#"(module (memory (export "memory") 6))"#);
    let mut linker = Linker::new();
    linker.instance("exporter", &exporter.instance);
    let source = r#"(module (import "exporter" "memory" (memory 1))
      (func (export "near") (param i32) (result i64) (i64.load offset=8 (local.get 0)))
      (func (export "far") (param i32) (result i64) (i64.load offset=0x40000 (local.get 0))))"#;
    for tier in [Tier::Baseline, Tier::Optimized] {
        let config = Config { memory_limit: 3 * PAGE_BYTES as usize, tier, ..Config::default() };
        let mut importer = Fixture::with_linker(&config, source, &linker);
        for (function, offset) in [("near", 8), ("far", 4 * PAGE_BYTES)] {
            let last_index = 6 * PAGE_BYTES - 8 - offset;
            assert_eq!(importer.call::<u32, i64>(function, last_index).unwrap(), 0);
            for index in (0..1024).map(|step| last_index + 1 + step * PAGE_BYTES).chain([u32::MAX]) {
                let error = importer.call::<u32, i64>(function, index).unwrap_err();
                assert_eq!(error.trap(), Some(Trap::MemoryOutOfBounds));
            }
        }
    }
}
