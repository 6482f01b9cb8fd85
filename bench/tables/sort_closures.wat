;; Merge sort and quicksort of records under five orderings, some reversed or chained.
;; A comparator is a table index and an anyref environment; the class id is mutable.
(module
  (rec
    (type $Object (sub (struct (field $class (mut i32)))))
    (type $Bytes (array (mut i8)))
    (type $Items (array (mut anyref)))
    (type $Player (sub final $Object (struct (field $class (mut i32))
      (field $id i32) (field $team i32) (field $score i32) (field $name (ref $Bytes)))))
    (type $Target (sub final $Object (struct (field $class (mut i32)) (field $score i32))))
    (type $Wrapper
      (sub $Object (struct (field $class (mut i32)) (field $code i32) (field $env anyref))))
    (type $Chained
      (sub final $Wrapper (struct (field $class (mut i32)) (field $code i32) (field $env anyref)
      (field $tieCode i32) (field $tieEnv anyref))))
    (type $Compare (func (param anyref anyref anyref) (result i32))))

  (table $code 7 7 funcref)
  (elem (table $code) (i32.const 1) func $byScore $byTeam $byName $byDistance $reversed $chained)

  (global $seed (mut i32) (i32.const 20240611))
  (func $random (param $bound i32) (result i32)
    (global.set $seed
      (i32.add (i32.mul (global.get $seed) (i32.const 1664525)) (i32.const 1013904223)))
    (i32.rem_u (i32.shr_u (global.get $seed) (i32.const 8)) (local.get $bound)))

  (func $byScore (type $Compare) (param $env anyref) (param $a anyref) (param $b anyref)
    (result i32)
    (i32.sub
      (struct.get $Player $score (ref.cast (ref $Player) (local.get $a)))
      (struct.get $Player $score (ref.cast (ref $Player) (local.get $b)))))

  (func $byTeam (type $Compare) (param $env anyref) (param $a anyref) (param $b anyref) (result i32)
    (i32.sub
      (struct.get $Player $team (ref.cast (ref $Player) (local.get $a)))
      (struct.get $Player $team (ref.cast (ref $Player) (local.get $b)))))

  (func $byName (type $Compare) (param $env anyref) (param $a anyref) (param $b anyref) (result i32)
    (local $x (ref $Bytes)) (local $y (ref $Bytes)) (local $i i32) (local $order i32)
    (local.set $x (struct.get $Player $name (ref.cast (ref $Player) (local.get $a))))
    (local.set $y (struct.get $Player $name (ref.cast (ref $Player) (local.get $b))))
    (loop $next
      (if
        (i32.and
          (i32.lt_u (local.get $i) (array.len (local.get $x)))
          (i32.lt_u (local.get $i) (array.len (local.get $y))))
        (then
          (local.set $order
            (i32.sub
              (array.get_u $Bytes (local.get $x) (local.get $i))
              (array.get_u $Bytes (local.get $y) (local.get $i))))
          (if (local.get $order) (then (return (local.get $order))))
          (local.set $i (i32.add (local.get $i) (i32.const 1)))
          (br $next))))
    (i32.sub (array.len (local.get $x)) (array.len (local.get $y))))

  (func $distance (param $target (ref $Target)) (param $item anyref) (result i32)
    (local $d i32)
    (local.set $d
      (i32.sub
        (struct.get $Player $score (ref.cast (ref $Player) (local.get $item)))
        (struct.get $Target $score (local.get $target))))
    (select
      (local.get $d)
      (i32.sub (i32.const 0) (local.get $d))
      (i32.ge_s (local.get $d) (i32.const 0))))

  (func $byDistance (type $Compare) (param $env anyref) (param $a anyref) (param $b anyref)
    (result i32)
    (local $this (ref $Target))
    (local.set $this (ref.cast (ref $Target) (local.get $env)))
    (i32.sub
      (call $distance (local.get $this) (local.get $a))
      (call $distance (local.get $this) (local.get $b))))

  (func $reversed (type $Compare) (param $env anyref) (param $a anyref) (param $b anyref)
    (result i32)
    (local $this (ref $Wrapper))
    (local.set $this (ref.cast (ref $Wrapper) (local.get $env)))
    (call_indirect $code (type $Compare)
      (struct.get $Wrapper $env (local.get $this))
      (local.get $b)
      (local.get $a)
      (struct.get $Wrapper $code (local.get $this))))

  (func $chained (type $Compare) (param $env anyref) (param $a anyref) (param $b anyref)
    (result i32)
    (local $this (ref $Chained)) (local $order i32)
    (local.set $this (ref.cast (ref $Chained) (local.get $env)))
    (local.set $order
      (call_indirect $code (type $Compare)
        (struct.get $Chained $env (local.get $this))
        (local.get $a)
        (local.get $b)
        (struct.get $Chained $code (local.get $this))))
    (if (local.get $order) (then (return (local.get $order))))
    (call_indirect $code (type $Compare)
      (struct.get $Chained $tieEnv (local.get $this))
      (local.get $a)
      (local.get $b)
      (struct.get $Chained $tieCode (local.get $this))))

  ;; Sorts [low, high) into $to. Both arrays hold the same items there on entry.
  (func $mergeSort (param $from (ref $Items)) (param $to (ref $Items)) (param $low i32) (param $high i32)
    (param $f i32) (param $env anyref)
    (local $middle i32) (local $i i32) (local $j i32) (local $a anyref) (local $b anyref)
    (if (i32.lt_s (i32.sub (local.get $high) (local.get $low)) (i32.const 2))
      (then (return)))
    (local.set $middle (i32.shr_u (i32.add (local.get $low) (local.get $high)) (i32.const 1)))
    (call $mergeSort
      (local.get $to)
      (local.get $from)
      (local.get $low)
      (local.get $middle)
      (local.get $f)
      (local.get $env))
    (call $mergeSort
      (local.get $to)
      (local.get $from)
      (local.get $middle)
      (local.get $high)
      (local.get $f)
      (local.get $env))
    (local.set $i (local.get $low))
    (local.set $j (local.get $middle))
    (loop $merge
      (local.set $a (array.get $Items (local.get $from) (local.get $i)))
      (local.set $b (array.get $Items (local.get $from) (local.get $j)))
      (if
        (i32.le_s
          (call_indirect $code (type $Compare)
            (local.get $env)
            (local.get $a)
            (local.get $b)
            (local.get $f))
          (i32.const 0))
        (then
          (array.set $Items (local.get $to) (local.get $low) (local.get $a))
          (local.set $i (i32.add (local.get $i) (i32.const 1))))
        (else
          (array.set $Items (local.get $to) (local.get $low) (local.get $b))
          (local.set $j (i32.add (local.get $j) (i32.const 1)))))
      (local.set $low (i32.add (local.get $low) (i32.const 1)))
      (br_if $merge
        (i32.and
          (i32.lt_s (local.get $i) (local.get $middle))
          (i32.lt_s (local.get $j) (local.get $high)))))
    (if (i32.eq (local.get $i) (local.get $middle))
      (then (local.set $i (local.get $j))))
    (array.copy $Items $Items
      (local.get $to)
      (local.get $low)
      (local.get $from)
      (local.get $i)
      (i32.sub (local.get $high) (local.get $low))))

  ;; Sorts [low, high] in place.
  (func $quickSort (param $items (ref $Items)) (param $low i32) (param $high i32)
    (param $f i32) (param $env anyref)
    (local $i i32) (local $j i32) (local $pivot anyref) (local $saved anyref)
    (if (i32.ge_s (local.get $low) (local.get $high))
      (then (return)))
    (local.set $pivot
      (array.get $Items
        (local.get $items)
        (i32.shr_u (i32.add (local.get $low) (local.get $high)) (i32.const 1))))
    (local.set $i (i32.sub (local.get $low) (i32.const 1)))
    (local.set $j (i32.add (local.get $high) (i32.const 1)))
    (loop $partition
      (loop $up
        (local.set $i (i32.add (local.get $i) (i32.const 1)))
        (br_if $up
          (i32.lt_s
            (call_indirect $code (type $Compare)
              (local.get $env)
              (array.get $Items (local.get $items) (local.get $i))
              (local.get $pivot)
              (local.get $f))
            (i32.const 0))))
      (loop $down
        (local.set $j (i32.sub (local.get $j) (i32.const 1)))
        (br_if $down
          (i32.gt_s
            (call_indirect $code (type $Compare)
              (local.get $env)
              (array.get $Items (local.get $items) (local.get $j))
              (local.get $pivot)
              (local.get $f))
            (i32.const 0))))
      (if (i32.lt_s (local.get $i) (local.get $j))
        (then
          (local.set $saved (array.get $Items (local.get $items) (local.get $i)))
          (array.set $Items
            (local.get $items)
            (local.get $i)
            (array.get $Items (local.get $items) (local.get $j)))
          (array.set $Items (local.get $items) (local.get $j) (local.get $saved))
          (br $partition))))
    (call $quickSort
      (local.get $items)
      (local.get $low)
      (local.get $j)
      (local.get $f)
      (local.get $env))
    (call $quickSort
      (local.get $items)
      (i32.add (local.get $j) (i32.const 1))
      (local.get $high)
      (local.get $f)
      (local.get $env)))

  (func $clone (param $items (ref $Items)) (result (ref $Items))
    (local $copy (ref $Items))
    (local.set $copy (array.new_default $Items (array.len (local.get $items))))
    (array.copy $Items $Items
      (local.get $copy)
      (i32.const 0)
      (local.get $items)
      (i32.const 0)
      (array.len (local.get $items)))
    (local.get $copy))

  ;; Sorts both ways, checks that the orders agree and hashes the ids.
  (func $rank (param $players (ref $Items)) (param $f i32) (param $env anyref) (result i64)
    (local $merged (ref $Items)) (local $quick (ref $Items)) (local $i i32) (local $item anyref) (local $sum i64)
    (local.set $merged (call $clone (local.get $players)))
    (local.set $quick (call $clone (local.get $players)))
    (call $mergeSort
      (call $clone (local.get $players))
      (local.get $merged)
      (i32.const 0)
      (array.len (local.get $players))
      (local.get $f)
      (local.get $env))
    (call $quickSort
      (local.get $quick)
      (i32.const 0)
      (i32.sub (array.len (local.get $players)) (i32.const 1))
      (local.get $f)
      (local.get $env))
    (loop $next
      (local.set $item (array.get $Items (local.get $merged) (local.get $i)))
      (if
        (call_indirect $code (type $Compare)
          (local.get $env)
          (local.get $item)
          (array.get $Items (local.get $quick) (local.get $i))
          (local.get $f))
        (then (unreachable)))
      (local.set $sum
        (i64.add
          (i64.mul (local.get $sum) (i64.const 131))
          (i64.extend_i32_u (struct.get $Player $id (ref.cast (ref $Player) (local.get $item))))))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $next (i32.lt_u (local.get $i) (array.len (local.get $players)))))
    (local.get $sum))

  (func $newPlayer (param $id i32) (result (ref $Player))
    (local $name (ref $Bytes)) (local $i i32)
    (local.set $name
      (array.new_default $Bytes (i32.add (i32.const 4) (call $random (i32.const 7)))))
    (loop $letters
      (array.set $Bytes
        (local.get $name)
        (local.get $i)
        (i32.add (i32.const 97) (call $random (i32.const 11))))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $letters (i32.lt_u (local.get $i) (array.len (local.get $name)))))
    (struct.new $Player
      (i32.const 1)
      (local.get $id)
      (call $random (i32.const 30))
      (call $random (i32.const 100000))
      (local.get $name)))

  (func (export "main") (result i64)
    (local $round i32) (local $i i32) (local $players (ref $Items)) (local $sum i64)
    (loop $rounds
      (local.set $players (array.new_default $Items (i32.const 5000)))
      (local.set $i (i32.const 0))
      (loop $fill
        (array.set $Items (local.get $players) (local.get $i) (call $newPlayer (local.get $i)))
        (local.set $i (i32.add (local.get $i) (i32.const 1)))
        (br_if $fill (i32.lt_u (local.get $i) (array.len (local.get $players)))))
      (local.set $sum
        (i64.add
          (i64.mul (local.get $sum) (i64.const 31))
          (call $rank (local.get $players) (i32.const 1) (ref.null none))))
      (local.set $sum
        (i64.xor (local.get $sum) (call $rank (local.get $players) (i32.const 3) (ref.null none))))
      (local.set $sum
        (i64.add
          (local.get $sum)
          (call $rank
            (local.get $players)
            (i32.const 4)
            (struct.new $Target (i32.const 2) (call $random (i32.const 100000))))))
      (local.set $sum
        (i64.xor
          (local.get $sum)
          (call $rank
            (local.get $players)
            (i32.const 5)
            (struct.new $Wrapper (i32.const 3) (i32.const 2) (ref.null none)))))
      (local.set $sum
        (i64.add
          (local.get $sum)
          (call $rank
            (local.get $players)
            (i32.const 6)
            (struct.new $Chained
              (i32.const 4)
              (i32.const 2)
              (ref.null none)
              (i32.const 5)
              (struct.new $Wrapper (i32.const 3) (i32.const 1) (ref.null none))))))
      (local.set $round (i32.add (local.get $round) (i32.const 1)))
      (br_if $rounds (i32.lt_u (local.get $round) (i32.const 80))))
    (local.get $sum)))
;; result: -9011081289475694056
