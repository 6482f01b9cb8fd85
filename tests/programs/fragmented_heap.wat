;; Replaces lists of 1 to 128 cells at scattered indices, so that no range of free blocks can hold an eden.
;; It also allocates large arrays, which stay young, so that the young generation is not empty.
(module
  (type $Cell (struct (field (ref null $Cell)) (field i64)))
  (type $Lists (array (mut (ref null $Cell))))
  (type $Bytes (array (mut i8)))
  (global $lists (export "lists") (ref $Lists) (array.new_default $Lists (i32.const 20000)))
  (global $large (export "large") (mut anyref) (ref.null any))
  (func $new_list (param $length i32) (result (ref null $Cell)) (local $list (ref null $Cell))
    (loop $next
      (local.set $list (struct.new $Cell (local.get $list) (i64.const 0)))
      (br_if $next (local.tee $length (i32.sub (local.get $length) (i32.const 1)))))
    (local.get $list))
  (func (export "churn") (param $count i32)
    (loop $next
      (array.set $Lists (global.get $lists) (i32.rem_u (i32.mul (local.get $count) (i32.const 7919)) (i32.const 20000))
        (call $new_list (i32.add (i32.and (local.get $count) (i32.const 127)) (i32.const 1))))
      (if (i32.eqz (i32.and (local.get $count) (i32.const 255)))
        (then (global.set $large (array.new_default $Bytes (i32.const 300000)))))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))))
