//! Tests of the APIs that a plug-in host needs: array slices, type reflection, resource limits and WASI streams.
//!
//! `make_stress_config(mode, 1)` selects a collector that runs at every allocation, and verifies the heap.

use super::expect_misuse;
use crate::support::{Fixture, iter_collecting_modes, make_stress_config};
use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use stillpoint::wasi::{self, Wasi};
use stillpoint::{
    Config, Engine, Extern, ExternType, Global, GlobalType, Limits, Linker, Memory, Module, Ref, Store,
    Table, TableType, Trap, Val, ValType,
};

fn create_store() -> Store<()> {
    Store::new(&Engine::new(&Config::default()).unwrap(), ()).unwrap()
}

const ARRAYS: &str = r#"(module
  (type $Shorts (array (mut i16))) (type $Fixed (array f64))
  (type $Box (struct (field $count i32) (field $items (ref $Shorts))))
  (func (export "last") (param (ref $Shorts)) (result i32)
    (array.get_s $Shorts (local.get 0) (i32.sub (array.len (local.get 0)) (i32.const 1))))
  (func (export "box") (param (ref null $Box) (ref $Fixed) i32 anyref)))"#;

/// Returns the object type of parameter `index` of the export `function_name`, if it has one.
fn get_parameter_type(module: &Module, function_name: &str, index: usize) -> Option<stillpoint::ObjectType> {
    let (_, signature) = module.function_exports().find(|(name, _)| *name == function_name).unwrap();
    module.object_type_of(signature.params[index])
}

#[test]
fn slices_are_copied_to_and_from_arrays() {
    for (mode, length) in
        iter_collecting_modes().flat_map(|mode| [3, 1000, 700_000].map(|length| (mode, length)))
    {
        let mut fixture = Fixture::new(&make_stress_config(mode, 1), ARRAYS);
        let ty = get_parameter_type(&Module::new(&fixture.engine, ARRAYS).unwrap(), "last", 0).unwrap();
        let mut numbers = Vec::from_iter((0..length).map(|index: i32| (-index) as i16));
        let array = Ref::from_slice(&mut fixture.store, &ty, &numbers).unwrap();
        fixture.engine.collect().unwrap();
        let last =
            fixture.instance.get_func("last").unwrap().call(&mut fixture.store, &[Val::Ref(array.clone())]);
        assert_eq!(last.unwrap()[0].to_string(), numbers[numbers.len() - 1].to_string());

        array.write(&mut fixture.store, 1, &[7u16, 8]).unwrap();
        numbers[1..3].copy_from_slice(&[7, 8]);
        let mut tail = vec![0i16; numbers.len() - 2];
        array.read(&mut fixture.store, 2, &mut tail).unwrap();
        assert!(
            tail == numbers[2..] && array.to_vec::<i16>(&mut fixture.store).unwrap() == numbers,
            "{mode}"
        );
    }
}

#[test]
fn slice_access_checks_element_type_bounds_and_mutability() {
    let mut store = create_store();
    let module = Module::new(store.engine(), ARRAYS).unwrap();
    let [shorts, boxed, fixed] = [("last", 0), ("box", 0), ("box", 1)]
        .map(|(name, index)| get_parameter_type(&module, name, index).unwrap());
    assert!(expect_misuse(Ref::from_slice(&mut store, &shorts, &[0u8])).contains("not an array of `u8`"));
    assert!(expect_misuse(Ref::from_slice(&mut store, &boxed, &[0u32])).contains("not an array"));
    let array = Ref::from_slice(&mut store, &shorts, &[0u16; 4]).unwrap();
    for start in [3, usize::MAX] {
        assert_eq!(
            array.write(&mut store, start, &[1u16; 2]).unwrap_err().trap(),
            Some(Trap::ArrayOutOfBounds)
        );
        assert_eq!(
            array.read(&mut store, start, &mut [1u16; 2]).unwrap_err().trap(),
            Some(Trap::ArrayOutOfBounds)
        );
    }
    expect_misuse(array.to_vec::<u32>(&mut store));
    let array = Ref::from_slice(&mut store, &fixed, &[0.5]).unwrap();
    assert!(expect_misuse(array.write(&mut store, 0, &[1.0])).contains("immutable"));
}

#[test]
fn object_types_and_fields_are_resolved_from_a_signature() {
    let module = Module::new(create_store().engine(), ARRAYS).unwrap();
    let boxed = get_parameter_type(&module, "box", 0).unwrap();
    assert_eq!(
        (boxed.name().as_deref(), boxed.field_index("items"), boxed.field_index("item")),
        (Some("Box"), Some(1), None)
    );
    assert_eq!(module.object_type_of(boxed.members()[1]).unwrap().name().unwrap(), "Shorts");
    assert!(get_parameter_type(&module, "box", 2).or(get_parameter_type(&module, "box", 3)).is_none());
}

#[test]
fn a_host_enumerates_imports_and_creates_matching_externs() {
    let source = r#"(module (type $Cell (struct (field i32)))
      (import "a" "f" (func (param i64))) (import "a" "m" (memory 1 2)) (import "b" "t" (table 3 (ref null $Cell)))
      (import "b" "g" (global $g (mut (ref null $Cell)))) (import "b" "n" (global $n i32))
      (func (export "put") (global.set $g (struct.new $Cell (global.get $n))) (table.set (i32.const 2) (struct.new $Cell (i32.const 9))))
      (func (export "sum") (result i32)
        (i32.add (memory.size) (i32.add (struct.get $Cell 0 (global.get $g)) (struct.get $Cell 0 (table.get (i32.const 2)))))))"#;
    for mode in iter_collecting_modes() {
        let engine = Engine::new(&make_stress_config(mode, 1)).unwrap();
        let mut store = Store::new(&engine, ()).unwrap();
        let module = Module::new(&engine, source).unwrap();
        let mut linker = Linker::new();
        assert_eq!(
            String::from_iter(module.imports().map(|import| import.module + &import.name)),
            "afambtbgbn"
        );
        for import in module.imports() {
            let item = match import.ty {
                ExternType::Func(ty) | ExternType::Tag(ty) => {
                    linker.func_new(&import.module, &import.name, ty, |_, _| Ok(Vec::new()));
                    continue;
                }
                ExternType::Memory(limits) => Extern::Memory(Memory::new(&mut store, limits).unwrap()),
                ExternType::Table(ty) => Extern::Table(Table::new(&mut store, &ty, &Val::Null).unwrap()),
                ExternType::Global(ty) => {
                    let value = if ty.is_mutable() { Val::Null } else { Val::I32(30) };
                    Extern::Global(Global::new(&mut store, &ty, &value).unwrap())
                }
            };
            linker.define(&import.module, &import.name, item);
        }
        let instance = linker.instantiate(&mut store, &module).unwrap();
        instance.get_func("put").unwrap().call(&mut store, &[]).unwrap();
        engine.collect().unwrap();
        assert_eq!(
            instance.get_typed_func::<(), i32>("sum").unwrap().call(&mut store, ()).unwrap(),
            40,
            "{mode}"
        );
    }
}

#[test]
fn host_created_externs_are_validated() {
    let mut store = create_store();
    let module = Module::new(store.engine(), ARRAYS).unwrap();
    let params = module.function_exports().find(|(name, _)| *name == "box").unwrap().1.params.clone();
    let ValType::Ref(anyref) = params[3] else { panic!("parameter 3 of `box` is not a reference") };
    let [mutable, immutable] = [true, false];
    // Parameter 0 refers to a type that the module defines, which `GlobalType::new` does not accept.
    expect_misuse(GlobalType::new(params[0], mutable));
    expect_misuse(Global::new(&mut store, &GlobalType::new(ValType::I64, immutable).unwrap(), &Val::I32(1)));
    // Each minimum size of 2 exceeds its maximum of 1.
    expect_misuse(Memory::new(&mut store, Limits::new(2, Some(1))));
    assert!(TableType::new(store.engine(), anyref, 2, Some(1)).is_err());
    let ty = TableType::new(store.engine(), anyref, 2, None).unwrap();
    expect_misuse(Table::new(&mut store, &ty, &Val::I64(1)));
    assert_eq!(Table::new(&mut store, &ty, &Val::Null).unwrap().size(), 2);
}

#[test]
fn a_stores_memories_and_tables_share_its_limits() {
    let source = r#"(module (memory 1) (table 10 funcref)
      (func (export "memory") (param i32) (result i32) (memory.grow (local.get 0)))
      (func (export "table") (param i32) (result i32) (table.grow (ref.null func) (local.get 0))))"#;
    let mut fixture = Fixture::new(&Config::default(), source);
    // Four pages and 40 elements, of which the two instances initially use two and 20.
    fixture.store.limit_memory(4 << 16);
    fixture.store.limit_tables(40);
    let module = Module::new(&fixture.engine, source).unwrap();
    Linker::new().instantiate(&mut fixture.store, &module).unwrap();
    // A request returns the previous size, or -1 if it fails.
    let grow_requests =
        [("memory", 3), ("memory", 2), ("memory", 1), ("table", 21), ("table", 20), ("table", 1)];
    assert_eq!(
        grow_requests.map(|(name, delta)| fixture.call::<i32, i32>(name, delta).unwrap()),
        [-1, 1, -1, -1, 10, -1]
    );
    let message = Linker::new().instantiate(&mut fixture.store, &module).err().unwrap().to_string();
    assert!(message.contains("takes the store past its limit"), "{message}");
    Linker::new().instantiate(Store::new(&fixture.engine, ()).as_mut().unwrap(), &module).unwrap();
}

#[test]
fn an_expired_deadline_interrupts_calls_until_it_is_reset() {
    let source =
        r#"(module (func (export "spin") (loop (br 0))) (func (export "one") (result i32) (i32.const 1)))"#;
    let mut fixture = Fixture::new(&Config::default(), source);
    for _ in 0..3 {
        let deadline = Instant::now() + Duration::from_millis(30);
        // The second `set_deadline` replaces the first; a store has only one deadline.
        fixture.store.set_deadline(Some(deadline + Duration::from_secs(3600))).unwrap();
        fixture.store.set_deadline(Some(deadline)).unwrap();
        assert_eq!(fixture.call::<(), ()>("spin", ()).unwrap_err().trap(), Some(Trap::Interrupt));
        assert!(Instant::now() >= deadline);
        assert_eq!(fixture.call::<(), i32>("one", ()).unwrap_err().trap(), Some(Trap::Interrupt));
        fixture.store.set_deadline(None).unwrap();
        assert_eq!(fixture.call::<(), i32>("one", ()).unwrap(), 1);
    }
}

/// A writer whose clones append to one shared buffer.
#[derive(Clone, Default)]
struct CapturedOutput(Arc<Mutex<Vec<u8>>>);

impl Write for CapturedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Instantiates a module that re-exports WASI functions, and returns a closure that calls one by name and
/// returns its errno. The module's memory has an iovec at address 0, for 5 bytes at address 64, and the names
/// `file`, `new` and `sub` at 16, 20 and 23. Calls store their results at address 8.
fn create_wasi_caller(wasi: Wasi) -> impl FnMut(&str, &[i64]) -> i32 {
    let signatures = [
        ("fd_read", "i32 i32 i32 i32"),
        ("fd_write", "i32 i32 i32 i32"),
        ("fd_filestat_set_size", "i32 i64"),
        ("fd_filestat_set_times", "i32 i64 i64 i32"),
        ("path_open", "i32 i32 i32 i32 i32 i64 i64 i32 i32"),
        ("path_create_directory", "i32 i32 i32"),
        ("path_remove_directory", "i32 i32 i32"),
        ("path_unlink_file", "i32 i32 i32"),
        ("path_rename", "i32 i32 i32 i32 i32 i32"),
        ("path_link", "i32 i32 i32 i32 i32 i32 i32"),
        ("path_symlink", "i32 i32 i32 i32 i32"),
        ("path_filestat_set_times", "i32 i32 i32 i32 i64 i64 i32"),
    ];
    let format_import = |(name, params)| {
        format!(
            r#"(func (export "{name}") (import "wasi_snapshot_preview1" "{name}") (param {params}) (result i32))"#
        )
    };
    let memory = r#"(memory (export "memory") 1) (data (i32.const 0) "\40\00\00\00\05") (data (i32.const 16) "filenewsub")"#;
    let engine = Engine::new(&Config::default()).unwrap();
    let module =
        Module::new(&engine, format!("(module {} {memory})", signatures.map(format_import).concat()))
            .unwrap();
    let mut store = Store::new(&engine, wasi).unwrap();
    let mut linker = Linker::new();
    wasi::add_to_linker(&mut linker, |wasi| wasi);
    let instance = linker.instantiate(&mut store, &module).unwrap();
    move |name, args| {
        let params = signatures.iter().find(|signature| signature.0 == name).unwrap().1.split(' ');
        let args = Vec::from_iter(
            params.zip(args).map(|(ty, &arg)| if ty == "i64" { Val::I64(arg) } else { Val::I32(arg as i32) }),
        );
        let results = instance.get_func(name).unwrap().call(&mut store, &args).unwrap();
        results[0].to_string().parse().unwrap()
    }
}

#[test]
fn a_program_uses_host_provided_streams() {
    let [stdout, stderr] = [(); 2].map(|()| CapturedOutput::default());
    let wasi = Wasi::new(Vec::new(), &[]).with_stdin_reader(&b"firstlater"[..]).unwrap();
    let mut call = create_wasi_caller(
        wasi.with_stdout_writer(stdout.clone()).unwrap().with_stderr_writer(stderr.clone()).unwrap(),
    );
    // The arguments after `fd` are the iovec's address, the iovec count, and the result's address.
    for (name, fd) in [("fd_read", 0), ("fd_write", 1), ("fd_read", 0), ("fd_write", 2), ("fd_write", 1)] {
        assert_eq!(call(name, &[fd, 0, 1, 8]), 0);
    }
    assert_eq!(
        [stdout, stderr].map(|output| String::from_utf8(output.0.lock().unwrap().clone()).unwrap()),
        ["firstlater", "later"]
    );
}

#[test]
fn a_read_only_directory_rejects_every_modification() {
    // WASI's errno for a read-only file system.
    const ROFS: i32 = 69;
    let [read_only_directory, writable_directory] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let stdout = CapturedOutput::default();
    for directory in [&read_only_directory, &writable_directory] {
        std::fs::write(directory.path().join("file"), "hello").unwrap();
        std::fs::create_dir(directory.path().join("sub")).unwrap();
    }
    let wasi = Wasi::new(Vec::new(), &[])
        .with_read_only_dir(&read_only_directory, "/in")
        .unwrap()
        .with_dir(&writable_directory, "/out")
        .unwrap();
    let mut call = create_wasi_caller(wasi.with_stdout_writer(stdout.clone()).unwrap());
    // Descriptor 3 is the read-only directory, and 4 the writable one. `file` and `sub` become 5 and 6. The
    // arguments of `path_open` are the directory, lookup flags, the name's address and length, open flags (1
    // create, 2 directory, 8 truncate), rights (2 read, 64 write), inheritable rights, descriptor flags, and
    // the result's address.
    assert_eq!(call("path_open", &[3, 0, 16, 4, 0, 2, 0, 0, 8]), 0);
    assert_eq!(call("path_open", &[3, 0, 23, 3, 2, 0, 0, 0, 8]), 0);
    assert_eq!([call("fd_read", &[5, 0, 1, 8]), call("fd_write", &[1, 0, 1, 8])], [0, 0]);
    assert_eq!(*stdout.0.lock().unwrap(), b"hello");
    let mutating_calls: [(&str, &[i64]); 15] = [
        ("path_open", &[3, 0, 16, 4, 0, 64, 0, 0, 8]),
        ("path_open", &[3, 0, 16, 4, 8, 2, 0, 0, 8]),
        ("path_open", &[3, 0, 20, 3, 1, 2, 0, 0, 8]),
        ("path_open", &[6, 0, 20, 3, 1, 2, 0, 0, 8]),
        ("path_create_directory", &[6, 20, 3]),
        ("path_remove_directory", &[3, 23, 3]),
        ("path_unlink_file", &[3, 16, 4]),
        ("path_rename", &[3, 16, 4, 4, 20, 3]),
        ("path_rename", &[4, 16, 4, 3, 20, 3]),
        ("path_link", &[3, 0, 16, 4, 4, 20, 3]),
        ("path_link", &[4, 0, 16, 4, 3, 20, 3]),
        ("path_symlink", &[16, 4, 3, 20, 3]),
        ("path_filestat_set_times", &[3, 0, 16, 4, 1, 1, 5]),
        ("fd_filestat_set_times", &[5, 1, 1, 5]),
        ("fd_filestat_set_times", &[3, 1, 1, 5]),
    ];
    for (name, args) in mutating_calls {
        assert_eq!(call(name, args), ROFS, "{name} {args:?}");
    }
    assert_ne!(call("fd_write", &[5, 0, 1, 8]), 0);
    assert_ne!(call("fd_filestat_set_size", &[5, 0]), 0);
    assert_eq!(std::fs::read(read_only_directory.path().join("file")).unwrap(), b"hello");
    assert_eq!(call("path_rename", &[4, 16, 4, 4, 20, 3]), 0);
}

/// Under the default `memory_limit`, compiled code omits bounds checks and relies on guard pages. A memory from
/// an engine with a small limit reserves too little address space for that.
#[test]
fn a_memory_with_too_few_guard_pages_is_rejected() {
    let small_engine = Engine::new(&Config { memory_limit: 1 << 20, ..Config::default() }).unwrap();
    let memory = Memory::new(Store::new(&small_engine, ()).as_mut().unwrap(), Limits::new(1, None)).unwrap();
    let mut store = create_store();
    let mut linker = Linker::new();
    let module = Module::new(store.engine(), r#"(module (import "" "" (memory 1)))"#).unwrap();
    linker.define("", "", Extern::Memory(memory));
    assert!(expect_misuse(linker.instantiate(&mut store, &module)).contains("memory_limit"));
}
