//! Why a target cannot start, change or stop.

/// Why a target cannot start or listen. The message names the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(pub(crate) String);

impl StartError {
    pub(crate) fn new(message: impl ToString) -> Self {
        Self(message.to_string())
    }
}

/// Why a running target cannot be changed as asked. The message says what holds now.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ChangeError(pub(crate) String);

/// Why some data may not be on stable media after a stop.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StopError(pub(crate) String);
