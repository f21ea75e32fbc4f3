//! One controller's Reservation Notification log page.

use std::collections::{BTreeMap, VecDeque};

use farblock_nvme::Nsid;
use farblock_nvme::reservation::{Notification, NotificationKind};

/// The most notifications that are kept. Newer ones are lost, which shows as a gap in their counts.
const RECORDS: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Notices {
    /// The Reservation Notification Mask of each namespace, by NSID.
    pub masks: BTreeMap<Nsid, u8>,
    records: VecDeque<Notification>,
    count: u64,
}

impl Notices {
    pub(crate) fn add(&mut self, nsid: Nsid, kind: NotificationKind) {
        if self.masks.get(&nsid).is_some_and(|mask| mask & 1 << kind.0 != 0) {
            return;
        }
        self.count += 1;
        let mut record = Notification::default();
        (record.count, record.kind, record.nsid) = (self.count.into(), kind, nsid.into());
        self.records.push_back(record);
        self.records.truncate(RECORDS);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(crate) fn take(&mut self) -> Notification {
        let mut oldest = self.records.pop_front().unwrap_or_default();
        oldest.remaining = self.records.len() as u8;
        oldest
    }
}
