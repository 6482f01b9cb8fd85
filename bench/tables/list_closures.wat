;; Map, filter, fold and flat map over linked lists of boxed items, with composed closures.
;; A closure is a table index and an anyref environment, passed as two values.
(module
  (rec
    (type $Object (sub (struct (field $class i32))))
    (type $List
      (sub final $Object
        (struct (field $class i32) (field $head anyref) (field $tail (mut (ref null $List))))))
    (type $Int (sub final $Object (struct (field $class i32) (field $value i32))))
    (type $Sale
      (sub final $Object (struct (field $class i32) (field $price i32) (field $count i32))))
    (type $Affine
      (sub final $Object (struct (field $class i32) (field $scale i32) (field $shift i32))))
    (type $Composed (sub final $Object (struct (field $class i32)
      (field $first i32) (field $firstEnv anyref) (field $second i32) (field $secondEnv anyref))))
    (type $Negated
      (sub final $Object (struct (field $class i32) (field $test i32) (field $env anyref))))
    (type $Mapper (func (param anyref anyref) (result anyref)))
    (type $Test (func (param anyref anyref) (result i32)))
    (type $Folder (func (param anyref i64 anyref) (result i64))))

  (table $code 13 13 funcref)
  (elem (table $code) (i32.const 1) func
    $toSale $revenue $affine $composed $digits  ;; 1 to 5
    $isBulk $above $isOdd $negated              ;; 6 to 9
    $plus $largest $checksum)                   ;; 10 to 12

  (func $box (param $value i32) (result (ref $Int))
    (struct.new $Int (i32.const 2) (local.get $value)))
  (func $unbox (param $item anyref) (result i32)
    (struct.get $Int $value (ref.cast (ref $Int) (local.get $item))))
  (func $cons (param $head anyref) (param $tail (ref null $List)) (result (ref $List))
    (struct.new $List (i32.const 1) (local.get $head) (local.get $tail)))

  (func $range (param $from i32) (param $to i32) (result (ref null $List))
    (local $list (ref null $List))
    (loop $next
      (local.set $to (i32.sub (local.get $to) (i32.const 1)))
      (local.set $list (call $cons (call $box (local.get $to)) (local.get $list)))
      (br_if $next (i32.gt_s (local.get $to) (local.get $from))))
    (local.get $list))

  (func $map (param $list (ref null $List)) (param $f i32) (param $env anyref)
    (result (ref null $List))
    (if (ref.is_null (local.get $list))
      (then (return (ref.null none))))
    (call $cons
      (call_indirect $code (type $Mapper)
        (local.get $env)
        (struct.get $List $head (local.get $list))
        (local.get $f))
      (call $map (struct.get $List $tail (local.get $list)) (local.get $f) (local.get $env))))

  (func $filter (param $list (ref null $List)) (param $f i32) (param $env anyref)
    (result (ref null $List))
    (local $front (ref $List)) (local $last (ref $List)) (local $cell (ref $List))
    (local.set $front (call $cons (ref.null none) (ref.null none)))
    (local.set $last (local.get $front))
    (block $done
      (loop $next
        (br_if $done (ref.is_null (local.get $list)))
        (if
          (call_indirect $code (type $Test)
            (local.get $env)
            (struct.get $List $head (local.get $list))
            (local.get $f))
          (then
            (local.set $cell
              (call $cons (struct.get $List $head (local.get $list)) (ref.null none)))
            (struct.set $List $tail (local.get $last) (local.get $cell))
            (local.set $last (local.get $cell))))
        (local.set $list (struct.get $List $tail (local.get $list)))
        (br $next)))
    (struct.get $List $tail (local.get $front)))

  (func $fold (param $list (ref null $List)) (param $acc i64) (param $f i32) (param $env anyref)
    (result i64)
    (block $done
      (loop $next
        (br_if $done (ref.is_null (local.get $list)))
        (local.set $acc
          (call_indirect $code (type $Folder)
            (local.get $env)
            (local.get $acc)
            (struct.get $List $head (local.get $list))
            (local.get $f)))
        (local.set $list (struct.get $List $tail (local.get $list)))
        (br $next)))
    (local.get $acc))

  (func $append (param $a (ref null $List)) (param $b (ref null $List)) (result (ref null $List))
    (if (ref.is_null (local.get $a))
      (then (return (local.get $b))))
    (call $cons
      (struct.get $List $head (local.get $a))
      (call $append (struct.get $List $tail (local.get $a)) (local.get $b))))

  (func $flatMap (param $list (ref null $List)) (param $f i32) (param $env anyref)
    (result (ref null $List))
    (if (ref.is_null (local.get $list))
      (then (return (ref.null none))))
    (call $append
      (ref.cast (ref null $List)
        (call_indirect $code (type $Mapper)
          (local.get $env)
          (struct.get $List $head (local.get $list))
          (local.get $f)))
      (call $flatMap (struct.get $List $tail (local.get $list)) (local.get $f) (local.get $env))))

  (func $compose (param $f i32) (param $fEnv anyref) (param $g i32) (param $gEnv anyref)
    (result i32 anyref)
    (i32.const 4)
    (struct.new $Composed
      (i32.const 5)
      (local.get $f)
      (local.get $fEnv)
      (local.get $g)
      (local.get $gEnv)))

  (func $not (param $f i32) (param $env anyref) (result i32 anyref)
    (i32.const 9)
    (struct.new $Negated (i32.const 6) (local.get $f) (local.get $env)))

  (func $toSale (type $Mapper) (param $env anyref) (param $item anyref) (result anyref)
    (local $h i32)
    (local.set $h (i32.mul (call $unbox (local.get $item)) (i32.const 0x9e3779b1)))
    (struct.new $Sale
      (i32.const 3)
      (i32.shr_u (local.get $h) (i32.const 23))
      (i32.and (i32.shr_u (local.get $h) (i32.const 12)) (i32.const 15))))

  (func $revenue (type $Mapper) (param $env anyref) (param $item anyref) (result anyref)
    (local $sale (ref $Sale))
    (local.set $sale (ref.cast (ref $Sale) (local.get $item)))
    (call $box
      (i32.mul
        (struct.get $Sale $price (local.get $sale))
        (struct.get $Sale $count (local.get $sale)))))

  (func $affine (type $Mapper) (param $env anyref) (param $item anyref) (result anyref)
    (local $this (ref $Affine))
    (local.set $this (ref.cast (ref $Affine) (local.get $env)))
    (call $box
      (i32.add
        (i32.mul (call $unbox (local.get $item)) (struct.get $Affine $scale (local.get $this)))
        (struct.get $Affine $shift (local.get $this)))))

  (func $composed (type $Mapper) (param $env anyref) (param $item anyref) (result anyref)
    (local $this (ref $Composed))
    (local.set $this (ref.cast (ref $Composed) (local.get $env)))
    (local.set $item
      (call_indirect $code (type $Mapper)
        (struct.get $Composed $firstEnv (local.get $this))
        (local.get $item)
        (struct.get $Composed $first (local.get $this))))
    (call_indirect $code (type $Mapper)
      (struct.get $Composed $secondEnv (local.get $this))
      (local.get $item)
      (struct.get $Composed $second (local.get $this))))

  (func $digits (type $Mapper) (param $env anyref) (param $item anyref) (result anyref)
    (local $n i32) (local $list (ref null $List))
    (local.set $n (call $unbox (local.get $item)))
    (loop $next
      (local.set $list
        (call $cons (call $box (i32.rem_u (local.get $n) (i32.const 10))) (local.get $list)))
      (local.set $n (i32.div_u (local.get $n) (i32.const 10)))
      (br_if $next (local.get $n)))
    (local.get $list))

  (func $isBulk (type $Test) (param $env anyref) (param $item anyref) (result i32)
    (i32.ge_s (struct.get $Sale $count (ref.cast (ref $Sale) (local.get $item))) (i32.const 4)))
  (func $above (type $Test) (param $env anyref) (param $item anyref) (result i32)
    (i32.gt_s (call $unbox (local.get $item)) (call $unbox (local.get $env))))
  (func $isOdd (type $Test) (param $env anyref) (param $item anyref) (result i32)
    (i32.and (call $unbox (local.get $item)) (i32.const 1)))
  (func $negated (type $Test) (param $env anyref) (param $item anyref) (result i32)
    (local $this (ref $Negated))
    (local.set $this (ref.cast (ref $Negated) (local.get $env)))
    (i32.eqz
      (call_indirect $code (type $Test)
        (struct.get $Negated $env (local.get $this))
        (local.get $item)
        (struct.get $Negated $test (local.get $this)))))

  (func $plus (type $Folder) (param $env anyref) (param $acc i64) (param $item anyref) (result i64)
    (i64.add (local.get $acc) (i64.extend_i32_s (call $unbox (local.get $item)))))
  (func $largest (type $Folder) (param $env anyref) (param $acc i64) (param $item anyref)
    (result i64)
    (local $value i64)
    (local.set $value (i64.extend_i32_s (call $unbox (local.get $item))))
    (select (local.get $value) (local.get $acc) (i64.gt_s (local.get $value) (local.get $acc))))
  (func $checksum (type $Folder) (param $env anyref) (param $acc i64) (param $item anyref)
    (result i64)
    (i64.add
      (i64.mul (local.get $acc) (i64.extend_i32_u (call $unbox (local.get $env))))
      (i64.extend_i32_s (call $unbox (local.get $item)))))

  (func (export "main") (result i64)
    (local $round i32) (local $sum i64) (local $numbers (ref null $List)) (local $sales (ref null $List)) (local $taxed (ref null $List))
    (loop $rounds
      (local.set $numbers
        (call $range (local.get $round) (i32.add (local.get $round) (i32.const 400))))
      (local.set $sales
        (call $filter
          (call $map (local.get $numbers) (i32.const 1) (ref.null none))
          (i32.const 6)
          (ref.null none)))
      (local.set $taxed
        (call $map
          (local.get $sales)
          (call $compose
            (i32.const 2)
            (ref.null none)
            (i32.const 3)
            (struct.new $Affine
              (i32.const 4)
              (i32.const 3)
              (i32.and (local.get $round) (i32.const 63))))))
      (local.set $sum
        (call $fold (local.get $taxed) (local.get $sum) (i32.const 12) (call $box (i32.const 31))))
      (local.set $sum
        (i64.add
          (local.get $sum)
          (call $fold
            (call $filter (local.get $taxed) (call $not (i32.const 8) (ref.null none)))
            (i64.const 0)
            (i32.const 11)
            (ref.null none))))
      (local.set $sum
        (call $fold
          (call $flatMap
            (call $filter (local.get $taxed) (i32.const 7) (call $box (i32.const 12000)))
            (i32.const 5)
            (ref.null none))
          (local.get $sum)
          (i32.const 10)
          (ref.null none)))
      (local.set $sum
        (call $fold
          (call $map
            (call $filter (local.get $numbers) (i32.const 8) (ref.null none))
            (i32.const 3)
            (struct.new $Affine (i32.const 4) (i32.const -7) (local.get $round)))
          (local.get $sum)
          (i32.const 10)
          (ref.null none)))
      (local.set $round (i32.add (local.get $round) (i32.const 1)))
      (br_if $rounds (i32.lt_u (local.get $round) (i32.const 60000))))
    (local.get $sum)))
;; result: 4527455555128151548
