//! Copies a namespace into a new file, with the blocking API and over any number of paths.
//!
//! `cargo run --example backup -- drive.img rdma://node1 tcp://node1`

use std::error::Error;
use std::fs::File;
use std::io::{self, BufReader};
use std::time::Duration;

use farblock::blocking::Namespace;
use farblock::{Location, Options, Policy};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let image = arguments.next().ok_or("name a new file, and then the paths to a namespace")?;
    let paths: Vec<Location> = arguments.map(|text| text.parse()).collect::<Result<_, _>>()?;

    let options = Options::new().policy(Policy::RoundRobin).deadline(Some(Duration::from_secs(30)));
    let disk = Namespace::connect_with(&paths, &options)?;
    let mut file = File::create_new(&image)?;
    // Each large read is split, and its pieces run in parallel.
    let bytes = io::copy(&mut BufReader::with_capacity(8 << 20, disk.stream()), &mut file)?;
    file.sync_all()?;
    println!("copied {bytes} bytes of {} to {image}", disk.subsystem().nqn);
    Ok(())
}
