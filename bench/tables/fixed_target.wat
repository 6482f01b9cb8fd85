;; Hot loops that call one of four tiny targets, the same one for the whole of each run.
;; One loop calls a method of an object with a mutable class id, the other takes a closure.
(module
  (rec
    (type $Step (sub (struct (field $class (mut i32)))))
    (type $Add (sub final $Step (struct (field $class (mut i32)) (field $amount i32))))
    (type $Xor (sub final $Step (struct (field $class (mut i32)) (field $mask i32))))
    (type $Rotate (sub final $Step (struct (field $class (mut i32)) (field $bits i32))))
    (type $Count (sub final $Step (struct (field $class (mut i32)) (field $calls (mut i32)))))
    (type $Steps (array (mut (ref null $Step))))
    (type $Samples (array (mut i32)))
    (type $Apply (func (param anyref i32 i32) (result i32))))

  ;; Class ids are 0 to 3, and apply is at offset 1.
  (table $methods 5 5 funcref)
  (elem (table $methods) (i32.const 1) func $Add.apply $Xor.apply $Rotate.apply $Count.apply)

  (global $seed (mut i32) (i32.const 20240611))
  (func $random (param $bound i32) (result i32)
    (global.set $seed
      (i32.add (i32.mul (global.get $seed) (i32.const 1664525)) (i32.const 1013904223)))
    (i32.rem_u (i32.shr_u (global.get $seed) (i32.const 8)) (local.get $bound)))

  (func $Add.apply (type $Apply) (param $self anyref) (param $acc i32) (param $x i32) (result i32)
    (i32.add
      (local.get $acc)
      (i32.add (local.get $x) (struct.get $Add $amount (ref.cast (ref $Add) (local.get $self))))))

  (func $Xor.apply (type $Apply) (param $self anyref) (param $acc i32) (param $x i32) (result i32)
    (i32.xor
      (local.get $acc)
      (i32.and (local.get $x) (struct.get $Xor $mask (ref.cast (ref $Xor) (local.get $self))))))

  (func $Rotate.apply (type $Apply) (param $self anyref) (param $acc i32) (param $x i32)
    (result i32)
    (i32.add
      (local.get $x)
      (i32.rotl
        (local.get $acc)
        (struct.get $Rotate $bits (ref.cast (ref $Rotate) (local.get $self))))))

  (func $Count.apply (type $Apply) (param $self anyref) (param $acc i32) (param $x i32) (result i32)
    (local $this (ref $Count))
    (local.set $this (ref.cast (ref $Count) (local.get $self)))
    (struct.set $Count $calls
      (local.get $this)
      (i32.add (struct.get $Count $calls (local.get $this)) (i32.const 1)))
    (i32.sub (local.get $acc) (local.get $x)))

  (func $repeat (param $step (ref null $Step)) (param $times i32) (param $acc i32) (result i32)
    (local $i i32)
    (loop $next
      (local.set $acc
        (call_indirect $methods (type $Apply)
          (local.get $step)
          (local.get $acc)
          (local.get $i)
          (i32.add (struct.get $Step $class (local.get $step)) (i32.const 1))))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $next (i32.lt_u (local.get $i) (local.get $times))))
    (local.get $acc))

  (func $reduce (param $samples (ref $Samples)) (param $f i32) (param $env anyref) (param $acc i32)
    (result i32)
    (local $i i32)
    (loop $next
      (local.set $acc
        (call_indirect $methods (type $Apply)
          (local.get $env)
          (local.get $acc)
          (array.get $Samples (local.get $samples) (local.get $i))
          (local.get $f)))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $next (i32.lt_u (local.get $i) (array.len (local.get $samples)))))
    (local.get $acc))

  (func (export "main") (result i64)
    (local $steps (ref $Steps)) (local $counter (ref $Count)) (local $step (ref null $Step)) (local $samples (ref $Samples))
    (local $i i32) (local $round i32) (local $acc i32) (local $sum i64)
    (local.set $counter (struct.new $Count (i32.const 3) (i32.const 0)))
    (local.set $steps
      (array.new_fixed $Steps 4
        (struct.new $Add (i32.const 0) (call $random (i32.const 1000)))
        (struct.new $Xor (i32.const 1) (call $random (i32.const 0xffffff)))
        (struct.new $Rotate (i32.const 2) (i32.add (i32.const 1) (call $random (i32.const 30))))
        (local.get $counter)))
    (local.set $samples (array.new_default $Samples (i32.const 50000)))
    (loop $fill
      (array.set $Samples (local.get $samples) (local.get $i) (call $random (i32.const 1000003)))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $fill (i32.lt_u (local.get $i) (array.len (local.get $samples)))))
    (loop $rounds
      (local.set $step (array.get $Steps (local.get $steps) (call $random (i32.const 4))))
      (local.set $acc
        (call $repeat
          (local.get $step)
          (i32.add (i32.const 20000) (call $random (i32.const 60000)))
          (local.get $acc)))
      (local.set $step (array.get $Steps (local.get $steps) (call $random (i32.const 4))))
      (local.set $acc
        (call $reduce
          (local.get $samples)
          (i32.add (struct.get $Step $class (local.get $step)) (i32.const 1))
          (local.get $step)
          (local.get $acc)))
      (local.set $sum
        (i64.add (i64.mul (local.get $sum) (i64.const 31)) (i64.extend_i32_u (local.get $acc))))
      (local.set $round (i32.add (local.get $round) (i32.const 1)))
      (br_if $rounds (i32.lt_u (local.get $round) (i32.const 4000))))
    (i64.add (local.get $sum) (i64.extend_i32_u (struct.get $Count $calls (local.get $counter))))))
;; result: 6807689134540959349
