//! Running LVM's programs. No shell reads their arguments.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::drive::with_timeout;
use serde::Deserialize;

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

/// These fields of a logical volume, or of all those in a group.
pub fn report(fields: &str, what: &str) -> Result<Vec<Row>> {
    #[derive(Deserialize)]
    struct Reports {
        report: [Report; 1],
    }
    #[derive(Deserialize)]
    struct Report {
        lv: Vec<Row>,
    }

    let arguments = [
        "lvs",
        "--reportformat=json",
        "--units=b",
        "--nosuffix",
        "--binary",
        "--options",
        fields,
        what,
    ];
    let Reports { report: [Report { lv }] } =
        serde_json::from_str(&run("lvm", &arguments, None)?).context("cannot read LVM's report")?;
    Ok(lv)
}
