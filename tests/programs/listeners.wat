;; Builds a heap with known contents. `listen(n)` adds n listeners to a list, three in four of them
;; through $subscribe_often, and `churn(n)` allocates garbage at four sites.
(module
  (type $Bytes (array (mut i8)))
  (type $Listener (struct (field $id i64) (field $buffer (ref $Bytes))))
  (type $Node (struct (field $item (ref $Listener)) (field $next (ref null $Node))))
  (type $Bus (struct (field $listeners (mut (ref null $Node)))))
  (type $Small (struct (field i64)))
  (type $Pair (struct (field (ref $Small)) (field i64) (field i64)))
  (type $Words (array (mut i64)))
  ;; Exported globals keep the optimizer from eliminating allocations.
  (global $bus (export "bus") (ref $Bus) (struct.new_default $Bus))
  (global $last (export "last") (mut anyref) (ref.null any))

  (func $add (param $listener (ref $Listener))
    (struct.set $Bus $listeners (global.get $bus)
      (struct.new $Node (local.get $listener) (struct.get $Bus $listeners (global.get $bus)))))
  (func $subscribe_often (param $id i32)
    (call $add (struct.new $Listener (i64.extend_i32_u (local.get $id)) (array.new_default $Bytes (i32.const 40)))))
  (func $subscribe_seldom (param $id i32)
    (call $add (struct.new $Listener (i64.extend_i32_u (local.get $id)) (array.new_default $Bytes (i32.const 40)))))
  (func (export "listen") (param $n i32)
    (loop $next
      (if (i32.and (local.get $n) (i32.const 3))
        (then (call $subscribe_often (local.get $n)))
        (else (call $subscribe_seldom (local.get $n))))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 1))))))

  (func $small (result (ref $Small)) (struct.new $Small (i64.const 1)))
  (func $pair (global.set $last (struct.new $Pair (call $small) (i64.const 2) (i64.const 3))))
  (func $short_words (param $n i32) (global.set $last (array.new_default $Words (local.get $n))))
  (func $long_words (global.set $last (array.new_default $Words (i32.const 32767))))
  (func (export "churn") (param $n i32)
    (loop $next
      (call $pair)
      (call $short_words (i32.and (local.get $n) (i32.const 7)))
      (if (i32.eqz (i32.and (local.get $n) (i32.const 8191))) (then (call $long_words)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 1)))))
    (global.set $last (ref.null any))))
