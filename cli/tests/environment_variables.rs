//! `compare --env NAME` passes a variable's value to the program, and to nothing else.
//!
//! `compare` starts one child process for each *run* (measurement). `--save` writes its options to an
//! experiment file, and `--out` stores the results in a directory, from which a later command resumes.

mod support;

use serde_json::Value;
use std::process::{Output, Stdio};
use support::{Workspace, assert_failure, assert_success, get_program_path, wait_for_run_process};

const SECRET: &str = "correct-horse-battery";
const OPTIONS: &str =
    "--runs 2 --warmup 0 --gc precise --env API_TOKEN --env UNSET --invoke variables app.wat";

fn create_workspace() -> Workspace {
    let workspace = Workspace::new();
    std::fs::copy(get_program_path("print_environment"), workspace.get_path("app.wat")).unwrap();
    workspace
}

fn run_with_secret(workspace: &Workspace, arguments: &str) -> Output {
    workspace.build_command(arguments).env("API_TOKEN", SECRET).env_remove("UNSET").output().unwrap()
}

#[test]
fn only_the_name_is_stored() {
    let workspace = create_workspace();
    assert_success(run_with_secret(&workspace, &format!("compare --save study.toml {OPTIONS}")));
    assert_success(run_with_secret(&workspace, "compare --experiment study.toml --out out --html page.html"));
    for name in ["study.toml", "out/manifest.json", "out/results.jsonl", "page.html"] {
        assert!(!workspace.read(name).contains(SECRET), "{name}");
    }
    assert!(workspace.read("study.toml").contains(r#"env = ["API_TOKEN", "UNSET"]"#));
    // The results store the end of the output, with the value masked. It shows that the program received it.
    let masked_variable = format!("API_TOKEN={}", "*".repeat(SECRET.len()));
    assert!(workspace.read("out/results.jsonl").contains(&masked_variable));
}

#[test]
fn a_short_value_is_masked_where_it_is_a_whole_word() {
    for (value, expected_text) in [("4711", "API_TOKEN=****"), ("OK", "API_TOKEN=**")] {
        let workspace = create_workspace();
        let mut command = workspace.build_command(&format!("compare --out out {OPTIONS}"));
        assert_success(command.env("API_TOKEN", value).output().unwrap());
        assert!(workspace.read("out/results.jsonl").contains(expected_text), "{value}");
    }
}

/// `compare` classifies a failed run by *markers* in its standard error, such as `wasm trap: ` and
/// `out of memory`. Masking the variable's value must not destroy them.
#[test]
fn a_value_that_occurs_in_an_error_marker_does_not_hide_the_error() {
    let workspace = Workspace::new();
    let source = r#"(module (type $bytes (array i8)) (global $root (export "root") (mut anyref) (ref.null any))
      (func (export "_start") (global.set $root (array.new_default $bytes (i32.const 100_000_000)))))"#;
    workspace.write("app.wat", source);
    for value in ["trap", "memory"] {
        let mut command =
            workspace.build_command("compare --gc precise --heap 8M --env LEVEL --out out app.wat");
        assert!(!command.env("LEVEL", value).output().unwrap().status.success());
        assert!(workspace.read("out/results.jsonl").contains("out of memory"), "{value}");
        std::fs::remove_dir_all(workspace.get_path("out")).unwrap();
    }
}

/// The test writes a value of `API_TOKEN` into the command line that the manifest stores (`call`). If it
/// differs from the current value, `compare` refuses to resume, and does not print it. If it is the current
/// value, `compare` resumes, and removes it from the manifest.
#[test]
fn resuming_results_that_contain_the_value_removes_it() {
    let workspace = create_workspace();
    let arguments = format!("compare --out out {OPTIONS}");
    assert_success(run_with_secret(&workspace, &arguments));
    let mut manifest: Value = serde_json::from_str(&workspace.read("out/manifest.json")).unwrap();
    let mut store_value = |value: &str| {
        let variable = format!("--env=API_TOKEN={value}");
        manifest["programs"][0]["call"] = serde_json::json!(["--threads=1", "--invoke=variables", variable]);
        workspace.write("out/manifest.json", manifest.to_string());
    };
    store_value("expired-token");
    let message = assert_failure(run_with_secret(&workspace, &arguments), 1, "--env=API_TOKEN=");
    assert!(!message.contains("expired-token"), "{message}");
    store_value(SECRET);
    assert_success(run_with_secret(&workspace, &arguments));
    assert!(!workspace.read("out/manifest.json").contains(SECRET));
}

#[test]
fn the_value_is_not_in_the_arguments_of_a_run() {
    let workspace = Workspace::new();
    let mut command = workspace.build_command("compare --env API_TOKEN");
    command
        .arg(get_program_path("waits_forever"))
        .env("API_TOKEN", SECRET)
        .env("TMPDIR", workspace.get_path(""));
    let mut compare_process = command.stdout(Stdio::null()).spawn().unwrap();
    let run_pid = wait_for_run_process(&compare_process);
    let arguments = std::fs::read_to_string(format!("/proc/{run_pid}/cmdline")).unwrap();
    compare_process.kill().unwrap();
    compare_process.wait().unwrap();
    assert!(arguments.contains("\0--env=API_TOKEN\0"), "{arguments}");
}

#[test]
fn the_value_is_not_in_the_arguments_of_a_peer() {
    let workspace = create_workspace();
    // Each peer is a script that logs its arguments and the variable.
    let script = "#!/bin/sh\necho \"$0 $*\" >>arguments\necho \"$API_TOKEN\" >>values\n";
    workspace.write("script", script);
    let mut shell = std::process::Command::new("sh");
    let commands = format!(
        r#"install script node && install script wasmtime && PATH="$PWD" exec "$0" compare --peers {OPTIONS}"#
    );
    shell.args(["-c", &commands, env!("CARGO_BIN_EXE_stillpoint")]).current_dir(workspace.get_path(""));
    assert_success(shell.env("API_TOKEN", SECRET).output().unwrap());
    let arguments = workspace.read("arguments");
    assert!(!arguments.contains(SECRET), "{arguments}");
    assert!(
        arguments.contains("--env=API_TOKEN ") && arguments.contains(r#"["API_TOKEN",null]"#),
        "{arguments}"
    );
    assert!(workspace.read("values").lines().all(|value| value == SECRET));
}
