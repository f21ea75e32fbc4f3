//! Dropping root once the drives are open, and what that rules out.

use std::ffi::CString;
use std::fs;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::unistd::{self, Uid, User};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};
use tracing::{info, warn};

use crate::config::Config;

/// The user that `config` names, if the daemon can serve as that.
pub fn find_user(config: &Config) -> Result<Option<User>> {
    let Some(name) = &config.user else { return Ok(None) };
    let user = User::from_name(name).with_context(|| format!("user: cannot look up {name:?}"))?;
    let user = user.ok_or_else(|| {
        anyhow!("user: there is no user {name:?}. Make one with `useradd --system`")
    })?;
    ensure!(!user.uid.is_root(), "user: {name} is root. Name another, or remove the key");
    if let Some(it) = config.namespaces().find(|it| it.is_passthrough()) {
        bail!("user: passthrough to {} needs root. Export its block device instead", it.label());
    } else if let Some(it) = config.namespaces().find(|it| it.is_shared()) {
        bail!(
            "user: only root could take {} over from another target. Remove one of the two keys",
            it.label()
        );
    }
    Ok(Some(user))
}

/// Becomes the user that `config` names, on every thread and for good. Gives false if there is no
/// such key, or the daemon is that user already.
pub fn drop_root(config: &Config) -> Result<bool> {
    let Some(user) = find_user(config)?.filter(|it| it.uid != Uid::effective()) else {
        return Ok(false);
    };
    // Root was exempt from this limit. If it cannot be lifted, the workers are planned to fit it.
    _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
    let name = &user.name;
    switch(&user).with_context(|| {
        format!("cannot become the user {name}. Start the daemon as root, or as that user")
    })?;
    info!(
        "running as {name}. Until a restart, no namespace or subsystem can be added or adopted, the \
         health of drives is not read again, and ports below 1024 are closed"
    );
    let mut files = config.key_files().chain(&config.file);
    if let Some(file) = files.find(|it| fs::File::open(it).is_err()) {
        warn!(
            "{name} cannot read {}, so a reload will be refused. Give the file to that user",
            file.display()
        );
    }
    Ok(true)
}

fn switch(user: &User) -> Result<()> {
    unistd::initgroups(&CString::new(&*user.name)?, user.gid)?;
    unistd::setresgid(user.gid, user.gid, user.gid)?;
    unistd::setresuid(user.uid, user.uid, user.uid)?;
    // Secure bits can let capabilities survive the switch. These two calls also bind the threads
    // that are started later.
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(set_no_new_privs(true)?)
}
