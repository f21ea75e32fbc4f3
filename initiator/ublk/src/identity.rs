//! Tells whether a namespace is still the data that a device was created for.

use farblock_core::polled::Subsystem;
use farblock_core::{NamespaceInfo, SubsystemInfo, Uuid, frontend};
use serde::{Deserialize, Serialize};

/// The identifiers that distinguish a namespace's data from any other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub nqn: String,
    pub nsid: u32,
    serial: String,
    /// The target is `farblockd`, whose serial number outlasts a restart.
    #[serde(default)]
    keeps_serial: bool,
    pub uuid: Option<[u8; 16]>,
    nguid: Option<[u8; 16]>,
    eui64: Option<[u8; 8]>,
}

impl Identity {
    pub fn of(subsystem: &Subsystem, namespace: &NamespaceInfo) -> Self {
        let SubsystemInfo { nqn, serial, .. } = subsystem.info();
        Self {
            nqn: nqn.to_string(),
            nsid: namespace.id,
            serial,
            keeps_serial: frontend::has_stable_serial(subsystem),
            uuid: namespace.uuid.map(Uuid::into_bytes),
            nguid: namespace.nguid,
            eui64: namespace.eui64,
        }
    }

    pub fn has_name_of(&self, other: &Self) -> bool {
        (&self.nqn, self.nsid) == (&other.nqn, other.nsid)
    }

    /// Whether both stand for the same data. The identifiers that both have must agree. So must the
    /// serial numbers, on `farblockd` or if they have no identifier in common.
    pub fn is_same(&self, other: &Self) -> bool {
        fn agree<T: PartialEq>(a: Option<T>, b: Option<T>) -> Option<bool> {
            Some(a? == b?)
        }
        let (a, b) = (self, other);
        let agreements = [agree(a.uuid, b.uuid), agree(a.nguid, b.nguid), agree(a.eui64, b.eui64)];
        let has_other_serial = (a.keeps_serial || b.keeps_serial) && a.serial != b.serial;
        a.has_name_of(b)
            && !has_other_serial
            && agreements.into_iter().flatten().reduce(|a, b| a && b).unwrap_or(a == b)
    }
}

#[test]
fn data_is_the_same_only_if_every_shared_identifier_agrees() {
    let bare = Identity { nqn: "a".into(), nsid: 1, serial: "s".into(), ..Identity::default() };
    let named = Identity { uuid: Some([1; 16]), eui64: Some([2; 8]), ..bare.clone() };
    assert!(named.is_same(&Identity { serial: "t".into(), eui64: None, ..named.clone() }));
    assert!(!named.is_same(&Identity { eui64: Some([3; 8]), ..named.clone() }));
    assert!(!named.is_same(&Identity { serial: "t".into(), keeps_serial: true, ..named.clone() }));
    assert!(!named.is_same(&Identity { nsid: 2, ..named.clone() }));
    assert!(!named.is_same(&bare) && !bare.is_same(&named));
    assert!(bare.is_same(&bare));
    assert!(!bare.is_same(&Identity { serial: "t".into(), ..bare.clone() }));
}
