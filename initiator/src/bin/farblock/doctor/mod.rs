//! `farblock doctor`.
//!
//! `system` and `hardware` gather information about this machine. `machine` and `rdma` check it,
//! without any I/O. `network` and `storage` then try the path to a target.
//!
//! Only what stops the user is a failure. A problem that the checks merely predict is a warning,
//! and becomes the explanation once a step really fails.

mod hardware;
mod machine;
mod network;
mod paths;
mod rdma;
mod remedy;
mod report;
mod route;
mod storage;
mod system;
#[cfg(test)]
mod tests;

use std::path::Path;

use farblock::{Address, Host, Location, Transport};
use farblock_fabric::key_file::{self, KeyFile};
use farblock_fabric::tls;
use farblock_nvme::KeyKind;
use farblock_nvme::auth::Key;
use farblock_nvme::tls::TlsKey;

use self::report::{Finding, Level, Report};
use self::storage::StorageCheck;
use self::system::System;
use crate::flags::Connection;

#[derive(clap::Args)]
pub struct Arguments {
    /// A target or a namespace, whose path to try. Several are paths to it. Nothing is written
    #[arg(value_name = "ADDRESS|NAMESPACE")]
    locations: Vec<Location>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Arguments { locations, json, connection }: Arguments) -> anyhow::Result<()> {
    let addresses = Vec::from_iter(locations.iter().map(|it| it.address().clone()));
    // RDMA comes first, and needs more of the machine.
    let transport = addresses.iter().map(Address::transport).min();
    let system = System::gather(transport != Some(Transport::Tcp));
    let mut report = Report::new(json);
    machine::check(&system, transport).into_iter().for_each(|finding| report.add(finding));

    let host = connection.host().map_or_else(Host::of_this_machine, Ok);
    report.add(match &host {
        Ok(host) => Finding::new(Level::Ok, "host", host.nqn()),
        Err(error) => Finding::fail("host", error),
    });
    for file in connection.dhchap_key_file.iter().chain(&connection.dhchap_controller_key_file) {
        report.add(check_key::<Key>(file));
    }
    connection.tls_key_file.iter().for_each(|file| report.add(check_key::<TlsKey>(file)));
    if connection.has_tls() {
        report.add(match tls::available() {
            Ok(()) => Finding::new(Level::Ok, "tls", "OpenSSL 3 is installed"),
            Err(error) => Finding::fail("tls", error),
        });
    }
    if let (Ok(host), false) = (host, report.has_failed()) {
        for location in &locations {
            report.paragraph();
            let failures = report.failures();
            let ethernet = network::check(location.address(), &connection, &system, &mut report);
            if report.failures() == failures {
                let (host, options) =
                    (host.clone(), connection.one_shot_options()?.host(host.clone()));
                StorageCheck { location, host, options, ethernet, system: &system }
                    .run(&mut report);
            }
        }
    }
    let shared = match locations.is_empty() {
        true => paths::of_attachments(&system),
        false => Vec::from_iter(paths::shared_source(&addresses, &system)),
    };
    shared.into_iter().for_each(|finding| report.add(finding));
    report.finish(&match locations.first() {
        Some(_) if locations.len() > 1 => "This host can read by every path.".into(),
        Some(location) => format!("This host can read from {location}."),
        None if rdma::is_ready(&system) => "This machine is ready for RDMA and TCP.".into(),
        None => "This machine is ready for TCP, but not for RDMA.".into(),
    })
}

fn check_key<K: KeyKind>(file: &Path) -> Finding {
    match key_file::read::<K>(file) {
        Ok(KeyFile { warning: None, .. }) => Finding::new(Level::Ok, "key", file.display()),
        Ok(KeyFile { warning: Some(warning), .. }) => Finding::new(Level::Warn, "key", warning),
        Err(error) => Finding::fail("key", error),
    }
}
