;; Allocation patterns for tests of the collector's policy. A cell takes 24 bytes.
(module
  (type $cell (struct (field $next (mut (ref null $cell))) (field (mut i64))))
  (type $bytes (array (mut i8)))
  (type $slots (array (mut anyref)))
  (global $list (mut (ref null $cell)) (ref.null $cell))
  (global $slots (mut (ref null $slots)) (ref.null $slots))
  (global $garbage (mut anyref) (ref.null any))
  (global $seed (mut i64) (i64.const 1))

  ;; Allocates $count dead cells under $depth frames.
  (func $churn (export "churn") (param $depth i32) (param $count i32) (result i32)
    (if (local.get $depth)
      (then (return (i32.xor (call $churn (i32.sub (local.get $depth) (i32.const 1)) (local.get $count)) (local.get $depth)))))
    (loop $next
      (global.set $garbage (struct.new_default $cell))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))
    (i32.const 0))

  ;; Adds $count cells to a list that stays live.
  (func (export "build") (param $count i32)
    (loop $next
      (global.set $list (struct.new $cell (global.get $list) (i64.const 0)))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))

  ;; Allocates $count buffers of 400,000 bytes, of which the last $window are live.
  (func (export "serve") (param $window i32) (param $count i32)
    (global.set $slots (array.new_default $slots (local.get $window)))
    (loop $next
      (array.set $slots (global.get $slots) (i32.rem_u (local.get $count) (local.get $window))
        (array.new_default $bytes (i32.const 400_000)))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))

  ;; Appends $count nodes to a linked queue, each with a buffer of 400,000 bytes. Only the last node is live.
  (func (export "enqueue") (param $count i32) (local $node (ref $slots))
    (global.set $slots (array.new_default $slots (i32.const 2)))
    ;; The collections promote the first node.
    (drop (call $churn (i32.const 0) (i32.const 1_000_000)))
    (loop $next
      (local.set $node (array.new_fixed $slots 2 (ref.null any) (array.new_default $bytes (i32.const 400_000))))
      (array.set $slots (global.get $slots) (i32.const 0) (local.get $node))
      (global.set $slots (local.get $node))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))

  ;; Keeps a buffer only in this frame, while $depth frames above it allocate. Returns the buffer's last byte, which is 42.
  (func (export "hold") (param $depth i32) (result i32) (local $buffer (ref $bytes))
    (local.set $buffer (array.new $bytes (i32.const 42) (i32.const 400_000)))
    (drop (call $churn (local.get $depth) (i32.const 2_000_000)))
    (global.set $garbage (array.new $bytes (i32.const 7) (i32.const 400_000)))
    (array.get_u $bytes (local.get $buffer) (i32.const 399_999)))

  ;; Allocates $count arrays of 2 million references, of which the last two are live.
  (func (export "rotate") (param $count i32)
    (global.set $slots (array.new_default $slots (i32.const 2)))
    (loop $next
      (array.set $slots (global.get $slots) (i32.and (local.get $count) (i32.const 1))
        (array.new $slots (struct.new_default $cell) (i32.const 2_000_000)))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))

  ;; Allocates $count arrays of 600,000 references, each while the previous one is live.
  (func (export "replace") (param $count i32)
    (loop $next_array
      (global.set $slots (array.new_default $slots (i32.const 600_000)))
      (br_if $next_array (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))

  ;; Allocates $count arrays of 40,000 references, fills the first 4,000 of each with new cells, and drops it.
  (func (export "box") (param $count i32) (local $index i32)
    (loop $next_array
      (global.set $slots (array.new_default $slots (i32.const 40_000)))
      (local.set $index (i32.const 4_000))
      (loop $next_cell
        (array.set $slots (global.get $slots) (local.get $index) (struct.new_default $cell))
        (br_if $next_cell (local.tee $index (i32.sub (local.get $index) (i32.const 1)))))
      (br_if $next_array (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))

  ;; Replaces $count random entries of a table of $length, each with two new cells.
  (func (export "evict") (param $length i32) (param $count i32)
    (global.set $slots (array.new_default $slots (local.get $length)))
    (loop $next
      (global.set $seed (i64.add (i64.mul (global.get $seed) (i64.const 6364136223846793005)) (i64.const 1)))
      (array.set $slots (global.get $slots)
        (i32.rem_u (i32.wrap_i64 (i64.shr_u (global.get $seed) (i64.const 33))) (local.get $length))
        (struct.new $cell (struct.new_default $cell) (i64.const 0)))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))))
