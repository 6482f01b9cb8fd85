;; Recurses through frames that each leave behind a stale reference to a large dead buffer.
;;
;; A descent is 64 frames deep. A buffer has 20 numbers at SIZE 1 and 128 more for each further unit, up to
;; 38,292 at SIZE 300; from there on, every 300 units add a descent.
;; The last eight buffers, of 300 KB each, are live. A conservative scan finds each frame's dead spill slot,
;; and keeps all 64.
(module
  (type $cell (struct (field $value i64) (field $next (ref null $cell))))
  (type $buffer (array (mut i64)))
  (type $recent (array (mut (ref null $buffer))))
  (global $recent (ref $recent) (array.new_default $recent (i32.const 8)))
  (tag $wrong_sum)

  (func $build (param $length i32) (result (ref null $cell))
    (local $head (ref null $cell))
    (loop $each
      (local.set $head
        (struct.new $cell (i64.extend_i32_u (local.get $length)) (local.get $head)))
      (br_if $each (local.tee $length (i32.sub (local.get $length) (i32.const 1)))))
    (local.get $head))

  ;; Sums a list, which must hold 1 to length.
  (func $verify (param $cell (ref null $cell)) (param $length i32) (result i64)
    (local $sum i64) (local $n i64)
    (loop $each
      (local.set $sum (i64.add (local.get $sum) (struct.get $cell $value (local.get $cell))))
      (br_if $each (i32.eqz (ref.is_null (local.tee $cell (struct.get $cell $next (local.get $cell)))))))
    (local.set $n (i64.extend_i32_u (local.get $length)))
    (if (i64.ne (local.get $sum)
          (i64.shr_u (i64.mul (local.get $n) (i64.add (local.get $n) (i64.const 1))) (i64.const 1)))
      (then (throw $wrong_sum)))
    (local.get $sum))

  ;; Recursive, so that inlining cannot remove the call.
  (func $make_garbage (param $length i32) (result i64)
    (if (i32.eqz (local.get $length)) (then (return (i64.const 0))))
    (i64.add
      (call $make_garbage (i32.shr_u (local.get $length) (i32.const 2)))
      (call $verify (call $build (local.get $length)) (local.get $length))))

  (func $descend (param $depth i32) (param $length i32) (param $offset i64) (result i64)
    (local $buffer (ref $buffer)) (local $sum i64)
    (if (i32.eqz (local.get $depth)) (then (return (i64.const 0))))
    (local.set $buffer (array.new $buffer (local.get $offset) (local.get $length)))
    (array.set $recent (global.get $recent) (i32.and (local.get $depth) (i32.const 7)) (local.get $buffer))
    ;; No register outlasts a call that has a handler, so the buffer gets a stack slot.
    (block $failed
      (try_table (catch $wrong_sum $failed)
        (local.set $sum (call $make_garbage (local.get $length)))))
    (local.set $sum
      (i64.add (local.get $sum)
        (array.get $buffer (local.get $buffer) (i32.rem_u (local.get $depth) (local.get $length)))))
    ;; The sum is never negative. Baseline code clears a slot at its last read, which this branch skips.
    (if (i64.lt_s (local.get $sum) (i64.const 0))
      (then (return (i64.extend_i32_u (array.len (local.get $buffer))))))
    ;; The frame is done with the buffer, but nothing clears its slot, and this frame outlasts all the deeper ones.
    (i64.add
      (i64.mul (i64.const 31)
        (call $descend (i32.sub (local.get $depth) (i32.const 1)) (local.get $length)
          (i64.add (local.get $offset) (i64.const 1))))
      (local.get $sum)))

  (func (export "main") (param $size i32) (result i64)
    (local $length i32) (local $checksum i64)
    (local.set $length
      (i32.sub
        (i32.mul (i32.const 128)
          (select (local.get $size) (i32.const 300) (i32.lt_u (local.get $size) (i32.const 300))))
        (i32.const 108)))
    (loop $each_descent
      (local.set $checksum
        (i64.add (local.get $checksum)
          (call $descend (i32.const 64) (local.get $length) (i64.extend_i32_u (local.get $size)))))
      (local.set $size (i32.sub (local.get $size) (i32.const 300)))
      (br_if $each_descent (i32.ge_s (local.get $size) (i32.const 300))))
    (local.get $checksum)))
