(* Kernels that use variants, closures, objects, first-class modules and exceptions. *)

open Harness

type term = Number of int | Variable | Add of term * term | Multiply of term * term

let rec generate_term depth =
  if depth = 0 then if next_random 3 = 0 then Variable else Number (next_random 5)
  else
    let left = generate_term (depth - 1) in
    let right = generate_term (depth - 1) in
    if next_random 3 = 0 then Multiply (left, right) else Add (left, right)

let rec evaluate_term argument = function
  | Number value -> value
  | Variable -> argument
  | Add (left, right) -> evaluate_term argument left + evaluate_term argument right
  | Multiply (left, right) -> evaluate_term argument left * evaluate_term argument right

let build_sum left right =
  match (left, right) with
  | Number 0, term | term, Number 0 -> term
  | Number a, Number b -> Number (a + b)
  | _ -> Add (left, right)

let build_product left right =
  match (left, right) with
  | Number 0, _ | _, Number 0 -> Number 0
  | Number 1, term | term, Number 1 -> term
  | _ -> Multiply (left, right)

let rec compute_derivative = function
  | Number _ -> Number 0
  | Variable -> Number 1
  | Add (left, right) -> build_sum (compute_derivative left) (compute_derivative right)
  | Multiply (left, right) ->
      build_sum (build_product (compute_derivative left) right) (build_product left (compute_derivative right))

let terms = List.init 80 (fun _ -> generate_term 6)

let differentiate_terms () =
  List.fold_left (fun total term -> total + evaluate_term (next_random 100) (compute_derivative term)) 0 terms

let rec compile_term = function
  | Number value -> fun _ -> value
  | Variable -> Fun.id
  | Add (left, right) ->
      let left = compile_term left and right = compile_term right in
      fun argument -> left argument + right argument
  | Multiply (left, right) ->
      let left = compile_term left and right = compile_term right in
      fun argument -> left argument * right argument

let compiled_terms = List.map compile_term terms

let call_compiled_terms () =
  let arguments = List.init 10 (fun _ -> next_random 100) in
  let add_results total compiled =
    List.fold_left (fun total argument -> total + compiled argument) total arguments
  in
  List.fold_left add_results 0 compiled_terms

type 'a heap = Empty | Node of 'a * 'a heap list

let merge_heaps first second =
  match (first, second) with
  | Empty, heap | heap, Empty -> heap
  | Node (a, a_children), Node (b, b_children) ->
      if a <= b then Node (a, second :: a_children) else Node (b, first :: b_children)

let rec merge_pairs = function
  | [] -> Empty
  | [ heap ] -> heap
  | first :: second :: rest -> merge_heaps (merge_heaps first second) (merge_pairs rest)

let drain_pairing_heap () =
  let rec hash_in_order hash = function
    | Empty -> hash
    | Node (minimum, children) -> hash_in_order ((hash * 31) + minimum) (merge_pairs children)
  in
  let singletons = List.init 1_200 (fun _ -> Node (next_random 100_003, [])) in
  hash_in_order 0 (List.fold_left merge_heaps Empty singletons)

type token = Integer of int | Identifier of string | Operator of char

let sources =
  let generate_product _ = Printf.sprintf "(width * %d)" (next_random 997) in
  Array.init 7 (fun _ -> String.concat " + " (List.init 2_400 generate_product))

let tokenize_source () =
  let source = sources.(next_random (Array.length sources)) in
  let rec skip_while predicate offset =
    if offset < String.length source && predicate source.[offset] then skip_while predicate (offset + 1)
    else offset
  in
  let rec scan_tokens tokens offset =
    let scan_run predicate build_token =
      let end_offset = skip_while predicate offset in
      scan_tokens (build_token (String.sub source offset (end_offset - offset)) :: tokens) end_offset
    in
    if offset = String.length source then List.rev tokens
    else
      match source.[offset] with
      | ' ' -> scan_tokens tokens (offset + 1)
      | '0' .. '9' -> scan_run Char.Ascii.is_digit (fun text -> Integer (int_of_string text))
      | 'a' .. 'z' -> scan_run Char.Ascii.is_letter (fun text -> Identifier text)
      | character -> scan_tokens (Operator character :: tokens) (offset + 1)
  in
  let hash_token = function
    | Integer value -> value
    | Identifier name -> String.length name
    | Operator character -> Char.code character
  in
  List.fold_left (fun hash token -> (hash * 31) + hash_token token) 0 (scan_tokens [] 0)

let transfers = List.init 20_000 (fun _ -> next_random 2_003 - 100)

let bind_results () =
  let ( let* ) = Result.bind in
  let limit = 1_800 + next_random 20 in
  let check_positive amount = if amount > 0 then Ok amount else Error `Not_positive in
  let check_limit amount = if amount <= limit then Ok amount else Error (`Over_limit (amount - limit)) in
  let compute_fee amount =
    let* amount = check_positive amount in
    let* amount = check_limit amount in
    Ok (5 + (amount / 50))
  in
  let add_fee total amount =
    match compute_fee amount with
    | Ok fee -> total + fee
    | Error `Not_positive -> total
    | Error (`Over_limit excess) -> total - excess
  in
  List.fold_left add_fee 0 transfers

exception Found of int

let shelves = Array.init 1_200 (fun _ -> Array.init 40 (fun _ -> next_random 53))

let exit_searches_early () =
  let find_index item shelf =
    try
      Array.iteri (fun index candidate -> if candidate = item then raise (Found index)) shelf;
      -1
    with Found index -> index
  in
  Array.fold_left (fun total shelf -> total + find_index (next_random 53) shelf) 0 shelves

class virtual account (initial_balance : int) =
  object (self)
    val mutable balance = initial_balance
    method balance = balance
    method virtual compute_fee : int -> int
    method deposit amount = balance <- balance + amount - self#compute_fee amount
  end

class basic_account balance = object inherit account balance method compute_fee _ = 2 end
class business_account balance = object inherit account balance method compute_fee amount = amount / 100 end

let call_methods () =
  let open_account _ =
    if next_random 3 = 0 then (new business_account 1000 :> account) else (new basic_account 10 :> account)
  in
  let accounts = List.init 100 open_account in
  for amount = 1 to 150 do
    List.iter (fun account -> account#deposit amount) accounts
  done;
  List.fold_left (fun total account -> total + account#balance) 0 accounts

module type Aggregate = sig
  type t

  val empty : t
  val add_sample : t -> int -> t
  val get_result : t -> int
end

module Maximum = struct
  type t = int option

  let empty = None
  let add_sample maximum sample = Some (Option.fold maximum ~none:sample ~some:(Int.max sample))
  let get_result = Option.value ~default:0
end

module Mean = struct
  type t = { sum : int; count : int }

  let empty = { sum = 0; count = 0 }
  let add_sample { sum; count } sample = { sum = sum + sample; count = count + 1 }
  let get_result { sum; count } = sum / count
end

let aggregates : (module Aggregate) list = [ (module Maximum); (module Mean) ]

let aggregate_transfers () =
  let samples = next_random 100_003 :: transfers in
  let compute_aggregate (module A : Aggregate) = A.get_result (List.fold_left A.add_sample A.empty samples) in
  List.fold_left ( + ) 0 (List.map compute_aggregate aggregates)

let () =
  measure_kernel "differentiate_terms" differentiate_terms;
  measure_kernel "call_compiled_terms" call_compiled_terms;
  measure_kernel "drain_pairing_heap" drain_pairing_heap;
  measure_kernel "tokenize_source" tokenize_source;
  measure_kernel "bind_results" bind_results;
  measure_kernel "exit_searches_early" exit_searches_early;
  measure_kernel "call_methods" call_methods;
  measure_kernel "aggregate_transfers" aggregate_transfers;
  print_checksum ()
