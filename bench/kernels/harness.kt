// The measuring harness, which is compiled into every Kotlin program in this directory.
//
// A program prints `NAME BEST_MICROSECONDS` for each kernel, and then `checksum N`. A kernel returns a value
// that depends on its work. To keep that work from being hoisted out of the measuring loop, a kernel should
// also take an input from `nextRandom` on each call. That input must barely affect the amount of work, since
// only the best time is reported.
import kotlin.time.TimeSource

// V8 has no on-stack replacement, so only a later call runs a kernel's optimized code.
private const val CALL_COUNT = 300

private var checksum = 0L
private var randomState = 12345

/** Returns a pseudorandom number in `0 until bound`. The sequence is the same on every engine. */
fun nextRandom(bound: Int): Int {
    randomState = randomState * 1103515245 + 12345
    return (randomState ushr 8) % bound
}

fun measureKernel(name: String, kernel: () -> Int) {
    var bestMicroseconds = Long.MAX_VALUE
    repeat(CALL_COUNT) {
        val start = TimeSource.Monotonic.markNow()
        checksum = checksum * 31 + kernel()
        bestMicroseconds = minOf(bestMicroseconds, start.elapsedNow().inWholeMicroseconds)
    }
    println("$name $bestMicroseconds")
}

fun printChecksum() = println("checksum $checksum")
