(* Three backtracking searches that fail or finish by raising: satisfiability, Latin squares
   and the numbers game. *)

exception Conflict

let seed = ref 29

let random n =
  seed := ((!seed * 1664525) + 12345) land 0x3FFFFFFF;
  (!seed lsr 10) mod n

let nodes = ref 0

module Sat = struct
  let assume (lit : int) clauses =
    let shrink clause =
      if List.exists (Int.equal lit) clause then None
      else match List.filter (fun l -> l <> -lit) clause with [] -> raise Conflict | c -> Some c
    in
    List.filter_map shrink clauses

  let shortest = List.fold_left (fun a b -> if List.compare_lengths b a < 0 then b else a)

  let rec solve model = function
    | [] -> model
    | first :: rest as clauses -> (
        incr nodes;
        let branch lit = solve (lit :: model) (assume lit clauses) in
        match shortest first rest with
        | [] -> raise Conflict
        | [ lit ] -> branch lit
        | lit :: _ -> ( try branch lit with Conflict -> branch (-lit)))

  let run () =
    let literal _ = let v = 1 + random 36 in if random 2 = 0 then v else -v in
    let clauses = List.init 152 (fun _ -> List.init 3 literal) in
    List.fold_left ( + ) 1000 (solve [] clauses)
end

module Latin = struct
  let n = 7

  let check grid row col (v : int) =
    for k = 0 to n - 1 do
      if grid.(row).(k) = v || grid.(k).(col) = v then raise Conflict
    done

  let rec fill grid cell =
    if cell < n * n then
      let row = cell / n and col = cell mod n in
      let rec attempt v =
        if v > n then raise Conflict;
        incr nodes;
        try
          check grid row col v;
          grid.(row).(col) <- v;
          fill grid (cell + 1)
        with Conflict ->
          grid.(row).(col) <- 0;
          attempt (v + 1)
      in
      if grid.(row).(col) > 0 then fill grid (cell + 1) else attempt 1

  let run () =
    let grid = Array.make_matrix n n 0 in
    for _ = 1 to 24 do
      let cell = random (n * n) in
      let v = 1 + random n in
      match check grid (cell / n) (cell mod n) v with
      | () -> grid.(cell / n).(cell mod n) <- v
      | exception Conflict -> ()
    done;
    fill grid 0;
    Array.fold_left (Array.fold_left (fun h v -> ((h * 7) + v) land 0xFFFFF)) 0 grid
end

module Numbers = struct
  type expr = Tile of int | Apply of char * expr * expr

  exception Found of expr

  let rec choose skipped items f =
    match items with
    | [] -> ()
    | x :: rest ->
        f x skipped rest;
        choose (x :: skipped) rest f

  let rec explore target pool =
    choose [] pool @@ fun p before after ->
    choose before after @@ fun q skipped rest ->
    let (a, ea), (b, eb) = if fst p >= fst q then (p, q) else (q, p) in
    let others = List.rev_append skipped rest in
    let step op v =
      incr nodes;
      let e = Apply (op, ea, eb) in
      if v = target then raise (Found e);
      explore target ((v, e) :: others)
    in
    step '+' (a + b);
    if a > b then step '-' (a - b);
    if b > 1 then step '*' (a * b);
    if b > 1 && a mod b = 0 then step '/' (a / b)

  let rec weight = function Tile n -> n | Apply (op, a, b) -> Char.code op + weight a + (2 * weight b)

  let run () =
    let tile i = let v = if i = 0 then 25 * (1 + random 4) else 1 + random 10 in (v, Tile v) in
    let tiles = List.init 5 tile in
    match explore (100 + random 900) tiles with () -> raise Conflict | exception Found e -> weight e
end

let rounds = 340

let report name count run =
  let solved = ref 0 and h = ref 0 in
  nodes := 0;
  for _ = 1 to count do
    try
      h := ((!h * 31) + run ()) land 0xFFFFFFF;
      incr solved
    with Conflict -> ()
  done;
  Printf.printf "%s: %d of %d solved, %d nodes, digest %d\n" name !solved count !nodes !h

let () =
  report "sat" (2 * rounds) Sat.run;
  report "latin" rounds Latin.run;
  report "numbers" (5 * rounds) Numbers.run
