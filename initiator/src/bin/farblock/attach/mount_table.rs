//! The kernel's mount table, and removing Farblock's mounts from it.
//!
//! Nothing here accesses a mounted folder, since its serving process may be dead or stopped. The
//! table is parsed as bytes, because `procfs` fails on any path that is not UTF-8.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use rustix::mount::{self, UnmountFlags};

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub folder: PathBuf,
    /// `MAJOR:MINOR`, which distinguishes this mount from a later one on the same folder.
    pub device: String,
    pub source: OsString,
    is_fuse: bool,
}

pub fn all() -> Result<Vec<Entry>> {
    let table = fs::read("/proc/self/mountinfo").context("cannot list mounts. Mount /proc")?;
    Ok(table.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

pub fn find(folder: &Path) -> Result<Option<Entry>> {
    let entries = Vec::from_iter(all()?.into_iter().filter(Entry::is_farblock));
    let at = |folder: PathBuf| entries.iter().rfind(|entry| entry.folder == folder).cloned();
    let by_parent = path::absolute(folder)
        .ok()
        .and_then(|folder| Some(folder.parent()?.canonicalize().ok()?.join(folder.file_name()?)));
    Ok(by_parent.and_then(at).or_else(|| at(folder.canonicalize().ok()?)))
}

fn parse(line: &[u8]) -> Option<Entry> {
    let fields = Vec::from_iter(line.split(|&byte| byte == b' '));
    let separator = fields.iter().position(|field| field == b"-")?;
    let (&[_, _, device, _, folder, ..], &[_, kind, source, ..]) = fields.split_at(separator)
    else {
        return None;
    };
    let (folder, source) = (unescape(folder).into(), unescape(source));
    let device = String::from_utf8_lossy(device).into();
    Some(Entry { folder, device, source, is_fuse: kind.starts_with(b"fuse") })
}

/// Undoes mountinfo's escapes: a backslash and three octal digits.
fn unescape(mut text: &[u8]) -> OsString {
    let mut plain = Vec::new();
    while let [first, rest @ ..] = text {
        let code = rest.get(..3).filter(|_| *first == b'\\');
        let byte = code.and_then(|code| u8::from_str_radix(str::from_utf8(code).ok()?, 8).ok());
        plain.push(byte.unwrap_or(*first));
        text = &rest[if byte.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(plain)
}

impl Entry {
    pub fn is_farblock(&self) -> bool {
        self.is_fuse && self.source == farblock_fuse::SOURCE
    }

    /// Unmounts, unless files are open.
    pub fn unmount(&self) -> Result<()> {
        self.remove(UnmountFlags::empty(), "-u")
    }

    /// Unmounts lazily: open files keep working.
    pub fn detach(&self) -> Result<()> {
        self.remove(UnmountFlags::DETACH, "-uz")
    }

    /// Unmounts lazily. As root, also fails every request that waits for the server.
    pub fn abort(&self) -> Result<()> {
        self.remove(UnmountFlags::DETACH | UnmountFlags::FORCE, "-uz")
    }

    fn remove(&self, flags: UnmountFlags, helper_flags: &str) -> Result<()> {
        if !all()?.contains(self) {
            return Ok(());
        }
        let failure = match mount::unmount(&self.folder, flags | UnmountFlags::NOFOLLOW) {
            Ok(()) => return Ok(()),
            Err(Errno::PERM) => {
                let mut helper = Command::new("fusermount3");
                helper.env("LC_ALL", "C").args([helper_flags, "--"]).arg(&self.folder);
                let output = helper.output().context("cannot run fusermount3. Install fuse3")?;
                String::from_utf8_lossy(&output.stderr).trim().to_owned()
            }
            Err(errno) => io::Error::from(errno).to_string(),
        };
        let folder = self.folder.display();
        if !all()?.contains(self) {
            Ok(())
        } else if failure.to_lowercase().contains("resource busy") {
            bail!(
                "{folder} is in use. Close its files (`fuser -vm {folder}` shows who has them), \
                 or add --force to fail their I/O"
            )
        } else {
            bail!("cannot unmount {folder}: {failure}. Try as the user who mounted it, or as root")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_mounts_are_read_and_their_folders_unescaped() {
        let line = br"91 25 0:52 / /mnt/a\040b\134040\012 rw shared:5 - fuse farblock rw,user_id=0";
        let parse =
            |line: &[u8]| parse(line).filter(Entry::is_farblock).map(|it| (it.folder, it.device));
        let expected = (PathBuf::from("/mnt/a b\\040\n"), String::from("0:52"));
        assert_eq!(parse(line), Some(expected));
        assert_eq!(parse(b"91 25 0:52 / /mnt rw - tmpfs farblock rw"), None);
        assert_eq!(parse(b"91 25 0:52 / /farblock rw - fuse.sshfs node1: rw"), None);
        assert_eq!(parse(b""), None);
    }
}
