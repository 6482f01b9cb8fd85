;; Retains every object that it allocates, until the heap is exhausted.
(module
  (type $Bytes (array (mut i8)))
  (type $Entry (struct (field $page (ref $Bytes)) (field $next (ref null $Entry))))
  (global $cache (mut (ref null $Entry)) (ref.null $Entry))
  (func $filter (export "filter") (param (ref $Bytes)) (result (ref $Bytes))
    (loop $allocate
      (global.set $cache (struct.new $Entry (array.new_default $Bytes (i32.const 1000)) (global.get $cache)))
      (br $allocate))
    (unreachable)))
