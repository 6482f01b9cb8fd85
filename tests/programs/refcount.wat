;; Builds lists, cycles and shared objects for the reference counting tests. A node takes 24 bytes.
(module
  (type $node (struct (field $next (mut (ref null $node))) (field $other (mut (ref null $node)))))
  (type $nodes (array (mut (ref null $node))))
  (global $head (mut (ref null $node)) (ref.null $node))
  (global $array (mut (ref null $nodes)) (ref.null $nodes))

  ;; Returns a list whose nodes all reference `$other`. If `$is_cyclic`, the last node links to the first.
  (func $new_list (param $length i32) (param $is_cyclic i32) (param $other (ref null $node)) (result (ref null $node))
    (local $first (ref null $node)) (local $last (ref null $node))
    (local.set $first (local.tee $last (struct.new $node (ref.null $node) (local.get $other))))
    (block $done
      (loop $continue
        (br_if $done (i32.eqz (local.tee $length (i32.sub (local.get $length) (i32.const 1)))))
        (local.set $first (struct.new $node (local.get $first) (local.get $other)))
        (br $continue)))
    (if (local.get $is_cyclic) (then (struct.set $node $next (local.get $last) (local.get $first))))
    (local.get $first))

  (func (export "set_list") (param $length i32) (param $is_cyclic i32)
    (global.set $head (call $new_list (local.get $length) (local.get $is_cyclic) (ref.null $node))))

  ;; Sets `$head` to a list whose nodes all reference one list of `$shared_length` nodes.
  (func (export "set_list_with_shared_target") (param $length i32) (param $shared_length i32)
    (global.set $head
      (call $new_list (local.get $length) (i32.const 0)
        (call $new_list (local.get $shared_length) (i32.const 0) (ref.null $node)))))

  ;; Stores a new cyclic list in the `$other` field of `$head`.
  (func (export "attach_cycle") (param $length i32)
    (struct.set $node $other (global.get $head) (call $new_list (local.get $length) (i32.const 1) (ref.null $node))))

  (func (export "truncate_list") (struct.set $node $next (global.get $head) (ref.null $node)))

  (func (export "clear_roots") (global.set $head (ref.null $node)) (global.set $array (ref.null $nodes)))

  ;; Stores each node of the list in the `$other` field of `$head`. The last one remains there.
  (func (export "store_each") (local $node (ref null $node))
    (local.set $node (global.get $head))
    (loop $continue
      (struct.set $node $other (global.get $head) (local.get $node))
      (br_if $continue (i32.eqz (ref.is_null (local.tee $node (struct.get $node $next (local.get $node))))))))

  (func (export "set_array") (param $length i32) (global.set $array (array.new_default $nodes (local.get $length))))

  ;; Stores `$count` new lists in `$array`, at descending indices that wrap around.
  (func (export "replace_elements") (param $count i32) (param $length i32) (param $is_cyclic i32)
    (loop $continue
      (array.set $nodes (global.get $array) (i32.rem_u (local.get $count) (array.len (global.get $array)))
        (call $new_list (local.get $length) (local.get $is_cyclic) (ref.null $node)))
      (br_if $continue (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))

  (func (export "fill") (param $start i32) (param $count i32)
    (array.fill $nodes (global.get $array) (local.get $start) (ref.null $node) (local.get $count)))

  (func (export "copy") (param $to i32) (param $from i32) (param $count i32)
    (array.copy $nodes $nodes (global.get $array) (local.get $to) (global.get $array) (local.get $from) (local.get $count)))

  ;; Allocates `$count` nodes, each of which is unreachable after the next store to `$head`.
  (func (export "allocate_garbage") (param $count i32) (local $node (ref null $node))
    (local.set $node (global.get $head))
    (loop $continue
      (global.set $head (struct.new $node (local.get $node) (ref.null $node)))
      (br_if $continue (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))
    (global.set $head (local.get $node))))
