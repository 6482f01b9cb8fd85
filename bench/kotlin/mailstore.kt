// An in-memory mail server with about 200 MB of long-lived messages, threads and indexes.
// After filling up, it delivers, searches, relabels and expires mail at a steady size.

class Rng(private var state: Int) {
    fun next(bound: Int): Int {
        state = state * 1664525 + 1013904223
        return (state ushr 8) % bound
    }

    fun <T> pick(items: List<T>): T = items[next(items.size)]
}

enum class Folder { INBOX, ARCHIVE, STARRED, SPAM }

class Attachment(val name: String, val content: ByteArray)

class Conversation(val topic: String) {
    val messages = ArrayList<Message>(2)
}

class Message(
    val id: Int,
    val sender: Account,
    val subject: String,
    val words: IntArray,
    val attachment: Attachment?,
    val conversation: Conversation,
) {
    var folder = Folder.INBOX
    var labels: List<String> = emptyList()
    val bytes get() = subject.length + 6 * words.size + (attachment?.content?.size ?: 0)
}

class Account(val address: String) {
    val messages = ArrayDeque<Message>()
    val conversations = HashMap<String, Conversation>()
    var usedBytes = 0L
}

class Server(accountCount: Int, private val quota: Int) {
    val accounts = List(accountCount) { Account("user$it@host${it % 40}.example") }
    private val directory = accounts.associateBy { it.address }
    private val byId = HashMap<Int, Message>()
    var delivered = 0
        private set
    var expired = 0
        private set
    val stored get() = byId.size

    fun deliver(from: Account, address: String, subject: String, words: IntArray, attachment: Attachment?) {
        val account = directory.getValue(address)
        val topic = subject.removePrefix("Re: ")
        val conversation = account.conversations.getOrPut(topic) { Conversation(topic) }
        val message = Message(delivered++, from, subject, words, attachment, conversation)
        conversation.messages += message
        account.messages.addLast(message)
        account.usedBytes += message.bytes
        byId[message.id] = message
        if (account.messages.size > quota) expireOldest(account)
    }

    private fun expireOldest(account: Account) {
        val message = account.messages.removeFirst()
        val conversation = message.conversation
        conversation.messages.remove(message)
        if (conversation.messages.isEmpty()) account.conversations.remove(conversation.topic)
        account.usedBytes -= message.bytes
        byId.remove(message.id)
        expired++
    }

    fun file(id: Int, folder: Folder, label: String): Boolean {
        val message = byId[id] ?: return false
        message.folder = folder
        message.labels = (message.labels + label).distinct().takeLast(3)
        return true
    }

    fun search(account: Account, word: Int): List<Message> = account.messages
        .filter { it.folder != Folder.SPAM && word in it.words }
        .sortedByDescending { it.conversation.messages.size }

    fun frontPage(account: Account): List<String> = account.messages.asReversed().asSequence()
        .filter { it.folder == Folder.INBOX }
        .distinctBy { it.conversation }
        .take(8)
        .map { "${it.sender.address}: ${it.subject} (${it.conversation.messages.size})" }
        .toList()
}

val topics = listOf("Invoice", "Meeting notes", "Holiday plans", "Build failure", "Weekly report", "Lunch")
val labelNames = listOf("work", "family", "later", "receipts", "travel")

fun sendOne(rng: Rng, server: Server) {
    val to = rng.pick(server.accounts)
    val subject =
        if (to.messages.isNotEmpty() && rng.next(3) == 0) "Re: " + rng.pick(to.messages).conversation.topic
        else "${rng.pick(topics)} ${rng.next(100_000)}"
    val words = IntArray(10 + rng.next(50)) { rng.next(2000) }
    val attachment = if (rng.next(25) > 0) null else Attachment("scan${rng.next(999)}.pdf", ByteArray(rng.next(4000)))
    server.deliver(rng.pick(server.accounts), to.address, subject, words, attachment)
}

const val ROUNDS = 240_000

fun main() {
    val rng = Rng(97)
    val server = Server(accountCount = 3300, quota = 90)
    repeat(300_000) { sendOne(rng, server) }
    println("filled ${server.stored}")

    var filed = 0
    var digest = 0
    repeat(ROUNDS) { step ->
        sendOne(rng, server)
        if (server.file(rng.next(server.delivered), rng.pick(Folder.entries), rng.pick(labelNames))) filed++
        if (step % 50 == 0) {
            val account = rng.pick(server.accounts)
            digest = server.search(account, rng.next(2000)).fold(digest) { h, message -> h * 31 + message.id }
            digest += server.frontPage(account).sumOf { it.length }
        }
    }
    println("stored ${server.stored}, expired ${server.expired}, filed $filed")
    println("conversations ${server.accounts.sumOf { it.conversations.size }}")
    println("bytes ${server.accounts.sumOf { it.usedBytes }}")
    println("digest $digest")
}
