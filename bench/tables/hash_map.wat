;; A chained hash map whose hash and equality closures are each stored as two fields, used with
;; integer, string and object keys. Object keys dispatch again, through a vtable in linear memory
;; found from an immutable class id.
(module
  (rec
    (type $Object (sub (struct (field $class i32))))
    (type $Bytes (array (mut i8)))
    (type $Int (sub final $Object (struct (field $class i32) (field $value i32))))
    (type $Point (sub final $Object (struct (field $class i32) (field $x i32) (field $y i32))))
    (type $Edge
      (sub final $Object (struct (field $class i32) (field $from (ref $Point)) (field $side i32))))
    (type $Entry
      (struct (field $key anyref) (field $count (mut i32)) (field $next (mut (ref null $Entry)))))
    (type $Buckets (array (mut (ref null $Entry))))
    (type $Map (sub final $Object (struct (field $class i32)
      (field $hash i32) (field $hashEnv anyref) (field $equals i32) (field $equalsEnv anyref)
      (field $buckets (mut (ref $Buckets))) (field $size (mut i32)))))
    (type $Tally (sub final $Object (struct (field $class i32) (field $total (mut i64)))))
    (type $Hash (func (param anyref anyref) (result i32)))
    (type $Equals (func (param anyref anyref anyref) (result i32)))
    (type $Visit (func (param anyref anyref i32)))
    (type $HashMethod (func (param (ref null $Object)) (result i32)))
    (type $EqualsMethod (func (param (ref null $Object) anyref) (result i32))))

  (table $code 12 12 funcref)
  (elem (table $code) (i32.const 1) func
    $hashInt $equalInts $hashString $equalStrings $hashObject $equalObjects  ;; 1 to 6
    $Point.hash $Point.equals $Edge.hash $Edge.equals $Tally.visit)          ;; 7 to 11

  ;; The vtable at 8 * class id holds hash, then equals. Point is class 1 and Edge is class 2.
  (memory 1 1)
  (data (i32.const 8) "\07\00\00\00\08\00\00\00" "\09\00\00\00\0a\00\00\00")

  (global $seed (mut i32) (i32.const 20240611))
  (func $random (param $bound i32) (result i32)
    (global.set $seed
      (i32.add (i32.mul (global.get $seed) (i32.const 1664525)) (i32.const 1013904223)))
    (i32.rem_u (i32.shr_u (global.get $seed) (i32.const 8)) (local.get $bound)))

  (func $hashInt (type $Hash) (param $env anyref) (param $key anyref) (result i32)
    (i32.mul
      (struct.get $Int $value (ref.cast (ref $Int) (local.get $key)))
      (i32.const 0x9e3779b1)))

  (func $equalInts (type $Equals) (param $env anyref) (param $a anyref) (param $b anyref)
    (result i32)
    (i32.eq
      (struct.get $Int $value (ref.cast (ref $Int) (local.get $a)))
      (struct.get $Int $value (ref.cast (ref $Int) (local.get $b)))))

  ;; The environment is the seed.
  (func $hashString (type $Hash) (param $env anyref) (param $key anyref) (result i32)
    (local $text (ref $Bytes)) (local $h i32) (local $i i32)
    (local.set $text (ref.cast (ref $Bytes) (local.get $key)))
    (local.set $h (struct.get $Int $value (ref.cast (ref $Int) (local.get $env))))
    (loop $next
      (local.set $h
        (i32.mul
          (i32.xor (local.get $h) (array.get_u $Bytes (local.get $text) (local.get $i)))
          (i32.const 16777619)))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $next (i32.lt_u (local.get $i) (array.len (local.get $text)))))
    (local.get $h))

  (func $equalStrings (type $Equals) (param $env anyref) (param $a anyref) (param $b anyref)
    (result i32)
    (local $x (ref $Bytes)) (local $y (ref $Bytes)) (local $i i32)
    (local.set $x (ref.cast (ref $Bytes) (local.get $a)))
    (local.set $y (ref.cast (ref $Bytes) (local.get $b)))
    (block $differ
      (br_if $differ (i32.ne (array.len (local.get $x)) (array.len (local.get $y))))
      (loop $next
        (br_if $differ
          (i32.ne
            (array.get_u $Bytes (local.get $x) (local.get $i))
            (array.get_u $Bytes (local.get $y) (local.get $i))))
        (local.set $i (i32.add (local.get $i) (i32.const 1)))
        (br_if $next (i32.lt_u (local.get $i) (array.len (local.get $x)))))
      (return (i32.const 1)))
    (i32.const 0))

  (func $hashObject (type $Hash) (param $env anyref) (param $key anyref) (result i32)
    (local $object (ref $Object))
    (local.set $object (ref.cast (ref $Object) (local.get $key)))
    (call_indirect $code (type $HashMethod)
      (local.get $object)
      (i32.load (i32.shl (struct.get $Object $class (local.get $object)) (i32.const 3)))))

  (func $equalObjects (type $Equals) (param $env anyref) (param $a anyref) (param $b anyref)
    (result i32)
    (local $object (ref $Object))
    (local.set $object (ref.cast (ref $Object) (local.get $a)))
    (call_indirect $code (type $EqualsMethod)
      (local.get $object)
      (local.get $b)
      (i32.load offset=4 (i32.shl (struct.get $Object $class (local.get $object)) (i32.const 3)))))

  (func $Point.hash (type $HashMethod) (param $self (ref null $Object)) (result i32)
    (local $this (ref $Point))
    (local.set $this (ref.cast (ref $Point) (local.get $self)))
    (i32.add
      (i32.mul (struct.get $Point $x (local.get $this)) (i32.const 92821))
      (struct.get $Point $y (local.get $this))))

  (func $Point.equals (type $EqualsMethod) (param $self (ref null $Object)) (param $other anyref)
    (result i32)
    (local $this (ref $Point)) (local $that (ref $Point))
    (if (i32.eqz (ref.test (ref $Point) (local.get $other)))
      (then (return (i32.const 0))))
    (local.set $this (ref.cast (ref $Point) (local.get $self)))
    (local.set $that (ref.cast (ref $Point) (local.get $other)))
    (i32.and
      (i32.eq (struct.get $Point $x (local.get $this)) (struct.get $Point $x (local.get $that)))
      (i32.eq (struct.get $Point $y (local.get $this)) (struct.get $Point $y (local.get $that)))))

  (func $Edge.hash (type $HashMethod) (param $self (ref null $Object)) (result i32)
    (local $this (ref $Edge))
    (local.set $this (ref.cast (ref $Edge) (local.get $self)))
    (i32.add
      (i32.mul (call $Point.hash (struct.get $Edge $from (local.get $this))) (i32.const 31))
      (struct.get $Edge $side (local.get $this))))

  (func $Edge.equals (type $EqualsMethod) (param $self (ref null $Object)) (param $other anyref)
    (result i32)
    (local $this (ref $Edge)) (local $that (ref $Edge))
    (if (i32.eqz (ref.test (ref $Edge) (local.get $other)))
      (then (return (i32.const 0))))
    (local.set $this (ref.cast (ref $Edge) (local.get $self)))
    (local.set $that (ref.cast (ref $Edge) (local.get $other)))
    (if (result i32)
      (i32.eq (struct.get $Edge $side (local.get $this)) (struct.get $Edge $side (local.get $that)))
      (then
        (call $Point.equals
          (struct.get $Edge $from (local.get $this))
          (struct.get $Edge $from (local.get $that))))
      (else (i32.const 0))))

  (func $Tally.visit (type $Visit) (param $self anyref) (param $key anyref) (param $count i32)
    (local $this (ref $Tally))
    (local.set $this (ref.cast (ref $Tally) (local.get $self)))
    (struct.set $Tally $total
      (local.get $this)
      (i64.add
        (i64.mul (struct.get $Tally $total (local.get $this)) (i64.const 33))
        (i64.extend_i32_u (local.get $count)))))

  (func $Map.new (param $hash i32) (param $hashEnv anyref) (param $equals i32) (param $equalsEnv anyref)
    (result (ref $Map))
    (struct.new $Map
      (i32.const 4)
      (local.get $hash)
      (local.get $hashEnv)
      (local.get $equals)
      (local.get $equalsEnv)
      (array.new_default $Buckets (i32.const 16))
      (i32.const 0)))

  (func $Map.slot (param $this (ref null $Map)) (param $key anyref) (result i32)
    (local $h i32)
    (local.set $h
      (call_indirect $code (type $Hash)
        (struct.get $Map $hashEnv (local.get $this))
        (local.get $key)
        (struct.get $Map $hash (local.get $this))))
    (i32.and
      (i32.xor (local.get $h) (i32.shr_u (local.get $h) (i32.const 15)))
      (i32.sub (array.len (struct.get $Map $buckets (local.get $this))) (i32.const 1))))

  (func $Map.grow (param $this (ref null $Map))
    (local $old (ref $Buckets)) (local $i i32) (local $slot i32) (local $entry (ref null $Entry)) (local $rest (ref null $Entry))
    (local.set $old (struct.get $Map $buckets (local.get $this)))
    (struct.set $Map $buckets
      (local.get $this)
      (array.new_default $Buckets (i32.shl (array.len (local.get $old)) (i32.const 1))))
    (loop $buckets
      (local.set $rest (array.get $Buckets (local.get $old) (local.get $i)))
      (block $done
        (loop $chain
          (local.set $entry (br_on_null $done (local.get $rest)))
          (local.set $rest (struct.get $Entry $next (local.get $entry)))
          (local.set $slot
            (call $Map.slot (local.get $this) (struct.get $Entry $key (local.get $entry))))
          (struct.set $Entry $next
            (local.get $entry)
            (array.get $Buckets (struct.get $Map $buckets (local.get $this)) (local.get $slot)))
          (array.set $Buckets
            (struct.get $Map $buckets (local.get $this))
            (local.get $slot)
            (local.get $entry))
          (br $chain)))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $buckets (i32.lt_u (local.get $i) (array.len (local.get $old))))))

  (func $Map.increment (param $this (ref null $Map)) (param $key anyref)
    (local $slot i32) (local $entry (ref null $Entry))
    (local.set $slot (call $Map.slot (local.get $this) (local.get $key)))
    (local.set $entry
      (array.get $Buckets (struct.get $Map $buckets (local.get $this)) (local.get $slot)))
    (block $absent
      (loop $chain
        (br_if $absent (ref.is_null (local.get $entry)))
        (if
          (call_indirect $code (type $Equals)
            (struct.get $Map $equalsEnv (local.get $this))
            (struct.get $Entry $key (local.get $entry))
            (local.get $key)
            (struct.get $Map $equals (local.get $this)))
          (then
            (struct.set $Entry $count
              (local.get $entry)
              (i32.add (struct.get $Entry $count (local.get $entry)) (i32.const 1)))
            (return)))
        (local.set $entry (struct.get $Entry $next (local.get $entry)))
        (br $chain)))
    (array.set $Buckets
      (struct.get $Map $buckets (local.get $this))
      (local.get $slot)
      (struct.new $Entry
        (local.get $key)
        (i32.const 1)
        (array.get $Buckets (struct.get $Map $buckets (local.get $this)) (local.get $slot))))
    (struct.set $Map $size
      (local.get $this)
      (i32.add (struct.get $Map $size (local.get $this)) (i32.const 1)))
    (if
      (i32.gt_u
        (struct.get $Map $size (local.get $this))
        (array.len (struct.get $Map $buckets (local.get $this))))
      (then (call $Map.grow (local.get $this)))))

  (func $Map.remove (param $this (ref null $Map)) (param $key anyref)
    (local $slot i32) (local $entry (ref null $Entry)) (local $before (ref null $Entry))
    (local.set $slot (call $Map.slot (local.get $this) (local.get $key)))
    (local.set $entry
      (array.get $Buckets (struct.get $Map $buckets (local.get $this)) (local.get $slot)))
    (loop $chain
      (if (ref.is_null (local.get $entry))
        (then (return)))
      (if
        (i32.eqz
          (call_indirect $code (type $Equals)
            (struct.get $Map $equalsEnv (local.get $this))
            (struct.get $Entry $key (local.get $entry))
            (local.get $key)
            (struct.get $Map $equals (local.get $this))))
        (then
          (local.set $before (local.get $entry))
          (local.set $entry (struct.get $Entry $next (local.get $entry)))
          (br $chain))))
    (if (ref.is_null (local.get $before))
      (then
        (array.set $Buckets
          (struct.get $Map $buckets (local.get $this))
          (local.get $slot)
          (struct.get $Entry $next (local.get $entry))))
      (else
        (struct.set $Entry $next (local.get $before) (struct.get $Entry $next (local.get $entry)))))
    (struct.set $Map $size
      (local.get $this)
      (i32.sub (struct.get $Map $size (local.get $this)) (i32.const 1))))

  (func $Map.each (param $this (ref null $Map)) (param $f i32) (param $env anyref)
    (local $i i32) (local $entry (ref null $Entry))
    (loop $buckets
      (local.set $entry
        (array.get $Buckets (struct.get $Map $buckets (local.get $this)) (local.get $i)))
      (block $done
        (loop $chain
          (br_if $done (ref.is_null (local.get $entry)))
          (call_indirect $code (type $Visit)
            (local.get $env)
            (struct.get $Entry $key (local.get $entry))
            (struct.get $Entry $count (local.get $entry))
            (local.get $f))
          (local.set $entry (struct.get $Entry $next (local.get $entry)))
          (br $chain)))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $buckets
        (i32.lt_u (local.get $i) (array.len (struct.get $Map $buckets (local.get $this)))))))

  (func $intKey (result anyref)
    (struct.new $Int (i32.const 3) (call $random (i32.const 6000))))

  (func $stringKey (result anyref)
    (local $n i32) (local $i i32) (local $text (ref $Bytes))
    (local.set $n (call $random (i32.const 3000)))
    (local.set $text
      (array.new $Bytes
        (i32.const 95)
        (i32.add (i32.const 5) (i32.and (local.get $n) (i32.const 3)))))
    (loop $letters
      (array.set $Bytes
        (local.get $text)
        (local.get $i)
        (i32.add (i32.const 97) (i32.and (local.get $n) (i32.const 7))))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (local.set $n (i32.shr_u (local.get $n) (i32.const 3)))
      (br_if $letters (local.get $n)))
    (local.get $text))

  (func $objectKey (result anyref)
    (local $point (ref $Point))
    (local.set $point
      (struct.new $Point (i32.const 1) (call $random (i32.const 37)) (call $random (i32.const 41))))
    (if (call $random (i32.const 3))
      (then (return (local.get $point))))
    (struct.new $Edge (i32.const 2) (local.get $point) (call $random (i32.const 3))))

  (func (export "main") (result i64)
    (local $round i32) (local $i i32) (local $tally (ref $Tally))
    (local $ints (ref $Map)) (local $strings (ref $Map)) (local $objects (ref $Map))
    (local.set $tally (struct.new $Tally (i32.const 5) (i64.const 0)))
    (loop $rounds
      (local.set $ints (call $Map.new (i32.const 1) (ref.null none) (i32.const 2) (ref.null none)))
      (local.set $strings
        (call $Map.new
          (i32.const 3)
          (struct.new $Int (i32.const 3) (local.get $round))
          (i32.const 4)
          (ref.null none)))
      (local.set $objects
        (call $Map.new (i32.const 5) (ref.null none) (i32.const 6) (ref.null none)))
      (local.set $i (i32.const 0))
      (loop $operations
        (call $Map.increment (local.get $ints) (call $intKey))
        (call $Map.increment (local.get $strings) (call $stringKey))
        (call $Map.increment (local.get $objects) (call $objectKey))
        (if (i32.eqz (i32.and (local.get $i) (i32.const 3)))
          (then
            (call $Map.remove (local.get $ints) (call $intKey))
            (call $Map.remove (local.get $strings) (call $stringKey))
            (call $Map.remove (local.get $objects) (call $objectKey))))
        (local.set $i (i32.add (local.get $i) (i32.const 1)))
        (br_if $operations (i32.lt_u (local.get $i) (i32.const 40000))))
      (call $Map.each (local.get $ints) (i32.const 11) (local.get $tally))
      (call $Map.each (local.get $strings) (i32.const 11) (local.get $tally))
      (call $Map.each (local.get $objects) (i32.const 11) (local.get $tally))
      (local.set $round (i32.add (local.get $round) (i32.const 1)))
      (br_if $rounds (i32.lt_u (local.get $round) (i32.const 120))))
    (struct.get $Tally $total (local.get $tally))))
;; result: -3743303207900251128
