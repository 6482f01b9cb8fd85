// A shop's checkout: immutable order states, commands and promotion rules as sealed types.

class Rng(private var state: Int) {
    fun next(bound: Int): Int {
        state = state * 1664525 + 1013904223
        return (state ushr 8) % bound
    }

    fun <T> pick(items: List<T>): T = items[next(items.size)]
}

enum class Aisle(val taxPercent: Int) { FOOD(5), BOOKS(0), TOOLS(20), TOYS(20), GARDEN(12) }

data class Product(val id: Int, val aisle: Aisle, val cents: Int, val grams: Int)

data class Line(val product: Product, val count: Int) {
    val cents get() = product.cents * count
}

sealed interface Condition {
    data object Always : Condition
    data class Spend(val cents: Int) : Condition
    data class Buys(val aisle: Aisle) : Condition
    data class Not(val inner: Condition) : Condition
    data class All(val parts: List<Condition>) : Condition
}

sealed interface Offer {
    data class Percent(val aisle: Aisle, val percent: Int) : Offer
    data class Flat(val cents: Int) : Offer
    data class OneFree(val every: Int) : Offer
    data class Best(val options: List<Offer>) : Offer
}

sealed class Payment {
    data class Card(val number: Int) : Payment()
    data class Voucher(val cents: Int) : Payment()
    data object Invoice : Payment()
}

sealed interface Command {
    data class Add(val product: Product, val count: Int) : Command
    data class Remove(val index: Int) : Command
    data object Submit : Command
    data class Pay(val payment: Payment) : Command
    data object Ship : Command
    data object Cancel : Command
}

sealed interface Order {
    data class Cart(val lines: List<Line> = emptyList()) : Order
    data class Priced(val lines: List<Line>, val due: Int, val paid: Int = 0) : Order
    data class Paid(val lines: List<Line>, val cents: Int) : Order
    data class Shipped(val cents: Int, val postage: Int) : Order
    data class Cancelled(val refund: Int) : Order
}

sealed interface Outcome<out T> {
    data class Accepted<T>(val value: T) : Outcome<T>
    data class Refused(val reason: Reason) : Outcome<Nothing>
}

enum class Reason { EMPTY, NO_SUCH_LINE, DECLINED, OUT_OF_TURN }

fun Condition.holds(lines: List<Line>): Boolean = when (this) {
    Condition.Always -> true
    is Condition.Spend -> lines.sumOf { it.cents } >= cents
    is Condition.Buys -> lines.any { it.product.aisle == aisle }
    is Condition.Not -> !inner.holds(lines)
    is Condition.All -> parts.all { it.holds(lines) }
}

fun Offer.saving(lines: List<Line>): Int = when (this) {
    is Offer.Percent -> lines.filter { it.product.aisle == aisle }.sumOf { it.cents } * percent / 100
    is Offer.Flat -> cents
    is Offer.OneFree -> lines.sumOf { it.count / every * it.product.cents }
    is Offer.Best -> options.maxOf { it.saving(lines) }
}

class Shop(private val promotions: List<Pair<Condition, Offer>>) {
    fun handle(order: Order, command: Command): Outcome<Order> = when (order) {
        is Order.Cart -> edit(order, command)
        is Order.Priced -> when (command) {
            is Command.Pay -> pay(order, command.payment)
            Command.Cancel -> Outcome.Accepted(Order.Cancelled(order.paid))
            else -> Outcome.Refused(Reason.OUT_OF_TURN)
        }
        is Order.Paid -> when (command) {
            Command.Ship -> Outcome.Accepted(Order.Shipped(order.cents, postage(order.lines)))
            Command.Cancel -> Outcome.Accepted(Order.Cancelled(order.cents))
            else -> Outcome.Refused(Reason.OUT_OF_TURN)
        }
        is Order.Shipped, is Order.Cancelled -> Outcome.Refused(Reason.OUT_OF_TURN)
    }

    private fun edit(cart: Order.Cart, command: Command): Outcome<Order> = when (command) {
        is Command.Add -> {
            val (same, others) = cart.lines.partition { it.product == command.product }
            Outcome.Accepted(Order.Cart(others + Line(command.product, command.count + same.sumOf { it.count })))
        }
        is Command.Remove -> cart.lines.getOrNull(command.index)
            ?.let { Outcome.Accepted(cart.copy(lines = cart.lines - it)) }
            ?: Outcome.Refused(Reason.NO_SUCH_LINE)
        Command.Submit ->
            if (cart.lines.isEmpty()) Outcome.Refused(Reason.EMPTY)
            else Outcome.Accepted(Order.Priced(cart.lines, price(cart.lines)))
        Command.Cancel -> Outcome.Accepted(Order.Cancelled(0))
        is Command.Pay, Command.Ship -> Outcome.Refused(Reason.OUT_OF_TURN)
    }

    private fun price(lines: List<Line>): Int {
        val gross = lines.sumOf { it.cents * (100 + it.product.aisle.taxPercent) / 100 }
        val saving = promotions.sumOf { (condition, offer) -> if (condition.holds(lines)) offer.saving(lines) else 0 }
        return gross - saving.coerceAtMost(gross / 2)
    }

    private fun pay(order: Order.Priced, payment: Payment): Outcome<Order> = when (payment) {
        is Payment.Card if payment.number % 11 == 0 -> Outcome.Refused(Reason.DECLINED)
        Payment.Invoice if order.due > 20_000 -> Outcome.Refused(Reason.DECLINED)
        is Payment.Voucher if payment.cents < order.due ->
            Outcome.Accepted(order.copy(due = order.due - payment.cents, paid = order.paid + payment.cents))
        else -> Outcome.Accepted(Order.Paid(order.lines, order.due + order.paid))
    }

    private fun postage(lines: List<Line>) = when (val grams = lines.sumOf { it.product.grams * it.count }) {
        in 0..999 -> 250
        in 1000..4999 -> 600
        else -> 600 + grams / 20
    }
}

fun Rng.condition(depth: Int): Condition = when (next(if (depth == 0) 3 else 6)) {
    0 -> Condition.Always
    1 -> Condition.Spend(next(40_000))
    2 -> Condition.Buys(pick(Aisle.entries))
    3 -> Condition.Not(condition(depth - 1))
    else -> Condition.All(List(2) { condition(depth - 1) })
}

fun Rng.offer(depth: Int): Offer = when (next(if (depth == 0) 3 else 4)) {
    0 -> Offer.Percent(pick(Aisle.entries), 5 + next(15))
    1 -> Offer.Flat(next(300))
    2 -> Offer.OneFree(4 + next(4))
    else -> Offer.Best(List(3) { offer(depth - 1) })
}

fun Rng.command(order: Order, products: List<Product>): Command {
    val roll = next(100)
    return when {
        roll < 1 -> Command.Cancel
        roll < 4 || order is Order.Paid -> Command.Ship
        order is Order.Priced -> Command.Pay(
            if (roll < 60) Payment.Card(next(9999)) else if (roll < 85) Payment.Voucher(next(5000)) else Payment.Invoice
        )
        roll < 18 -> Command.Submit
        roll < 30 -> Command.Remove(next(5))
        else -> Command.Add(pick(products), 1 + next(4))
    }
}

const val ROUNDS = 700_000

fun main() {
    val rng = Rng(17)
    val products = List(80) { Product(it, rng.pick(Aisle.entries), 99 + rng.next(4000), 20 + rng.next(900)) }
    val shop = Shop(List(16) { rng.condition(2) to rng.offer(2) })
    val refusals = mutableMapOf<Reason, Int>()
    var takings = 0L
    var refunds = 0L
    repeat(ROUNDS) {
        var order: Order = Order.Cart()
        while (order !is Order.Shipped && order !is Order.Cancelled) {
            when (val outcome = shop.handle(order, rng.command(order, products))) {
                is Outcome.Accepted -> order = outcome.value
                is Outcome.Refused -> refusals[outcome.reason] = (refusals[outcome.reason] ?: 0) + 1
            }
        }
        if (order is Order.Shipped) takings += order.cents + order.postage
        if (order is Order.Cancelled) refunds += order.refund
    }
    println("takings $takings")
    println("refunds $refunds")
    println("refusals ${Reason.entries.map { refusals[it] }}")
}
