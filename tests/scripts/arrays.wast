;; Bulk operations: short ones are inline and long ones go in chunks, and both need the barrier.
(module
  (type $box (struct (field $value i32)))
  (type $boxes (array (mut (ref null $box))))
  (type $shorts (array (mut i16)))
  (global $sink (mut anyref) (ref.null any))
  (table $table 0 (ref null $box))

  (func $age (local $round i32)
    (loop $next
      (global.set $sink (struct.new $box (i32.const -1)))
      (br_if $next (i32.lt_u (local.tee $round (i32.add (local.get $round) (i32.const 1))) (i32.const 3)))))
  (func $old_array (param $length i32) (result (ref $boxes)) (array.new_default $boxes (local.get $length)) (call $age))
  (func $last (param $array (ref $boxes)) (result i32)
    (call $age)
    (struct.get $box $value (array.get $boxes (local.get $array) (i32.sub (array.len (local.get $array)) (i32.const 1)))))

  (func (export "fill") (param $length i32) (result i32) (local $old (ref $boxes))
    (array.fill $boxes (local.tee $old (call $old_array (local.get $length)))
      (i32.const 0) (struct.new $box (i32.const 5)) (local.get $length))
    (call $last (local.get $old)))

  (func (export "copy") (param $length i32) (result i32) (local $old (ref $boxes))
    (array.copy $boxes $boxes (local.tee $old (call $old_array (local.get $length))) (i32.const 0)
      (array.new $boxes (struct.new $box (i32.const 6)) (local.get $length)) (i32.const 0) (local.get $length))
    (call $last (local.get $old)))

  ;; A large array is old from birth, in memory that may hold anything, and its element is young.
  (func (export "new") (param $length i32) (result i32)
    (global.set $sink (array.new $shorts (i32.const 0x5555) (i32.mul (local.get $length) (i32.const 4))))
    (call $age)
    (call $last (array.new $boxes (struct.new $box (i32.const 7)) (local.get $length))))

  (func (export "reused_memory_is_zeroed") (param $length i32) (result i32)
    (global.set $sink (array.new $shorts (i32.const -1) (local.get $length)))
    (call $age) (call $age) (call $age)
    (array.get_u $shorts (array.new_default $shorts (local.get $length)) (i32.sub (local.get $length) (i32.const 1))))

  (func (export "table") (param $count i32) (result i32)
    (drop (table.grow $table (struct.new $box (local.get $count)) (local.get $count)))
    (call $age)
    (struct.get $box $value (table.get $table (i32.sub (table.size $table) (i32.const 1)))))

  ;; Shifts a ramp by one, in either direction, and returns how many elements are out of place.
  (func (export "overlap") (param $length i32) (param $to i32) (param $from i32) (result i32)
    (local $array (ref $shorts)) (local $i i32) (local $wrong i32)
    (local.set $array (array.new_default $shorts (i32.add (local.get $length) (i32.const 1))))
    (loop $ramp
      (array.set $shorts (local.get $array) (i32.add (local.get $i) (local.get $from)) (local.get $i))
      (br_if $ramp (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (local.get $length))))
    (array.copy $shorts $shorts (local.get $array) (local.get $to) (local.get $array) (local.get $from) (local.get $length))
    (loop $check
      (local.set $i (i32.sub (local.get $i) (i32.const 1)))
      (local.set $wrong (i32.add (local.get $wrong)
        (i32.ne (array.get_u $shorts (local.get $array) (i32.add (local.get $i) (local.get $to))) (local.get $i))))
      (br_if $check (local.get $i)))
    (local.get $wrong)))

(assert_return (invoke "fill" (i32.const 3)) (i32.const 5))
(assert_return (invoke "fill" (i32.const 1000)) (i32.const 5))
(assert_return (invoke "fill" (i32.const 50000)) (i32.const 5))
(assert_return (invoke "copy" (i32.const 3)) (i32.const 6))
(assert_return (invoke "copy" (i32.const 1000)) (i32.const 6))
(assert_return (invoke "copy" (i32.const 50000)) (i32.const 6))
(assert_return (invoke "new" (i32.const 1)) (i32.const 7))
(assert_return (invoke "new" (i32.const 300000)) (i32.const 7))
(assert_return (invoke "reused_memory_is_zeroed" (i32.const 5)) (i32.const 0))
(assert_return (invoke "reused_memory_is_zeroed" (i32.const 200000)) (i32.const 0))
(assert_return (invoke "table" (i32.const 2)) (i32.const 2))
(assert_return (invoke "table" (i32.const 40000)) (i32.const 40000))
(assert_return (invoke "overlap" (i32.const 9) (i32.const 1) (i32.const 0)) (i32.const 0))
(assert_return (invoke "overlap" (i32.const 60000) (i32.const 1) (i32.const 0)) (i32.const 0))
(assert_return (invoke "overlap" (i32.const 60000) (i32.const 0) (i32.const 1)) (i32.const 0))

;; A constant byte array of literals is copied from the module. One with any other element is evaluated.
(module
  (type $bytes (array i8))
  (type $strings (array (ref $bytes)))
  (global $seven i32 (i32.const 7))
  (global $strings (ref $strings)
    (array.new_fixed $strings 4
      (array.new_fixed $bytes 2 (i32.const 1) (i32.const 0x102))
      (array.new_fixed $bytes 0)
      (array.new_fixed $bytes 2 (global.get $seven) (i32.add (i32.const 3) (i32.const 5)))
      (array.new_fixed $bytes 3 (i32.const -1) (i32.const 5) (i32.const 6))))
  (func (export "get") (param $string i32) (param $index i32) (result i32)
    (array.get_u $bytes (array.get $strings (global.get $strings) (local.get $string)) (local.get $index))))

(assert_return (invoke "get" (i32.const 0) (i32.const 1)) (i32.const 2))
(assert_trap (invoke "get" (i32.const 1) (i32.const 0)) "out of bounds array access")
(assert_return (invoke "get" (i32.const 2) (i32.const 0)) (i32.const 7))
(assert_return (invoke "get" (i32.const 2) (i32.const 1)) (i32.const 8))
(assert_return (invoke "get" (i32.const 3) (i32.const 0)) (i32.const 255))
(assert_return (invoke "get" (i32.const 3) (i32.const 2)) (i32.const 6))
