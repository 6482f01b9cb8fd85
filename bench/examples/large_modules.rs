//! Shows how the time and the peak memory of a whole process grow with the size of a module.
//!
//!     cargo run --release -p stillpoint-bench --example large_modules -- STILLPOINT [SHAPE [DIRECTORY]]
//!
//! STILLPOINT is the path of the `stillpoint` binary. A *shape* is here a generator of modules that are large
//! in one dimension. Only shapes whose name contains SHAPE are run. The modules are saved in DIRECTORY, if
//! given.

#[path = "large_modules/shapes.rs"]
mod shapes;

use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use wait4::Wait4;

/// The option and its value for each column of the table.
const CONFIGURATIONS: [[&str; 2]; 3] =
    [["--gc", "precise"], ["--gc", "conservative"], ["--tier", "optimized"]];

/// The internal option that makes this program generate one module. A child inherits its parent's peak RSS,
/// so the modules are generated in a separate process.
const WRITE_FLAG: &str = "--write";

/// Writes a module to `path`, and prints its expected checksum.
fn write_module(shape_name: &str, count: u32, path: &str) -> Result<()> {
    let shape = shapes::SHAPES
        .iter()
        .find(|shape| shape.name == shape_name)
        .with_context(|| format!("there is no shape `{shape_name}`"))?;
    let module = (shape.generate)(count);
    std::fs::write(path, wat::parse_str(&module.text)?)?;
    print!("{}", module.expected_checksum);
    Ok(())
}

/// Runs [`write_module`] in a child process, and returns the expected checksum.
fn write_module_in_child(shape_name: &str, count: u32, path: &Path) -> Result<i32> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command.args([WRITE_FLAG, shape_name, &count.to_string()]).arg(path).output()?;
    String::from_utf8(output.stdout)?.parse().with_context(|| format!("cannot write {}", path.display()))
}

/// Runs a module once and verifies its checksum. Returns the time and the peak RSS as a table cell.
fn measure_run(
    executable: &str,
    options: [&str; 2],
    module_path: &Path,
    expected_checksum: i32,
) -> Result<String> {
    let mut command = Command::new(executable);
    command.arg("run").args(options).args(["--invoke", "main"]).arg(module_path).stdout(Stdio::piped());
    let start_time = Instant::now();
    let mut child = command.spawn().with_context(|| format!("cannot run {executable}"))?;
    let output = std::io::read_to_string(child.stdout.take().expect("standard output is piped"))?;
    let usage = child.wait4()?.rusage;
    let elapsed = start_time.elapsed();
    ensure!(
        output.trim() == expected_checksum.to_string(),
        "{command:?} printed {output:?}, not {expected_checksum}"
    );
    Ok(format!("{} ms, {} MB", elapsed.as_millis(), usage.maxrss >> 20))
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [flag, shape_name, count, path] = &arguments[..]
        && flag == WRITE_FLAG
    {
        return write_module(shape_name, count.parse()?, path);
    }
    let mut arguments = arguments.into_iter();
    let executable = arguments.next().context("the first argument must be the path of `stillpoint`")?;
    let shape_filter = arguments.next().unwrap_or_default();
    let temporary_directory = tempfile::tempdir()?;
    let output_directory =
        arguments.next().map_or_else(|| temporary_directory.path().to_owned(), PathBuf::from);

    let headings = CONFIGURATIONS.map(|[_, value]| format!("{value:>20}")).concat();
    println!("{:18}{:>7}{:>7}{headings}", "shape", "count", "KB");
    for shape in shapes::SHAPES.iter().filter(|shape| shape.name.contains(&shape_filter)) {
        for count in [shape.full_count / 4, shape.full_count / 2, shape.full_count] {
            let module_path = output_directory.join(format!("{}-{count}.wasm", shape.name));
            let expected_checksum = write_module_in_child(shape.name, count, &module_path)?;
            print!("{:18}{count:>7}{:>7}", shape.name, module_path.metadata()?.len() / 1000);
            for options in CONFIGURATIONS {
                print!("{:>20}", measure_run(&executable, options, &module_path, expected_checksum)?);
            }
            println!();
        }
    }
    Ok(())
}
