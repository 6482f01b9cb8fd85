// Kernels that loop over integers, doubles, arrays, matrices and bits.
import kotlin.math.sqrt

fun sievePrimes(): Int {
    val limit = 80_000 + nextRandom(500)
    val isComposite = BooleanArray(limit + 1)
    var primeCount = 0
    for (number in 2..limit) {
        if (isComposite[number]) continue
        primeCount++
        for (multiple in 2 * number..limit step number) isComposite[multiple] = true
    }
    return primeCount
}

class Matrix(val size: Int, computeElement: (Int, Int) -> Double) {
    private val rows = Array(size) { row -> DoubleArray(size) { column -> computeElement(row, column) } }

    operator fun get(row: Int, column: Int) = rows[row][column]

    operator fun times(other: Matrix) = Matrix(size) { row, column ->
        var sum = 0.0
        for (index in 0 until size) sum += this[row, index] * other[index, column]
        sum
    }
}

val weights = Matrix(56) { _, _ -> nextRandom(200) / 100.0 }

fun multiplyMatrices(): Int {
    val product = weights * Matrix(weights.size) { _, _ -> nextRandom(100).toDouble() }
    return product[nextRandom(product.size), nextRandom(product.size)].toInt()
}

const val IMAGE_SIZE = 128
val image = ByteArray(IMAGE_SIZE * IMAGE_SIZE) { nextRandom(251).toByte() }

fun blurImage(): Int {
    image[nextRandom(image.size)] = nextRandom(251).toByte()
    val blurred = ByteArray(image.size)
    for (y in 1 until IMAGE_SIZE - 1) {
        for (x in 1 until IMAGE_SIZE - 1) {
            var sum = 0
            for (offsetY in -1..1) {
                for (offsetX in -1..1) sum += image[(y + offsetY) * IMAGE_SIZE + x + offsetX].toInt() and 0xFF
            }
            blurred[y * IMAGE_SIZE + x] = (sum / 9).toByte()
        }
    }
    return blurred.contentHashCode()
}

val crcTable = IntArray(256) { index ->
    var remainder = index
    repeat(8) { remainder = (remainder ushr 1) xor if (remainder and 1 != 0) 0xEDB88320.toInt() else 0 }
    remainder
}
val payload = ByteArray(100_000) { nextRandom(251).toByte() }

fun computeCrc32(): Int {
    payload[0] = nextRandom(251).toByte()
    var crc = -1
    for (byte in payload) crc = crcTable[(crc xor byte.toInt()) and 0xFF] xor (crc ushr 8)
    return crc.inv()
}

fun computeModularPower(base: Long, exponent: Long, modulus: Long): Long {
    var result = 1L
    var square = base % modulus
    var remainingBits = exponent
    while (remainingBits > 0) {
        if (remainingBits % 2 == 1L) result = result * square % modulus
        square = square * square % modulus
        remainingBits /= 2
    }
    return result
}

fun countProbablePrimes(): Int {
    val first = 1_000_000_001L + 2 * nextRandom(100_000)
    return (first until first + 2_000 step 2).count { computeModularPower(2, it - 1, it) == 1L }
}

val permissionMasks = LongArray(8_000) { (nextRandom(16_000_057).toLong() shl 40) + nextRandom(65_521) }

fun iterateSetBits(): Int {
    val rotation = nextRandom(64)
    var total = 0
    for (mask in permissionMasks) {
        var remainingBits = mask.rotateLeft(rotation)
        total += remainingBits.countOneBits()
        while (remainingBits != 0L) {
            total += remainingBits.countTrailingZeroBits()
            remainingBits = remainingBits and (remainingBits - 1)
        }
    }
    return total
}

val timestampDeltas = List(20_000) { nextRandom(1 shl (1 + nextRandom(23))).toUInt() }

fun encodeVarints(): Int {
    val bias = nextRandom(100).toUInt()
    val buffer = ByteArray(5 * timestampDeltas.size)
    var length = 0
    for (delta in timestampDeltas) {
        var value = delta + bias
        while (value >= 0x80u) {
            buffer[length++] = (value or 0x80u).toByte()
            value = value shr 7
        }
        buffer[length++] = value.toByte()
    }
    return length + buffer[nextRandom(length)]
}

val sensorReadings = DoubleArray(40_000) { nextRandom(10_007) / 100.0 }

fun countOutliers(): Int {
    sensorReadings[nextRandom(sensorReadings.size)] = nextRandom(10_007) / 100.0
    val mean = sensorReadings.average()
    val deviation = sqrt(sensorReadings.sumOf { (it - mean) * (it - mean) } / sensorReadings.size)
    val histogram = IntArray(8)
    for (reading in sensorReadings) histogram[(2 * (reading - mean) / deviation + 4).toInt().coerceIn(0, 7)]++
    return histogram.first() + histogram.last()
}

class Parcel(val weight: Int, val value: Int)

val parcels = List(120) { Parcel(5 + nextRandom(61), 10 + nextRandom(991)) }

fun solveKnapsack(): Int {
    val capacity = 1_500 + nextRandom(20)
    val bestValues = IntArray(capacity + 1)
    for (parcel in parcels) {
        for (weight in capacity downTo parcel.weight) {
            bestValues[weight] = maxOf(bestValues[weight], bestValues[weight - parcel.weight] + parcel.value)
        }
    }
    return bestValues[capacity]
}

fun sortLatencies(): Int {
    val latencies = IntArray(4_000) { nextRandom(100_003) }
    latencies.sort()
    return latencies[latencies.size / 2] + latencies[latencies.size * 99 / 100]
}

enum class Opcode { ADD, SUBTRACT, MULTIPLY, XOR, ROTATE, SWAP, SKIP_IF_ODD }

class Instruction(val opcode: Opcode, val operand: Int)

val instructions = Array(500) { Instruction(Opcode.entries[nextRandom(Opcode.entries.size)], nextRandom(1000)) }

fun interpretInstructions(): Int {
    var accumulator = nextRandom(1000)
    var register = 1
    var programCounter = 0
    repeat(50_000) {
        val instruction = instructions[programCounter++ % instructions.size]
        when (instruction.opcode) {
            Opcode.ADD -> accumulator += instruction.operand
            Opcode.SUBTRACT -> accumulator -= register
            Opcode.MULTIPLY -> accumulator *= instruction.operand or 1
            Opcode.XOR -> accumulator = accumulator xor instruction.operand
            Opcode.ROTATE -> accumulator = accumulator.rotateLeft(instruction.operand)
            Opcode.SWAP -> accumulator = register.also { register = accumulator }
            Opcode.SKIP_IF_ODD -> if (accumulator % 2 != 0) programCounter++
        }
    }
    return accumulator
}

fun main() {
    measureKernel("sieve_primes", ::sievePrimes)
    measureKernel("multiply_matrices", ::multiplyMatrices)
    measureKernel("blur_image", ::blurImage)
    measureKernel("compute_crc32", ::computeCrc32)
    measureKernel("count_probable_primes", ::countProbablePrimes)
    measureKernel("iterate_set_bits", ::iterateSetBits)
    measureKernel("encode_varints", ::encodeVarints)
    measureKernel("count_outliers", ::countOutliers)
    measureKernel("solve_knapsack", ::solveKnapsack)
    measureKernel("sort_latencies", ::sortLatencies)
    measureKernel("interpret_instructions", ::interpretInstructions)
    printChecksum()
}
