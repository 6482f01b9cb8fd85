;; Threads mutate random graphs, and check every edge that they follow against a shadow model.
;;
;; A node records the expected ID of each edge's target, and a checksum of its own ID.
;; A node that was freed and reused, or poisoned, or an edge that was not updated, fails those checks.
;; Each thread owns one graph. All of them also race on one shared table, whose nodes are only checked for
;; corruption.
(module
  (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
  (import "stillpoint" "join" (func $join (param i32)))
  (type $bytes (array (mut i8)))
  (rec
    (type $node (struct (field $id i64) (field $checksum i64) (field $payload (ref null $bytes))
      (field $edges (ref $nodes)) (field $expected_ids (ref $ids))
      (field $extra (mut (ref null $node))) (field $extra_id (mut i64))))
    (type $nodes (array (mut (ref null $node))))
    (type $ids (array (mut i64))))
  (type $worker (struct (field $state (mut i64)) (field $steps i32)))
  (type $handles (array (mut i32)))
  (global $shared_table (ref $nodes) (array.new_default $nodes (i32.const 64)))
  (elem declare func $run_worker)

  (func $next_random (param $worker (ref $worker)) (result i64)
    (struct.set $worker $state (local.get $worker)
      (i64.add (i64.mul (struct.get $worker $state (local.get $worker)) (i64.const 6364136223846793005)) (i64.const 1442695040888963407)))
    (struct.get $worker $state (local.get $worker)))
  (func $random_below (param $worker (ref $worker)) (param $bound i32) (result i32)
    (i32.rem_u (i32.wrap_i64 (i64.shr_u (call $next_random (local.get $worker)) (i64.const 33))) (local.get $bound)))
  (func $random_edge_index (param $worker (ref $worker)) (param $node (ref null $node)) (result i32)
    (call $random_below (local.get $worker) (array.len (struct.get $node $edges (local.get $node)))))

  (func $new_node (param $worker (ref $worker)) (param $edges i32) (result (ref $node)) (local $id i64)
    (struct.new $node (local.tee $id (i64.or (call $next_random (local.get $worker)) (i64.const 1)))
      (i64.rotl (local.get $id) (i64.const 29))
      (if (result (ref null $bytes)) (call $random_below (local.get $worker) (i32.const 16))
        (then (ref.null $bytes))
        (else (array.new $bytes (i32.wrap_i64 (local.get $id))
            (i32.add (i32.const 1) (call $random_below (local.get $worker) (i32.const 3000))))))
      (array.new_default $nodes (local.get $edges)) (array.new_default $ids (local.get $edges)) (ref.null $node) (i64.const 0)))

  ;; Returns the node's ID, or 0 for null. Traps if the node is corrupted.
  (func $get_verified_id (param $node (ref null $node)) (result i64) (local $id i64) (local $payload (ref $bytes))
    (if (ref.is_null (local.get $node)) (then (return (i64.const 0))))
    (local.set $id (struct.get $node $id (local.get $node)))
    (if (i64.ne (struct.get $node $checksum (local.get $node)) (i64.rotl (local.get $id) (i64.const 29))) (then (unreachable)))
    (block $none
      (local.set $payload (br_on_null $none (struct.get $node $payload (local.get $node))))
      (if (i32.ne (array.get_u $bytes (local.get $payload) (i32.sub (array.len (local.get $payload)) (i32.const 1)))
                  (i32.and (i32.wrap_i64 (local.get $id)) (i32.const 255)))
        (then (unreachable))))
    (local.get $id))
  (func $verify_id (param $node (ref null $node)) (param $id i64) (result (ref null $node))
    (if (i64.ne (call $get_verified_id (local.get $node)) (local.get $id)) (then (unreachable)))
    (local.get $node))
  (func $get_edge (param $node (ref null $node)) (param $i i32) (result (ref null $node))
    (call $verify_id (array.get $nodes (struct.get $node $edges (local.get $node)) (local.get $i))
      (array.get $ids (struct.get $node $expected_ids (local.get $node)) (local.get $i))))
  (func $set_edge (param $node (ref null $node)) (param $i i32) (param $to (ref null $node))
    (array.set $nodes (struct.get $node $edges (local.get $node)) (local.get $i) (local.get $to))
    (array.set $ids (struct.get $node $expected_ids (local.get $node)) (local.get $i) (call $get_verified_id (local.get $to))))

  ;; Follows a few random edges.
  (func $walk_edges (param $worker (ref $worker)) (param $node (ref $node)) (result (ref $node))
    (block $done (loop $next
      (local.set $node
        (br_on_null $done (call $get_edge (local.get $node) (call $random_edge_index (local.get $worker) (local.get $node)))))
      (br_if $next (call $random_below (local.get $worker) (i32.const 3)))))
    (local.get $node))

  (func $mutate_graph (param $worker (ref $worker)) (param $a (ref $node)) (param $b (ref $node))
    (local $i i32) (local $j i32) (local $count i32) (local $moved (ref null $node))
    (local.set $i (call $random_edge_index (local.get $worker) (local.get $a)))
    (local.set $j (call $random_edge_index (local.get $worker) (local.get $b)))
    (block $race (block $copy (block $swap_field (block $swap (block $insert
      (br_table $insert $insert $swap $swap $swap $swap_field $swap_field $copy $race
        (call $random_below (local.get $worker) (i32.const 9))))
      ;; Inserts a new node on an edge. One in 30,000 has a large edge array.
      (local.set $moved (call $new_node (local.get $worker)
        (select (i32.add (i32.const 1) (call $random_below (local.get $worker) (i32.const 4))) (i32.const 40000)
          (call $random_below (local.get $worker) (i32.const 30000)))))
      (if (call $random_below (local.get $worker) (i32.const 4))
        (then (call $set_edge (local.get $moved) (i32.const 0) (call $get_edge (local.get $a) (local.get $i)))))
      (return_call $set_edge (local.get $a) (local.get $i) (local.get $moved)))
      ;; Swaps two edges. The only reference to one node is on the stack during an allocation.
      (local.set $moved (call $get_edge (local.get $a) (local.get $i)))
      (call $set_edge (local.get $a) (local.get $i) (call $get_edge (local.get $b) (local.get $j)))
      (array.set $nodes (global.get $shared_table) (i32.const 0) (call $new_node (local.get $worker) (i32.const 1)))
      (return_call $set_edge (local.get $b) (local.get $j) (local.get $moved)))
      ;; Swaps an array element with a struct field.
      (local.set $moved (call $verify_id (struct.get $node $extra (local.get $a)) (struct.get $node $extra_id (local.get $a))))
      (struct.set $node $extra (local.get $a) (call $get_edge (local.get $b) (local.get $j)))
      (struct.set $node $extra_id (local.get $a) (call $get_verified_id (struct.get $node $extra (local.get $a))))
      (return_call $set_edge (local.get $b) (local.get $j) (local.get $moved)))
      ;; Copies a range of edges. If it has fewer than 5, clears the source range.
      (local.set $count (i32.sub (array.len (struct.get $node $edges (local.get $a))) (local.get $i)))
      (if (i32.or (ref.eq (local.get $a) (local.get $b))
                  (i32.gt_u (i32.add (local.get $j) (local.get $count)) (array.len (struct.get $node $edges (local.get $b)))))
        (then (return)))
      (array.copy $nodes $nodes (struct.get $node $edges (local.get $b)) (local.get $j) (struct.get $node $edges (local.get $a))
        (local.get $i) (local.get $count))
      (array.copy $ids $ids (struct.get $node $expected_ids (local.get $b)) (local.get $j) (struct.get $node $expected_ids (local.get $a))
        (local.get $i) (local.get $count))
      (if (i32.lt_u (local.get $count) (i32.const 5)) (then
        (array.fill $nodes (struct.get $node $edges (local.get $a)) (local.get $i) (ref.null $node) (local.get $count))
        (array.fill $ids (struct.get $node $expected_ids (local.get $a)) (local.get $i) (i64.const 0) (local.get $count))))
      (return))
    ;; Reads and writes the shared table, racing with the other threads.
    (local.set $moved (array.get $nodes (global.get $shared_table) (call $random_below (local.get $worker) (i32.const 64))))
    (array.set $nodes (global.get $shared_table) (call $random_below (local.get $worker) (i32.const 64))
      (select (result (ref null $node)) (local.get $moved) (call $new_node (local.get $worker) (i32.const 1))
        (call $random_below (local.get $worker) (i32.const 4))))
    (drop (call $get_verified_id (local.get $moved))))

  (func $run_worker (param $argument anyref) (local $worker (ref $worker)) (local $root (ref $node)) (local $remaining_steps i32)
    (local.set $worker (ref.cast (ref $worker) (local.get $argument)))
    (local.set $root (call $new_node (local.get $worker) (i32.const 3000)))
    (local.set $remaining_steps (struct.get $worker $steps (local.get $worker)))
    (loop $next
      (call $mutate_graph (local.get $worker) (call $walk_edges (local.get $worker) (local.get $root))
        (call $walk_edges (local.get $worker) (local.get $root)))
      (br_if $next (local.tee $remaining_steps (i32.sub (local.get $remaining_steps) (i32.const 1))))))

  (func (export "main") (param $seed i64) (param $threads i32) (param $steps i32) (local $handles (ref $handles)) (local $i i32)
    (local.set $handles (array.new_default $handles (local.get $threads)))
    (loop $start
      (array.set $handles (local.get $handles) (local.get $i) (call $spawn (ref.func $run_worker)
        (struct.new $worker (i64.add (i64.shl (local.get $seed) (i64.const 8)) (i64.extend_i32_u (local.get $i))) (local.get $steps))))
      (br_if $start (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (local.get $threads))))
    (loop $wait
      (call $join (array.get $handles (local.get $handles) (local.tee $i (i32.sub (local.get $i) (i32.const 1)))))
      (br_if $wait (local.get $i)))))
