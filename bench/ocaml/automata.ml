(* Compiles random regular expressions to minimal automata, using Map and Set throughout. *)

module Ints = Set.Make (Int)
module IntMap = Map.Make (Int)
module SetMap = Map.Make (Ints)
module ListMap = Map.Make (struct
  type t = int list
  let compare = List.compare Int.compare
end)

type regex = Sym of int | Cat of regex * regex | Alt of regex * regex | Star of regex

let alphabet = [ 0; 1; 2 ]
let seed = ref 7

let random n =
  seed := ((!seed * 1664525) + 12345) land 0x3FFFFFFF;
  (!seed lsr 10) mod n

let rec generate size =
  if size <= 1 then Sym (random 3)
  else
    match random 10 with
    | 0 | 1 -> Star (generate (size - 1))
    | k ->
        let cut = 1 + random (size - 1) in
        let a = generate cut in
        let b = generate (size - cut) in
        if k < 5 then Alt (a, b) else Cat (a, b)

(* A position automaton has one state for each occurrence of a symbol, and state 0 to start. *)
type nfa = { symbols : int IntMap.t; follow : Ints.t IntMap.t; final : Ints.t }
type summary = { empty : bool; first : Ints.t; last : Ints.t }

let link sources targets nfa =
  let extend = function None -> Some targets | Some s -> Some (Ints.union s targets) in
  { nfa with follow = Ints.fold (fun p m -> IntMap.update p extend m) sources nfa.follow }

let rec positions nfa = function
  | Sym c ->
      let p = IntMap.cardinal nfa.symbols + 1 in
      let only = Ints.singleton p in
      ({ nfa with symbols = IntMap.add p c nfa.symbols }, { empty = false; first = only; last = only })
  | Star r ->
      let nfa, s = positions nfa r in
      (link s.last s.first nfa, { s with empty = true })
  | Alt (a, b) ->
      let nfa, a = positions nfa a in
      let nfa, b = positions nfa b in
      let first = Ints.union a.first b.first and last = Ints.union a.last b.last in
      (nfa, { empty = a.empty || b.empty; first; last })
  | Cat (a, b) ->
      let nfa, a = positions nfa a in
      let nfa, b = positions nfa b in
      let first = if a.empty then Ints.union a.first b.first else a.first in
      let last = if b.empty then Ints.union a.last b.last else b.last in
      (link a.last b.first nfa, { empty = a.empty && b.empty; first; last })

let to_nfa regex =
  let nfa, s = positions { symbols = IntMap.empty; follow = IntMap.empty; final = Ints.empty } regex in
  let nfa = link (Ints.singleton 0) s.first nfa in
  { nfa with final = (if s.empty then Ints.add 0 s.last else s.last) }

type dfa = { edges : int list IntMap.t; accepting : Ints.t }

let determinise nfa =
  let successors p = Option.value (IntMap.find_opt p nfa.follow) ~default:Ints.empty in
  let rec explore names count dfa = function
    | [] -> dfa
    | (id, set) :: todo ->
        let reach = Ints.fold (fun p acc -> Ints.union (successors p) acc) set Ints.empty in
        let step (names, count, todo) c =
          let next = Ints.filter (fun p -> IntMap.find p nfa.symbols = c) reach in
          match SetMap.find_opt next names with
          | Some known -> ((names, count, todo), known)
          | None -> ((SetMap.add next count names, count + 1, (count, next) :: todo), count)
        in
        let (names, count, todo), row = List.fold_left_map step (names, count, todo) alphabet in
        let accepting =
          if Ints.disjoint set nfa.final then dfa.accepting else Ints.add id dfa.accepting
        in
        explore names count { edges = IntMap.add id row dfa.edges; accepting } todo
  in
  let start = Ints.singleton 0 in
  explore (SetMap.singleton start 0) 1 { edges = IntMap.empty; accepting = Ints.empty } [ (0, start) ]

(* Splits classes of states until none splits, and counts them. *)
let minimal_size dfa =
  let rec refine classes count =
    let place state row (names, n, next) =
      let key = List.map (fun s -> IntMap.find s classes) (state :: row) in
      match ListMap.find_opt key names with
      | Some c -> (names, n, IntMap.add state c next)
      | None -> (ListMap.add key n names, n + 1, IntMap.add state n next)
    in
    let _, n, next = IntMap.fold place dfa.edges (ListMap.empty, 0, IntMap.empty) in
    if n = count then n else refine next n
  in
  refine (IntMap.mapi (fun s _ -> Bool.to_int (Ints.mem s dfa.accepting)) dfa.edges) 0

let count_words dfa length =
  let add n m s = IntMap.update s (fun k -> Some ((n + Option.value k ~default:0) land 0xFFFFFF)) m in
  let spread s n m = List.fold_left (add n) m (IntMap.find s dfa.edges) in
  let rec go k m = if k = 0 then m else go (k - 1) (IntMap.fold spread m IntMap.empty) in
  go length (IntMap.singleton 0 1)
  |> IntMap.filter (fun s _ -> Ints.mem s dfa.accepting)
  |> IntMap.bindings
  |> List.fold_left (fun total (_, n) -> total + n) 0

let rounds = 2200

let () =
  let states = ref 0 and minimal = ref 0 and words = ref 0 in
  for i = 1 to rounds do
    let dfa = determinise (to_nfa (generate (30 + (i mod 60)))) in
    states := !states + IntMap.cardinal dfa.edges;
    minimal := !minimal + minimal_size dfa;
    words := ((!words * 31) + count_words dfa 10) land 0xFFFFFFF
  done;
  Printf.printf "states %d\nminimal %d\nwords %d\n" !states !minimal !words
