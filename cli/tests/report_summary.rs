//! The first screen of a `compare` report. The tests store real results, and then replace their times.

mod support;

use serde_json::{Value, json};
use support::{Workspace, assert_failure, assert_success, collapse_whitespace, parse_json_output};

const COMPARE: &str = "compare --runs 4 --warmup 0 --iterations 1 --heaps unlimited --size 1 --out out \
                       --program splay,strings,false_retention";

/// Sets the time of each stored run. `factors` has those of `precise-nonmoving` and `conservative` against `precise`.
/// `false_retention` takes 5 times as long under `conservative`. Other processes use `background_fraction` of the CPU.
/// The times of one configuration differ by multiples of `noise_fraction`.
fn replace_times(workspace: &Workspace, factors: [f64; 2], background_fraction: f64, noise_fraction: f64) {
    let mut journal = String::new();
    for (index, line) in workspace.read("out/results.jsonl").lines().enumerate() {
        let mut record: Value = serde_json::from_str(line).unwrap();
        let factor = match record["run"]["key"]["configuration"].as_str().unwrap() {
            "conservative" if record["program"] == "false_retention" => 5.0,
            "precise-nonmoving" => factors[0],
            "conservative" => factors[1],
            _ => 1.0,
        };
        let wall_s = factor * (1.0 + noise_fraction * (index % 5) as f64);
        let measured = &mut record["run"]["outcome"]["measured"];
        measured["wall_s"] = json!(wall_s);
        measured["others_s"] = json!(background_fraction * wall_s);
        journal += &format!("{record}\n");
    }
    workspace.write("out/results.jsonl", journal);
}

#[test]
fn the_report_leads_with_conservative_against_precise() {
    let workspace = Workspace::new();
    assert_success(workspace.run(COMPARE));
    let render_report =
        |options: &str| collapse_whitespace(&assert_success(workspace.run(&format!("report out {options}"))));
    for (factors, expected_headline) in [
        ([1.0, 1.0], "a time within 20% of precise collection's."),
        (
            [1.1, 1.1],
            "a time within 20% of precise collection's, and its largest cost came from not moving objects.",
        ),
        (
            [1.0, 0.7],
            "less time than precise collection, and its largest saving came from how it finds roots.",
        ),
        (
            [1.05, 1.3],
            "more time than precise collection, and its largest cost came from how it finds roots.",
        ),
        (
            [1.2, 1.26],
            "more time than precise collection, and its largest cost came from not moving objects.",
        ),
    ] {
        replace_times(&workspace, factors, 0.0, 1e-5);
        let report = render_report("");
        assert!(report.starts_with(&format!("Conservative collection took {expected_headline}")), "{report}");
    }
    let report = render_report("");
    for expected_text in [
        "conservative takes any stack word for a possible root",
        "roots scanning stacks conservatively +5.0%",
        "conservative took 26% more time than precise (+26% to +26%) over 2 programs",
        "+400% on false_retention",
    ] {
        assert!(report.contains(expected_text), "{expected_text} is not in {report}");
    }
    assert!(!report.contains("peak RSS") && render_report("--details").contains("peak RSS"));

    let report = render_report("--exclude false_retention,splay");
    assert!(
        !report.contains("false_retention") && !report.contains("splay") && !report.contains('†'),
        "{report}"
    );
    assert_failure(workspace.run("report out --exclude spray"), 2, "cannot exclude `spray`");
    assert_failure(workspace.run("report out --exclude splay,strings,false_retention"), 2, "every program");

    replace_times(&workspace, [1.0, 1.0], 0.0, 2.0);
    let report = render_report("");
    assert!(report.starts_with("The runs were too noisy to show whether"), "{report}");

    replace_times(&workspace, [1.2, 1.26], 0.5, 1e-5);
    let report = render_report("");
    assert!(report.starts_with("No verdict on time: the machine was busy, and 50%"), "{report}");
    assert!(!report.contains("more time than"), "{report}");
}

/// Each of three collections finds two frames, and a list of 100 cells of 16 bytes.
#[test]
fn counted_work_is_exact_and_is_shown_for_deterministic_runs() {
    let source = r#"(module (import "stillpoint" "collect" (func $collect))
      (type $cell (struct (field anyref)))
      (global $list (mut anyref) (ref.null any))
      (func $collect_three_times (call $collect) (call $collect) (call $collect))
      (func (export "_start") (local $count i32)
        (loop $next
          (global.set $list (struct.new $cell (global.get $list)))
          (br_if $next (i32.lt_u (local.tee $count (i32.add (local.get $count) (i32.const 1))) (i32.const 100))))
        (call $collect_three_times)))"#;
    let workspace = Workspace::new();
    workspace.write("app.wat", source);
    let compare =
        |options| workspace.run(&format!("compare --runs 2 --warmup 0 --gc semispace {options} app.wat"));
    let report = parse_json_output(compare("--deterministic --json"));
    let means = ["traced_bytes", "moved_bytes", "swept_bytes", "cards", "frames"]
        .map(|metric| report["programs"][0]["entries"][0]["measured"][metric]["mean"].as_f64().unwrap());
    assert_eq!(means, [4800.0, 4800.0, 0.0, 0.0, 6.0]);
    assert!(assert_success(compare("--deterministic")).contains("Counted work"));
    let details = collapse_whitespace(&assert_success(compare("--details")));
    assert!(!details.contains("Counted work"));
    // Three pauses cannot bound a percentile.
    assert!(details.contains("A percentile in parentheses has too few samples"), "{details}");
}
