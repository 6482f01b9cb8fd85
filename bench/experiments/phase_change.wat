;; A shared loop passes a temporary object to a callback. It is warmed up with one callback, and then used only with another.
;; The second phase should run as fast as it does when $warm_up is 1.
(module
  (type $pair (struct (field i32) (field i32)))
  (type $visit (func (param (ref $pair)) (result i32)))
  (elem declare func $first $second)
  (global $sink (mut i32) (i32.const 0))
  (func $first (type $visit) (i32.sub (struct.get $pair 0 (local.get 0)) (struct.get $pair 1 (local.get 0))))
  (func $second (type $visit) (i32.xor (struct.get $pair 0 (local.get 0)) (struct.get $pair 1 (local.get 0))))
  (func $each (param $visit (ref $visit)) (param $key i32) (result i32)
    (local $i i32) (local $sum i32)
    (local.set $i (i32.const 0))
    (loop $i_loop
      (local.set $sum (i32.add (local.get $sum) (call_ref $visit (struct.new $pair (local.get $key) (local.get $i)) (local.get $visit))))
      (br_if $i_loop (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.const 4000))))
    (local.get $sum))
  (func $repeat (param $visit (ref $visit)) (param $count i32) (result i32)
    (local $i i32) (local $sum i32)
    (local.set $i (i32.const 0))
    (loop $i_loop
      (local.set $sum (i32.add (local.get $sum) (call $each (local.get $visit) (local.get $i))))
      (br_if $i_loop (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (local.get $count))))
    (local.get $sum))
  (func (export "main") (param $warm_up i32) (result i32)
    (global.set $sink (call $repeat (ref.func $first) (local.get $warm_up)))
    (call $repeat (ref.func $second) (i32.const 200000))))
