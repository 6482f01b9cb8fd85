;; Builds trees top-down and bottom-up beside long-lived data, in the shape of GCBench.
;;
;; GCBench is by John Ellis and Pete Kovac, as revised by Hans Boehm.
;; SIZE sets the nodes built at each depth in each direction: 500, and 3,000 more for each further unit.
;; The greatest depth grows from 7 at SIZE 1 to 16 at SIZE 512, and the array to 4 MB at SIZE 1000.
;; Lifetimes range from very short to the whole run, and top-down trees store young nodes into older ones.
(module
  (type $node (struct
    (field $left (mut (ref null $node)))
    (field $right (mut (ref null $node)))
    (field $depth (mut i32))
    (field $weight (mut i32))))
  (type $doubles (array (mut f64)))

  (func $min (param $a i32) (param $b i32) (result i32)
    (select (local.get $a) (local.get $b) (i32.lt_u (local.get $a) (local.get $b))))

  (func $nodes_in_tree (param $depth i32) (result i32)
    (i32.sub (i32.shl (i32.const 2) (local.get $depth)) (i32.const 1)))

  (func $childless (param $depth i32) (result (ref $node))
    (struct.new $node (ref.null none) (ref.null none) (local.get $depth) (i32.const 1)))

  (func $populate (param $node (ref null $node))
    (local $below i32)
    (local.set $below (i32.sub (struct.get $node $depth (local.get $node)) (i32.const 1)))
    (if (i32.lt_s (local.get $below) (i32.const 0)) (then (return)))
    (struct.set $node $left (local.get $node) (call $childless (local.get $below)))
    (struct.set $node $right (local.get $node) (call $childless (local.get $below)))
    (call $populate (struct.get $node $left (local.get $node)))
    (call $populate (struct.get $node $right (local.get $node))))

  (func $top_down (param $depth i32) (result (ref $node))
    (local $root (ref $node))
    (call $populate (local.tee $root (call $childless (local.get $depth))))
    (local.get $root))

  (func $bottom_up (param $depth i32) (result (ref $node))
    (if (i32.eqz (local.get $depth)) (then (return (call $childless (i32.const 0)))))
    (struct.new $node
      (call $bottom_up (i32.sub (local.get $depth) (i32.const 1)))
      (call $bottom_up (i32.sub (local.get $depth) (i32.const 1)))
      (local.get $depth)
      (i32.const 1)))

  (func $weigh (param $node (ref null $node)) (result i32)
    (if (i32.eqz (struct.get $node $depth (local.get $node)))
      (then (return (struct.get $node $weight (local.get $node)))))
    (i32.add (struct.get $node $weight (local.get $node))
      (i32.add
        (call $weigh (struct.get $node $left (local.get $node)))
        (call $weigh (struct.get $node $right (local.get $node))))))

  (func $verify_tree (param $root (ref $node)) (param $depth i32) (result i64)
    (local $weight i32)
    (local.set $weight (call $weigh (local.get $root)))
    (if (i32.ne (local.get $weight) (call $nodes_in_tree (local.get $depth))) (then (unreachable)))
    (i64.extend_i32_u (local.get $weight)))

  ;; Every depth gets the same budget of nodes, so only the lifetimes differ.
  (func $construct (param $depth i32) (param $budget i64) (result i64)
    (local $built i64)
    (loop $each_pair
      (drop (call $verify_tree (call $top_down (local.get $depth)) (local.get $depth)))
      (local.set $built
        (i64.add (local.get $built)
          (call $verify_tree (call $bottom_up (local.get $depth)) (local.get $depth))))
      (br_if $each_pair (i64.lt_s (local.get $built) (local.get $budget))))
    (local.get $built))

  (func $reciprocal (param $index i32) (result f64)
    (f64.div (f64.const 1) (f64.convert_i32_u (i32.add (local.get $index) (i32.const 1)))))

  (func $reciprocals (param $length i32) (result (ref $doubles))
    (local $array (ref $doubles)) (local $i i32)
    (local.set $array (array.new_default $doubles (local.get $length)))
    (loop $each
      (array.set $doubles (local.get $array) (local.get $i) (call $reciprocal (local.get $i)))
      (br_if $each (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (local.get $length))))
    (local.get $array))

  (func $verify_array (param $array (ref $doubles))
    (local $i i32)
    (loop $each
      (if (f64.ne (array.get $doubles (local.get $array) (local.get $i)) (call $reciprocal (local.get $i)))
        (then (unreachable)))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $each (i32.lt_u (local.get $i) (array.len (local.get $array))))))

  (func (export "main") (param $size i32) (result i64)
    (local $deepest i32) (local $depth i32) (local $budget i64) (local $checksum i64)
    (local $tree (ref $node)) (local $array (ref $doubles))
    (local.set $deepest (call $min (i32.sub (i32.const 38) (i32.clz (local.get $size))) (i32.const 16)))
    (local.set $budget
      (i64.sub (i64.mul (i64.extend_i32_u (local.get $size)) (i64.const 3000)) (i64.const 2500)))

    ;; A larger tree, dropped at once, stretches the heap first.
    (local.set $depth (i32.add (local.get $deepest) (i32.const 2)))
    (local.set $checksum (call $verify_tree (call $bottom_up (local.get $depth)) (local.get $depth)))

    (local.set $tree (call $top_down (local.get $deepest)))
    (local.set $array
      (call $reciprocals (i32.mul (call $min (local.get $size) (i32.const 1000)) (i32.const 500))))

    (local.set $depth (i32.const 4))
    (loop $each_depth
      (local.set $checksum
        (i64.add (i64.mul (local.get $checksum) (i64.const 31))
          (call $construct (local.get $depth) (local.get $budget))))
      (local.set $depth (i32.add (local.get $depth) (i32.const 2)))
      (br_if $each_depth (i32.le_u (local.get $depth) (local.get $deepest))))

    (call $verify_array (local.get $array))
    (i64.add (local.get $checksum) (call $verify_tree (local.get $tree) (local.get $deepest)))))
