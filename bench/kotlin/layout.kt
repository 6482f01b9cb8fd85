// A widget toolkit: measures, places, paints and hit-tests a tree while its window is resized.

class Rng(private var state: Int) {
    fun next(bound: Int): Int {
        state = state * 1664525 + 1013904223
        return (state ushr 8) % bound
    }

    fun <T> pick(items: List<T>): T = items[next(items.size)]
}

data class Size(val width: Int, val height: Int)

data class Rect(val x: Int, val y: Int, val width: Int, val height: Int) {
    fun contains(px: Int, py: Int) = px in x until x + width && py in y until y + height
}

interface Canvas {
    fun fill(area: Rect, colour: Int)
    fun text(x: Int, y: Int, text: String)
}

class DigestCanvas : Canvas {
    var digest = 0

    override fun fill(area: Rect, colour: Int) {
        digest = digest * 31 + area.x + area.y * 7 + area.width * area.height + colour
    }

    override fun text(x: Int, y: Int, text: String) {
        digest = digest * 31 + (x xor y) + text.length
    }
}

interface Clickable {
    fun click()
}

abstract class Widget {
    var size = Size(0, 0)
        private set
    var bounds = Rect(0, 0, 0, 0)
        private set

    protected abstract fun onMeasure(maxWidth: Int): Size
    protected open fun onPlace() {}
    abstract fun paint(canvas: Canvas)
    open fun hit(x: Int, y: Int): Widget? = takeIf { bounds.contains(x, y) }

    fun measure(maxWidth: Int): Size = onMeasure(maxWidth.coerceAtLeast(16)).also { size = it }

    fun place(x: Int, y: Int) {
        bounds = Rect(x, y, size.width, size.height)
        onPlace()
    }
}

open class Label(protected var text: String) : Widget() {
    override fun onMeasure(maxWidth: Int): Size {
        val width = text.sumOf { if (it in "iljt ") 4 else 7 }
        return Size(minOf(width, maxWidth), 14 * (1 + width / maxWidth))
    }

    override fun paint(canvas: Canvas) = canvas.text(bounds.x, bounds.y, text)
}

class Button(text: String, private val action: () -> Unit) : Label(text), Clickable {
    override fun onMeasure(maxWidth: Int) =
        super.onMeasure(maxWidth - 8).let { Size(it.width + 8, it.height + 6) }

    override fun paint(canvas: Canvas) {
        canvas.fill(bounds, 0xcccccc)
        super.paint(canvas)
    }

    override fun click() = action()
}

class Toggle : Label("off"), Clickable {
    override fun click() {
        text = if (text == "off") "enabled" else "off"
    }
}

class Picture(private val natural: Size) : Widget() {
    override fun onMeasure(maxWidth: Int) =
        if (natural.width <= maxWidth) natural else Size(maxWidth, natural.height * maxWidth / natural.width)

    override fun paint(canvas: Canvas) = canvas.fill(bounds, natural.width)
}

abstract class Group(protected val children: List<Widget>) : Widget() {
    override fun paint(canvas: Canvas) = children.forEach { it.paint(canvas) }

    override fun hit(x: Int, y: Int): Widget? =
        super.hit(x, y)?.let { children.firstNotNullOfOrNull { child -> child.hit(x, y) } ?: it }
}

open class Column(children: List<Widget>, private val gap: Int) : Group(children) {
    override fun onMeasure(maxWidth: Int): Size {
        val sizes = children.map { it.measure(maxWidth - 2 * gap) }
        return Size(sizes.maxOf { it.width } + 2 * gap, sizes.sumOf { it.height + gap })
    }

    override fun onPlace() {
        var y = bounds.y
        for (child in children) {
            child.place(bounds.x + gap, y)
            y += child.size.height + gap
        }
    }
}

class Card(children: List<Widget>) : Column(children, 6) {
    override fun paint(canvas: Canvas) {
        canvas.fill(bounds, 0xfafafa)
        super.paint(canvas)
    }
}

class Row(children: List<Widget>) : Group(children) {
    override fun onMeasure(maxWidth: Int): Size {
        children.forEach { it.measure(maxWidth / children.size) }
        return Size(children.sumOf { it.size.width }, children.maxOf { it.size.height })
    }

    override fun onPlace() {
        var x = bounds.x
        for (child in children) {
            child.place(x, bounds.y + (size.height - child.size.height) / 2)
            x += child.size.width
        }
    }
}

class Flow(children: List<Widget>) : Group(children) {
    private val offsets = ArrayList<Pair<Int, Int>>()

    override fun onMeasure(maxWidth: Int): Size {
        offsets.clear()
        var x = 0
        var top = 0
        var bottom = 0
        for (child in children) {
            val (width, height) = child.measure(maxWidth)
            if (x + width > maxWidth) {
                x = 0
                top = bottom
            }
            offsets += x to top
            x += width
            bottom = maxOf(bottom, top + height)
        }
        return Size(maxWidth, bottom)
    }

    override fun onPlace() = offsets.forEachIndexed { i, (x, y) -> children[i].place(bounds.x + x, bounds.y + y) }
}

val captions = listOf("Save", "Open recent", "Network settings", "Title", "Delete all items", "Help")
var presses = 0

fun build(rng: Rng, depth: Int): Widget {
    if (depth == 0) return when (rng.next(6)) {
        0 -> Button(rng.pick(captions)) { presses++ }
        1 -> Toggle()
        2 -> Picture(Size(20 + rng.next(200), 20 + rng.next(80)))
        else -> Label(rng.pick(captions))
    }
    val children = List(2 + rng.next(5)) { build(rng, if (rng.next(5) == 0) 0 else depth - 1) }
    return when (rng.next(4)) {
        0 -> Row(children)
        1 -> Flow(children)
        2 -> Card(children)
        else -> Column(children, 2)
    }
}

const val ROUNDS = 26

fun main() {
    val rng = Rng(5)
    val canvas = DigestCanvas()
    var heights = 0L
    repeat(ROUNDS) {
        val root = build(rng, 6)
        for (width in 600..1800 step 6) {
            val size = root.measure(width)
            root.place(0, 0)
            root.paint(canvas)
            heights += size.height
            repeat(40) { (root.hit(rng.next(size.width), rng.next(size.height)) as? Clickable)?.click() }
        }
    }
    println("heights $heights")
    println("presses $presses")
    println("paint ${canvas.digest}")
}
