//! Where a user's processes keep what must not outlast the machine's next start.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// The folder of this user's sockets, logs and records. It may not exist yet.
pub fn runtime_folder() -> PathBuf {
    let user = rustix::process::geteuid();
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let usual = PathBuf::from(format!("/run/user/{}", user.as_raw()));
    let is_mine = |path: &PathBuf| path.metadata().is_ok_and(|it| it.uid() == user.as_raw());
    let chosen = env::var_os("FARBLOCK_RUNTIME_DIR").and_then(|it| std::path::absolute(it).ok());
    if let Some(chosen) = chosen {
        chosen
    } else if user.is_root() {
        "/run/farblock-initiator".into()
    } else if let Some(base) = variable("XDG_RUNTIME_DIR").into_iter().chain([usual]).find(is_mine)
    {
        base.join("farblock-initiator")
    } else {
        format!("/tmp/farblock-initiator-{}", user.as_raw()).into()
    }
}
