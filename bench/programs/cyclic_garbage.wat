;; Builds documents whose elements point back at their parents, and keeps the last 256 open.
;;
;; A document is 341 elements in five levels, each with a text. SIZE 1 builds 12, and so does each further unit.
;; About 8 MB are open, so documents die old. Every other one is taken apart when it is closed, and then has
;; no cycle. Reference counting frees those, and leaks the rest unless something looks for cycles.
(module
  (type $text (array (mut i8)))
  (type $element (struct
    (field $parent (mut (ref null $element)))
    (field $first (mut (ref null $element)))
    (field $next (ref null $element))
    (field $text (ref $text))))
  (type $documents (array (mut (ref null $element))))
  (global $open (ref $documents) (array.new_default $documents (i32.const 256)))
  (global $random (mut i32) (i32.const 1))

  (func $next_random (result i32)
    (global.set $random (i32.add (i32.mul (global.get $random) (i32.const 1664525)) (i32.const 1013904223)))
    (i32.shr_u (global.get $random) (i32.const 16)))

  (func $build (param $parent (ref null $element)) (param $next (ref null $element)) (param $depth i32)
      (result (ref $element))
    (local $element (ref $element)) (local $children i32)
    (local.set $element
      (struct.new $element (local.get $parent) (ref.null $element) (local.get $next)
        (array.new $text (call $next_random) (i32.add (i32.const 16) (i32.and (call $next_random) (i32.const 63))))))
    (if (local.get $depth) (then
      (loop $each
        (struct.set $element $first (local.get $element)
          (call $build (local.get $element) (struct.get $element $first (local.get $element))
            (i32.sub (local.get $depth) (i32.const 1))))
        (br_if $each (i32.lt_u (local.tee $children (i32.add (local.get $children) (i32.const 1))) (i32.const 4))))))
    (local.get $element))

  ;; Sums the texts of an element, of those after it, and of all below them.
  (func $close (param $element (ref null $element)) (param $parent (ref null $element)) (param $takes_apart i32)
      (result i64)
    (local $sum i64) (local $text (ref $text))
    (block $done
      (loop $each
        (br_if $done (ref.is_null (local.get $element)))
        (if (i32.eqz (ref.eq (struct.get $element $parent (local.get $element)) (local.get $parent)))
          (then unreachable))
        (if (local.get $takes_apart)
          (then (struct.set $element $parent (local.get $element) (ref.null $element))))
        (local.set $text (struct.get $element $text (local.get $element)))
        (local.set $sum
          (i64.add (i64.mul (local.get $sum) (i64.const 31))
            (i64.add
              (i64.extend_i32_u (i32.mul (array.len (local.get $text)) (array.get_u $text (local.get $text) (i32.const 15))))
              (call $close (struct.get $element $first (local.get $element)) (local.get $element) (local.get $takes_apart)))))
        (local.set $element (struct.get $element $next (local.get $element)))
        (br $each)))
    (local.get $sum))

  ;; Closes the document in a place, and opens another there.
  (func $replace (param $place i32) (param $document (ref null $element)) (result i64)
    (call $close (array.get $documents (global.get $open) (local.get $place)) (ref.null $element)
      (i32.and (local.get $place) (i32.const 1)))
    (array.set $documents (global.get $open) (local.get $place) (local.get $document)))

  (func (export "main") (param $size i32) (result i64)
    (local $count i32) (local $sum i64)
    (global.set $random (i32.const 1))
    (local.set $size (i32.mul (local.get $size) (i32.const 12)))
    ;; The last 256 turns only close.
    (loop $each
      (local.set $sum
        (i64.add (i64.mul (local.get $sum) (i64.const 7))
          (call $replace (i32.and (local.get $count) (i32.const 255))
            (if (result (ref null $element)) (i32.lt_u (local.get $count) (local.get $size))
              (then (call $build (ref.null $element) (ref.null $element) (i32.const 4)))
              (else (ref.null $element))))))
      (br_if $each
        (i32.lt_u (local.tee $count (i32.add (local.get $count) (i32.const 1))) (i32.add (local.get $size) (i32.const 256)))))
    (local.get $sum)))
