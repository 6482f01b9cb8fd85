;; Inserts into and removes from a splay tree whose nodes carry payloads.
;;
;; Each unit of SIZE adds 40 nodes to the tree, up to 80,000 (some 35 MB), and 120 replacements.
;; Every operation rewires old nodes and every payload lives long enough to be promoted, which stresses
;; the write barrier, the remembered set and marking that runs beside the program.
(module
  (type $words (array i32))
  (type $payload (struct (field $words (ref $words)) (field $next (ref null $payload))))
  (type $node (struct
    (field $key i32)
    (field $payload (ref null $payload))
    (field $left (mut (ref null $node)))
    (field $right (mut (ref null $node)))))

  (global $root (mut (ref null $node)) (ref.null none))
  (global $seed (mut i32) (i32.const 0))
  ;; The sum of the keys that the tree should hold.
  (global $shadow_sum (mut i64) (i64.const 0))

  ;; Scrambles a counter with invertible steps, so no key is drawn twice.
  (func $fresh_key (result i32)
    (local $x i32)
    (global.set $seed (i32.add (global.get $seed) (i32.const 1)))
    (local.set $x (i32.mul (global.get $seed) (i32.const 0x9e3779b1)))
    (i32.mul (i32.xor (local.get $x) (i32.shr_u (local.get $x) (i32.const 15))) (i32.const 0x85ebca6b)))

  (func $new_payload (param $key i32) (param $links i32) (result (ref null $payload))
    (if (i32.eqz (local.get $links)) (then (return (ref.null none))))
    (struct.new $payload
      (array.new $words (local.get $key) (i32.const 10))
      (call $new_payload (local.get $key) (i32.sub (local.get $links) (i32.const 1)))))

  (func $verify_payload (param $node (ref null $node))
    (local $link (ref null $payload)) (local $links i32)
    (local.set $link (struct.get $node $payload (local.get $node)))
    (loop $each
      (if (i32.ne (array.get $words (struct.get $payload $words (local.get $link)) (local.get $links))
                  (struct.get $node $key (local.get $node)))
        (then (unreachable)))
      (local.set $links (i32.add (local.get $links) (i32.const 1)))
      (br_if $each (i32.eqz (ref.is_null (local.tee $link (struct.get $payload $next (local.get $link)))))))
    (if (i32.ne (local.get $links) (i32.const 5)) (then (unreachable))))

  ;; Top-down splaying: returns the tree with the key, or a neighbour of it, at the root.
  (func $splay (param $top (ref null $node)) (param $key i32) (result (ref null $node))
    (local $sides (ref $node)) (local $child (ref $node))
    (local $lesser (ref null $node)) (local $greater (ref null $node))
    ;; Lesser nodes collect on the right of this placeholder, and greater nodes on its left.
    (local.set $sides (struct.new_default $node))
    (local.set $lesser (local.tee $greater (local.get $sides)))
    (block $found
      (loop $descend
        (br_if $found (i32.eq (local.get $key) (struct.get $node $key (local.get $top))))
        (if (i32.lt_u (local.get $key) (struct.get $node $key (local.get $top)))
          (then
            (local.set $child (br_on_null $found (struct.get $node $left (local.get $top))))
            (if (i32.lt_u (local.get $key) (struct.get $node $key (local.get $child)))
              (then
                (struct.set $node $left (local.get $top) (struct.get $node $right (local.get $child)))
                (struct.set $node $right (local.get $child) (local.get $top))
                (local.set $top (local.get $child))
                (local.set $child (br_on_null $found (struct.get $node $left (local.get $top))))))
            (struct.set $node $left (local.get $greater) (local.get $top))
            (local.set $greater (local.get $top))
            (local.set $top (local.get $child)))
          (else
            (local.set $child (br_on_null $found (struct.get $node $right (local.get $top))))
            (if (i32.gt_u (local.get $key) (struct.get $node $key (local.get $child)))
              (then
                (struct.set $node $right (local.get $top) (struct.get $node $left (local.get $child)))
                (struct.set $node $left (local.get $child) (local.get $top))
                (local.set $top (local.get $child))
                (local.set $child (br_on_null $found (struct.get $node $right (local.get $top))))))
            (struct.set $node $right (local.get $lesser) (local.get $top))
            (local.set $lesser (local.get $top))
            (local.set $top (local.get $child))))
        (br $descend)))
    (struct.set $node $right (local.get $lesser) (struct.get $node $left (local.get $top)))
    (struct.set $node $left (local.get $greater) (struct.get $node $right (local.get $top)))
    (struct.set $node $left (local.get $top) (struct.get $node $right (local.get $sides)))
    (struct.set $node $right (local.get $top) (struct.get $node $left (local.get $sides)))
    (local.get $top))

  (func $insert (param $key i32)
    (local $node (ref $node)) (local $top (ref null $node))
    (local.set $node
      (struct.new $node (local.get $key) (call $new_payload (local.get $key) (i32.const 5))
        (ref.null none) (ref.null none)))
    (block $linked
      (local.set $top (call $splay (br_on_null $linked (global.get $root)) (local.get $key)))
      (if (i32.lt_u (local.get $key) (struct.get $node $key (local.get $top)))
        (then
          (struct.set $node $right (local.get $node) (local.get $top))
          (struct.set $node $left (local.get $node) (struct.get $node $left (local.get $top)))
          (struct.set $node $left (local.get $top) (ref.null none)))
        (else
          (struct.set $node $left (local.get $node) (local.get $top))
          (struct.set $node $right (local.get $node) (struct.get $node $right (local.get $top)))
          (struct.set $node $right (local.get $top) (ref.null none)))))
    (global.set $root (local.get $node))
    (global.set $shadow_sum (i64.add (global.get $shadow_sum) (i64.extend_i32_u (local.get $key)))))

  ;; Removes a node next to the probe in key order and returns its key.
  (func $remove_near (param $probe i32) (result i64)
    (local $victim (ref null $node)) (local $key i32)
    (local.set $victim (call $splay (global.get $root) (local.get $probe)))
    (local.set $key (struct.get $node $key (local.get $victim)))
    (call $verify_payload (local.get $victim))
    (if (ref.is_null (struct.get $node $left (local.get $victim)))
      (then (global.set $root (struct.get $node $right (local.get $victim))))
      (else
        (global.set $root (call $splay (struct.get $node $left (local.get $victim)) (local.get $key)))
        (struct.set $node $right (global.get $root) (struct.get $node $right (local.get $victim)))))
    (global.set $shadow_sum (i64.sub (global.get $shadow_sum) (i64.extend_i32_u (local.get $key))))
    (i64.extend_i32_u (local.get $key)))

  ;; Sums the keys, each of which must lie strictly between the bounds.
  (func $audit (param $node (ref null $node)) (param $low i64) (param $high i64) (result i64)
    (local $key i64)
    (if (ref.is_null (local.get $node)) (then (return (i64.const 0))))
    (local.set $key (i64.extend_i32_u (struct.get $node $key (local.get $node))))
    (if (i32.or (i64.le_s (local.get $key) (local.get $low)) (i64.ge_s (local.get $key) (local.get $high)))
      (then (unreachable)))
    (call $verify_payload (local.get $node))
    (i64.add (local.get $key)
      (i64.add
        (call $audit (struct.get $node $left (local.get $node)) (local.get $low) (local.get $key))
        (call $audit (struct.get $node $right (local.get $node)) (local.get $key) (local.get $high)))))

  (func (export "main") (param $size i32) (result i64)
    (local $left i32) (local $checksum i64)
    (global.set $root (ref.null none))
    (global.set $seed (i32.const 0))
    (global.set $shadow_sum (i64.const 0))

    (local.set $left
      (i32.mul (i32.const 40)
        (select (local.get $size) (i32.const 2000) (i32.lt_u (local.get $size) (i32.const 2000)))))
    (loop $grow
      (call $insert (call $fresh_key))
      (br_if $grow (i32.gt_s (local.tee $left (i32.sub (local.get $left) (i32.const 1))) (i32.const 0))))

    (local.set $left (i32.mul (local.get $size) (i32.const 120)))
    (loop $replace
      (call $insert (call $fresh_key))
      (local.set $checksum
        (i64.add (i64.mul (local.get $checksum) (i64.const 31)) (call $remove_near (call $fresh_key))))
      (br_if $replace (i32.gt_s (local.tee $left (i32.sub (local.get $left) (i32.const 1))) (i32.const 0))))

    (if (i64.ne (call $audit (global.get $root) (i64.const -1) (i64.const 0x1_0000_0000))
                (global.get $shadow_sum))
      (then (unreachable)))
    (i64.add (local.get $checksum) (global.get $shadow_sum))))
