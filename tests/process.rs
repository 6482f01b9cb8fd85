//! The engine's effect on an embedder's process: its memory, its threads and its signal handlers. These are
//! process-wide, so the tests run sequentially, without a test harness.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use stillpoint::{Caller, Config, Engine, Instance, Linker, Mode, Module, Ref, Store, Tier, Trap};

const MIB: usize = 1 << 20;
const MODULE_SOURCE: &str = r#"(module
  (import "host" "fault" (func $fault))
  (type $bytes (array (mut i8)))
  (memory 1)
  (table 100 funcref)
  (global $retained (mut anyref) (array.new_default $bytes (i32.const 10000)))
  (func (export "allocate") (param i32) (result (ref $bytes))
    (i32.store (i32.const 0) (local.get 0))
    (array.new $bytes (i32.const 1) (local.get 0)))
  (func (export "trap") (drop (i32.load (i32.const -4))))
  (func (export "fault") (call $fault)))"#;

/// The number of calls to [`unprotect_faulting_page`]. Relaxed ordering suffices, since the handler runs on
/// the thread that reads the count.
static HOST_FAULT_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Returns the numeric field `name` of `/proc/self/status`. A size is converted to bytes.
fn get_process_status_field(name: &str) -> usize {
    let text = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim();
    match value.strip_suffix(" kB") {
        Some(kibibytes) => kibibytes.parse::<usize>().unwrap() << 10,
        None => value.parse().unwrap(),
    }
}

fn get_thread_count() -> usize {
    get_process_status_field("Threads")
}

fn get_resident_bytes() -> usize {
    get_process_status_field("VmRSS")
}

/// Causes a fault in host code, as an embedder with its own collector might.
fn read_protected_page() {
    // SAFETY: only this function uses the page, and `unprotect_faulting_page` makes it readable.
    unsafe {
        let page = libc::mmap(
            std::ptr::null_mut(),
            1,
            libc::PROT_NONE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            -1,
            0,
        );
        assert_eq!(page.cast::<u8>().read_volatile(), 0);
        libc::munmap(page, 1);
    }
}

/// The embedder's `SIGSEGV` handler.
extern "C" fn unprotect_faulting_page(_: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    HOST_FAULT_COUNT.fetch_add(1, Relaxed);
    // SAFETY: the kernel passes a valid `info`, and the call only makes the faulting page readable.
    unsafe { assert_eq!(libc::mprotect((*info).si_addr(), 1, libc::PROT_READ), 0) };
}

fn instantiate_module(module: &Module) -> (Store<()>, Instance) {
    let mut store = Store::new(module.engine(), ()).unwrap();
    let mut linker = Linker::new();
    linker.func_wrap("host", "fault", |_: Caller<()>| read_protected_page());
    let instance = linker.instantiate(&mut store, module).unwrap();
    (store, instance)
}

fn load_module(mode: Mode) -> Module {
    Module::new(&Engine::new(&Config::with_mode(mode)).unwrap(), MODULE_SOURCE).unwrap()
}

/// This test must run first, since the first engine saves the handler that was installed before it.
fn host_faults_go_to_the_previous_handler() {
    // SAFETY: all-zero is a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` requires.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = unprotect_faulting_page as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut());
    }
    for (mut store, instance) in
        [Mode::Precise, Mode::Conservative].map(|mode| instantiate_module(&load_module(mode)))
    {
        let mut call = |name| instance.get_typed_func::<(), ()>(name).unwrap().call(&mut store, ());
        assert_eq!(call("trap").unwrap_err().trap(), Some(Trap::MemoryOutOfBounds));
        call("fault").unwrap();
        read_protected_page();
    }
    assert_eq!(HOST_FAULT_COUNT.load(Relaxed), 4);
}

#[derive(Debug)]
struct ResourceUsage {
    thread_count: usize,
    resident_bytes: usize,
    virtual_bytes: usize,
}

fn measure_resource_usage() -> ResourceUsage {
    ResourceUsage {
        thread_count: get_thread_count(),
        resident_bytes: get_resident_bytes(),
        virtual_bytes: get_process_status_field("VmSize"),
    }
}

/// Waits until at most `max_count` threads remain. The kernel still counts a thread briefly after it is joined.
fn wait_for_thread_count(max_count: usize) {
    while get_thread_count() > max_count {
        std::thread::yield_now();
    }
}

fn dropping_an_engine_releases_its_memory_and_threads() {
    let before = measure_resource_usage();
    let host_data = Arc::new(());
    for mode in [Mode::Precise, Mode::Conservative].repeat(5) {
        let (mut store, instance) = instantiate_module(&load_module(mode));
        let allocate = instance.get_typed_func::<i32, Ref>("allocate").unwrap();
        let _arrays: Vec<_> = (0..20_000).map(|_| allocate.call(&mut store, 5000).unwrap()).collect();
        let _extern_ref = Ref::new_extern(&mut store, host_data.clone()).unwrap();
        assert!(get_thread_count() > before.thread_count);
        assert!(get_resident_bytes() > before.resident_bytes + 90 * MIB);
    }
    wait_for_thread_count(before.thread_count);
    let after = measure_resource_usage();
    assert!(after.resident_bytes < before.resident_bytes + 16 * MIB, "{before:?} {after:?}");
    assert!(after.virtual_bytes < before.virtual_bytes + 1024 * MIB, "{before:?} {after:?}");
    assert_eq!(Arc::strong_count(&host_data), 1);
}

fn engines_whose_host_closures_hold_their_handles_are_freed() {
    // The store's data, a host closure and an external reference all own handles into the same store.
    let create_and_drop_cycle = |mode| {
        let module = load_module(mode);
        let handles = Arc::new(OnceLock::new());
        let mut linker = Linker::new();
        let mut store = Store::new(module.engine(), handles.clone()).unwrap();
        let captured_handles = handles.clone();
        linker.func_wrap("host", "fault", move || _ = &captured_handles);
        let instance = linker.instantiate(&mut store, &module).unwrap();
        let allocate = instance.get_typed_func::<i32, Ref>("allocate").unwrap();
        let array = allocate.call(&mut store, 1000).unwrap();
        let extern_ref = Ref::new_extern(&mut store, handles.clone()).unwrap();
        handles.get_or_init(|| (array, extern_ref, allocate, instance, module));
        Arc::downgrade(&handles)
    };
    let measure_after_engines = |engine_count| {
        let thread_count = get_thread_count();
        for mode in [Mode::Precise, Mode::Conservative].into_iter().cycle().take(engine_count) {
            assert_eq!(create_and_drop_cycle(mode).strong_count(), 0);
        }
        wait_for_thread_count(thread_count);
        measure_resource_usage()
    };
    let before = measure_after_engines(100);
    let after = measure_after_engines(10_000);
    // This detects a leak of about 200 bytes for each engine.
    assert!(after.resident_bytes < before.resident_bytes + 2 * MIB, "{before:?} {after:?}");
    assert!(after.virtual_bytes < before.virtual_bytes + 256 * MIB, "{before:?} {after:?}");
}

fn calls_and_instantiations_run_in_bounded_memory() {
    for module in [Mode::Precise, Mode::Conservative].map(load_module) {
        let resident_before = get_resident_bytes();
        let (mut store, instance) = instantiate_module(&module);
        let allocate = instance.get_typed_func::<i32, Ref>("allocate").unwrap();
        for _ in 0..1_000_000 {
            allocate.call(&mut store, 1000).unwrap();
        }
        for _ in 0..10_000 {
            let (mut store, instance) = instantiate_module(&module);
            instance.get_typed_func::<i32, Ref>("allocate").unwrap().call(&mut store, 1000).unwrap();
        }
        // The heap may use 32 MiB for the nursery, and as much for the old generation's growth between two
        // marking cycles. Little else may grow.
        let growth_bytes = get_resident_bytes().saturating_sub(resident_before);
        let stats = module.engine().stats();
        let peak_heap_bytes = stats.peak_heap_bytes as usize;
        assert!(stats.allocated_bytes as usize > 1000 * MIB, "{stats:?}");
        assert!(peak_heap_bytes < 100 * MIB, "{stats:?}");
        assert!(growth_bytes < peak_heap_bytes + 16 * MIB, "{growth_bytes} {stats:?}");
    }
}

fn dropped_modules_leak_no_types_or_threads() {
    let thread_count = get_thread_count();
    for mode in [Mode::Precise, Mode::Conservative, Mode::None] {
        let engine = Engine::new(&Config::with_mode(mode)).unwrap();
        // Each module's 200 types are one recursion group, which the bits of `module_index` make unique.
        let load_and_drop_module = |module_index: usize| {
            let fields: String = (0..16).map(|bit| [" i32", " i64"][module_index >> bit & 1]).collect();
            let array_types = "(type (array i8))".repeat(199);
            Module::new(&engine, format!("(module (rec (type (struct (field{fields}))) {array_types}))"))
                .unwrap();
        };
        (0..500).for_each(load_and_drop_module);
        let resident_before = get_resident_bytes();
        (500..3000).for_each(load_and_drop_module);
        let resident_after = get_resident_bytes();
        // If they leaked, the shapes of these types alone would take 26 MiB.
        assert!(resident_after < resident_before + 8 * MIB, "{mode}: {resident_before} {resident_after}");
        // This module is large enough to start worker threads for its validation.
        Module::new(&engine, format!("(module {})", "(func (drop (i64.const -1)))".repeat(30_000))).unwrap();
    }
    wait_for_thread_count(thread_count);
}

/// Runs `work` in a child process, and returns its wait status, which is 0 unless `work` panics or crashes.
fn run_in_child_process(work: impl FnOnce()) -> libc::c_int {
    let mut status = 0;
    // SAFETY: the child uses only this thread's state, and never returns.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err().into()),
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    status
}

/// Compiled code is in a shared mapping, which a forked child inherits. So the child must be unable to use the
/// parent's engine, but can create its own.
fn a_forked_child_cannot_write_its_parents_code() {
    let engine = Engine::new(&Config::default()).unwrap();
    // Returns the result of a call to a new function that returns `value`, with its store and the function.
    let instantiate_and_call = |engine: &Engine, value: i32| {
        let source = format!(r#"(module (func (export "get") (result i32) (i32.const {value})))"#);
        let module = Module::new(engine, source)?;
        let mut store = Store::new(engine, ())?;
        let function = Linker::new().instantiate(&mut store, &module)?.get_typed_func::<(), i32>("get")?;
        Ok::<_, stillpoint::Error>((function.call(&mut store, ())?, store, function))
    };
    let mut parent_state = instantiate_and_call(&engine, 1).ok();
    let wait_status = run_in_child_process(|| {
        let (_, mut store, function) = parent_state.take().unwrap();
        let call_error = function.call(&mut store, ()).err();
        // If dropping the store freed the shared code, the next instance would overwrite it.
        drop(store);
        let instantiation_error = instantiate_and_call(&engine, 2).err();
        for error in [call_error, instantiation_error] {
            assert!(error.is_some_and(|error| error.to_string().contains("parent process")));
        }
        let child_engine = Engine::new(&Config::default()).unwrap();
        let (result, ..) = instantiate_and_call(&child_engine, 3).unwrap();
        assert_eq!(result, 3);
    });
    let (_, mut store, function) = parent_state.unwrap();
    assert_eq!(function.call(&mut store, ()).unwrap(), 1);
    assert_eq!(wait_status, 0);
}

/// The host reads the guard region below a Wasm stack. That is a host fault, not a stack overflow.
fn a_host_access_to_the_stack_guard_is_not_a_trap() {
    // No other anonymous mapping has this size.
    let stack_size = 123 << 16;
    let engine = Engine::new(&Config { stack_size, ..Config::default() }).unwrap();
    let mut store = Store::new(&engine, ()).unwrap();
    let mut linker = Linker::new();
    linker.func_wrap("host", "fault", move || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let mut anonymous_ranges = maps.lines().filter(|line| !line.contains('/')).map(|line| {
            let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
            [start, end].map(|address| usize::from_str_radix(address, 16).unwrap())
        });
        let [stack_start, _] = anonymous_ranges
            .find(|[start, end]| (stack_size..stack_size + MIB / 2).contains(&(end - start)))
            .unwrap();
        // SAFETY: `unprotect_faulting_page` makes the page readable.
        unsafe { ((stack_start - 4096) as *const u8).read_volatile() };
    });
    let instance = linker.instantiate(&mut store, &Module::new(&engine, MODULE_SOURCE).unwrap()).unwrap();
    let fault_count_before = HOST_FAULT_COUNT.load(Relaxed);
    instance.get_typed_func::<(), ()>("fault").unwrap().call(&mut store, ()).unwrap();
    assert_eq!(HOST_FAULT_COUNT.load(Relaxed), fault_count_before + 1);
}

fn deadlines_share_one_thread() {
    let engine = Engine::new(&Config::default()).unwrap();
    let module = Module::new(&engine, r#"(module (func (export "spin") (loop (br 0))))"#).unwrap();
    let thread_count = get_thread_count();
    let mut stores: Vec<_> = (0..200).map(|_| Store::new(&engine, ()).unwrap()).collect();
    for store in &mut stores {
        store.set_deadline(Some(Instant::now() + Duration::from_secs(3600))).unwrap();
    }
    assert!(get_thread_count() <= thread_count + 1);
    for store in &mut stores[..3] {
        let instance = Linker::new().instantiate(&mut *store, &module).unwrap();
        let spin = instance.get_typed_func::<(), ()>("spin").unwrap();
        store.set_deadline(Some(Instant::now() + Duration::from_millis(5))).unwrap();
        assert_eq!(spin.call(store, ()).unwrap_err().trap(), Some(Trap::Interrupt));
    }
    drop((stores, module, engine));
    wait_for_thread_count(thread_count);
}

fn count_voluntary_context_switches() -> usize {
    // SAFETY: all-zero is a valid `rusage`, and the call only fills it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_nvcsw as usize
    }
}

fn a_thread_that_ends_wakes_only_its_joiner() {
    const IDLE_COUNT: usize = 200;
    const TASK_COUNT: usize = 200;
    let source = r#"(module
      (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
      (import "stillpoint" "join" (func $join (param i32)))
      (memory 1 1 shared)
      (elem declare func $wait_forever $do_nothing)
      (func $wait_forever (param anyref) (drop (memory.atomic.wait32 (i32.const 0) (i32.const 0) (i64.const -1))))
      (func $do_nothing (param anyref))
      (func (export "spawn_idle") (drop (call $spawn (ref.func $wait_forever) (ref.null any))))
      (func (export "run_task") (call $join (call $spawn (ref.func $do_nothing) (ref.null any)))))"#;
    let engine = Engine::new(&Config::default()).unwrap();
    let mut store = Store::new(&engine, ()).unwrap();
    let mut linker = Linker::new();
    stillpoint::threads::add_to_linker(&mut linker);
    let instance = linker.instantiate(&mut store, &Module::new(&engine, source).unwrap()).unwrap();
    let mut repeat_call = |name, count| {
        let function = instance.get_typed_func::<(), ()>(name).unwrap();
        for _ in 0..count {
            function.call(&mut store, ()).unwrap();
        }
    };
    repeat_call("spawn_idle", IDLE_COUNT);
    let count_before = count_voluntary_context_switches();
    repeat_call("run_task", TASK_COUNT);
    let switch_count = count_voluntary_context_switches() - count_before;
    // Waking every idle thread for each task would take `IDLE_COUNT * TASK_COUNT` switches.
    assert!(switch_count < IDLE_COUNT * TASK_COUNT / 8, "{switch_count}");
}

/// Returns the total size of the writable mappings that `MADV_HUGEPAGE` applies to.
fn sum_huge_page_mappings() -> usize {
    let mappings = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let sizes = mappings.lines().filter_map(|line| line.strip_prefix("Size:")?.strip_suffix("kB"));
    let flags = mappings.lines().filter(|line| line.starts_with("VmFlags:"));
    let huge_sizes = sizes.zip(flags).filter(|(_, flags)| flags.contains(" hg") && flags.contains(" wr"));
    huge_sizes.map(|(size, _)| size.trim().parse::<usize>().unwrap() << 10).sum()
}

/// The *dense part* is the first 32 MiB, in which the test touches every page. In the rest it touches one page
/// in each MiB, so huge pages there would make all 512 MiB resident.
fn only_the_dense_part_of_a_linear_memory_gets_huge_pages() {
    let source = r#"(module (memory 8192)
      (func (export "touch") (param $address i32) (param $end i32) (param $stride i32)
        (loop $next (i32.store8 (local.get $address) (i32.const 1))
          (br_if $next (i32.lt_u (local.tee $address (i32.add (local.get $address) (local.get $stride))) (local.get $end))))))"#;
    let engine = Engine::new(&Config::default()).unwrap();
    let mut store = Store::new(&engine, ()).unwrap();
    let huge_bytes_before = sum_huge_page_mappings();
    let resident_before = get_resident_bytes();
    let instance = Linker::new().instantiate(&mut store, &Module::new(&engine, source).unwrap()).unwrap();
    let touch = instance.get_typed_func::<(u32, u32, u32), ()>("touch").unwrap();
    touch.call(&mut store, (0, 32 << 20, 4096)).unwrap();
    let thp_setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    let expected_huge_bytes =
        if thp_setting.is_ok_and(|text| !text.contains("[never]")) { 28 * MIB } else { 0 };
    while sum_huge_page_mappings() < huge_bytes_before + expected_huge_bytes {
        std::thread::yield_now();
    }
    touch.call(&mut store, (32 << 20, 512 << 20, 1 << 20)).unwrap();
    // The engine limits a memory's huge pages to 16 MiB plus four times the touched pages, which total 34 MiB.
    assert!(get_resident_bytes() < resident_before + 176 * MIB, "{resident_before} {}", get_resident_bytes());
}

fn a_bulk_write_gets_huge_pages() {
    let source = r#"(module (memory 8192)
      (func (export "clear") (param $address i32) (param $byte_count i32)
        (memory.fill (local.get $address) (i32.const 0) (local.get $byte_count))))"#;
    let thp_setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    if !thp_setting.is_ok_and(|text| !text.contains("[never]")) {
        return;
    }
    let engine = Engine::new(&Config::default()).unwrap();
    let mut store = Store::new(&engine, ()).unwrap();
    let instance = Linker::new().instantiate(&mut store, &Module::new(&engine, source).unwrap()).unwrap();
    let clear = instance.get_typed_func::<(u32, u32), ()>("clear").unwrap();
    let huge_bytes_before = sum_huge_page_mappings();
    clear.call(&mut store, (256 << 20, 64 << 20)).unwrap();
    assert!(sum_huge_page_mappings() >= huge_bytes_before + 62 * MIB);
}

/// Makes `memfd_create` fail with `ENOSYS`.
fn deny_memfd_create() {
    // `jf` is the number of instructions to skip if a comparison is false, and `k` is the constant operand. The
    // filter loads the system call's number, and then compares it.
    let create_instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        create_instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        create_instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_memfd_create as u32),
        create_instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        create_instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: `program` and `filter` outlive the call, which copies them.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &program), 0);
    }
}

/// Forbids making a mapping executable after it is created. Requires Linux 6.3.
fn deny_exec_gain() {
    // SAFETY: the call only restricts later mappings.
    let result = unsafe {
        libc::prctl(libc::PR_SET_MDWE, libc::PR_MDWE_REFUSE_EXEC_GAIN as usize, 0usize, 0usize, 0usize)
    };
    assert_eq!(result, 0, "the kernel does not support PR_SET_MDWE");
}

/// The engine must map its code as executable from the start, and use anonymous memory if `memfd_create` fails.
fn code_is_installed_and_freed_in_a_sandbox() {
    let sandboxes: [&[fn()]; 3] =
        [&[deny_exec_gain], &[deny_memfd_create], &[deny_exec_gain, deny_memfd_create]];
    for restrictions in sandboxes {
        let wait_status = run_in_child_process(|| {
            for apply_restriction in restrictions {
                apply_restriction();
            }
            let module = load_module(Mode::Precise);
            for _ in 0..3 {
                let (mut store, instance) = instantiate_module(&module);
                let array =
                    instance.get_typed_func::<i32, Ref>("allocate").unwrap().call(&mut store, 42).unwrap();
                assert_eq!(array.len(&mut store).unwrap(), 42);
            }
        });
        assert_eq!(wait_status, 0);
    }
}

fn writes_past_the_file_size_limit_fail_without_a_signal() {
    // WASI's number for this error, which differs from Linux's.
    const EFBIG: i32 = 22;
    // `write` writes one byte to the standard output, through the iovec at address 0, and returns the errno.
    let source = r#"(module
      (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
      (memory 1) (data (i32.const 0) "\10\00\00\00\01")
      (func (export "write") (result i32) (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8))))"#;
    let set_limit = |limit: libc::rlimit| {
        // SAFETY: the pointer is to a valid `rlimit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
    };
    let mut original_limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a valid `rlimit`.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut original_limit) }, 0);
    let cache = tempfile::tempdir().unwrap();
    let engine = Engine::new(&Config { cache: Some(cache.path().into()), ..Config::default() }).unwrap();
    let module = Module::new(&engine, source).unwrap();
    let wasi = stillpoint::wasi::Wasi::new(Vec::new(), &[]).with_stdout(tempfile::tempfile().unwrap());
    let mut store = Store::new(&engine, wasi).unwrap();
    let mut linker = Linker::new();
    stillpoint::wasi::add_to_linker(&mut linker, |wasi| wasi);
    let write = linker.instantiate(&mut store, &module).unwrap().get_typed_func::<(), i32>("write").unwrap();

    set_limit(libc::rlimit { rlim_cur: 0, ..original_limit });
    let errno = write.call(&mut store, ());
    let save_result = module.save_code();
    set_limit(original_limit);
    assert_eq!(errno.unwrap(), EFBIG);
    assert!(save_result.unwrap_err().to_string().contains("File too large"));
}

/// The card table's preferred address is the heap's divided by 512, which is below 256 GiB.
fn the_barrier_works_if_the_card_table_is_displaced() {
    const START: usize = 4 << 30;
    const SIZE_BYTES: usize = (256 << 30) - START;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: the mapping replaces nothing.
    let mapping = unsafe { libc::mmap(START as _, SIZE_BYTES, libc::PROT_NONE, flags, -1, 0) };
    assert_eq!(mapping as usize, START);
    let mut config = Config { tier: Tier::Optimized, ..Config::default() };
    config.heap.stress = Some(3);
    config.heap.verify = true;
    let engine = Engine::new(&config).unwrap();
    let source = r#"(module (type $cell (struct (field (mut (ref null $cell)))))
      (global $tail (mut (ref null $cell)) (struct.new_default $cell))
      (func (export "append") (param $count i32)
        (loop $next
          (struct.set $cell 0 (global.get $tail) (struct.new_default $cell))
          (if (i32.eqz (i32.and (local.get $count) (i32.const 31))) (then (global.set $tail (struct.new_default $cell))))
          (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))
        (global.set $tail (ref.null $cell))))"#;
    let module = Module::new(&engine, source).unwrap();
    let is_hot = true;
    assert!(module.listing(0, is_hot).unwrap().machine_code.contains("CardBias"));
    let mut store = Store::new(&engine, ()).unwrap();
    let append =
        Linker::new().instantiate(&mut store, &module).unwrap().get_typed_func::<i32, ()>("append").unwrap();
    append.call(&mut store, 300).unwrap();
    assert_eq!(append.call(&mut store, 1).unwrap_err().trap(), Some(Trap::NullStruct));
    // SAFETY: nothing uses the mapping.
    unsafe { libc::munmap(mapping, SIZE_BYTES) };
}

fn main() {
    host_faults_go_to_the_previous_handler();
    the_barrier_works_if_the_card_table_is_displaced();
    a_host_access_to_the_stack_guard_is_not_a_trap();
    a_forked_child_cannot_write_its_parents_code();
    code_is_installed_and_freed_in_a_sandbox();
    deadlines_share_one_thread();
    a_thread_that_ends_wakes_only_its_joiner();
    only_the_dense_part_of_a_linear_memory_gets_huge_pages();
    a_bulk_write_gets_huge_pages();
    dropped_modules_leak_no_types_or_threads();
    dropping_an_engine_releases_its_memory_and_threads();
    engines_whose_host_closures_hold_their_handles_are_freed();
    calls_and_instantiations_run_in_bounded_memory();
    writes_past_the_file_size_limit_fail_without_a_signal();
}
