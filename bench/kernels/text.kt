// Kernels that build, search, parse and convert strings.

fun generateWord() = buildString { repeat(3 + nextRandom(7)) { append('a' + nextRandom(26)) } }

val vocabulary = List(601) { generateWord() }

fun pickWord() = vocabulary[nextRandom(vocabulary.size)]

val articles = List(7) { List(3_000) { pickWord() }.joinToString(" ") }

fun pickArticle() = articles[nextRandom(articles.size)]

fun countWords(): Int {
    val frequencies = pickArticle().split(' ').groupingBy { it }.eachCount()
    return frequencies.size + frequencies.values.max()
}

fun String.countOccurrences(pattern: String): Int {
    var count = 0
    var offset = indexOf(pattern)
    while (offset >= 0) {
        count++
        offset = indexOf(pattern, offset + 1)
    }
    return count
}

fun searchSubstring(): Int {
    val pattern = pickWord()
    return articles.sumOf { it.countOccurrences(pattern) }
}

val csvLines = List(800) { "$it,${pickWord()}, ${nextRandom(100_000)} ,${nextRandom(50)}" }

fun parseCsv(): Int {
    val excludedName = pickWord()
    return csvLines.sumOf { line ->
        val (id, name, price, quantity) = line.split(",").map { it.trim() }
        if (name == excludedName) 0 else id.toInt() + price.toInt() * quantity.toInt()
    }
}

fun formatInvoice(): Int {
    val lines = List(600) { index ->
        val cents = nextRandom(1_000_000)
        "${index + 1}. ${pickWord().padEnd(12)} ${cents / 100}.${(cents % 100).toString().padStart(2, '0')}"
    }
    return lines.joinToString("\n").hashCode()
}

val comments = List(1_500) { "<b>${pickWord()}</b> & \"${pickWord()}\"" }

fun escapeHtml(): Int {
    val page = buildString {
        append(pickWord())
        for (comment in comments) {
            for (character in comment) {
                when (character) {
                    '<' -> append("&lt;")
                    '>' -> append("&gt;")
                    '&' -> append("&amp;")
                    '"' -> append("&quot;")
                    else -> append(character)
                }
            }
        }
    }
    return page.length + page[nextRandom(page.length)].code
}

val identifiers = List(400) { "${pickWord()}_${pickWord()}_${pickWord()}" }

fun convertToPascalCase(): Int {
    val prefix = pickWord()
    return identifiers.sumOf { identifier ->
        val parts = "${prefix}_$identifier".split('_')
        parts.joinToString("") { part -> part.replaceFirstChar { it.uppercaseChar() } }.hashCode()
    }
}

fun computeEditDistance(source: String, target: String): Int {
    var previousRow = IntArray(target.length + 1) { it }
    for ((row, sourceCharacter) in source.withIndex()) {
        val currentRow = IntArray(target.length + 1)
        currentRow[0] = row + 1
        for (column in target.indices) {
            val substitutionCost = previousRow[column] + if (sourceCharacter == target[column]) 0 else 1
            val gapCost = minOf(previousRow[column + 1], currentRow[column]) + 1
            currentRow[column + 1] = minOf(substitutionCost, gapCost)
        }
        previousRow = currentRow
    }
    return previousRow.last()
}

fun suggestSpelling(): Int {
    val query = pickArticle().take(10)
    return vocabulary.sumOf { computeEditDistance(query, it) }
}

fun sortWords(): Int {
    val words = List(1_000) { pickWord() }.sorted()
    return words[nextRandom(words.size)].hashCode()
}

val greetings = List(500) { "Grüße, ${pickWord()}! Καλημέρα, ${pickWord()} – " }

fun transcodeUtf8(): Int {
    val signature = pickWord()
    return greetings.sumOf { greeting ->
        val bytes = (greeting + signature).encodeToByteArray()
        bytes.size + bytes.decodeToString().last().code
    }
}

val httpMethods = listOf("get", "head", "post", "put", "delete", "patch", "options")
val requestMethods = List(12_000) { httpMethods[nextRandom(httpMethods.size)].uppercase() }

fun routeRequests(): Int {
    var hash = nextRandom(1000)
    for (method in requestMethods) {
        hash = hash * 31 + when (method) {
            "GET", "HEAD" -> 1
            "POST" -> 2
            "PUT", "PATCH" -> 3
            "DELETE" -> 4
            else -> 5
        }
    }
    return hash
}

fun main() {
    measureKernel("count_words", ::countWords)
    measureKernel("search_substring", ::searchSubstring)
    measureKernel("parse_csv", ::parseCsv)
    measureKernel("format_invoice", ::formatInvoice)
    measureKernel("escape_html", ::escapeHtml)
    measureKernel("convert_to_pascal_case", ::convertToPascalCase)
    measureKernel("suggest_spelling", ::suggestSpelling)
    measureKernel("sort_words", ::sortWords)
    measureKernel("transcode_utf8", ::transcodeUtf8)
    measureKernel("route_requests", ::routeRequests)
    printChecksum()
}
