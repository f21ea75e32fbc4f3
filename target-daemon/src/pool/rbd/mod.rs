//! A pool of RBD images in Ceph, which several gateways share.
//!
//! A volume is the image `NAME.UUID`, unless it was adopted. A snapshot is the snapshot
//! `SNAPSHOT.UUID` of the image that its volume had at the time. Each has an [`Entry`] in the
//! catalog from before its bytes exist until after they are gone, so a crash leaves no orphan.

mod contents;
mod hosts;
mod sweep;

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::rbd::{Image, ImageName, Login, Omap};
use farblock_target_api::ErrorCode::{AlreadyExists, DriveInUse, NotFound};
use farblock_target_core::cluster::{GroupId, MAX_GROUPS};
use serde_json::Value;
use uuid::Uuid;

pub use self::hosts::{Given, Tables};
use super::{Changes, ImageFile, Opened, Pool, Record, Space};
use crate::gateway::catalog::{Catalog, Entry, Stage};
use crate::gateway::store::Store;
use crate::gateway::{Gateway, image};
use crate::sys::durable;

/// A read of a clone may go through each of its parents, so a deeper one gets its own blocks.
const MAX_DEPTH: u32 = 8;

pub struct RbdPool {
    pub gateway: Arc<Gateway>,
}

pub fn inspect(login: &Login) -> Result<()> {
    Store::connect(login)?.read_board().map(drop)
}

/// Its images come later, from its follower.
pub fn open(name: &str, login: &Login, lease: Duration, marker: &Path) -> Result<Opened> {
    let store = Store::connect(login)?;
    if !marker.try_exists()? {
        let id = format!("{}\n", Uuid::new_v4());
        let remember = durable::create_folder(marker.parent().unwrap_or(marker));
        let remember = remember.and_then(|()| durable::write(marker, id.as_bytes()));
        remember.with_context(|| format!("cannot create {}", marker.display()))?;
    }
    let id = fs::read_to_string(marker)?.trim().parse();
    let id = id.with_context(|| format!("{} is damaged. Delete it", marker.display()))?;
    let pool = RbdPool { gateway: Gateway::join(store, (id, name), lease)? };
    Ok(Opened { pool: Box::new(pool), records: Vec::new(), damage: Vec::new() })
}

impl Drop for RbdPool {
    fn drop(&mut self) {
        self.gateway.leave(false);
    }
}

impl RbdPool {
    fn entry(&self, image: &Record) -> Result<Arc<Entry>> {
        self.gateway.store.read_all()?.1.entry(image).cloned()
    }

    fn open_entry(&self, entry: &Entry, writable: bool) -> Result<Image> {
        image::open(&self.gateway.store.client(), entry, writable)
    }

    /// Opens the whole image that an entry is, or is a snapshot of.
    fn open_head(&self, entry: &Entry) -> Result<Image> {
        let name = ImageName::head(&entry.name.image);
        self.open_entry(&Entry { name, ..entry.clone() }, true)
    }

    /// This needs no lock, so an import does not hold up other changes.
    fn add_draft(&self, record: &Record, name: ImageName, depth: u32) -> Result<Entry> {
        let incarnation = self.gateway.incarnation()?;
        let (record, stage) = (record.clone(), Stage::Draft(incarnation.instance));
        let entry = Entry { record, stage, name, image_id: None, depth, group: 1, clearings: 0 };
        self.gateway.store.update(|_, _| Ok([entry.stored()].into()))?;
        Ok(entry)
    }

    /// Makes drafts exist at one instant, each in place of any image that it replaces.
    pub fn commit(&self, drafts: &[&Record]) -> Result<()> {
        let mut entries = Vec::new();
        for &record in drafts {
            let entry = self.entry(record)?;
            let image_id = Some(self.open_entry(&entry, false)?.id()?);
            entries.push(Entry { record: record.clone(), image_id, ..Entry::clone(&entry) });
        }
        self.make_live(&entries)
    }

    fn make_live(&self, entries: &[Entry]) -> Result<()> {
        let committed = self.gateway.change(|map, catalog| {
            let (mut keys, spare) = (Omap::new(), emptiest_group(catalog));
            for entry @ Entry { record, .. } in entries {
                let is_intact = match entry.stage {
                    Stage::Draft(instance) => {
                        catalog.entry(record)?.stage == entry.stage
                            && map.incarnations().any(|(incarnation, _)| incarnation.instance == instance)
                    }
                    stage => stage == Stage::Live,
                };
                ensure!(
                    is_intact,
                    "this gateway was expelled while it made {}. Try again",
                    record.name
                );
                let is_taken = |it: &Arc<Entry>| it.record.name == record.name && Some(it.record.uuid) != record.replaced;
                ensure!(!catalog.live().any(is_taken), AlreadyExists.with(format!("the pool has {} already", record.name)));
                ensure!(!catalog.has_damaged_image(), "an image's entry cannot be read, and may have this name. See `farblockd pool list`");
                let volume = catalog.live().find(|it| it.record.name == record.name.volume());
                let group = volume.map_or(spare, |it| it.group);
                let replaced = volume.filter(|it| Some(it.record.uuid) == record.replaced);
                keys.extend(
                    replaced.map(|it| Entry { stage: Stage::Deleted, ..Entry::clone(it) }.stored()),
                );
                keys.extend([Entry { stage: Stage::Live, group, ..entry.clone() }.stored()]);
                map.groups.entry(group).or_default();
            }
            Ok(keys)
        });
        committed.map(drop)
    }

    /// The size of an image that can be adopted.
    pub fn examine(&self, name: &str) -> Result<u64> {
        Ok(self.open_foreign(name)?.bytes()?)
    }

    /// Makes an image that another program has made the volume of `record`, and leaves it as it is.
    pub fn adopt(&self, record: &Record, name: &str) -> Result<()> {
        let image_id = Some(self.open_foreign(name)?.id()?);
        let (record, name) = (record.clone(), ImageName::head(name));
        let entry =
            Entry { record, stage: Stage::Live, name, image_id, depth: 0, group: 1, clearings: 0 };
        self.make_live(&[entry])
    }

    fn open_foreign(&self, name: &str) -> Result<Image> {
        let (store, pool) = (&self.gateway.store, &self.gateway.store.login.pool);
        let image = match store.client().open(&ImageName::head(name), false) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!(NotFound.with(format!("there is no image {name}. See `rbd ls {pool}`")))
            }
            image => image.with_context(|| format!("cannot open the image {name}"))?,
        };
        let (id, catalog) = (Some(image.id()?), store.read_all()?.1);
        let is_same =
            |it: &&Arc<Entry>| it.image_id == id || it.image_id.is_none() && it.name.image == name;
        let own = catalog.images.values().filter(is_same).min_by_key(|it| it.stage != Stage::Live);
        if let Some(own) = own {
            let owner = if own.stage == Stage::Live { "" } else { "the deleted volume " };
            let volume = own.record.name.volume();
            bail!(
                AlreadyExists.with(format!("the image {name} belongs to {owner}{volume} already"))
            );
        } else if let Some(locker) = image.locker()? {
            bail!(DriveInUse.with(image::locked_by(name, &locker.address)));
        } else if let Some(watcher) = image.watcher()? {
            bail!(
                DriveInUse.with(format!(
                    "the client {watcher} has the image {name} open. Stop that first"
                ))
            );
        }
        ensure!(
            image.can_be_cloned()?,
            "the image {name} lacks the feature layering, so it could not be rolled back. Adopt a \
             copy that `rbd cp --image-feature layering,exclusive-lock` has made"
        );
        ensure!(image.bytes()? > 0, "the image {name} is empty");
        image.read(&mut [0], 0).with_context(|| {
            format!("cannot read the image {name}. Give ceph_user 'profile rbd' for the pool of its data")
        })?;
        image::check_fit(&image, name).map(|()| image)
    }

    /// Changes the entry of an image that is live.
    fn edit(&self, image: &Record, edit: impl Fn(&mut Entry)) -> Result<()> {
        let edited = self.gateway.change(|_, catalog| {
            let mut entry = Entry::clone(catalog.entry(image)?);
            ensure!(entry.stage == Stage::Live, "{} has been deleted", image.name);
            edit(&mut entry);
            Ok([entry.stored()].into())
        });
        edited.map(drop)
    }

    /// A host that is connected to an image at any gateway, and whether the image is reserved.
    pub fn usage(&self, image: &Record) -> Result<(Option<String>, bool)> {
        let store = image::reservations(&self.gateway.store.client(), &*self.entry(image)?, None);
        Ok((self.gateway.user(image.uuid)?, !store.is_ok_and(|it| !it.is_reserved())))
    }

    /// Gives an image a new store, which the gateway that serves it opens empty.
    pub fn clear_reservations(&self, image: &Record) -> Result<()> {
        let (old, client) = (self.entry(image)?.reservations_object(), self.gateway.store.client());
        if !client.read_prefix(&old, "")?.is_empty() {
            self.edit(image, |entry| entry.clearings += 1)?;
            self.gateway.settle()?;
            _ = client.remove_object(&old);
        }
        Ok(())
    }
}

fn emptiest_group(catalog: &Catalog) -> GroupId {
    let mut volumes = [0; MAX_GROUPS as usize + 1];
    catalog
        .live()
        .filter(|it| !it.record.is_snapshot())
        .for_each(|it| volumes[it.group as usize] += 1);
    (1..=MAX_GROUPS).min_by_key(|&group| volumes[group as usize]).unwrap_or(1)
}

fn own_image(record: &Record) -> ImageName {
    ImageName::head(&format!("{}.{}", record.name, record.uuid.simple()))
}

impl Pool for RbdPool {
    #[expect(clippy::misnamed_getters, reason = "the gateway has an ID of its own")]
    fn id(&self) -> Uuid {
        self.gateway.pool_id
    }

    fn shared(&self) -> Option<&RbdPool> {
        Some(self)
    }

    fn takes_snapshots(&self) -> bool {
        true
    }

    /// As `rbd` takes it.
    fn path(&self, image: &Record) -> PathBuf {
        let (store, catalog) = (&self.gateway.store, self.gateway.store.catalog());
        let name = catalog.entry(image).map_or_else(|_| own_image(image), |it| it.name.clone());
        let snapshot = name.snapshot.map(|it| format!("@{it}")).unwrap_or_default();
        format!("{}/{}{snapshot}", store.login.pool, name.image).into()
    }

    fn open_image(&self, image: &Record, writable: bool) -> Result<Box<dyn ImageFile>> {
        Ok(Box::new(self.contents(image, writable)?))
    }

    fn block_size(&self, _: &Record, asked: Option<u32>) -> Result<u32> {
        Ok(asked.unwrap_or(512))
    }

    fn create(&self, draft: &Record) -> Result<()> {
        let entry = self.add_draft(draft, own_image(draft), 0)?;
        Ok(self.gateway.store.client().create_image(&entry.name.image, draft.size_bytes)?)
    }

    /// librbd has the gateway that serves a volume take its snapshot.
    fn copy(&self, from: &Record, draft: &Record) -> Result<()> {
        let from = self.entry(from)?;
        if let Some(short) = draft.name.snapshot() {
            let snapshot = format!("{short}.{}", draft.uuid.simple());
            let name = ImageName { snapshot: Some(snapshot.clone()), ..from.name.clone() };
            self.add_draft(draft, name, from.depth)?;
            return Ok(self.open_head(&from)?.take_snapshot(&snapshot)?);
        }
        self.open_entry(&from, false)?;
        let entry = self.add_draft(draft, own_image(draft), (from.depth + 1) % (MAX_DEPTH + 1))?;
        self.gateway.store.client().clone_image(&from.name, &entry.name.image)?;
        if entry.depth == 0 {
            self.open_head(&entry)?.flatten()?;
        }
        Ok(())
    }

    /// Only a draft shrinks.
    fn resize(&self, image: &Record, bytes: u64) -> Result<()> {
        let entry = self.entry(image)?;
        let (image, may_shrink) = (self.open_head(&entry)?, entry.stage != Stage::Live);
        if may_shrink || image.bytes()? < bytes {
            image.resize(bytes, may_shrink)?;
        }
        Ok(())
    }

    fn save(&self, image: &Record) -> Result<()> {
        self.edit(image, |entry| entry.record.clone_from(image))
    }

    fn delete(&self, image: &Record) -> Result<()> {
        self.edit(image, |entry| entry.stage = Stage::Deleted)
    }

    /// A commit that has failed may yet have made a draft live, and then it stays.
    fn delete_unused(&self, image: &Record) -> Result<()> {
        let deleted = self.gateway.store.update(|_, catalog| {
            let draft = catalog.entry(image).ok().filter(|it| matches!(it.stage, Stage::Draft(_)));
            Ok(Omap::from_iter(
                draft.map(|it| Entry { stage: Stage::Deleted, ..Entry::clone(it) }.stored()),
            ))
        });
        deleted.map(drop)
    }

    fn changes(&self, base: Option<&Record>, image: &Record) -> Result<Changes> {
        self.compare(base, image)
    }

    /// Ceph's figures come from its manager, and are 0 without one.
    fn space(&self) -> Result<Space> {
        let store = &self.gateway.store;
        let report = store.client().ask_monitors(r#"{"prefix": "df", "format": "json"}"#);
        let report: Value =
            serde_json::from_slice(&report.context("cannot ask Ceph for its space")?)?;
        let own = report["pools"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|it| it["name"] == store.login.pool);
        let [used_bytes, free_bytes] = ["stored", "max_avail"]
            .map(|key| own.and_then(|it| it["stats"][key].as_u64()).unwrap_or(0));
        Ok(Space {
            size_bytes: used_bytes.saturating_add(free_bytes),
            used_bytes,
            ..Space::default()
        })
    }

    fn used_bytes(&self, _: &Record, _: &File) -> Option<u64> {
        None
    }
}
