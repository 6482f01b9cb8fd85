(* A sheet of masses and springs, pinned along one edge, falls on a ball in a gusty wind. *)

module Vec = struct
  type t = { x : float; y : float; z : float }

  let zero = { x = 0.; y = 0.; z = 0. }
  let add a b = { x = a.x +. b.x; y = a.y +. b.y; z = a.z +. b.z }
  let sub a b = { x = a.x -. b.x; y = a.y -. b.y; z = a.z -. b.z }
  let scale k a = { x = k *. a.x; y = k *. a.y; z = k *. a.z }
  let dot a b = (a.x *. b.x) +. (a.y *. b.y) +. (a.z *. b.z)
  let norm a = sqrt (dot a a)

  let cross a b =
    { x = (a.y *. b.z) -. (a.z *. b.y);
      y = (a.z *. b.x) -. (a.x *. b.z);
      z = (a.x *. b.y) -. (a.y *. b.x) }
end

type node = {
  mutable pos : Vec.t;
  mutable vel : Vec.t;
  mutable force : Vec.t;
  mass : float;
  pinned : bool;
}

type spring = { a : node; b : node; rest : float; stiffness : float }
type cloth = { grid : node array array; springs : spring array; peak_strain : float array }

let side = 24
let dt = 0.002
let gravity = Vec.{ zero with z = -9.81 }
let ball = Vec.{ x = 1.2; y = 1.1; z = -1.0 }
let radius = 0.6

let make () =
  let node i j =
    let pos = Vec.{ x = 0.1 *. float i; y = 0.1 *. float j; z = 0. } in
    { pos; vel = Vec.zero; force = Vec.zero; mass = 0.02; pinned = i = 0 && j mod 4 = 0 }
  in
  let grid = Array.init_matrix side side node in
  let springs = ref [] in
  let kinds = [ (1, 0, 300.); (0, 1, 300.); (1, 1, 80.); (1, -1, 80.); (2, 0, 20.); (0, 2, 20.) ] in
  for i = 0 to side - 1 do
    for j = 0 to side - 1 do
      kinds
      |> List.iter (fun (di, dj, stiffness) ->
             if i + di < side && j + dj >= 0 && j + dj < side then
               let a = grid.(i).(j) and b = grid.(i + di).(j + dj) in
               springs := { a; b; rest = Vec.(norm (sub a.pos b.pos)); stiffness } :: !springs)
    done
  done;
  let springs = Array.of_list !springs in
  { grid; springs; peak_strain = Array.make (Array.length springs) 0. }

let push node f = node.force <- Vec.add node.force f

let pull cloth k s =
  let d = Vec.sub s.b.pos s.a.pos in
  let length = Vec.norm d in
  let direction = Vec.scale (1. /. length) d in
  let parting = Vec.(dot (sub s.b.vel s.a.vel) direction) in
  let tension = (s.stiffness *. (length -. s.rest)) +. (0.2 *. parting) in
  push s.a (Vec.scale tension direction);
  push s.b (Vec.scale (-.tension) direction);
  cloth.peak_strain.(k) <- Float.max cloth.peak_strain.(k) (length /. s.rest)

let blow { grid; _ } time =
  let gust = abs_float (Float.rem time 2. -. 1.) in
  let wind = Vec.{ x = 4. *. gust; y = 1. -. gust; z = 0.5 } in
  for i = 0 to side - 2 do
    for j = 0 to side - 2 do
      let n = grid.(i).(j) in
      let normal = Vec.(cross (sub grid.(i + 1).(j).pos n.pos) (sub grid.(i).(j + 1).pos n.pos)) in
      push n Vec.(scale (150. *. dot normal (sub wind n.vel)) normal)
    done
  done

let advance n =
  if not n.pinned then begin
    n.vel <- Vec.(add n.vel (scale dt (add gravity (scale (1. /. n.mass) n.force))));
    n.pos <- Vec.(add n.pos (scale dt n.vel));
    let offset = Vec.sub n.pos ball in
    let distance = Vec.norm offset in
    if distance < radius then begin
      let outward = Vec.scale (1. /. distance) offset in
      n.pos <- Vec.(add ball (scale radius outward));
      n.vel <- Vec.(scale 0.9 (sub n.vel (scale (min 0. (dot n.vel outward)) outward)))
    end
  end;
  n.force <- Vec.zero

let total f cloth = Array.fold_left (Array.fold_left (fun sum n -> sum +. f n)) 0. cloth.grid
let rounds = 12000

let () =
  let cloth = make () in
  for step = 1 to rounds do
    Array.iteri (pull cloth) cloth.springs;
    blow cloth (float step *. dt);
    Array.iter (Array.iter advance) cloth.grid;
    if step mod (rounds / 4) = 0 then
      Printf.printf "step %d: energy %.5f, height %.5f\n" step
        (total (fun n -> 0.5 *. n.mass *. Vec.dot n.vel n.vel) cloth)
        (total (fun n -> n.pos.z) cloth /. float (side * side))
  done;
  Printf.printf "peak strain %.5f\n" (Array.fold_left max 0. cloth.peak_strain)
