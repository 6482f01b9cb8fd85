//! A program cannot use its `--dir` directories to reach other files through the engine.
//!
//! A symbolic link *leads out* if its target is outside those directories. A program cannot create one, but it
//! can give an existing one another name. So the engine must not follow such a link when it later opens an
//! output file or another input.
//!
//! Tests recognize the output of `--stats` by its key `run_s`.

mod support;

use support::{Workspace, assert_failure, assert_success, get_program_path};

const EMPTY_MODULE: &str = r#"(module (func (export "_start")))"#;
/// Maps offset 34, where `traps_with_source_map` traps, to line 3 of `a.kt`.
const SOURCE_MAP: &str = r#"{"version":3,"sources":["a.kt"],"names":[],"mappings":"kCAEA"}"#;
/// A minimal `compare`, which runs the module several times, each in a child process.
const COMPARE: &str = "compare --runs 2 --warmup 0 --gc precise";

/// Creates a workspace whose module renames `name` to `moved`, and creates `name` again as a symbolic link to
/// `target`. A program cannot create a symbolic link that leads out. So the test creates one, `link`, and the
/// module makes `name` a hard link to it.
fn create_linking_workspace(name: &str, target: &str) -> Workspace {
    let name_length = name.len();
    let workspace = create_workspace(&format!(
        r#"(module
          (import "wasi_snapshot_preview1" "path_rename" (func $rename (param i32 i32 i32 i32 i32 i32) (result i32)))
          (import "wasi_snapshot_preview1" "path_link" (func $link (param i32 i32 i32 i32 i32 i32 i32) (result i32)))
          (memory (export "memory") 1)
          (data (i32.const 0) "{name}") (data (i32.const 64) "link") (data (i32.const 128) "moved")
          (func (export "_start")
            (drop (call $rename (i32.const 3) (i32.const 0) (i32.const {name_length}) (i32.const 3) (i32.const 128) (i32.const 5)))
            (drop (call $link (i32.const 3) (i32.const 0) (i32.const 64) (i32.const 4) (i32.const 3) (i32.const 0) (i32.const {name_length})))))"#
    ));
    workspace.create_symlink("link", target);
    workspace
}

/// Creates a workspace with `module` in `app.wat`, and the file `../outside/file`, which must never change.
fn create_workspace(module: &str) -> Workspace {
    let workspace = Workspace::new();
    workspace.write("app.wat", module);
    workspace.write("../outside/file", "untouched");
    workspace
}

#[track_caller]
fn assert_outside_untouched(workspace: &Workspace) {
    assert_eq!(workspace.read("../outside/file"), "untouched");
    assert_eq!(workspace.get_path("../outside").read_dir().unwrap().count(), 1);
}

/// The program replaces the trace file with a link, so the engine writes the file again when the run ends.
/// `Pauses` is a track name that the trace contains.
#[test]
fn an_output_that_the_program_replaces_is_restored() {
    let workspace = create_linking_workspace("trace", "../outside/file");
    for _ in 0..2 {
        assert_success(workspace.run("run --dir . --trace trace app.wat"));
        assert_outside_untouched(&workspace);
        assert!(!workspace.get_path("trace").is_symlink());
        assert!(workspace.read("trace").contains("Pauses"));
    }
}

#[test]
fn a_link_from_an_earlier_run_is_replaced_and_not_followed() {
    for (command, name) in [
        ("run --events out", "out"),
        ("run --stats out", "out"),
        ("run --stdout-dir .", "0.out"),
        ("profile --html out", "out"),
        ("compare --save out", "out"),
        (&format!("{COMPARE} --html out"), "out"),
        (&format!("{COMPARE} --out ."), "results.jsonl"),
        (&format!("{COMPARE} --out ."), "manifest.json"),
    ] {
        for target in ["../outside/file", "../outside/new"] {
            let workspace = create_workspace(EMPTY_MODULE);
            workspace.create_symlink(name, target);
            assert_success(workspace.run(&format!("{command} --dir . app.wat")));
            assert_outside_untouched(&workspace);
            assert!(workspace.get_path(name).symlink_metadata().unwrap().is_file(), "{command}");
        }
    }
}

#[test]
fn an_absolute_link_or_a_link_to_a_module_is_neither_replaced_nor_followed() {
    let workspace = create_workspace(EMPTY_MODULE);
    workspace.create_symlink("absolute", workspace.get_path("../outside/file").to_str().unwrap());
    workspace.write("../library.wat", EMPTY_MODULE);
    workspace.create_symlink("library", "../library.wat");
    for (link, module, expected_text) in [
        ("absolute", "app.wat", "the symbolic link `absolute` leads out"),
        ("library", "app.wat", "it is a WebAssembly module"),
        ("library", "library", "named twice"),
    ] {
        assert_failure(workspace.run(&format!("run --dir . --events {link} {module}")), 2, expected_text);
        assert!(workspace.get_path(link).is_symlink());
    }
    assert_outside_untouched(&workspace);
}

#[test]
fn a_link_that_stays_inside_is_followed() {
    let workspace = create_workspace(EMPTY_MODULE);
    workspace.create_symlink("link", "../work/stats");
    assert_success(workspace.run("run --dir . --stats link app.wat"));
    assert!(workspace.get_path("link").is_symlink() && workspace.read("stats").contains("run_s"));
}

#[test]
fn a_replaced_parent_directory_does_not_redirect_an_output() {
    let workspace = create_linking_workspace("logs", "../outside");
    workspace.write("logs/file", "earlier");
    let command = "run --dir . --stats logs/file app.wat";
    assert_success(workspace.run(command));
    assert_outside_untouched(&workspace);
    assert!(workspace.read("moved/file").contains("run_s"));
    assert_failure(workspace.run(command), 2, "the symbolic link `logs` leads out");
    assert_outside_untouched(&workspace);
}

#[test]
fn a_later_iteration_does_not_follow_a_new_link() {
    let workspace = create_linking_workspace("0.out", "../outside/file");
    assert_success(workspace.run("run --dir . --stdout-dir . --iterations 2 app.wat"));
    assert_outside_untouched(&workspace);
}

#[test]
fn a_nested_directory_cannot_be_redirected() {
    let workspace = create_linking_workspace("data", "../outside");
    workspace.write("data/input", "");
    let expected_text = "cannot open the directory data: the symbolic link `data` leads out";
    assert_failure(workspace.run("run --dir . --dir data --iterations 2 app.wat"), 1, expected_text);
    for command in ["run", "profile", "inspect --run", "safepoints", COMPARE] {
        assert_failure(workspace.run(&format!("{command} --dir . --dir data app.wat")), 2, expected_text);
    }
    // Without `--dir .`, the program cannot have created the link, so it is followed.
    workspace.write("app.wat", EMPTY_MODULE);
    assert_success(workspace.run("run --dir data app.wat"));
}

/// The engine executes the machine code in `--cache DIR`. It keeps the entries in `DIR/stillpoint-UID`, so only
/// that subdirectory must be out of the program's reach.
#[test]
fn a_cache_that_the_program_can_write_is_rejected() {
    let workspace = create_workspace(EMPTY_MODULE);
    workspace.write("data/input", "");
    workspace.create_symlink("link", "../outside");
    workspace.create_symlink("../alias", "work");
    for command in ["run", "profile", "inspect --run", "safepoints", COMPARE] {
        for cache in ["cache", ".", "../alias/a/b", "link"] {
            assert_failure(
                workspace.run(&format!("{command} --cache {cache} --dir . app.wat")),
                2,
                "holds machine code",
            );
        }
    }
    assert!(!workspace.get_path("cache").exists());
    assert_success(workspace.run("run --cache ../cache --dir . app.wat"));
    assert_success(workspace.run("run --cache . --dir data app.wat"));
    let uid = rustix::process::geteuid().as_raw();
    assert_failure(
        workspace.run(&format!("run --cache . --dir stillpoint-{uid} app.wat")),
        2,
        "holds machine code",
    );
}

#[test]
fn a_source_map_is_not_read_through_a_link_that_leads_out() {
    let workspace = Workspace::new();
    std::fs::copy(get_program_path("traps_with_source_map"), workspace.get_path("app.wat")).unwrap();
    workspace.write("app.map", SOURCE_MAP);
    let command = "run --dir . --invoke main app.wat";
    assert_failure(workspace.run(command), 134, "a.kt:3");
    std::fs::rename(workspace.get_path("app.map"), workspace.get_path("../private.map")).unwrap();
    workspace.create_symlink("app.map", "../private.map");
    assert!(!assert_failure(workspace.run(command), 134, "unreachable").contains("a.kt"));
}

#[test]
fn results_that_the_program_replaces_are_restored() {
    let workspace = create_linking_workspace("out/results.jsonl", "../../outside/file");
    let report = assert_success(workspace.run(&format!("{COMPARE} --json --dir . --out out app.wat")));
    assert_outside_untouched(&workspace);
    assert!(report.contains(r#""missing_runs":0"#), "{report}");
    assert_eq!(assert_success(workspace.run("report out --json")), report);
}

#[test]
fn temporary_files_are_kept_outside_the_directories() {
    // The module traps if its directory has an entry besides `.` and `..`, which take 51 bytes.
    let workspace = create_workspace(
        r#"(module
          (import "wasi_snapshot_preview1" "fd_readdir" (func $readdir (param i32 i32 i32 i64 i32) (result i32)))
          (memory (export "memory") 1)
          (func (export "_start")
            (drop (call $readdir (i32.const 3) (i32.const 8) (i32.const 1000) (i64.const 0) (i32.const 0)))
            (if (i32.ne (i32.load (i32.const 0)) (i32.const 51)) (then unreachable))))"#,
    );
    std::fs::create_dir(workspace.get_path("tmp")).unwrap();
    let mut command = workspace.build_command(&format!("{COMPARE} --dir tmp app.wat"));
    assert_success(command.env("TMPDIR", workspace.get_path("tmp")).output().unwrap());
}

/// `compare` executes itself for each run. The first run replaces the executable with a dangling link.
#[test]
fn a_comparison_does_not_run_a_replaced_executable() {
    let workspace = create_linking_workspace("stillpoint", "missing");
    // A shell copies the executable, so that no child of a concurrent test inherits the file while it is open for writing.
    let mut shell = std::process::Command::new("sh");
    let script = format!(r#"cp "$0" stillpoint && exec ./stillpoint {COMPARE} --dir . app.wat"#);
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_stillpoint")]).current_dir(workspace.get_path(""));
    assert_success(shell.output().unwrap());
}

/// An experiment's `jar` is the Java version of a program, which `compare` would run outside the WASI
/// sandbox.
#[test]
fn a_jar_that_the_program_can_write_is_rejected() {
    let workspace = create_workspace(EMPTY_MODULE);
    workspace.write("app.jar", "");
    workspace.write(
        "../study.toml",
        "configurations.default = ''\npeers.HotSpot = 'java'\n\
         [[program]]\nfile = 'work/app.wat'\njar = 'work/app.jar'\ndir = 'work'",
    );
    assert_failure(workspace.run("compare --experiment ../study.toml"), 2, "lets a program replace it");
}

#[test]
fn an_experiment_file_that_the_program_can_write_is_rejected() {
    let workspace = create_workspace(EMPTY_MODULE);
    workspace.write("data/input", "");
    let write_experiment = |directory: &str| {
        let program = format!("[[program]]\nfile = 'app.wat'\ndir = '{directory}'");
        workspace.write("study.toml", format!("runs = 2\nconfigurations.default = ''\n{program}"));
    };
    for directory in [".", ".."] {
        write_experiment(directory);
        assert_failure(workspace.run("compare --experiment study.toml"), 2, "lets a program edit it");
    }
    write_experiment("data");
    assert_success(workspace.run("compare --experiment study.toml"));
}

#[test]
fn a_program_cannot_redirect_the_output_of_a_later_command() {
    let workspace = create_workspace(
        r#"(module
          (import "wasi_snapshot_preview1" "path_symlink" (func $symlink (param i32 i32 i32 i32 i32) (result i32)))
          (memory (export "memory") 1)
          (data (i32.const 0) "out") (data (i32.const 64) "../outside/file")
          (func (export "_start")
            (drop (call $symlink (i32.const 64) (i32.const 15) (i32.const 3) (i32.const 0) (i32.const 3)))))"#,
    );
    assert_success(workspace.run("run --dir . app.wat"));
    assert_success(workspace.run("run --stats out app.wat"));
    assert_outside_untouched(&workspace);
}
