;; Instructions whose code refers to data that follows it, takes a special path for some operands, or misleads
;; Cranelift.
(module
  (global $total (mut i64) (i64.const 5))
  ;; A byte shift takes the address of a table in the constant pool, and a switch with many cases that of a jump table.
  (func (export "shift") (param $count i32) (result i32)
    (block $odd (block $even
      (br_table $even $odd $even $odd $even $odd $even $odd $even $odd $even $odd $even $odd $even $odd $even $odd
        $even $odd $even $odd $even $odd $even $odd $even $odd $even $odd $even $odd $even $odd (local.get $count)))
      (return (i8x16.extract_lane_u 3 (i8x16.shl (i8x16.splat (i32.const 0x5b)) (local.get $count)))))
    (i8x16.extract_lane_u 3 (i8x16.shr_u (i8x16.splat (i32.const 0xdb)) (local.get $count))))
  ;; The next iteration depends on the minimum.
  (func (export "running_min") (param $level f64) (param $sample f64) (result f64) (local $count i32)
    (loop $next
      (local.set $level (f64.min (local.get $level) (local.get $sample)))
      (br_if $next (i32.lt_u (local.tee $count (i32.add (local.get $count) (i32.const 1))) (i32.const 20))))
    (local.get $level))
  ;; The store after the loop overwrites the one in it, which the next iteration reads.
  (func (export "store_in_loop") (result i64) (local $count i32)
    (loop $next
      (global.set $total (i64.add (i64.mul (global.get $total) (i64.const 3)) (i64.const 2)))
      (br_if $next (i32.lt_s (local.tee $count (i32.add (local.get $count) (i32.const 1))) (i32.const 12))))
    (global.set $total (i64.mul (global.get $total) (i64.const 3)))
    (global.get $total))
  (func (export "quarter") (param f32) (result f32) (f32.div (local.get 0) (f32.const -4)))
  ;; The reciprocal of this divisor is infinite.
  (func (export "divide_by_subnormal") (param f64) (result f64) (f64.div (local.get 0) (f64.const 0x1p-1074)))
  (func (export "third") (param f64) (result f64) (f64.div (local.get 0) (f64.const 3))))
(assert_return (invoke "shift" (i32.const 2)) (i32.const 0x6c))
(assert_return (invoke "shift" (i32.const 3)) (i32.const 0x1b))
(assert_return (invoke "running_min" (f64.const 2) (f64.const 1)) (f64.const 1))
(assert_return (invoke "running_min" (f64.const 0) (f64.const -0)) (f64.const -0))
(assert_return (invoke "running_min" (f64.const 1) (f64.const nan)) (f64.const nan:canonical))
(assert_return (invoke "quarter" (f32.const 0x1.8p-147)) (f32.const -0x1p-148))
(assert_return (invoke "divide_by_subnormal" (f64.const 0x1p-1070)) (f64.const 16))
(assert_return (invoke "third" (f64.const 5)) (f64.const 0x1.aaaaaaaaaaaabp+0))
(assert_return (invoke "store_in_loop") (i64.const 9565935))
