;; Answers requests against a table of sessions, and tells the host where each begins and ends.
;;
;; Each unit of SIZE adds 50 sessions, up to 50,000 (some 25 MB), and 20 requests (5 for the first). A request
;; places 20 orders. Each makes garbage and stays in its session, where it lives until the session expires.
(module
  (import "stillpoint" "request_start" (func $request_start))
  (import "stillpoint" "request_end" (func $request_end))

  (type $bytes (array (mut i8)))
  (type $item (struct (field $price i32) (field $next (ref null $item))))
  (type $order (struct (field $total i32) (field $receipt (ref $bytes)) (field $earlier (ref null $order))))
  (type $session (struct
    (field $profile (ref $bytes))
    (field $orders (mut (ref null $order)))
    (field $orders_left (mut i32))))
  (type $sessions (array (mut (ref null $session))))

  (global $seed (mut i32) (i32.const 0))
  ;; What clients have been charged. The orders of all sessions, open and expired, must add up to it.
  (global $charged (mut i64) (i64.const 0))

  (func $random (param $limit i32) (result i32)
    (global.set $seed (i32.add (i32.mul (global.get $seed) (i32.const 1664525)) (i32.const 1013904223)))
    (i32.rem_u (i32.shr_u (global.get $seed) (i32.const 8)) (local.get $limit)))

  ;; An order arrives as one byte for the price of each item.
  (func $receive (result (ref $bytes))
    (local $message (ref $bytes)) (local $i i32) (local $price i32)
    (local.set $message (array.new_default $bytes (i32.add (call $random (i32.const 32)) (i32.const 8))))
    (loop $each
      (local.set $price (call $random (i32.const 256)))
      (array.set $bytes (local.get $message) (local.get $i) (local.get $price))
      (global.set $charged (i64.add (global.get $charged) (i64.extend_i32_u (local.get $price))))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $each (i32.lt_u (local.get $i) (array.len (local.get $message)))))
    (local.get $message))

  (func $parse (param $message (ref $bytes)) (result (ref null $item))
    (local $items (ref null $item)) (local $i i32)
    (loop $each
      (local.set $items
        (struct.new $item (array.get_u $bytes (local.get $message) (local.get $i)) (local.get $items)))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $each (i32.lt_u (local.get $i) (array.len (local.get $message)))))
    (local.get $items))

  (func $add_prices (param $items (ref null $item)) (result i32)
    (local $total i32)
    (loop $each
      (local.set $total (i32.add (local.get $total) (struct.get $item $price (local.get $items))))
      (br_if $each (i32.eqz (ref.is_null (local.tee $items (struct.get $item $next (local.get $items)))))))
    (local.get $total))

  (func $open_session (result (ref $session))
    (struct.new $session
      (array.new $bytes (call $random (i32.const 256)) (i32.const 200))
      (ref.null none)
      (i32.add (call $random (i32.const 8)) (i32.const 1))))

  ;; Sums the orders of a session, each of which must match its receipt.
  (func $settle (param $session (ref null $session)) (result i64)
    (local $order (ref null $order)) (local $total i32) (local $sum i64)
    (local.set $order (struct.get $session $orders (local.get $session)))
    (block $done
      (loop $each
        (local.set $total (struct.get $order $total (br_on_null $done (local.get $order))))
        (if (i32.ne (array.get_u $bytes (struct.get $order $receipt (local.get $order)) (i32.const 63))
                    (i32.and (local.get $total) (i32.const 255)))
          (then (unreachable)))
        (local.set $sum (i64.add (local.get $sum) (i64.extend_i32_u (local.get $total))))
        (local.set $order (struct.get $order $earlier (local.get $order)))
        (br $each)))
    (local.get $sum))

  ;; Places one order. Returns the amount settled if its session expires, and otherwise zero.
  (func $serve (param $sessions (ref $sessions)) (result i64)
    (local $slot i32) (local $session (ref null $session)) (local $total i32)
    (local.set $slot (call $random (array.len (local.get $sessions))))
    (local.set $session (array.get $sessions (local.get $sessions) (local.get $slot)))
    (local.set $total (call $add_prices (call $parse (call $receive))))
    (struct.set $session $orders (local.get $session)
      (struct.new $order (local.get $total) (array.new $bytes (local.get $total) (i32.const 64))
        (struct.get $session $orders (local.get $session))))
    (struct.set $session $orders_left (local.get $session)
      (i32.sub (struct.get $session $orders_left (local.get $session)) (i32.const 1)))
    (if (struct.get $session $orders_left (local.get $session)) (then (return (i64.const 0))))
    (array.set $sessions (local.get $sessions) (local.get $slot) (call $open_session))
    (call $settle (local.get $session)))

  (func (export "main") (param $size i32) (result i64)
    (local $sessions (ref $sessions)) (local $orders i32) (local $i i32) (local $settled i64) (local $checksum i64)
    (global.set $seed (i32.const 0))
    (global.set $charged (i64.const 0))
    (local.set $sessions
      (array.new_default $sessions
        (i32.mul (i32.const 50)
          (select (local.get $size) (i32.const 1000) (i32.lt_u (local.get $size) (i32.const 1000))))))
    (loop $open
      (array.set $sessions (local.get $sessions) (local.get $i) (call $open_session))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $open (i32.lt_u (local.get $i) (array.len (local.get $sessions)))))

    (local.set $orders (i32.sub (i32.mul (local.get $size) (i32.const 400)) (i32.const 300)))
    (local.set $i (i32.const 0))
    (loop $each_request
      (call $request_start)
      (loop $each_order
        (local.set $settled (i64.add (local.get $settled) (call $serve (local.get $sessions))))
        (local.set $checksum (i64.add (i64.mul (local.get $checksum) (i64.const 31)) (local.get $settled)))
        (br_if $each_order (i32.rem_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.const 20))))
      (call $request_end)
      (br_if $each_request (i32.lt_u (local.get $i) (local.get $orders))))

    (local.set $i (array.len (local.get $sessions)))
    (loop $close
      (local.set $i (i32.sub (local.get $i) (i32.const 1)))
      (local.set $settled
        (i64.add (local.get $settled)
          (call $settle (array.get $sessions (local.get $sessions) (local.get $i)))))
      (br_if $close (local.get $i)))
    (if (i64.ne (local.get $settled) (global.get $charged)) (then (unreachable)))

    (i64.add (local.get $checksum) (local.get $settled))))
