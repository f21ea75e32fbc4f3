//! Writing back the pages of a shared mapping, without undoing what another host has written there.

use std::ops::Range;

use farblock_core::{Error, Namespace};
use futures_util::future::join_all;

/// How often another host may get in between before a writeback fails.
const MAX_TRIES: usize = 1000;

/// Writes the bytes in which `after` differs from `before`. Both are whole blocks.
pub async fn write_changes(
    disk: &Namespace,
    offset: u64,
    before: &[u8],
    after: &[u8],
) -> Result<(), Error> {
    let step = disk.info()?.max_compare_and_write_bytes as usize;
    if step == 0 {
        return write_runs(disk, offset, before, after).await;
    }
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
