//! The benchmark programs that are embedded in the binary. Each verifies its own results and exports
//! `main`, which takes a problem size and returns a checksum.

/// A built-in benchmark program.
#[derive(Clone, Copy, Debug)]
pub struct BuiltinProgram {
    /// The name that selects the program, which is also the stem of its source file.
    pub name: &'static str,
    /// A one-line summary of the program's behavior.
    pub description: &'static str,
    /// The default problem size, chosen so that a comparison of the whole suite takes about a minute.
    pub size: u32,
    /// The module in the text format.
    pub source: &'static str,
    /// Whether the program is built to be one collector's worst case, so that no mean should include it.
    pub is_adversarial: bool,
}

macro_rules! define_programs {
    ($($name:literal, $size:literal, $description:literal $(, adversarial: $is_adversarial:literal)?;)*) => {
        &[$(BuiltinProgram {
            name: $name,
            description: $description,
            size: $size,
            source: include_str!(concat!("../programs/", $name, ".wat")),
            is_adversarial: false $(|| $is_adversarial)?,
        }),*]
    };
}

/// All built-in programs. Each line has the name, the default size and the description. The descriptions are
/// stored with the results.
pub const SUITE: &[BuiltinProgram] = define_programs! {
    "tree_churn", 200, "Builds small binary trees that die at once";
    "gcbench", 200, "Builds trees of many lifetimes beside long-lived data";
    "splay", 250, "Rewires a splay tree whose payloads live to be promoted";
    "hash_cache", 300, "Evicts middle-aged entries from a large hash table";
    "persistent_map", 150, "Updates a path-copying trie and keeps its last versions";
    "strings", 200, "Joins, slices and hashes strings of many lengths";
    "closures", 130, "Composes closures, with tail calls and exceptions";
    "large_arrays", 150, "Fills and copies arrays of up to 3 MB";
    "server", 200, "Answers requests against a table of sessions";
    "numeric", 60, "Simulates gravity and heat without allocating";
    "false_retention", 1500, "Recurses through frames that hold stale references", adversarial: true;
    "cyclic_garbage", 200, "Opens and closes documents whose elements point at their parents";
    "producer_consumer", 150, "Passes messages between four threads";
};
