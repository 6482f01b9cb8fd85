// Counts ranked ballots by four voting systems, with collection operators and data classes as keys.

class Rng(private var state: Int) {
    fun next(bound: Int): Int {
        state = state * 1664525 + 1013904223
        return (state ushr 8) % bound
    }

    fun <T> pick(items: List<T>): T = items[next(items.size)]
}

enum class AgeBand { YOUNG, MIDDLE, SENIOR }

data class Party(val name: String, val economic: Int, val social: Int)
data class District(val region: String, val number: Int)
data class Candidate(val party: Party, val district: District)
data class Ballot(val district: District, val age: AgeBand, val ranking: List<Candidate>)
data class Duel(val winner: Candidate, val loser: Candidate)
data class Segment(val region: String, val age: AgeBand, val party: Party)

typealias Piles = Map<List<Candidate>, Int>

val regions = listOf("Coast", "Highlands", "Lakes", "Capital")
val partyNames = listOf("Amber", "Blue", "Crimson", "Green", "Silver", "Teal", "Violet")

// Ties go to the party that is later in the alphabet.
val byVotes = compareBy<Map.Entry<Candidate, Int>> { it.value }.thenBy { it.key.party.name }

fun <K> MutableMap<K, Int>.add(key: K, amount: Int) {
    this[key] = getOrElse(key) { 0 } + amount
}

fun poll(rng: Rng, district: District, parties: List<Party>): List<Ballot> {
    val candidates = parties.filterIndexed { i, _ -> i < 3 || rng.next(4) > 0 }.map { Candidate(it, district) }
    val lean = rng.next(40) - 20
    return List(500) {
        val age = rng.pick(AgeBand.entries)
        val economic = rng.next(100) + lean
        val social = rng.next(80) + 10 * age.ordinal
        val ranking = candidates.sortedBy { (party) ->
            val dx = party.economic - economic
            val dy = party.social - social
            dx * dx + dy * dy
        }
        Ballot(district, age, ranking.take(1 + rng.next(candidates.size)))
    }
}

fun firstChoices(piles: Piles, out: Set<Candidate>): Map<Candidate, Int> = buildMap {
    for ((ranking, count) in piles) ranking.firstOrNull { it !in out }?.let { add(it, count) }
}

fun plurality(piles: Piles): Candidate = firstChoices(piles, emptySet()).maxWith(byVotes).key

tailrec fun runoff(piles: Piles, out: Set<Candidate> = emptySet()): Candidate {
    val tally = firstChoices(piles, out)
    val leader = tally.maxWith(byVotes)
    return if (leader.value * 2 > tally.values.sum()) leader.key else runoff(piles, out + tally.minWith(byVotes).key)
}

fun borda(piles: Piles): Candidate = piles
    .flatMap { (ranking, count) -> ranking.mapIndexed { place, who -> who to count * (partyNames.size - place) } }
    .groupBy({ it.first }, { it.second })
    .mapValues { it.value.sum() }
    .maxWith(byVotes).key

fun copeland(piles: Piles): Candidate {
    val field = piles.keys.flatten().toSet()
    val duels = HashMap<Duel, Int>()
    piles.forEach { (ranking, count) ->
        val below = field.toMutableSet()
        for (winner in ranking) {
            below -= winner
            below.forEach { duels.add(Duel(winner, it), count) }
        }
    }
    return field
        .associateWith { a -> field.count { b -> (duels[Duel(a, b)] ?: 0) > (duels[Duel(b, a)] ?: 0) } }
        .maxWith(byVotes).key
}

fun listSeats(votes: Map<Party, Int>, seats: Int): Map<Party, Int> = votes
    .flatMap { (party, count) -> (1..seats).map { party to count / it } }
    .sortedWith(compareByDescending<Pair<Party, Int>> { it.second }.thenBy { it.first.name })
    .take(seats)
    .groupingBy { it.first }
    .eachCount()

val systems: Map<String, (Piles) -> Candidate> =
    mapOf("plurality" to ::plurality, "runoff" to { runoff(it) }, "borda" to ::borda, "copeland" to ::copeland)

const val ROUNDS = 90

fun main() {
    val rng = Rng(41)
    val districts = regions.flatMap { region -> (1..6).map { District(region, it) } }
    val seats = mutableMapOf<Pair<String, String>, Int>()
    var disputed = 0
    var strongholds = 0
    repeat(ROUNDS) {
        val parties = partyNames.map { Party(it, rng.next(100), rng.next(100)) }
        val ballots = districts.flatMap { poll(rng, it, parties) }
        for (local in ballots.groupBy { it.district }.values) {
            val piles = local.groupingBy { it.ranking }.eachCount()
            val winners = systems.mapValues { (_, count) -> count(piles) }
            winners.forEach { (system, winner) -> seats.add(system to winner.party.name, 1) }
            if (winners.values.distinct().size > 1) disputed++
        }
        val segments = ballots.groupingBy { Segment(it.district.region, it.age, it.ranking.first().party) }.eachCount()
        strongholds += segments.count { it.value > 300 }
        val national = segments.entries.groupingBy { it.key.party }.fold(0) { sum, entry -> sum + entry.value }
        listSeats(national, 60).forEach { (party, won) -> seats.add("list" to party.name, won) }
    }
    for (system in systems.keys + "list") {
        println("$system ${partyNames.joinToString(" ") { (seats[system to it] ?: 0).toString() }}")
    }
    println("disputed $disputed, strongholds $strongholds")
}
