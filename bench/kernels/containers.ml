(* Kernels that use the standard library's lists, maps, sets, hash tables, sequences and strings. *)

open Harness
module Int_map = Map.Make (Int)
module String_set = Set.Make (String)

type employee = { id : int; department : int; salary : int }

let employees =
  List.init 25_000 (fun id -> { id; department = next_random 101; salary = 30_000 + next_random 50_021 })

let sum_bonuses () =
  let threshold = 40_000 + next_random 500 in
  employees
  |> List.filter (fun employee -> employee.salary > threshold)
  |> List.map (fun employee -> employee.salary / 20)
  |> List.fold_left ( + ) 0

let sort_pairs () =
  let pairs = List.init 600 (fun index -> (next_random 101, index)) in
  snd (List.nth (List.sort compare pairs) (next_random 600))

let new_employees = List.take 2_500 employees

let sum_payroll_by_department () =
  let raise_amount = next_random 1000 in
  let add_salary totals { department; salary; _ } =
    Int_map.update department (fun total -> Some (Option.value total ~default:0 + salary + raise_amount)) totals
  in
  let totals = List.fold_left add_salary Int_map.empty new_employees in
  Int_map.fold (fun _ total maximum -> max total maximum) totals 0

let vocabulary =
  Array.init 601 (fun _ -> String.init (3 + next_random 7) (fun _ -> Char.chr (Char.code 'a' + next_random 26)))

let pick_word () = vocabulary.(next_random (Array.length vocabulary))

let intersect_tags () =
  let generate_tags () = String_set.of_list (List.init 800 (fun _ -> pick_word ())) in
  let first = generate_tags () in
  let second = generate_tags () in
  String_set.cardinal (String_set.inter first second)

let count_hashed_words () =
  let counts = Hashtbl.create 16 in
  for _ = 1 to 2_500 do
    let word = pick_word () in
    Hashtbl.replace counts word (1 + Option.value (Hashtbl.find_opt counts word) ~default:0)
  done;
  Hashtbl.fold (fun word count total -> total + (String.length word * count)) counts 0

let sum_sequence () =
  Seq.ints (next_random 1000)
  |> Seq.filter (fun number -> number mod 3 <> 0)
  |> Seq.flat_map (fun number -> List.to_seq [ number; number / 2 ])
  |> Seq.take 15_000
  |> Seq.fold_left ( + ) 0

let settings = List.init 2_500 (fun _ -> Printf.sprintf " %s = %d " (pick_word ()) (next_random 100_003))

let parse_settings () =
  let excluded_key = pick_word () in
  let parse_value line =
    match List.map String.trim (String.split_on_char '=' line) with
    | [ key; value ] when key <> excluded_key -> int_of_string_opt value
    | _ -> None
  in
  List.fold_left ( + ) 0 (List.filter_map parse_value settings)

let format_log () =
  let buffer = Buffer.create 256 in
  for line_number = 1 to 1_500 do
    let user = pick_word () in
    Printf.bprintf buffer "%4d user=%s bytes=%d\n" line_number user (next_random 100_003)
  done;
  Buffer.length buffer + Char.code (Buffer.nth buffer (next_random (Buffer.length buffer)))

let () =
  measure_kernel "sum_bonuses" sum_bonuses;
  measure_kernel "sort_pairs" sort_pairs;
  measure_kernel "sum_payroll_by_department" sum_payroll_by_department;
  measure_kernel "intersect_tags" intersect_tags;
  measure_kernel "count_hashed_words" count_hashed_words;
  measure_kernel "sum_sequence" sum_sequence;
  measure_kernel "parse_settings" parse_settings;
  measure_kernel "format_log" format_log;
  print_checksum ()
