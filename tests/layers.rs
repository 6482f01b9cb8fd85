//! The structure of the source: crates are layers, and so are the top-level modules of each crate.
//!
//! Layers are ordered, and each may use only those below it.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

/// From the bottom up.
const CRATES: [&str; 7] = ["gc", "jit", "runtime", "launcher", "report", "bench", "cli"];

struct SourceFile {
    /// Relative to the workspace.
    path: PathBuf,
    /// The top-level module that the file belongs to.
    layer: String,
    /// The text without its comment lines and its unit tests.
    code: String,
}

struct Crate {
    /// The top-level modules from the bottom up, in the order in which the crate's root declares them.
    layers: Vec<String>,
    files: Vec<SourceFile>,
}

fn get_workspace_directory() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn read_file(path: impl AsRef<Path>) -> String {
    let path = get_workspace_directory().join(path);
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The Rust files of the module at `module_path`, which has no extension.
fn list_module_files(module_path: &Path) -> Vec<PathBuf> {
    let mut paths = vec![module_path.with_extension("rs")];
    for entry in std::fs::read_dir(get_workspace_directory().join(module_path)).into_iter().flatten() {
        let child_path = module_path.join(entry.unwrap().file_name());
        if child_path.extension().is_some_and(|extension| extension == "rs") {
            paths.extend(list_module_files(&child_path.with_extension("")));
        }
    }
    paths
}

fn read_code(path: &Path) -> String {
    let text = read_file(path);
    let lines = text.split("\n#[cfg(test)]\nmod tests").next().unwrap().lines();
    Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with("//"))).join("\n")
}

fn load_crate(name: &str) -> Crate {
    let source_directory = Path::new(name).join("src");
    let root = read_code(&source_directory.join(if name == "cli" { "main.rs" } else { "lib.rs" }));
    let declared_modules = root.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';'));
    let layers: Vec<String> = declared_modules.map(str::to_owned).collect();
    let mut files = Vec::new();
    for layer in &layers {
        for path in list_module_files(&source_directory.join(layer)) {
            files.push(SourceFile { code: read_code(&path), layer: layer.clone(), path });
        }
    }
    assert!(layers.len() > 1, "{name} declares no layers");
    Crate { layers, files }
}

fn get_leading_identifier(text: &str) -> &str {
    text.split(|character: char| !character.is_alphanumeric() && character != '_').next().unwrap()
}

/// The identifier after each occurrence of `prefix`.
fn find_identifiers_after<'a>(code: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    code.split(prefix).skip(1).map(get_leading_identifier)
}

/// The type that a line such as `impl<T> Store<T> {` adds methods to.
fn parse_inherent_impl(line: &str) -> Option<&str> {
    let header = line.strip_prefix("impl")?;
    if !header.starts_with([' ', '<']) || header.contains(" for ") || !header.ends_with('{') {
        return None;
    }
    let mut bracket_depth = 0;
    let (_, type_path) = header.split_once(|character| {
        bracket_depth += i32::from(character == '<') - i32::from(character == '>');
        character == ' ' && bracket_depth <= 0
    })?;
    Some(get_leading_identifier(type_path.split('<').next()?.rsplit("::").next()?))
}

#[track_caller]
fn assert_no_violations(violations: impl IntoIterator<Item = String>) {
    let violations = Vec::from_iter(violations);
    assert!(violations.is_empty(), "\n{}", violations.join("\n"));
}

#[test]
fn no_crate_depends_on_one_above_it() {
    for (index, name) in CRATES.iter().enumerate() {
        let manifest = read_file(Path::new(name).join("Cargo.toml"));
        let dependencies = Vec::from_iter(find_identifiers_after(&manifest, "\nstillpoint-"));
        assert!(
            dependencies.iter().all(|used| CRATES[..index].contains(used)),
            "{name} uses {dependencies:?}"
        );
    }
    assert!(read_file("jit/Cargo.toml").contains("\nstillpoint-gc"));
}

#[test]
fn no_layer_imports_one_above_it() {
    let mut violations = Vec::new();
    let mut import_count = 0;
    for Crate { layers, files } in CRATES.map(load_crate) {
        for SourceFile { path, layer, code } in files {
            let height = layers.iter().position(|name| *name == layer).unwrap();
            // Only a path that starts with `crate::LAYER` shows which layer it uses. So re-exports from the
            // root, `crate::{...}` groups, and `super` paths that reach the root are violations too.
            // The number of `super`s that reach the root: the path's components after `CRATE/src`.
            let depth = path.components().count() - 2;
            if code.contains(&"super::".repeat(depth)) {
                violations.push(format!("{} reaches the crate's root through `super`", path.display()));
            }
            for used in find_identifiers_after(&code, "crate::") {
                import_count += 1;
                if !layers[..=height].iter().any(|name| name == used) {
                    violations.push(format!("{} uses `crate::{used}`", path.display()));
                }
            }
        }
    }
    // Guards against a parser that finds nothing, and so passes vacuously.
    assert!(import_count > 500);
    assert_no_violations(violations);
}

/// A method that a higher layer adds to a lower layer's type could be called from the lower layer without any
/// import, which the previous test would miss.
#[test]
fn no_layer_adds_methods_to_a_type_of_another() {
    let mut violations = Vec::new();
    let mut impl_count = 0;
    for Crate { files, .. } in CRATES.map(load_crate) {
        let mut types_by_layer = HashMap::<&str, HashSet<&str>>::new();
        for file in &files {
            let types = ["struct ", "enum "]
                .into_iter()
                .flat_map(|keyword| find_identifiers_after(&file.code, keyword));
            types_by_layer.entry(&file.layer).or_default().extend(types);
        }
        for file in &files {
            for type_name in file.code.lines().filter_map(parse_inherent_impl) {
                impl_count += 1;
                if !types_by_layer[&*file.layer].contains(type_name) {
                    violations.push(format!("{} adds methods to `{type_name}`", file.path.display()));
                }
            }
        }
    }
    assert!(impl_count > 200);
    assert_no_violations(violations);
}

/// No module that the `run` and `profile` subcommands reach may use `stillpoint_bench`.
#[test]
fn run_and_profile_do_not_use_the_bench_crate() {
    let Crate { files, .. } = load_crate("cli");
    for command in ["run", "profile"] {
        let mut pending_layers = vec![command];
        let mut visited_layers = HashSet::from([command]);
        while let Some(layer) = pending_layers.pop() {
            let layer_files = Vec::from_iter(files.iter().filter(|file| file.layer == layer));
            assert!(!layer_files.is_empty(), "cli has no module `{layer}`");
            for file in layer_files {
                assert!(!file.code.contains("stillpoint_bench"), "`{command}` uses {}", file.path.display());
                let imports = find_identifiers_after(&file.code, "crate::");
                pending_layers.extend(imports.filter(|used| visited_layers.insert(used)));
            }
        }
    }
}

/// `Mode` is the enum of collectors. Only the layers `config` and `plan` may name its variants.
#[test]
fn only_plans_name_a_collector() {
    let files = ["gc", "jit", "runtime"].into_iter().flat_map(|name| load_crate(name).files);
    let users =
        Vec::from_iter(files.filter(|file| file.code.contains(" Mode::") || file.code.contains("(Mode::")));
    assert!(!users.is_empty());
    assert_no_violations(
        users
            .iter()
            .filter(|file| !["config", "plan"].contains(&&*file.layer))
            .map(|file| file.path.display().to_string()),
    );
}

/// Plans reach an old generation through its interface, so only the plan that creates this one names it.
#[test]
fn only_its_plan_uses_reference_counting() {
    let uses_counting =
        |file: &SourceFile| file.layer != "old" && file.code.contains("RefCountOldGeneration");
    let users = load_crate("gc").files.into_iter().filter(uses_counting).map(|file| file.path);
    assert_eq!(Vec::from_iter(users), [Path::new("gc/src/plan/refcount.rs")]);
}
