//! The imports with which a program controls the collector.

use stillpoint::wasi::Wasi;
use stillpoint::{Caller, Engine, ExternType, Linker, Module, Result};

const IMPORT_MODULE: &str = "stillpoint";

/// Takes one step of the old generation's concurrent work. If a marking cycle has none left, the step is its remark.
/// Returns whether there was anything to do.
fn run_mark_step(engine: &Engine) -> Result<bool> {
    if engine.mark_one_step() {
        return Ok(true);
    }
    let needs_remark = engine.is_marking();
    if needs_remark {
        engine.collect_young()?;
    }
    Ok(needs_remark)
}

/// `module` may import `mark_step` with or without its result.
pub fn define_collector_imports(linker: &mut Linker<Wasi>, module: &Module) {
    linker.func_wrap(IMPORT_MODULE, "collect", |caller: Caller<Wasi>| caller.collect());
    linker.func_wrap(IMPORT_MODULE, "collect_young", |caller: Caller<Wasi>| caller.engine().collect_young());
    linker.func_wrap(IMPORT_MODULE, "begin_marking", |caller: Caller<Wasi>| {
        caller.engine().begin_stepped_marking()
    });
    let omits_result = module.imports().any(|import| {
        (import.module.as_str(), import.name.as_str()) == (IMPORT_MODULE, "mark_step")
            && matches!(&import.ty, ExternType::Func(ty) if ty.results.is_empty())
    });
    if omits_result {
        linker.func_wrap(IMPORT_MODULE, "mark_step", |caller: Caller<Wasi>| {
            run_mark_step(caller.engine()).map(drop)
        });
    } else {
        linker.func_wrap(IMPORT_MODULE, "mark_step", |caller: Caller<Wasi>| {
            run_mark_step(caller.engine()).map(i32::from)
        });
    }
}
