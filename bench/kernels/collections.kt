// Kernels that use the standard library's lists, maps, sets and sequences.

data class Order(val id: Int, val customerId: Int, val quantity: Int, val unitPrice: Int)

val orders = List(10_000) { Order(it, nextRandom(499), 1 + nextRandom(9), 100 + nextRandom(9901)) }
val recentOrders = orders.takeLast(2_000)

fun filterOrders(): Int {
    val minimumPrice = 2_000 + nextRandom(100)
    return orders.filter { it.unitPrice >= minimumPrice }.map { it.quantity * it.unitPrice }.sum()
}

fun groupOrders(): Int {
    val shardCount = 200 + nextRandom(20)
    val shards = orders.groupBy { it.customerId % shardCount }
    return shards.values.maxOf { shard -> shard.sumOf { it.quantity } }
}

fun sortOrders(): Int {
    val targetPrice = 5_000 + nextRandom(100)
    val comparator = compareBy<Order> { it.quantity }.thenBy { kotlin.math.abs(it.unitPrice - targetPrice) }
    val sorted = recentOrders.take(800).sortedWith(comparator)
    return sorted[nextRandom(sorted.size)].id
}

val ordersById = orders.associateBy { it.id * 7 }

fun lookUpOrders(): Int {
    val firstId = nextRandom(40_000)
    var quantity = 0
    for (id in firstId until firstId + 20_000) quantity += ordersById[id]?.quantity ?: 0
    return quantity
}

fun intersectCustomers(): Int {
    val threshold = 5_000 + nextRandom(100)
    val (expensive, cheap) = recentOrders.partition { it.unitPrice > threshold }
    val expensiveCustomers = expensive.map { it.customerId }.toSet()
    val cheapCustomers = cheap.map { it.customerId }.toSet()
    return (expensiveCustomers intersect cheapCustomers).size
}

data class Cell(val row: Int, val column: Int)

val steps = List(4_000) { Cell(nextRandom(3) - 1, nextRandom(3) - 1) }

fun countVisitedCells(): Int {
    var position = Cell(nextRandom(1000), nextRandom(1000))
    val visitCounts = HashMap<Cell, Int>()
    for (step in steps) {
        position = Cell(position.row + step.row, position.column + step.column)
        visitCounts[position] = (visitCounts[position] ?: 0) + 1
    }
    return visitCounts.size + visitCounts.values.max() + position.row
}

const val NODE_COUNT = 3_001
val successors = List(NODE_COUNT) { node -> List(3) { nextRandom(NODE_COUNT) } + (node + 1) % NODE_COUNT }

fun searchBreadthFirst(): Int {
    val source = nextRandom(NODE_COUNT)
    val distances = IntArray(NODE_COUNT) { -1 }
    distances[source] = 0
    val queue = ArrayDeque(listOf(source))
    while (queue.isNotEmpty()) {
        val node = queue.removeFirst()
        for (successor in successors[node]) {
            if (distances[successor] >= 0) continue
            distances[successor] = distances[node] + 1
            queue.addLast(successor)
        }
    }
    return distances.sum()
}

class LruCache<K, V : Any>(private val capacity: Int) {
    private val entries = LinkedHashMap<K, V>()

    fun getOrLoad(key: K, load: (K) -> V): V {
        val value = entries.remove(key) ?: load(key)
        entries[key] = value
        if (entries.size > capacity) entries.remove(entries.keys.first())
        return value
    }
}

fun queryLruCache(): Int {
    val cache = LruCache<Int, Order>(64)
    var quantity = 0
    repeat(2_500) { quantity += cache.getOrLoad(nextRandom(97)) { id -> orders[id] }.quantity }
    return quantity
}

class MinHeap<T : Comparable<T>> {
    private val elements = mutableListOf<T>()

    fun push(element: T) {
        var index = elements.size
        elements.add(element)
        while (index > 0 && elements[(index - 1) / 2] > element) {
            elements[index] = elements[(index - 1) / 2]
            index = (index - 1) / 2
        }
        elements[index] = element
    }

    fun pop(): T {
        val minimum = elements[0]
        val last = elements.removeAt(elements.lastIndex)
        if (elements.isEmpty()) return minimum
        var index = 0
        while (2 * index + 1 < elements.size) {
            var child = 2 * index + 1
            if (child < elements.lastIndex && elements[child + 1] < elements[child]) child++
            if (last <= elements[child]) break
            elements[index] = elements[child]
            index = child
        }
        elements[index] = last
        return minimum
    }
}

class Timer(val deadline: Int) : Comparable<Timer> {
    override fun compareTo(other: Timer) = deadline.compareTo(other.deadline)
}

fun scheduleTimers(): Int {
    val timers = MinHeap<Timer>()
    repeat(200) { timers.push(Timer(nextRandom(1000))) }
    repeat(2_000) { timers.push(Timer(timers.pop().deadline + nextRandom(1000))) }
    return timers.pop().deadline
}

fun chainSequence(): Int {
    val excludedQuantity = 1 + nextRandom(9)
    return orders.asSequence()
        .filter { it.quantity != excludedQuantity }
        .map { it.quantity * it.unitPrice }
        .drop(10)
        .take(8_000)
        .fold(0) { hash, amount -> hash * 31 + amount }
}

fun generateDueDays(firstDay: Int) = sequence {
    var day = firstDay
    while (true) {
        yield(day)
        day += if (day % 7 == 5) 3 else 1
    }
}

fun yieldDueDays(): Int = generateDueDays(nextRandom(365)).take(8_000).sum()

val prices = recentOrders.map { it.unitPrice }

fun smoothPrices(): Int {
    val threshold = 500 + nextRandom(100)
    val averages = prices.windowed(5) { window -> window.sum() / window.size }
    return averages.zipWithNext().count { (previous, next) -> next - previous > threshold }
}

fun main() {
    measureKernel("filter_orders", ::filterOrders)
    measureKernel("group_orders", ::groupOrders)
    measureKernel("sort_orders", ::sortOrders)
    measureKernel("look_up_orders", ::lookUpOrders)
    measureKernel("intersect_customers", ::intersectCustomers)
    measureKernel("count_visited_cells", ::countVisitedCells)
    measureKernel("search_breadth_first", ::searchBreadthFirst)
    measureKernel("query_lru_cache", ::queryLruCache)
    measureKernel("schedule_timers", ::scheduleTimers)
    measureKernel("chain_sequence", ::chainSequence)
    measureKernel("yield_due_days", ::yieldDueDays)
    measureKernel("smooth_prices", ::smoothPrices)
    printChecksum()
}
