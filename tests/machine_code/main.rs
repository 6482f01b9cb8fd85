//! Assertions on the optimizer's machine code. `STILLPOINT_BLESS=1` rewrites the files in `golden/`.

mod code_installation;
mod gc_hazards;
mod golden;
mod listing;
mod loops;
mod optimizations;
