;; A counted loop that sums an array many times over: no call, no allocation, and so little work that a poll shows.
(module
  (import "bench" "start" (func $start))
  (import "bench" "end" (func $end))
  (type $numbers (array (mut i32)))

  (func $sum (param $numbers (ref $numbers)) (result i32) (local $index i32) (local $sum i32)
    (loop $next
      (local.set $sum
        (i32.add (local.get $sum)
          (array.get $numbers (local.get $numbers) (i32.and (local.get $index) (i32.const 4095)))))
      (local.set $index (i32.add (local.get $index) (i32.const 1)))
      (br_if $next (i32.lt_u (local.get $index) (i32.const 2_000_000))))
    (local.get $sum))

  (func (export "main") (param $rounds i32) (local $numbers (ref $numbers))
    (local.set $numbers (array.new $numbers (i32.const 3) (i32.const 4096)))
    (call $start)
    (loop $round
      (if (i32.ne (call $sum (local.get $numbers)) (i32.const 6_000_000)) (then (unreachable)))
      (br_if $round (local.tee $rounds (i32.sub (local.get $rounds) (i32.const 1)))))
    (call $end)))
