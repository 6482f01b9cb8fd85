(* Hindley-Milner inference with mutable type variables and levels, run on random programs. *)

type ty = Con of string * ty list | Var of var ref | Generic of int
and var = Free of int * int | Link of ty

type expr =
  | Int of int
  | Name of string
  | Fun of string * expr
  | App of expr * expr
  | Let of string * expr * expr
  | Pair of expr * expr
  | If of expr * expr * expr

type error = Clash of string * string | Cycle

exception Ill_typed of error

module Env = Map.Make (String)

let int = Con ("int", [])
let bool = Con ("bool", [])
let list t = Con ("list", [ t ])
let pair a b = Con ("*", [ a; b ])
let ( @-> ) a b = Con ("->", [ a; b ])
let counter = ref 0

let fresh level =
  incr counter;
  Var (ref (Free (!counter, level)))

let rec resolve = function
  | Var ({ contents = Link t } as r) ->
      let t = resolve t in
      r := Link t;
      t
  | t -> t

let rec occurs r level t =
  match resolve t with
  | Var s when s == r -> raise (Ill_typed Cycle)
  | Var ({ contents = Free (id, l) } as s) -> if l > level then s := Free (id, level)
  | Con (_, args) -> List.iter (occurs r level) args
  | _ -> ()

let rec unify a b =
  match (resolve a, resolve b) with
  | Var r, Var s when r == s -> ()
  | Var ({ contents = Free (_, level) } as r), t | t, Var ({ contents = Free (_, level) } as r) ->
      occurs r level t;
      r := Link t
  | Con (c, xs), Con (d, ys) ->
      if c <> d then raise (Ill_typed (Clash (c, d)));
      List.iter2 unify xs ys
  | _ -> assert false

let rec generalise level t =
  match resolve t with
  | Var { contents = Free (id, l) } when l > level -> Generic id
  | Con (c, args) -> Con (c, List.map (generalise level) args)
  | t -> t

let instantiate level scheme =
  let seen = ref [] in
  let rec copy t =
    match resolve t with
    | Generic id -> (
        try List.assoc id !seen
        with Not_found ->
          let v = fresh level in
          seen := (id, v) :: !seen;
          v)
    | Con (c, args) -> Con (c, List.map copy args)
    | t -> t
  in
  copy scheme

let rec infer env level = function
  | Int _ -> int
  | Name x -> instantiate level (Env.find x env)
  | Fun (x, body) ->
      let t = fresh level in
      t @-> infer (Env.add x t env) level body
  | App (f, arg) ->
      let tf = infer env level f in
      let result = fresh level in
      unify tf (infer env level arg @-> result);
      result
  | Let (x, e, body) ->
      let scheme = generalise level (infer env (level + 1) e) in
      infer (Env.add x scheme env) level body
  | Pair (a, b) ->
      let ta = infer env level a in
      pair ta (infer env level b)
  | If (c, a, b) ->
      unify (infer env level c) bool;
      let t = infer env level a in
      unify t (infer env level b);
      t

let prelude =
  let a = Generic (-1) and b = Generic (-2) and c = Generic (-3) in
  Env.of_list
    [ ("nil", list a); ("cons", a @-> list a @-> list a); ("head", list a @-> a);
      ("map", (a @-> b) @-> list a @-> list b); ("fst", pair a b @-> a); ("snd", pair a b @-> b);
      ("fold", (a @-> b @-> a) @-> a @-> list b @-> a); ("equal", a @-> a @-> bool);
      ("compose", (b @-> c) @-> (a @-> b) @-> a @-> c); ("plus", int @-> int @-> int);
      ("const", a @-> b @-> a); ("zip", list a @-> list b @-> list (pair a b)) ]

let seed = ref 11

let random n =
  seed := ((!seed * 1664525) + 12345) land 0x3FFFFFFF;
  (!seed lsr 10) mod n

let rec generate scope depth =
  let name () = Name (List.nth scope (random (List.length scope))) in
  let sub scope = generate scope (depth - 1) in
  let binder = [| "u"; "v"; "w"; "x"; "y"; "z" |].(depth) in
  match if depth = 0 then 0 else random 12 with
  | 0 -> if random 12 = 0 then Int (random 100) else name ()
  | 1 | 2 | 3 -> Fun (binder, sub (binder :: scope))
  | 4 | 5 | 6 -> let f = name () in App (f, sub scope)
  | 7 | 8 -> let e = sub scope in Let (binder, e, sub (binder :: scope))
  | 9 | 10 -> let a = sub scope in Pair (a, sub scope)
  | _ ->
      let e = sub scope in
      If (App (App (Name "equal", Int 0), Int 1), e, e)

let rec size = function Con (_, args) -> List.fold_left (fun n t -> n + size t) 1 args | _ -> 1
let rounds = 6000

let () =
  let accepted = ref 0 and clashes = ref 0 and cycles = ref 0 and sizes = ref 0 in
  for _ = 1 to rounds do
    let env = ref prelude and scope = ref (List.map fst (Env.bindings prelude)) in
    for i = 1 to 60 do
      match generalise 0 (infer !env 1 (generate !scope 5)) with
      | scheme ->
          let n = size scheme in
          incr accepted;
          sizes := ((!sizes * 31) + n) land 0xFFFFFFF;
          if n < 40 then begin
            let name = "def" ^ string_of_int i in
            env := Env.add name scheme !env;
            scope := name :: !scope
          end
      | exception Ill_typed (Clash _) -> incr clashes
      | exception Ill_typed Cycle -> incr cycles
    done
  done;
  Printf.printf "accepted %d\nclashes %d, cycles %d\nsizes %d\n" !accepted !clashes !cycles !sizes
