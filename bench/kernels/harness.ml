(* The measuring harness, which is linked into every OCaml program in this directory. It has the same output
   format and the same requirements for kernels as harness.kt. *)

let call_count = 300
let checksum = ref 0
let random_state = ref 12345l

(* Returns a pseudorandom number from 0 to [bound - 1]. The sequence is the same on every engine. *)
let next_random bound =
  random_state := Int32.add (Int32.mul !random_state 1103515245l) 12345l;
  Int32.to_int (Int32.shift_right_logical !random_state 8) mod bound

let measure_kernel name kernel =
  let best_seconds = ref infinity in
  for _ = 1 to call_count do
    let start = Sys.time () in
    let result = Sys.opaque_identity kernel () in
    best_seconds := Float.min !best_seconds (Sys.time () -. start);
    checksum := (!checksum * 31) + result
  done;
  Printf.printf "%s %.0f\n" name (!best_seconds *. 1e6)

let print_checksum () = Printf.printf "checksum %d\n" !checksum
