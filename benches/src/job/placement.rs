//! The options that choose a job's processors and memory.

use anyhow::{Context, Result, bail, ensure};

use super::given::{Given, Unsupported};
use super::options::listed;
use super::values;
use crate::system::MemoryPolicy;

#[derive(Clone, Debug, Default)]
pub struct Placement {
    pub cpus_allowed: Vec<usize>,
    pub split_cpus: bool,
    pub numa_cpu_nodes: Vec<usize>,
    pub numa_mem_policy: Option<MemoryPolicy>,
}

impl Placement {
    pub(super) fn apply(&mut self, name: &str, given: Given) -> Result<()> {
        match name {
            "cpus_allowed" => self.cpus_allowed = values::cpus(given.text()?)?,
            "cpumask" => {
                let mask = given.within(1..=u64::MAX)?;
                self.cpus_allowed = (0..64).filter(|cpu| mask >> cpu & 1 == 1).collect();
            }
            "cpus_allowed_policy" => {
                ensure!(listed("shared split", given.text()?), "give shared or split");
                self.split_cpus = given.text()? == "split";
            }
            "numa_cpu_nodes" => self.numa_cpu_nodes = nodes(given.text()?)?,
            "numa_mem_policy" => {
                let (mode, list) = given.text()?.split_once(':').unwrap_or((given.text()?, ""));
                let (mode, nodes) = match mode {
                    "default" => (libc::MPOL_DEFAULT, Vec::new()),
                    "local" => (libc::MPOL_LOCAL, Vec::new()),
                    "prefer" => (libc::MPOL_PREFERRED, nodes(list)?),
                    "bind" => (libc::MPOL_BIND, nodes(list)?),
                    "interleave" => (libc::MPOL_INTERLEAVE, nodes(list)?),
                    _ => bail!("give default, local, prefer:NODE, bind:NODES or interleave:NODES"),
                };
                self.numa_mem_policy = Some(MemoryPolicy { mode, nodes });
            }
            _ => bail!(Unsupported),
        }
        Ok(())
    }
}

fn nodes(text: &str) -> Result<Vec<usize>> {
    values::cpus(text).ok().context("list nodes as in 0,2-3")
}
