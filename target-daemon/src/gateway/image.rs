//! Opening an image of the catalog, and locking it to serve it.

use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::rbd::{Client, Image, Locker, REQUIRED_SETTINGS, RbdBackend, Transaction};
use farblock_backend::{LEASE_LOST, OnDemandStore};
use farblock_fabric::Size;
use farblock_target_core::export::ReservationStore;

use super::catalog::Entry;

/// Refuses another image that has since got the entry's name.
pub fn open(client: &Arc<Client>, entry: &Entry, writable: bool) -> Result<Image> {
    let name = &entry.name.image;
    let image = client.open(&entry.name, writable).map_err(|error| {
        let advice = match error.kind() {
            ErrorKind::NotFound => ". If it was renamed or is in the trash, bring it back",
            _ => "",
        };
        let context = format!("cannot open the image {name}{advice}");
        anyhow::Error::from(error).context(context)
    })?;
    let id = image.id()?;
    ensure!(
        entry.image_id.as_ref().is_none_or(|it| *it == id),
        "another image now has the name {name}"
    );
    Ok(image)
}

/// Refuses an image on which a gateway could not keep its promises.
pub fn check_fit(image: &Image, name: &str) -> Result<()> {
    ensure!(
        image.has_exclusive_lock()?,
        "the image {name} has no exclusive lock. Run `rbd feature enable` with exclusive-lock"
    );
    for (setting, value) in image.settings()? {
        ensure!(
            REQUIRED_SETTINGS.iter().all(|it| it.0 != setting || it.1 == value),
            "the image {name} or its pool sets {setting} to {value}. Remove that with `rbd config`"
        );
    }
    Ok(())
}

/// Opens an image to serve it, and takes its lock unless it is a snapshot. Only the lock of a
/// blocklisted client is broken, and only one of the `former_clients` is blocklisted for that.
pub(super) fn lock(
    client: &Arc<Client>,
    entry: &Entry,
    former_clients: &[String],
) -> Result<Image> {
    let (name, is_snapshot) = (&entry.name.image, entry.record.is_snapshot());
    let image = open(client, entry, !is_snapshot)?;
    let (bytes, needed) = (image.bytes()?, entry.record.size_bytes);
    ensure!(bytes >= needed, "the image {name} holds only {} of its {}", Size(bytes), Size(needed));
    if is_snapshot {
        return Ok(image);
    }
    check_fit(&image, name)?;
    if let Some(Locker { address, is_managed }) = image.locker()? {
        if is_managed && former_clients.contains(&address) {
            client.blocklist(&address)?;
        } else if !is_managed || !client.is_blocklisted(&address)? {
            bail!(locked_by(name, &address));
        }
        client.catch_up()?;
        image.break_lock(&address).with_context(|| format!("cannot break the lock on {name}"))?;
    }
    image.lock().with_context(|| format!("cannot lock the image {name}"))?;
    Ok(image)
}

/// The store is an object with a key for each slot. It is written by the client of the image's
/// `backend`, so the same blocklisting fences it, and the image stays open while a write runs.
pub fn reservations(
    client: &Arc<Client>,
    entry: &Entry,
    backend: Option<RbdBackend>,
) -> Result<ReservationStore> {
    let (object, uuid) = (entry.reservations_object(), entry.record.uuid);
    let slots = client.read_prefix(&object, "")?;
    let mut contents = ReservationStore::blank(uuid);
    // A blank slot must not stand in for the only other one, if that is damaged.
    if !slots.is_empty() {
        contents.fill(0);
    }
    for (offset, bytes) in slots {
        let rest = offset.parse().ok().and_then(|offset: usize| contents.get_mut(offset..));
        rest.into_iter().flatten().zip(bytes).for_each(|(to, from)| *to = from);
    }

    let advice = format!(
        "cannot use its reservations in the object {object}. To start with none, stop every host \
         that they keep out, and remove that with `rados rm`"
    );
    let client = client.clone();
    let write = move |bytes: &[u8], offset: u64| {
        let new = [(offset.to_string(), bytes.to_vec())].into();
        match client.commit(&object, &Transaction { new, ..Transaction::default() }) {
            Err(error) if Client::is_fenced_by(&error) => {
                backend.iter().for_each(RbdBackend::give_up);
                Err(LEASE_LOST.into())
            }
            written => written.map(drop),
        }
    };
    let store = Arc::new(OnDemandStore::new(ReservationStore::BYTES as u64, write));
    ReservationStore::open(store, &contents, uuid).context(advice)
}

pub fn locked_by(name: &str, address: &str) -> String {
    format!(
        "the image {name} is locked by the client {address}. Stop that, or if it is dead, use `rbd lock rm`"
    )
}
