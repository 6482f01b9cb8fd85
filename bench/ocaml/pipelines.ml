(* Lazy Seq and eager List pipelines over merged sensor feeds, and a few number sequences. *)

type reading = { sensor : int; time : int; value : int }
type alert = Spike of reading | Gap of int * int | Flat of int

let next state = ((state * 1664525) + 12345) land 0x3FFFFFFF
let mix h n = ((h * 31) + n) land 0xFFFFFFF
let sum = List.fold_left ( + ) 0

let feed sensor =
  let step (state, time, level) =
    let state = next state in
    let r = state lsr 10 in
    let time = time + 1 + (r mod 7) + if r mod 97 = 0 then 40 else 0 in
    let level = Int.max 0 (level + (r / 7 mod 5) - 2) in
    let value = if r mod 53 = 0 then -1 else if r mod 61 = 0 then level + 90 else level in
    Some ({ sensor; time; value }, (state, time, level))
  in
  Seq.unfold step (sensor * 7919, 0, 200)

let valid = Seq.filter (fun r -> r.value >= 0)

let rec merge_all = function
  | [] -> Seq.empty
  | [ s ] -> s
  | feeds ->
      let half = List.length feeds / 2 in
      Seq.sorted_merge
        (fun a b -> Int.compare a.time b.time)
        (merge_all (List.take half feeds))
        (merge_all (List.drop half feeds))

(* Each window lists the newest item first. *)
let windows n s = Seq.scan (fun w x -> x :: List.take (n - 1) w) [] s |> Seq.drop n

let alerts readings =
  let inspect = function
    | latest :: (previous :: _ as older) ->
        let values = List.map (fun r -> r.value) older in
        if latest.time - previous.time > 30 then Some (Gap (previous.time, latest.time))
        else if latest.value > (sum values / List.length values) + 50 then Some (Spike latest)
        else if List.for_all (( = ) latest.value) values then Some (Flat latest.time)
        else None
    | _ -> None
  in
  readings |> windows 5 |> Seq.filter_map inspect

let score = function Spike r -> r.value | Gap (a, b) -> b - a | Flat t -> t

let summarise batch =
  let even, odd = List.partition (fun r -> r.sensor mod 2 = 0) batch in
  let values = List.map (fun r -> r.value) batch |> List.sort compare in
  let sensors = List.rev_map (fun r -> r.sensor) batch |> List.sort_uniq Int.compare in
  let peak s = List.fold_left (fun m r -> if r.sensor = s then max m r.value else m) 0 batch in
  [ List.nth values (List.length values / 2); List.length even - List.length odd ]
  @ List.mapi (fun i s -> i * peak s) sensors

let rec sieve s () =
  match s () with
  | Seq.Nil -> Seq.Nil
  | Seq.Cons (p, rest) -> Seq.Cons (p, sieve (Seq.filter (fun n -> n mod p <> 0) rest))

let range a b = Seq.init (b - a + 1) (( + ) a)

let triples limit =
  let ( let* ) s f = Seq.flat_map f s in
  let* c = range 1 limit in
  let* b = range 1 c in
  let* a = range 1 b in
  if (a * a) + (b * b) = c * c then Seq.return (a, b, c) else Seq.empty

let look_and_say s =
  Seq.group Int.equal s
  |> Seq.concat_map (fun run ->
         match Seq.uncons run with
         | Some (digit, rest) -> List.to_seq [ 1 + Seq.length rest; digit ]
         | None -> Seq.empty)
  |> Seq.memoize

let rounds = 450

let () =
  range 1 rounds
  |> Seq.concat_map (fun s -> feed s |> Seq.take 12000 |> valid |> alerts)
  |> Seq.map score |> Seq.fold_left mix 0 |> Printf.printf "alerts %d\n";
  List.init 8 (fun s -> valid (feed s))
  |> merge_all
  |> Seq.take_while (fun r -> r.time < rounds * 3000)
  |> Seq.group (fun a b -> a.time / 25 = b.time / 25)
  |> Seq.map (fun batch -> summarise (List.of_seq batch))
  |> Seq.fold_left (List.fold_left mix) 0
  |> Printf.printf "batches %d\n";
  let primes = Seq.ints 2 |> sieve |> Seq.take 1500 |> Seq.memoize in
  Seq.zip primes (Seq.drop 1 primes)
  |> Seq.filter (fun (p, q) -> q - p = 2)
  |> Seq.length |> Printf.printf "twin primes %d\n";
  triples 250 |> Seq.fold_left (fun h (a, b, c) -> mix h (a + b + c)) 0 |> Printf.printf "triples %d\n";
  Seq.iterate look_and_say (Seq.return 1)
  |> Seq.take 38 |> Seq.map Seq.length |> Seq.fold_left mix 0 |> Printf.printf "look and say %d\n"
