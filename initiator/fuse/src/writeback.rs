//! Writing back the pages of a shared mapping, without undoing what another host has written there.

use std::ops::Range;

use farblock_core::{Error, Namespace, frontend};
use futures_util::future::join_all;

/// How often another host may get in between before a writeback fails.
const MAX_TRIES: usize = 1000;

/// The kernel lets all of a mount's files have shared mappings, or none. So a file that has appeared
/// since the mount was made may not be able to write one back.
pub fn check_writable(disk: &Namespace) -> Result<(), Error> {
    let text = "the target has no compare-and-write, so a mapping of this file cannot be written. \
                Open it for reading only, or mount with --claim or --only-writer";
    frontend::can_write_any_bytes(disk)?.then_some(()).ok_or(Error::Unsupported(text.into()))
}

/// Writes the bytes in which `after` differs from `before`.
pub async fn write_changes(
    disk: &Namespace,
    offset: u64,
    before: &[u8],
    after: &[u8],
) -> Result<(), Error> {
    check_writable(disk)?;
    let info = disk.info()?;
    let (step, block) = (info.max_compare_and_write_bytes as usize, info.block_size as usize);
    if step == 0 {
        return write_runs(disk, offset, before, after).await;
    }
    // A block can be larger than a page. The rest of it counts as unchanged.
    let lead = (offset % block as u64) as usize;
    let whole_blocks = |pages: &[u8]| {
        let mut blocks = vec![0; (lead + pages.len()).next_multiple_of(block)];
        blocks[lead..][..pages.len()].copy_from_slice(pages);
        blocks
    };
    let (offset, before, after) = (offset - lead as u64, whole_blocks(before), whole_blocks(after));
    let parts = (offset..).step_by(step).zip(before.chunks(step).zip(after.chunks(step)));
    let changed = parts.filter(|(_, (before, after))| before != after);
    let merges = changed.map(|(offset, (before, after))| merge(disk, offset, before, after));
    join_all(merges).await.into_iter().collect()
}

async fn merge(disk: &Namespace, offset: u64, before: &[u8], after: &[u8]) -> Result<(), Error> {
    let mut outcome = disk.compare_and_write(offset, before, after).await;
    for _ in 1..MAX_TRIES {
        if !matches!(outcome, Err(Error::Miscompare | Error::OutcomeUnknown)) {
            break;
        }
        let current = disk.read_at(offset, after.len()).await?;
        outcome = disk.compare_and_write(offset, &current, &merged(&current, before, after)).await;
    }
    outcome
}

/// `current`, with the changes from `before` to `after`.
fn merged(current: &[u8], before: &[u8], after: &[u8]) -> Vec<u8> {
    let bytes = current.iter().zip(before).zip(after);
    bytes
        .map(|((&current, &before), &after)| if before == after { current } else { after })
        .collect()
}

/// For a target without compare-and-write, where no other host may write. Changes that are less than
/// a block apart are written as one.
async fn write_runs(
    disk: &Namespace,
    offset: u64,
    before: &[u8],
    after: &[u8],
) -> Result<(), Error> {
    let mut runs = Vec::<Range<usize>>::new();
    let block = disk.info()?.block_size as usize;
    for at in (0..after.len()).filter(|&at| before[at] != after[at]) {
        match runs.last_mut() {
            Some(run) if at - run.end < block => run.end = at + 1,
            _ => runs.push(at..at + 1),
        }
    }
    let write = |run: Range<usize>| disk.write_at(offset + run.start as u64, after[run].to_vec());
    join_all(runs.into_iter().map(write)).await.into_iter().collect()
}
