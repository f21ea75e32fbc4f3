//! The RADOS object that holds a pool's board and its catalog.
//!
//! Each write to the catalog also replaces the map, by compare-and-swap. So one epoch orders all
//! changes, and the map tells the other gateways which keys to read again.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, mem};

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use farblock_backend::rbd::{Client, Login, Omap, Transaction};
use farblock_target_core::cluster::{Beat, Board, MAX_GATEWAYS, MAX_GROUPS, Map};
use uuid::Uuid;

use super::catalog::{self, Catalog};
use super::versioned::{decode, encode};

pub const OBJECT: &str = "farblock";
const BOARD: &str = "board.";
const MAP: &str = "board.map";
const BEAT: &str = "board.beat.";

/// How long one operation waits for Ceph, and how long a swap is tried again.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RECENT_KEYS: usize = 32;

pub struct Store {
    pub login: Login,
    client: ArcSwap<Client>,
    catalog: ArcSwap<Catalog>,
    /// Held while the catalog is brought up to date.
    reading: Mutex<()>,
}

/// A board, and the bytes that it was read from.
pub struct StoredBoard {
    pub board: Board,
    stored: Omap,
}

impl Store {
    pub fn connect(login: &Login) -> Result<Self> {
        let client = Client::connect(login, Some(TIMEOUT))?.into();
        Ok(Self {
            login: login.clone(),
            client,
            catalog: ArcSwap::default(),
            reading: Mutex::default(),
        })
    }

    pub fn client(&self) -> Arc<Client> {
        self.client.load_full()
    }

    /// Runs `call`, and replaces the client for later calls if Ceph has blocklisted it.
    fn call<T>(&self, call: impl FnOnce(&Client) -> io::Result<T>) -> Result<T> {
        let outcome = call(&self.client());
        if outcome.as_ref().is_err_and(Client::is_fenced_by) {
            self.client.store(Client::connect(&self.login, Some(TIMEOUT))?);
        }
        outcome.map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::PermissionDenied => "Give ceph_user osd 'profile rbd' for this pool",
                io::ErrorKind::Unsupported => "Give a replicated pool, not an erasure-coded one",
                _ => "See `ceph status`",
            };
            anyhow::anyhow!("cannot use the object {OBJECT}: {error}. {advice}")
        })
    }

    pub fn read_board(&self) -> Result<StoredBoard> {
        let stored = self.call(|client| client.read_prefix(OBJECT, BOARD))?;
        let map = stored.get(MAP).map(|it| decode_map(it)).transpose();
        let map = map
            .with_context(|| format!("cannot read {MAP} of the object {OBJECT}"))?
            .unwrap_or_default();
        let beats = stored.iter().filter_map(|(key, value)| {
            let id = key.strip_prefix(BEAT)?.parse().ok()?;
            // A beat that cannot be read confirms nothing, but its changes are still signs of life.
            let instance = map.gateways.values().find(|it| it.id == id).and_then(|it| it.instance);
            let (instance, count) = (instance.unwrap_or_default(), || crc32c::crc32c(value).into());
            Some((
                id,
                decode(value).unwrap_or_else(|_| Beat {
                    instance,
                    count: count(),
                    ..Beat::default()
                }),
            ))
        });
        let board = Board { beats: beats.collect(), map };
        Ok(StoredBoard { board, stored })
    }

    pub fn write_beat(&self, gateway: Uuid, beat: &Beat) -> Result<()> {
        let new = [(beat_key(gateway), encode(beat))].into();
        self.call(|client| client.commit(OBJECT, &Transaction { new, ..Transaction::default() }))
            .map(drop)
    }

    /// Writes the next map and some keys of the catalog. False if the map, or the beat of one of the
    /// `silent` gateways, is no longer as it was `read`.
    pub fn swap(
        &self,
        read: &StoredBoard,
        mut map: Map,
        silent: &[Uuid],
        mut new: Omap,
    ) -> Result<bool> {
        map.epoch += 1;
        map.revision += new.len() as u64;
        let recent = new.keys().cloned().chain(mem::take(&mut map.recent_keys));
        map.recent_keys = recent.take(MAX_RECENT_KEYS).collect();
        let gone =
            read.board.beats.keys().filter(|&id| map.gateways.values().all(|it| it.id != *id));
        new.extend(gone.map(|&id| (beat_key(id), Vec::new())));
        new.insert(MAP.to_owned(), encode(&map));

        let compared = silent.iter().map(|&id| beat_key(id)).chain([MAP.to_owned()]);
        let with_value = |key| {
            let value = read.stored.get(&key).cloned().unwrap_or_default();
            (key, value)
        };
        let transaction = Transaction { expected: compared.map(with_value).collect(), new };
        self.call(|client| client.commit(OBJECT, &transaction))
    }

    /// Changes the map, and writes the keys of the catalog that `change` gives. This gives an epoch
    /// in which that holds. After an error from Ceph, the change may have been made.
    pub fn update(
        &self,
        mut change: impl FnMut(&mut Map, &Catalog) -> Result<Omap>,
    ) -> Result<u64> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let (read, catalog) = self.read_all()?;
            let (mut map, epoch) = (read.board.map.clone(), read.board.map.epoch);
            let keys = change(&mut map, &catalog)?;
            if keys.is_empty() && map == read.board.map {
                return Ok(epoch);
            } else if self.swap(&read, map, &[], keys)? {
                return Ok(epoch + 1);
            }
            ensure!(Instant::now() < deadline, "other gateways keep changing the map. Try again");
        }
    }

    /// The catalog as it was last read. This does not block.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.load_full()
    }

    /// The board and the catalog, as they were at one instant during this call.
    pub fn read_all(&self) -> Result<(StoredBoard, Arc<Catalog>)> {
        let (_reading, deadline) = (self.reading.lock(), Instant::now() + TIMEOUT);
        let (mut read, known) = (self.read_board()?, self.catalog());
        while read.board.map.revision != known.revision {
            let Map { revision, recent_keys, .. } = &read.board.map;
            let missed =
                revision.checked_sub(known.revision).and_then(|it| recent_keys.get(..it as usize));
            let mut catalog = match missed {
                Some(keys) => {
                    let keys = Vec::from_iter(keys.iter().map(String::as_str));
                    let mut values = self.call(|client| client.read_keys(OBJECT, &keys))?;
                    keys.into_iter().for_each(|key| _ = values.entry(key.to_owned()).or_default());
                    Catalog::clone(&known).with(values)
                }
                None => Catalog::default()
                    .with(self.call(|it| it.read_prefix(OBJECT, catalog::PREFIX))?),
            };
            catalog.revision = *revision;
            read = self.read_board()?;
            if read.board.map.revision == catalog.revision {
                self.catalog.store(catalog.into());
                break;
            }
            ensure!(Instant::now() < deadline, "other gateways keep changing the catalog");
        }
        Ok((read, self.catalog()))
    }
}

fn beat_key(gateway: Uuid) -> String {
    format!("{BEAT}{gateway}")
}

fn decode_map(bytes: &[u8]) -> Result<Map> {
    let map: Map = decode(bytes)?;
    ensure!(
        map.gateways.keys().all(|it| (1..=MAX_GATEWAYS).contains(it))
            && map.groups.keys().all(|it| (1..=MAX_GROUPS).contains(it))
            && map.epoch.max(map.revision) < 1 << 63,
        "a number is out of range"
    );
    Ok(map)
}
