//! How the files appear.

use rustix::process::{getgid, getuid};

/// The flags that say how the files appear.
#[derive(Clone, Copy, clap::Args)]
pub struct Settings {
    /// Refuse writes
    #[arg(long)]
    pub(crate) read_only: bool,
    /// The files' owner [default: you]
    #[arg(long, default_value_t = getuid().as_raw(), hide_default_value = true)]
    pub(crate) uid: u32,
    /// The files' group [default: yours]
    #[arg(long, default_value_t = getgid().as_raw(), hide_default_value = true)]
    pub(crate) gid: u32,
    /// The files' permissions, in octal
    #[arg(long, default_value = "600", value_parser = mode)]
    pub(crate) mode: u16,
    /// Let other users in, as far as the permissions allow
    #[arg(long)]
    pub(crate) allow_other: bool,
    /// Let the kernel cache reads. Other hosts' writes may then go unseen
    #[arg(long)]
    pub(crate) cache: bool,
}

fn mode(text: &str) -> Result<u16, &'static str> {
    let mode = u16::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o777);
    mode.ok_or("give three octal digits, as in 640")
}
