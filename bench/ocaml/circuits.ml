(* An event-driven logic simulator: gates are objects, and a functor builds the simulator over
   either of two priority queues, chosen as a first-class module. *)

module type ORDERED = sig
  type t
  val compare : t -> t -> int
end

module type QUEUE = functor (E : ORDERED) -> sig
  type t
  val empty : t
  val add : E.t -> t -> t
  val pop : t -> (E.t * t) option
end

module Leftist (E : ORDERED) = struct
  type t = Leaf | Node of int * E.t * t * t

  let empty = Leaf
  let rank = function Leaf -> 0 | Node (r, _, _, _) -> r
  let node x a b = if rank a >= rank b then Node (rank b + 1, x, a, b) else Node (rank a + 1, x, b, a)

  let rec merge a b =
    match (a, b) with
    | Leaf, t | t, Leaf -> t
    | Node (_, x, l, r), Node (_, y, _, _) when E.compare x y <= 0 -> node x l (merge r b)
    | _, Node (_, y, l, r) -> node y l (merge a r)

  let add x t = merge (Node (1, x, Leaf, Leaf)) t
  let pop = function Leaf -> None | Node (_, x, l, r) -> Some (x, merge l r)
end

module Pairing (E : ORDERED) = struct
  type t = Empty | Tree of E.t * t list

  let empty = Empty

  let meld a b =
    match (a, b) with
    | Empty, t | t, Empty -> t
    | Tree (x, xs), Tree (y, ys) -> if E.compare x y <= 0 then Tree (x, b :: xs) else Tree (y, a :: ys)

  let rec pairs = function [] -> Empty | [ t ] -> t | a :: b :: rest -> meld (meld a b) (pairs rest)
  let add x t = meld (Tree (x, [])) t
  let pop = function Empty -> None | Tree (x, children) -> Some (x, pairs children)
end

class type listener = object
  method notify : unit
end

class wire = object
  val mutable level = false
  val mutable listeners : listener list = []
  method level = level
  method attach l = listeners <- l :: listeners
  method set v =
    if v <> level then begin
      level <- v;
      List.iter (fun l -> l#notify) listeners
    end
end

module Simulator (Queue : QUEUE) = struct
  type event = { time : int; serial : int; target : wire; value : bool }

  module Agenda = Queue (struct
    type t = event
    let compare a b = if a.time <> b.time then compare a.time b.time else compare a.serial b.serial
  end)

  let agenda = ref Agenda.empty
  let now = ref 0
  let events = ref 0

  let schedule delay target value =
    incr events;
    agenda := Agenda.add { time = !now + delay; serial = !events; target; value } !agenda

  let rec settle () =
    match Agenda.pop !agenda with
    | None -> ()
    | Some (e, rest) ->
        agenda := rest;
        now := e.time;
        e.target#set e.value;
        settle ()

  class virtual gate (inputs : wire list) = object (self)
    val output = new wire
    method output = output
    method delay = 2
    method virtual compute : bool
    method notify = schedule self#delay output self#compute
    initializer List.iter (fun w -> w#attach (self :> listener)) inputs
  end

  class and_gate inputs = object
    inherit gate inputs
    method compute = List.for_all (fun w -> w#level) inputs
  end

  class or_gate inputs = object
    inherit gate inputs
    method compute = List.exists (fun w -> w#level) inputs
  end

  class xor_gate a b = object
    inherit gate [ a; b ] as super
    method! delay = super#delay + 1
    method compute = a#level <> b#level
  end

  let ( &: ) a b = (new and_gate [ a; b ])#output
  let ( |: ) a b = (new or_gate [ a; b ])#output
  let ( ^: ) a b = (new xor_gate a b)#output

  let adder xs ys =
    let bit carry (a, b) =
      let half = a ^: b in
      ((a &: b) |: (half &: carry), half ^: carry)
    in
    let carry, sum = List.fold_left_map bit (new wire) (List.combine xs ys) in
    sum @ [ carry ]

  let multiplier xs ys =
    let row acc y =
      match adder acc (List.map (fun x -> x &: y) xs) with
      | low :: high -> (high, low)
      | [] -> assert false
    in
    let high, low = List.fold_left_map row (List.map (fun _ -> new wire) xs) ys in
    low @ high

  let drive bus n = List.iteri (fun i w -> schedule 1 w ((n lsr i) land 1 = 1)) bus
  let read bus = List.fold_right (fun w n -> (2 * n) + Bool.to_int w#level) bus 0
end

let rounds = 230

let exercise name (module Q : QUEUE) =
  let module S = Simulator (Q) in
  let bus () = List.init 10 (fun _ -> new wire) in
  let xs = bus () and ys = bus () in
  let product = S.multiplier xs ys in
  let h = ref 0 in
  for i = 1 to rounds do
    let a = i * 7919 mod 1021 and b = i * 613 mod 1019 in
    S.drive xs a;
    S.drive ys b;
    S.settle ();
    assert (S.read product = a * b);
    h := ((!h * 31) + S.read product) land 0xFFFFFFF
  done;
  Printf.printf "%s: %d events, time %d, digest %d\n" name !S.events !S.now !h

let () =
  exercise "leftist" (module Leftist);
  exercise "pairing" (module Pairing)
