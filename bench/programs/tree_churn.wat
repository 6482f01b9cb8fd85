;; Builds small binary trees and drops each one after a single walk.
;;
;; SIZE 1 is one round of four trees (2,716 nodes); each further unit adds 24 rounds.
;; Almost nothing survives, so this measures the allocation fast path and the fixed cost of a collection.
;; A log of the last 500 rounds, under 1% of what is allocated, gives the old generation something to free.
(module
  (type $node (struct (field $left (ref null $node)) (field $right (ref null $node)) (field $label i32)))
  (type $log (array (mut (ref null $node))))
  (global $log (ref $log) (array.new_default $log (i32.const 500)))

  ;; Nodes are numbered as in a binary heap, so a tree of n nodes holds each of 1..n once, plus the offset.
  (func $build (param $levels i32) (param $index i32) (param $offset i32) (result (ref $node))
    (local $child i32)
    (if (i32.eqz (local.tee $levels (i32.sub (local.get $levels) (i32.const 1))))
      (then
        (return
          (struct.new $node (ref.null none) (ref.null none)
            (i32.add (local.get $index) (local.get $offset))))))
    (local.set $child (i32.shl (local.get $index) (i32.const 1)))
    (struct.new $node
      (call $build (local.get $levels) (local.get $child) (local.get $offset))
      (call $build (local.get $levels) (i32.add (local.get $child) (i32.const 1)) (local.get $offset))
      (i32.add (local.get $index) (local.get $offset))))

  (func $sum_labels (param $node (ref null $node)) (result i64)
    (local $label i64)
    (local.set $label (i64.extend_i32_u (struct.get $node $label (local.get $node))))
    (if (ref.is_null (struct.get $node $left (local.get $node))) (then (return (local.get $label))))
    (i64.add (local.get $label)
      (i64.add
        (call $sum_labels (struct.get $node $left (local.get $node)))
        (call $sum_labels (struct.get $node $right (local.get $node))))))

  (func $churn (param $levels i32) (param $offset i32) (result i64)
    (local $nodes i64) (local $sum i64)
    (local.set $sum (call $sum_labels (call $build (local.get $levels) (i32.const 1) (local.get $offset))))
    (local.set $nodes (i64.sub (i64.shl (i64.const 1) (i64.extend_i32_u (local.get $levels))) (i64.const 1)))
    ;; With an odd number of consecutive labels, the sum is their count times the middle one.
    (if (i64.ne (local.get $sum)
          (i64.mul (local.get $nodes)
            (i64.add
              (i64.shr_u (i64.add (local.get $nodes) (i64.const 1)) (i64.const 1))
              (i64.extend_i32_u (local.get $offset)))))
      (then (unreachable)))
    (local.get $sum))

  (func (export "main") (param $size i32) (result i64)
    (local $rounds i32) (local $round i32) (local $levels i32) (local $checksum i64)
    (local.set $rounds (i32.sub (i32.mul (local.get $size) (i32.const 24)) (i32.const 23)))
    (loop $each_round
      (local.set $levels (i32.const 5))
      (loop $each_tree
        (local.set $checksum
          (i64.add (i64.mul (local.get $checksum) (i64.const 31))
            (call $churn (local.get $levels) (local.get $round))))
        (local.set $levels (i32.add (local.get $levels) (i32.const 2)))
        (br_if $each_tree (i32.le_u (local.get $levels) (i32.const 11))))
      (array.set $log (global.get $log) (i32.rem_u (local.get $round) (i32.const 500))
        (call $build (i32.const 4) (i32.const 1) (local.get $round)))
      (local.set $round (i32.add (local.get $round) (i32.const 1)))
      (br_if $each_round (i32.lt_s (local.get $round) (local.get $rounds))))
    (local.get $checksum)))
