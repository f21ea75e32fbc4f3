//! The file that keeps the histories across restarts.
//!
//! It is changed in place, since a target that has dropped root cannot make files. Its first line
//! gives the offset and length of the current text, and is written after that. Each line of the
//! text is one of
//!
//! ```text
//! subsystem GENERATION NQN
//! id NSID UUID REUSED_SINCE REMOVED_IN
//! path GENERATION HOST_ID ADDRESS HOST_NQN
//! ```

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;

use farblock_nvme::{Nqn, PAGE_BYTES};
use uuid::Uuid;

use super::{HostPath, IdHistories, LastNamespace, Record};

const HEADER: &str = "farblock namespace ID history 1 at ";

pub(crate) struct HistoryFile {
    file: Arc<File>,
    histories: Weak<IdHistories>,
    /// The lock is held while the file is written.
    saved: Mutex<Saved>,
}

#[derive(Default)]
struct Saved {
    offset: usize,
    text: String,
}

impl HistoryFile {
    /// Reads the file, and starts a thread that writes it soon after each change.
    pub(crate) fn open(file: Arc<File>) -> io::Result<(Arc<Self>, Arc<IdHistories>)> {
        let (changed, changes) = mpsc::sync_channel(1);
        let histories = Arc::new(IdHistories { all: Mutex::default(), changed: Some(changed) });
        let found = read(&file).and_then(|saved| Some((decode(&saved.text)?, saved)));
        let (records, saved) = found.unwrap_or_else(|| {
            tracing::warn!(
                "the history of namespace IDs is damaged, so it starts afresh. If an ID has been \
                 given to other data since the last start, disconnect the hosts that had the old"
            );
            Default::default()
        });
        for (subsystem, record) in records {
            *histories.of(&subsystem).record.lock().unwrap() = record;
        }
        let own =
            Arc::new(Self { file, histories: Arc::downgrade(&histories), saved: saved.into() });
        let writer = Arc::downgrade(&own);
        let write =
            move || changes.iter().map_while(|()| writer.upgrade()).for_each(|it| it.save());
        thread::Builder::new().name("id-history".into()).spawn(write)?;
        Ok((own, histories))
    }

    pub(crate) fn save(&self) {
        let mut saved = self.saved.lock().unwrap();
        let Some(text) = self.histories.upgrade().map(|it| encode(&it.records())) else { return };
        if text != saved.text
            && let Err(error) = self.replace(&mut saved, text)
        {
            tracing::warn!(
                "cannot save the history of namespace IDs: {error}. Check the state folder's drive \
                 and its free space, and give no ID to other data until then"
            );
        }
    }

    fn replace(&self, saved: &mut Saved, text: String) -> io::Result<()> {
        let after = (saved.offset + saved.text.len() + 1).next_multiple_of(PAGE_BYTES);
        let offset = if PAGE_BYTES + text.len() <= saved.offset { PAGE_BYTES } else { after };
        self.file.write_all_at(text.as_bytes(), offset as u64)?;
        self.file.sync_data()?;
        self.file.write_all_at(format!("{HEADER}{offset} {}\n", text.len()).as_bytes(), 0)?;
        *saved = Saved { offset, text };
        self.file.sync_data()
    }
}

/// `None` if the file is damaged.
fn read(mut file: &File) -> Option<Saved> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).ok()?;
    if bytes.first().is_none_or(|&first| first == 0) {
        return Some(Saved::default());
    }
    let header = str::from_utf8(bytes.split(|&byte| byte == b'\n').next()?).ok()?;
    let (offset, length) = header.strip_prefix(HEADER)?.split_once(' ')?;
    let (offset, length) = (offset.parse().ok()?, length.parse().ok()?);
    let text = str::from_utf8(bytes.get(offset..)?.get(..length)?).ok()?;
    Some(Saved { offset, text: text.into() })
}

pub(super) fn encode(records: &BTreeMap<Nqn, Record>) -> String {
    let mut text = String::new();
    for (subsystem, Record { generation, ids, paths }) in records {
        text += &format!("subsystem {generation} {subsystem}\n");
        for (id, LastNamespace { uuid, reused_since, removed_in }) in ids {
            text += &format!("id {id} {uuid} {reused_since} {removed_in}\n");
        }
        for (path, scanned) in paths {
            let HostPath { host, host_id, address } = &**path;
            text += &format!("path {scanned} {} {address} {host}\n", Uuid::from_bytes(*host_id));
        }
    }
    text
}

pub(super) fn decode(text: &str) -> Option<BTreeMap<Nqn, Record>> {
    let mut records = Vec::<(Nqn, Record)>::new();
    for line in text.lines() {
        if let Some(rest) = line.strip_prefix("subsystem ") {
            let (generation, subsystem) = rest.split_once(' ')?;
            let generation = generation.parse().ok().filter(|&it| it < u64::MAX / 2)?;
            records.push((subsystem.parse().ok()?, Record { generation, ..Record::default() }));
            continue;
        }
        let (_, record) = records.last_mut()?;
        let newest = record.generation;
        let generation = |word: &str| word.parse().ok().filter(|&it| it <= newest);
        match Vec::from_iter(line.splitn(5, ' '))[..] {
            ["id", id, uuid, reused_since, removed_in] => {
                let (reused_since, removed_in) =
                    (generation(reused_since)?, generation(removed_in)?);
                let last = LastNamespace { uuid: uuid.parse().ok()?, reused_since, removed_in };
                record.ids.insert(id.parse().ok()?, last);
            }
            ["path", scanned, host_id, address, host] => {
                let host_id = host_id.parse::<Uuid>().ok()?.into_bytes();
                let path = HostPath { host: host.parse().ok()?, host_id, address: address.into() };
                record.paths.insert(path.into(), generation(scanned)?);
            }
            _ => return None,
        }
    }
    Some(records.into_iter().collect())
}
