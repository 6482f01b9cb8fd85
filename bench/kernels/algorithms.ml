(* Kernels that run textbook algorithms on lists, maps, strings, closures, sequences, variants and arrays. *)

open Harness
module Char_map = Map.Make (Char)
module Int_map = Map.Make (Int)

let generate_word () = String.init (3 + next_random 7) (fun _ -> Char.chr (Char.code 'a' + next_random 13))

type trie = { is_word : bool; children : trie Char_map.t }

let empty_trie = { is_word = false; children = Char_map.empty }
let dictionary = List.init 1_200 (fun _ -> generate_word ())

let rec insert_word word index trie =
  if index = String.length word then { trie with is_word = true }
  else
    let child = Option.value (Char_map.find_opt word.[index] trie.children) ~default:empty_trie in
    { trie with children = Char_map.add word.[index] (insert_word word (index + 1) child) trie.children }

let rec count_words trie =
  Char_map.fold (fun _ child total -> total + count_words child) trie.children (Bool.to_int trie.is_word)

let complete_prefixes () =
  let trie = List.fold_left (fun trie word -> insert_word word 0 trie) empty_trie dictionary in
  let initial = Char.chr (Char.code 'a' + next_random 13) in
  Option.fold ~none:0 ~some:count_words (Char_map.find_opt initial trie.children)

let points = List.init 1_000 (fun _ -> (float (next_random 10_007), float (next_random 10_007)))

let compute_convex_hull () =
  let turns_left (ax, ay) (bx, by) (cx, cy) = ((bx -. ax) *. (cy -. ay)) -. ((by -. ay) *. (cx -. ax)) > 0. in
  let rec add_point hull point =
    match hull with
    | last :: (previous :: _ as rest) when not (turns_left previous last point) -> add_point rest point
    | _ -> point :: hull
  in
  let compare_points (ax, ay) (bx, by) = if ax = bx then Float.compare ay by else Float.compare ax bx in
  let sorted = List.sort compare_points ((-1., float (next_random 10_007)) :: points) in
  let hull = List.fold_left add_point [] sorted @ List.fold_left add_point [] (List.rev sorted) in
  List.fold_left (fun total (_, y) -> total + int_of_float y) 0 hull

let document = String.concat " " (List.init 400 (fun _ -> List.nth dictionary (next_random 41)))

let compress_lzw () =
  let codes = Hashtbl.create 512 in
  let get_code phrase = if String.length phrase = 1 then Char.code phrase.[0] else Hashtbl.find codes phrase in
  let encode_character (phrase, output) character =
    let suffix = String.make 1 character in
    let extended = phrase ^ suffix in
    if Hashtbl.mem codes extended then (extended, output)
    else begin
      Hashtbl.add codes extended (256 + Hashtbl.length codes);
      (suffix, get_code phrase :: output)
    end
  in
  let phrase, output = String.fold_left encode_character (string_of_int (next_random 10), []) document in
  List.fold_left ( + ) (get_code phrase) output

(* A matcher takes a string, a start index and a continuation that receives the end index. *)
let match_character predicate text index continuation =
  index < String.length text && predicate text.[index] && continuation (index + 1)

let match_both first second text index continuation =
  first text index (fun next_index -> second text next_index continuation)

let rec match_repeated matcher text index continuation =
  matcher text index (fun next_index -> match_repeated matcher text next_index continuation)
  || continuation index

let compile_glob pattern =
  let compile_character = function
    | '*' -> match_repeated (match_character (fun _ -> true))
    | '?' -> match_character (fun _ -> true)
    | literal -> match_character (Char.equal literal)
  in
  let match_end text index continuation = index = String.length text && continuation index in
  String.fold_right (fun character rest -> match_both (compile_character character) rest) pattern match_end

let file_names = List.init 600 (fun _ -> generate_word () ^ "_" ^ generate_word () ^ ".ml")

let match_globs () =
  let matcher = compile_glob (Printf.sprintf "*%c*_*.m?" (Char.chr (Char.code 'a' + next_random 13))) in
  List.length (List.filter (fun name -> matcher name 0 (fun _ -> true)) file_names)

let timelines = List.init 8 (fun _ -> List.sort Int.compare (List.init 700 (fun _ -> next_random 100_003)))

let merge_timelines () =
  let bucket_width = 60 + next_random 5 in
  List.map List.to_seq timelines
  |> List.fold_left (Seq.sorted_merge Int.compare) Seq.empty
  |> Seq.map (fun timestamp -> timestamp / bucket_width)
  |> Seq.fold_left (fun (previous, count) bucket -> (bucket, count + Bool.to_int (bucket <> previous))) (-1, 0)
  |> snd

type type_term = Integer | Variable of int | List_of of type_term | Arrow of type_term * type_term

exception Type_mismatch of type_term * type_term

let rec generate_type depth =
  match next_random 7 with
  | choice when depth = 0 -> if choice < 2 then Integer else Variable (next_random 31)
  | 0 -> List_of (generate_type (depth - 1))
  | _ ->
      let parameter = generate_type (depth - 1) in
      Arrow (parameter, generate_type (depth - 1))

let rec resolve_type bindings = function
  | Variable id as term -> (
      match Int_map.find_opt id bindings with Some bound -> resolve_type bindings bound | None -> term)
  | term -> term

let rec contains_variable bindings id term =
  match resolve_type bindings term with
  | Integer -> false
  | Variable other_id -> id = other_id
  | List_of element -> contains_variable bindings id element
  | Arrow (parameter, result) -> contains_variable bindings id parameter || contains_variable bindings id result

let rec unify_pair bindings left right =
  match (resolve_type bindings left, resolve_type bindings right) with
  | Integer, Integer -> bindings
  | Variable left_id, Variable right_id when left_id = right_id -> bindings
  | Variable id, term when not (contains_variable bindings id term) -> Int_map.add id term bindings
  | term, Variable id when not (contains_variable bindings id term) -> Int_map.add id term bindings
  | List_of left, List_of right -> unify_pair bindings left right
  | Arrow (left_parameter, left_result), Arrow (right_parameter, right_result) ->
      unify_pair (unify_pair bindings left_parameter right_parameter) left_result right_result
  | left, right -> raise (Type_mismatch (left, right))

let constraints = List.init 1_000 (fun _ -> (generate_type 3, generate_type 3))

let unify_types () =
  let initial_bindings = Int_map.singleton (next_random 31) Integer in
  let count_bindings (left, right) =
    try Int_map.cardinal (unify_pair initial_bindings left right) with Type_mismatch _ -> 0
  in
  List.fold_left (fun total pair -> total + count_bindings pair) 0 constraints

exception No_free_block of int

let rec allocate_block size = function
  | [] -> raise (No_free_block size)
  | (address, length) :: rest when length = size -> (address, rest)
  | (address, length) :: rest when length > size -> (address, (address + size, length - size) :: rest)
  | block :: rest ->
      let address, remaining = allocate_block size rest in
      (address, block :: remaining)

let request_sizes = List.init 500 (fun _ -> 1 + next_random 127)

let allocate_first_fit () =
  let base_address = next_random 1_000 in
  let free_list = List.init 200 (fun index -> (base_address + (index * 256), 64 + (index * 37 mod 128))) in
  let serve_request (free_list, total) size =
    match allocate_block size free_list with
    | address, remaining -> (remaining, total + address)
    | exception No_free_block requested_size -> (free_list, total - requested_size)
  in
  snd (List.fold_left serve_request (free_list, 0) request_sizes)

let equation_count = 64

(* The matrix is diagonally dominant, so elimination needs no pivoting. *)
let coefficients =
  Array.init_matrix equation_count equation_count (fun row column ->
      if row = column then 100. else float (next_random 101) /. 100.)

let solve_linear_system () =
  let rows = Array.map (fun row -> Array.append row [| float (next_random 1_000) |]) coefficients in
  for pivot = 0 to equation_count - 1 do
    for row = 0 to equation_count - 1 do
      if row <> pivot then begin
        let factor = rows.(row).(pivot) /. rows.(pivot).(pivot) in
        for column = pivot to equation_count do
          rows.(row).(column) <- rows.(row).(column) -. (factor *. rows.(pivot).(column))
        done
      end
    done
  done;
  let solution = Array.mapi (fun index row -> row.(equation_count) /. row.(index)) rows in
  int_of_float (1000. *. Array.fold_left ( +. ) 0. solution)

let () =
  measure_kernel "complete_prefixes" complete_prefixes;
  measure_kernel "compute_convex_hull" compute_convex_hull;
  measure_kernel "compress_lzw" compress_lzw;
  measure_kernel "match_globs" match_globs;
  measure_kernel "merge_timelines" merge_timelines;
  measure_kernel "unify_types" unify_types;
  measure_kernel "allocate_first_fit" allocate_first_fit;
  measure_kernel "solve_linear_system" solve_linear_system;
  print_checksum ()
