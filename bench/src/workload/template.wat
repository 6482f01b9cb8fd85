  ;; Each busy thread runs the table of phases at the end of the generated module. In each phase it
  ;;
  ;; 1. fills a new container with items;
  ;; 2. recurses and runs the work stage, which allocates items, replaces some in the container, and stores references;
  ;; 3. waits at a barrier for the other busy threads, with the phase's live data at its peak;
  ;; 4. returns or throws out of the recursion, and releases the items that the phase does not retain.
  ;;
  ;; Survivors get the stamps 1, 2, 3 and so on. Each stamp is added to the checksum when its item is released.
  (import "wasi_snapshot_preview1" "clock_time_get" (func $clock_time_get (param i32 i64 i32) (result i32)))
  (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
  (import "stillpoint" "join" (func $join (param i32)))
  (import "stillpoint" "collect" (func $collect))

  ;; ---- Types of the phase table. phase.rs documents the fields, which codegen.rs emits in this order.

  (type $item (struct (field $kind i32) (field $length i32) (field $length_growth i32)))
  (type $stage (struct
    (field $steps i32) (field $survivor_count i32) (field $survivor (ref $item)) (field $garbage (ref $item))
    (field $store_pattern i32) (field $store_count i32) (field $bulk_length i32)))
  (type $phase (struct
    (field $shape i32) (field $capacity i32) (field $store_array_length i32) (field $fill (ref $stage))
    (field $work (ref $stage))
    (field $depth i32) (field $is_gradual i32) (field $throws i32) (field $retention_period i32)))
  (type $phases (array (ref $phase)))

  ;; ---- Items. Each stores its stamp twice, so that corruption is detected.

  (type $cell (struct (field $stamp i32) (field $stamp_copy i32)))
  (type $record (struct (field $stamp i32) (field (mut i64) (mut i64) (mut i64) (mut i64) (mut i64) (mut i64)) (field $stamp_copy i64)))
  (type $numbers (array (mut i64)))
  (type $references (array (mut eqref)))

  ;; ---- Containers and thread state

  (type $link (struct (field $item (mut eqref)) (field $next (mut (ref null $link)))))
  (type $node (struct
    (field $item (mut eqref)) (field $left (mut (ref null $node))) (field $right (mut (ref null $node)))))
  (type $container (struct
    (field $shape i32) (field $count (mut i32)) (field $oldest (mut i32)) (field $slots (ref null $references))
    (field $head (mut (ref null $link))) (field $cursor (mut (ref null $link))) (field $root (mut (ref null $node)))))

  (type $thread (struct
    (field $index i32) (field $random (mut i64)) (field $stamp (mut i32)) (field $checksum (mut i64))
    ;; The work units until the next clock read, the time of the last read, and the longest gap.
    (field $fuel (mut i32)) (field $last_read_ns (mut i64)) (field $longest_gap_ns (mut i64))
    (field $phase (mut (ref null $phase))) (field $step (mut i32)) (field $survivor_accumulator (mut i64))
    (field $container (mut (ref null $container))) (field $store_array (mut (ref null $references)))
    ;; The list of containers that outlive their phases.
    (field $retained (mut (ref null $link)))
    ;; Objects escape through these fields, so that the compiler cannot eliminate their allocation.
    (field $last_survivor (mut eqref)) (field $last_garbage (mut eqref)) (field $frame_cell (mut eqref))))
  (type $handles (array (mut i32)))

  (memory 1 1 shared)
  (global $ARRIVAL_COUNT_ADDRESS i32 (i32.const 0))
  (global $BLOCKED_COUNT_ADDRESS i32 (i32.const 64))
  (global $RELEASE_FLAG_ADDRESS i32 (i32.const 128))
  (global $BLOCKED_CHECKSUM_ADDRESS i32 (i32.const 192))
  ;; The address of the clock result buffers, which take one cache line for each busy thread.
  (global $CLOCK_BUFFERS_ADDRESS i32 (i32.const 256))

  (global $collects_at_peaks (mut i32) (i32.const 0))
  (global $escaped (mut eqref) (ref.null eq))
  (tag $unwind)
  (elem declare func $run_busy_thread $run_blocked_thread)

  ;; ---- Gap measurement

  ;; The work units between two clock reads. A unit is about one cache miss.
  (global $FUEL_PER_CLOCK_READ i32 (i32.const 256))
  ;; The maximum number of elements that one bulk operation initializes.
  (global $CHUNK_LENGTH i32 (i32.const 2048))
  ;; The allocation of an array of at least this length (2 MiB) is slow under any collector, so it is not timed.
  (global $UNTIMED_LENGTH i32 (i32.const 0x40000))

  ;; Reads the clock without recording a gap, which excludes the time since the last read.
  (func $restart_gap (param $thread (ref $thread))
    (local $address i32)
    (local.set $address
      (i32.add (global.get $CLOCK_BUFFERS_ADDRESS) (i32.shl (struct.get $thread $index (local.get $thread)) (i32.const 6))))
    (if (call $clock_time_get (i32.const 1) (i64.const 0) (local.get $address)) (then unreachable))
    (struct.set $thread $last_read_ns (local.get $thread) (i64.load (local.get $address)))
    (struct.set $thread $fuel (local.get $thread) (global.get $FUEL_PER_CLOCK_READ)))

  (func $measure_gap (param $thread (ref $thread))
    (local $last_read_ns i64)
    (local.set $last_read_ns (struct.get $thread $last_read_ns (local.get $thread)))
    (call $restart_gap (local.get $thread))
    (call $record_gap (local.get $thread)
      (i64.sub (struct.get $thread $last_read_ns (local.get $thread)) (local.get $last_read_ns))))

  (func $record_gap (param $thread (ref $thread)) (param $gap i64)
    (if (i64.gt_s (local.get $gap) (struct.get $thread $longest_gap_ns (local.get $thread)))
      (then (struct.set $thread $longest_gap_ns (local.get $thread) (local.get $gap)))))

  (func $consume_fuel (param $thread (ref $thread)) (param $units i32)
    (struct.set $thread $fuel (local.get $thread)
      (i32.sub (struct.get $thread $fuel (local.get $thread)) (local.get $units)))
    (if (i32.le_s (struct.get $thread $fuel (local.get $thread)) (i32.const 0))
      (then (call $measure_gap (local.get $thread)))))

  ;; ---- Arithmetic

  ;; Returns a random number below `$limit`, from Knuth's linear congruential generator.
  (func $random_below (param $thread (ref $thread)) (param $limit i32) (result i32)
    (struct.set $thread $random (local.get $thread)
      (i64.add (i64.mul (struct.get $thread $random (local.get $thread)) (i64.const 6364136223846793005))
        (i64.const 1442695040888963407)))
    (i32.wrap_i64 (i64.shr_u
      (i64.mul (i64.shr_u (struct.get $thread $random (local.get $thread)) (i64.const 32))
        (i64.extend_i32_u (local.get $limit)))
      (i64.const 32))))

  ;; Returns `$value * $numerator / $denominator`, with a 64-bit intermediate product.
  (func $mul_div (param $value i32) (param $numerator i32) (param $denominator i32) (result i32)
    (i32.wrap_i64 (i64.div_u
      (i64.mul (i64.extend_i32_u (local.get $value)) (i64.extend_i32_u (local.get $numerator)))
      (i64.extend_i32_u (local.get $denominator)))))

  (func $min (param $a i32) (param $b i32) (result i32)
    (select (local.get $a) (local.get $b) (i32.lt_u (local.get $a) (local.get $b))))

  ;; ---- Item allocation and verification

  (func $new_numbers (param $thread (ref $thread)) (param $length i32) (param $value i64) (result (ref $numbers))
    (local $array (ref $numbers)) (local $index i32) (local $count i32)
    (if (i32.ge_u (local.get $length) (global.get $UNTIMED_LENGTH)) (then (call $measure_gap (local.get $thread))))
    (local.set $array (array.new_default $numbers (local.get $length)))
    (if (i32.ge_u (local.get $length) (global.get $UNTIMED_LENGTH)) (then (call $restart_gap (local.get $thread))))
    (loop $chunks
      (local.set $count (call $min (global.get $CHUNK_LENGTH) (i32.sub (local.get $length) (local.get $index))))
      (array.fill $numbers (local.get $array) (local.get $index) (local.get $value) (local.get $count))
      (call $consume_fuel (local.get $thread) (i32.shr_u (local.get $count) (i32.const 3)))
      (br_if $chunks (i32.lt_u (local.tee $index (i32.add (local.get $index) (local.get $count))) (local.get $length))))
    (local.get $array))

  ;; Writes `$value` even if it is null. Otherwise, later scattered stores would each take a page fault.
  (func $new_references (param $thread (ref $thread)) (param $length i32) (param $value eqref) (result (ref $references))
    (local $array (ref $references)) (local $index i32) (local $count i32)
    (if (i32.ge_u (local.get $length) (global.get $UNTIMED_LENGTH)) (then (call $measure_gap (local.get $thread))))
    (local.set $array (array.new_default $references (local.get $length)))
    (if (i32.ge_u (local.get $length) (global.get $UNTIMED_LENGTH)) (then (call $restart_gap (local.get $thread))))
    (loop $chunks
      (local.set $count (call $min (global.get $CHUNK_LENGTH) (i32.sub (local.get $length) (local.get $index))))
      (array.fill $references (local.get $array) (local.get $index) (local.get $value) (local.get $count))
      (call $consume_fuel (local.get $thread) (i32.shr_u (local.get $count) (i32.const 3)))
      (br_if $chunks (i32.lt_u (local.tee $index (i32.add (local.get $index) (local.get $count))) (local.get $length))))
    (local.get $array))

  (func $new_cell (param $stamp i32) (result (ref $cell))
    (struct.new $cell (local.get $stamp) (local.get $stamp)))

  ;; Allocates an item. An array's length is interpolated at the thread's current step out of `$steps`.
  (func $new_item (param $thread (ref $thread)) (param $item (ref $item)) (param $steps i32) (param $stamp i32)
    (result eqref)
    (local $kind i32) (local $length i32)
    (local.set $kind (struct.get $item $kind (local.get $item)))
    (if (i32.eq (local.get $kind) (global.get $Cell)) (then (return (call $new_cell (local.get $stamp)))))
    (if (i32.eq (local.get $kind) (global.get $Record))
      (then (return (struct.new $record (local.get $stamp)
        (i64.const 1) (i64.const 2) (i64.const 3) (i64.const 4) (i64.const 5) (i64.const 6)
        (i64.extend_i32_u (local.get $stamp))))))
    (local.set $length (struct.get $item $length (local.get $item)))
    (if (struct.get $item $length_growth (local.get $item))
      (then (local.set $length (i32.add (local.get $length)
        (call $mul_div (struct.get $item $length_growth (local.get $item)) (struct.get $thread $step (local.get $thread))
          (local.get $steps))))))
    (if (result eqref) (i32.eq (local.get $kind) (global.get $Numbers))
      (then (call $new_numbers (local.get $thread) (local.get $length) (i64.extend_i32_u (local.get $stamp))))
      (else (call $new_references (local.get $thread) (local.get $length) (call $new_cell (local.get $stamp))))))

  (func $verify_stamp (param $stamp i64) (param $stamp_copy i64) (result i64)
    (if (i64.ne (local.get $stamp) (local.get $stamp_copy)) (then unreachable))
    (local.get $stamp))

  (func $get_cell_stamp (param $cell (ref $cell)) (result i64)
    (call $verify_stamp
      (i64.extend_i32_u (struct.get $cell $stamp (local.get $cell)))
      (i64.extend_i32_u (struct.get $cell $stamp_copy (local.get $cell)))))

  ;; Returns the item's stamp, and traps if the item is corrupted.
  (func $get_stamp (param $item eqref) (result i64)
    (local $record (ref $record)) (local $numbers (ref $numbers)) (local $references (ref $references))
    (if (ref.test (ref $cell) (local.get $item))
      (then (return (call $get_cell_stamp (ref.cast (ref $cell) (local.get $item))))))
    (if (ref.test (ref $record) (local.get $item))
      (then
        (local.set $record (ref.cast (ref $record) (local.get $item)))
        (return (call $verify_stamp
          (i64.extend_i32_u (struct.get $record $stamp (local.get $record)))
          (struct.get $record $stamp_copy (local.get $record))))))
    (if (ref.test (ref $numbers) (local.get $item))
      (then
        (local.set $numbers (ref.cast (ref $numbers) (local.get $item)))
        (return (call $verify_stamp
          (array.get $numbers (local.get $numbers) (i32.const 0))
          (array.get $numbers (local.get $numbers) (i32.sub (array.len (local.get $numbers)) (i32.const 1)))))))
    (local.set $references (ref.cast (ref $references) (local.get $item)))
    (call $verify_stamp
      (call $get_cell_stamp (ref.cast (ref $cell) (array.get $references (local.get $references) (i32.const 0))))
      (call $get_cell_stamp (ref.cast (ref $cell)
        (array.get $references (local.get $references) (i32.sub (array.len (local.get $references)) (i32.const 1)))))))

  (func $release_item (param $thread (ref $thread)) (param $item eqref)
    (struct.set $thread $checksum (local.get $thread)
      (i64.add (struct.get $thread $checksum (local.get $thread)) (call $get_stamp (local.get $item))))
    (call $consume_fuel (local.get $thread) (i32.const 2)))

  ;; ---- Container operations

  (func $has_slots (param $shape i32) (result i32)
    (i32.or (i32.eq (local.get $shape) (global.get $Table)) (i32.eq (local.get $shape) (global.get $Ring))))

  (func $new_container (param $thread (ref $thread)) (param $shape i32) (param $capacity i32) (result (ref $container))
    (struct.new $container (local.get $shape) (i32.const 0) (i32.const 0)
      (if (result (ref null $references)) (call $has_slots (local.get $shape))
        (then (call $new_references (local.get $thread) (local.get $capacity) (ref.null eq)))
        (else (ref.null $references)))
      (ref.null $link) (ref.null $link) (ref.null $node)))

  ;; Nodes are numbered as in a binary heap, so the bits of a node's number are its path from the root.
  (func $find_node (param $thread (ref $thread)) (param $container (ref $container)) (param $number i32)
    (result (ref null $node))
    (local $node (ref null $node)) (local $bit i32)
    (local.set $node (struct.get $container $root (local.get $container)))
    (local.set $bit (i32.shr_u (i32.const 0x80000000) (i32.clz (local.get $number))))
    (call $consume_fuel (local.get $thread) (i32.const 8))
    (loop $descend
      (if (local.tee $bit (i32.shr_u (local.get $bit) (i32.const 1)))
        (then
          (local.set $node (select (result (ref null $node))
            (struct.get $node $right (local.get $node)) (struct.get $node $left (local.get $node))
            (i32.and (local.get $number) (local.get $bit))))
          (br $descend))))
    (local.get $node))

  (func $add_item (param $thread (ref $thread)) (param $container (ref $container)) (param $item eqref)
    (local $shape i32) (local $count i32) (local $link (ref $link)) (local $node (ref $node))
    (local $parent (ref null $node))
    (local.set $shape (struct.get $container $shape (local.get $container)))
    (local.set $count (i32.add (struct.get $container $count (local.get $container)) (i32.const 1)))
    (struct.set $container $count (local.get $container) (local.get $count))
    (if (call $has_slots (local.get $shape))
      (then (return (array.set $references (struct.get $container $slots (local.get $container))
        (i32.sub (local.get $count) (i32.const 1)) (local.get $item)))))
    (if (i32.eq (local.get $shape) (global.get $List))
      (then (return (struct.set $container $head (local.get $container)
        (struct.new $link (local.get $item) (struct.get $container $head (local.get $container)))))))
    (if (i32.eq (local.get $shape) (global.get $Queue))
      (then
        (local.set $link (struct.new $link (local.get $item) (ref.null $link)))
        (if (i32.eq (local.get $count) (i32.const 1))
          (then (struct.set $container $head (local.get $container) (local.get $link)))
          (else (struct.set $link $next (struct.get $container $cursor (local.get $container)) (local.get $link))))
        (return (struct.set $container $cursor (local.get $container) (local.get $link)))))
    (local.set $node (struct.new $node (local.get $item) (ref.null $node) (ref.null $node)))
    (if (i32.eq (local.get $count) (i32.const 1))
      (then (return (struct.set $container $root (local.get $container) (local.get $node)))))
    (local.set $parent
      (call $find_node (local.get $thread) (local.get $container) (i32.shr_u (local.get $count) (i32.const 1))))
    (if (i32.and (local.get $count) (i32.const 1))
      (then (struct.set $node $right (local.get $parent) (local.get $node)))
      (else (struct.set $node $left (local.get $parent) (local.get $node)))))

  (func $remove_item (param $thread (ref $thread)) (param $container (ref $container)) (result eqref)
    (local $shape i32) (local $count i32) (local $link (ref null $link))
    (local.set $shape (struct.get $container $shape (local.get $container)))
    (local.set $count (struct.get $container $count (local.get $container)))
    (struct.set $container $count (local.get $container) (i32.sub (local.get $count) (i32.const 1)))
    (if (call $has_slots (local.get $shape))
      (then (return
        (array.get $references (struct.get $container $slots (local.get $container))
          (i32.sub (local.get $count) (i32.const 1))))))
    (if (i32.eq (local.get $shape) (global.get $Tree))
      (then (return
        (struct.get $node $item (call $find_node (local.get $thread) (local.get $container) (local.get $count))))))
    (local.set $link (struct.get $container $head (local.get $container)))
    (struct.set $container $head (local.get $container) (struct.get $link $next (local.get $link)))
    (struct.get $link $item (local.get $link)))

  ;; Stores `$item` in the container, and returns the item that it replaces.
  (func $replace_item (param $thread (ref $thread)) (param $container (ref $container)) (param $item eqref) (result eqref)
    (local $shape i32) (local $count i32) (local $index i32) (local $link (ref null $link)) (local $node (ref null $node))
    (local.set $shape (struct.get $container $shape (local.get $container)))
    (local.set $count (struct.get $container $count (local.get $container)))
    (if (i32.eq (local.get $shape) (global.get $Queue))
      (then
        (call $add_item (local.get $thread) (local.get $container) (local.get $item))
        (return (call $remove_item (local.get $thread) (local.get $container)))))
    (if (i32.eq (local.get $shape) (global.get $List))
      (then
        (local.set $link (struct.get $container $cursor (local.get $container)))
        (if (ref.is_null (local.get $link)) (then (local.set $link (struct.get $container $head (local.get $container)))))
        (struct.set $container $cursor (local.get $container) (struct.get $link $next (local.get $link)))
        (struct.get $link $item (local.get $link))
        (struct.set $link $item (local.get $link) (local.get $item))
        return))
    (if (i32.eq (local.get $shape) (global.get $Tree))
      (then
        (local.set $node (call $find_node (local.get $thread) (local.get $container)
          (i32.add (call $random_below (local.get $thread) (local.get $count)) (i32.const 1))))
        (struct.get $node $item (local.get $node))
        (struct.set $node $item (local.get $node) (local.get $item))
        return))
    (if (i32.eq (local.get $shape) (global.get $Ring))
      (then
        (local.set $index (struct.get $container $oldest (local.get $container)))
        (struct.set $container $oldest (local.get $container)
          (i32.rem_u (i32.add (local.get $index) (i32.const 1)) (local.get $count))))
      (else (local.set $index (call $random_below (local.get $thread) (local.get $count)))))
    (array.get $references (struct.get $container $slots (local.get $container)) (local.get $index))
    (array.set $references (struct.get $container $slots (local.get $container)) (local.get $index) (local.get $item)))

  ;; Empties `$container`. If `$retained_items` is not null, one item in `$period` moves to that container.
  (func $drain_container (param $thread (ref $thread)) (param $container (ref $container))
    (param $retained_items (ref null $container)) (param $period i32)
    (local $item eqref)
    (loop $items
      (local.set $item (call $remove_item (local.get $thread) (local.get $container)))
      (if (if (result i32) (ref.is_null (local.get $retained_items))
        (then (i32.const 1))
        (else (i32.rem_u (struct.get $container $count (local.get $container)) (local.get $period))))
        (then (call $release_item (local.get $thread) (local.get $item)))
        (else (call $add_item (local.get $thread) (ref.as_non_null (local.get $retained_items)) (local.get $item))))
      (br_if $items (struct.get $container $count (local.get $container)))))

  ;; ---- Stores. The store array references only the container's items, so no store changes the live data.

  (func $run_store (param $thread (ref $thread)) (param $stage (ref $stage))
    (local $store_pattern i32) (local $bulk_length i32) (local $count i32) (local $from i32) (local $to i32)
    (local $item eqref)
    (local $slots (ref null $references)) (local $store_array (ref null $references))
    (local.set $store_pattern (struct.get $stage $store_pattern (local.get $stage)))
    (local.set $bulk_length (struct.get $stage $bulk_length (local.get $stage)))
    (local.set $slots (struct.get $container $slots (struct.get $thread $container (local.get $thread))))
    (local.set $count (struct.get $container $count (struct.get $thread $container (local.get $thread))))
    (call $consume_fuel (local.get $thread) (i32.add (i32.const 2) (i32.shr_u (local.get $bulk_length) (i32.const 3))))
    (local.set $from (call $random_below (local.get $thread) (local.get $count)))
    (if (i32.eq (local.get $store_pattern) (global.get $Swap))
      (then
        (local.set $to (call $random_below (local.get $thread) (local.get $count)))
        (local.set $item (array.get $references (local.get $slots) (local.get $to)))
        (array.set $references (local.get $slots) (local.get $to)
          (array.get $references (local.get $slots) (local.get $from)))
        (return (array.set $references (local.get $slots) (local.get $from) (local.get $item)))))
    (local.set $store_array (struct.get $thread $store_array (local.get $thread)))
    (local.set $to
      (call $random_below (local.get $thread) (i32.sub (array.len (local.get $store_array)) (local.get $bulk_length))))
    (if (i32.eq (local.get $store_pattern) (global.get $Old))
      (then (return (array.set $references (local.get $store_array) (local.get $to)
        (array.get $references (local.get $slots) (local.get $from))))))
    (if (i32.eq (local.get $store_pattern) (global.get $Young))
      (then (return
        (array.set $references (local.get $store_array) (local.get $to)
          (struct.get $thread $last_survivor (local.get $thread))))))
    (if (i32.eq (local.get $store_pattern) (global.get $Fill))
      (then (array.fill $references (local.get $store_array) (local.get $to)
        (struct.get $thread $last_survivor (local.get $thread)) (local.get $bulk_length)))
      (else (array.copy $references $references (local.get $store_array) (local.get $to) (local.get $slots)
        (local.get $from)
        (call $min (local.get $bulk_length) (i32.sub (local.get $count) (local.get $from)))))))

  ;; Verifies each item in the store array. A store that the collector missed leaves a dangling reference.
  (func $verify_store_array (param $thread (ref $thread)) (param $store_array (ref $references))
    (local $index i32) (local $item eqref)
    (loop $slots
      (if (i32.lt_u (local.get $index) (array.len (local.get $store_array)))
        (then
          (local.set $item (array.get $references (local.get $store_array) (local.get $index)))
          (if (i32.eqz (ref.is_null (local.get $item))) (then (drop (call $get_stamp (local.get $item)))))
          (call $consume_fuel (local.get $thread) (i32.const 1))
          (local.set $index (i32.add (local.get $index) (i32.const 1)))
          (br $slots)))))

  ;; ---- Stages

  (func $allocate_survivor (param $thread (ref $thread)) (param $stage (ref $stage))
    (local $container (ref $container)) (local $item eqref)
    (struct.set $thread $stamp (local.get $thread) (i32.add (struct.get $thread $stamp (local.get $thread)) (i32.const 1)))
    (local.set $item (call $new_item (local.get $thread) (struct.get $stage $survivor (local.get $stage))
      (struct.get $stage $steps (local.get $stage)) (struct.get $thread $stamp (local.get $thread))))
    (struct.set $thread $last_survivor (local.get $thread) (local.get $item))
    (local.set $container (ref.as_non_null (struct.get $thread $container (local.get $thread))))
    (if (i32.lt_u (struct.get $container $count (local.get $container))
      (struct.get $phase $capacity (struct.get $thread $phase (local.get $thread))))
      (then (call $add_item (local.get $thread) (local.get $container) (local.get $item)))
      (else (call $release_item (local.get $thread)
        (call $replace_item (local.get $thread) (local.get $container) (local.get $item))))))

  (func $allocate_garbage (param $thread (ref $thread)) (param $stage (ref $stage))
    ;; Release the previous garbage item first, so that two are never live at once.
    (struct.set $thread $last_garbage (local.get $thread) (ref.null eq))
    (struct.set $thread $last_garbage (local.get $thread)
      (call $new_item (local.get $thread) (struct.get $stage $garbage (local.get $stage))
        (struct.get $stage $steps (local.get $stage)) (i32.const 0))))

  ;; Runs the steps of `$stage` up to `$last_step`. The steps that allocate a survivor are evenly spaced.
  (func $run_steps (param $thread (ref $thread)) (param $stage (ref $stage)) (param $last_step i32)
    (local $survivor_accumulator i64) (local $steps i64) (local $store_count i32)
    (local.set $survivor_accumulator (struct.get $thread $survivor_accumulator (local.get $thread)))
    (local.set $steps (i64.extend_i32_u (struct.get $stage $steps (local.get $stage))))
    (loop $step
      (if (i32.lt_u (struct.get $thread $step (local.get $thread)) (local.get $last_step))
        (then
          (struct.set $thread $step (local.get $thread)
            (i32.add (struct.get $thread $step (local.get $thread)) (i32.const 1)))
          (local.set $survivor_accumulator
            (i64.add (local.get $survivor_accumulator)
              (i64.extend_i32_u (struct.get $stage $survivor_count (local.get $stage)))))
          (if (i64.ge_u (local.get $survivor_accumulator) (local.get $steps))
            (then
              (local.set $survivor_accumulator (i64.sub (local.get $survivor_accumulator) (local.get $steps)))
              (call $allocate_survivor (local.get $thread) (local.get $stage)))
            (else (call $allocate_garbage (local.get $thread) (local.get $stage))))
          (if (local.tee $store_count (struct.get $stage $store_count (local.get $stage)))
            (then (loop $store
              (call $run_store (local.get $thread) (local.get $stage))
              (br_if $store (local.tee $store_count (i32.sub (local.get $store_count) (i32.const 1)))))))
          (call $consume_fuel (local.get $thread) (i32.const 1))
          (br $step))))
    (struct.set $thread $survivor_accumulator (local.get $thread) (local.get $survivor_accumulator)))

  ;; ---- Recursion

  (func $recurse (param $thread (ref $thread)) (param $level i32)
    (local $cell (ref $cell))
    (struct.set $thread $frame_cell (local.get $thread) (local.tee $cell (call $new_cell (local.get $level))))
    (if (call $enter_frame (local.get $thread) (local.get $level))
      (then (call $recurse (local.get $thread) (i32.add (local.get $level) (i32.const 1)))))
    (call $leave_frame (local.get $thread) (local.get $cell)))

  ;; Runs this frame's share of the work stage, and returns whether the recursion continues.
  (func $enter_frame (param $thread (ref $thread)) (param $level i32) (result i32)
    (local $phase (ref null $phase)) (local $work (ref $stage)) (local $depth i32)
    (local.set $phase (struct.get $thread $phase (local.get $thread)))
    (local.set $work (struct.get $phase $work (local.get $phase)))
    (local.set $depth (struct.get $phase $depth (local.get $phase)))
    (call $consume_fuel (local.get $thread) (i32.const 2))
    (if (i32.or (struct.get $phase $is_gradual (local.get $phase)) (i32.eq (local.get $level) (local.get $depth)))
      (then (call $run_steps (local.get $thread) (local.get $work)
        (call $mul_div (struct.get $stage $steps (local.get $work)) (local.get $level) (local.get $depth)))))
    (if (i32.lt_u (local.get $level) (local.get $depth)) (then (return (i32.const 1))))
    (call $synchronize_peak (local.get $thread) (local.get $work))
    (if (struct.get $phase $throws (local.get $phase)) (then (call $measure_gap (local.get $thread)) (throw $unwind)))
    (i32.const 0))

  ;; A gradual recursion also allocates while returning, so that collections scan the stack as it shrinks.
  (func $leave_frame (param $thread (ref $thread)) (param $cell (ref $cell))
    (local $remaining i32)
    (struct.set $thread $frame_cell (local.get $thread) (local.get $cell))
    (call $release_item (local.get $thread) (local.get $cell))
    (if (struct.get $phase $is_gradual (struct.get $thread $phase (local.get $thread)))
      (then
        (local.set $remaining (i32.const 8))
        (loop $garbage
          (struct.set $thread $last_garbage (local.get $thread) (call $new_cell (local.get $remaining)))
          (br_if $garbage (local.tee $remaining (i32.sub (local.get $remaining) (i32.const 1))))))))

  ;; ---- Phases

  ;; Waits until the counter at `$address` is at least `$expected`.
  (func $wait_for_count (param $address i32) (param $expected i32)
    (local $observed i32)
    (loop $wait
      (if (i32.lt_u (local.tee $observed (i32.atomic.load (local.get $address))) (local.get $expected))
        (then (drop (memory.atomic.wait32 (local.get $address) (local.get $observed) (i64.const -1))) (br $wait)))))

  ;; Increments the counter at `$address`, wakes its waiters, and returns its previous value.
  (func $increment_and_notify (param $address i32) (result i32)
    (i32.atomic.rmw.add (local.get $address) (i32.const 1))
    (drop (memory.atomic.notify (local.get $address) (i32.const -1))))

  (func $wait_at_barrier
    (call $wait_for_count (global.get $ARRIVAL_COUNT_ADDRESS)
      (i32.mul (global.get $busy_threads)
        (i32.add (i32.div_u (call $increment_and_notify (global.get $ARRIVAL_COUNT_ADDRESS)) (global.get $busy_threads))
          (i32.const 1)))))

  ;; Each busy thread references its largest temporary items here, and the barrier makes their peaks coincide.
  (func $synchronize_peak (param $thread (ref $thread)) (param $work (ref $stage))
    (call $allocate_garbage (local.get $thread) (local.get $work))
    (struct.set $thread $last_survivor (local.get $thread)
      (call $new_item (local.get $thread) (struct.get $stage $survivor (local.get $work))
        (struct.get $stage $steps (local.get $work)) (i32.const 0)))
    (call $measure_gap (local.get $thread))
    (call $wait_at_barrier)
    (if (i32.and (global.get $collects_at_peaks) (i32.eqz (struct.get $thread $index (local.get $thread))))
      (then (call $collect)))
    (call $wait_at_barrier)
    (call $restart_gap (local.get $thread))
    (struct.set $thread $last_garbage (local.get $thread) (ref.null eq))
    (struct.set $thread $last_survivor (local.get $thread) (ref.null eq)))

  (func $retain_container (param $thread (ref $thread)) (param $container (ref null $container))
    (struct.set $thread $retained (local.get $thread)
      (struct.new $link (local.get $container) (struct.get $thread $retained (local.get $thread)))))

  (func $run_phase (param $thread (ref $thread)) (param $phase (ref $phase))
    (local $container (ref $container)) (local $retained_items (ref null $container)) (local $capacity i32)
    (local $period i32) (local $fill (ref $stage))
    (local.set $capacity (struct.get $phase $capacity (local.get $phase)))
    (local.set $period (struct.get $phase $retention_period (local.get $phase)))
    (local.set $fill (struct.get $phase $fill (local.get $phase)))
    (local.set $container
      (call $new_container (local.get $thread) (struct.get $phase $shape (local.get $phase)) (local.get $capacity)))
    (if (i32.gt_u (local.get $period) (i32.const 1))
      (then
        (local.set $retained_items (call $new_container (local.get $thread) (global.get $Table)
          (i32.add (i32.div_u (i32.sub (local.get $capacity) (i32.const 1)) (local.get $period)) (i32.const 1))))
        (call $retain_container (local.get $thread) (local.get $retained_items))))
    (struct.set $thread $phase (local.get $thread) (local.get $phase))
    (struct.set $thread $container (local.get $thread) (local.get $container))
    (struct.set $thread $store_array (local.get $thread)
      (call $new_references (local.get $thread) (struct.get $phase $store_array_length (local.get $phase)) (ref.null eq)))

    (struct.set $thread $step (local.get $thread) (i32.const 0))
    (call $run_steps (local.get $thread) (local.get $fill) (struct.get $stage $steps (local.get $fill)))
    (struct.set $thread $step (local.get $thread) (i32.const 0))
    (block $returned
      (block $thrown
        (try_table (catch $unwind $thrown) (call $recurse (local.get $thread) (i32.const 1)))
        (br $returned))
      ;; Unwinding is slow under any collector, so it is not timed.
      (call $restart_gap (local.get $thread)))

    (call $verify_store_array (local.get $thread) (ref.as_non_null (struct.get $thread $store_array (local.get $thread))))
    (struct.set $thread $store_array (local.get $thread) (ref.null $references))
    (struct.set $thread $container (local.get $thread) (ref.null $container))
    (if (i32.eq (local.get $period) (i32.const 1))
      (then (call $retain_container (local.get $thread) (local.get $container)))
      (else (call $drain_container (local.get $thread) (local.get $container) (local.get $retained_items)
        (local.get $period)))))

  ;; ---- Threads

  (func $new_thread (param $index i32) (result (ref $thread))
    (struct.new $thread (local.get $index) (i64.add (global.get $seed) (i64.extend_i32_u (local.get $index)))
      (i32.const 0) (i64.const 0) (i32.const 0) (i64.const 0) (i64.const 0) (ref.null $phase) (i32.const 0) (i64.const 0)
      (ref.null $container) (ref.null $references) (ref.null $link) (ref.null eq) (ref.null eq) (ref.null eq)))

  (func $run_busy_thread (param $argument anyref)
    (local $thread (ref $thread)) (local $index i32) (local $retained (ref null $link))
    (local.set $thread (ref.cast (ref $thread) (local.get $argument)))
    (loop $phases
      ;; The warm-up phases only trigger the compilation of every function, so their gaps are discarded.
      (if (i32.eq (local.get $index) (global.get $warm_up_count))
        (then (call $restart_gap (local.get $thread))
          (struct.set $thread $longest_gap_ns (local.get $thread) (i64.const 0))))
      (call $run_phase (local.get $thread) (array.get $phases (global.get $phases) (local.get $index)))
      (br_if $phases
        (i32.lt_u (local.tee $index (i32.add (local.get $index) (i32.const 1))) (array.len (global.get $phases)))))
    (local.set $retained (struct.get $thread $retained (local.get $thread)))
    (block $done
      (loop $containers
        (br_if $done (ref.is_null (local.get $retained)))
        (call $drain_container (local.get $thread)
          (ref.cast (ref $container) (struct.get $link $item (local.get $retained))) (ref.null $container) (i32.const 0))
        (local.set $retained (struct.get $link $next (local.get $retained)))
        (br $containers)))
    (call $measure_gap (local.get $thread)))

  ;; Recurses `$depth` frames deep, blocks until the program ends, and returns the sum of the frames' stamps.
  (func $recurse_and_block (param $depth i32) (result i64)
    (local $cell (ref $cell))
    (if (i32.eqz (local.get $depth))
      (then
        (drop (call $increment_and_notify (global.get $BLOCKED_COUNT_ADDRESS)))
        (call $wait_for_count (global.get $RELEASE_FLAG_ADDRESS) (i32.const 1))
        (return (i64.const 0))))
    (global.set $escaped (local.tee $cell (call $new_cell (local.get $depth))))
    (call $recurse_and_block (i32.sub (local.get $depth) (i32.const 1)))
    (global.set $escaped (local.get $cell))
    (i64.add (call $get_cell_stamp (local.get $cell))))

  (func $run_blocked_thread (param anyref)
    (drop (i64.atomic.rmw.add (global.get $BLOCKED_CHECKSUM_ADDRESS)
      (call $recurse_and_block (global.get $blocked_depth)))))

  ;; ---- Exports. An instance supports only one call.

  ;; Returns the checksum, and the longest gap in nanoseconds.
  (func $main (export "main") (result i64 i64)
    (local $handles (ref $handles)) (local $index i32) (local $first (ref $thread)) (local $second (ref $thread))
    (local $handle i32)
    (local.set $handles (array.new_default $handles (global.get $blocked_threads)))
    (loop $start
      (if (i32.lt_u (local.get $index) (global.get $blocked_threads))
        (then
          (array.set $handles (local.get $handles) (local.get $index)
            (call $spawn (ref.func $run_blocked_thread) (ref.null any)))
          (local.set $index (i32.add (local.get $index) (i32.const 1)))
          (br $start))))
    (call $wait_for_count (global.get $BLOCKED_COUNT_ADDRESS) (global.get $blocked_threads))

    (local.set $first (call $new_thread (i32.const 0)))
    (local.set $second (call $new_thread (i32.const 1)))
    (if (i32.eq (global.get $busy_threads) (i32.const 2))
      (then (local.set $handle (call $spawn (ref.func $run_busy_thread) (local.get $second)))))
    (call $run_busy_thread (local.get $first))
    (if (i32.eq (global.get $busy_threads) (i32.const 2)) (then (call $join (local.get $handle))))
    (call $record_gap (local.get $first) (struct.get $thread $longest_gap_ns (local.get $second)))

    (drop (call $increment_and_notify (global.get $RELEASE_FLAG_ADDRESS)))
    (loop $end
      (if (local.get $index)
        (then
          (call $join
            (array.get $handles (local.get $handles) (local.tee $index (i32.sub (local.get $index) (i32.const 1)))))
          (br $end))))
    (i64.add (i64.atomic.load (global.get $BLOCKED_CHECKSUM_ADDRESS))
      (i64.add (struct.get $thread $checksum (local.get $first)) (struct.get $thread $checksum (local.get $second))))
    (struct.get $thread $longest_gap_ns (local.get $first)))

  ;; Like `main`, with a full collection at each phase's peak.
  (func (export "collect_at_peaks") (result i64 i64)
    (global.set $collects_at_peaks (i32.const 1))
    (call $main))

  ;; Only reads the clock, for `$duration` nanoseconds. Returns a checksum of 0, and the longest gap.
  (func (export "control") (param $duration i64) (result i64 i64)
    (local $thread (ref $thread)) (local $end i64)
    (call $measure_gap (local.tee $thread (call $new_thread (i32.const 0))))
    (call $restart_gap (local.get $thread))
    (struct.set $thread $longest_gap_ns (local.get $thread) (i64.const 0))
    (local.set $end (i64.add (struct.get $thread $last_read_ns (local.get $thread)) (local.get $duration)))
    (loop $read
      (call $measure_gap (local.get $thread))
      (br_if $read (i64.lt_u (struct.get $thread $last_read_ns (local.get $thread)) (local.get $end))))
    (i64.const 0)
    (struct.get $thread $longest_gap_ns (local.get $thread)))
