// A static site builder: fills in templates, turns Markdown into HTML and wraps a plain-text excerpt.

class Rng(private var state: Int) {
    fun next(bound: Int): Int {
        state = state * 1664525 + 1013904223
        return (state ushr 8) % bound
    }

    fun <T> pick(items: List<T>): T = items[next(items.size)]
}

val vocabulary = ("the a of to install server option returns value when file is missing and default " +
    "configuration R&D x<y request timeout user should check before release {{product}} {{version}}").split(" ")

fun Rng.phrase(words: Int) = (1..words).joinToString(" ") { pick(vocabulary) }

fun Rng.sentence() = List(3 + next(4)) {
    when (next(12)) {
        0 -> "**${phrase(1)} _${phrase(1)}_**"
        1 -> "_${phrase(2)}_"
        2 -> "`${phrase(1)}(${next(100)})`"
        3 -> "[${phrase(2)}](/docs/page-${next(500)}.html)"
        else -> phrase(3)
    }
}.joinToString(" ", postfix = ".").replaceFirstChar { it.uppercaseChar() }

fun writePage(rng: Rng, number: Int) = buildString {
    appendLine("product: Widget ${'A' + number % 26}")
    appendLine("version:  ${number / 100}.${number % 100}")
    appendLine("---")
    repeat(24) {
        when (rng.next(9)) {
            0, 1 -> appendLine("#".repeat(1 + rng.next(3)) + " " + rng.phrase(4))
            2 -> repeat(4) { appendLine("- ${rng.sentence()}") }
            3 -> repeat(2) { appendLine("> ${rng.sentence()}") }
            4 -> repeat(4) { appendLine("| ${rng.phrase(2).padEnd(24)} | ${rng.next(9000).toString().padStart(6)} |") }
            5 -> repeat(3) { appendLine("    if (n < ${rng.next(64)} && ok) emit(\"${rng.phrase(1)}\")") }
            else -> repeat(3) { appendLine(rng.sentence()) }
        }
        appendLine()
    }
}

fun fillIn(template: String, values: Map<String, String>) = buildString {
    var from = 0
    while (true) {
        val open = template.indexOf("{{", from)
        if (open < 0) break
        val close = template.indexOf("}}", open)
        append(template, from, open).append(values.getValue(template.substring(open + 2, close)))
        from = close + 2
    }
    append(template, from, template.length)
}

fun escape(text: String) = text.replace("&", "&amp;").replace("<", "&lt;").replace("\"", "&quot;")

fun slug(title: String) = title.lowercase().map { if (it.isLetterOrDigit()) it else '-' }.joinToString("").trim('-')

class Renderer {
    private val out = StringBuilder()
    val anchors = mutableListOf<String>()
    var tableTotal = 0

    private inline fun tag(name: String, attributes: String = "", body: () -> Unit) {
        out.append('<').append(name).append(attributes).append('>')
        body()
        out.append("</$name>")
    }

    private fun spans(text: String) {
        var i = 0
        fun upTo(end: String, skip: Int): String {
            val stop = text.indexOf(end, i + skip)
            return text.substring(i + skip, stop).also { i = stop + end.length }
        }
        while (i < text.length) {
            when (val c = text[i]) {
                '*' if text.startsWith("**", i) -> tag("strong") { spans(upTo("**", 2)) }
                '_' -> tag("em") { spans(upTo("_", 1)) }
                '`' -> tag("code") { out.append(escape(upTo("`", 1))) }
                '[' -> {
                    val label = upTo("]", 1)
                    tag("a", " href=\"${upTo(")", 1)}\"") { spans(label) }
                }
                else -> {
                    if (c == '<') out.append("&lt;") else if (c == '&') out.append("&amp;") else out.append(c)
                    i++
                }
            }
        }
    }

    private fun row(line: String) = tag("tr") {
        for (cell in line.removeSurrounding("|").split('|').map { it.trim() }) {
            val number = cell.toIntOrNull()
            tableTotal += number ?: 0
            tag("td", if (number == null) "" else " class=\"number\"") { spans(cell) }
        }
    }

    private fun block(lines: List<String>) {
        val first = lines.first()
        when {
            first.startsWith("#") -> {
                val title = first.substringAfter(' ')
                anchors += slug(title)
                tag("h${first.takeWhile { it == '#' }.length}", " id=\"${anchors.last()}\"") { spans(title) }
            }
            first.startsWith("- ") -> tag("ul") { lines.forEach { tag("li") { spans(it.drop(2)) } } }
            first.startsWith("> ") -> tag("blockquote") { block(lines.map { it.removePrefix("> ") }) }
            first.startsWith("|") -> tag("table") { lines.forEach(::row) }
            first.startsWith("    ") -> tag("pre") { out.append(escape(lines.joinToString("\n").trimIndent())) }
            else -> tag("p") { spans(lines.joinToString(" ")) }
        }
        out.append('\n')
    }

    fun render(source: String): String {
        source.split("\n\n").filter { it.isNotBlank() }.forEach { block(it.lines()) }
        return out.toString()
    }
}

fun excerpt(html: String, width: Int): List<String> {
    val plain = html.take(1500).split('<').joinToString("") { it.substringAfter('>', "") }
    val lines = mutableListOf("")
    for (word in plain.split(' ', '\n').filter { it.isNotEmpty() }) {
        if (lines.last().length + word.length >= width) lines += word else lines[lines.lastIndex] += " $word"
    }
    return lines
}

const val ROUNDS = 5500

fun main() {
    val rng = Rng(73)
    val anchors = HashSet<String>()
    var characters = 0L
    var tables = 0L
    var digest = 0
    repeat(ROUNDS) { number ->
        val (header, body) = writePage(rng, number).split("---\n", limit = 2)
        val values = header.trim().lines().associate { it.substringBefore(':') to it.substringAfter(':').trim() }
        val renderer = Renderer()
        val html = renderer.render(fillIn(body, values))
        anchors += renderer.anchors
        characters += html.length
        tables += renderer.tableTotal
        digest = digest * 31 + html.hashCode() + excerpt(html, 60).hashCode()
    }
    println("characters $characters")
    println("anchors ${anchors.size}, table total $tables")
    println("digest $digest")
}
