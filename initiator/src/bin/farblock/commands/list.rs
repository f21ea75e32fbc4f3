//! `farblock list`.

use farblock_ublk::{self as ublk, Control, Registry};
use serde_json::json;

use crate::attach::mount_table;
use crate::attach::report::{Report, SubsystemReport};
use crate::attach::socket::{self, Peer};
use crate::output;

pub fn run(json: bool) -> anyhow::Result<()> {
    let mut reports = Vec::from_iter(Peer::all()?.into_iter().map(|peer| peer.report));
    for entry in mount_table::all()? {
        if entry.is_farblock() && !reports.iter().any(|report| report.device == entry.device) {
            reports.push(Report::of_mount(entry, "no-answer", Vec::new()));
        }
    }
    match unanswered_devices(&reports) {
        Ok(silent) => reports.extend(silent),
        Err(error) => tracing::warn!("{error:#}"),
    }
    reports.sort_by(|a, b| a.path.cmp(&b.path));
    if json {
        return output::json(&json!({"attachments": reports}));
    }
    if reports.is_empty() {
        tracing::info!(
            "nothing is attached. `farblock connect` and `farblock mount` attach namespaces"
        );
    }
    output::table(reports.iter().flat_map(lines).map(|line| [line]))
}

/// Reports the registered devices whose processes are not among those that `answered`.
fn unanswered_devices(answered: &[Report]) -> anyhow::Result<Vec<Report>> {
    let Ok(control) = Control::open() else { return Ok(Vec::new()) };
    let registry = Registry::within(&socket::private_runtime_folder()?);
    let mut reports = Vec::new();
    for record in registry.records()? {
        let Some(number) = record.disk(&control)? else { continue };
        if !answered.iter().any(|report| report.path == ublk::disk_path(number)) {
            let state = if registry.try_lock(&record)?.is_some() { "dead" } else { "no-answer" };
            let (nqn, nsid) = (&record.identity.nqn, record.identity.nsid);
            let subsystem = SubsystemReport::new(nqn, vec![nsid], Vec::new(), &[]);
            reports.push(Report::of_device(number, state, vec![subsystem]));
        }
    }
    Ok(reports)
}

fn lines(Report { kind, path, pid, state, tos, subsystems, .. }: &Report) -> Vec<String> {
    let process = match pid {
        Some(pid) => format!("process {pid}"),
        None if state == "dead" => "its I/O waits: run `farblock connect` again".into(),
        None => "its process is dead, stopped or another user's".into(),
    };
    let class = tos.map(|tos| format!(", tos {tos}")).unwrap_or_default();
    let mut lines = vec![format!("{path}: {kind}, {state}{class} ({process})")];
    for subsystem in subsystems {
        lines.push(format!("  {}, namespaces {:?}", subsystem.nqn, subsystem.namespaces));
        for path in &subsystem.paths {
            lines.push(format!("    {path}"));
            lines.extend(path.counters.iter().map(|counters| format!("      {counters}")));
        }
    }
    lines
}
