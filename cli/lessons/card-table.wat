;; An old array gets the only reference to a young object.
(module
  (import "stillpoint" "collect" (func $collect))
  (import "stillpoint" "collect_young" (func $collect_young))
  (type $item (struct (field $value (mut i32))))
  (type $items (array (mut (ref null $item))))
  ;; A card covers 512 bytes, so this array spans four.
  (global $table (ref $items) (array.new_default $items (i32.const 250)))

  (func $main (export "_start")
    ;; A full collection makes the array old.
    (call $collect)
    (array.set $items (global.get $table) (i32.const 150) (struct.new_default $item))
    ;; The item is promoted when it survives for the second time.
    (call $collect_young)
    (call $collect_young)))
