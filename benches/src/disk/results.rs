//! Protects other files from a run's results and logs.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::local::{Local, identity};
use super::{Task, signatures};
use crate::cli::Arguments;

/// Each with whether it is added to, and not replaced.
pub fn log_files(tasks: &[Task]) -> BTreeMap<PathBuf, bool> {
    let files = tasks.iter().enumerate().flat_map(|(index, Task { job, .. })| {
        job.logs.files(&job.name, index).into_iter().map(|(_, path)| (path, job.logs.is_shared))
    });
    files.collect()
}

/// Fails if `--output`, `--report` or a log would overwrite anything but earlier results.
pub fn check_result_files(tasks: &[Task], arguments: &Arguments) -> Result<()> {
    let disks = tasks.iter().flat_map(|task| &task.disks).filter_map(|it| it.local());
    let measured = HashSet::<_>::from_iter(disks.map(|disk| identity(&disk.path)));
    let inputs = arguments.jobs.files.iter().chain(&arguments.compare);
    let (mut taken, logs) =
        (HashSet::<_>::from_iter(inputs.map(|it| identity(it))), log_files(tasks));
    for path in arguments.output.iter().chain(&arguments.report).chain(logs.keys()) {
        let (shown, remedy) = (path.display(), "Put the results in another file");
        let kind = fs::metadata(path).map(|it| it.file_type()).ok();
        if kind.is_some_and(|kind| !kind.is_file() && !kind.is_block_device()) {
            continue;
        }
        let own = identity(path);
        ensure!(!measured.contains(&own), "{shown} is what a job measures. {remedy}");
        ensure!(
            arguments.key_files().all(|it| identity(it.0) != own),
            "{shown} holds a key. {remedy}"
        );
        ensure!(taken.insert(own), "{shown} is a job file, or has other results. {remedy}");
        let about = || format!("cannot put the results in {shown}");
        let local = Local::open(path, true).with_context(about)?;
        ensure!(!local.is_device, "{shown} is a block device. {remedy}");
        let known = signatures::recognise(local.bytes, |offset, bytes| local.read(offset, bytes));
        if let Some(found) = known.with_context(about)? {
            bail!("{shown} holds {found}. {remedy}");
        }
        let head = local.read(0, local.bytes.min(1 << 20) as usize).with_context(about)?;
        let is_earlier = if logs.contains_key(path) { is_log(&head) } else { are_results(&head) };
        ensure!(
            arguments.destroy_data || head.is_empty() || is_earlier,
            "{shown} holds something other than the benchmark's results. {remedy}, or delete it"
        );
    }
    Ok(())
}

/// Results are text, and in every format they give the program's name and version.
fn are_results(head: &[u8]) -> bool {
    let text = String::from_utf8_lossy(head);
    let mut after_name = text.split("farblock-bench-").skip(1);
    !head.contains(&0) && after_name.any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

fn is_log(head: &[u8]) -> bool {
    head.iter().all(|byte| b"0123456789, \n".contains(byte))
}
