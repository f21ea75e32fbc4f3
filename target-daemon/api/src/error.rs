//! The body of an answer that is not a success.

use serde::{Deserialize, Serialize};

use crate::change::Item;

/// Why the daemon failed a call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// For people. Its wording may change in any release.
    #[serde(rename = "error")]
    pub message: String,
    /// For programs.
    #[serde(default)]
    pub code: ErrorCode,
}

/// The kind of an [`Error`], written in snake case. A code keeps its name and HTTP status in every
/// release. Later releases may add codes, and give one to a case that is now a `conflict`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// The path, query or body is malformed.
    InvalidRequest,
    /// The configuration that the call would lead to is not valid.
    InvalidConfig,
    NoSuchRoute,
    /// The daemon has no such listener, referral, subsystem, host, namespace, pool, volume or
    /// snapshot.
    NotFound,
    MethodNotAllowed,
    /// The daemon has no configuration file in which to save the change.
    NoConfigFile,
    /// The configuration file has edits that have not been reloaded.
    ConfigEdited,
    /// The daemon has dropped root, so the change needs a restart.
    RootDropped,
    /// Something else has the drive: a mount, a process or another namespace.
    DriveInUse,
    /// A host has reserved the namespace or is using it. `force` overrides this.
    NamespaceInUse,
    /// A host is still granted the NSID from an earlier volume. `force` overrides this.
    StaleGrant,
    /// A resize would lose data. `allow_shrink` overrides this.
    WouldShrink,
    /// A different volume or snapshot has that name.
    AlreadyExists,
    /// The volume has snapshots. `with_snapshots` overrides this.
    HasSnapshots,
    /// The pool's folder has no reflinks.
    SnapshotsUnsupported,
    PoolOffline,
    PoolFull,
    /// An import's stream is cut short, altered, or of another format.
    DamagedStream,
    /// The volume does not hold what an import's stream starts from.
    WrongBase,
    /// The change cannot be made now, for any other reason.
    Conflict,
    /// The change has been made, but a later step has failed, such as a drain or a flush.
    /// After any other known code, nothing has changed.
    Unfinished,
    /// The daemon sent no code, or one that is newer than this crate.
    #[default]
    #[serde(other)]
    Unknown,
}

impl ErrorCode {
    pub fn with(self, message: impl ToString) -> Error {
        Error { message: message.to_string(), code: self }
    }

    pub fn http_status(self) -> u16 {
        match self {
            Self::InvalidRequest | Self::InvalidConfig | Self::DamagedStream => 400,
            Self::NoSuchRoute | Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::NoConfigFile
            | Self::ConfigEdited
            | Self::RootDropped
            | Self::DriveInUse
            | Self::NamespaceInUse
            | Self::StaleGrant
            | Self::WouldShrink
            | Self::AlreadyExists
            | Self::HasSnapshots
            | Self::SnapshotsUnsupported
            | Self::PoolOffline
            | Self::PoolFull
            | Self::WrongBase
            | Self::Conflict => 409,
            Self::Unfinished | Self::Unknown => 500,
        }
    }
}

impl Error {
    /// The error for a call that names an item which the daemon lacks.
    pub fn not_found(item: &Item) -> Self {
        ErrorCode::NotFound.with(format!("there is no {item}. See `farblockd status`"))
    }

    /// The error for a failure that came after the change had been made.
    pub fn unfinished(cause: impl std::fmt::Display) -> Self {
        ErrorCode::Unfinished.with(format!("the change has been made, but {cause}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::ErrorCode::*;
    use super::*;

    /// Programs depend on this table. Add rows, and change none.
    #[test]
    fn each_code_keeps_its_name_and_http_status() {
        for (code, name, status) in [
            (InvalidRequest, "invalid_request", 400),
            (InvalidConfig, "invalid_config", 400),
            (NoSuchRoute, "no_such_route", 404),
            (NotFound, "not_found", 404),
            (MethodNotAllowed, "method_not_allowed", 405),
            (NoConfigFile, "no_config_file", 409),
            (ConfigEdited, "config_edited", 409),
            (RootDropped, "root_dropped", 409),
            (DriveInUse, "drive_in_use", 409),
            (NamespaceInUse, "namespace_in_use", 409),
            (StaleGrant, "stale_grant", 409),
            (WouldShrink, "would_shrink", 409),
            (AlreadyExists, "already_exists", 409),
            (HasSnapshots, "has_snapshots", 409),
            (SnapshotsUnsupported, "snapshots_unsupported", 409),
            (PoolOffline, "pool_offline", 409),
            (PoolFull, "pool_full", 409),
            (DamagedStream, "damaged_stream", 400),
            (WrongBase, "wrong_base", 409),
            (Conflict, "conflict", 409),
            (Unfinished, "unfinished", 500),
        ] {
            let body = json!({"error": "why", "code": name});
            assert_eq!((json!(code.with("why")), code.http_status()), (body.clone(), status));
            assert_eq!(serde_json::from_value::<Error>(body).unwrap(), code.with("why"));
        }
    }

    #[test]
    fn the_error_of_an_older_or_newer_daemon_is_read() {
        for body in [json!({"error": "why"}), json!({"error": "why", "code": "new", "more": 1})] {
            assert_eq!(serde_json::from_value::<Error>(body).unwrap(), Unknown.with("why"));
        }
    }
}
