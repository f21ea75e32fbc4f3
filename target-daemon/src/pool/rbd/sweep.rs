//! Removing the bytes of deleted images, and of the drafts of gateways that have gone down.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use anyhow::{Context, Result};
use farblock_backend::Errno;
use farblock_backend::rbd::ImageName;
use farblock_target_core::cluster::Map;

use super::RbdPool;
use crate::gateway::catalog::{Entry, Stage};

fn is_garbage(entry: &Entry, map: &Map) -> bool {
    match entry.stage {
        Stage::Draft(instance) => {
            map.incarnations().all(|(incarnation, _)| incarnation.instance != instance)
        }
        stage => stage == Stage::Deleted,
    }
}

impl RbdPool {
    /// This can take minutes, and needs no lock, since garbage is never live again. Only the first
    /// gateway that is up does it. After a failure it still does the others.
    pub fn sweep(&self) -> Result<()> {
        let (board, known) = (self.gateway.board(), self.gateway.store.catalog());
        let is_first =
            board.map.incarnations().next().is_some_and(|(_, it)| it.id == self.gateway.id);
        if !is_first || !known.images.values().any(|it| is_garbage(it, &board.map)) {
            return Ok(());
        }
        let (read, catalog) = self.gateway.store.read_all()?;
        // What goes now may have been all that kept an emptied image, and that in turn its parent.
        let in_use = HashSet::<_>::from_iter(catalog.live().map(|it| &it.name.image));
        let may_go = |it: &&Arc<Entry>| {
            is_garbage(it, &read.board.map)
                || it.stage == Stage::Emptied && !in_use.contains(&it.name.image)
        };
        let mut garbage = Vec::from_iter(catalog.images.values().filter(may_go));
        garbage.sort_by_key(|it| (it.name.snapshot.is_none(), Reverse(it.depth)));
        self.gateway.settle()?;
        let outcomes = garbage.into_iter().map(|entry| {
            self.remove(entry)
                .with_context(|| format!("cannot remove {} from Ceph yet", entry.record.name))
        });
        outcomes.fold(Ok(()), Result::and)
    }

    fn remove(&self, entry: &Entry) -> Result<()> {
        let client = self.gateway.store.client();
        unless_gone(client.remove_object(&entry.reservations_object()))?;
        let head = unless_gone(client.open(&ImageName::head(&entry.name.image), true))?;
        let id = head.as_ref().map(|it| it.id()).transpose()?;
        let is_other_image =
            id.zip(entry.image_id.as_ref()).is_some_and(|(found, own)| found != *own);

        let mut kept = Vec::new();
        match (&entry.name.snapshot, head) {
            _ if is_other_image => {}
            (Some(snapshot), Some(head)) => _ = unless_gone(head.remove_snapshot(snapshot))?,
            (Some(_), None) => {}
            // A removal that was interrupted leaves an image that cannot be opened.
            (None, head) => {
                drop(head);
                match client.remove_image(&entry.name.image) {
                    Err(error) if !has_dependants(&error) => _ = unless_gone::<()>(Err(error))?,
                    Err(_) if entry.stage == Stage::Emptied => return Ok(()),
                    Err(_) => {
                        self.open_head(entry)?.resize(0, true)?;
                        kept = Entry { stage: Stage::Emptied, ..entry.clone() }.stored().1;
                    }
                    Ok(()) => {}
                }
            }
        }
        let key = Entry::key(entry.record.uuid);
        self.gateway.store.update(|_, _| Ok([(key.clone(), kept.clone())].into())).map(drop)
    }
}

/// Whether an image was not removed because it has snapshots, or deleted ones that have clones.
fn has_dependants(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOTEMPTY | Errno::CHILD))
}

fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
