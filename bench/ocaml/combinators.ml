(* Monadic parser combinators, used to read a configuration language with arithmetic. *)

module Parser = struct
  type input = { text : string; pos : int }
  type 'a t = input -> ('a * input, int * string) result

  let return x : _ t = fun i -> Ok (x, i)
  let ( let* ) p f i = match p i with Ok (x, i) -> f x i | Error e -> Error e
  let ( >>| ) p f = let* x = p in return (f x)
  let ( *> ) p q = let* _ = p in q
  let ( <* ) p q = let* x = p in q >>| fun _ -> x

  (* Backtracks, and reports the failure that got further. *)
  let ( <|> ) p q i =
    match p i with
    | Ok _ as ok -> ok
    | Error (a, _) as first -> ( match q i with Error (b, _) when b < a -> first | other -> other)

  let satisfy what test i =
    if i.pos < String.length i.text && test i.text.[i.pos] then
      Ok (i.text.[i.pos], { i with pos = i.pos + 1 })
    else Error (i.pos, what)

  let char c = satisfy (String.make 1 c) (Char.equal c)
  let eof i = if i.pos = String.length i.text then Ok ((), i) else Error (i.pos, "end")

  let many p =
    let rec go acc i = match p i with Ok (x, i) -> go (x :: acc) i | Error _ -> Ok (List.rev acc, i) in
    go []

  let many1 p = let* x = p in many p >>| List.cons x
  let sep_by sep p = (let* x = p in many (sep *> p) >>| List.cons x) <|> return []

  let chain p op =
    let rec rest a = (let* f = op in let* b = p in rest (f a b)) <|> return a in
    let* a = p in
    rest a

  let fix f =
    let rec p = lazy (f (fun i -> Lazy.force p i)) in
    Lazy.force p

  let run p text = Result.map fst ((p <* eof) { text; pos = 0 })
end

type value =
  | Number of int
  | Text of string
  | Ref of string list
  | Op of char * value * value
  | Items of value list
  | Section of (string * value) list

let document =
  let open Parser in
  let implode chars = String.of_seq (List.to_seq chars) in
  let comment = char '#' <* many (satisfy "comment" (fun c -> c <> '\n')) in
  let blank = many (satisfy "space" (function ' ' | '\n' -> true | _ -> false) <|> comment) in
  let token p = p <* blank in
  let symbol c = token (char c) in
  let name = token (many1 (satisfy "letter" (function 'a' .. 'z' | '_' -> true | _ -> false))) >>| implode in
  let digit = satisfy "digit" (fun c -> c >= '0' && c <= '9') >>| fun c -> Char.code c - 48 in
  let number = token (many1 digit) >>| List.fold_left (fun n d -> (n * 10) + d) 0 in
  let letter = char '\\' *> satisfy "escape" (fun _ -> true) <|> satisfy "text" (fun c -> c <> '"') in
  let text = char '"' *> many letter <* symbol '"' >>| implode in
  let operator c = symbol c >>| fun _ a b -> Op (c, a, b) in
  let bindings value = many (let* key = name <* symbol '=' in value <* symbol ';' >>| fun v -> (key, v)) in
  let value =
    fix (fun value ->
        let atom =
          (number >>| fun n -> Number n)
          <|> (text >>| fun s -> Text s)
          <|> (symbol '$' *> sep_by (symbol '.') name >>| fun path -> Ref path)
          <|> (symbol '(' *> value <* symbol ')')
          <|> (symbol '[' *> sep_by (symbol ',') value <* symbol ']' >>| fun l -> Items l)
          <|> (symbol '{' *> bindings value <* symbol '}' >>| fun l -> Section l)
        in
        chain (chain atom (operator '*' <|> operator '/')) (operator '+' <|> operator '-'))
  in
  blank *> bindings value

let seed = ref 23

let random n =
  seed := ((!seed * 1664525) + 12345) land 0x3FFFFFFF;
  (!seed lsr 10) mod n

let key () = [| "port"; "host_name"; "retries"; "limits"; "cache"; "log_level"; "paths" |].(random 7)

let rec write_value buf depth =
  let put = Buffer.add_string buf and sub () = write_value buf (depth - 1) in
  match random (if depth = 0 then 4 else 10) with
  | 0 | 1 -> put (string_of_int (random 70000))
  | 2 -> put "\"the \\\""; put (key ()); put "\\\" setting\""
  | 3 -> put "$"; put (key ()); put "."; put (key ())
  | 4 | 5 -> sub (); put [| " + "; " - "; " * "; " / " |].(random 4); sub ()
  | 6 -> put "("; sub (); put ")"
  | 7 -> put "["; sub (); for _ = 1 to random 4 do put ", "; sub () done; put "]"
  | _ -> put "{ # nested\n"; write_bindings buf (depth - 1) (1 + random 3); put "}"

and write_bindings buf depth count =
  for _ = 1 to count do
    Buffer.add_string buf ("  " ^ key () ^ " = ");
    write_value buf depth;
    Buffer.add_string buf ";\n"
  done

let mix h n = ((h * 31) + n) land 0xFFFFFFF

let rec digest h = function
  | Number n -> mix h n
  | Text s -> mix h (String.length s)
  | Ref path -> List.fold_left (fun h s -> mix h (Char.code s.[0])) h path
  | Op (c, a, b) -> mix (digest (digest h a) b) (Char.code c)
  | Items l -> List.fold_left digest (mix h 1) l
  | Section l -> List.fold_left (fun h (k, v) -> digest (mix h (String.length k)) v) h l

let rounds = 9000

let () =
  let bytes = ref 0 and rejected = ref 0 and h = ref 0 in
  for i = 1 to rounds do
    let buf = Buffer.create 256 in
    write_bindings buf 4 20;
    if i mod 16 = 0 then Buffer.add_string buf "broken = [1, ;";
    bytes := !bytes + Buffer.length buf;
    match Parser.run document (Buffer.contents buf) with
    | Ok fields -> h := digest !h (Section fields)
    | Error (pos, _) -> incr rejected; h := mix !h pos
  done;
  Printf.printf "bytes %d\nrejected %d\ndigest %d\n" !bytes !rejected !h
