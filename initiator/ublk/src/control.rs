//! `/dev/ublk-control`: making, starting, recovering and removing devices.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::process;

use anyhow::{Context, Result, anyhow};
use io_uring::{IoUring, cqueue, opcode, squeue, types};
use rustix::thread::{CapabilitySet, capabilities};
use zerocopy::IntoBytes;

use crate::abi::{Command, ControlCommand, DeviceInfo, Encoding, Parameters, SECTOR_BYTES};

const PATH: &str = "/dev/ublk-control";

/// The device number that lets the driver choose one.
const ANY: u32 = u32::MAX;

pub fn disk_path(number: u32) -> String {
    format!("/dev/ublkb{number}")
}

/// The path of the character device through which it is served.
pub fn char_path(number: u32) -> String {
    format!("/dev/ublkc{number}")
}

pub struct Control {
    file: File,
    pub(crate) encoding: Encoding,
}

impl Control {
    /// Opens the driver. An error says what to use instead.
    pub fn open() -> Result<Self> {
        let refusal = |cause: &str| {
            anyhow!(
                "{cause}. Or use `farblock mount`, which needs neither ublk nor root, or the \
                 kernel's own initiator, with `nvme connect`"
            )
        };
        let unprivileged = || refusal("a block device needs root (CAP_SYS_ADMIN). Run as root");
        let opened = File::options().read(true).write(true).open(PATH);
        let file = opened.map_err(|error| match error.kind() {
            ErrorKind::NotFound => refusal(&format!(
                "there is no {PATH}, so this kernel offers no ublk here. Try `modprobe ublk_drv`"
            )),
            ErrorKind::PermissionDenied => unprivileged(),
            _ => refusal(&format!("cannot open {PATH}: {error}. Try `modprobe ublk_drv`")),
        })?;
        if !capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN) {
            return Err(unprivileged());
        }
        let mut control = Self { file, encoding: Encoding::Ioctl };
        if control.send(Command::GetFeatures, ANY, 0, 0u64.as_mut_bytes()).is_err() {
            control.encoding = Encoding::Plain;
        }
        Ok(control)
    }

    /// Sends one command and waits for it. Each uses a new ring, so any thread may call this.
    fn send(
        &self,
        command: Command,
        number: u32,
        argument: u64,
        data: &mut [u8],
    ) -> io::Result<()> {
        let mut ring = IoUring::<squeue::Entry128, cqueue::Entry>::builder().build(1)?;
        let mut copy = data.to_vec();
        let address = if copy.is_empty() { 0 } else { copy.as_mut_ptr() as u64 };
        let (queue, length) = (u16::MAX, copy.len() as u16);
        let payload = ControlCommand { number, queue, length, address, argument, unused: 0 };
        let mut bytes = [0; 80];
        bytes[..size_of::<ControlCommand>()].copy_from_slice(payload.as_bytes());
        let (file, code) = (types::Fd(self.file.as_raw_fd()), self.encoding.opcode(command));
        let entry = opcode::UringCmd80::new(file, code).cmd(bytes).build();
        // SAFETY: `copy` is left alone until the command completes, and leaked if it may not have.
        unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;
        let result = loop {
            if let Some(entry) = ring.completion().next() {
                break entry.result();
            }
            if let Err(error) = ring.submit_and_wait(1)
                && error.kind() != ErrorKind::Interrupted
            {
                copy.leak();
                return Err(error);
            }
        };
        data.copy_from_slice(&copy);
        if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(()) }
    }

    /// Adds a device that has no disk yet, and returns what the driver has granted.
    pub(crate) fn add(&self, requested: DeviceInfo) -> io::Result<DeviceInfo> {
        let mut info = DeviceInfo { number: ANY, ..requested };
        self.send(Command::Add, ANY, 0, info.as_mut_bytes()).map(|()| info)
    }

    /// The device with this number, whichever program it belongs to.
    pub(crate) fn info(&self, number: u32) -> Result<Option<DeviceInfo>> {
        let mut info = DeviceInfo::default();
        match self.send(Command::GetInfo, number, 0, info.as_mut_bytes()) {
            Ok(()) => Ok(Some(info)),
            // EINVAL is from another user's unprivileged device, which needs a longer command.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENODEV | libc::EINVAL)) => {
                Ok(None)
            }
            Err(error) => Err(error).context(format!("cannot ask about {}", disk_path(number))),
        }
    }

    pub(crate) fn configure(&self, number: u32, mut parameters: Parameters) -> io::Result<()> {
        self.send(Command::SetParameters, number, 0, parameters.as_mut_bytes())
    }

    /// Waits until every queue is served, makes the disk, and reads its partition table.
    pub(crate) fn start(&self, number: u32) -> io::Result<()> {
        self.send(Command::Start, number, process::id().into(), &mut [])
    }

    pub(crate) fn start_recovery(&self, number: u32) -> io::Result<()> {
        self.send(Command::StartRecovery, number, 0, &mut [])
    }

    /// Waits until every queue is served, and resumes the held I/O.
    pub(crate) fn end_recovery(&self, number: u32) -> io::Result<()> {
        self.send(Command::EndRecovery, number, process::id().into(), &mut [])
    }

    pub(crate) fn resize(&self, number: u32, bytes: u64) -> io::Result<()> {
        self.send(Command::UpdateSize, number, bytes / SECTOR_BYTES, &mut [])
    }

    /// Waits for the requests that a live process has, fails all others, and removes the disk.
    pub(crate) fn stop(&self, number: u32) -> io::Result<()> {
        self.send(Command::Stop, number, 0, &mut [])
    }

    /// Frees the number of a stopped device. An older driver can do that only by waiting, beyond
    /// any signal, until nothing has the device open. There, one that is `in_use` keeps its number.
    pub(crate) fn delete(&self, number: u32, in_use: bool) -> io::Result<()> {
        match self.send(Command::DeleteWithoutWaiting, number, 0, &mut []) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) && in_use => Ok(()),
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                self.send(Command::Delete, number, 0, &mut [])
            }
            outcome => outcome,
        }
    }
}
