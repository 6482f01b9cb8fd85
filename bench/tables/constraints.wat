;; Constraint propagation in the manner of DeltaBlue: edits at either end of a chain and of a fan
;; turn constraints round, and the resulting plan is replayed. The class id is mutable and is the
;; address of a vtable in linear memory, which holds table indices.
(module
  (rec
    (type $Object (sub (struct (field $class (mut i32)))))
    (type $Items (array (mut (ref null $Object))))
    (type $Vector (struct (field $items (mut (ref $Items))) (field $length (mut i32))))
    (type $Variable (sub final $Object (struct (field $class (mut i32)) (field $value (mut i32))
      (field $mark
        (mut i32)) (field $source (mut (ref null $Object))) (field $users (ref $Vector)))))
    (type $Unary (sub $Object (struct (field $class (mut i32)) (field $target (ref $Variable)))))
    (type $Edit (sub final $Unary (struct (field $class (mut i32)) (field $target (ref $Variable))
      (field $wanted (mut i32)))))
    (type $Binary (sub $Object (struct (field $class (mut i32))
      (field $left (ref $Variable)) (field $right (ref $Variable)) (field $forward (mut i32)))))
    (type $Offset (sub final $Binary (struct (field $class (mut i32))
      (field $left (ref $Variable)) (field $right (ref $Variable)) (field $forward (mut i32))
      (field $gap i32))))
    (type $Scale (sub final $Binary (struct (field $class (mut i32))
      (field $left (ref $Variable)) (field $right (ref $Variable)) (field $forward (mut i32))
      (field $factor (ref $Variable)) (field $bias (ref $Variable)))))
    (type $Execute (func (param (ref null $Object))))
    (type $Output (func (param (ref null $Object)) (result (ref null $Variable))))
    (type $Choose (func (param (ref null $Object) i32) (result i32))))

  (table $methods 12 12 funcref)
  (elem (table $methods) (i32.const 1) func
    $Stay.execute $Edit.execute $Equal.execute $Offset.execute $Scale.execute
    $Unary.output $Binary.output $Stay.choose $Edit.choose $Binary.choose $abstract)

  ;; Each vtable holds execute, output and choose at offsets 0, 4 and 8.
  ;; Classes: Variable 0, Stay 16, Edit 32, Equal 48, Offset 64, Scale 80.
  (memory 1 1)
  (data (i32.const 0) "\0b\00\00\00\0b\00\00\00\0b\00\00\00")
  (data (i32.const 16) "\01\00\00\00\06\00\00\00\08\00\00\00")
  (data (i32.const 32) "\02\00\00\00\06\00\00\00\09\00\00\00")
  (data (i32.const 48) "\03\00\00\00\07\00\00\00\0a\00\00\00")
  (data (i32.const 64) "\04\00\00\00\07\00\00\00\0a\00\00\00")
  (data (i32.const 80) "\05\00\00\00\07\00\00\00\0a\00\00\00")

  (global $mark (mut i32) (i32.const 0))
  (global $seed (mut i32) (i32.const 20240611))
  (func $random (param $bound i32) (result i32)
    (global.set $seed
      (i32.add (i32.mul (global.get $seed) (i32.const 1664525)) (i32.const 1013904223)))
    (i32.rem_u (i32.shr_u (global.get $seed) (i32.const 8)) (local.get $bound)))

  (func $abstract (type $Execute) (unreachable))

  (func $Vector.new (result (ref $Vector))
    (struct.new $Vector (array.new_default $Items (i32.const 2)) (i32.const 0)))

  (func $Vector.put (param $this (ref null $Vector)) (param $item (ref null $Object))
    (local $length i32) (local $bigger (ref $Items))
    (local.set $length (struct.get $Vector $length (local.get $this)))
    (if (i32.eq (local.get $length) (array.len (struct.get $Vector $items (local.get $this))))
      (then
        (local.set $bigger (array.new_default $Items (i32.shl (local.get $length) (i32.const 1))))
        (array.copy $Items $Items
          (local.get $bigger)
          (i32.const 0)
          (struct.get $Vector $items (local.get $this))
          (i32.const 0)
          (local.get $length))
        (struct.set $Vector $items (local.get $this) (local.get $bigger))))
    (array.set $Items
      (struct.get $Vector $items (local.get $this))
      (local.get $length)
      (local.get $item))
    (struct.set $Vector $length (local.get $this) (i32.add (local.get $length) (i32.const 1))))

  (func $Vector.get (param $this (ref null $Vector)) (param $i i32) (result (ref null $Object))
    (array.get $Items (struct.get $Vector $items (local.get $this)) (local.get $i)))

  (func $Variable.new (param $value i32) (result (ref $Variable))
    (struct.new $Variable
      (i32.const 0)
      (local.get $value)
      (i32.const 0)
      (ref.null none)
      (call $Vector.new)))

  (func $Unary.output (type $Output) (param $self (ref null $Object)) (result (ref null $Variable))
    (struct.get $Unary $target (ref.cast (ref $Unary) (local.get $self))))

  (func $Binary.output (type $Output) (param $self (ref null $Object)) (result (ref null $Variable))
    (local $this (ref $Binary))
    (local.set $this (ref.cast (ref $Binary) (local.get $self)))
    (if (result (ref null $Variable)) (struct.get $Binary $forward (local.get $this))
      (then (struct.get $Binary $right (local.get $this)))
      (else (struct.get $Binary $left (local.get $this)))))

  ;; choose picks a direction and says whether the constraint joins the plan.
  ;; A stay is the weakest constraint, so it yields to anything already marked.
  (func $Stay.choose (type $Choose) (param $self (ref null $Object)) (param $mark i32) (result i32)
    (i32.ne
      (local.get $mark)
      (struct.get $Variable $mark
        (struct.get $Unary $target (ref.cast (ref $Unary) (local.get $self))))))

  (func $Edit.choose (type $Choose) (param $self (ref null $Object)) (param $mark i32) (result i32)
    (i32.const 1))

  (func $Binary.choose (type $Choose) (param $self (ref null $Object)) (param $mark i32)
    (result i32)
    (local $this (ref $Binary)) (local $left i32)
    (local.set $this (ref.cast (ref $Binary) (local.get $self)))
    (local.set $left
      (i32.eq
        (struct.get $Variable $mark (struct.get $Binary $left (local.get $this)))
        (local.get $mark)))
    (if
      (i32.eq
        (local.get $left)
        (i32.eq
          (struct.get $Variable $mark (struct.get $Binary $right (local.get $this)))
          (local.get $mark)))
      (then (return (i32.const 0))))
    (struct.set $Binary $forward (local.get $this) (local.get $left))
    (i32.const 1))

  (func $Stay.execute (type $Execute) (param $self (ref null $Object)))

  (func $Edit.execute (type $Execute) (param $self (ref null $Object))
    (local $this (ref $Edit))
    (local.set $this (ref.cast (ref $Edit) (local.get $self)))
    (struct.set $Variable $value
      (struct.get $Edit $target (local.get $this))
      (struct.get $Edit $wanted (local.get $this))))

  (func $Equal.execute (type $Execute) (param $self (ref null $Object))
    (local $this (ref $Binary))
    (local.set $this (ref.cast (ref $Binary) (local.get $self)))
    (if (struct.get $Binary $forward (local.get $this))
      (then
        (struct.set $Variable $value
          (struct.get $Binary $right (local.get $this))
          (struct.get $Variable $value (struct.get $Binary $left (local.get $this)))))
      (else
        (struct.set $Variable $value
          (struct.get $Binary $left (local.get $this))
          (struct.get $Variable $value (struct.get $Binary $right (local.get $this)))))))

  (func $Offset.execute (type $Execute) (param $self (ref null $Object))
    (local $this (ref $Offset))
    (local.set $this (ref.cast (ref $Offset) (local.get $self)))
    (if (struct.get $Offset $forward (local.get $this))
      (then
        (struct.set $Variable $value
          (struct.get $Offset $right (local.get $this))
          (i32.add
            (struct.get $Variable $value (struct.get $Offset $left (local.get $this)))
            (struct.get $Offset $gap (local.get $this)))))
      (else
        (struct.set $Variable $value
          (struct.get $Offset $left (local.get $this))
          (i32.sub
            (struct.get $Variable $value (struct.get $Offset $right (local.get $this)))
            (struct.get $Offset $gap (local.get $this)))))))

  (func $Scale.execute (type $Execute) (param $self (ref null $Object))
    (local $this (ref $Scale)) (local $factor i32) (local $bias i32)
    (local.set $this (ref.cast (ref $Scale) (local.get $self)))
    (local.set $factor (struct.get $Variable $value (struct.get $Scale $factor (local.get $this))))
    (local.set $bias (struct.get $Variable $value (struct.get $Scale $bias (local.get $this))))
    (if (struct.get $Scale $forward (local.get $this))
      (then
        (struct.set $Variable $value
          (struct.get $Scale $right (local.get $this))
          (i32.add
            (i32.mul
              (struct.get $Variable $value (struct.get $Scale $left (local.get $this)))
              (local.get $factor))
            (local.get $bias))))
      (else
        (struct.set $Variable $value
          (struct.get $Scale $left (local.get $this))
          (i32.div_s
            (i32.sub
              (struct.get $Variable $value (struct.get $Scale $right (local.get $this)))
              (local.get $bias))
            (local.get $factor))))))

  (func $connect (param $constraint (ref $Binary))
    (call $Vector.put
      (struct.get $Variable $users (struct.get $Binary $left (local.get $constraint)))
      (local.get $constraint))
    (call $Vector.put
      (struct.get $Variable $users (struct.get $Binary $right (local.get $constraint)))
      (local.get $constraint)))

  (func $consider (param $plan (ref null $Vector)) (param $constraint (ref null $Object))
    (local $output (ref null $Variable))
    (if
      (call_indirect $methods (type $Choose)
        (local.get $constraint)
        (global.get $mark)
        (i32.load offset=8 (struct.get $Object $class (local.get $constraint))))
      (then
        (local.set $output
          (call_indirect $methods (type $Output)
            (local.get $constraint)
            (i32.load offset=4 (struct.get $Object $class (local.get $constraint)))))
        (struct.set $Variable $mark (local.get $output) (global.get $mark))
        (struct.set $Variable $source (local.get $output) (local.get $constraint))
        (call $Vector.put (local.get $plan) (local.get $constraint)))))

  ;; Orders the constraints breadth first from an edit; the plan is its own work list.
  (func $makePlan (param $edit (ref null $Edit)) (result (ref $Vector))
    (local $plan (ref $Vector)) (local $step (ref null $Object)) (local $output (ref null $Variable)) (local $user (ref null $Object))
    (local $i i32) (local $j i32)
    (global.set $mark (i32.add (global.get $mark) (i32.const 1)))
    (local.set $plan (call $Vector.new))
    (call $consider (local.get $plan) (local.get $edit))
    (loop $steps
      (local.set $step (call $Vector.get (local.get $plan) (local.get $i)))
      (local.set $output
        (call_indirect $methods (type $Output)
          (local.get $step)
          (i32.load offset=4 (struct.get $Object $class (local.get $step)))))
      (local.set $j (i32.const 0))
      (loop $users
        (local.set $user
          (call $Vector.get (struct.get $Variable $users (local.get $output)) (local.get $j)))
        (if (i32.eqz (ref.eq (local.get $user) (struct.get $Variable $source (local.get $output))))
          (then (call $consider (local.get $plan) (local.get $user))))
        (local.set $j (i32.add (local.get $j) (i32.const 1)))
        (br_if $users
          (i32.lt_u
            (local.get $j)
            (struct.get $Vector $length (struct.get $Variable $users (local.get $output))))))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $steps (i32.lt_u (local.get $i) (struct.get $Vector $length (local.get $plan)))))
    (local.get $plan))

  (func $runPlan (param $plan (ref null $Vector))
    (local $i i32) (local $step (ref null $Object))
    (loop $steps
      (local.set $step (call $Vector.get (local.get $plan) (local.get $i)))
      (call_indirect $methods (type $Execute)
        (local.get $step)
        (i32.load (struct.get $Object $class (local.get $step))))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $steps (i32.lt_u (local.get $i) (struct.get $Vector $length (local.get $plan))))))

  ;; Moves one variable through twelve values and sums what another one shows.
  (func $drag (param $moved (ref $Variable)) (param $watched (ref $Variable)) (result i64)
    (local $edit (ref $Edit)) (local $plan (ref $Vector)) (local $i i32) (local $sum i64)
    (local.set $edit (struct.new $Edit (i32.const 32) (local.get $moved) (i32.const 0)))
    (local.set $plan (call $makePlan (local.get $edit)))
    (loop $moves
      (struct.set $Edit $wanted (local.get $edit) (call $random (i32.const 10000)))
      (call $runPlan (local.get $plan))
      (local.set $sum
        (i64.add
          (local.get $sum)
          (i64.extend_i32_s (struct.get $Variable $value (local.get $watched)))))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $moves (i32.lt_u (local.get $i) (i32.const 12))))
    (local.get $sum))

  (func $chain (param $n i32) (result i64)
    (local $first (ref $Variable)) (local $last (ref $Variable)) (local $next (ref $Variable))
    (local.set $first (call $Variable.new (i32.const 0)))
    (local.set $last (local.get $first))
    (loop $links
      (local.set $next (call $Variable.new (i32.const 0)))
      (if (i32.rem_u (local.get $n) (i32.const 8))
        (then
          (call $connect
            (struct.new $Binary (i32.const 48) (local.get $last) (local.get $next) (i32.const 1))))
        (else
          (call $connect
            (struct.new $Offset
              (i32.const 64)
              (local.get $last)
              (local.get $next)
              (i32.const 1)
              (call $random (i32.const 9))))))
      (local.set $last (local.get $next))
      (local.set $n (i32.sub (local.get $n) (i32.const 1)))
      (br_if $links (local.get $n)))
    (call $Vector.put
      (struct.get $Variable $users (local.get $last))
      (struct.new $Unary (i32.const 16) (local.get $last)))
    (i64.add
      (call $drag (local.get $first) (local.get $last))
      (call $drag (local.get $last) (local.get $first))))

  (func $fan (param $n i32) (result i64)
    (local $hub (ref $Variable)) (local $leaf (ref $Variable)) (local $factor (ref $Variable)) (local $bias (ref $Variable))
    (local.set $hub (call $Variable.new (i32.const 0)))
    (local.set $leaf (local.get $hub))
    (local.set $factor (call $Variable.new (i32.add (i32.const 2) (call $random (i32.const 9)))))
    (local.set $bias (call $Variable.new (call $random (i32.const 500))))
    (loop $spokes
      (local.set $leaf (call $Variable.new (local.get $n)))
      (call $Vector.put
        (struct.get $Variable $users (local.get $leaf))
        (struct.new $Unary (i32.const 16) (local.get $leaf)))
      (call $connect
        (struct.new $Scale
          (i32.const 80)
          (local.get $hub)
          (local.get $leaf)
          (i32.const 1)
          (local.get $factor)
          (local.get $bias)))
      (local.set $n (i32.sub (local.get $n) (i32.const 1)))
      (br_if $spokes (local.get $n)))
    (i64.add
      (call $drag (local.get $hub) (local.get $leaf))
      (call $drag (local.get $leaf) (local.get $hub))))

  (func (export "main") (result i64)
    (local $round i32) (local $sum i64)
    (loop $rounds
      (local.set $sum
        (i64.add (i64.mul (local.get $sum) (i64.const 31)) (call $chain (i32.const 200))))
      (local.set $sum (i64.add (local.get $sum) (call $fan (i32.const 100))))
      (local.set $round (i32.add (local.get $round) (i32.const 1)))
      (br_if $rounds (i32.lt_u (local.get $round) (i32.const 20000))))
    (local.get $sum)))
;; result: -2149508176653692187
