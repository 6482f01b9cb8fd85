;; Composes closures and runs them in continuation-passing style, with tail calls and exceptions.
;;
;; SIZE 1 is one round; each further unit adds 110. A round builds and runs a pipeline of 200 stages.
;; Small short-lived objects are reached through indirect calls and casts, and references stay live across
;; tail calls, in handlers and inside exceptions. A cache of the last 1,000 short pipelines gives the old
;; generation something to free.
(module
  (type $box (struct (field $value i64)))
  (rec
    (type $resume (func (param (ref $continuation)) (param (ref $box)) (result (ref $box))))
    (type $continuation (sub (struct (field $code (ref $resume))))))
  (rec
    (type $apply
      (func (param (ref $closure)) (param (ref $box)) (param (ref $continuation)) (result (ref $box))))
    (type $closure (sub (struct (field $code (ref $apply))))))

  ;; Each subtype adds the variables that its code captures.
  (type $with_operand (sub final $closure (struct (field $code (ref $apply)) (field $operand i64))))
  (type $composition (sub final $closure (struct
    (field $code (ref $apply))
    (field $first (ref $closure))
    (field $second (ref $closure)))))
  (type $pending (sub final $continuation (struct
    (field $code (ref $resume))
    (field $closure (ref $closure))
    (field $rest (ref $continuation)))))

  ;; Carries everything needed to go on from where it was thrown.
  (tag $suspended (param (ref $continuation)) (param (ref $box)))

  (elem declare func $add $multiply $suspend $run_composition $run_pending $finish)

  ;; The pipeline being built should compute x * slope + intercept.
  (global $slope (mut i64) (i64.const 1))
  (global $intercept (mut i64) (i64.const 0))

  (func $invoke (type $apply)
    (param $closure (ref $closure)) (param $x (ref $box)) (param $rest (ref $continuation))
    (result (ref $box))
    (return_call_ref $apply (local.get $closure) (local.get $x) (local.get $rest)
      (struct.get $closure $code (local.get $closure))))

  (func $continue (type $resume) (param $rest (ref $continuation)) (param $x (ref $box)) (result (ref $box))
    (return_call_ref $resume (local.get $rest) (local.get $x)
      (struct.get $continuation $code (local.get $rest))))

  (func $add (type $apply)
    (param $self (ref $closure)) (param $x (ref $box)) (param $rest (ref $continuation)) (result (ref $box))
    (return_call $continue (local.get $rest)
      (struct.new $box
        (i64.add (struct.get $box $value (local.get $x))
          (struct.get $with_operand $operand (ref.cast (ref $with_operand) (local.get $self)))))))

  (func $multiply (type $apply)
    (param $self (ref $closure)) (param $x (ref $box)) (param $rest (ref $continuation)) (result (ref $box))
    (return_call $continue (local.get $rest)
      (struct.new $box
        (i64.mul (struct.get $box $value (local.get $x))
          (struct.get $with_operand $operand (ref.cast (ref $with_operand) (local.get $self)))))))

  (func $suspend (type $apply)
    (param $self (ref $closure)) (param $x (ref $box)) (param $rest (ref $continuation)) (result (ref $box))
    (throw $suspended (local.get $rest) (local.get $x)))

  (func $run_composition (type $apply)
    (param $self (ref $closure)) (param $x (ref $box)) (param $rest (ref $continuation)) (result (ref $box))
    (local $pair (ref $composition))
    (local.set $pair (ref.cast (ref $composition) (local.get $self)))
    (return_call $invoke (struct.get $composition $first (local.get $pair)) (local.get $x)
      (struct.new $pending (ref.func $run_pending)
        (struct.get $composition $second (local.get $pair)) (local.get $rest))))

  (func $run_pending (type $resume)
    (param $self (ref $continuation)) (param $x (ref $box)) (result (ref $box))
    (local $pending (ref $pending))
    (local.set $pending (ref.cast (ref $pending) (local.get $self)))
    (return_call $invoke (struct.get $pending $closure (local.get $pending)) (local.get $x)
      (struct.get $pending $rest (local.get $pending))))

  (func $finish (type $resume) (param $self (ref $continuation)) (param $x (ref $box)) (result (ref $box))
    (local.get $x))

  (func $new_stage (param $number i32) (result (ref $closure))
    (local $operand i64)
    ;; Odd factors lose no bits, so a fault in any stage shows in the result.
    (local.set $operand (i64.or (i64.extend_i32_u (local.get $number)) (i64.const 1)))
    (if (i32.eqz (i32.rem_u (local.get $number) (i32.const 200)))
      (then (return (struct.new $closure (ref.func $suspend)))))
    (if (i32.rem_u (local.get $number) (i32.const 3))
      (then
        (global.set $intercept (i64.add (global.get $intercept) (local.get $operand)))
        (return (struct.new $with_operand (ref.func $add) (local.get $operand)))))
    (global.set $slope (i64.mul (global.get $slope) (local.get $operand)))
    (global.set $intercept (i64.mul (global.get $intercept) (local.get $operand)))
    (struct.new $with_operand (ref.func $multiply) (local.get $operand)))

  (func $new_pipeline (param $first i32) (param $stages i32) (result (ref $closure))
    (local $half i32)
    (local.set $half (i32.shr_u (local.get $stages) (i32.const 1)))
    (if (i32.eqz (local.get $half)) (then (return_call $new_stage (local.get $first))))
    (struct.new $composition (ref.func $run_composition)
      (call $new_pipeline (local.get $first) (local.get $half))
      (call $new_pipeline
        (i32.add (local.get $first) (local.get $half)) (i32.sub (local.get $stages) (local.get $half)))))

  ;; Runs a closure to its end, resuming it whenever it suspends.
  (func $run (param $closure (ref $closure)) (param $input i64) (result i64)
    (local $rest (ref $continuation)) (local $x (ref $box))
    (local.set $x (struct.new $box (local.get $input)))
    (local.set $rest
      (struct.new $pending (ref.func $run_pending) (local.get $closure)
        (struct.new $continuation (ref.func $finish))))
    (loop $resume (result i64)
      (block $caught (result (ref $continuation) (ref $box))
        (return
          (struct.get $box $value
            (try_table (result (ref $box)) (catch $suspended $caught)
              (call $continue (local.get $rest) (local.get $x))))))
      (local.set $x)
      (local.set $rest)
      (br $resume)))

  (type $cache (array (mut (ref null $closure))))
  (global $cache (ref $cache) (array.new_default $cache (i32.const 1000)))

  (func (export "main") (param $size i32) (result i64)
    (local $left i32) (local $input i64) (local $output i64)
    (local.set $left (i32.sub (i32.mul (local.get $size) (i32.const 110)) (i32.const 109)))
    (loop $each_round
      (global.set $slope (i64.const 1))
      (global.set $intercept (i64.const 0))
      (local.set $input (local.get $output))
      (local.set $output
        (call $run (call $new_pipeline (local.get $left) (i32.const 200)) (local.get $input)))
      (if (i64.ne (local.get $output)
                  (i64.add (i64.mul (local.get $input) (global.get $slope)) (global.get $intercept)))
        (then (unreachable)))
      (array.set $cache (global.get $cache) (i32.rem_u (local.get $left) (i32.const 1000))
        (call $new_pipeline (local.get $left) (i32.const 4)))
      (local.set $left (i32.sub (local.get $left) (i32.const 1)))
      (br_if $each_round (i32.gt_s (local.get $left) (i32.const 0))))
    (local.get $output)))
