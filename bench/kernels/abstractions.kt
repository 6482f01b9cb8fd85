// Kernels that use sealed classes, interfaces, closures, delegated properties and exceptions.
import kotlin.properties.Delegates

sealed interface Expression
data class Constant(val value: Int) : Expression
data object Variable : Expression
data class Sum(val left: Expression, val right: Expression) : Expression
data class Product(val left: Expression, val right: Expression) : Expression
data class Negation(val operand: Expression) : Expression

fun generateExpression(depth: Int): Expression = when {
    depth == 0 -> if (nextRandom(3) == 0) Variable else Constant(nextRandom(11))
    nextRandom(7) == 0 -> Negation(generateExpression(depth - 1))
    nextRandom(3) == 0 -> Product(generateExpression(depth - 1), generateExpression(depth - 1))
    else -> Sum(generateExpression(depth - 1), generateExpression(depth - 1))
}

fun Expression.evaluateAt(argument: Int): Int = when (this) {
    is Constant -> value
    Variable -> argument
    is Sum -> left.evaluateAt(argument) + right.evaluateAt(argument)
    is Product -> left.evaluateAt(argument) * right.evaluateAt(argument)
    is Negation -> -operand.evaluateAt(argument)
}

val formulas = List(100) { generateExpression(8) }

fun evaluateFormulas(): Int = formulas.sumOf { it.evaluateAt(nextRandom(1000)) }

sealed class CartAction {
    class AddItem(val price: Int) : CartAction()
    class ApplyDiscount(val percent: Int) : CartAction()
    class SetNote(val note: String) : CartAction()
    object Checkout : CartAction()
}

data class Cart(val itemCount: Int = 0, val total: Int = 0, val note: String? = null, val revenue: Int = 0)

fun applyAction(cart: Cart, action: CartAction) = when (action) {
    is CartAction.AddItem -> cart.copy(itemCount = cart.itemCount + 1, total = cart.total + action.price)
    is CartAction.ApplyDiscount -> cart.copy(total = cart.total * (100 - action.percent) / 100)
    is CartAction.SetNote -> cart.copy(note = action.note)
    CartAction.Checkout -> Cart(revenue = cart.revenue + cart.total + cart.itemCount + (cart.note?.length ?: 0))
}

val cartActions = List(15_000) {
    when (nextRandom(9)) {
        0 -> CartAction.Checkout
        1 -> CartAction.ApplyDiscount(nextRandom(30))
        2 -> CartAction.SetNote("gift $it")
        else -> CartAction.AddItem(nextRandom(5000))
    }
}

fun reduceCartActions(): Int = cartActions.fold(Cart(total = nextRandom(1000)), ::applyAction).revenue

interface Shape {
    val area: Double
    fun computeMass(density: Double) = area * density
}

class Circle(private val radius: Double) : Shape {
    override val area get() = kotlin.math.PI * radius * radius
}

class Rectangle(private val width: Double, private val height: Double) : Shape {
    override val area get() = width * height
}

class Triangle(private val base: Double, private val height: Double) : Shape {
    override val area get() = base * height / 2
}

class PerforatedShape(private val outline: Shape, private val hole: Shape) : Shape {
    override val area get() = outline.area - hole.area
}

val shapes = List(30_000) {
    val size = 1.0 + nextRandom(10)
    when (nextRandom(5)) {
        0 -> Circle(size)
        1 -> Triangle(size, 3.0)
        2 -> PerforatedShape(Rectangle(size, size), Circle(size / 4))
        else -> Rectangle(size, 2.0)
    }
}

fun sumShapeMasses(): Int {
    val density = 1.0 + nextRandom(100) / 100.0
    return shapes.sumOf { it.computeMass(density) }.toInt()
}

interface EntryVisitor<R> {
    fun visitFile(file: FileEntry): R
    fun visitDirectory(directory: DirectoryEntry): R
}

interface Entry {
    fun <R> accept(visitor: EntryVisitor<R>): R
}

class FileEntry(val byteCount: Int) : Entry {
    override fun <R> accept(visitor: EntryVisitor<R>) = visitor.visitFile(this)
}

class DirectoryEntry(val children: List<Entry>) : Entry {
    override fun <R> accept(visitor: EntryVisitor<R>) = visitor.visitDirectory(this)
}

class BlockCounter(private val blockSize: Int) : EntryVisitor<Int> {
    override fun visitFile(file: FileEntry) = (file.byteCount + blockSize - 1) / blockSize
    override fun visitDirectory(directory: DirectoryEntry) = 1 + directory.children.sumOf { it.accept(this) }
}

fun generateEntry(depth: Int): Entry =
    if (depth == 0) FileEntry(nextRandom(1_000_000))
    else DirectoryEntry(List(4 + nextRandom(3)) { generateEntry(depth - 1) })

val rootDirectory = generateEntry(6)

fun visitFileTree(): Int = rootDirectory.accept(BlockCounter(512 shl nextRandom(5)))

infix fun <A, B, C> ((A) -> B).andThen(next: (B) -> C): (A) -> C = { next(this(it)) }

fun composePriceRules(): Int {
    val shippingFee = 300 + nextRandom(200)
    val rules = listOf<(Int) -> Int>(
        { it + shippingFee },
        { if (it > 3_000) it - 250 else it },
        { it * 119 / 100 },
        { it - it % 5 },
        { it.coerceIn(500, 4_500) },
    )
    val computePrice = rules.reduce { composed, rule -> composed andThen rule }
    return (1..10_000).sumOf(computePrice)
}

class EventBus<E> {
    private val listeners = mutableListOf<(E) -> Unit>()

    fun subscribe(listener: (E) -> Unit) {
        listeners += listener
    }

    fun publish(event: E) = listeners.forEach { it(event) }
}

class Click(val x: Int, val y: Int)

fun publishClicks(): Int {
    var leftCount = 0
    var maximumY = 0
    var hash = 0
    val bus = EventBus<Click>()
    bus.subscribe { if (it.x < 400) leftCount++ }
    bus.subscribe { maximumY = maxOf(maximumY, it.y) }
    bus.subscribe { hash = hash * 31 + it.x }
    repeat(8_000) { bus.publish(Click(nextRandom(800), nextRandom(600))) }
    return leftCount + maximumY + hash
}

class Thermostat(calibration: Int) {
    var changeCount = 0
    val offset by lazy { calibration % 7 }
    var temperature by Delegates.observable(20) { _, old, new -> if (old != new) changeCount++ }
}

fun updateDelegatedProperties(): Int {
    val thermostats = List(50) { Thermostat(nextRandom(100)) }
    repeat(400) { minute ->
        for (thermostat in thermostats) thermostat.temperature = minute / 3 + thermostat.offset
    }
    return thermostats.sumOf { it.changeCount + it.temperature }
}

class ValidationException(val errorCode: Int) : Exception("validation failed")

fun validateAge(age: Int): Int {
    if (age < 18) throw ValidationException(1)
    if (age > 120) throw ValidationException(2)
    return age
}

val applicantAges = List(40_000) { if (it % 40 == 0) nextRandom(18) else 18 + nextRandom(80) }

fun catchValidationErrors(): Int {
    var score = nextRandom(1000)
    for (age in applicantAges) {
        score = try {
            score * 31 + validateAge(age)
        } catch (exception: ValidationException) {
            score - exception.errorCode
        }
    }
    return score
}

class Connection : AutoCloseable {
    var closeCount = 0

    override fun close() {
        closeCount++
    }
}

fun runNestedTransaction(connection: Connection, depth: Int, age: Int): Int =
    if (depth == 0) validateAge(age) else connection.use { depth + runNestedTransaction(it, depth - 1, age) }

fun unwindTransactions(): Int {
    val connection = Connection()
    val total = (0 until 4_000).sumOf { index ->
        val age = if (index % 20 == 0) 0 else 18 + nextRandom(80)
        runCatching { runNestedTransaction(connection, 6, age) }.getOrDefault(-1)
    }
    return total + connection.closeCount
}

class TreeNode(val key: Int, val left: TreeNode? = null, val right: TreeNode? = null)

fun TreeNode?.insertKey(newKey: Int): TreeNode = when {
    this == null -> TreeNode(newKey)
    newKey < key -> TreeNode(key, left.insertKey(newKey), right)
    newKey > key -> TreeNode(key, left, right.insertKey(newKey))
    else -> this
}

fun TreeNode?.sumDepths(depth: Int): Int =
    if (this == null) 0 else depth + left.sumDepths(depth + 1) + right.sumDepths(depth + 1)

fun buildPersistentTree(): Int {
    var root: TreeNode? = null
    repeat(2_000) { root = root.insertKey(nextRandom(100_003)) }
    return root.sumDepths(0)
}

data class Vector(val x: Double, val y: Double) {
    operator fun plus(other: Vector) = Vector(x + other.x, y + other.y)
    operator fun times(factor: Double) = Vector(x * factor, y * factor)
}

class Particle(var position: Vector, var velocity: Vector)

fun moveParticles(): Int {
    val gravity = Vector(0.0, -9.81)
    val particles = List(200) { Particle(Vector(0.0, 100.0), Vector(nextRandom(21) - 10.0, 5.0)) }
    repeat(75) {
        for (particle in particles) {
            particle.velocity += gravity * 0.01
            particle.position += particle.velocity * 0.01
        }
    }
    return particles.sumOf { it.position.x + it.position.y }.toInt()
}

fun main() {
    measureKernel("evaluate_formulas", ::evaluateFormulas)
    measureKernel("reduce_cart_actions", ::reduceCartActions)
    measureKernel("sum_shape_masses", ::sumShapeMasses)
    measureKernel("visit_file_tree", ::visitFileTree)
    measureKernel("compose_price_rules", ::composePriceRules)
    measureKernel("publish_clicks", ::publishClicks)
    measureKernel("update_delegated_properties", ::updateDelegatedProperties)
    measureKernel("catch_validation_errors", ::catchValidationErrors)
    measureKernel("unwind_transactions", ::unwindTransactions)
    measureKernel("build_persistent_tree", ::buildPersistentTree)
    measureKernel("move_particles", ::moveParticles)
    printChecksum()
}
