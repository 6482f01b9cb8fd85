//! Tests the program details in an error: exception payloads, source locations and function names.

use crate::support::Fixture;
use std::path::Path;
use stillpoint::{Config, Engine, Linker, Module, Store, Tier};
use strum::VariantArray;

/// Exception classes as compilers lay them out, with a vtable (`$methods`). A string is a rope, `$Text`: the
/// UTF-16 code units in `$units` follow the text in `$left`. `$rope` returns a string in two pieces, with
/// non-ASCII characters and a control character.
const CLASSES: &str = r#"
  (type $Units (array (mut i16)))
  (type $Methods (struct (field funcref)))
  (rec (type $Text (struct (field $methods (ref $Methods)) (field $left (ref null $Text)) (field $length i32) (field $units (ref $Units)))))
  (rec (type $Throwable (sub (struct (field $methods (ref $Methods)) (field $message (ref null $Text)) (field $cause (mut (ref null $Throwable)))))))
  (type $PortError (sub $Throwable (struct (field $methods (ref $Methods)) (field $message (ref null $Text)) (field $cause (mut (ref null $Throwable))) (field $port i32))))
  (global $methods (ref $Methods) (struct.new_default $Methods))
  (tag $thrown (param (ref $Throwable)))
  (data $words "b\00a\00d\00 \00\e9\00\3d\d8\00\de\1b\00")
  (func $text (param $left (ref null $Text)) (param $length i32) (param $units (ref $Units)) (result (ref $Text))
    (struct.new $Text (global.get $methods) (local.get $left) (local.get $length) (local.get $units)))
  (func $rope (result (ref $Text))
    (call $text (call $text (ref.null $Text) (i32.const 4) (array.new_data $Units $words (i32.const 0) (i32.const 4)))
      (i32.const 8) (array.new_data $Units $words (i32.const 8) (i32.const 4))))
  (func $wrap (param $message (ref null $Text)) (param $cause (ref null $Throwable)) (result (ref $Throwable))
    (struct.new $Throwable (global.get $methods) (local.get $message) (local.get $cause)))"#;

/// Runs `main` of a module made of [`CLASSES`] and `body`, and returns the message of its uncaught exception.
/// As the CLI does, it sets `opaque_exceptions`, so the host cannot read the references in the payload.
fn get_uncaught_message(tier: Tier, body: &str) -> String {
    let source = format!(r#"(module {CLASSES} {body})"#);
    let config = Config { tier, opaque_exceptions: true, ..Config::default() };
    Fixture::new(&config, &source).call::<(), ()>("main", ()).unwrap_err().kind().to_string()
}

#[test]
fn an_exception_shows_its_types_its_full_messages_and_its_causes() {
    let body = r#"(func (export "main")
      (throw $thrown (call $wrap (call $rope)
        (struct.new $PortError (global.get $methods)
          (call $text (ref.null $Text) (i32.const 5000) (array.new $Units (i32.const 0x78) (i32.const 5000)))
          (ref.null $Throwable) (i32.const 80)))))"#;
    let expected = format!(
        "uncaught exception: Throwable {{message: \"bad é😀\\u{{1b}}\"}}\ncaused by: PortError {{message: \"{}\", port: 80}}",
        "x".repeat(5000)
    );
    for &tier in Tier::VARIANTS {
        assert_eq!(get_uncaught_message(tier, body), expected);
    }
}

#[test]
fn a_cycle_of_causes_is_truncated() {
    let body = r#"(func (export "main") (local $error (ref $Throwable))
      (local.set $error (call $wrap (ref.null $Text) (ref.null $Throwable)))
      (struct.set $Throwable $cause (local.get $error) (call $wrap (ref.null $Text) (local.get $error)))
      (throw $thrown (local.get $error)))"#;
    assert_eq!(
        get_uncaught_message(Tier::default(), body),
        "uncaught exception: Throwable {}\ncaused by: Throwable {}\ncaused by: ..."
    );
}

#[test]
fn a_rethrown_exception_reports_its_first_throw_site() {
    let body = r#"(func $inner (throw $thrown (call $wrap (ref.null $Text) (ref.null $Throwable))))
      (func (export "main") (throw_ref (block (result exnref) (try_table (catch_all_ref 0) (call $inner)) (return))))"#;
    for &tier in Tier::VARIANTS {
        let message = get_uncaught_message(tier, body);
        assert!(
            message.starts_with("uncaught exception: Throwable {}\nfirst thrown in inner at 0x"),
            "{message}"
        );
    }
}

fn encode_module_with_map_url(url: &str) -> Vec<u8> {
    let text = format!(
        r#"(module (func $inner unreachable) (func $main (export "main") (call $inner))
          (@custom "sourceMappingURL" "\{:02x}{url}"))"#,
        url.len()
    );
    stillpoint::text::to_binary(text.into(), None).unwrap()
}

/// Runs `main`, which traps, and returns the offset and source location of each backtrace frame.
fn get_frame_locations(module: &Module) -> Vec<(u32, Option<String>)> {
    let mut store = Store::new(module.engine(), ()).unwrap();
    let main = Linker::new().instantiate(&mut store, module).unwrap().get_func("main").unwrap();
    let error = main.call(&mut store, &[]).unwrap_err();
    let frames = &error.backtrace().frames;
    frames.iter().map(|frame| (frame.offset, frame.source.as_ref().map(ToString::to_string))).collect()
}

#[test]
fn a_source_map_beside_the_module_gives_lines() {
    let engine = Engine::new(&Config::default()).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let get_path = |name: &str| directory.path().join(name);
    let load_module = |url: &str| {
        std::fs::write(get_path("app.wasm"), encode_module_with_map_url(url)).unwrap();
        Module::from_file(&engine, get_path("app.wasm")).unwrap()
    };
    // In a Wasm source map, a column is a byte offset in the module. Offset 34 is line 3 of the first file, and
    // offset 38 is line 10 of the second.
    let map = r#"{"version":3,"sources":["a.kt","b.kt"],"names":[],"mappings":"kCAEA,ICOA"}"#;
    let mapped = [(34, Some("a.kt:3".into())), (38, Some("b.kt:10".into()))];
    let unmapped = [(34, None), (38, None)];
    assert_eq!(get_frame_locations(&load_module("app.map")), unmapped);
    std::fs::write(get_path("app.map"), map).unwrap();
    assert_eq!(get_frame_locations(&load_module("app.map")), mapped);
    assert_eq!(get_frame_locations(&load_module("http://localhost/build/app.map")), mapped);

    std::fs::create_dir(get_path("other")).unwrap();
    std::fs::write(get_path("other/far.map"), map).unwrap();
    assert_eq!(get_frame_locations(&load_module("other/far.map")), unmapped);
    std::fs::write(get_path("app.map"), "{").unwrap();
    let module = load_module("app.map");
    assert!(module.set_source_map(b"{").unwrap_err().to_string().contains("not a source map"));
    module.set_source_map(map.as_bytes()).unwrap();
    assert_eq!(get_frame_locations(&module), mapped);
    assert_eq!(get_frame_locations(&load_module("app.map")), unmapped);
}

/// Returns a source map for [`encode_module_with_map_url`], in which the trap is at line 3 of `source`.
fn format_source_map(source_root: &str, source: &str) -> String {
    format!(r#"{{"version":3,"sourceRoot":"{source_root}","sources":["{source}"],"mappings":"kCAEA"}}"#)
}

fn get_trap_line(module_path: &Path) -> Option<String> {
    let engine = Engine::new(&Config::default()).unwrap();
    get_frame_locations(&Module::from_file(&engine, module_path).unwrap()).remove(0).1
}

#[test]
fn a_source_is_prefixed_with_the_source_root_and_percent_decoded() {
    let directory = tempfile::tempdir().unwrap();
    let module_path = directory.path().join("app.wasm");
    std::fs::write(&module_path, encode_module_with_map_url("app.map")).unwrap();
    for (source_root, source, expected) in [
        ("", "a.kt", "a.kt:3"),
        ("src", "a.kt", "src/a.kt:3"),
        ("../src/main/", "a.kt", "../src/main/a.kt:3"),
        ("my%20app", "caf%C3%A9.kt", "my app/café.kt:3"),
        ("", "100%.kt", "100%.kt:3"),
    ] {
        std::fs::write(directory.path().join("app.map"), format_source_map(source_root, source)).unwrap();
        assert_eq!(get_trap_line(&module_path).as_deref(), Some(expected));
    }
}

#[test]
fn a_source_map_url_is_decoded_and_stays_in_the_module_directory() {
    for (url, map_path, is_found) in [
        ("my%20app.map", "out/my app.map", true),
        ("http://localhost/app.map?from=a/b#top", "out/app.map", true),
        ("c#.map", "out/c#.map", true),
        ("..%2Fapp.map", "app.map", false),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let module_path = directory.path().join("out/app.wasm");
        std::fs::create_dir(directory.path().join("out")).unwrap();
        std::fs::write(&module_path, encode_module_with_map_url(url)).unwrap();
        std::fs::write(directory.path().join(map_path), format_source_map("", "a.kt")).unwrap();
        assert_eq!(get_trap_line(&module_path).as_deref(), is_found.then_some("a.kt:3"), "{url}");
    }
}

#[test]
fn a_source_map_is_found_beside_a_symbolic_link_or_its_target() {
    let directory = tempfile::tempdir().unwrap();
    let link_path = directory.path().join("link.wasm");
    std::fs::create_dir(directory.path().join("out")).unwrap();
    std::fs::write(directory.path().join("out/app.wasm"), encode_module_with_map_url("app.map")).unwrap();
    std::os::unix::fs::symlink("out/app.wasm", &link_path).unwrap();
    std::fs::write(directory.path().join("app.map"), format_source_map("", "link.kt")).unwrap();
    assert_eq!(get_trap_line(&link_path).as_deref(), Some("link.kt:3"));
    std::fs::write(directory.path().join("out/app.map"), format_source_map("", "target.kt")).unwrap();
    assert_eq!(get_trap_line(&link_path).as_deref(), Some("target.kt:3"));
}

#[test]
fn a_large_cyclic_payload_is_truncated() {
    const FIELD_COUNT: usize = 500;
    let fields = "(field (mut (ref null $Node)))".repeat(FIELD_COUNT);
    let format_store = |field| format!("(struct.set $Node {field} (local.get $node) (local.get $node))");
    let self_stores: String = (0..FIELD_COUNT).map(format_store).collect();
    let body = format!(
        r#"(type $Node (struct {fields})) (tag $graph (param anyref))
          (func (export "main") (local $node (ref $Node))
            (local.set $node (struct.new_default $Node)) {self_stores} (throw $graph (struct.new $Node {})))"#,
        "(local.get $node)".repeat(FIELD_COUNT)
    );
    let message = get_uncaught_message(Tier::Baseline, &body);
    assert!(message.starts_with("uncaught exception: Node {Node {") && message.len() < 1 << 16, "{message}");
}

#[test]
fn rust_symbol_names_are_demangled() {
    let source = r#"(module (func $_RNvCs8RD4MxAye6l_3app4fail (export "main") unreachable))"#;
    let error = Fixture::new(&Config::default(), source).call::<(), ()>("main", ()).unwrap_err();
    assert_eq!(error.backtrace().frames[0].function, "app::fail");
}
