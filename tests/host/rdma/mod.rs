//! Our target and initiator over RDMA, on the stand-in card.

mod access;
mod cards;
mod harness;
mod io;
mod memory;
mod misbehaving;
mod own_memory;
mod ports;
mod recovery;
mod registration;

use std::sync::Arc;
use std::time::Duration;

use farblock::blocking::Namespace;
use farblock::{Host, Options};
use farblock_tests::{DEADLINE, HOST, Target, Transport};

/// Options with which a busy machine loses no path.
fn patient() -> Options {
    let options = Options::new().host(Host::from_nqn(HOST.parse().unwrap()));
    options.keep_alive(Duration::from_secs(120)).deadline(Some(DEADLINE))
}

fn connect(target: &Target, options: &Options) -> Arc<Namespace> {
    let paths = [target.namespace(Transport::Rdma).parse().unwrap()];
    Namespace::connect_with(&paths, options).unwrap().into()
}
