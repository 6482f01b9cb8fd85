(* Kernels that loop over integers, floats, arrays, matrices and bits. *)

open Harness

let rec compute_gcd a b = if b = 0 then a else compute_gcd b (a mod b)

let count_coprimes () =
  let modulus = 1_000_000 + next_random 1000 in
  let count = ref 0 in
  for number = 1 to 8_000 do
    if compute_gcd modulus number = 1 then incr count
  done;
  !count

let count_queen_placements () =
  let all_columns = (1 lsl 12) - 1 in
  let rec count_solutions columns left_diagonals right_diagonals =
    let rec try_columns candidates =
      if candidates = 0 then 0
      else
        let bit = candidates land -candidates in
        count_solutions (columns lor bit) ((left_diagonals lor bit) lsl 1) ((right_diagonals lor bit) lsr 1)
        + try_columns (candidates lxor bit)
    in
    if columns = all_columns then 1
    else try_columns (all_columns land lnot (columns lor left_diagonals lor right_diagonals))
  in
  (* The first queen is in one of the two central columns, which have the same cost by symmetry. *)
  let first_bit = 1 lsl (5 + next_random 2) in
  first_bit + count_solutions first_bit (first_bit lsl 1) (first_bit lsr 1)

let message = Bytes.init 200_000 (fun _ -> Char.chr (next_random 251))

let compute_fnv_hash () =
  Bytes.set_uint8 message 0 (next_random 251);
  let hash = ref 0xcbf29ce484222325L in
  for index = 0 to Bytes.length message - 1 do
    hash := Int64.mul (Int64.logxor !hash (Int64.of_int (Bytes.get_uint8 message index))) 0x100000001b3L
  done;
  Int64.to_int (Int64.shift_right_logical !hash 40)

let city_count = 40
let road_lengths = Array.init_matrix city_count city_count (fun _ _ -> 1 + next_random 997)

let find_shortest_paths () =
  let distances = Array.map Array.copy road_lengths in
  distances.(0).(next_random city_count) <- 1;
  for via = 0 to city_count - 1 do
    for source = 0 to city_count - 1 do
      for target = 0 to city_count - 1 do
        let distance = distances.(source).(via) + distances.(via).(target) in
        if distance < distances.(source).(target) then distances.(source).(target) <- distance
      done
    done
  done;
  Array.fold_left (Array.fold_left ( + )) 0 distances

let diffuse_heat () =
  let size = 48 in
  let plate = Array.make_matrix size size 0. in
  Array.fill plate.(0) 0 size (float_of_int (100 + next_random 100));
  for _ = 1 to 20 do
    for row = 1 to size - 2 do
      for column = 1 to size - 2 do
        let vertical = plate.(row - 1).(column) +. plate.(row + 1).(column) in
        let horizontal = plate.(row).(column - 1) +. plate.(row).(column + 1) in
        plate.(row).(column) <- (vertical +. horizontal) /. 4.
      done
    done
  done;
  int_of_float (Array.fold_left (Array.fold_left ( +. )) 0. plate)

let compute_integral integrand lower upper step_count =
  let step = (upper -. lower) /. float_of_int step_count in
  let sum = ref 0. in
  for index = 0 to step_count - 1 do
    sum := !sum +. integrand (lower +. ((float_of_int index +. 0.5) *. step))
  done;
  !sum *. step

let integrate_curves () =
  let radius = float_of_int (10 + next_random 100) in
  let curves = [ (fun x -> sqrt ((radius *. radius) -. (x *. x))); (fun x -> radius /. (1. +. (x *. x))) ] in
  int_of_float (List.fold_left (fun total curve -> total +. compute_integral curve 0. radius 50_000) 0. curves)

let iterate_mandelbrot () =
  let rec count_iterations point z count =
    if count = 40 || Complex.norm2 z > 4. then count
    else count_iterations point (Complex.add (Complex.mul z z) point) (count + 1)
  in
  let shift = float_of_int (next_random 100) /. 10_000. in
  let total = ref 0 in
  for row = 0 to 39 do
    for column = 0 to 39 do
      let re = (float_of_int column /. 16.) -. 2. +. shift in
      let im = (float_of_int row /. 16.) -. 1.25 in
      total := !total + count_iterations { Complex.re; im } Complex.zero 0
    done
  done;
  !total

let count_components () =
  let node_count = 6_007 in
  let parents = Array.init node_count Fun.id in
  let rec find_root node =
    if parents.(node) <> node then parents.(node) <- find_root parents.(node);
    parents.(node)
  in
  let component_count = ref node_count in
  for _ = 1 to 5_000 do
    let first = find_root (next_random node_count) in
    let second = find_root (next_random node_count) in
    if first <> second then begin
      parents.(first) <- second;
      decr component_count
    end
  done;
  !component_count

let () =
  measure_kernel "count_coprimes" count_coprimes;
  measure_kernel "count_queen_placements" count_queen_placements;
  measure_kernel "compute_fnv_hash" compute_fnv_hash;
  measure_kernel "find_shortest_paths" find_shortest_paths;
  measure_kernel "diffuse_heat" diffuse_heat;
  measure_kernel "integrate_curves" integrate_curves;
  measure_kernel "iterate_mandelbrot" iterate_mandelbrot;
  measure_kernel "count_components" count_components;
  print_checksum ()
