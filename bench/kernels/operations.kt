// Kernels that each isolate one operation, such as a type test, a virtual call, boxing or an array copy.

val statusCodes = IntArray(100_000) { 200 + nextRandom(8) }

fun scoreStatusCodes(): Int {
    var score = 0
    for (code in statusCodes) score += when (code) { 200 -> 1; 202 -> 7; 204 -> 3; else -> 11 }
    return score
}

class Buffer(val id: Int)
class DoubleBuffer(var front: Buffer, var back: Buffer)
val doubleBuffers = Array(16) { DoubleBuffer(Buffer(it), Buffer(-it)) }

fun flipBuffers(): Int {
    for (frame in 0 until 200_001) {
        val pair = doubleBuffers[frame and 15]
        val front = pair.front
        pair.front = pair.back
        pair.back = front
    }
    return doubleBuffers[0].front.id
}

interface Drawable; interface Clickable; interface Focusable; interface Scrollable; interface Resizable
open class Label : Drawable
open class Button : Label(), Clickable, Focusable
class Panel : Drawable, Scrollable, Resizable
class Editor : Button(), Scrollable, Resizable
class Spacer
val widgets = Array(50_000) { when (it % 5) { 0 -> Label(); 1 -> Button(); 2 -> Panel(); 3 -> Editor(); else -> Spacer() } }

fun countCapabilities(): Int {
    var count = 0
    for (widget in widgets) {
        if (widget is Drawable) count += 1
        if (widget is Clickable) count += 2
        if (widget is Focusable) count += 3
        if (widget is Scrollable) count += 5
        if (widget is Resizable) count += 7
    }
    return count
}

abstract class Tariff { abstract fun getRate(): Int }
class DayTariff : Tariff() { override fun getRate() = 5 }
class NightTariff : Tariff() { override fun getRate() = 2 }
class PeakTariff : Tariff() { override fun getRate() = 9 }
val tariffs = Array(200_000) { when (it % 3) { 0 -> DayTariff(); 1 -> NightTariff(); else -> PeakTariff() } }

fun sumRates(): Int {
    var total = 0
    for (tariff in tariffs) total += tariff.getRate()
    return total
}

val fieldNames = List(20_000) { "field" + nextRandom(1000) }

fun joinFields(): Int {
    val builder = StringBuilder()
    for (name in fieldNames) builder.append(name).append(',')
    return builder.length
}

val samples = IntArray(100_000) { nextRandom(5000) }

fun boxSamples(): Int {
    val boxed = ArrayList<Int>()
    for (sample in samples) boxed.add(sample)
    return boxed.size
}

val history = ArrayList(List(40_000) { Buffer(it) })

fun rotateHistory(): Int {
    repeat(40) { history.add(0, history.removeAt(history.size - 1)) }
    return history[0].id
}

fun sumSamples(): Int {
    var total = 0
    repeat(10) { for (index in samples.indices) total += samples[index] }
    return total
}

val document = fieldNames.joinToString(" ")

fun countDigits(): Int {
    var count = 0
    for (character in document) if (character in '0'..'9') count++
    return count
}

fun main() {
    measureKernel("score_status_codes", ::scoreStatusCodes)
    measureKernel("flip_buffers", ::flipBuffers)
    measureKernel("count_capabilities", ::countCapabilities)
    measureKernel("sum_rates", ::sumRates)
    measureKernel("join_fields", ::joinFields)
    measureKernel("box_samples", ::boxSamples)
    measureKernel("rotate_history", ::rotateHistory)
    measureKernel("sum_samples", ::sumSamples)
    measureKernel("count_digits", ::countDigits)
    printChecksum()
}
