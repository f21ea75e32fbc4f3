//! What the fuzz targets do with an input, and the inputs that they start from.
//!
//! [`commands`], [`replies`], [`rdma`], [`auth`] and [`store`] each have a `run` that plays one
//! input against the real code in the simulator's world, and panics if anything is amiss. The
//! programs in `targets/` hand them to libFuzzer.

pub mod auth;
pub mod commands;
mod line;
mod pipe;
pub mod rdma;
pub mod replies;
mod script;
#[cfg(test)]
mod slow_drives;
mod stage;
pub mod store;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs, io};

pub use self::script::mutate;

/// Puts `seeds` into the folder that `FUZZ_CORPUS` names, before libFuzzer reads that. Log lines
/// are made too, since they quote the input, but are shown only with `FUZZ_LOG`.
pub fn start(seeds: Vec<Vec<u8>>) {
    let log = tracing_subscriber::fmt().without_time();
    match env::var_os("FUZZ_LOG") {
        Some(_) => log.with_writer(io::stderr).init(),
        None => log.with_writer(io::sink).init(),
    }
    let Some(corpus) = env::var_os("FUZZ_CORPUS") else { return };
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).unwrap();
    }
}

/// A folder of this process's own, which the first call makes the working directory.
pub fn scratch() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = tempfile::tempdir().unwrap().keep();
        env::set_current_dir(&folder).unwrap();
        folder
    });
    &FOLDER
}

/// The fuzz target of a module whose inputs are lists of steps.
#[macro_export]
macro_rules! scripted_target {
    ($module:ident) => {
        use $crate::$module::{run, seeds};

        static SEEDS: std::sync::LazyLock<Vec<Vec<u8>>> = std::sync::LazyLock::new(seeds);

        libfuzzer_sys::fuzz_target!(init: $crate::start(seeds()), |input: &[u8]| {
            run(input);
        });

        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, chance: u32| {
            $crate::mutate(&mut data[..most.max(size)], size, chance, &SEEDS, |part| {
                libfuzzer_sys::fuzzer_mutate(part, part.len(), part.len());
            })
        });
    };
}
