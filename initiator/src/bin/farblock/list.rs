//! `farblock list`.

use serde_json::json;

use crate::attachment::{Peer, Report};
use crate::{devices, mount_table, output};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { json }: Arguments) -> anyhow::Result<()> {
    let mut reports = Vec::from_iter(Peer::all()?.into_iter().map(|peer| peer.report));
    for entry in mount_table::entries()? {
        if !reports.iter().any(|report| report.device == entry.device) {
            reports.push(Report {
                kind: "mount".into(),
                path: entry.folder.to_string_lossy().into(),
                device: entry.device,
                pid: None,
                state: "no-answer".into(),
                subsystems: Vec::new(),
            });
        }
    }
    match devices::silent(&reports) {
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

fn lines(Report { kind, path, pid, state, subsystems, .. }: &Report) -> Vec<String> {
    let process = match pid {
        Some(pid) => format!("process {pid}"),
        None if state == "dead" => "its I/O waits: run `farblock connect` again".into(),
        None => "its process is dead, stopped or another user's".into(),
    };
    let mut lines = vec![format!("{path}: {kind}, {state} ({process})")];
    for subsystem in subsystems {
        lines.push(format!("  {}, namespaces {:?}", subsystem.nqn, subsystem.namespaces));
        lines.extend(subsystem.paths.iter().map(|path| format!("    {path}")));
    }
    lines
}
