//! What makes two namespaces the same data, however they were reached.

use crate::{NamespaceInfo, Nqn, Uuid};

/// A digest of a namespace's best identifier. Every process computes the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Identity(pub Uuid);

impl Identity {
    pub fn of(nqn: &Nqn, namespace: &NamespaceInfo) -> Self {
        let identifier = (namespace.uuid.map(|uuid| uuid.as_bytes().to_vec()))
            .or(namespace.nguid.map(Vec::from))
            .or(namespace.eui64.map(Vec::from))
            .unwrap_or_else(|| format!("{nqn}/{}", namespace.id).into_bytes());
        Self(Uuid::new_v5(&Uuid::NAMESPACE_OID, &identifier))
    }
}
