//! Running LVM's programs. No shell reads their arguments.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::drive::with_timeout;
use serde::Deserialize;

use crate::config::VOLUME_PREFIX;

/// LVM runs one command at a time for each group, and may check a pool's metadata first.
const TIMEOUT: Duration = Duration::from_secs(120);

/// One line of a report, by its fields' names. LVM gives every value as text.
pub type Row = BTreeMap<String, String>;

/// Gives the program's standard output.
///
/// The program gets `lock` as its input. So if the daemon dies, its successor waits for the program
/// to end. A program that takes too long is not killed, which could leave a volume suspended.
pub fn run(program: &'static str, arguments: &[&str], lock: Option<&File>) -> Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).env("LC_ALL", "C").process_group(0);
    command.stdin(lock.map(File::try_clone).transpose()?.map_or(Stdio::null(), Stdio::from));
    let shown = format!("`{program} {}`", arguments[0]);
    let output = with_timeout(TIMEOUT, move || command.output());
    let output = match output.with_context(|| format!("{shown} has not finished in {TIMEOUT:?}"))? {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("there is no program {program}. Install lvm2 and thin-provisioning-tools")
        }
        output => output.with_context(|| format!("cannot run {shown}"))?,
    };
    let log = String::from_utf8_lossy(&output.stderr);
    let lines = Vec::from_iter(log.lines().map(str::trim).filter(|it| !it.starts_with("WARNING")));
    ensure!(output.status.success(), "{shown} has failed ({}): {}", output.status, lines.join(" "));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The program `lvm`, with the settings that each of its commands gets.
pub struct Lvm {
    /// The patterns of this machine's own `devices/filter`, as LVM prints them.
    own_filter: Option<String>,
}

impl Lvm {
    /// Refuses settings under which this machine would activate what tenants keep.
    pub fn new() -> Result<Self> {
        let arguments = ["lvmconfig", "--typeconfig=full", "devices/scan_lvs", "devices/filter"];
        Self::with_settings(&run("lvm", &arguments, None)?)
    }

    fn with_settings(settings: &str) -> Result<Self> {
        ensure!(
            settings.lines().any(|line| line == "scan_lvs=0"),
            "this machine's LVM looks inside logical volumes, where it would find and activate its \
             tenants' groups. Set scan_lvs = 0 in /etc/lvm/lvm.conf"
        );
        let filter = settings.lines().find_map(|line| line.strip_prefix("filter="));
        let patterns = filter.map(|it| it.trim_matches(['[', ']']));
        // The default would accept a rejected disk under one of its other names.
        let own_filter = patterns.filter(|it| !["", r#""a|.*|""#].contains(it)).map(str::to_owned);
        Ok(Self { own_filter })
    }

    /// LVM reads every disk. One that leads to a volume may be waiting for this very command.
    fn filter(&self, attached: impl Iterator<Item = String>) -> String {
        let disks = attached.chain(["ublkb[0-9]*".into()]);
        let rejections = disks.map(|disk| format!(r#""r|^/dev/{disk}(p[0-9]*)?$|""#));
        let patterns = Vec::from_iter(rejections.chain(self.own_filter.clone()));
        format!("devices/filter=[{}]", patterns.join(","))
    }

    /// A change would otherwise archive all of the group's metadata, which cannot restore a thin
    /// volume anyway.
    pub fn run(&self, arguments: &[&str], lock: Option<&File>) -> Result<String> {
        let settings = format!("--config=backup/archive=0 {}", self.filter(attached_volumes()));
        run("lvm", &[arguments, &[&settings]].concat(), lock)
    }

    /// These fields of a logical volume, or of all those in a group.
    pub fn report(&self, fields: &str, what: &str) -> Result<Vec<Row>> {
        #[derive(Deserialize)]
        struct Reports {
            report: [Report; 1],
        }
        #[derive(Deserialize)]
        struct Report {
            lv: Vec<Row>,
        }

        let format = ["lvs", "--reportformat=json", "--units=b", "--nosuffix", "--binary"];
        let json = self.run(&[&format[..], &["--options", fields, what]].concat(), None)?;
        let Reports { report: [Report { lv }] } =
            serde_json::from_str(&json).context("cannot read LVM's report")?;
        Ok(lv)
    }
}

/// The disks by which Linux's initiator has volumes attached on this machine.
fn attached_volumes() -> impl Iterator<Item = String> {
    fs::read_dir("/sys/block").into_iter().flatten().flatten().filter_map(|disk| {
        let nqn = fs::read_to_string(disk.path().join("device/subsysnqn")).ok()?;
        disk.file_name().into_string().ok().filter(|_| nqn.starts_with(VOLUME_PREFIX))
    })
}

#[test]
fn attached_volumes_are_rejected_ahead_of_the_machines_own_filter() {
    let rejections = r#""r|^/dev/nvme1n1(p[0-9]*)?$|","r|^/dev/ublkb[0-9]*(p[0-9]*)?$|""#;
    for (own, rest) in [
        (r#""a|.*|""#, ""),
        (r#""r|sd[ab]|""#, r#","r|sd[ab]|""#),
        (r#"["a|drbd|","r|.*|"]"#, r#","a|drbd|","r|.*|""#),
    ] {
        let lvm = Lvm::with_settings(&format!("scan_lvs=0\nfilter={own}\n")).unwrap();
        let filter = lvm.filter(["nvme1n1".to_owned()].into_iter());
        assert_eq!(filter, format!("devices/filter=[{rejections}{rest}]"));
    }
}
