(* Writes an access log, parses it back, groups it into visits and formats a report. *)

type hit = {
  client : string;
  time : int;
  verb : string;
  path : string;
  query : (string * string) list;
  status : int;
  bytes : int;
}

type page = { mutable hits : int; mutable errors : int; mutable volume : int }

let seed = ref 19

let random n =
  seed := ((!seed * 1664525) + 12345) land 0x3FFFFFFF;
  (!seed lsr 10) mod n

let pick a = a.(random (Array.length a))
let sections = [| "Shop"; "blog"; "docs"; "API"; "account"; "search"; "static" |]
let leaves = [| "view"; "edit"; "comments"; "index.html"; "History" |]
let terms = [| "red shoes"; "tea & cake"; "50% off"; "maps"; "a=b"; "winter coat" |]

let escape buf =
  String.iter (function
    | ('a' .. 'z' | '0' .. '9') as c -> Buffer.add_char buf c
    | c -> Printf.bprintf buf "%%%02X" (Char.code c))

let unescape s =
  let buf = Buffer.create (String.length s) in
  let rec go i =
    if i >= String.length s then Buffer.contents buf
    else if s.[i] = '%' then (
      Buffer.add_char buf (Char.chr (int_of_string ("0x" ^ String.sub s (i + 1) 2)));
      go (i + 3))
    else (
      Buffer.add_char buf s.[i];
      go (i + 1))
  in
  go 0

let write_log lines =
  let buf = Buffer.create 4096 in
  for i = 0 to lines - 1 do
    let t = i * 86400 / lines and host = random 900 in
    Printf.bprintf buf "10.0.%d.%d %02d:%02d:%02d " (host / 250) (host mod 250) (t / 3600)
      (t / 60 mod 60) (t mod 60);
    Buffer.add_string buf (if random 6 = 0 then "POST /" else "GET /");
    Buffer.add_string buf (pick sections);
    Printf.bprintf buf "/%d/" (random 5000);
    Buffer.add_string buf (pick leaves);
    if random 3 = 0 then begin
      Buffer.add_string buf "?q=";
      escape buf (pick terms);
      Printf.bprintf buf "&page=%d" (random 9)
    end;
    let status = pick [| 200; 200; 200; 200; 200; 304; 404; 500 |] in
    Printf.bprintf buf " %d %d\n" status (random 30000)
  done;
  Buffer.contents buf

let cut c s =
  match String.index_opt s c with
  | Some i -> (String.sub s 0 i, String.sub s (i + 1) (String.length s - i - 1))
  | None -> (s, "")

let parse line =
  match String.split_on_char ' ' line with
  | [ client; clock; verb; url; status; bytes ] ->
      let path, rest = cut '?' url in
      let binding s = let k, v = cut '=' s in (k, unescape v) in
      let query = if rest = "" then [] else List.map binding (String.split_on_char '&' rest) in
      let time = List.fold_left (fun t s -> (t * 60) + int_of_string s) 0 (String.split_on_char ':' clock) in
      Some { client; time; verb; path; query; status = int_of_string status; bytes = int_of_string bytes }
  | _ -> None

let route path =
  let is_number s = s <> "" && String.for_all (fun c -> c >= '0' && c <= '9') s in
  String.split_on_char '/' path
  |> List.map (fun s -> if is_number s then ":id" else String.lowercase_ascii s)
  |> String.concat "/"

let sorted table = List.sort compare (List.of_seq (Hashtbl.to_seq table))

let report hits =
  let pages = Hashtbl.create 16 and last_seen = Hashtbl.create 16 and searches = Hashtbl.create 16 in
  let visits = ref 0 in
  let record h =
    let key = (h.verb, route h.path) in
    let page =
      try Hashtbl.find pages key
      with Not_found ->
        let p = { hits = 0; errors = 0; volume = 0 } in
        Hashtbl.add pages key p;
        p
    in
    page.hits <- page.hits + 1;
    page.volume <- page.volume + h.bytes;
    if h.status >= 400 then page.errors <- page.errors + 1;
    (match Hashtbl.find_opt last_seen h.client with
    | Some t when h.time - t < 1800 -> ()
    | _ -> incr visits);
    Hashtbl.replace last_seen h.client h.time;
    List.assoc_opt "q" h.query
    |> Option.iter (fun q ->
           Hashtbl.replace searches q (1 + Option.value (Hashtbl.find_opt searches q) ~default:0))
  in
  List.iter record hits;
  let buf = Buffer.create 1024 in
  let row ((verb, path), p) =
    Printf.bprintf buf "%-5s %-30s %6d %4d %9d\n" verb path p.hits p.errors p.volume
  in
  List.iter row (sorted pages);
  List.iter (fun (q, n) -> Printf.bprintf buf "%S: %d\n" q n) (sorted searches);
  (!visits, Buffer.contents buf)

let rounds = 80

let () =
  let size = ref 0 and visits = ref 0 and digest = ref 0 in
  for _ = 1 to rounds do
    let log = write_log 8000 in
    let n, text = report (List.filter_map parse (String.split_on_char '\n' log)) in
    size := !size + String.length log;
    visits := !visits + n;
    digest := String.fold_left (fun h c -> ((h * 31) + Char.code c) land 0xFFFFFFF) !digest text
  done;
  Printf.printf "log bytes %d\nvisits %d\nreport digest %d\n" !size !visits !digest
