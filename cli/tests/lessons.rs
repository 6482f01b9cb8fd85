//! Runs each command of the tutorial. The expected steps follow from the lesson's program and the algorithm.

mod support;

use std::process::Output;
use support::replay_page::parse_step_sentences;
use support::{Workspace, assert_failure, assert_success};

const TUTORIAL: &str = include_str!("../../docs/guides/tutorial.md");
const LOST_OBJECT_ERROR: &str = "the field node.other of a black object refers to a white node";

/// Runs the tutorial's command for `lesson`, and returns its output and its page.
fn run_lesson(lesson: &str) -> (Output, String) {
    let mut commands = TUTORIAL.lines().filter_map(|line| line.strip_prefix("stillpoint "));
    let arguments = commands.find(|command| command.contains(&format!("--lesson {lesson} "))).expect(lesson);
    let workspace = Workspace::new();
    (workspace.run(arguments), workspace.read(&format!("{lesson}.html")))
}

/// Returns the steps of each run of `lesson`, which must succeed.
fn record_steps(lesson: &str) -> Vec<Vec<String>> {
    let (output, page) = run_lesson(lesson);
    assert_success(output);
    parse_step_sentences(&page)
}

#[test]
fn every_command_of_the_tutorial_has_a_test() {
    let lessons =
        Vec::from_iter(TUTORIAL.split("--lesson ").skip(1).filter_map(|rest| rest.split(' ').next()));
    assert!(!lessons.is_empty());
    for lesson in &lessons {
        assert!(include_str!("lessons.rs").contains(&format!("(\"{lesson}\")")), "{lesson}");
    }
    assert_eq!(
        lessons.len(),
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/lessons")).unwrap().count()
    );
}

/// E has the children C and D, which share A. The queue is first in, first out, so the copies are in level order.
#[test]
fn cheney_copies_breadth_first_and_copies_a_shared_object_once() {
    let expected_steps = [
        "The program allocates A (node) in semispace 0.",
        "The program allocates B (node) in semispace 0.",
        "The program allocates C (node) in semispace 0.",
        "The program allocates D (node) in semispace 0.",
        "The program allocates E (node) in semispace 0.",
        "The program sets global tree to E.",
        "The world stops for an old collection, because the program has requested it.",
        "Scanning the roots copies E to semispace 1.",
        "Scanning E makes E black, and copies C and D to semispace 1.",
        "Scanning C makes C black, and copies A to semispace 1.",
        "Scanning D makes D black, and updates D.left from a forwarding address.",
        "Scanning A makes A black.",
        "The end of the old collection frees B.",
    ];
    assert_eq!(record_steps("cheney"), [expected_steps]);
}

/// Element 150 is at offset 8 + 8 × 150 = 1208, which is on the third card of 512 bytes. The first collection only
/// makes the array old.
#[test]
fn a_card_stays_dirty_until_its_referent_is_old() {
    let expected_steps = [
        "The program allocates B (item) in eden.",
        "The program sets A[150] to B, and the barrier dirties card 2.",
        "The world stops for a young collection, because the program has requested it.",
        "Listing the dirty cards cleans card 2.",
        "Scanning the dirty cards copies B to survivor space 1, and dirties card 2.",
        "Scanning B makes B black.",
        "The end of the young collection frees nothing.",
        "The world stops for a young collection, because the program has requested it.",
        "Listing the dirty cards cleans card 2.",
        "Scanning the dirty cards copies B to a block.",
        "Scanning B makes B black.",
        "The end of the young collection promotes B.",
    ];
    assert_eq!(record_steps("card-table")[0][7..], expected_steps);
}

/// The tree is F(C(A, B), E(D)), and G refers to B. The work list is last in, first out.
#[test]
fn the_marker_traces_depth_first_and_leaves_garbage_white() {
    let expected_steps = [
        "The program sets global tree to F.",
        "The program allocates G (node) in a block.",
        "The world stops for an initial mark, because the program has requested it.",
        "The marker's scan of the roots shades F gray.",
        "Taking F from the work list makes F black, and shades C and E gray.",
        "Taking E from the work list makes E black, and shades D gray.",
        "Taking D from the work list makes D black.",
        "Taking C from the work list makes C black, and shades A and B gray.",
        "Taking B from the work list makes B black.",
        "Taking A from the work list makes A black.",
        "The world stops for a remark, because the marker has no work left.",
        "The end of the remark frees G.",
    ];
    assert_eq!(record_steps("tricolor")[0][6..], expected_steps);
}

#[test]
fn only_the_blind_barrier_loses_the_object() {
    let list_steps = |insertion: &str, deletion: &str, remark_steps: &[&str]| {
        let steps = [
            "The world stops for an initial mark, because the program has requested it.",
            "The marker's scan of the roots shades A gray.",
            "Taking A from the work list makes A black, and shades B gray.",
            &format!("The program sets A.other to C, and the barrier {insertion}."),
            &format!("The program sets B.next to null, and the barrier {deletion}."),
            "Taking B from the work list makes B black.",
            "The world stops for a remark, because the marker has no work left.",
        ];
        Vec::from_iter(steps.iter().chain(remark_steps).map(|&step| step.to_owned()))
    };
    let failure = format!(
        "The verifier stops the program, because a live object was about to be freed: {LOST_OBJECT_ERROR}."
    );
    let scan = "Taking C from the work list makes C black.";
    let end = "The end of the remark frees nothing.";
    let card_steps = [
        "Adding the dirty cards to the work list cleans card 0.",
        "Rescanning the black objects on a card shades C gray.",
        scan,
        end,
    ];
    let expected_runs = [
        list_steps("records nothing", "records nothing", &[&failure]),
        list_steps("dirties card 0", "records nothing", &card_steps),
        list_steps("records nothing", "shades C gray", &[scan, end]),
        list_steps(
            "shades C gray",
            "shades C gray",
            &[scan, "Taking C from the work list finds nothing new.", end],
        ),
    ];
    let (output, page) = run_lesson("lost-object");
    assert_failure(output, 134, LOST_OBJECT_ERROR);
    assert_eq!(Vec::from_iter(parse_step_sentences(&page).iter().map(|steps| &steps[6..])), expected_runs);
}

/// These runs are neither recorded nor deterministic, so the imports alone fix the interleaving.
#[test]
fn the_object_is_lost_in_every_plain_run_with_a_blind_barrier() {
    let workspace = Workspace::new();
    workspace.write("lost.wat", include_str!("../lessons/lost-object.wat"));
    for options in ["--gc precise", "--gc mark-sweep", "--gc precise --tier optimized"] {
        let run_with_barrier =
            |barrier| workspace.run(&format!("run --verify {options} --barrier {barrier} lost.wat"));
        for _ in 0..10 {
            assert_failure(run_with_barrier("blind"), 134, LOST_OBJECT_ERROR);
        }
        for barrier in ["card", "satb", "hybrid"] {
            assert_success(run_with_barrier(barrier));
        }
    }
}

/// The reference to B is deleted before the marker has scanned A.
#[test]
fn a_snapshot_keeps_garbage_for_one_more_cycle() {
    let initial_mark = "The world stops for an initial mark, because the program has requested it.";
    let shade_a = "The marker's scan of the roots shades A gray.";
    let scan_a = "Taking A from the work list makes A black.";
    let remark = "The world stops for a remark, because the marker has no work left.";
    let [free_b, free_nothing] = ["The end of the remark frees B.", "The end of the remark frees nothing."];
    let second_cycle = [initial_mark, shade_a, scan_a, remark];
    let card_cycle = [
        initial_mark,
        shade_a,
        "The program sets A.next to null, and the barrier records nothing.",
        scan_a,
        remark,
    ];
    let satb_cycle = [
        initial_mark,
        shade_a,
        "The program sets A.next to null, and the barrier shades B gray.",
        scan_a,
        remark,
        "Taking B from the work list makes B black.",
    ];
    let runs = record_steps("floating-garbage");
    assert_eq!(runs[0][4..], [&card_cycle[..], &[free_b], &second_cycle, &[free_nothing]].concat());
    assert_eq!(runs[1][4..], [&satb_cycle[..], &[free_nothing], &second_cycle, &[free_b]].concat());
}

/// The list is C, B, A.
#[test]
fn a_stale_word_retains_the_list_only_under_conservative_roots() {
    let precise_steps = [
        "The world stops for a young collection, because the program has requested it.",
        "Scanning the roots finds nothing new.",
        "The end of the young collection frees A, B and C.",
    ];
    let conservative_steps = [
        "The world stops for a young collection, because the program has requested it, while the stack has stale words for C.",
        "Scanning the roots shades C gray.",
        "Scanning C makes C black, and shades B gray.",
        "Scanning B makes B black, and shades A gray.",
        "Scanning A makes A black.",
        "The end of the young collection frees nothing.",
    ];
    let runs = record_steps("stale-word");
    assert_eq!(runs[0][3..], precise_steps);
    assert_eq!(runs[1][3..], conservative_steps);
}

/// The chain is B, A, and the ring is C, D. References from roots are not counted.
#[test]
fn counting_frees_the_chain_and_trial_deletion_frees_the_ring() {
    let young_collection = "The world stops for a young collection, because the program has requested it.";
    let expected_steps = [
        "The end of the young collection promotes A, B, C and D.",
        "Counting the references of the last epoch sets the count of A to 1, C to 1 and D to 1.",
        "The program sets global chain to null.",
        "The program sets global ring to null.",
        young_collection,
        "The end of the young collection frees nothing.",
        "Reference counting sets the count of A to 0, and frees B.",
        "Reference counting frees A.",
        young_collection,
        "The end of the young collection frees nothing.",
        "The start of trial deletion sets the trial count of C to 0 and D to 0.",
        "Unlinking the remaining candidates clears the fields of C and D.",
        "Trial deletion frees C and D.",
    ];
    assert_eq!(record_steps("cycle")[0][13..], expected_steps);
}

/// Without a poll in the loop, the thread is sampled in the loop's body, and stops before the loop of the next call. The
/// process inherits this thread's single core, so the sample must be requested before the late thread gets that core.
#[test]
fn the_loop_is_blamed_for_a_late_safepoint() {
    let mut cores = rustix::thread::CpuSet::new();
    cores.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &cores).unwrap();
    let (output, page) = run_lesson("slow-loop");
    let report = assert_success(output);
    let parse_offsets = |row: &str| {
        let parse_offset = |rest: &str| u32::from_str_radix(rest.split(' ').next()?, 16).ok();
        Vec::from_iter(row.split("compute_checksum at 0x").skip(1).filter_map(parse_offset))
    };
    let mut rows = report.lines().filter(|row| row.contains("strip-mine=0")).map(parse_offsets);
    assert!(rows.any(|offsets| matches!(offsets[..], [sampled, stopped] if sampled > stopped)), "{report}");
    assert!(page.contains("compute_checksum at "));
}
