//! `farblock doctor`.
//!
//! `facts` and `sysfs` gather what there is to know of this machine, and judge none of it.
//! `machine` and `rdma` judge it, and touch nothing. `reach` and `storage` then try the path.
//!
//! Only what stops the user is a failure. What the facts merely predict is a warning, and becomes
//! the explanation once a step has really failed.

mod facts;
mod machine;
mod rdma;
mod reach;
mod remedy;
mod report;
mod route;
mod storage;
mod sysfs;
#[cfg(test)]
mod tests;

use farblock::{Host, Location, Transport};
use farblock_fabric::key_file::{self, KeyFile};

use self::facts::Facts;
use self::report::{Finding, Level, Report};
use crate::flags::Connection;

#[derive(clap::Args)]
pub struct Arguments {
    /// A target or a namespace, whose path to try. Nothing is written to it
    #[arg(value_name = "ADDRESS|NAMESPACE")]
    location: Option<Location>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Arguments { location, json, connection }: Arguments) -> anyhow::Result<()> {
    let transport = location.as_ref().map(|location| location.address().transport());
    let facts = Facts::gather(transport != Some(Transport::Tcp));
    let mut report = Report::new(json);
    machine::judge(&facts, transport).into_iter().for_each(|finding| report.add(finding));

    let host = connection.host().map_or_else(Host::of_this_machine, Ok);
    report.add(match &host {
        Ok(host) => Finding::new(Level::Ok, "host", host.nqn()),
        Err(error) => Finding::new(Level::Fail, "host", error),
    });
    for file in connection.key_files() {
        report.add(match key_file::read(file) {
            Ok(KeyFile { warning: None, .. }) => Finding::new(Level::Ok, "key", file.display()),
            Ok(KeyFile { warning: Some(warning), .. }) => Finding::new(Level::Warn, "key", warning),
            Err(error) => Finding::new(Level::Fail, "key", error),
        });
    }
    if let (Some(location), Ok(host), false) = (&location, host, report.has_failed()) {
        report.paragraph();
        if let Some(way) = reach::test(location.address(), &facts, &mut report) {
            let options = connection.one_shot_options()?.host(host.clone());
            storage::Visit { location, host, options, way, facts: &facts }.test(&mut report);
        }
    }
    report.finish(&match location {
        Some(location) => format!("This host can read from {location}."),
        None if rdma::is_ready(&facts) => "This machine is ready for RDMA and TCP.".into(),
        None => "This machine is ready for TCP, but not for RDMA.".into(),
    })
}
