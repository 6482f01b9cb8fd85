//! The perf map of a process that has several engines. It is the file of JIT symbols that Linux `perf` reads.

use crate::support::Fixture;
use stillpoint::Config;
use tempfile::TempPath;

#[test]
fn a_second_engine_keeps_the_symbols_of_the_first() {
    let map_path = TempPath::try_from_path(format!("/tmp/perf-{}.map", std::process::id())).unwrap();
    let config = Config { perf_map: true, ..Config::default() };
    for name in ["first", "second"] {
        let source = format!(r#"(module (func (export "{name}")))"#);
        Fixture::new(&config, &source).call::<(), ()>(name, ()).unwrap();
    }
    let map = std::fs::read_to_string(&map_path).unwrap();
    assert!(map.contains(" first") && map.contains(" second"), "{map}");
}
