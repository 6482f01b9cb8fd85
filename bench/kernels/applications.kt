// Kernels modelled on application code: collections, strings, closures, sequences, sealed classes, exceptions
// and numeric loops.
import kotlin.math.abs
import kotlin.math.asin
import kotlin.math.cos
import kotlin.math.roundToLong
import kotlin.math.sin
import kotlin.math.sqrt

fun generateWord() = buildString { repeat(3 + nextRandom(7)) { append('a' + nextRandom(26)) } }

val vocabulary = List(503) { generateWord() }

fun pickWord() = vocabulary[nextRandom(vocabulary.size)]

data class Booking(val start: Int, val end: Int)

val bookings = List(1_500) { nextRandom(100_003).let { start -> Booking(start, start + 15 + nextRandom(91)) } }

fun mergeBookings(): Int {
    val minimumGap = 10 + nextRandom(5)
    val merged = mutableListOf<Booking>()
    for (booking in bookings.sortedBy { it.start }) {
        val previous = merged.lastOrNull()
        if (previous != null && booking.start - previous.end < minimumGap) {
            merged[merged.lastIndex] = previous.copy(end = maxOf(previous.end, booking.end))
        } else {
            merged += booking
        }
    }
    return merged.sumOf { it.end - it.start }
}

val packageNames = List(1_500) { "${pickWord()}-$it" }
val dependencies = packageNames.withIndex().associate { (index, name) ->
    name to List(minOf(index, 4)) { packageNames[nextRandom(index)] }.distinct()
}

fun resolveDependencies(): Int {
    val installOrder = LinkedHashSet<String>()
    fun visitPackage(name: String) {
        if (name in installOrder) return
        dependencies.getValue(name).forEach(::visitPackage)
        installOrder += name
    }
    packageNames.asReversed().forEach(::visitPackage)
    return installOrder.indexOf(packageNames[nextRandom(packageNames.size)])
}

val warehouseStocks = List(14) { List(400) { pickWord() to nextRandom(97) }.toMap() }

fun reconcileInventory(): Int {
    val reorderLevel = 300 + nextRandom(10)
    val totals = buildMap<String, Int> {
        for (stock in warehouseStocks) {
            for ((product, quantity) in stock) put(product, getOrElse(product) { 0 } + quantity)
        }
    }
    return totals.filterValues { it < reorderLevel }.mapValues { reorderLevel - it.value }.values.sum()
}

val spreadsheet = List(120) { List(60) { nextRandom(1_009) } }

fun transposeSpreadsheet(): Int {
    val baseline = nextRandom(100)
    val columns = spreadsheet.first().indices.map { column -> spreadsheet.map { it[column] - baseline } }
    return columns.sumOf { column -> column.max() - column.average().toInt() }
}

val filePaths = List(250) {
    List(7) { if (nextRandom(7) < 2) listOf(".", "..", "")[nextRandom(3)] else pickWord() }.joinToString("/")
}

fun normalizePaths(): Int {
    val baseDirectory = pickWord()
    return filePaths.sumOf { path ->
        val segments = ArrayDeque<String>()
        for (segment in "$baseDirectory/$path".split('/')) {
            when (segment) {
                "", "." -> {}
                ".." -> segments.removeLastOrNull()
                else -> segments.addLast(segment)
            }
        }
        segments.joinToString("/", prefix = "/").length
    }
}

val headerLines = List(500) { "X-${pickWord().uppercase()}:  ${pickWord()}; max-age=${nextRandom(86_399)} " }

fun parseHeaders(): Int {
    val elapsedSeconds = nextRandom(1_000)
    val headers = headerLines.associate { it.substringBefore(':').lowercase() to it.substringAfter(':').trim() }
    val lifetimes = headers.values.mapNotNull { it.substringAfterLast("max-age=").toIntOrNull() }
    return lifetimes.count { it > elapsedSeconds }
}

val logLines = List(50) { "${pickWord()} ${pickWord()} user=${pickWord()}@${pickWord()}.org status=200" }
val addressPattern = Regex("""([a-z]+)@([a-z]+\.org)""")

fun redactAddresses(): Int {
    val mask = "*".repeat(3 + nextRandom(3))
    return logLines.sumOf { line -> addressPattern.replace(line) { "$mask@${it.groupValues[2]}" }.length }
}

class Applicant(val name: String, val age: Int, val income: Int, val referrer: String?)

typealias Validator<T> = (T) -> String?

fun <T, F> createValidator(message: String, selector: (T) -> F, predicate: (F) -> Boolean): Validator<T> =
    { subject -> if (predicate(selector(subject))) null else message }

val applicants = List(2_500) {
    Applicant(pickWord(), 15 + nextRandom(61), nextRandom(90_001), pickWord().takeIf { it.length > 3 })
}

fun validateApplicants(): Int {
    val minimumIncome = 20_000 + nextRandom(500)
    val validators = listOf<Validator<Applicant>>(
        createValidator("name is too long", Applicant::name) { it.length <= 8 },
        createValidator("age is out of range", Applicant::age) { it in 18..70 },
        createValidator("income is too low", Applicant::income) { it >= minimumIncome },
        createValidator("referrer is missing", Applicant::referrer) { !it.isNullOrEmpty() },
    )
    return applicants.flatMap { applicant -> validators.mapNotNull { it(applicant) } }.sumOf { it.length }
}

class UndoHistory {
    private val undoActions = mutableListOf<() -> Unit>()

    fun applyEdit(edit: () -> Unit, undoAction: () -> Unit) {
        edit()
        undoActions += undoAction
    }

    fun undoEdits(editCount: Int) = repeat(editCount) { undoActions.removeLast()() }
}

fun undoCellEdits(): Int {
    val cells = MutableList(257) { 0 }
    val history = UndoHistory()
    repeat(6_000) { editIndex ->
        val index = nextRandom(cells.size)
        val previousValue = cells[index]
        history.applyEdit({ cells[index] = previousValue + editIndex }, { cells[index] = previousValue })
        if (editIndex % 10 == 9) history.undoEdits(4)
    }
    return cells.sum()
}

val pageViewTimes = List(5_000) { nextRandom(601) }.runningReduce(Int::plus)

fun batchIdlePeriods(): Int {
    val timeoutSeconds = 200 + nextRandom(10)
    return pageViewTimes.asSequence()
        .zipWithNext { earlier, later -> later - earlier }
        .filter { it > timeoutSeconds }
        .chunked(25)
        .mapIndexed { index, batch -> index + batch.sum() }
        .max()
}

class Page(val number: Int, val titles: List<String>)

val pages = List(300) { number -> Page(number, List(20) { pickWord() }) }

fun paginateResults(): Int {
    val excludedInitial = 'a' + nextRandom(26)
    return generateSequence(pages.first()) { pages.getOrNull(it.number + 1) }
        .flatMap { it.titles }
        .filterNot { it.startsWith(excludedInitial) }
        .distinct()
        .drop(20)
        .sumOf { it.length }
}

sealed interface Connection {
    data object Closed : Connection
    data class Connecting(val attemptCount: Int) : Connection
    data class Open(val receivedBytes: Int) : Connection
}

sealed interface Signal {
    data object Acknowledge : Signal
    data object Timeout : Signal
    data class Payload(val byteCount: Int) : Signal
}

val signals = List(30_000) {
    when (nextRandom(11)) {
        0 -> Signal.Timeout
        1, 2 -> Signal.Acknowledge
        else -> Signal.Payload(nextRandom(1_499))
    }
}

fun Connection.handleSignal(signal: Signal, attemptLimit: Int): Connection = when (this) {
    Connection.Closed -> Connection.Connecting(1)
    is Connection.Connecting -> when {
        signal == Signal.Acknowledge -> Connection.Open(0)
        attemptCount < attemptLimit -> copy(attemptCount = attemptCount + 1)
        else -> Connection.Closed
    }
    is Connection.Open -> when (signal) {
        Signal.Acknowledge -> this
        Signal.Timeout -> Connection.Closed
        is Signal.Payload -> copy(receivedBytes = receivedBytes + signal.byteCount)
    }
}

fun trackConnection(): Int {
    val attemptLimit = 8 + nextRandom(3)
    var connection: Connection = Connection.Closed
    var total = 0
    for (signal in signals) {
        connection = connection.handleSignal(signal, attemptLimit)
        if (connection is Connection.Open) total += connection.receivedBytes
    }
    return total
}

sealed class Setting {
    data class Count(val value: Int) : Setting()
    data class Text(val value: String) : Setting()
    data class Section(val entries: Map<String, Setting>) : Setting()
}

fun generateSetting(depth: Int): Setting = when {
    depth > 0 -> Setting.Section(List(9) { vocabulary[nextRandom(7)] to generateSetting(depth - 1) }.toMap())
    nextRandom(3) == 0 -> Setting.Text(pickWord())
    else -> Setting.Count(nextRandom(101))
}

val defaultSettings = generateSetting(4)
val settingOverrides = List(3) { generateSetting(4) }

fun overlaySetting(base: Setting?, update: Setting): Setting {
    if (base !is Setting.Section || update !is Setting.Section) return update
    val updatedEntries = update.entries.mapValues { (key, value) -> overlaySetting(base.entries[key], value) }
    return Setting.Section(base.entries + updatedEntries)
}

fun sumSetting(setting: Setting): Int = when (setting) {
    is Setting.Count -> setting.value
    is Setting.Text -> setting.value.length
    is Setting.Section -> setting.entries.values.sumOf(::sumSetting)
}

fun mergeSettings(): Int {
    val localOverride = Setting.Section(mapOf("port" to Setting.Count(nextRandom(1_000))))
    return sumSetting((settingOverrides + localOverride).fold(defaultSettings, ::overlaySetting))
}

class ServiceUnavailableException(val retryDelay: Int) : Exception("retry after $retryDelay ms")

fun fetchQuote(requestId: Int, attempt: Int): Int {
    if ((requestId + attempt) % 5 < 2) throw ServiceUnavailableException(10 shl attempt)
    return requestId % 97
}

fun <T> retryCall(attemptLimit: Int, onDelay: (Int) -> Unit, call: (Int) -> T): T {
    for (attempt in 0 until attemptLimit - 1) {
        try {
            return call(attempt)
        } catch (failure: ServiceUnavailableException) {
            onDelay(failure.retryDelay)
        }
    }
    return call(attemptLimit - 1)
}

fun retryRequests(): Int {
    val firstId = nextRandom(10_000)
    var totalDelay = 0
    val quotes = List(4_000) { index -> retryCall(3, { totalDelay += it }) { fetchQuote(firstId + index, it) } }
    return quotes.sum() + totalDelay
}

val dateStrings = List(600) {
    val day = if (nextRandom(23) == 0) "??" else "${1 + nextRandom(33)}"
    "${1990 + nextRandom(37)}-${1 + nextRandom(13)}-$day"
}

fun parseDayNumber(text: String): Int {
    val (year, month, day) = text.split('-').map { it.toInt() }
    require(month in 1..12) { "month $month is not in 1..12" }
    require(day in 1..31) { "day $day is not in 1..31" }
    return year * 372 + month * 31 + day
}

fun importDates(): Int {
    val defaultDay = nextRandom(1_000)
    val results = dateStrings.map { runCatching { parseDayNumber(it) } }
    return results.sumOf { it.getOrDefault(defaultDay) } + results.count { it.isFailure }
}

class Loan(val principalCents: Long, val annualRate: Double, val monthCount: Int)

val loans = List(120) { Loan(5_000_000L + nextRandom(9_000_001), 0.02 + nextRandom(51) / 1000.0, 240) }

fun amortizeLoans(): Int {
    val extraPayment = nextRandom(100)
    var totalInterest = 0L
    for (loan in loans) {
        var balance = loan.principalCents
        for (remainingMonths in loan.monthCount downTo 1) {
            totalInterest += (balance * loan.annualRate / 12).roundToLong()
            balance -= minOf(balance, balance / remainingMonths + extraPayment)
        }
    }
    return (totalInterest / 100).toInt()
}

class Location(val latitude: Double, val longitude: Double)

val stores = List(4_000) { Location(0.7 + nextRandom(2_003) / 1e4, nextRandom(3_001) / 1e4) }

fun computeDistance(from: Location, to: Location): Double {
    val latitudeTerm = sin((to.latitude - from.latitude) / 2)
    val longitudeTerm = sin((to.longitude - from.longitude) / 2)
    val scale = cos(from.latitude) * cos(to.latitude)
    return 2 * 6371.0 * asin(sqrt(latitudeTerm * latitudeTerm + scale * longitudeTerm * longitudeTerm))
}

fun countNearbyStores(): Int {
    val customer = Location(0.8 + nextRandom(100) / 1e4, 0.15)
    return stores.count { computeDistance(customer, it) < 250.0 }
}

val audioTracks = List(4) { ShortArray(16_000) { (nextRandom(40_001) - 20_000).toShort() } }

fun mixAudio(): Int {
    val masterGain = 0.9f + nextRandom(10) / 100f
    val mixed = FloatArray(audioTracks.first().size)
    for ((trackIndex, track) in audioTracks.withIndex()) {
        val gain = masterGain / (trackIndex + 1)
        for (index in track.indices) mixed[index] += track[index] * gain
    }
    val output = ShortArray(mixed.size) { mixed[it].toInt().coerceIn(-32_768, 32_767).toShort() }
    return output.sumOf { abs(it.toInt()) }
}

fun main() {
    measureKernel("merge_bookings", ::mergeBookings)
    measureKernel("resolve_dependencies", ::resolveDependencies)
    measureKernel("reconcile_inventory", ::reconcileInventory)
    measureKernel("transpose_spreadsheet", ::transposeSpreadsheet)
    measureKernel("normalize_paths", ::normalizePaths)
    measureKernel("parse_headers", ::parseHeaders)
    measureKernel("redact_addresses", ::redactAddresses)
    measureKernel("validate_applicants", ::validateApplicants)
    measureKernel("undo_cell_edits", ::undoCellEdits)
    measureKernel("batch_idle_periods", ::batchIdlePeriods)
    measureKernel("paginate_results", ::paginateResults)
    measureKernel("track_connection", ::trackConnection)
    measureKernel("merge_settings", ::mergeSettings)
    measureKernel("retry_requests", ::retryRequests)
    measureKernel("import_dates", ::importDates)
    measureKernel("amortize_loans", ::amortizeLoans)
    measureKernel("count_nearby_stores", ::countNearbyStores)
    measureKernel("mix_audio", ::mixAudio)
    printChecksum()
}
