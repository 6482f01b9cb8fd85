//! Compiles a function and parses its machine code listing.

use stillpoint::{Config, Engine, Linker, Module, Store, Tier, Val};

const NODE_TYPE: &str = "(type $node (sub (struct (field $next (mut (ref null $node))))))";

pub fn create_optimized_config() -> Config {
    Config { tier: Tier::Optimized, ..Config::default() }
}

/// Loads a module that consists of the type `$node` and `definitions`.
pub fn load_module(config: &Config, definitions: &str) -> Module {
    Module::new(&Engine::new(config).unwrap(), format!("(module {NODE_TYPE} {definitions})")).unwrap()
}

/// Calls the export `main`, if there is one, so that baseline code records feedback (block counts and call
/// targets) for the optimizer.
pub fn warm_up_module(module: &Module) {
    let mut store = Store::new(module.engine(), ()).unwrap();
    if let Some(main) = Linker::new().instantiate(&mut store, module).unwrap().get_func("main") {
        main.call(&mut store, &[Val::I32(100)]).unwrap();
    }
}

/// The optimized machine code of a module's last function, or a part of it.
#[derive(Debug)]
pub struct Listing(pub Vec<Line>);

#[derive(Clone)]
pub struct Line {
    /// The byte offset in the function's code.
    pub offset: u32,
    pub instruction: String,
    /// The engine's annotation, such as `barrier` or `poll, a fault resumes at 0x5c`.
    pub comment: String,
}

pub fn parse_hex(word: &str) -> Option<u64> {
    u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()
}

impl Line {
    /// Returns the offset at which execution continues after a taken jump, or after a poll that faults. A poll
    /// is a load that faults when a stop is requested, and the signal handler resumes at its slow path.
    pub fn get_branch_target(&self) -> Option<u32> {
        let text = if self.instruction.starts_with('j') {
            &self.instruction
        } else {
            self.comment.split_once("resumes at")?.1
        };
        let is_number = |word: &&str| word.starts_with(|character: char| character.is_ascii_digit());
        let number = text.split([' ', ',']).find(is_number)?;
        match parse_hex(number) {
            Some(offset) => Some(offset as u32),
            None => number.parse().ok(),
        }
    }
}

impl std::fmt::Debug for Line {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:x} {} ; {}", self.offset, self.instruction, self.comment)
    }
}

impl Listing {
    pub fn from_module(module: &Module) -> Self {
        let (function_index, _) = module.functions().last().unwrap();
        let is_hot = true;
        let listing = module.listing(function_index, is_hot).unwrap();
        let parse_line = |line: &str| {
            let (code, comment) = line.split_once(';').unwrap_or((line, ""));
            let (offset, instruction) = code.trim().split_once("  ")?;
            let offset = u32::from_str_radix(offset, 16).unwrap();
            Some(Line { offset, instruction: instruction.to_owned(), comment: comment.trim().to_owned() })
        };
        Self(listing.machine_code.lines().filter_map(parse_line).collect())
    }

    /// Returns the instructions before the first `ret`.
    pub fn into_hot_path(self) -> Self {
        Self(self.0.into_iter().take_while(|line| !line.instruction.starts_with("ret")).collect())
    }

    /// Returns the instructions of the shortest loop that contains no other backward jump. That excludes a cold
    /// path's jump back into a loop.
    pub fn get_inner_loop(&self) -> Self {
        let get_backward_target =
            |line: &Line| line.get_branch_target().filter(|&target| target <= line.offset);
        let find_loop = |(end, line): (usize, &Line)| {
            let target = get_backward_target(line)?;
            let start = self.0.iter().position(|line| line.offset == target)?;
            let is_innermost = self.0[start..end].iter().all(|line| get_backward_target(line).is_none());
            is_innermost.then(|| Self(self.0[start..=end].to_vec()))
        };
        let hot_lines = self.0.iter().take_while(|line| !line.instruction.starts_with("ret"));
        let shortest_loop = hot_lines.enumerate().filter_map(find_loop).min_by_key(|lines| lines.0.len());
        shortest_loop.unwrap_or_else(|| panic!("there should be a loop: {self:#?}"))
    }

    /// Counts the instructions that begin with `prefix` and contain `substring`.
    pub fn count_instructions(&self, prefix: &str, substring: &str) -> usize {
        self.0
            .iter()
            .filter(|line| line.instruction.starts_with(prefix) && line.instruction.contains(substring))
            .count()
    }

    /// Counts the instructions whose comment contains `substring`.
    pub fn count_comments(&self, substring: &str) -> usize {
        self.0.iter().filter(|line| line.comment.contains(substring)).count()
    }
}
