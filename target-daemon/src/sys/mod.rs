//! Small helpers for files, paths and shell commands.

pub mod bounded;
pub mod durable;

use std::borrow::Cow;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process;

/// `text` as one word of a shell command that is printed for the operator to run.
pub fn quoted(text: &str) -> Cow<'_, str> {
    shlex::Quoter::new().allow_nul(true).quote(text).expect("only NUL could be refused")
}

/// Makes a path from the command line fit for a configuration file: absolute, and UTF-8.
pub fn absolute_text(text: &str) -> Result<String, String> {
    let path = std::path::absolute(text).map_err(|error| error.to_string())?;
    path.into_os_string().into_string().map_err(|_| "its folder's name is not UTF-8".to_owned())
}

/// How the operator saves a file that this process has open.
pub fn copy_command(file: &File) -> String {
    format!("`cp --sparse=always {} NEW_FILE`", descriptor_path(file).display())
}

/// Where another process can open a file that this one has open, even if it was deleted.
pub fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()).into()
}
