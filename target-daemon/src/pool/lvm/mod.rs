//! A pool that is an LVM thin pool. Each image is a thin volume named `farblock-UUID`, so no name
//! that an operator chose reaches a command line. Other volumes in the pool are left alone.

mod command;
mod reports;
mod tags;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use rustix::fs::{major, minor};
use tracing::info;
use uuid::Uuid;

use self::command::{Lvm, Row, run};
use self::tags::{DRAFT, Tags};
use super::{Changes, Damage, Opened, Pool, Record, Space};
use crate::sys::durable;

/// LVM's own folder for locks.
const LOCK_FOLDER: &str = "/run/lock/lvm";
const PREFIX: &str = "farblock-";

struct ThinPool {
    lvm: Lvm,
    group: String,
    name: String,
    id: Uuid,
    chunk_bytes: u64,
    lock: File,
    /// The tags that each image is known to have. After a failed change, LVM must be asked.
    tags: Mutex<HashMap<Uuid, Tags>>,
    /// The bytes that each active thin device had mapped, by its name in the device mapper.
    mapped: Mutex<HashMap<String, u64>>,
    /// Held while the pool's one metadata snapshot is in use.
    metadata_snapshot: Mutex<()>,
}

pub fn inspect(group: &str, pool: &str) -> Result<()> {
    describe(&Lvm::new()?, group, pool).map(drop)
}

/// LVM's report on a pool that keeps its tenants apart.
fn describe(lvm: &Lvm, group: &str, pool: &str) -> Result<Row> {
    let path = format!("{group}/{pool}");
    let fields = "segtype,zero,discards,lv_when_full,chunk_size,lv_uuid";
    let row = lvm.report(fields, &path)?.pop().context("LVM does not list it")?;
    ensure!(
        row["segtype"] == "thin-pool",
        "it is no thin pool. Make one with `lvcreate --type thin-pool`"
    );
    ensure!(
        row["zero"] == "1",
        "it does not zero new blocks, so a volume would show an earlier tenant's data. Run \
         `lvchange --zero y {path}`"
    );
    ensure!(
        row["discards"] != "ignore",
        "it ignores discards, so space would never come back. Deactivate it, and run `lvchange \
         --discards passdown {path}`"
    );
    Ok(row)
}

pub fn open(group: &str, name: &str) -> Result<Opened> {
    let lvm = Lvm::new()?;
    let row = describe(&lvm, group, name)?;
    let id = Uuid::new_v5(&Uuid::NAMESPACE_OID, row["lv_uuid"].as_bytes());
    let lock = Path::new(LOCK_FOLDER).join(format!("{PREFIX}{id}"));
    let created = durable::create_folder(LOCK_FOLDER.as_ref()).and_then(|()| File::create(&lock));
    let pool = ThinPool {
        lvm,
        group: group.to_owned(),
        name: name.to_owned(),
        id,
        chunk_bytes: row["chunk_size"].parse()?,
        lock: super::lock(created.with_context(|| format!("cannot create {}", lock.display()))?)?,
        tags: Mutex::default(),
        mapped: Mutex::default(),
        metadata_snapshot: Mutex::default(),
    };
    let path = format!("{group}/{name}");
    pool.change(&["lvchange", "--activate=y", "--ignoreactivationskip", &path])?;
    // By default a full pool holds writes for a minute, which hosts take for a dead drive.
    if row["lv_when_full"] != "error" {
        pool.change(&["lvchange", "--errorwhenfull=y", &path])?;
        info!("{path} now fails a write at once if it has no room for it");
    }
    // A daemon that was killed during an export has left one, which pins blocks.
    _ = pool.message("release_metadata_snap");
    let (records, damage) = pool.read()?;
    Ok(Opened { pool: Box::new(pool), records, damage })
}

impl ThinPool {
    /// Runs a command that changes something.
    fn change(&self, arguments: &[&str]) -> Result<()> {
        self.lvm.run(&[arguments, &["--yes"]].concat(), Some(&self.lock)).map(drop)
    }

    fn message(&self, message: &str) -> Result<()> {
        let device = self.device(&self.name) + "-tpool";
        run("dmsetup", &["message", &device, "0", message], Some(&self.lock)).map(drop)
    }

    /// The device mapper's name for a logical volume.
    fn device(&self, volume: &str) -> String {
        format!("{}-{}", self.group.replace('-', "--"), volume.replace('-', "--"))
    }

    /// An image as LVM's commands name it.
    fn volume(&self, image: &Record) -> String {
        format!("{}/{}", self.group, volume_name(image.uuid))
    }

    /// The rows of the pool's images, by UUID.
    fn list(&self) -> Result<HashMap<Uuid, Row>> {
        let rows = self.lvm.report("lv_name,pool_lv,lv_tags,thin_id", &self.group)?;
        let uuid = |row: &Row| Uuid::try_parse(row["lv_name"].strip_prefix(PREFIX)?).ok();
        let own = rows.into_iter().filter(|row| row["pool_lv"] == self.name);
        Ok(own.filter_map(|row| Some((uuid(&row)?, row))).collect())
    }

    /// Reads the records, and deletes the drafts.
    fn read(&self) -> Result<(Vec<Record>, Vec<Damage>)> {
        let (mut records, mut damage) = (Vec::new(), Vec::new());
        for (uuid, row) in self.list()? {
            let (tags, path) =
                (tags::parse(&row["lv_tags"]), format!("{}/{}", self.group, row["lv_name"]));
            if tags.iter().eq([DRAFT]) {
                info!("deleting {path}, which an interrupted change has left");
                self.change(&["lvremove", &path])?;
                continue;
            }
            let damaged = |fault| Damage { name: tags::name(&tags), uuid, fault };
            match tags::decode(&tags) {
                Ok(record) if record.uuid == uuid => records.push(record),
                Ok(_) => {
                    damage.push(damaged(format!("the tags of {path} describe another volume")))
                }
                Err(error) => {
                    damage.push(damaged(format!("cannot read the tags of {path}: {error:#}")))
                }
            }
            self.tags.lock().unwrap().insert(uuid, tags);
        }
        Ok((records, damage))
    }

    /// Only this daemon activates an image, so that nothing finds it unlocked during a boot.
    fn create_draft(&self, draft: &Record, arguments: &[&str]) -> Result<()> {
        let name = volume_name(draft.uuid);
        let own = ["lvcreate", "--name", &name, "--addtag", DRAFT, "--setactivationskip=y"];
        self.change(&[&own, arguments].concat())?;
        self.tags.lock().unwrap().insert(draft.uuid, [DRAFT.to_owned()].into());
        Ok(())
    }
}

fn volume_name(uuid: Uuid) -> String {
    format!("{PREFIX}{}", uuid.simple())
}

/// Whether a device is there and takes I/O. An LVM command that was killed can leave it suspended.
fn is_live(path: &Path) -> bool {
    let Ok(number) = fs::metadata(path).map(|metadata| metadata.rdev()) else { return false };
    let attribute = format!("/sys/dev/block/{}:{}/dm/suspended", major(number), minor(number));
    fs::read(attribute).is_ok_and(|text| text.starts_with(b"0"))
}

impl Pool for ThinPool {
    fn id(&self) -> Uuid {
        self.id
    }

    fn takes_snapshots(&self) -> bool {
        true
    }

    fn path(&self, image: &Record) -> PathBuf {
        Path::new("/dev/mapper").join(self.device(&volume_name(image.uuid)))
    }

    fn activate(&self, image: &Record) -> Result<()> {
        if is_live(&self.path(image)) {
            return Ok(());
        }
        self.change(&["lvchange", "--activate=y", "--ignoreactivationskip", &self.volume(image)])
    }

    fn create(&self, draft: &Record) -> Result<()> {
        let (size, pool) =
            (format!("{}b", draft.size_bytes), format!("{}/{}", self.group, self.name));
        self.create_draft(
            draft,
            &["--ignoreactivationskip", "--virtualsize", &size, "--thin", &pool],
        )
    }

    fn copy(&self, from: &Record, draft: &Record) -> Result<()> {
        let access: &[_] = match draft.is_snapshot() {
            true => &["--permission=r"],
            false => &["--permission=rw", "--ignoreactivationskip"],
        };
        self.create_draft(draft, &[access, &["--snapshot", &self.volume(from)]].concat())
    }

    fn resize(&self, image: &Record, bytes: u64) -> Result<()> {
        // LVM rounds sizes up to whole extents, and refuses one that changes nothing.
        if File::open(self.path(image))?.seek(SeekFrom::End(0))? >= bytes {
            return Ok(());
        }
        self.change(&["lvextend", "--size", &format!("{bytes}b"), &self.volume(image)])
    }

    fn save(&self, image: &Record) -> Result<()> {
        let known = self.tags.lock().unwrap().remove(&image.uuid);
        let old = match known {
            Some(tags) => tags,
            None => tags::parse(
                &self.list()?.get(&image.uuid).context("LVM does not list it")?["lv_tags"],
            ),
        };
        let (new, volume) = (tags::encode(image), self.volume(image));
        if new != old {
            let mut arguments = vec!["lvchange", &volume];
            arguments.extend(old.difference(&new).flat_map(|tag| ["--deltag", tag]));
            arguments.extend(new.difference(&old).flat_map(|tag| ["--addtag", tag]));
            self.change(&arguments)?;
        }
        self.tags.lock().unwrap().insert(image.uuid, new);
        Ok(())
    }

    fn delete(&self, image: &Record) -> Result<()> {
        self.tags.lock().unwrap().remove(&image.uuid);
        self.change(&["lvremove", &self.volume(image)]).or_else(|error| {
            if self.list()?.contains_key(&image.uuid) { Err(error) } else { Ok(()) }
        })
    }

    fn changes(&self, base: Option<&Record>, image: &Record) -> Result<Changes> {
        // The kernel learns of a snapshot at the latest when it is activated.
        [base, Some(image)].into_iter().flatten().try_for_each(|it| self.activate(it))?;
        let rows = self.list()?;
        let id = |it: &Record| {
            rows.get(&it.uuid).map(|row| &*row["thin_id"]).context("LVM does not list it")
        };
        let (left, right) = (id(base.unwrap_or(image))?, id(image)?);
        let metadata = format!("/dev/mapper/{}", self.device(&format!("{}_tmeta", self.name)));
        let _only_user = self.metadata_snapshot.lock().unwrap();
        // An earlier release may have failed.
        let reserve = || self.message("reserve_metadata_snap");
        reserve().or_else(|error| {
            self.message("release_metadata_snap").map_or(Err(error), |()| reserve())
        })?;
        let xml = run(
            "thin_delta",
            &["--metadata-snap", "--snap1", left, "--snap2", right, &metadata],
            Some(&self.lock),
        );
        self.message("release_metadata_snap")?;
        let changes = reports::delta(&xml?, self.chunk_bytes, base.is_some());
        Ok(changes.context("cannot read the output of thin_delta")?.within(image.size_bytes))
    }

    fn space(&self) -> Result<Space> {
        let text = run("dmsetup", &["status", "--noflush"], None)?;
        let (space, mapped) = reports::status(&text, &self.device(&self.name))?;
        *self.mapped.lock().unwrap() = mapped;
        Ok(space)
    }

    fn used_bytes(&self, image: &Record, _: &File) -> Option<u64> {
        self.mapped.lock().unwrap().get(&self.device(&volume_name(image.uuid))).copied()
    }
}
