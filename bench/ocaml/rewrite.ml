(* First-order term rewriting: Peano arithmetic, sorting, and normal forms in a free group. *)

type term = Var of string | Fn of string * term list
type rule = { lhs : term; rhs : term }

(* Reads prefix notation; a capital letter starts a variable. *)
let arity = function
  | "0" | "nil" | "true" | "false" | "e" | "a" | "b" | "c" -> 0
  | "s" | "fact" | "fib" | "sort" | "inv" -> 1
  | "place" -> 4
  | _ -> 2

let rec read = function
  | [] -> failwith "term expected"
  | word :: rest when word.[0] >= 'A' && word.[0] <= 'Z' -> (rest, Var word)
  | word :: rest ->
      let rest, args = List.fold_left_map (fun r () -> read r) rest (List.init (arity word) ignore) in
      (rest, Fn (word, args))

let rule text =
  match read (String.split_on_char ' ' text) with
  | "=" :: rest, lhs -> { lhs; rhs = snd (read rest) }
  | _ -> failwith ("bad rule: " ^ text)

let system texts =
  let table = Hashtbl.create 16 in
  let enter r = match r.lhs with Fn (f, _) -> Hashtbl.add table f r | Var _ -> assert false in
  List.iter enter (List.rev_map rule texts);
  table

let arithmetic =
  system
    [ "+ 0 Y = Y"; "+ s X Y = s + X Y"; "* 0 Y = 0"; "* s X Y = + Y * X Y";
      "fact 0 = s 0"; "fact s X = * s X fact X";
      "fib 0 = 0"; "fib s 0 = s 0"; "fib s s X = + fib X fib s X";
      "le 0 Y = true"; "le s X 0 = false"; "le s X s Y = le X Y";
      "sort nil = nil"; "sort cons X L = insert X sort L";
      "insert X nil = cons X nil"; "insert X cons Y L = place le X Y X Y L";
      "place true X Y L = cons X cons Y L"; "place false X Y L = cons Y insert X L" ]

let group =
  system
    [ ". e X = X"; ". X e = X"; ". inv X X = e"; ". X inv X = e"; ". . X Y Z = . X . Y Z";
      ". inv X . X Y = Y"; ". X . inv X Y = Y";
      "inv e = e"; "inv inv X = X"; "inv . X Y = . inv Y inv X" ]

let rec matches subst pattern term =
  match (pattern, term) with
  | Var x, _ -> (
      match List.assoc_opt x subst with
      | None -> Some ((x, term) :: subst)
      | Some bound -> if bound = term then Some subst else None)
  | Fn (f, ps), Fn (g, ts) when String.equal f g -> matches_all subst ps ts
  | _ -> None

and matches_all subst ps ts =
  match (ps, ts) with
  | [], [] -> Some subst
  | p :: ps, t :: ts -> Option.bind (matches subst p t) (fun subst -> matches_all subst ps ts)
  | _ -> None

let steps = ref 0

(* Innermost strategy: everything in the substitution is already normal. *)
let rec normalise rules subst = function
  | Var x -> List.assoc x subst
  | Fn (f, args) -> (
      let term = Fn (f, List.map (normalise rules subst) args) in
      let attempt r = Option.map (fun s -> (s, r.rhs)) (matches [] r.lhs term) in
      match List.find_map attempt (Hashtbl.find_all rules f) with
      | None -> term
      | Some (subst, rhs) ->
          incr steps;
          normalise rules subst rhs)

let seed = ref 3

let random n =
  seed := ((!seed * 1664525) + 12345) land 0x3FFFFFFF;
  (!seed lsr 10) mod n

let rec numeral n = if n = 0 then Fn ("0", []) else Fn ("s", [ numeral (n - 1) ])

let rec numerals n =
  if n = 0 then Fn ("nil", [])
  else
    let head = numeral (random 16) in
    Fn ("cons", [ head; numerals (n - 1) ])

let rec word depth =
  if depth = 0 then Fn ([| "a"; "b"; "c"; "e" |].(random 4), [])
  else if random 4 = 0 then Fn ("inv", [ word (depth - 1) ])
  else
    let left = word (depth - 1) in
    Fn (".", [ left; word (depth - 1) ])

let rec digest h = function
  | Var _ -> h
  | Fn (f, args) -> List.fold_left digest (((h * 31) + Char.code f.[0]) land 0xFFFFFFF) args

let rounds = 550

let report name rules make =
  let h = ref 0 in
  steps := 0;
  for i = 1 to rounds do
    h := digest !h (normalise rules [] (make i))
  done;
  Printf.printf "%s: %d steps, digest %d\n" name !steps !h

let () =
  report "factorial" arithmetic (fun i -> Fn ("fact", [ numeral (4 + (i mod 3)) ]));
  report "fibonacci" arithmetic (fun i -> Fn ("fib", [ numeral (11 + (i mod 5)) ]));
  report "sort" arithmetic (fun _ -> Fn ("sort", [ numerals 40 ]));
  report "group" group (fun _ -> word 9)
