// Trains a small dense neural network, with momentum, to tell noisy line drawings apart.

import kotlin.math.abs
import kotlin.math.sqrt

class Rng(private var state: Int) {
    fun next(bound: Int): Int {
        state = state * 1664525 + 1013904223
        return (state ushr 8) % bound
    }
}

fun Rng.signed() = next(20_001) / 10_000.0 - 1.0

class Matrix(val rows: Int, val columns: Int, init: (Int) -> Double = { 0.0 }) {
    val data = DoubleArray(rows * columns, init)

    operator fun get(row: Int, column: Int) = data[row * columns + column]

    operator fun set(row: Int, column: Int, value: Double) {
        data[row * columns + column] = value
    }

    operator fun times(other: Matrix): Matrix {
        require(columns == other.rows)
        val result = Matrix(rows, other.columns)
        for (i in 0 until rows) {
            for (k in 0 until columns) {
                val factor = this[i, k]
                for (j in 0 until other.columns) result[i, j] += factor * other[k, j]
            }
        }
        return result
    }

    fun transposed() = Matrix(columns, rows) { this[it % rows, it / rows] }

    fun largestIn(row: Int) = (0 until columns).maxBy { this[row, it] }
}

class Layer(inputs: Int, outputs: Int, private val leak: Double, rng: Rng) {
    val weights = Matrix(inputs, outputs) { rng.signed() * sqrt(3.0 / inputs) }
    private val bias = DoubleArray(outputs)
    private val velocity = DoubleArray(inputs * outputs)
    private lateinit var input: Matrix
    private lateinit var output: Matrix

    fun forward(batch: Matrix): Matrix {
        input = batch
        output = batch * weights
        for (i in 0 until output.rows) {
            for (j in bias.indices) {
                val sum = output[i, j] + bias[j]
                output[i, j] = if (sum > 0) sum else sum * leak
            }
        }
        return output
    }

    fun backward(gradient: Matrix, rate: Double): Matrix {
        for (i in gradient.data.indices) if (output.data[i] <= 0) gradient.data[i] *= leak
        val upstream = gradient * weights.transposed()
        val change = input.transposed() * gradient
        for (i in velocity.indices) {
            velocity[i] = 0.9 * velocity[i] - rate * change.data[i]
            weights.data[i] += velocity[i]
        }
        for (j in bias.indices) bias[j] -= rate * (0 until gradient.rows).sumOf { gradient[it, j] }
        return upstream
    }
}

const val SIDE = 10
const val CLASSES = 6
const val BATCH = 32

val blurKernel = arrayOf(floatArrayOf(1f, 2f, 1f), floatArrayOf(2f, 8f, 2f), floatArrayOf(1f, 2f, 1f))

// The picture has a border of one pixel for the blur to read.
fun draw(kind: Int, rng: Rng): Array<FloatArray> {
    val cx = 3 + rng.next(SIDE - 4)
    val cy = 3 + rng.next(SIDE - 4)
    return Array(SIDE + 2) { y ->
        FloatArray(SIDE + 2) { x ->
            val dx = x - cx
            val dy = y - cy
            val inked = when (kind) {
                0 -> dx == 0
                1 -> dy == 0
                2 -> dx == dy
                3 -> dx == -dy
                4 -> maxOf(abs(dx), abs(dy)) == 2
                else -> abs(dx) + abs(dy) == 3
            }
            (if (inked) 1f else 0f) + rng.next(128) / 128f - 0.5f
        }
    }
}

fun batchOf(labels: IntArray, rng: Rng): Matrix {
    val batch = Matrix(labels.size, SIDE * SIDE)
    labels.forEachIndexed { row, kind ->
        val picture = draw(kind, rng)
        for (y in 0 until SIDE) for (x in 0 until SIDE) {
            var sum = 0f
            for (v in 0..2) for (u in 0..2) sum += blurKernel[v][u] * picture[y + v][x + u]
            batch[row, y * SIDE + x] = sum / 16.0
        }
    }
    return batch
}

const val ROUNDS = 1200

fun main() {
    val rng = Rng(3)
    val layers = listOf(Layer(SIDE * SIDE, 64, 0.05, rng), Layer(64, 32, 0.05, rng), Layer(32, CLASSES, 1.0, rng))
    var loss = 0.0
    var correct = 0
    for (step in 1..ROUNDS) {
        val labels = IntArray(BATCH) { rng.next(CLASSES) }
        val scores = layers.fold(batchOf(labels, rng)) { batch, layer -> layer.forward(batch) }
        val error = Matrix(BATCH, CLASSES) { scores.data[it] - if (labels[it / CLASSES] == it % CLASSES) 1.0 else 0.0 }
        loss += error.data.sumOf { it * it }
        correct += labels.indices.count { scores.largestIn(it) == labels[it] }
        layers.foldRight(error) { layer, gradient -> layer.backward(gradient, 0.03 / BATCH) }
        if (step % (ROUNDS / 4) == 0) {
            println("step $step: loss ${(loss * 1000).toLong()}, correct $correct")
            loss = 0.0
            correct = 0
        }
    }
    println("weights ${(layers.sumOf { layer -> layer.weights.data.sumOf { abs(it) } } * 1e6).toLong()}")
}
