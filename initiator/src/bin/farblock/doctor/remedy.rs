//! What to do about a finding, in words and as a command that can be pasted into a shell.

use std::fmt::Display;

use serde::Serialize;

use super::system::{DeviceFile, Distribution, System};

/// A cause, and what to do about it.
pub type Problem = (String, Remedy);

#[derive(Clone, Debug, Default, Serialize)]
pub struct Remedy {
    pub advice: Option<String>,
    /// A command for this machine. Words in capitals are for the user to fill in.
    pub fix: Option<String>,
}

impl Remedy {
    pub fn advice(advice: impl Display) -> Self {
        Self::default().with_advice(advice)
    }

    pub fn command(command: impl Display) -> Self {
        Self { advice: None, fix: Some(command.to_string()) }
    }

    pub fn with_advice(self, advice: impl Display) -> Self {
        Self { advice: Some(advice.to_string()), ..self }
    }
}

/// Quotes one word of a shell command. The names of interfaces and subsystems can hold anything.
pub fn quoted(word: impl Display) -> String {
    let word = word.to_string();
    shlex::Quoter::new().allow_nul(true).quote(&word).expect("only NUL can be refused").into()
}

impl System {
    /// Joins commands that need root.
    pub fn as_root(&self, commands: &[&str]) -> Remedy {
        let sudo = if self.is_root { "" } else { "sudo " };
        let commands = Vec::from_iter(commands.iter().map(|command| format!("{sudo}{command}")));
        Remedy::command(commands.join(" && "))
    }

    pub fn install(&self, debian: &str, fedora: &str) -> Remedy {
        match self.distribution {
            Some(Distribution::Debian) => self.as_root(&[&format!("apt-get install {debian}")]),
            Some(Distribution::Fedora) => self.as_root(&[&format!("dnf install {fedora}")]),
            None => Remedy::advice(format!("Install the packages that Debian calls {debian}.")),
        }
    }

    pub fn lacks_module(&self, module: &str) -> bool {
        self.modules.as_ref().is_some_and(|modules| !modules.contains(module))
    }

    pub fn load(&self, module: &str) -> Remedy {
        if self.lacks_module(module) {
            return Remedy::advice(format!(
                "This kernel has no {module} module. Install its extra modules, or a kernel \
                 with it."
            ));
        }
        self.as_root(&[&format!("modprobe {module}")])
    }

    pub fn bring_up(&self, interface: &str) -> Remedy {
        self.as_root(&[&format!("ip link set dev {} up", quoted(interface))])
    }

    pub fn set_mtu(&self, interface: &str, mtu: u32) -> Remedy {
        self.as_root(&[&format!("ip link set dev {} mtu {mtu}", quoted(interface))])
    }

    pub fn raise_memlock(&self) -> Remedy {
        self.as_root(&["prlimit --pid $$ --memlock=unlimited"])
            .with_advice("Give a service LimitMEMLOCK=infinity. For this shell:")
    }

    /// The problem, if any, with the device file at `path`, which `module` provides.
    pub fn device_file_problem(
        &self,
        file: &DeviceFile,
        path: &str,
        module: &str,
    ) -> Option<Problem> {
        let container = format!("Start a container with --device {path}.");
        Some(match file {
            DeviceFile::Opens => return None,
            DeviceFile::NoDriver => {
                (format!("the {module} module is not loaded"), self.load(module))
            }
            DeviceFile::NoFile { major, minor } => {
                let folder = path.rsplit_once('/').map_or("/dev", |(folder, _)| folder);
                // The modes that udev gives them. Only ublk's is for root alone.
                let mode = if module == "ublk_drv" { 600 } else { 666 };
                let mkdir = format!("mkdir -p {folder}");
                let mknod = format!("mknod -m {mode} {} c {major} {minor}", quoted(path));
                let commands = [&*mkdir, &mknod];
                let remedy = self.as_root(&commands[usize::from(folder == "/dev")..]);
                (format!("{path} is missing"), remedy.with_advice(container + " Elsewhere:"))
            }
            DeviceFile::Denied => (
                format!("this user may not open {path}"),
                self.as_root(&[&format!("chmod 666 {}", quoted(path))]),
            ),
            DeviceFile::Fails(error) => {
                (format!("cannot open {path}: {error}"), Remedy::advice(container))
            }
        })
    }
}
